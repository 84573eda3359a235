"""Operations that copy, pad, repeat or rearrange numbers, and those that make regular tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compiler.tracing.decompositions.common import Rules, positions
from rnncells.compiler.tracing.primitives import own

# (x, axis, count, whether it is the end of the axis): the numbers to put at that side.
Border = Callable[[Tensor, int, int, bool], Tensor]


def _clone(x: Tensor, memory_format: torch.memory_format | None = None) -> Tensor:
    if memory_format == torch.contiguous_format:
        return torch.cat([x[None]])[0]  # the result of `cat` is always contiguous
    return x.to(x.dtype, copy=True)


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


def _resized(x: Tensor, dim: int, size: int) -> list[int]:
    shape = list(x.shape)
    shape[dim] = size
    return shape


def _padded(border: Border, x: Tensor, pad: Sequence[int]) -> Tensor:
    """``pad`` has two counts for each axis, from the last on. A negative one cuts numbers off."""
    for i, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim, first, last = -1 - i, max(before, 0), max(after, 0)
        x = torch.cat([border(x, dim, first, False), x, border(x, dim, last, True)], dim)
        x = x.narrow(dim, first - before, x.shape[dim] - (first - before) - (last - after))
    return x


def _constant_pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    return _padded(lambda x, dim, count, _: x.new_full(_resized(x, dim, count), value), x, pad)


def _replicated(x: Tensor, dim: int, count: int, is_end: bool) -> Tensor:
    return x.narrow(dim, -1 if is_end else 0, 1).expand(_resized(x, dim, count))


def _reflected(x: Tensor, dim: int, count: int, is_end: bool) -> Tensor:
    part = x.narrow(dim, -1 - count if is_end else 1, count)
    return part.flip(dim) if count else part


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        own.reach(x, dim, abs(shift) + 1)  # a whole turn of this batch would move a larger one
        moved = shift % x.shape[dim]
        front, back = x.split([x.shape[dim] - moved, moved], dim)
        x = torch.cat([back, front], dim)
    return x


def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x.view((1,) * (len(repeats) - x.dim()) + x.shape)
    shape = [count * size for count, size in zip(repeats, x.shape, strict=True)]
    for dim, count in reversed(list(enumerate(repeats))):
        x = x.unsqueeze(dim)
        x = x.expand(_resized(x, dim, count))
    return _clone(x, torch.contiguous_format).view(shape)


def _rot90(x: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    for _ in range(k % 4):
        x = x.flip(dims[1]).transpose(*dims)
    return x.clone()


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    blocks = x.unflatten(-3, (-1, factor, factor)).movedim((-4, -3), (-3, -1))
    return blocks.flatten(-4, -3).flatten(-2).clone()


def _pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    blocks = x.unflatten(-2, (-1, factor)).unflatten(-1, (-1, factor))
    return blocks.movedim((-3, -1), (-4, -3)).flatten(-5, -3).clone()


def _replacing(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The operation that gives a copy of a tensor with other numbers in this view of it."""

    def rule(x: Tensor, source: Tensor, *args: Any) -> Tensor:
        x = x.clone()
        view(x, *args).copy_(source)
        return x

    return rule


def _diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    size = x.shape[-1] + abs(offset)
    matrices = x.new_zeros(*x.shape[:-1], size, size)
    matrices.diagonal(offset, -2, -1).copy_(x)
    return matrices.movedim((-2, -1), (dim1, dim2))


def _tril(x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(positions(x, -1) - positions(x, -2) > diagonal, 0)


def _triu(x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(positions(x, -1) - positions(x, -2) < diagonal, 0)


def _arange(*args: float, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    start, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    dtype = dtype or torch.tensor(args).dtype
    numbers = own.count(math.ceil((end - start) / step)).to(dtype)
    return numbers if (start, step) == (0, 1) else (numbers * step + start).to(dtype)


def _eye(rows: int, columns: int | None = None, dtype: Any = None, **_: Any) -> Tensor:
    is_diagonal = own.count(rows)[:, None] == own.count(columns or rows)
    return is_diagonal.to(dtype or torch.get_default_dtype())


RULES: Rules = {
    "clone": _clone,
    "stack": _stack,
    "constant_pad_nd": _constant_pad,
    **{f"replication_pad{n}d": functools.partial(_padded, _replicated) for n in (1, 2, 3)},
    **{f"reflection_pad{n}d": functools.partial(_padded, _reflected) for n in (1, 2, 3)},
    "roll": _roll,
    "repeat": _repeat,
    "rot90": _rot90,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "slice_scatter": _replacing(torch.ops.aten.slice),
    "select_scatter": _replacing(torch.select),
    "diagonal_scatter": _replacing(torch.diagonal),
    "diagonal_copy": lambda x, *args: x.diagonal(*args).clone(),
    "diag_embed": _diag_embed,
    "tril": _tril,
    "triu": _triu,
    "arange": _arange,
    "eye": _eye,
}
