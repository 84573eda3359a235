"""Which dtypes a loop computes in and gives back, under autocast and with 16-bit tensors."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from rnncells.backends.precision import is_autocast
from rnncells.compat.probes import constant
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.graph import CACHE_SIZE, ancestors
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import Results, Tensors

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # what kernels take


class Dtypes(NamedTuple):
    """The dtypes of a call under autocast: of its products' operands, and of each result."""

    products: torch.dtype
    outputs: tuple[torch.dtype, ...]
    states: tuple[torch.dtype, ...]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """None unless autocast applies to operations on ``x``."""
    return torch.get_autocast_dtype(x.device.type) if is_autocast(x) else None


def result_dtype(x: Tensor) -> torch.dtype:
    """Of a layer's or a built-in cell's outputs, given its input."""
    return autocast_dtype(x) or x.dtype


def state_dtype(x: Tensor) -> torch.dtype:
    """Of a layer's or a built-in cell's final states, given its input."""
    return torch.float32 if is_autocast(x) else x.dtype


def first_float(tensors: Tensors) -> Tensor:
    """The tensor that says whether autocast applies to a step."""
    for x in tensors:
        if x.is_floating_point():
            return x
    return tensors[0]


def cast(tensors: Tensors, dtype: torch.dtype) -> list[Tensor]:
    return [x if x.dtype == dtype else x.to(dtype) for x in tensors]


def cast_each(tensors: Tensors, dtypes: tuple[torch.dtype, ...]) -> list[Tensor]:
    pairs = zip(tensors, dtypes, strict=True)
    return [x if x.dtype == dtype else x.to(dtype) for x, dtype in pairs]


def as_promised(results: Results, x: Tensor, dtypes: Dtypes | None) -> Results:
    """The results in ``dtypes``, or else in those of a layer whose input is ``x``."""
    outputs, finals = results
    if dtypes is None:
        return cast(outputs, result_dtype(x)), cast(finals, state_dtype(x))
    return cast_each(outputs, dtypes.outputs), cast_each(finals, dtypes.states)


@constant
@functools.lru_cache(CACHE_SIZE)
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
    if (graph := stored.loads(text)).is_shaped:
        return None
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


def mismatch(inputs: Tensors, others: Tensors, may_mix: bool = False) -> str | None:
    """Why no kernel takes these tensors together. Inputs after the first may be truth values.

    Under autocast, or if they ``may_mix``, float32 and 16-bit tensors go together.
    """
    first = inputs[0]
    if first.dtype not in FLOATS:
        return f"a tensor is {first.dtype}"
    if len(inputs) == 1 and not others:
        return None
    dtype, device = first.dtype, first.device
    numbers = [x for x in inputs[1:] if x.dtype != torch.bool or x.device != device]
    for x in (*numbers, *others):
        if x.dtype not in FLOATS:
            return f"a tensor is {x.dtype}"
        is_alike = x.dtype == dtype or (
            torch.float64 not in (x.dtype, dtype) and (may_mix or is_autocast(x))
        )
        if x.device != device or not is_alike:
            return f"one tensor is {dtype} on {device} and another is {x.dtype} on {x.device}"
    return None
