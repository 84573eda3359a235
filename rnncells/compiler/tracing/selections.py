"""torch's operations that pick among numbers, or by index, in terms of simpler ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compiler.ir.checks import ERRORS, BadArgument, BadIndex
from rnncells.compiler.tracing.primitives import own

Axes = list[int] | None


def require(x: Tensor, ok: Tensor, error: type) -> Tensor:
    """``x``. Where ``ok``, which is broadcast to it, is false, the loop raises."""
    return own.check(x, ok, ERRORS.index(error))


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index along the axis, ready to broadcast."""
    return own.count(x.shape[dim]).view([-1] + [1] * (x.dim() - 1 - dim % x.dim()))


def _negated(x: Tensor) -> Tensor:
    return ~x if x.dtype == torch.bool else -x if x.dtype.is_signed else 255 - x


def _amin(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return _negated(_negated(x).amax(dim or [], keepdim))


def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first of equal ones; NaN counts as the largest."""
    if dim is None or not x.dim():
        return _argmax(x.reshape(-1), 0).reshape([1] * (x.dim() * keepdim))
    x = x.detach()
    is_top = (x == x.amax(dim, True)) | (x != x)
    return -torch.where(is_top, -positions(x, dim), -x.shape[dim]).amax(dim, keepdim)


def _argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _argmax(_negated(x), dim, keepdim)


def _extreme(place: Callable[..., Tensor], whole: Callable[..., Tensor]) -> Callable[..., Any]:
    """``max`` or ``min``. Along an axis only the first of equal ones gets the gradient."""

    def rule(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return whole(x, [])
        index = place(x, dim, True)
        value = torch.where(positions(x, dim) == index, x, 0).sum(dim, keepdim).to(x.dtype)
        return value, index if keepdim else index.squeeze(dim)

    return rule


def _any(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return x.bool().amax([] if dim is None else dim, keepdim)


def _softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    powers = (x - x.detach().amax(dim, True)).exp()
    return powers * powers.sum(dim, True).reciprocal()


def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    is_empty = x.detach().amax(dim, True) == -math.inf
    return torch.where(is_empty, 0, _softmax(torch.where(is_empty, 0, x), dim))


def _log_softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    offsets = x - x.detach().amax(dim, True)
    return offsets - offsets.exp().sum(dim, True).log()


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    top = x.detach().amax(dim, True)
    top = torch.where(top.isinf(), 0, top)
    total = (x - top).exp().sum(dim, True).log() + top
    return total if keepdim else total.squeeze(dim)


def _running(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """A cumulative operation in log2(n) rounds, each over whole vectors."""

    def rule(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
        x = x.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))
        size = x.shape[dim] if x.dim() else 1
        for gap in (2**i for i in range((size - 1).bit_length())):
            later = combine(x.narrow(dim, 0, size - gap), x.narrow(dim, gap, size - gap))
            x = torch.cat([x.narrow(dim, 0, gap), later], dim)
        return x.clone()

    return rule


def _in_range(index: Tensor, size: int, wraps: bool = False, error: type = BadIndex) -> Tensor:
    index = require(index, (index >= -size * wraps) & (index < size), error)
    return torch.where(index < 0, index + size, index) if wraps else index


def _along(index: Tensor, x: Tensor, dim: int) -> Tensor:
    """A list of indices along one axis, as one for each element."""
    shape = [index.numel() if i == dim % x.dim() else n for i, n in enumerate(x.shape)]
    return index.reshape([-1] + [1] * (x.dim() - 1 - dim % x.dim())).expand(shape)


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return own.pick(x, dim, _in_range(index, x.shape[dim]))


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return own.pick(x, dim, _along(_in_range(index, x.shape[dim]), x, dim))


def _embedding(
    weight: Tensor,
    index: Tensor,
    padding_idx: int = -1,
    by_count: bool = False,
    sparse: bool = False,
) -> Tensor:
    if by_count or sparse:
        raise NotImplementedError("sparse or scaled gradients are not fused")
    rows = _index_select(weight, 0, index).view(*index.shape, -1)
    return rows if padding_idx < 0 else rows.detach().where((index == padding_idx)[..., None], rows)


def _joined_index(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], int, Tensor]:
    """The order of x's axes with the indexed ones together, where those start, and one index."""
    axes = [i for i, index in enumerate(indices) if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices if index is not None):
        raise NotImplementedError("a mask picks a number of elements that depends on its values")
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    rest = [i for i in range(x.dim()) if i not in axes]
    joined, *others = (_in_range(indices[i], x.shape[i], wraps=True) for i in axes)  # type: ignore[arg-type]
    for i, index in zip(axes[1:], others, strict=True):
        joined = joined.long() * x.shape[i] + index
    return [*rest[:first], *axes, *rest[first:]], first, joined


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    order, first, index = _joined_index(x, indices)
    table = x.permute(order).flatten(first, first + sum(i is not None for i in indices) - 1)
    picked = own.pick(table, first, _along(index, table, first))
    return picked.view([*table.shape[:first], *index.shape, *table.shape[first + 1 :]])


def _put(x: Tensor, dim: int, index: Tensor, values: Any, adds: bool) -> Tensor:
    """Without ``adds``, an index that comes twice fails a check, since order would decide."""
    if isinstance(values, Tensor):
        values = values[tuple(map(slice, index.shape))]
        if adds:
            return x + own.deposit(x, dim, index, values)
    hits = own.deposit(x, dim, index, torch.ones(index.shape, dtype=torch.int64))
    if not isinstance(values, Tensor):
        return x.masked_fill(hits > 0, values)
    hits = require(hits, hits <= 1, BadArgument) if index.shape[dim] > 1 else hits
    return torch.where(hits > 0, own.deposit(x, dim, index, values), x)


def _scatter(x: Tensor, dim: int, index: Tensor, values: Any, adds: bool = False) -> Tensor:
    return _put(x, dim, _in_range(index, x.shape[dim]), values, adds)


def _index_add(x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: float = 1) -> Tensor:
    return _scatter(x, dim, _along(index, x, dim), values if alpha == 1 else values * alpha, True)


def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == torch.bool and not (values.dim() or accumulate):
        return torch.where(mask.view(*mask.shape, *[1] * (x.dim() - mask.dim())), values, x)
    order, first, index = _joined_index(x, indices)
    moved = x.permute(order)
    table = moved.flatten(first, first + sum(i is not None for i in indices) - 1)
    each = _along(index, table, first)
    values = values.expand([*table.shape[:first], *index.shape, *table.shape[first + 1 :]])
    new = _put(table, first, each, values.reshape(each.shape), accumulate)
    return new.reshape(moved.shape).permute([order.index(i) for i in range(x.dim())])


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 1 or tensor.dtype != torch.int64:
        raise NotImplementedError("it needs num_classes and a tensor of int64")
    index = _in_range(tensor, num_classes, error=BadArgument)
    return (index[..., None] == own.count(num_classes)).long()


def _triangle(keeps: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    return lambda x, diagonal=0: x.masked_fill(
        ~keeps(positions(x, -1) - positions(x, -2), diagonal), 0
    )


SELECTIONS: dict[str, Callable[..., Any]] = {
    "amin": _amin,
    "argmax": _argmax,
    "argmin": _argmin,
    "max": _extreme(_argmax, torch.amax),
    "min": _extreme(_argmin, torch.amin),
    "any": _any,
    "all": lambda x, *args, **options: ~_any(~x.bool(), *args, **options),
    "_softmax": _softmax,
    "_safe_softmax": _safe_softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "cumsum": _running(torch.add),
    "cumprod": _running(torch.mul),
    "logcumsumexp": _running(torch.logaddexp),
    "gather": _gather,
    "index_select": _index_select,
    "embedding": _embedding,
    "index": _index,
    "index_put": _index_put,
    "index_add": _index_add,
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, values: _scatter(x, dim, index, values, True),
    "tril": _triangle(torch.le),
    "triu": _triangle(torch.ge),
}
