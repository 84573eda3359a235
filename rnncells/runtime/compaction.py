"""Turns a call with a ``mask`` into one with lengths, which every route can run.

Each row's real steps move to its front, in order, and the skipped ones become its padding. The
outputs then move back, so the padding's zeros land on the skipped steps.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rnncells.backends.walk import Walk, moved
from rnncells.compat.modes import is_eager
from rnncells.compat.trees import map_leaves


class Compaction:
    """The ``walk`` and ``resets`` of the call with lengths, and the moves to it and back.

    ``mask`` and ``resets`` are ``(T, B)``. No value is read on the host, so nothing waits for a
    device, and one traced graph serves all masks.
    """

    def __init__(self, walk: Walk, mask: Tensor, resets: Tensor | None) -> None:
        real = real_steps(walk, mask)
        counts = real.long()
        lengths, earlier = counts.sum(0), counts.cumsum(0) - counts
        steps = torch.arange(walk.steps, device=real.device)[:, None]
        places = torch.where(real, earlier, lengths + steps - earlier)
        self.walk = Walk(walk.steps, walk.batch, walk.reverse, walk.batch_first, lengths)
        self.resets = None if resets is None else _at_next_real_step(resets, earlier)
        self._places = _tokens(places, walk)
        tokens = torch.arange(walk.steps * walk.batch, device=real.device)
        self._sources = tokens.scatter(0, self._places, tokens)

    def compact(self, inputs: Any) -> Any:
        return _permuted(inputs, self._sources, self._places)

    def spread(self, outputs: Any) -> Any:
        return _permuted(outputs, self._places, self._sources)


def real_steps(walk: Walk, mask: Tensor) -> Tensor:
    """``(T, B)``, true at the steps that both the mask and the lengths allow."""
    if walk.lengths is None:
        return mask
    device = walk.lengths.device if mask.is_cpu else mask.device
    return moved(mask, device) & walk.valid(device)  # type: ignore[operator]


def in_place(walk: Walk, mask: Tensor) -> Walk:
    """The walk with which the CPU engine skips steps where they lie, and needs no compaction."""
    return walk._replace(lengths=walk.time_major(real_steps(walk, mask)))


def late_resets(walk: Walk, mask: Tensor, resets: Tensor) -> Tensor:
    """``(B,)``, true for a row with a reset that no real step follows. The padding has none."""
    counts = moved(real_steps(walk, mask), resets.device).long()
    is_late = resets & (counts.cumsum(0) - counts == counts.sum(0))
    return real_steps(walk, is_late).any(0)


def _at_next_real_step(resets: Tensor, earlier: Tensor) -> Tensor:
    """A step's count of ``earlier`` real ones is the place of the first real step from it on."""
    places = moved(earlier, resets.device)
    return torch.zeros_like(places).scatter_add(0, places, resets.long()) > 0


def _tokens(steps: Tensor, walk: Walk) -> Tensor:
    """``(T, B)`` numbers of steps, as indices into a sequence with its first two axes joined."""
    rows = torch.arange(walk.batch, device=steps.device)
    if walk.batch_first:
        return (steps + rows * walk.steps).t().flatten()
    return (steps * walk.batch + rows).flatten()


def _permuted(sequences: Any, sources: Tensor, inverse: Tensor) -> Any:
    def permute(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        tokens, order = x.flatten(0, 1), moved(sources, x.device)
        if tokens.requires_grad and is_eager():
            return _Permutation.apply(tokens, order, moved(inverse, x.device)).view(x.shape)
        return tokens.index_select(0, order).view(x.shape)

    return map_leaves(permute, sequences)


class _Permutation(torch.autograd.Function):
    """``index_select`` with a gather as its backward pass, 5 times as quick as torch's sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.inverse = inverse
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else grad.index_select(0, ctx.inverse), None, None
