"""torch's operations that the tracer takes apart into simpler ones, by ATen name."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing.elementwise import SQUARABLE

Axes = list[int] | None


def _count(x: Tensor, dim: Axes) -> int:
    return math.prod(x.shape[axis] for axis in dim or range(x.dim()))


def _average(x: Tensor, dim: Axes) -> Tensor:
    """The plain mean. For a constant row, rounding may make it differ from that constant."""
    return x.sum(dim, True) / _count(x, dim)


def _kept(x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    return x if keepdim else x.squeeze(dim or list(range(x.dim())))


def _mean(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """Exact for a constant row, and otherwise the sum over the count."""
    mean = _average(x, dim)
    offsets = x - mean
    error = _average(offsets, dim).detach()
    is_outside = _average(offsets.abs(), dim) - error.abs() == 0  # all offsets have one sign
    return _kept(mean + torch.where(is_outside, error, 0), dim, keepdim)


def _scaled_offsets(x: Tensor, dim: Axes) -> tuple[Tensor, Tensor]:
    """A power of two, and the offsets from the mean in units of it.

    torch's variance is right even where a plain sum, or the squares, would overflow or underflow.
    """
    size = (x.abs() / (2 * _count(x, dim))).sum(dim, True).detach()
    is_extreme = ((size > 0) & (size < SQUARABLE**-0.5)) | (size > SQUARABLE)
    scale = (torch.where(is_extreme, size, 1).log() / math.log(2) + 0.5).floor().exp2()
    offsets = x / scale
    for _ in range(2):  # the second round removes the first mean's rounding error
        offsets = offsets - _average(offsets, dim)
    return scale, offsets


def _mean_square(offsets: Tensor, dim: Axes, correction: Any) -> Tensor:
    freedom = _count(offsets, dim) - (1 if correction is None else correction)
    return offsets.square().sum(dim, True) / max(0, freedom)


def _var(x: Tensor, dim: Axes = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    scale, offsets = _scaled_offsets(x, dim)
    return _kept(_mean_square(offsets * scale, dim, correction), dim, keepdim)


def _root(x: Tensor) -> Tensor:
    """The square root with no gradient at zero, as in torch's norms."""
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt())


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def both(x: Tensor, dim: Axes = None, **options: Any) -> tuple[Tensor, Tensor]:
        return spread(x, dim, **options), x.mean(dim, options.get("keepdim", False))

    return both


def _std(x: Tensor, dim: Axes = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    scale, offsets = _scaled_offsets(x, dim)
    return _kept(_root(_mean_square(offsets, dim, correction)) * scale, dim, keepdim)


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if ord not in (1, 2):
        raise Unfusable(f"only the 1-norm and the 2-norm are fused, got {ord}")
    return x.abs().sum(dim, keepdim) if ord == 1 else _root(x.square().sum(dim, keepdim))


def _standardize(x: Tensor, axes: Axes, eps: float) -> Tensor:
    """Sums the mean's rounding error along with the squares, which saves a third round of sums."""
    count = _count(x, axes)
    offsets = x - x.sum(axes, True) * (1 / count)
    left, squares = offsets.sum(axes, True).detach(), offsets.square().sum(axes, True)
    error = left / count
    excess = (left * error).minimum(x.new_full((), 1e38))  # capped, or inf - inf would be NaN
    return (offsets - error) * ((squares - excess).abs() * (1 / count) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.view(*shape)
    return x if bias is None else x + bias.view(*shape)


def _channels(x: Tensor) -> list[int]:
    return [-1] + [1] * (x.dim() - 2)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Tensor:
    return _affine(_standardize(x, list(range(-len(shape), 0)), eps), weight, bias, shape)


def _group_norm(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, size: int, groups: int, eps: float
) -> Tensor:
    standard = _standardize(x.reshape(batch, groups, -1), [-1], eps).view(x.shape)
    return _affine(standard, weight, bias, _channels(x))


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, _: float, eps: float
) -> Tensor:
    if training:
        raise Unfusable("it takes statistics over the batch")
    shape = _channels(x)
    return _affine((x - mean.view(shape)) * (var.view(shape) + eps).rsqrt(), weight, bias, shape)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


def _put_where(
    x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False
) -> Tensor:
    """``x[mask] = number``."""
    mask = indices[0]
    is_mask = len(indices) == 1 and mask.dtype == torch.bool and mask.shape == x.shape
    if not is_mask or value.dim() or accumulate:
        raise Unfusable("only `x[mask] = number` is fused")
    return torch.where(mask, value, x)


def _add_product(a: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = x @ y if alpha == 1 else x @ y * alpha
    return product if beta == 0 else torch.add(product, a, alpha=beta)


# Where torch also returns statistics that only its own backward pass reads, these give just the
# first result.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var": _var,
    "std": _std,
    "var_mean": _with_mean(_var),
    "std_mean": _with_mean(_std),
    "linalg_vector_norm": _vector_norm,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "glu": _glu,
    "index_put": _put_where,
    "mv": lambda x, v: (x @ v[:, None])[:, 0],
    "dot": lambda x, y: (x * y).sum(),
    "addmm": _add_product,
    "addmv": _add_product,
    "baddbmm": _add_product,
}
