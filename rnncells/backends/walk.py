"""Which steps of which rows a loop visits, and how its sequences are laid out."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rnncells.compat.modes import count_dispatch_modes, is_jit_tracing


class Walk(NamedTuple):
    """Sequences are ``(T, B, ...)``, ``(B, T, ...)`` if ``batch_first``, or packed ``(N, ...)``.

    The CPU engine reads these fields by position.
    """

    steps: int
    batch: int
    reverse: tuple[bool, ...] = (False,)  # one entry per direction; there are one or two
    batch_first: bool = False
    lengths: Tensor | None = None  # int64 (B,), on any device; only host values are checked
    batch_sizes: Tensor | None = None  # int64 (T,), on the host; given if sequences are packed

    def valid(self, device: torch.device) -> Tensor | None:
        """``(T, B)``, true where a row has a step; None if all have."""
        if self.batch_sizes is not None:
            return _moved(
                torch.arange(self.batch, device="cpu") < self.batch_sizes[:, None], device
            )
        if self.lengths is not None:
            return torch.arange(self.steps, device=device)[:, None] < _moved(self.lengths, device)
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
        return _moved(self.lengths, device).long().clamp(0, self.steps)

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
        return self._replace(reverse=tuple(not reverse for reverse in self.reverse))


def as_lengths(lengths: Any, steps: int, batch: int | None) -> Tensor:
    """A user's ``lengths`` as a tensor of shape ``(B,)``; ``batch`` is None if unbatched."""
    lengths = as_tensor("lengths", lengths)
    if batch is None and lengths.dim() == 0:
        lengths = lengths[None]
    rows = 1 if batch is None else batch
    if lengths.dim() != 1 or lengths.shape[0] != rows:
        raise ValueError(
            f"lengths has shape {tuple(lengths.shape)} but the batch has {rows} rows; "
            "pass one length per row"
        )
    if lengths.dtype == torch.bool:
        raise TypeError("lengths must hold numbers of steps, got torch.bool")
    # Values are not known while tracing; the operator checks them when it runs.
    return whole_lengths(lengths, steps) if has_values(lengths) else lengths


def whole_lengths(lengths: Tensor, steps: int) -> Tensor:
    """A copy of ``lengths`` as int64, checked if that takes no wait for a device."""
    if lengths.is_cpu:
        for length in dict.fromkeys(lengths.tolist()):
            if not 0 <= length <= steps or length % 1:
                raise ValueError(f"lengths must be whole numbers from 0 to {steps}, got {length}")
    return lengths.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


def as_resets(resets: Any, walk: Walk, batched: bool, device: torch.device) -> Tensor:
    """A user's ``resets`` as a bool tensor of shape ``(T, B)``."""
    resets = as_tensor("resets", resets)
    shape = (walk.batch, walk.steps) if walk.batch_first else (walk.steps, walk.batch)
    expected = shape if batched else (walk.steps,)
    if resets.shape != expected:
        raise ValueError(f"resets must have shape {expected}, got {tuple(resets.shape)}")
    if resets.dtype != torch.bool and resets.is_cpu and has_values(resets):
        others = resets[(resets != 0) & (resets != 1)]
        if len(others):
            raise ValueError(f"resets must hold only 0 and 1, got {others[0].item()}")
    return walk.time_major(_moved(resets.bool(), device).reshape(shape))


def directed_resets(resets: Tensor, walk: Walk) -> list[Tensor]:
    """For each direction, where ``(T, B)`` the state is reset before the step.

    Going backward, the boundary before step t is crossed on the way to step t - 1.
    """
    if not any(walk.reverse):
        return [resets] * len(walk.reverse)
    valid = walk.valid(resets.device)
    inside = resets if valid is None else resets & valid
    backward = torch.cat([inside, inside.new_zeros(1, walk.batch)])[1:]
    return [backward if reverse else resets for reverse in walk.reverse]


def as_tensor(name: str, values: Any) -> Tensor:
    if not isinstance(values, Tensor):
        if hasattr(values, "__array_interface__") and not is_dynamo_compiling():
            values = values.astype("float64" if values.dtype.kind in "iuf" else values.dtype).copy()
        try:
            values = torch.tensor(values, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a list, array or tensor of numbers: {error}") from None
    if values.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {values.dtype}")
    return values.detach()


def _moved(mask: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable host memory is staged at once, so it need not wait for the device."""
    return mask.to(
        device,
        non_blocking=device.type == "cuda"
        and has_values(mask)
        and mask.is_cpu
        and not mask.is_pinned(),
    )


def is_observed() -> bool:
    """Whether a compiler, a tracer or a dispatch mode is watching this thread's operations.

    ``torch.compiler.is_compiling`` would also be true while another thread compiles.
    """
    return is_dynamo_compiling() or count_dispatch_modes() > 0 or is_jit_tracing()


def has_values(x: Tensor) -> bool:
    """Whether Python may read the tensor: it is not being traced, and ``vmap`` hides no axis."""
    return not is_observed() and type(x) is Tensor and torch.func.debug_unwrap(x).dim() == x.dim()
