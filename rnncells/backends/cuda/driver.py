"""Loads and launches the kernels of both GPU back ends, in the context that torch uses."""

from __future__ import annotations

import array
import functools
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver

from rnncells.backends.cuda import nvrtc
from rnncells.backends.cuda.nvrtc import checked
from rnncells.backends.cuda.placement import Card
from rnncells.backends.cuda.source import ENTRY
from rnncells.compat.streams import current_stream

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
    keys = [getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{a}") for a in _ATTRIBUTES]
    major, minor, *sizes = (
        checked(driver.cuDeviceGetAttribute, key, _handle(device)) for key in keys
    )
    return Card(10 * major + minor, *sizes)


class Function:
    """A kernel on a device. It is never unloaded, since a CUDA graph may hold it."""

    def __init__(
        self, image: bytes, name: str, device: torch.device, threads: int, shared_bytes: int
    ) -> None:
        self.device, self.threads, self.shared_bytes = device, threads, shared_bytes
        self.context = checked(driver.cuDevicePrimaryCtxRetain, _handle(device))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
        module = self._call(driver.cuModuleLoadData, image)
        self.handle = self._call(driver.cuModuleGetFunction, module, name.encode())
        self._call(driver.cuFuncSetAttribute, self.handle, limit, shared_bytes)
        per_processor = self._call(occupancy, self.handle, threads, shared_bytes)
        self.resident_blocks: int = per_processor * card(device).processors

    def resident_clusters(self, blocks: int) -> int:
        """How many run at once, for a kernel compiled for clusters of this size. It may be none."""
        large = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes = self.shared_bytes
        try:
            self._call(driver.cuFuncSetAttribute, self.handle, large, 1)  # for more than 8
            return self._call(driver.cuOccupancyMaxActiveClusters, self.handle, config)
        except RuntimeError:  # the card has no clusters of this size
            return 0

    def launch(self, grid: Sequence[int], arguments: Sequence[int], cooperative: bool) -> None:
        """On the current stream. Blocks of a cooperative launch all run at once, or it fails.

        The kernel takes the arguments as parameters of 8 bytes each, or as one struct of them.
        """
        fields = array.array("q", arguments)
        first, count = fields.buffer_info()
        pointers = array.array("q", range(first, first + 8 * count, 8))
        shape = (*grid, self.threads, 1, 1, self.shared_bytes)
        given = (self.handle, *shape, current_stream(self.device), pointers.buffer_info()[0])
        if cooperative:
            self._call(driver.cuLaunchCooperativeKernel, *given)
        else:
            self._call(driver.cuLaunchKernel, *given, 0)

    def _call(self, function: Any, *args: Any) -> Any:
        """In torch's context, which is not current in a thread that has yet to call CUDA."""
        checked(driver.cuCtxPushCurrent, self.context)
        try:
            return checked(function, *args)
        finally:
            checked(driver.cuCtxPopCurrent)


@functools.cache
def load(text: str, device: torch.device, threads: int, shared_bytes: int) -> Function:
    """The kernel that NVRTC makes of this text."""
    image = nvrtc.cubin(text, card(device).architecture)
    return Function(image, ENTRY, device, threads, shared_bytes)
