"""Which steps of which rows a loop visits, and how its sequences are laid out."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rnncells.compat.modes import has_values


class Walk(NamedTuple):
    """Sequences are ``(T, B, ...)``, ``(B, T, ...)`` if ``batch_first``, or packed ``(N, ...)``.

    The CPU engine reads these fields by position. It alone also takes a bool mask of the real
    steps, laid out like the sequences, in the place of ``lengths``. Only the shortcut and
    repeated calls pass one.
    """

    steps: int
    batch: int
    reverse: tuple[bool, ...] = (False,)  # one entry per direction; there are one or two
    batch_first: bool = False
    lengths: Tensor | None = None  # int64 (B,), on any device; only host values are checked
    batch_sizes: Tensor | None = None  # int64 (T,), on the host; given if sequences are packed

    def has_mask(self) -> bool:
        return self.lengths is not None and self.lengths.dtype == torch.bool

    def kept(self) -> Walk:
        """With a copy of any mask, which the caller may change before the backward pass."""
        return self._replace(lengths=self.lengths.clone()) if self.has_mask() else self  # type: ignore[union-attr]

    def valid(self, device: torch.device) -> Tensor | None:
        """``(T, B)``, true where a row has a step; None if all have."""
        if self.batch_sizes is not None:
            return moved(torch.arange(self.batch, device="cpu") < self.batch_sizes[:, None], device)
        if self.lengths is not None:
            return torch.arange(self.steps, device=device)[:, None] < moved(self.lengths, device)
        return None

    def time_major(self, x: Tensor) -> Tensor:
        """A sequence as ``(T, B, ...)``. Unpacking leaves other steps' values in the padding."""
        if self.batch_sizes is None:
            return x.transpose(0, 1) if self.batch_first else x
        starts = self.batch_sizes.cumsum(0) - self.batch_sizes
        tokens = starts[:, None] + torch.arange(self.batch, device="cpu")
        return x[tokens.clamp(max=len(x) - 1)]

    def restore(self, y: Tensor) -> Tensor:
        """The inverse of ``time_major``."""
        if self.batch_sizes is None:
            return y.transpose(0, 1).contiguous() if self.batch_first else y
        return y[self.valid(torch.device("cpu"))]

    def ends(self, device: torch.device) -> Tensor:
        """The lengths, kept within the sequence since those on a GPU are not checked."""
        assert self.lengths is not None
        return moved(self.lengths, device).long().clamp(0, self.steps)

    def last(self, x: Tensor) -> Tensor:
        """Each row's last step of a sequence with lengths; zeros if it has none."""
        ends, rows = self.ends(x.device), torch.arange(self.batch, device=x.device)
        found = self.time_major(x)[(ends - 1).clamp(min=0), rows]
        return found.where((ends > 0).view(-1, *[1] * (found.dim() - 1)), found.new_zeros(()))

    def flipped(self, x: Tensor) -> Tensor:
        """A time-major sequence with each row reversed within its length."""
        if self.lengths is None:
            return x.flip(0)
        steps, ends = torch.arange(self.steps, device=x.device)[:, None], self.ends(x.device)
        sources = torch.where(steps < ends, ends - 1 - steps, steps)
        return x[sources, torch.arange(self.batch, device=x.device)]

    def turned(self) -> Walk:
        """The walk of the backward pass."""
        steps, batch, reverse, *layout = self  # ``_replace`` would add 1% to a small training call
        return Walk(steps, batch, tuple([not each for each in reverse]), *layout)  # type: ignore[arg-type]


def moved(mask: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable host memory is staged at once, so it need not wait for the device."""
    return mask.to(
        device,
        non_blocking=device.type == "cuda"
        and has_values(mask)
        and mask.is_cpu
        and not mask.is_pinned(),
    )


def select(mask: Tensor, a: Tensor, b: Tensor | None) -> Tensor:
    """``a`` where the mask, which covers the leading axes, is true; else ``b`` or zero."""
    if mask.dim() != a.dim():  # it may end in an axis of size 1
        mask = mask.reshape((*mask.shape, *[1] * a.dim())[: max(a.dim(), 1)])
    mask = mask if mask.device == a.device else mask.to(a.device)
    return torch.where(mask, a, a.new_zeros(()) if b is None else b)
