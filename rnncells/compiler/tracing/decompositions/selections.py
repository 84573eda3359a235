"""Operations that pick among numbers by their size: extremes, sorting and searching.

NaN counts as the largest number, and of equal ones the first is picked. Each rule finds indices
from detached values, and then reads the values at those, which steers the gradient as in torch.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rnncells.compiler.tracing.decompositions.common import (
    Axes,
    Rules,
    for_any_rank,
    kept,
    positions,
    with_gradient_of,
)
from rnncells.compiler.tracing.decompositions.reductions import running
from rnncells.compiler.tracing.primitives import own

# Sorting compares all pairs, so a longer axis is quicker in torch's own loop.
_LONGEST_SORTED = 512
# Picking one element after another costs three passes and some twenty nodes each.
_MOST_PICKED = 64
_PAIRS_PER_PICK = 32  # about what one pick costs for each element, in comparisons

Picked = tuple[Tensor, Tensor]  # values and indices


def _reversed(x: Tensor) -> Tensor:
    """Numbers in the opposite order. Applied twice, it gives ``x`` back."""
    if x.dtype == torch.bool:
        return ~x
    return -x if x.dtype.is_signed else torch.iinfo(x.dtype).max - x


def _amin(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return _reversed(_reversed(x).amax(dim or [], keepdim))


def _aminmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    axes = [] if dim is None else [dim]
    return x.amin(axes, keepdim), x.amax(axes, keepdim)


def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        index = _argmax(x.flatten(), 0)
        return index.reshape([1] * x.dim()) if keepdim else index
    x = x.detach()
    is_top = x == x.amax(dim, True)
    is_top = is_top | x.isnan() if x.is_floating_point() else is_top
    return -torch.where(is_top, -positions(x, dim), -x.shape[dim]).amax(dim, keepdim)


def _argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _argmax(_reversed(x), dim, keepdim)


def _max(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Equal ones share the gradient, but along an axis the first gets all of it."""
    if dim is None:
        return x.amax()
    index = _argmax(x, dim, True)
    value = with_gradient_of(own.pick(x, dim, index), x.detach().amax(dim, True))
    return kept(value, [dim], keepdim), kept(index, [dim], keepdim)


def _min(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return x.amin()
    value, index = _max(_reversed(x), dim, keepdim)
    return _reversed(value), index


def _any(x: Tensor, dim: Axes | int = None, keepdim: bool = False) -> Tensor:
    """Unlike other reductions, it takes an empty list for no axes."""
    found = x != 0 if dim == [] else x.bool().amax([] if dim is None else dim, keepdim)
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


def _all(x: Tensor, dim: Axes | int = None, keepdim: bool = False) -> Tensor:
    found = ~_any(x == 0, dim, keepdim)
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


def _cummax(x: Tensor, dim: int) -> Picked:
    """Here the last of equal ones is picked."""
    top = running(torch.maximum, x.detach(), dim)
    is_record = (x == top) | (x != x)
    index = running(torch.maximum, torch.where(is_record, positions(x, dim), 0), dim)
    return with_gradient_of(own.pick(x, dim, index), top), index


def _cummin(x: Tensor, dim: int) -> Picked:
    value, index = _cummax(_reversed(x), dim)
    return _reversed(value), index


def _keys(x: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    """Keys with no NaN that ascend in the wanted order of the last axis, and tie-breakers.

    A tie-breaker is the element's position, plus the axis's size to put it later among equal keys.
    """
    x, position = x.detach() if x.is_floating_point() else x.float(), positions(x, -1)
    is_nan, later = x.isnan(), position + x.shape[-1]
    if descending:
        return torch.where(is_nan, -math.inf, -x), torch.where(is_nan, position, later)
    return torch.where(is_nan, math.inf, x), torch.where(is_nan, later, position)


def _order(x: Tensor, descending: bool) -> Tensor:
    """The indices that sort the last axis. An element's rank is the count of those before it."""
    if x.shape[-1] > _LONGEST_SORTED:
        raise NotImplementedError(f"sorts more than {_LONGEST_SORTED} numbers")
    key, tie = _keys(x, descending)
    key_is_less, key_is_same = (
        key[..., None] < key[..., None, :],
        key[..., None] == key[..., None, :],
    )
    is_before = torch.where(key_is_same, tie[..., None] < tie[..., None, :], key_is_less)
    ranks = is_before.sum(-2)
    return own.deposit(ranks, -1, ranks, positions(x, -1).expand(x.shape))


def _leaders(x: Tensor, count: int, descending: bool) -> Tensor:
    """The first ``count`` of ``_order``, picked one after another."""
    (key, tie), size, winners = _keys(x, descending), x.shape[-1], []
    last = 2 * size  # a tie-breaker that loses to all others
    for _ in range(count):
        winners.append(torch.where(key == key.amin(-1, True), tie, last).amin(-1, True))
        is_taken = tie == winners[-1]
        key, tie = key.masked_fill(is_taken, math.inf), tie.masked_fill(is_taken, last)
    found = torch.cat(winners, -1)
    return torch.where(found < size, found, found - size)


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Picked:
    index = _order(x.movedim(dim, -1), descending).movedim(-1, dim)
    return own.pick(x, dim, index), index


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
    """torch does not say which of equal ones it picks."""
    if not sorted:
        raise NotImplementedError("leaves the order of its results open")
    rows = x.movedim(dim, -1)
    is_quicker = k * _PAIRS_PER_PICK <= x.shape[dim] or x.shape[dim] > _LONGEST_SORTED
    if k == 1 or (is_quicker and k <= _MOST_PICKED):
        index = _leaders(rows, k, largest).movedim(-1, dim)
    else:
        index = _order(rows, largest)[..., :k].movedim(-1, dim)
    return own.pick(x, dim, index), index


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Picked:
    index = _sort(x, dim)[1].narrow(dim, k - 1, 1)
    return kept(own.pick(x, dim, index), [dim], keepdim), kept(index, [dim], keepdim)


def _median(x: Tensor, dim: int, keepdim: bool = False) -> Picked:
    """The lower of two middle ones, or the first NaN."""
    middle = _kthvalue(x, (x.shape[dim] + 1) // 2, dim, True)[1]
    index = torch.where((x != x).any(dim, True), _argmax(x, dim, True), middle)
    return kept(own.pick(x, dim, index), [dim], keepdim), kept(index, [dim], keepdim)


def _searchsorted(
    edges: Tensor, x: Any, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Tensor:
    """Counts the edges that each number lies past."""
    if edges.dim() > 1:
        edges = edges[..., None, :]
    x = torch.as_tensor(x)[..., None]
    is_short = edges > x if right or side == "right" else edges >= x
    return (~is_short).sum(-1).to(torch.int32 if out_int32 else torch.int64)


def _isin(x: Any, members: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = (torch.as_tensor(x)[..., None] == torch.as_tensor(members).flatten()).any(-1)
    return ~found if invert else found


_ALONG_AN_AXIS: Rules = {
    "argmax": _argmax,
    "argmin": _argmin,
    "max": _max,
    "min": _min,
    "cummax": _cummax,
    "cummin": _cummin,
    "sort": _sort,
    "topk": _topk,
    "kthvalue": _kthvalue,
    "median": _median,
}

RULES: Rules = {
    **{name: for_any_rank(rule) for name, rule in _ALONG_AN_AXIS.items()},
    "amin": _amin,
    "aminmax": _aminmax,
    "any": _any,
    "all": _all,
    "searchsorted": _searchsorted,
    "bucketize": lambda x, edges, **options: _searchsorted(edges, x, **options),
    "isin": _isin,
}
