"""The random numbers that a captured step draws.

A plain loop draws them as it goes, so the cells of one step take turns at the generator. To give
the same numbers, a fused loop waits until the whole step is known, and then draws in that order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.compat.modes import is_observed
from rnncells.compiler.tracing.draws import Draw, draw_into
from rnncells.compiler.tracing.trace import Equations, Results, Tensors, call


class Pending(NamedTuple):
    """Stands among a step's extras for a sequence of numbers that are not drawn yet."""

    draw: Draw
    like: Tensor


Extras = Sequence[Tensor | Pending]


def reserve(draws: Sequence[Draw], like: Tensor, walk: Walk) -> Extras:
    """The extras for these draws. Only an eager call on the CPU promises the plain loop's numbers,
    so only there are they left pending.
    """
    draws = [Draw(*draw) for draw in draws]  # Dynamo hands them over as plain tuples
    if like.is_cpu and not is_observed():
        return [Pending(draw, like) for draw in draws]
    return [walk.time_major(_drawn(draw, like, walk.steps, walk.batch)) for draw in draws]


def settle(extras: Extras, walk: Walk, is_fused: bool) -> list[Tensor]:
    """The extras as tensors. In a Python loop the pending ones stay empty, for ``on_time``."""
    if not any(isinstance(x, Pending) for x in extras):
        return list(extras)  # type: ignore[arg-type]
    settled, noise = [], []
    for x in extras:
        if isinstance(x, Pending):
            sequence = x.like.new_empty(walk.steps, walk.batch, *x.draw.shape if is_fused else [0])
            noise.append((sequence.unbind(), x.draw))
            x = walk.time_major(sequence)
        settled.append(x)
    for t in range(walk.steps if is_fused else 0)[:: -1 if walk.reverse[0] else 1]:
        for steps, draw in noise:
            draw_into(steps[t], draw)
    return settled


def on_time(
    equations: Equations, draws: Sequence[Draw], params: Tensors, inputs: Tensors, states: Tensors
) -> Results:
    """The equations in a Python loop: their last inputs, which ``settle`` left empty, are drawn."""
    first = len(inputs) - len(draws)
    drawn = [_drawn(draw, x, len(x)) for draw, x in zip(draws, inputs[first:], strict=True)]
    return call(equations, params, [*inputs[:first], *drawn], states)


def _drawn(draw: Draw, like: Tensor, *leading: int) -> Tensor:
    numbers = like.new_empty(*leading, *draw.shape)
    draw_into(numbers, draw)
    return numbers
