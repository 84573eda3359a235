"""Convolution, pooling and resampling, over the last one, two or three axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from rnncells.compiler.tracing.decompositions.common import Rules, along
from rnncells.compiler.tracing.decompositions.lookups import pick_slices
from rnncells.compiler.tracing.primitives import own

Sizes = Sequence[int]  # one for each axis, or one for all


def _per_axis(sizes: Sizes, rank: int) -> list[int]:
    return list(sizes) * (rank // len(sizes))


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    extra: Sizes,
    groups: int,
) -> Tensor:
    stride, padding, dilation, extra = (
        _per_axis(sizes, x.dim() - 2) for sizes in (stride, padding, dilation, extra)
    )
    if is_transposed:
        y = own.convolve_back(x, weight, extra, stride, dilation, groups)
        for dim, count in enumerate(padding, 2):
            y = y.narrow(dim, count, y.shape[dim] - 2 * count)
    else:
        y = own.convolve(x, weight, padding, stride, dilation, groups)
    return y.clone() if bias is None else y + along(bias, y, 1)


class _Window(NamedTuple):
    """How a window slides along one axis."""

    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def overhang(self, size: int) -> int:
        """How far past the padding a last window reaches, if their count is rounded up."""
        room = size + 2 * self.padding - self.span
        start = math.ceil(room / self.stride) * self.stride
        return start - room if start < size + self.padding else 0


def _sliding(
    rank: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[_Window]:
    sizes = [_per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation)]
    return [_Window(*axis) for axis in zip(*sizes, strict=True)]


def _windows(x: Tensor, axes: list[_Window], fill: float, ceil_mode: bool = False) -> Tensor:
    """``(..., *positions, *kernel)``, with ``fill`` for the padding."""
    pad = []
    for size, axis in zip(reversed(x.shape), reversed(axes), strict=False):
        pad += [axis.padding, axis.padding + axis.overhang(size) * ceil_mode]
    x = F.pad(x, pad, value=fill)
    for axis in axes:  # each adds an axis at the end, so the next lies where this one did
        x = x.unfold(-len(axes), axis.span, axis.stride)[..., :: axis.dilation]
    return x


def _max_pool(
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    axes, size = _sliding(rank, kernel, stride, padding, dilation), x.shape[-rank:]
    windows = _windows(x, axes, -math.inf, ceil_mode).flatten(-rank)
    places = _windows(own.count(size.numel()).view(size), axes, -1, ceil_mode).flatten(-rank)
    top, winner = windows.max(-1, True)
    return top.squeeze(-1), own.pick(places.expand(windows.shape), -1, winner).squeeze(-1)


def _avg_pool(
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    axes, in_window = _sliding(rank, kernel, stride, padding, (1,)), list(range(-rank, 0))
    total = _windows(x, axes, 0, ceil_mode).sum(in_window)
    if divisor or (count_include_pad and not ceil_mode):
        return total / (divisor or math.prod(axis.kernel for axis in axes))
    counted = x.new_ones(x.shape[-rank:])
    if count_include_pad:  # the padding counts, but the overhang does not
        sizes = zip(counted.shape, axes, strict=True)
        counted = x.new_ones([size + 2 * axis.padding for size, axis in sizes])
        axes = [axis._replace(padding=0) for axis in axes]
    counts = _windows(counted, axes, 0, ceil_mode).sum(in_window)
    return total / counts[tuple(slice(size) for size in total.shape[-rank:])]


def _adaptive_avg_pool(x: Tensor, size: Sizes) -> Tensor:
    for dim, count in enumerate(size, -len(size)):
        whole = x.shape[dim]
        if whole % count == 0:
            x = x.unflatten(dim, (count, -1)).sum(dim) / (whole // count)
            continue
        bounds = [(i * whole // count, math.ceil((i + 1) * whole / count)) for i in range(count)]
        x = torch.stack([x.narrow(dim, a, b - a).sum(dim) / (b - a) for a, b in bounds], dim)
    return x


def _adaptive_max_pool(x: Tensor, size: Sizes) -> tuple[Tensor, Tensor]:
    pairs = list(zip(x.shape[-len(size) :], size, strict=True))
    if any(whole % count for whole, count in pairs):
        raise NotImplementedError("its windows differ in size")
    return _max_pool(len(size), x, [whole // count for whole, count in pairs])


def _im2col(x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    windows = _windows(x, _sliding(2, kernel, stride, padding, dilation), 0)
    return windows.movedim((-2, -1), (-4, -3)).flatten(-5, -3).flatten(-2).clone()


def _nearest(x: Tensor, size: Sizes, *scales: float | None) -> Tensor:
    """For whole factors. With others, torch's choice of a neighbor depends on its rounding."""
    for dim, (count, scale) in enumerate(itertools.zip_longest(size, scales), 2):
        small, large = sorted((x.shape[dim], count))
        if large % small or scale not in (None, count / x.shape[dim]):
            raise NotImplementedError("its factor is not a whole number or the inverse of one")
        if count == large:
            x = x.repeat_interleave(large // small, dim)
        else:
            x = x.unflatten(dim, (small, -1)).select(dim + 1, 0)
    return x.clone()


def _linear(x: Tensor, size: Sizes, align_corners: bool, *scales: float | None) -> Tensor:
    for dim, (count, scale) in enumerate(itertools.zip_longest(size, scales), 2):
        whole, target = x.shape[dim], own.count(count).to(x.dtype)
        if count == whole:
            continue
        if align_corners:
            source = target * ((whole - 1) / max(count - 1, 1))
        else:
            source = ((target + 0.5) * (1 / scale if scale else whole / count) - 0.5).clamp_min(0)
        low = source.floor().clamp_max(whole - 1)
        first, second = (pick_slices(x, dim, i) for i in (low, (low + 1).clamp_max(whole - 1)))
        share = along(source - low, x, dim)
        x = first * (1 - share) + second * share
    return x.clone()


def _pixel(coordinate: Tensor, size: int, align_corners: bool, stays_inside: bool) -> Tensor:
    """From -1 to 1 across the image, to a position in pixels."""
    place = (
        (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    )
    return F.hardtanh(place, 0, size - 1) if stays_inside else place


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    if mode != 0 or padding > 1:
        raise NotImplementedError("only bilinear sampling, with zeros or the border, is fused")
    height, width = x.shape[2:]
    row = _pixel(grid[..., 1], height, align_corners, padding == 1)
    column = _pixel(grid[..., 0], width, align_corners, padding == 1)
    top, left = row.detach().floor(), column.detach().floor()
    terms = []
    for i, row_share in ((top, top + 1 - row), (top + 1, row - top)):
        for j, column_share in ((left, left + 1 - column), (left + 1, column - left)):
            is_inside = (i >= 0) & (i < height) & (j >= 0) & (j < width)
            index = torch.where(is_inside, i * width + j, 0).flatten(1)[:, None]
            corner = own.pick(x.flatten(2), 2, index.expand(-1, x.shape[1], -1))
            corner = corner.unflatten(2, grid.shape[1:3]).where(is_inside[:, None], 0)
            terms.append(corner * (row_share * column_share)[:, None])
    return sum(terms[1:], terms[0])


RULES: Rules = {
    "convolution": _convolution,
    **{f"max_pool{n}d_with_indices": functools.partial(_max_pool, n) for n in (2, 3)},
    **{f"avg_pool{n}d": functools.partial(_avg_pool, n) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d": _adaptive_avg_pool for n in (2, 3)},
    **{f"adaptive_max_pool{n}d": _adaptive_max_pool for n in (2, 3)},
    "im2col": _im2col,
    **{f"upsample_nearest{n}d": _nearest for n in (1, 2, 3)},
    **{f"upsample_{kind}": _linear for kind in ("linear1d", "bilinear2d", "trilinear3d")},
    "grid_sampler_2d": _grid_sample,
}
