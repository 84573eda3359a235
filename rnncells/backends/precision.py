"""The precision that states and sums keep when products are 16-bit, as under autocast."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from rnncells.compat.modes import is_any_autocast_enabled
from rnncells.compiler.tracing.trace import Tensors

HALVES = (torch.float16, torch.bfloat16)


def precise(dtype: torch.dtype) -> torch.dtype:
    """The dtype of states, sums and saved values: float32, or the call's own if that is wider.

    In bfloat16 a forget gate of 0.999 would be 1, and a sum of ones would stop at 256.
    """
    return dtype if dtype == torch.float32 else torch.promote_types(dtype, torch.float32)


def is_autocast(x: Tensor) -> bool:
    """Whether autocast applies to operations on ``x``."""
    if not (is_any_autocast_enabled() or x.is_mps):  # torch's quick test leaves MPS out
        return False
    kind = x.device.type
    eligible = x.is_floating_point() and x.dtype != torch.float64 and kind != "meta"
    return eligible and torch.is_autocast_enabled(kind)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    if is_autocast(x):
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()


def widened(tensors: Tensors) -> list[Tensor]:
    return [x.float() if x.dtype in HALVES else x for x in tensors]


def go_together(a: Tensor, b: Tensor) -> bool:
    """Whether they have one device and one dtype, or two dtypes that autocast reconciles."""
    return a.device == b.device and (a.dtype == b.dtype or (is_autocast(a) and is_autocast(b)))
