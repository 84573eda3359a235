"""torch's operations that the tracer takes apart into simpler ones, by ATen name."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing.complex import join, polar
from rnncells.compiler.tracing.elementwise import SQUARABLE
from rnncells.compiler.tracing.linear_algebra import LINEAR_ALGEBRA
from rnncells.compiler.tracing.primitives import own
from rnncells.compiler.tracing.selections import SELECTIONS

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
        if mean is not None:
            raise NotImplementedError("updates its running statistics")
        return _affine(_standardize(x, [0, *range(2, x.dim())], eps), weight, bias, _channels(x))
    shape = _channels(x)
    return _affine((x - mean.view(shape)) * (var.view(shape) + eps).rsqrt(), weight, bias, shape)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    *sizes, transposed, extra, groups = options
    stride, padding, dilation, extra = (n * ((x.dim() - 2) // len(n)) for n in (*sizes, extra))
    if transposed:
        y = own.convolve_back(x, weight, extra, stride, dilation, groups)
        y = y[(..., *(slice(n, size - n) for n, size in zip(padding, y.shape[2:], strict=True)))]
    else:
        y = own.convolve(x, weight, padding, stride, dilation, groups)
    return y.clone() if bias is None else y + bias.view(_channels(x))


def _pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for dim, ends in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        before, after = ([*x.shape[:-dim], max(n, 0), *x.shape[x.dim() + 1 - dim :]] for n in ends)
        start = max(-ends[0], 0)
        x = x.narrow(-dim, start, x.shape[-dim] - start + min(ends[1], 0))
        x = torch.cat([x.new_full(before, value), x, x.new_full(after, value)], -dim)
    return x


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        # A slice, so that the tracer sees a shift that is longer than the batch.
        x.unsqueeze(-1).movedim(dim % x.dim(), 0)[: abs(shift) + 1]
        edge = -shift % x.shape[dim]
        x = torch.cat([x.narrow(dim, edge, x.shape[dim] - edge), x.narrow(dim, 0, edge)], dim)
    return x


def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.dim()) + list(x.shape), strict=True))
    copies = x.reshape([n for _, size in pairs for n in (1, size)])
    copies = copies.expand([n for pair in pairs for n in pair])
    return _clone(copies, torch.contiguous_format).view([a * b for a, b in pairs])


def _clone(x: Tensor, memory_format: torch.memory_format | None = None) -> Tensor:
    if memory_format == torch.contiguous_format:
        return torch.cat([x[None]])[0]
    return x.to(x.dtype, copy=True)


def _arange(*args: float, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    start, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    numbers = own.count(math.ceil((end - start) / step)).to(dtype or torch.tensor(args).dtype)
    return numbers if (start, step) == (0, 1) else numbers * step + start


def _diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    size = x.shape[-1] + abs(offset)
    matrices = x.new_zeros(*x.shape[:-1], size, size)
    matrices.diagonal(offset, -2, -1).copy_(x)
    return matrices.movedim((-2, -1), (dim1, dim2))


def _add_product(a: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = x @ y if alpha == 1 else x @ y * alpha
    return product if beta == 0 else torch.add(product, a, alpha=beta)


# Where torch also returns statistics that only its own backward pass reads, these give just the
# first result.
COMPOSITES: dict[str, Callable[..., Any]] = {
    **SELECTIONS,
    **LINEAR_ALGEBRA,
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
    "convolution": _convolution,
    "constant_pad_nd": _pad,
    "roll": _roll,
    "repeat": _repeat,
    "clone": _clone,
    "stack": lambda tensors, dim=0: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
    "arange": _arange,
    "diag_embed": _diag_embed,
    "complex": join,
    "polar": polar,
    "mv": lambda x, v: (x @ v[:, None])[:, 0],
    "dot": lambda x, y: (x * y).sum(),
    "addmm": _add_product,
    "addmv": _add_product,
    "baddbmm": _add_product,
}
