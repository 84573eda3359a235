"""The floor: where no kernel of rnncells runs a stock step, torch's own operation does.

That is what the user had before, and it is several times as fast as the reference loop.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rnncells.backends.int8 import Int8Weight
from rnncells.backends.precision import HALVES, is_autocast, precise, without_autocast
from rnncells.backends.walk import Walk
from rnncells.compat import checkpoints
from rnncells.compat.autograd import is_in_backward_pass
from rnncells.compat.dispatch import is_in_custom_function
from rnncells.compat.modes import is_eager, is_forward_mode, transform_in_use
from rnncells.compat.probes import lacking
from rnncells.compiler.ir.graph import Graph
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime import matrix_units, opaque
from rnncells.runtime.dtypes import Dtypes, as_promised, cast, result_dtype
from rnncells.runtime.floor import operation, padding
from rnncells.runtime.floor.stock import Stock, by_reference, mode_of_graph

ALWAYS_WIDENED = ("cpu",)  # where torch's operation runs in 16 bits only on matrix units


def run(
    call: Stock, operands: Tensors, dtypes: Dtypes | None, has_state: bool = True
) -> Tensors | None:
    """The output and the final states of a call that ``fits``; None if torch raises after all.

    ``has_state`` is false if the states are zeros that stand for none.
    """
    x = operands[0]
    if Int8Weight in map(type, operands):
        operands = [t.dequantize() if type(t) is Int8Weight else t for t in operands]
    if x.dtype in HALVES or is_autocast(x):
        converted = _converted(call, operands, has_state)
        with without_autocast(x):
            found = _attempt(call, converted)
        return found and [y for ys in as_promised((found[:1], found[1:]), x, dtypes) for y in ys]
    return _attempt(call, operands)


def _attempt(call: Stock, operands: Tensors) -> Tensors | None:
    if torch.compiler.is_dynamo_compiling():
        job = (_in_operator, _results_like, call.mode)
        return opaque.run(job, operands, call.walk, call.resets)
    try:
        return padding.run(call, operands)
    except RuntimeError:
        if transform_in_use():  # torch has no rule for vmap, and few for forward mode
            return None
        raise


def draws_masks(walk: Walk, resets: Tensor | None) -> bool:
    """Whether cuDNN may do the dropout between a layer's levels, which makes them one call.

    It draws from a state of its own, which no checkpoint restores for its recomputation. A
    reentrant one runs first inside an ``autograd.Function``, and again in a backward pass.
    """
    if walk.lengths is not None or resets is not None or not is_eager():
        return False
    if not torch.backends.cudnn.enabled:  # which is how users of torch get a second derivative
        return False
    return not (checkpoints.innermost() or is_in_custom_function() or is_in_backward_pass())


def _in_operator(mode: str, operands: Tensors, walk: Walk, resets: Tensor | None) -> Tensors:
    with without_autocast(operands[0]):
        return padding.run(Stock(mode, walk, resets), operands)


def _results_like(mode: str, operands: Tensors, directions: int) -> Tensors:
    x, states = operands[0], operands[1 : 3 if mode == "LSTM" else 2]
    y = x.new_empty(*x.shape[:-1], directions * states[0].shape[2])
    return [y, *(h.new_empty(h.shape) for h in states)]


def again(call: Stock, operands: Tensors) -> Tensors:
    """Results by operations that autograd can derive to any order, in float32 or float64."""
    operands = cast(operands, precise(operands[0].dtype))
    is_derived_twice = operands[0].device.type in operation.DERIVED_TWICE
    is_quick = is_derived_twice and not is_forward_mode() and fits(call, operands)
    return (padding.run if is_quick else by_reference)(call, operands)


def as_stock(graph: Graph, walk: Walk, operands: Tensors) -> tuple[Stock, Tensors] | None:
    """A graph's loop as a call and its operands, if the step is a stock one."""
    has_resets = len(graph.inputs) > 1
    if lacking() or walk.reverse not in ((False,), (True,), (False, True)):
        return None
    if operands[0].shape[-1] != graph.inputs[0] or (has_resets and walk.reverse[0]):
        return None
    if (mode := mode_of_graph(graph)) is None:
        return None
    resets = walk.time_major(operands[1])[..., 0] != 0 if has_resets else None  # forward's flags
    return Stock(mode, walk, resets), [operands[0], *operands[len(graph.inputs) :]]


def fits(call: Stock, operands: Tensors) -> bool:
    """Whether torch's operation takes the call.

    It takes no empty batch, and no projection to the full width, since it tells that a layer has
    one by comparing the widths of ``h`` and ``c``.
    """
    if call.mode == "LSTM":
        entries, _, width = operands[1].shape
        if (len(operands) - 3) // entries % 2 == 1 and width == operands[2].shape[2]:
            return False
    return call.walk.steps != 0 and call.walk.batch != 0


def _converted(call: Stock, operands: Tensors, has_state: bool) -> Tensors:
    """Torch's operation has one dtype for all, and in 16 bits it rounds the state at every step.

    So it runs in 16 bits only on a device that is built for that, and with no given state to round.
    """
    x, states, weights = call.split(operands)
    would_round = has_state if is_autocast(x) else states[0].dtype != x.dtype
    has_units = is_eager() and matrix_units.win(operands, has_state)
    if would_round or (x.device.type in ALWAYS_WIDENED and not has_units):
        return cast(operands, precise(x.dtype))
    dtype = result_dtype(x)
    return cast([x, *states], dtype) + _cast_as_block(weights, dtype)


def _cast_as_block(weights: Tensors, dtype: torch.dtype) -> list[Tensor]:
    """Weights that lie in one block keep their order in a new one, which cuDNN need not copy."""
    if weights[0].dtype == dtype or not is_eager() or not any(w.storage_offset() for w in weights):
        return cast(weights, dtype)
    order = sorted(range(len(weights)), key=lambda i: weights[i].storage_offset())
    block = torch.cat([weights[i].flatten() for i in order]).to(dtype)
    parts = dict(zip(order, block.split([weights[i].numel() for i in order]), strict=True))
    return [parts[i].view(w.shape) for i, w in enumerate(weights)]
