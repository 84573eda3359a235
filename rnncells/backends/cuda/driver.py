"""Loads and launches kernels through the CUDA driver, in the context that torch uses."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from rnncells.backends.cuda import nvrtc
from rnncells.backends.cuda.nvrtc import checked
from rnncells.backends.cuda.placement import Card
from rnncells.backends.cuda.source import ENTRY

_ATTRIBUTES = (
    "COMPUTE_CAPABILITY_MAJOR",
    "COMPUTE_CAPABILITY_MINOR",
    "MULTIPROCESSOR_COUNT",
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
)


@functools.cache
def _handle(device: torch.device) -> Any:
    checked(driver.cuInit, 0)
    return checked(driver.cuDeviceGet, device.index)


@functools.cache
def card(device: torch.device) -> Card:
    """Raises ``RuntimeError`` if kernels cannot be made for the device."""
    keys = [getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{a}") for a in _ATTRIBUTES]
    major, minor, *sizes = (
        checked(driver.cuDeviceGetAttribute, key, _handle(device)) for key in keys
    )
    if 10 * major + minor not in nvrtc.architectures():
        raise RuntimeError(f"the installed NVRTC does not know sm_{major}{minor}")
    return Card(10 * major + minor, *sizes)


@functools.cache
def _context(device: torch.device) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain, _handle(device))


@contextlib.contextmanager
def _current(device: torch.device) -> Iterator[None]:
    """Makes torch's context current, which it is not in a thread that has yet to call CUDA."""
    checked(driver.cuCtxPushCurrent, _context(device))
    try:
        yield
    finally:
        checked(driver.cuCtxPopCurrent)


class Function:
    """A kernel on a device. It is never unloaded, since a CUDA graph may hold it."""

    def __init__(self, text: str, device: torch.device, threads: int, shared_bytes: int) -> None:
        self.device, self.threads, self.shared_bytes = device, threads, shared_bytes
        image = nvrtc.cubin(text, card(device).architecture)
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
        with _current(device):
            module = checked(driver.cuModuleLoadData, image)
            self.handle = checked(driver.cuModuleGetFunction, module, ENTRY.encode())
            checked(driver.cuFuncSetAttribute, self.handle, limit, shared_bytes)
            per_processor = checked(occupancy, self.handle, threads, shared_bytes)
        self.resident_blocks: int = per_processor * card(device).processors

    def launch(self, blocks: int, arguments: Sequence[int], cooperative: bool) -> None:
        """On the current stream. Blocks of a cooperative launch all run at once, or it fails."""
        fields = (ctypes.c_int64 * len(arguments))(*arguments)
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(fields))
        stream = driver.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        shape = (blocks, 1, 1, self.threads, 1, 1, self.shared_bytes)
        given = (self.handle, *shape, stream, ctypes.addressof(pointers))
        with _current(self.device):
            if cooperative:
                checked(driver.cuLaunchCooperativeKernel, *given)
            else:
                checked(driver.cuLaunchKernel, *given, 0)


load = functools.cache(Function)
