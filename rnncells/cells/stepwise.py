"""Runs a step, and is the time loop for one that holds a convolution.

That loop is in Python, since each step calls torch's convolution and then a back end for the gates.
``torch.compile`` sees it as one operator, so that a graph serves every number of steps.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.precision import is_autocast
from rnncells.backends.walk import Walk
from rnncells.capture.step import CONVOLUTION, Step
from rnncells.compat import dynamo
from rnncells.compat.autograd import CAN_RESUME_AUTOGRAD
from rnncells.compat.modes import transform_in_use
from rnncells.compat.probes import lacking
from rnncells.compat.trees import arranged_like, tree_leaves
from rnncells.compiler.tracing.trace import Equations, Tensors, call
from rnncells.runtime import opaque, plain
from rnncells.runtime.dtypes import result_dtype
from rnncells.runtime.setting import setting, use_backend

Counts = tuple[int, ...]  # of the inputs, the states, the states that resets go to, and the params


def run(
    step: Step, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
) -> tuple[Any, Any]:
    """``Step.run`` for any step."""
    if step.refusal != CONVOLUTION:
        return step.run(inputs, state, walk, resets, fresh)
    restarts = [] if fresh is None else tree_leaves(fresh)
    groups = [step.sequences(inputs, walk), tree_leaves(state), restarts, step.params]
    operands, counts = [x for group in groups for x in group], tuple([len(x) for x in groups])
    is_compiled = torch.compiler.is_dynamo_compiling() and not dynamo.is_exporting()
    if is_compiled and CAN_RESUME_AUTOGRAD and not (transform_in_use() or lacking()):
        narrow = result_dtype(operands[0]) if is_autocast(operands[0]) else None
        job = (_in_operator, _results_like, step.equations, counts, narrow, setting.name)
        results = opaque.run(job, operands, walk, resets)
    else:
        results = _loop(step.equations, counts, operands, walk, resets)
    edge = len(results) - counts[1]
    return step.assemble(results[:edge]), arranged_like(state, results[edge:])


def channels_last(x: Tensor) -> Tensor:
    """Frames or a kernel with axis 1 last in memory. A convolution's result then has it so too."""
    if x.dim() < 3:
        return x
    # The view resets the strides of axes of size 1, from which torch guesses the layout.
    x = x.movedim(1, -1).contiguous()
    return x.view(x.shape).movedim(-1, 1)


def _autocast(x: Tensor, narrow: torch.dtype | None) -> torch.autocast:
    return torch.autocast(x.device.type, narrow, enabled=narrow is not None)


def _grouped(operands: Tensors, counts: Counts) -> list[list[Tensor]]:
    rest = iter(operands)
    return [list(itertools.islice(rest, count)) for count in counts]


def _loop(
    equations: Equations, counts: Counts, operands: Tensors, walk: Walk, resets: Tensor | None
) -> list[Tensor]:
    inputs, states, fresh, params = _grouped(operands, counts)
    params = [channels_last(param) for param in params]
    step, first = functools.partial(call, equations), [h.unsqueeze(0) for h in states]
    outputs, finals = plain.over_lists(step, params, inputs, first, walk, resets, fresh or None)
    return [x.contiguous() for x in (*outputs, *(h.squeeze(0) for h in finals))]


def _in_operator(
    equations: Equations, counts: Counts, narrow: Any, backend: str, operands: Tensors, *rest: Any
) -> list[Tensor]:
    with use_backend(backend), _autocast(operands[0], narrow):
        return _loop(equations, counts, operands, *rest)


def _results_like(
    equations: Equations, counts: Counts, narrow: Any, backend: str, operands: Tensors, _: int
) -> list[Tensor]:
    inputs, states, _fresh, params = _grouped(operands, counts)
    xs = [x.new_empty(states[0].shape[0], *x.shape[2:]) for x in inputs]
    with _autocast(xs[0], narrow):
        ys, new = call(equations, params, xs, states)
    outputs = [y.new_empty(*inputs[0].shape[:2], *y.shape[1:]) for y in ys]
    return outputs + [h.new_empty(h.shape) for h in new]
