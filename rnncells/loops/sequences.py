"""Operations on padded sequences. Padding may hold anything: it reaches no result or gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rnncells.backends.walk import Walk, select
from rnncells.runtime.masks import as_lengths


def sequence_mask(x: Tensor, lengths: Any, value: Any = 0, batch_first: bool = False) -> Tensor:
    """``x`` ``(T, B, ...)`` with ``value`` at every step from each row's length on."""
    walk = _walk(x, lengths, batch_first)
    valid = walk.valid(x.device)
    assert valid is not None
    return select(walk.time_major(valid), x, torch.as_tensor(value, dtype=x.dtype, device=x.device))


def sequence_last(x: Tensor, lengths: Any, batch_first: bool = False) -> Tensor:
    """Each row's last step, ``(B, ...)``; zeros for a row of length 0."""
    walk = _walk(x, lengths, batch_first)
    if walk.steps == 0:
        return x.new_zeros(walk.batch, *x.shape[2:])
    return walk.last(x)


def sequence_reverse(x: Tensor, lengths: Any, batch_first: bool = False) -> Tensor:
    """``x`` with each row's steps reversed within its length; the padding stays where it is."""
    walk = _walk(x, lengths, batch_first)
    return walk.restore(walk.flipped(walk.time_major(x)))


def _walk(x: Tensor, lengths: Any, batch_first: bool) -> Walk:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    if x.dim() < 2:
        raise ValueError(f"x must have a time and a batch axis, got shape {tuple(x.shape)}")
    steps, batch = x.shape[int(batch_first)], x.shape[1 - batch_first]
    return Walk(steps, batch, batch_first=batch_first, lengths=as_lengths(lengths, steps, batch))
