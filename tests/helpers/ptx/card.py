"""A card made of the emulator: the driver's functions, and the memory that kernels may touch."""

import ctypes
import weakref
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver

from . import scheduler
from .errors import Fault
from .scheduler import Launch

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_SHARED_BY_DEFAULT = 48 * 1024


class Allocations:
    """The tensors whose addresses have been asked for. No others can have reached a kernel."""

    def __init__(self):
        self._sizes = weakref.WeakKeyDictionary()  # for each storage, {address: bytes}

    def note(self, tensor, address):
        if tensor.is_cpu and tensor.numel() and address:
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            sizes = self._sizes.setdefault(tensor.untyped_storage(), {})
            sizes[address] = max(sizes.get(address, 0), (last + 1) * tensor.element_size())

    def reached_by(self, parameters):
        """{address: array of bytes} for each tensor that a word of the parameters points into."""
        live = {
            start: size
            for storage, sizes in list(self._sizes.items())
            for start, size in sizes.items()
            if 0
            <= start - storage.data_ptr()
            <= storage.nbytes() - size  # it may have been resized
        }
        words = set(np.frombuffer(parameters, np.uint64, len(parameters) // 8).tolist())
        inner = words - live.keys()
        return {
            start: np.frombuffer((ctypes.c_uint8 * size).from_address(start), np.uint8)
            for start, size in live.items()
            if start in words or any(start < word < start + size for word in inner)
        }


class Card:
    """By default an H100. Each method named ``cu...`` takes the place of the driver's.

    ``launches`` lists what has run. ``edit`` may be set to a function from a ``Launch`` to the one
    to run instead, which is how a fault is planted.
    """

    def __init__(self, architecture=90, processors=132, shared_memory=227 * 1024, cluster=16):
        self.architecture, self.processors = architecture, processors
        self.shared_memory = shared_memory  # the most bytes for one block
        self.cluster = cluster  # the most blocks in one
        self.allocations, self.launches, self.edit = Allocations(), [], lambda launch: launch

    def run(self, launch):
        launch = self.edit(launch)
        self.launches.append(launch)
        kernel, _ = scheduler.load(launch.ptx)
        if kernel.sizes["shared"] + launch.shared_bytes > self.shared_memory:
            raise Fault(f"bad launch: {launch.shared_bytes} bytes of shared memory")
        if launch.cooperative and np.prod(launch.grid) > self.processors:
            raise Fault(f"bad launch: a cooperative grid of {launch.grid} is not resident at once")
        scheduler.run(launch, self.allocations.reached_by(launch.parameters))

    def cuInit(self, flags):
        return (_SUCCESS,)

    def cuDeviceGet(self, index):
        return _SUCCESS, 0

    def cuDeviceGetAttribute(self, attribute, device):
        values = {
            "COMPUTE_CAPABILITY_MAJOR": self.architecture // 10,
            "COMPUTE_CAPABILITY_MINOR": self.architecture % 10,
            "MULTIPROCESSOR_COUNT": self.processors,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.shared_memory,
        }
        return _SUCCESS, values[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        return _SUCCESS, 1

    def cuCtxPushCurrent(self, context):
        return (_SUCCESS,)

    def cuCtxPopCurrent(self):
        return _SUCCESS, 1

    def cuModuleLoadData(self, image):
        """Here every binary is PTX text, which the real driver takes too."""
        return _SUCCESS, bytes(image).rstrip(b"\0").decode()

    def cuModuleGetFunction(self, module, name):
        assert scheduler.load(module)[0].name == name.decode()
        return _SUCCESS, SimpleNamespace(ptx=module, shared_limit=_SHARED_BY_DEFAULT, cluster=8)

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute.name == "CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED":
            function.cluster = 16 if value else 8
        else:
            assert attribute.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", attribute
            function.shared_limit = value
        return (_SUCCESS,)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return _SUCCESS, 1

    def cuOccupancyMaxActiveClusters(self, function, config):
        if not self._takes_cluster(function):
            return driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE, 0
        return _SUCCESS, self.processors // scheduler.load(function.ptx)[0].cluster

    def _takes_cluster(self, function):
        return (scheduler.load(function.ptx)[0].cluster or 0) <= min(function.cluster, self.cluster)

    def cuLaunchKernel(self, function, *arguments):
        *arguments, extra = arguments
        assert not extra
        return self._launch(function, arguments, cooperative=False)

    def cuLaunchCooperativeKernel(self, function, *arguments):
        return self._launch(function, arguments, cooperative=True)

    def _launch(self, function, arguments, cooperative):
        """``pointers`` is the address of an array with the address of each parameter."""
        *shape, shared_bytes, _stream, pointers = arguments
        if shared_bytes > function.shared_limit:
            raise Fault(f"bad launch: the function may have {function.shared_limit} shared bytes")
        if not self._takes_cluster(function):
            raise Fault("bad launch: the cluster is too large")
        places = scheduler.load(function.ptx)[0].parameters
        addresses = (ctypes.c_void_p * len(places)).from_address(pointers)
        packed = b""
        for (offset, size), address in zip(places, addresses, strict=True):
            packed = packed.ljust(offset, b"\0") + ctypes.string_at(address, size)
        grid, block = tuple(shape[:3]), tuple(shape[3:])
        self.run(Launch(function.ptx, grid, block, shared_bytes, packed, cooperative))
        return (_SUCCESS,)
