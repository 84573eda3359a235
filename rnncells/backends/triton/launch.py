"""Compiles a kernel's text and launches it, on a card or under Triton's interpreter.

Kernels are compiled for a stated signature, not through ``triton.jit``'s dispatch. So no value of
T or B can specialize one, and a launch skips the inspection of its arguments.
"""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.gpu.call import GpuCall
from rnncells.backends.gpu.memory import divide_up
from rnncells.backends.triton.functions import INTERPRETED
from rnncells.backends.triton.source import SMOKE_TEST, Source
from rnncells.compat import triton_internals as internals
from rnncells.compat.forks import new_lock
from rnncells.compiler.ir.graph import CACHE_SIZE

PIPELINE_DEPTH = 3  # of a streamed product's loads
_interpreter = new_lock()  # it patches triton.language while it runs


def obstacle(device: torch.device) -> str | None:
    """Why kernels cannot run on this device. Raises if Triton cannot compile a test kernel."""
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return f"it takes CUDA tensors, or CPU ones under TRITON_INTERPRET=1, got {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        return f"it takes NVIDIA cards of compute capability 8.0 or later, got {name}"
    index = torch.cuda.current_device() if device.index is None else device.index
    _compiled(SMOKE_TEST, torch.device("cuda", index))
    return None


@functools.lru_cache(CACHE_SIZE)
def _function(text: str) -> Any:
    """Triton reads a function's source through ``linecache``, and keys its disk cache by it."""
    name = f"rnncells_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    path = f"{name}.py"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(text, path, "exec", dont_inherit=True), namespace)
    return namespace["kernel"]


def compile_for(source: Source, target: Any = None) -> Any:
    """The compiled kernel, for the current device or for a ``GPUTarget``."""
    stages = PIPELINE_DEPTH if source.tile.depth else 1
    function, signature = _function(source.text), dict(source.signature)
    return internals.compile_kernel(function, signature, source.tile.warps, stages, target)


@functools.cache  # with no limit, since a loaded kernel is never freed
def _compiled(source: Source, device: torch.device) -> Any:
    with torch.cuda.device(device):
        compiled = compile_for(source)
        if _fits(compiled, device):
            internals.load(compiled)
        return compiled


def _shared_memory(device: torch.device) -> int:
    return internals.shared_memory_of_card(device.index)


def _fits(compiled: Any, device: torch.device) -> bool:
    return internals.shared_memory_of(compiled) <= _shared_memory(device)


class Kernel:
    def __init__(self, source: Source, device: torch.device) -> None:
        self.source, self.device = source, device
        self.compiled = None if INTERPRETED else _compiled(source, device)

    def fits(self) -> bool:
        """Whether the device has the shared memory that the kernel asks for."""
        return self.compiled is None or _fits(self.compiled, self.device)

    def bind(self, call: GpuCall, rows: int, rings: Sequence[Tensor] = ()) -> Callable[[int], None]:
        """A function of the step's number that launches the kernel over ``rows`` rows."""
        source, walk = self.source, call.walk
        tensors = call.tensors(source.arrays, source.params, rings)
        if call.bounds is not None:
            tensors.append(call.bounds)
        sizes = (call.tokens, *call.clock)
        grid = (divide_up(rows, source.tile.rows), source.column_blocks, len(walk.reverse))
        if self.compiled is None:
            return functools.partial(_interpret, _function(source.text)[grid], *tensors, *sizes)
        stream = torch.cuda.current_stream(self.device).cuda_stream
        addresses = [x.data_ptr() for x in tensors]
        launch = internals.launcher(self.compiled, grid)
        return functools.partial(launch, *addresses, *sizes, stream=stream)


def _interpret(kernel: Any, *args: Any) -> None:
    import numpy

    with _interpreter, numpy.errstate(all="ignore"):
        kernel(*args)
