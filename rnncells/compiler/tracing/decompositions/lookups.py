"""Operations that read or write at indices which tensors hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compiler.ir.checks import BadArgument, BadIndex
from rnncells.compiler.tracing.decompositions.common import (
    Rules,
    along,
    positions,
    require,
    with_gradient_of,
)
from rnncells.compiler.tracing.primitives import own

Indices = Sequence[Tensor | None]  # for each axis; None takes all of it

_MASKS = (torch.bool, torch.uint8)


def _in_range(index: Tensor, size: int, error: type = BadIndex) -> Tensor:
    return require(index, (index >= 0) & (index < size), error)


def _from_start(index: Tensor, size: int) -> Tensor:
    """An index that may count from the end, as one that does not."""
    index = index.long()
    return _in_range(torch.where(index < 0, index + size, index), size)


def _for_each(index: Tensor, x: Tensor, dim: int) -> Tensor:
    """A list of indices along one axis, as an index for each element of the result."""
    shape = list(x.shape)
    shape[dim] = index.numel()
    return along(index, x, dim).expand(shape)


def pick_slices(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """``index_select`` for indices that are known to be in range."""
    return own.pick(x, dim, _for_each(index, x, dim))


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if sparse_grad:
        raise NotImplementedError("has a sparse gradient")
    return own.pick(x, dim, _in_range(index, x.shape[dim]))


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return pick_slices(x, dim, _in_range(index, x.shape[dim]))


def _embedding(
    weight: Tensor, index: Tensor, padding: int = -1, by_count: bool = False, sparse: bool = False
) -> Tensor:
    if by_count or sparse:
        raise NotImplementedError("has a sparse or scaled gradient")
    rows = _index_select(weight, 0, index).view(*index.shape, -1)
    return rows if padding < 0 else torch.where((index == padding)[..., None], rows.detach(), rows)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 1 or tensor.dtype != torch.int64:
        raise NotImplementedError("needs num_classes and a tensor of int64")
    index = _in_range(tensor, num_classes, BadArgument)
    return (index[..., None] == own.count(num_classes)).long()


def _count_hits(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """How often the indices name each element of ``x``."""
    return own.deposit(x, dim, index, torch.ones(index.shape, dtype=torch.int64))


def _put(x: Tensor, dim: int, index: Tensor, values: Any, adds: bool = False) -> Tensor:
    """``scatter`` or ``scatter_add``, for indices that are known to be in range."""
    is_tensor = isinstance(values, Tensor)
    if is_tensor:
        values = values[tuple(slice(size) for size in index.shape)]
    if adds:
        return x + own.deposit(x, dim, index, values)
    if index.shape == x.narrow(dim, 0, 1).shape:  # one place in each row, as in a cache
        is_hit = positions(x, dim) == index
        return torch.where(is_hit, values, x) if is_tensor else x.masked_fill(is_hit, values)
    hits = _count_hits(x, dim, index)
    if not is_tensor:
        return x.masked_fill(hits > 0, values)
    hits = require(hits, hits <= 1, BadArgument)  # otherwise the order of the writes would decide
    return torch.where(hits > 0, own.deposit(x, dim, index, values), x)


def _scatter(x: Tensor, dim: int, index: Tensor, values: Any) -> Tensor:
    return _put(x, dim, _in_range(index, x.shape[dim]), values)


def _scatter_add(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return _put(x, dim, _in_range(index, x.shape[dim]), values, adds=True)


def _scatter_max(x: Tensor, dim: int, index: Tensor, values: Tensor, include_self: bool) -> Tensor:
    """Compares every place with every index. Equal ones share the gradient."""
    if not x.is_floating_point() or index.select(dim, 0).shape != x.select(dim, 0).shape:
        raise NotImplementedError("needs floating-point values, and an index for each row")
    dim = dim % x.dim()
    is_hit = positions(x, dim).unsqueeze(1) == index.unsqueeze(dim)
    top = torch.where(is_hit, values.unsqueeze(dim), -math.inf).amax(dim + 1)
    takes_part = torch.tensor(include_self) | (_count_hits(x, dim, index) == 0)
    top = torch.where(takes_part, top.maximum(x), top).detach()
    is_top, wins = x == top, values == own.pick(top, dim, index)
    # torch counts an old element that equals the result even where it takes no part.
    ties = is_top + own.deposit(x, dim, index, wins.to(x.dtype))
    winners = x.where(is_top & takes_part, 0) + own.deposit(x, dim, index, values.where(wins, 0))
    return with_gradient_of(winners / ties, top)


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    index = _in_range(index, x.shape[dim])
    values = values[tuple(slice(size) for size in index.shape)]
    if reduce == "amax":
        return _scatter_max(x, dim, index, values, include_self)
    if reduce == "amin":
        return -_scatter_max(-x, dim, index, -values, include_self)
    if reduce != "sum" and not (reduce == "mean" and x.is_floating_point()):
        raise NotImplementedError(f"takes the {reduce} of {x.dtype}")
    hits = _count_hits(x, dim, index)
    total = _put(x if include_self else x.masked_fill(hits > 0, 0), dim, index, values, adds=True)
    return total if reduce == "sum" else total / (hits + include_self).clamp_min(1)


def _index_add(x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: float = 1) -> Tensor:
    index = _for_each(_in_range(index, x.shape[dim]), x, dim)
    return _put(x, dim, index, values if alpha == 1 else values * alpha, adds=True)


def _index_copy(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return _put(x, dim, _for_each(_in_range(index, x.shape[dim]), x, dim), values)


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    index = _from_start(index, x.shape[dim]).reshape(-1, 1)
    is_hit = (index == own.count(x.shape[dim])).any(0)
    return x.masked_fill(along(is_hit, x, dim), value)


class _Subscript:
    """``x[indices]`` as a lookup along axis 2 of a ``table`` ``(rows, before, places, after)``.

    In ``x[torch.arange(B), i]`` each row of the batch reads its own row of ``x``. Such an axis
    becomes ``rows`` and needs no index, so the rows stay apart. Without one, ``rows`` is 1.
    """

    def __init__(self, x: Tensor, indices: Indices) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in _MASKS for index in given.values()):
            raise NotImplementedError("its mask picks a number of elements that is not fixed")
        whole = [axis for axis in range(x.dim()) if axis not in given]
        are_adjacent = max(given) - min(given) < len(given)
        before = whole[: min(given)] if are_adjacent else []  # as torch orders the result's axes
        after = whole[len(before) :]
        spread = dict(zip(given, torch.broadcast_tensors(*given.values()), strict=True))
        index_shape = list(spread[min(given)].shape)
        rows, row_axis = _find_rows(x, spread)
        self._order = [*rows, *before, *(axis for axis in given if axis not in rows), *after]
        self._permuted_shape = [x.shape[axis] for axis in self._order]
        outer, inner = ([x.shape[axis] for axis in axes] for axes in (before, after))
        self.shape = [*outer, *index_shape, *inner]  # of the result
        self._row_axis = len(outer) + row_axis if rows else None  # in the result
        count = math.prod(x.shape[axis] for axis in rows)
        self.table = x.permute(self._order).reshape(count, math.prod(outer), -1, math.prod(inner))
        index = _joined(x, {axis: i for axis, i in given.items() if axis not in rows})
        index = index.expand(index_shape).movedim(row_axis, 0).reshape(count, 1, -1, 1)
        self.index = index.expand(count, math.prod(outer), -1, math.prod(inner))

    def as_result(self, picked: Tensor) -> Tensor:
        """From the shape of ``index`` to that of the result."""
        if (axis := self._row_axis) is None:
            return picked.view(self.shape)
        return picked.view(-1, *self.shape[:axis], *self.shape[axis + 1 :]).movedim(0, axis)

    def as_picked(self, values: Tensor) -> Tensor:
        """The opposite of ``as_result``, for values that are broadcast to the result."""
        values = values.view(values.shape[max(0, values.dim() - len(self.shape)) :])
        values = values.expand(self.shape)
        return values.movedim(self._row_axis or 0, 0).reshape(self.index.shape)

    def as_tensor(self, table: Tensor) -> Tensor:
        """From the shape of ``table`` back to that of ``x``."""
        places = [self._order.index(axis) for axis in range(len(self._order))]
        return table.reshape(self._permuted_shape).permute(places)


def _find_rows(x: Tensor, indices: dict[int, Tensor]) -> tuple[list[int], int]:
    """The axis, if any, whose index counts through it; and along which of its own axes it does."""
    for axis, index in indices.items() if len(indices) > 1 else ():
        own_axis = own.counting_axis(index)
        if own_axis >= 0 and index.shape[own_axis] == x.shape[axis]:
            return [axis], own_axis
    return [], 0


def _joined(x: Tensor, indices: dict[int, Tensor]) -> Tensor:
    """One index into these axes of ``x``, flattened."""
    (axis, first), *others = indices.items()
    joined = _from_start(first, x.shape[axis])
    for axis, index in others:
        joined = joined * x.shape[axis] + _from_start(index, x.shape[axis])
    return joined


def _index(x: Tensor, indices: Indices) -> Tensor:
    subscript = _Subscript(x, indices)
    return subscript.as_result(own.pick(subscript.table, 2, subscript.index))


def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    *skipped, mask = indices
    if mask is not None and mask.dtype in _MASKS and all(index is None for index in skipped):
        later_axes = x.dim() - len(skipped) - mask.dim()
        if values.dim() <= later_axes:  # all that the mask picks get the same
            mask = mask.bool().view((*mask.shape, *[1] * later_axes))
            return torch.where(mask, x + values if accumulate else values, x)
    subscript = _Subscript(x, indices)
    table = _put(subscript.table, 2, subscript.index, subscript.as_picked(values), accumulate)
    return subscript.as_tensor(table)


RULES: Rules = {
    "gather": _gather,
    "index_select": _index_select,
    "take": lambda x, index: _index(x.flatten(), [index]),
    "embedding": _embedding,
    "index": _index,
    "index_put": _index_put,
    "index_add": _index_add,
    "index_copy": _index_copy,
    "index_fill": _index_fill,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "scatter_reduce": _scatter_reduce,
}
