"""The plain PyTorch loop. It fixes the meaning of lengths and resets, and runs any step."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from rnncells.backends import recording, rolled
from rnncells.backends.walk import Walk, directed_resets, has_values
from rnncells.compat import dynamo
from rnncells.compiler.trace import Tensors

MOST_UNROLLED = 32  # steps; Inductor compiles each anew

# (this direction's parameters, inputs, states) -> (outputs, new states)
StepFunction = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]


def scan(
    step: StepFunction,
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
    walk: Walk,
    resets: Tensor | None = None,
    fresh: Tensors | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Runs ``step`` in each direction; the arguments are those of ``scan.scan``."""
    is_long = torch.compiler.is_dynamo_compiling() and not _is_short(walk.steps)
    loop = _eagerly if is_long and dynamo.may_break_graph() else _scan
    return loop(step, params, inputs, states, walk, resets, fresh)


def _is_short(steps: int) -> bool:
    """Whether a loop is worth compiling step by step, which holds for one T only."""
    return torch.fx.experimental.symbolic_shapes.has_static_value(steps) and steps <= MOST_UNROLLED


def _scan(
    step: StepFunction,
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
    walk: Walk,
    resets: Tensor | None,
    fresh: Tensors | None,
) -> tuple[list[Tensor], list[Tensor]]:
    inputs = [walk.time_major(x) for x in inputs]
    valid = walk.valid(inputs[0].device)
    if valid is not None and valid.numel():
        inputs = [_fill_padding(x, valid) for x in inputs]
    count = len(params) // len(walk.reverse)
    cuts = None if resets is None else directed_resets(resets, walk)
    outputs, finals = [], []
    for d, reverse in enumerate(walk.reverse):
        own, first = params[d * count : (d + 1) * count], [h[d] for h in states]
        cut = None if cuts is None else cuts[d]
        ys, last = _direction(step, own, inputs, first, reverse, valid, cut, fresh, _span(walk))
        outputs.append(ys)
        finals.append(last)
    joined = [ys[0] if len(ys) == 1 else torch.cat(ys, 2) for ys in zip(*outputs, strict=True)]
    return [walk.restore(y) for y in joined], [torch.stack(h) for h in zip(*finals, strict=True)]


_eagerly = dynamo.untraced(_scan)


def select(mask: Tensor, a: Tensor, b: Tensor | None) -> Tensor:
    """``a`` where the mask, which covers the leading axes, is true; else ``b`` or zero."""
    mask = mask.to(a.device).reshape(*mask.shape, *[1] * (a.dim() - mask.dim()))
    return torch.where(mask, a, a.new_zeros(()) if b is None else b)


def filled(rows: Tensor, x: Tensor, donor: Tensor) -> Tensor:
    """``x`` in the marked rows, and a detached copy of the row ``donor`` in the others.

    A row with no step to take repeats a real one. On anything else, zeros too, a step may give
    infinity, and the zero gradient of its discarded result would turn into NaN.
    """
    return select(rows, x, x.detach().index_select(rows.dim() - 1, donor.to(x.device)))


def _longest(valid: Tensor) -> Tensor:
    return valid.sum(0).argmax()[None]


def _fill_padding(x: Tensor, valid: Tensor) -> Tensor:
    x = filled(valid, x, _longest(valid))
    return select(valid.any(1), x, select(valid[0].any(), x[0].detach(), None))


def _span(walk: Walk) -> tuple[int, int] | None:
    """The shortest and the longest length, if they are at hand."""
    if walk.lengths is None or not (
        walk.lengths.is_cpu and has_values(walk.lengths) and walk.batch
    ):
        return None
    return int(walk.lengths.min()), int(walk.lengths.max())


def _direction(
    step: StepFunction,
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
    reverse: bool,
    valid: Tensor | None,
    resets: Tensor | None,
    fresh: Tensors | None,
    span: tuple[int, int] | None,
) -> tuple[Tensors, Tensors]:
    if inputs[0].shape[0] == 0:  # one discarded step tells what the outputs look like
        ys, _ = step(params, [x.new_zeros(x.shape[1:]) for x in inputs], states)
        return [y[None][:0] for y in ys], states
    if resets is not None:
        resets = resets if valid is None else resets & valid
        fresh = [torch.zeros_like(h) for h in states] if fresh is None else fresh
    masks = [mask for mask in (resets, valid) if mask is not None]

    donor = _longest(valid) if valid is not None and valid.numel() else None

    def masked_step(xs: Tensors, states: Tensors, t: int | None = None) -> tuple[Tensors, Tensors]:
        if resets is not None:
            cut = xs[-len(masks)]
            states = [select(cut, a, b) for a, b in zip(fresh or (), states, strict=True)]
        own = xs[: len(xs) - len(masks)]
        if donor is None or (span and t is not None and t < span[0]):
            return step(params, own, states)
        given = [filled(xs[-1], h, donor) for h in states]
        if span and t is not None and t >= max(span[1], 1):  # no row has this step
            return [y.detach() for y in step(params, own, given)[0]], states
        ys, new = step(params, own, given)
        return ys, [select(xs[-1], a, b) for a, b in zip(new, states, strict=True)]

    loop = (masked_step, [*inputs, *masks], states, reverse)
    outputs, states = (recording.is_exported(inputs[0]) and rolled.scan(*loop)) or _unrolled(*loop)
    return outputs if valid is None else [select(valid, y, None) for y in outputs], states


def _unrolled(
    step: Callable[[Tensors, Tensors, int], tuple[Tensors, Tensors]],
    inputs: Tensors,
    states: Tensors,
    reverse: bool,
) -> tuple[Tensors, Tensors]:
    steps, collected = list(enumerate(zip(*(x.unbind() for x in inputs), strict=True))), []
    for t, xs in steps[::-1] if reverse else steps:
        ys, states = step(xs, states, t)
        collected.append(ys)
    return [torch.stack(ys[::-1] if reverse else ys) for ys in zip(*collected, strict=True)], states
