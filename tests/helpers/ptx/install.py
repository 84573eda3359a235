"""Puts the emulator in the place of a card, so that both GPU back ends take CPU tensors."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from cuda.bindings import driver, nvrtc

from helpers.gpu_checks import clear_caches, forget_programs
from rnncells.backends import cuda, triton
from rnncells.backends.gpu import timeouts
from rnncells.backends.triton import kernels, launch
from rnncells.compat import streams

from . import triton_compiler
from .card import Card

# The compilers' caches. What they hold for a binary is PTX, so they must not be the user's own.
CACHE = Path(__file__).parents[3] / "build" / "ptx"


@contextlib.contextmanager
def emulated(card=None, interpret_triton=False):
    """Gives the ``Card``. With ``interpret_triton``, Triton's kernels stay with its interpreter."""
    card = card or Card()
    patches = [*_driver_patches(card), *_nvrtc_patches()]
    patches += [] if interpret_triton else _triton_patches()
    _forget_kernels()
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_kernels)
        stack.enter_context(mock.patch.dict(os.environ, RNNCELLS_CACHE_DIR=str(CACHE / "nvrtc")))
        stack.enter_context(mock.patch.dict(timeouts._flags, clear=True))
        for owner, name, replacement in patches:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield card


def _forget_kernels():
    """The back ends also keep loaded kernels, and what they have learned of a device."""
    forget_programs()
    packages = (cuda.__name__, triton.__name__)
    clear_caches(*[module for name, module in sys.modules.items() if name.startswith(packages)])


def _driver_patches(card):
    def data_ptr(tensor, original=torch.Tensor.data_ptr):
        address = original(tensor)
        card.allocations.note(tensor, address)
        return address

    return [
        *[(driver, name, getattr(card, name)) for name in dir(card) if name.startswith("cu")],
        (torch.Tensor, "data_ptr", data_ptr),
        (streams, "_raw_stream", lambda index: 0),
        (cuda, "_obstacle", lambda device: None),
    ]


def _nvrtc_patches():
    """NVRTC stops at the PTX, and gives that as the binary."""

    def compile_to_ptx(program, count, options, original=nvrtc.nvrtcCompileProgram):
        return original(program, count, [x.replace(b"=sm_", b"=compute_") for x in options])

    return [
        (nvrtc, "nvrtcCompileProgram", compile_to_ptx),
        (nvrtc, "nvrtcGetCUBINSize", nvrtc.nvrtcGetPTXSize),
        (nvrtc, "nvrtcGetCUBIN", nvrtc.nvrtcGetPTX),
    ]


def _triton_patches():
    def compile_for(source, architecture):
        return triton_compiler.compile_for(source, architecture, CACHE / "triton")

    return [
        (triton, "obstacle", lambda device: None),
        (launch, "INTERPRETED", False),
        (kernels, "_ABORTS_ON_EXACT_DOTS", kernels._VERSION >= (3, 9)),
        (launch, "compile_for", compile_for),
    ]
