"""Which dtypes a loop computes in and gives back, under autocast and with 16-bit tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from rnncells.compat.modes import is_any_autocast_enabled
from rnncells.compat.probes import constant
from rnncells.compiler import plan, stored
from rnncells.compiler.graph import ancestors
from rnncells.compiler.trace import Results, Tensors

HALVES = (torch.float16, torch.bfloat16)


class Dtypes(NamedTuple):
    """The dtypes of a call under autocast: of its products' operands, and of each result."""

    products: torch.dtype
    outputs: tuple[torch.dtype, ...]
    states: tuple[torch.dtype, ...]


def precise(dtype: torch.dtype) -> torch.dtype:
    """The dtype of states, sums and saved values: float32, or the call's own if that is wider.

    In bfloat16 a forget gate of 0.999 would be 1, and a sum of ones would stop at 256.
    """
    return torch.promote_types(dtype, torch.float32)


def is_autocast(x: Tensor) -> bool:
    """Whether autocast applies to operations on ``x``."""
    if not (is_any_autocast_enabled() or x.is_mps):  # torch's quick test leaves MPS out
        return False
    kind = x.device.type
    eligible = x.is_floating_point() and x.dtype != torch.float64 and kind != "meta"
    return eligible and torch.is_autocast_enabled(kind)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    if is_autocast(x):
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()


def result_dtype(x: Tensor) -> torch.dtype:
    """Of a layer's or a built-in cell's outputs, given its input."""
    return torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype


def state_dtype(x: Tensor) -> torch.dtype:
    """Of a layer's or a built-in cell's final states, given its input."""
    return torch.float32 if is_autocast(x) else x.dtype


def cast(tensors: Tensors, dtype: torch.dtype) -> list[Tensor]:
    return [x if x.dtype == dtype else x.to(dtype) for x in tensors]


def cast_each(tensors: Tensors, dtypes: tuple[torch.dtype, ...]) -> list[Tensor]:
    pairs = zip(tensors, dtypes, strict=True)
    return [x if x.dtype == dtype else x.to(dtype) for x, dtype in pairs]


def widened(tensors: Tensors) -> list[Tensor]:
    return [x.float() if x.dtype in HALVES else x for x in tensors]


def as_promised(results: Results, x: Tensor, dtypes: Dtypes | None) -> Results:
    """The results in ``dtypes``, or else in those of a layer whose input is ``x``."""
    outputs, finals = results
    if dtypes is None:
        return cast(outputs, result_dtype(x)), cast(finals, state_dtype(x))
    return cast_each(outputs, dtypes.outputs), cast_each(finals, dtypes.states)


@constant
def narrowed(
    text: str,
    products: torch.dtype,
    given: tuple[torch.dtype, ...],
    float_outputs: bool,
    float_states: bool,
    rounds_weights: bool,
) -> tuple[str, tuple[torch.dtype, ...]] | None:
    """The stored graph and its operands' dtypes for 16-bit products; None if it cannot have them.

    As in autocast, a value is rounded only on its way into a product. The first operand tells a
    back end the products' dtype, so there are none if it has to stay float32. The CPU engine
    rounds weights as it reads them; for the others, ``rounds_weights`` has that done here.
    """
    return _narrowed(text, products, given, float_outputs, float_states, rounds_weights)


@functools.lru_cache(plan.CACHE_SIZE)  # Dynamo would trace a cached function, marked or not
def _narrowed(
    text: str,
    products: torch.dtype,
    given: tuple[torch.dtype, ...],
    float_outputs: bool,
    float_states: bool,
    rounds_weights: bool,
) -> tuple[str, tuple[torch.dtype, ...]] | None:
    graph = stored.loads(text)
    inputs, arrays = len(graph.inputs), len(graph.inputs) + len(graph.states)
    weights = {x.blocks[0].array for x in ancestors(graph.outputs + graph.updates) if x.op == "dot"}

    def is_narrow(i: int) -> bool:
        if i < inputs:
            return given[i] in (products, torch.bool) or plan.only_multiplied(graph)[i]
        if i < arrays:
            return not float_states
        is_weight = (i - arrays) % len(graph.params) in weights
        return given[i] == products or (rounds_weights and is_weight)

    if not is_narrow(0):
        return None
    text = stored.dumps(dataclasses.replace(graph, float_outputs=True)) if float_outputs else text
    return text, tuple(products if is_narrow(i) else torch.float32 for i in range(len(given)))
