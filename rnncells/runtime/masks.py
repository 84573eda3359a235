"""A user's ``lengths``, ``resets`` and ``mask``, checked and put into the forms that loops take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rnncells.backends.walk import Walk, moved
from rnncells.compat.modes import has_values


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
    return moved(as_flags("resets", resets, walk, batched), device)


def as_flags(name: str, flags: Any, walk: Walk, batched: bool) -> Tensor:
    """A user's truth value for each step as bools of shape ``(T, B)``, on their own device."""
    flags = as_tensor(name, flags)
    shape = (walk.batch, walk.steps) if walk.batch_first else (walk.steps, walk.batch)
    expected = shape if batched else (walk.steps,)
    if flags.shape != expected:
        raise ValueError(f"{name} must have shape {expected}, got {tuple(flags.shape)}")
    if flags.dtype != torch.bool and flags.is_cpu and has_values(flags):
        others = flags[(flags != 0) & (flags != 1)]
        if len(others):
            raise ValueError(f"{name} must hold only 0 and 1, got {others[0].item()}")
    return walk.time_major(flags.bool().reshape(shape))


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


def reset_flags(resets: Tensor, walk: Walk) -> Tensor:
    """Resets as the input that a graph reads them from: a truth value for each direction."""
    return walk.time_major(torch.stack(directed_resets(resets, walk), 2))  # it only swaps two axes
