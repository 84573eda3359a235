"""Random masks for dropout and zoneout, and keeping them between steps that are made by hand."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compat.layers import descendants
from rnncells.compat.modes import is_eager

# Below this many elements the fixed cost of ``_from_bytes``, about ten calls, outweighs its gain.
_BULK = 2**14


def draw(shape: Sequence[int], rate: float, like: Tensor) -> Tensor:
    """A mask that is 1 with probability ``rate``, else 0. A seed gives the same in every dtype."""
    if not (like.is_cpu and is_eager()):
        return (torch.rand(shape, dtype=torch.float32, device=like.device) < rate).to(like.dtype)
    # One step's mask takes the numbers that a captured step would, however large it is.
    if len(shape) > like.dim() and math.prod(shape) >= _BULK:
        return _from_bytes(math.prod(shape), rate).view(shape).to(like.dtype)
    return torch.rand(shape, dtype=torch.float32, device="cpu").lt_(rate).to(like.dtype)


def _from_bytes(count: int, rate: float) -> Tensor:
    """Spends 8 random bits on an element where ``rand`` spends 32: the CPU's generator is serial.

    A byte gives the rarer outcome its probability, rounded down to 1/256. A Poisson number of
    uniform hits, which strike each element independently, makes up the rest exactly.
    """
    rare = min(rate, 1 - rate)
    cut = int(rare * 256)
    words = torch.empty((count + 7) // 8, dtype=torch.int64, device="cpu").random_(-(2**63), None)
    values = words.view(torch.uint8)[:count].float()
    mask = values.lt_(cut) if rate <= 0.5 else values.ge_(cut)
    expected = count * math.log((1 - cut / 256) / (1 - rare))
    hits = int(torch.poisson(torch.tensor(expected, dtype=torch.float64, device="cpu")))
    return mask.index_fill_(0, torch.randint(count, (hits,), device="cpu"), rate <= 0.5)


def scaled(shape: Sequence[int], rate: float, like: Tensor) -> Tensor:
    """Dropout's factor: 0 with probability ``rate``, and otherwise ``1 / (1 - rate)``."""
    return draw(shape, 1 - rate, like).mul_(1 / (1 - rate) if rate < 1 else 0)


class MaskKeeper(torch.nn.Module):
    """A module that keeps masks from one call to the next."""

    _masks: dict[str, Tensor]


def renew_masks(root: torch.nn.Module) -> list[tuple[MaskKeeper, dict[str, Tensor]]]:
    """Makes every keeper in ``root`` draw anew; gives the masks that they had."""
    kept = [(m, m._masks) for m in descendants(root) if isinstance(m, MaskKeeper)]
    for keeper, _ in kept:
        keeper._masks = {}
    return kept


def with_new_masks(root: torch.nn.Module, loop: Callable[..., Any], *args: Any) -> Any:
    """``loop(*args)`` with masks of its own. Those kept for steps by hand are then put back."""
    kept = renew_masks(root)
    try:
        return loop(*args)
    finally:
        for keeper, masks in kept:
            keeper._masks = masks
