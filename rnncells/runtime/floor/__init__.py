"""The floor: where no kernel of rnncells runs a stock step, torch's own operation does.

That is what the user had before, and it is several times as fast as the reference loop.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rnncells.backends.int8 import Int8Weight
from rnncells.backends.precision import is_autocast, precise, without_autocast
from rnncells.backends.walk import Walk
from rnncells.compat import autograd, dynamo
from rnncells.compat.modes import is_forward_mode, is_jit_tracing, is_observed
from rnncells.compat.probes import constant, lacking
from rnncells.compiler.ir.graph import Graph
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime import report, routing
from rnncells.runtime.dtypes import cast, result_dtype
from rnncells.runtime.floor import compiled, masks, operation
from rnncells.runtime.floor.stock import Call, by_reference, mode_of_graph

NAME = "torch's own operation"
ALWAYS_WIDENED = ("cpu",)  # the devices on which it never runs in 16 bits


def reason(x: Tensor) -> str | None:
    """Why a stock step on this input is for torch's operation; None if it is not."""
    if routing.setting.name != "auto" or x.is_meta or (is_observed() and not _is_run_here(x)):
        return None
    if x.dtype not in routing.FLOATS:
        return f"rnncells has no kernel for {x.dtype}"
    return lacking() or routing.transform_in_use() or routing.absence(x.device)


@constant
def breaks_graph(device: torch.device) -> bool:
    """Whether a layer should leave Dynamo's graph, as torch's does, to spare an operator's cost."""
    has_no_kernel = routing.setting.name == "auto" and bool(lacking() or routing.absence(device))
    return has_no_kernel and not routing.transform_in_use() and dynamo.may_break_graph()


def _is_run_here(x: Tensor) -> bool:
    """Whether a watched call runs on this machine. An exported one may find kernels elsewhere."""
    if torch.compiler.is_dynamo_compiling():
        can_train = autograd.CAN_RESUME_AUTOGRAD and not routing.transform_in_use()
        return can_train and not dynamo.is_exporting()
    return type(x) in (Tensor, torch.nn.Parameter) and not is_jit_tracing()


def attempt(
    call: Call, operands: Tensors, why: str, name: str = NAME, has_state: bool = True
) -> Tensors | None:
    """The results, in the dtype that they were computed in; None if torch cannot give them.

    ``has_state`` is false if the states are zeros that stand for none.
    """
    if not _fits(call, operands):
        return None
    operands = _converted(call, operands, has_state)
    if torch.compiler.is_dynamo_compiling():
        return compiled.run(call, operands)
    try:
        with without_autocast(operands[0]):
            results = masks.run(call, operands)
    except RuntimeError:
        if routing.transform_in_use():  # torch has no rule for vmap, and few for forward mode
            return None
        raise
    report.note(call.walk, name, why)
    return results


def again(call: Call, operands: Tensors) -> Tensors:
    """Results by operations that autograd can derive to any order, in float32 or float64."""
    operands = cast(operands, precise(operands[0].dtype))
    is_derived_twice = operands[0].device.type in operation.DERIVED_TWICE
    is_quick = is_derived_twice and not is_forward_mode() and _fits(call, operands)
    return (masks.run if is_quick else by_reference)(call, operands)


def call_of(graph: Graph, walk: Walk, operands: Tensors) -> tuple[Call, Tensors] | None:
    """A graph's loop as a call and its operands, if the step is a stock one."""
    has_resets = len(graph.inputs) > 1
    if lacking() or walk.reverse not in ((False,), (True,), (False, True)):
        return None
    if operands[0].shape[-1] != graph.inputs[0] or (has_resets and walk.reverse[0]):
        return None
    if (mode := mode_of_graph(graph)) is None:
        return None
    resets = resets_of(operands[1], walk) if has_resets else None
    return Call(mode, walk, resets), [operands[0], *operands[len(graph.inputs) :]]


def resets_of(flags: Tensor, walk: Walk) -> Tensor:
    """The inverse of ``scan.reset_flags``, if the first direction is forward."""
    return walk.time_major(flags)[..., 0] != 0


def _fits(call: Call, operands: Tensors) -> bool:
    """Torch takes no empty batch, and knows a projection by a narrower ``h``."""
    _, states, weights = call.split(operands)
    is_projected = len(weights) // states[0].shape[0] % 2 == 1
    if is_projected and states[0].shape[2] == states[1].shape[2]:
        return False
    return call.walk.steps != 0 and call.walk.batch != 0


def _converted(call: Call, operands: Tensors, has_state: bool) -> Tensors:
    """Torch's operation has one dtype for all, and in 16 bits it rounds the state at every step.

    So it runs in 16 bits only on a device that is built for that, and with no given state to round.
    """
    operands = [t.dequantize() if type(t) is Int8Weight else t for t in operands]
    x, states, weights = call.split(operands)
    would_round = has_state if is_autocast(x) else states[0].dtype != x.dtype
    if would_round or x.device.type in ALWAYS_WIDENED:
        return cast(operands, precise(x.dtype))
    dtype = result_dtype(x)
    return cast([x, *states], dtype) + _cast_as_block(weights, dtype)


def _cast_as_block(weights: Tensors, dtype: torch.dtype) -> list[Tensor]:
    """Weights that lie in one block keep their order in a new one, which cuDNN need not copy."""
    is_hidden = is_observed() or routing.transform_in_use()
    if weights[0].dtype == dtype or is_hidden or not any(w.storage_offset() for w in weights):
        return cast(weights, dtype)
    order = sorted(range(len(weights)), key=lambda i: weights[i].storage_offset())
    block = torch.cat([weights[i].flatten() for i in order]).to(dtype)
    parts = dict(zip(order, block.split([weights[i].numel() for i in order]), strict=True))
    return [parts[i].view(w.shape) for i, w in enumerate(weights)]
