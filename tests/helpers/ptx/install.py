"""Puts the emulator in the place of a card, so that both GPU back ends take CPU tensors."""

import contextlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from cuda.bindings import driver, nvrtc

from helpers.gpu_checks import clear_caches, forget_programs
from rnncells.backends import cuda, triton
from rnncells.backends.gpu import timeouts
from rnncells.backends.triton import kernels, launch
from rnncells.compat import triton_internals

from . import triton_compiler
from .card import Card
from .scheduler import Launch

# The compilers' caches. What they hold for a binary is PTX, so they must not be the user's own.
CACHE = Path(__file__).parents[3] / "build" / "ptx"


@contextlib.contextmanager
def emulated(card=None, interpret_triton=False):
    """Gives the ``Card``. With ``interpret_triton``, Triton's kernels stay with its interpreter."""
    card = card or Card()
    patches = [*_driver_patches(card), *_nvrtc_patches()]
    patches += [] if interpret_triton else _triton_patches(card)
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
        (torch.cuda, "current_stream", lambda device=None: SimpleNamespace(cuda_stream=0)),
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


def _triton_patches(card):
    def compile_for(source):
        return triton_compiler.compile_for(source, card.architecture, CACHE / "triton")

    def launcher(kernel, grid):
        """Triton's own adds two null pointers, for scratch memory that these kernels do not use."""
        shape = grid, (32 * kernel.metadata.num_warps, 1, 1), kernel.metadata.shared
        return lambda *arguments, stream: card.run(
            Launch(kernel.asm["ptx"], *shape, np.array([*arguments, 0, 0], np.int64).tobytes())
        )

    return [
        (triton, "obstacle", lambda device: None),
        (launch, "INTERPRETED", False),
        (kernels, "_ABORTS_ON_EXACT_DOTS", kernels._VERSION >= (3, 9)),
        (launch, "compile_for", compile_for),
        (torch.cuda, "device", contextlib.nullcontext),
        # These three stand for Triton's own use of the driver, which is in C.
        (triton_internals, "shared_memory_of_card", lambda index: card.shared_memory),
        (triton_internals, "load", lambda kernel: None),
        (triton_internals, "launcher", launcher),
    ]
