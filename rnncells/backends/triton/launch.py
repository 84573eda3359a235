"""Compiles a kernel's text and launches it, on a card or under Triton's interpreter.

Kernels are compiled for a stated signature, not through ``triton.jit``'s dispatch. So no value of
T or B can specialize one, and a launch skips the inspection of its arguments. They are loaded
and launched by ``cuda/driver.py``, since Triton's own launcher needs a C compiler.
"""

from __future__ import annotations

import functools
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rnncells.backends.gpu.call import GpuCall
from rnncells.backends.gpu.memory import divide_up
from rnncells.backends.triton.functions import INTERPRETED
from rnncells.backends.triton.source import SMOKE_TEST, Source
from rnncells.backends.triton.templates import COUNTER_STRIDE
from rnncells.compat import triton_internals as internals
from rnncells.compat.forks import new_lock
from rnncells.compiler.ir.graph import CACHE_SIZE

if TYPE_CHECKING:
    from rnncells.backends.cuda.driver import Function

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
    _loaded(SMOKE_TEST, torch.device("cuda", index))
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


def compile_for(source: Source, architecture: int) -> Any:
    stages = PIPELINE_DEPTH if source.tile.depth else 1
    function, signature = _function(source.text), dict(source.signature)
    return internals.compile_kernel(function, signature, source.tile.warps, stages, architecture)


@functools.cache  # with no limit, since a loaded kernel is never freed
def _loaded(source: Source, device: torch.device) -> Function | None:
    """None if the kernel asks for more shared memory than the card has."""
    from rnncells.backends.cuda import driver  # the interpreter does without cuda-bindings

    card = driver.card(device)
    image, name, threads, shared_bytes = internals.binary_of(compile_for(source, card.architecture))
    if shared_bytes > card.shared_memory:
        return None
    return driver.Function(image, name, device, threads, shared_bytes)


class Kernel:
    def __init__(self, source: Source, device: torch.device) -> None:
        self.source = source
        self.function = None if INTERPRETED else _loaded(source, device)

    def fits(self) -> bool:
        """Whether the device has the shared memory that the kernel asks for."""
        return bool(INTERPRETED or self.function)

    def launch(self, call: GpuCall, rows: int, number: int = 0, own: Sequence[Tensor] = ()) -> None:
        """Over ``rows`` rows. ``own`` are the buffers that follow the call's."""
        source, directions = self.source, call.variant.directions
        tensors = call.tensors(source.arrays, source.params, own)
        if call.bounds is not None:
            tensors.append(call.bounds)
        tiles = [(divide_up(rows, height), across) for height, across in source.tilings]
        grid = (*tiles[0], directions)
        if source.is_cooperative:  # the interpreter runs one block at a time
            at_once = self.function.resident_blocks // directions if self.function else 1
            grid = (min(at_once, max(map(math.prod, tiles))), 1, directions)
            size = directions * COUNTER_STRIDE.value
            tensors.append(torch.zeros(size, dtype=torch.int64, device=call.variant.device))
        self.start(grid, tensors, (call.tokens, *call.clock, number))

    def start(self, grid: Sequence[int], tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
        """With the arguments of the source's signature."""
        source = self.source
        if self.function is not None:
            arguments = [*[x.data_ptr() for x in tensors], *sizes, *internals.HIDDEN_ARGUMENTS]
            self.function.launch(grid, arguments, source.is_cooperative)
        elif INTERPRETED:
            _interpret(_function(source.text)[grid], *tensors, *sizes)
        else:
            raise RuntimeError("a Triton kernel needs more shared memory than the card has")


def _interpret(kernel: Any, *args: Any) -> None:
    import numpy

    with _interpreter, numpy.errstate(all="ignore"):
        kernel(*args)
