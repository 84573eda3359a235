"""Means, spreads, norms, softmax, and running sums and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnncells.compiler.tracing.decompositions.common import (
    Axes,
    Rules,
    axes_of,
    count_of,
    for_any_rank,
    kept,
)
from rnncells.compiler.tracing.elementwise import SQUARABLE

Combine = Callable[[Tensor, Tensor], Tensor]


def _average(x: Tensor, dim: Axes) -> Tensor:
    """The plain mean. For a constant row, rounding may make it differ from that constant."""
    return x.sum(dim, True) / count_of(x, dim)


def _mean(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """Exact for a constant row, and otherwise the sum over the count."""
    mean = _average(x, dim)
    offsets = x - mean
    error = _average(offsets, dim).detach()
    is_outside = _average(offsets.abs(), dim) - error.abs() == 0  # all offsets have one sign
    return kept(mean + torch.where(is_outside, error, 0), dim, keepdim)


def _scaled_offsets(x: Tensor, dim: Axes) -> tuple[Tensor, Tensor]:
    """A power of two, and the offsets from the mean in units of it.

    torch's variance is right even where a plain sum, or the squares, would overflow or underflow.
    """
    size = (x.abs() / (2 * count_of(x, dim))).sum(dim, True).detach()
    is_extreme = ((size > 0) & (size < SQUARABLE**-0.5)) | (size > SQUARABLE)
    scale = (torch.where(is_extreme, size, 1).log() / math.log(2) + 0.5).floor().exp2()
    offsets = x / scale
    for _ in range(2):  # the second round removes the first mean's rounding error
        offsets = offsets - _average(offsets, dim)
    return scale, offsets


def _squared(x: Tensor) -> Tensor:
    """The square of the magnitude."""
    return x.real.square() + x.imag.square() if x.is_complex() else x.square()


def _mean_square(offsets: Tensor, dim: Axes, correction: Any) -> Tensor:
    freedom = count_of(offsets, dim) - (1 if correction is None else correction)
    return _squared(offsets).sum(dim, True) / max(0, freedom)


def _root(x: Tensor, order: float = 2) -> Tensor:
    """The root with no gradient at zero, as in torch's norms."""
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x) ** (1 / order))


def _var(x: Tensor, dim: Axes = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    scale, offsets = _scaled_offsets(x, dim)
    return kept(_mean_square(offsets * scale, dim, correction), dim, keepdim)


def _std(x: Tensor, dim: Axes = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    scale, offsets = _scaled_offsets(x, dim)
    return kept(_root(_mean_square(offsets, dim, correction)) * scale, dim, keepdim)


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def both(x: Tensor, dim: Axes = None, **options: Any) -> tuple[Tensor, Tensor]:
        return spread(x, dim, **options), x.mean(dim, options.get("keepdim", False))

    return both


def _vector_norm(x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    if ord == 2:
        return _root(_squared(x).sum(dim, keepdim))
    size = x.abs()
    if ord == 1:
        return size.sum(dim, keepdim)
    if ord == 0:
        return (size != 0).to(size.dtype).sum(dim, keepdim)
    if math.isinf(ord):
        return (torch.amax if ord > 0 else torch.amin)(size, axes_of(x, dim), keepdim)
    is_zero = size == 0  # it gets no gradient, where the power would give it an infinite one
    powers = torch.where(is_zero, 0 if ord > 0 else math.inf, torch.where(is_zero, 1, size) ** ord)
    total = powers.sum(dim, keepdim)
    return _root(total, ord) if ord > 0 else total ** (1 / ord)


def _cdist(x: Tensor, y: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    if math.isinf(p):
        raise NotImplementedError("gives each of equal differences the whole gradient")
    return _vector_norm(x[..., :, None, :] - y[..., None, :, :], p, [-1])


def _euclidean_dist(x: Tensor, y: Tensor) -> Tensor:
    """What ``cdist`` calls for many points: one product, at the price of some cancellation."""
    squares = x.square().sum(-1)[..., :, None] + y.square().sum(-1)[..., None, :]
    return _root((squares - 2 * (x @ y.mT)).clamp_min(0))


def softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    powers = (x - x.detach().amax(dim, True)).exp()
    return powers * powers.sum(dim, True).reciprocal()


def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros, and not NaN, where all of an axis is masked with -inf."""
    top = x.detach().amax(dim, True)
    is_masked = top == -math.inf
    powers = (x - torch.where(is_masked, 0, top)).exp()
    weights = powers * torch.where(is_masked, 1, powers.sum(dim, True)).reciprocal()
    return weights.to(dtype or x.dtype)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    offsets = x - x.detach().amax(dim, True)
    return offsets - offsets.exp().sum(dim, True).log()


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    top = x.detach().amax(dim, True)
    top = torch.where(top.isinf(), 0, top)
    return kept((x - top).exp().sum(dim, True).log() + top, dim, keepdim)


def _widened(x: Tensor) -> Tensor:
    """In the dtype of its sums and products."""
    return x if x.is_floating_point() or x.is_complex() else x.long()


def running(combine: Combine, x: Tensor, dim: int) -> Tensor:
    """A cumulative operation in log2(n) rounds, each over whole vectors."""
    size, gap = x.shape[dim], 1
    while gap < size:
        later = combine(x.narrow(dim, 0, size - gap), x.narrow(dim, gap, size - gap))
        x, gap = torch.cat([x.narrow(dim, 0, gap), later], dim), 2 * gap
    return x.clone()


def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Multiplies one half by the other, until one number is left."""
    if dim is None:
        return _prod(x.flatten(), 0)
    x = _widened(x)
    while (size := x.shape[dim]) > 1:
        first, second, odd = x.split([size // 2, size // 2, size % 2], dim)
        x = torch.cat([first * second, odd], dim)
    return kept(x.clone(), [dim], keepdim)


RULES: Rules = {
    "mean": _mean,
    "var": _var,
    "std": _std,
    "var_mean": _with_mean(_var),
    "std_mean": _with_mean(_std),
    "nansum": lambda x, dim=None, keepdim=False: x.masked_fill(x != x, 0).sum(dim, keepdim),
    "count_nonzero": lambda x, dim=None: (x != 0).sum(dim),
    "prod": for_any_rank(_prod),
    "linalg_vector_norm": _vector_norm,
    "norm": lambda x, p=2, *args: _vector_norm(x, 2 if p is None else p, *args),
    "dist": lambda x, y, p=2: _vector_norm(x - y, p),
    "_cdist_forward": _cdist,
    "_euclidean_dist": _euclidean_dist,
    "_softmax": softmax,
    "_safe_softmax": safe_softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "cumsum": for_any_rank(lambda x, dim: running(torch.add, _widened(x), dim)),
    "cumprod": for_any_rank(lambda x, dim: running(torch.mul, _widened(x), dim)),
    "logcumsumexp": for_any_rank(lambda x, dim: running(torch.logaddexp, x, dim)),
}
