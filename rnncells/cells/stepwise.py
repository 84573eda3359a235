"""Runs a step, and is the time loop for one that holds a convolution.

That loop is in Python, since each step calls torch's convolution and then a back end for the gates.
``torch.compile`` sees it as one operator, so that a graph serves every number of steps. The
operator's backward pass runs the loop again.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.precision import is_autocast
from rnncells.backends.walk import Walk
from rnncells.capture.step import Step
from rnncells.cells.compose import CONVOLUTION, assembler, call
from rnncells.cells.equations import Tensors
from rnncells.compat import dynamo
from rnncells.compat.autograd import CAN_RESUME_AUTOGRAD, with_autograd
from rnncells.compat.probes import constant, lacking
from rnncells.compat.trees import tree_leaves
from rnncells.compiler.tracing.trace import Equations
from rnncells.runtime import reference, routing
from rnncells.runtime.dtypes import result_dtype
from rnncells.runtime.masks import whole_lengths


def run(
    step: Step, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
) -> tuple[Any, Any]:
    """``Step.run`` for any step."""
    if step.refusal != CONVOLUTION:
        return step.run(inputs, state, walk, resets, fresh)
    groups = [step.params, step.sequences(inputs, walk), tree_leaves(state)]
    groups.append([] if fresh is None else tree_leaves(fresh))
    operands, counts = [x for group in groups for x in group], [len(group) for group in groups]
    is_compiled = torch.compiler.is_dynamo_compiling() and not dynamo.is_exporting()
    if is_compiled and CAN_RESUME_AUTOGRAD and not (routing.transform_in_use() or lacking()):
        x = groups[1][0]
        narrow = result_dtype(x) if is_autocast(x) else None
        options = (_enroll(step.equations), narrow, routing.setting.name, walk.reverse[0])
        results = torch.ops.rnncells.stepwise(
            operands, counts, *options, walk.batch_first, walk.lengths, resets
        )
    else:
        results = _loop(step.equations, operands, counts, walk, resets)
    edge = len(results) - counts[2]
    return step.assemble(results[:edge]), assembler(state)(results[edge:])


def channels_last(x: Tensor) -> Tensor:
    """Frames or a kernel with axis 1 last in memory. A convolution's result then has it so too."""
    if x.dim() < 3:
        return x
    # The view resets the strides of axes of size 1, from which torch guesses the layout.
    x = x.movedim(1, -1).contiguous()
    return x.view(x.shape).movedim(-1, 1)


def _autocast(x: Tensor, narrow: torch.dtype | None) -> torch.autocast:
    return torch.autocast(x.device.type, narrow, enabled=narrow is not None)


def _grouped(operands: Tensors, counts: list[int]) -> list[list[Tensor]]:
    """The parameters, the inputs, the states, and the states that resets go to."""
    rest = iter(operands)
    return [list(itertools.islice(rest, count)) for count in counts]


def _loop(
    equations: Equations, operands: Tensors, counts: list[int], walk: Walk, resets: Tensor | None
) -> list[Tensor]:
    params, inputs, states, fresh = _grouped(operands, counts)
    params = [channels_last(param) for param in params]
    step, first = functools.partial(call, equations), [h.unsqueeze(0) for h in states]
    outputs, finals = reference.scan(step, params, inputs, first, walk, resets, fresh or None)
    return [x.contiguous() for x in (*outputs, *(h.squeeze(0) for h in finals))]


_enrolled: dict[str, Equations] = {}


@constant
def _enroll(equations: Equations) -> str:
    """A name under which the operator finds the equations; it is the same in every process."""
    name = _spelled(equations)
    _enrolled[name] = equations
    return name


def _spelled(part: Any) -> str:
    if isinstance(part, tuple):
        return f"({', '.join(map(_spelled, part))})"
    return part.__name__ if callable(part) else repr(part)


def _forward(
    operands: Tensors,
    counts: list[int],
    name: str,
    narrow: torch.dtype | None,
    setting: str,
    reverse: bool,
    batch_first: bool,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> list[Tensor]:
    x = operands[counts[0]]
    steps, batch = x.shape[int(batch_first)], x.shape[1 - batch_first]
    lengths = None if lengths is None else whole_lengths(lengths, steps)
    walk = Walk(steps, batch, (reverse,), batch_first, lengths)
    with routing.use_backend(setting), _autocast(x, narrow):
        return _loop(_enrolled[name], operands, counts, walk, resets)


def _fake_forward(
    operands: Tensors, counts: list[int], name: str, narrow: Any, *rest: Any
) -> list[Tensor]:
    params, inputs, states, _ = _grouped(operands, counts)
    xs = [x.new_empty(states[0].shape[0], *x.shape[2:]) for x in inputs]
    with _autocast(xs[0], narrow):
        ys, new = call(_enrolled[name], params, xs, states)
    outputs = [y.new_empty(*inputs[0].shape[:2], *y.shape[1:]) for y in ys]
    return outputs + [h.new_empty(h.shape) for h in new]


def _backward(grads: Tensors, wanted: list[bool], operands: Tensors, *rest: Any) -> list[Tensor]:
    with with_autograd():
        leaves = [x.detach().requires_grad_(want) for x, want in zip(operands, wanted, strict=True)]
        pairs = zip(_forward(leaves, *rest), grads, strict=True)
        results, seeds = zip(*[(y, g) for y, g in pairs if y.requires_grad], strict=True)
        sources = list(itertools.compress(leaves, wanted))
        found = torch.autograd.grad(results, sources, seeds, materialize_grads=True)
    return [g.clone(memory_format=torch.contiguous_format) for g in found]


def _fake_backward(grads: Tensors, wanted: list[bool], operands: Tensors, *rest: Any) -> Tensors:
    return [x.new_empty(x.shape) for x in itertools.compress(operands, wanted)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    operands, *ctx.options, lengths, resets = inputs
    ctx.wanted = [x.requires_grad for x in operands]
    ctx.save_for_backward(*operands, lengths, resets)


def _differentiate(ctx: Any, grads: Tensors) -> tuple[Any, ...]:
    *operands, lengths, resets = ctx.saved_tensors
    rest = (*ctx.options, lengths, resets)
    found = iter(torch.ops.rnncells.stepwise_backward(grads, ctx.wanted, operands, *rest))
    return [next(found) if want else None for want in ctx.wanted], *[None] * len(rest)


_ARGUMENTS = (
    "Tensor[] operands, int[] counts, str equations, ScalarType? autocast, str backend, "
    "bool reverse, bool batch_first, Tensor? lengths, Tensor? resets"
)
_library = torch.library.Library("rnncells", "FRAGMENT")
for _name, _first, _real, _fake in (
    ("stepwise", "", _forward, _fake_forward),
    ("stepwise_backward", "Tensor[] grads, bool[] wanted, ", _backward, _fake_backward),
):
    _library.define(f"{_name}({_first}{_ARGUMENTS}) -> Tensor[]")
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rnncells::{_name}", _fake, lib=_library)
torch.library.register_autograd(
    "rnncells::stepwise", _differentiate, setup_context=_remember, lib=_library
)
