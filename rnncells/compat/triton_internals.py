"""The parts of Triton that its documentation does not promise. Importing this imports Triton.

A function here raises if a name that it needs is gone. ``backends.triton.obstacle`` tries them
before any loop runs, and gives the error as its reason.
"""

from __future__ import annotations

import ctypes
import os
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import triton
import triton.language as tl

from rnncells.compat.probes import optional
from rnncells.compat.triton_cache import checked_cache


def is_interpreting() -> bool:
    by_environment = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")
    return bool(optional("triton:knobs.runtime.interpret", by_environment))


def on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """An elementwise function of NumPy arrays, as one of the interpreter's tensors."""
    handle = pkgutil.resolve_name("triton.runtime.interpreter:TensorHandle")

    def on_tensors(*args: Any) -> Any:
        args = tl.broadcast(*args) if len(args) == 2 else args
        data = function(*(x.handle.data for x in args))
        return tl.tensor(handle(data, args[0].dtype), args[0].type)

    return on_tensors


def compile_kernel(
    function: Any, signature: Mapping[str, str], warps: int, stages: int, target: Any
) -> Any:
    """For arguments of these types, each pointer on 16 bytes. No target means the current card."""
    aligned = {
        (i,): [["tt.divisibility", 16]]
        for i, kind in enumerate(signature.values())
        if kind.startswith("*")
    }
    options = {
        "num_warps": warps,
        "num_stages": stages,
        "enable_fp_fusion": True,
        "enable_reflect_ftz": False,  # or libdevice takes denormals for zero: log(1e-38) = -inf
    }
    source = triton.compiler.ASTSource(function, signature, attrs=aligned)
    with checked_cache():
        return triton.compile(source, target=target, options=options)


def shared_memory_of_card(index: int) -> int:
    """The most bytes for one block."""
    with checked_cache():  # the driver is built when it is first used
        return triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]


def shared_memory_of(kernel: Any) -> int:
    return kernel.metadata.shared


def load(kernel: Any) -> None:
    """Puts a compiled kernel on the current card, for good.

    From 3.8 on, Triton unloads a kernel whose object is freed. A CUDA graph may still hold the
    kernel then, and at exit the unloading fails with a traceback. So the object is never freed.
    """
    with checked_cache():
        kernel[1, 1, 1]  # Triton 3.6 builds a launcher for it too
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kernel))


def launcher(kernel: Any, grid: tuple[int, int, int]) -> Callable[..., None]:
    """It takes the kernel's arguments, with addresses for pointers, and a ``stream``."""
    return kernel[grid]
