"""The CPU back end: programs are lowered here and run by the engine in ``csrc/cpu``."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from rnncells.backends.cpu import machine, recycle, shaped
from rnncells.backends.cpu.lower import lower
from rnncells.backends.int8 import Int8Weight
from rnncells.backends.storage import check_storage
from rnncells.backends.walk import Walk
from rnncells.compat import flags, tensors
from rnncells.compat.forks import delaying_forks
from rnncells.compat.probes import constant
from rnncells.compiler.ir.graph import Graph
from rnncells.compiler.ir.program import Program

ABSENT = "the CPU engine was not built, or does not load"
_BUILDS = ("avx512", "avx2", "portable")
_FOLLOWS_RNN = functools.partial(flags.allows_bfloat16, "rnn")
_FOLLOWS_MATMUL = functools.partial(flags.allows_bfloat16, "matmul")

empty = tensors.empty_on_cpu


def builds() -> tuple[str, ...]:
    """The engine builds that this processor can run, best first.

    It follows torch, so ``ATEN_CPU_CAPABILITY=avx2`` limits the engine as it limits torch.
    """
    best = torch.backends.cpu.get_cpu_capability().lower()
    return _BUILDS[_BUILDS.index(best) if best in _BUILDS else -1 :]


@delaying_forks()
def load(build: str) -> ModuleType:
    module = importlib.import_module(f"rnncells.backends.cpu._{build}")
    classes = Tensor, Parameter, Int8Weight
    dtypes = torch.float, torch.double, torch.bfloat16, torch.float16
    module.accept(
        tensors.dlpack_exchange(),
        *classes,
        *dtypes,
        empty,
        recycle.empty,
        tensors.storage_queries(),
        machine.pool(),
        machine.l2_bytes(),
    )
    return module


@functools.cache
def engine() -> ModuleType | None:
    errors = []
    for build in builds():  # an old compiler may have made only the later ones
        try:
            return load(build)
        except ImportError as error:
            errors.append(error)
        except tensors.Missing as error:
            _warn(f"{error}, so rnncells runs without its CPU engine", "upgrade rnncells")
            return None
    cause = f"rnncells was installed without its CPU engine ({errors[0]})"
    _warn(cause, "install it again with a C++ compiler at hand")
    return None


def _warn(cause: str, cure: str) -> None:
    effect = "Loops on the CPU are no faster than plain PyTorch"
    warnings.warn(f"{cause}. {effect}; {cure}", stacklevel=3)


@constant
def multiplies_in(dtype: torch.dtype) -> bool:
    """Whether the processor has products of this 16-bit type. Parameters may then stay float32."""
    module = engine() if dtype == torch.bfloat16 else None
    return module is not None and module.has_bfloat16()


def refusal(graph: Graph, device: torch.device, dtype: torch.dtype) -> str | None:
    is_native = dtype in (torch.float32, torch.float64) or multiplies_in(dtype)
    if device.type != "cpu" or not is_native:
        return f"it cannot take {dtype} on {device}"
    return None if engine() else ABSENT


def run(program: Program, walk: Walk, arrays: list[Any], params: list[Any], first: int = 0) -> None:
    """As ``attempt``, but it retries with contiguous copies, and raises if those do not fit."""
    if program.is_shaped and (walk.lengths is not None or walk.batch_sizes is not None):
        return shaped.in_order(_run, program, walk, arrays, params)
    _run(program, walk, arrays, params, first)


def _run(
    program: Program, walk: Walk, arrays: list[Any], params: list[Any], first: int = 0
) -> None:
    if attempt(program, walk, arrays, params, first):
        return
    if not attempt(program, walk, readable(arrays), readable(params), first):
        raise misfit(arrays + params)


def readable(given: list[Any]) -> list[Any]:
    """As plain tensors with adjacent columns. Results are so already, and are not copied."""
    check_storage([x for x in given if x is not None])
    return [x if x is None else _stored(x).contiguous().as_subclass(Tensor) for x in given]


def _stored(x: Tensor) -> Tensor:
    """With its values in memory; torch leaves some negations and some zeros implicit."""
    return x.new_zeros(x.shape) if tensors.is_lazy_zero(x) else x.resolve_neg()


def misfit(given: list[Any]) -> ValueError:
    found = ", ".join(f"{tuple(x.shape)} {x.dtype}" for x in given if x is not None)
    return ValueError(f"the tensors do not fit the loop: {found}")


def attempt(
    program: Program, walk: Walk, arrays: list[Any], params: list[Tensor], first: int = 0
) -> bool:
    """Runs the program, unless the engine finds that any tensor does not fit it.

    An array that is only read may be None, for zeros. A state tensor may hold all levels of a
    layer; this call's directions start at index ``first``.
    """
    module = engine()
    assert module is not None
    if program.is_shaped:
        return shaped.attempt(module, program, walk, arrays, params)
    return module.run(lowered(program), walk, arrays, params, first, torch.get_num_threads())


def lowered(program: Program) -> object:
    """The program in the engine's form, which is the same for every build."""
    if "cpu" not in program.compiled:
        module = engine()
        assert module is not None
        program.compiled["cpu"] = module.read(lower(program, module.operations().split()))
        if module.has_bfloat16():
            module.set_bfloat16_test(program.compiled["cpu"], _bfloat16_test(program))
    return program.compiled["cpu"]


def _bfloat16_test(program: Program) -> Callable[[], bool]:
    """Whether torch's flags let float32 products be bfloat16. The engine asks in large calls.

    Of torch's recurrent operations only the LSTM layer is oneDNN's. The rest are matrix products.
    """
    is_lstm = program.is_layer and sum(x.kind == "final" for x in program.arrays) == 2
    return _FOLLOWS_RNN if is_lstm else _FOLLOWS_MATMUL
