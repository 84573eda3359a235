"""The floor: where no kernel of rnncells runs a stock step, torch's own operation does.

That is what the user had before, and it is several times as fast as the reference loop.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rnncells.backends import choice, report
from rnncells.backends.dtypes import cast, is_autocast, precise, without_autocast
from rnncells.backends.floor import compiled, masks, operation
from rnncells.backends.floor.stock import Call, by_reference, mode_of_graph
from rnncells.backends.int8 import Int8Weight
from rnncells.backends.walk import Walk, is_observed
from rnncells.compat import autograd, dynamo
from rnncells.compat.modes import is_forward_mode, is_jit_tracing
from rnncells.compat.probes import lacking
from rnncells.compiler.graph import Graph
from rnncells.compiler.trace import Tensors

NAME = "torch's own operation"


def reason(x: Tensor) -> str | None:
    """Why a stock step on this input is for torch's operation; None if it is not."""
    if choice.setting.name != "auto" or x.is_meta or (is_observed() and not _is_run_here(x)):
        return None
    if x.dtype not in choice.FLOATS:
        return f"rnncells has no kernel for {x.dtype}"
    return lacking() or choice.transform_in_use() or choice.absence(x.device)


def _is_run_here(x: Tensor) -> bool:
    """Whether a watched call runs on this machine. An exported one may find kernels elsewhere."""
    if torch.compiler.is_dynamo_compiling():
        can_train = autograd.CAN_RESUME_AUTOGRAD and not choice.transform_in_use()
        return can_train and not dynamo.is_exporting()
    return type(x) in (Tensor, torch.nn.Parameter) and not is_jit_tracing()


def attempt(call: Call, operands: Tensors, why: str, name: str = NAME) -> Tensors | None:
    """The results, which may be more precise than the operands; None if torch cannot give them."""
    if not _fits(call, operands):
        return None
    operands = _converted(operands)
    if torch.compiler.is_dynamo_compiling():
        return compiled.run(call, operands)
    try:
        with without_autocast(operands[0]):
            results = masks.run(call, operands)
    except RuntimeError:
        if choice.transform_in_use():  # torch has no rule for vmap, and few for forward mode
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


def _converted(operands: Tensors) -> Tensors:
    """Torch's operation has one dtype for all, and in 16 bits it rounds the state at every step.

    So it runs in float32, unless the whole call is 16-bit on a device that is built for that.
    """
    x = operands[0]
    operands = [t.dequantize() if type(t) is Int8Weight else t for t in operands]
    is_widened = x.is_cpu or is_autocast(x) or operands[1].dtype != x.dtype
    return cast(operands, precise(x.dtype) if is_widened else x.dtype)
