"""Runs the CUDA back end on CPU tensors: the same kernel text, built by the C++ compiler."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from rnncells.backends import cuda
from rnncells.backends.cuda import driver, kernel, nvrtc
from rnncells.backends.cuda.placement import Card
from rnncells.backends.cuda.source import ENTRY

HERE = Path(__file__).parent
H100 = Card(90, 132, 227 * 1024)
ERRORS = (None, "trap", "access out of bounds", "misaligned access", "threads diverged")
_folder = tempfile.TemporaryDirectory()


def build(text, *options):
    """The path of a shared library."""
    path = Path(_folder.name, hashlib.sha256(text.encode()).hexdigest() + ".so")
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", "-w", "-o", path]
    command += ["-fno-strict-aliasing", "-fno-gnu-unique", f"-I{HERE}", f"-I{nvrtc.HEADERS}"]
    done = subprocess.run(
        [*command, "-xc++", "-", *options], input=text.encode(), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()[:3000]
    return str(path)


@functools.cache
def _runtime():
    path = build((HERE / "runtime.cpp").read_text(), "-O2", "-pthread")
    return ctypes.CDLL(path)


@functools.cache
def _library(text):
    text += f'extern "C" void start(const Arguments* args) {{ {ENTRY}(*args); }}'
    return ctypes.CDLL(build(text, "-xnone", _runtime()._name, "-Wl,-Bsymbolic"))


class Function:
    """Stands in for ``driver.Function``, on a card that holds one block for each processor."""

    polls = 300_000
    tensors = ()  # all that the next launch may touch

    def __init__(self, text, device, threads, shared_bytes):
        self.library, self.shape = _library(text), (threads, shared_bytes)
        self.resident_blocks = driver.card(device).processors
        assert shared_bytes <= driver.card(device).shared_memory and threads <= 1024

    def launch(self, blocks, arguments, cooperative):
        assert not cooperative or blocks <= self.resident_blocks
        edges = [x.data_ptr() + n for x in self.tensors for n in (0, x.nbytes)]
        fields, ranges = ((ctypes.c_int64 * len(xs))(*xs) for xs in (arguments, edges))
        given = (blocks, *self.shape, cooperative, self.polls, ranges, len(self.tensors))
        if error := _runtime().launch(self.library.start, fields, *given):
            raise RuntimeError(f"the kernel stopped: {ERRORS[error]}")


@contextlib.contextmanager
def installed(card=H100):
    def addresses(tensors, original=kernel.addresses):
        Function.tensors = [x for x in tensors if x is not None]
        return original(tensors)

    with (
        mock.patch.object(cuda, "_obstacle", lambda device: None),
        mock.patch.object(driver, "card", lambda device: card),
        mock.patch.object(driver, "load", Function),
        mock.patch.object(kernel, "addresses", addresses),
    ):
        yield torch.device("cpu")
