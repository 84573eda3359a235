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
import triton
from torch import Tensor
from triton.compiler import ASTSource

from rnncells.backends.gpu.call import Call
from rnncells.backends.triton.cache import checked_cache
from rnncells.backends.triton.functions import INTERPRETED
from rnncells.backends.triton.source import Source
from rnncells.compat.forks import new_lock
from rnncells.compiler.plan import CACHE_SIZE

PIPELINE_DEPTH = 3  # of a streamed product's loads
_interpreter = new_lock()  # it patches triton.language while it runs


def obstacle(device: torch.device) -> str | None:
    """Why kernels cannot run on this device."""
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return f"it takes CUDA tensors, or CPU ones under TRITON_INTERPRET=1, got {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        return f"it takes NVIDIA cards of compute capability 8.0 or later, got {name}"
    try:
        with checked_cache():
            triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its driver with the system's C compiler
        return f"Triton cannot start: {error}"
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
    aligned = {
        (i,): [["tt.divisibility", 16]]
        for i, (_, kind) in enumerate(source.signature)
        if kind.startswith("*")
    }
    stages = PIPELINE_DEPTH if source.tile.depth else 1
    options = {"num_warps": source.tile.warps, "num_stages": stages, "enable_fp_fusion": True}
    function = ASTSource(_function(source.text), dict(source.signature), attrs=aligned)
    with checked_cache():
        return triton.compile(function, target=target, options=options)


@functools.lru_cache(CACHE_SIZE)
def _compiled(source: Source, device: torch.device) -> Any:
    with torch.cuda.device(device):
        compiled = compile_for(source)
        if compiled.metadata.shared <= _shared_memory(device):
            with checked_cache():
                compiled[1, 1, 1]  # loads the kernel; Triton 3.6 builds a launcher for it then
        return compiled


def _shared_memory(device: torch.device) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


class Kernel:
    def __init__(self, source: Source, device: torch.device) -> None:
        self.source, self.device = source, device
        self.compiled = None if INTERPRETED else _compiled(source, device)

    def fits(self) -> bool:
        """Whether the device has the shared memory that the kernel asks for."""
        if self.compiled is None:
            return True
        return bool(self.compiled.metadata.shared <= _shared_memory(self.device))

    def bind(self, call: Call, rows: int, rings: Sequence[Tensor] = ()) -> Callable[[int], None]:
        """A function that launches the kernel over so many rows, given the step."""
        source, walk = self.source, call.walk
        tensors = call.tensors(source.arrays, source.params, rings)
        if call.bounds is not None:
            tensors.append(call.bounds)
        sizes = (call.tokens, *call.clock)
        grid = (-(-rows // source.tile.rows), source.column_blocks, len(walk.reverse))
        if self.compiled is None:
            return functools.partial(_interpret, _function(source.text)[grid], *tensors, *sizes)
        stream = torch.cuda.current_stream(self.device).cuda_stream
        addresses = [x.data_ptr() for x in tensors]
        return functools.partial(self.compiled[grid], *addresses, *sizes, stream=stream)


def _interpret(kernel: Any, *args: Any) -> None:
    import numpy

    with _interpreter, numpy.errstate(all="ignore"):
        kernel(*args)
