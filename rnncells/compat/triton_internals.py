"""The parts of Triton that its documentation does not promise. Importing this imports Triton.

A function here raises if a name that it needs is gone. ``backends.triton.obstacle`` tries them
before any loop runs, and gives the error as its reason.
"""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import triton
import triton.language as tl

from rnncells.compat.probes import optional
from rnncells.compat.triton_cache import checked_cache

# Triton appends two parameters to every kernel, for scratch memory that ours do not use. The driver
# reads as many as a kernel has, so the spare ones only keep it in bounds if a release adds more.
HIDDEN_ARGUMENTS = (0,) * 4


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
    function: Any, signature: Mapping[str, str], warps: int, stages: int, architecture: int
) -> Any:
    """For arguments of these types, each pointer on 16 bytes.

    With the card named, Triton never starts its own driver, which it would build with a C compiler.
    """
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
    target = pkgutil.resolve_name("triton.backends.compiler:GPUTarget")("cuda", architecture, 32)
    with checked_cache():
        return triton.compile(source, target=target, options=options)


def binary_of(kernel: Any) -> tuple[bytes, str, int, int]:
    """A compiled kernel's image, its name there, and a block's threads and shared bytes."""
    facts = kernel.metadata
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise RuntimeError("a kernel asks for scratch memory, which only Triton's launcher gives")
    return kernel.asm["cubin"], facts.name, 32 * facts.num_warps, facts.shared
