"""torch's operations that become nodes with nests, by ATen name.

A rule takes the ``Memory`` and the operation's arguments, and gives a new tensor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compiler.ir import shaped
from rnncells.compiler.ir.graph import Node, Unfusable, add_all, const, node
from rnncells.compiler.ir.nests import Nest, dense
from rnncells.compiler.tracing.memory import Memory, order_of, redirected

_MOST_SEGMENTS = 4  # of a concatenation, that each get a product of their own


def _reduce(is_sum: bool, memory: Memory, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    axes = {axis % max(x.dim(), 1) for axis in dim or range(x.dim())}
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    value, strides = memory.compact(x)
    to = [0 if axis in axes else stride for axis, stride in enumerate(dense(kept))]
    nest = Nest.over(x.shape, to, strides)
    value = (
        shaped.scatter(math.prod(kept), [(value, nest)]) if is_sum else shaped.largest(value, nest)
    )
    shape = kept if keepdim else [size for axis, size in enumerate(x.shape) if axis not in axes]
    return memory.new(
        value, shape, torch.int64 if is_sum and not x.is_floating_point() else x.dtype
    )


def _part(memory: Memory, x: Tensor, strides: Sequence[int], offset: int) -> shaped.Part:
    value, own = memory.compact(x)
    return value, Nest.over(x.shape, strides, own, offsets=(offset, 0))


def _cat(memory: Memory, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    tensors = [x for x in tensors if x.numel()]
    shape = list(tensors[0].shape)
    shape[dim] = sum(x.shape[dim] for x in tensors)
    strides, parts, offset = dense(shape), [], 0
    for x in tensors:
        parts.append(_part(memory, x, strides, offset))
        offset += x.shape[dim] * strides[dim]
    return memory.new(shaped.scatter(math.prod(shape), parts), shape, dtype)


def _flip(memory: Memory, x: Tensor, dims: Sequence[int]) -> Tensor:
    (value, strides), offset = memory.compact(x), 0
    for axis in dims if x.dim() else ():
        offset += (x.shape[axis] - 1) * strides[axis]
        strides[axis] *= -1
    return memory.new(shaped.view(value, Nest.reading(x.shape, strides, offset)), x.shape, x.dtype)


def _count(memory: Memory, size: int) -> Tensor:
    return memory.new(node("count", size), [size], torch.int64)


def _pieces(memory: Memory, x: Tensor, axis: int, y: Tensor, other: int) -> list[tuple[Any, Any]]:
    """The operands of a product, cut where ``x`` was joined along the axis that is summed.

    The part that multiplies an input can then be computed before the loop.
    """
    sizes = memory.segments(x, axis)
    if not 1 < len(sizes) <= _MOST_SEGMENTS or not memory.detached.isdisjoint((x, y)):
        return [(x, y)]
    return list(zip(x.split(sizes, axis), y.split(sizes, other), strict=True))


def _product(memory: Memory, x: Tensor, y: Tensor) -> Tensor:
    """``mm`` and ``bmm``."""
    if x.shape[-1] != y.shape[-2] or x.dtype != y.dtype:
        raise Unfusable(f"it multiplies {tuple(x.shape)} {x.dtype} by {tuple(y.shape)} {y.dtype}")
    shape, terms = [*x.shape[:-1], y.shape[-1]], []
    for left, right in _pieces(memory, x, -1, y, -2):
        (a, (*heads, row, inner)), (b, (*others, depth, column)) = map(
            memory.compact, (left, right)
        )
        strides = [*dense(shape), 0], [*heads, row, 0, inner], [*others, 0, column, depth]
        terms.append(
            shaped.contract(math.prod(shape), a, b, Nest.over([*shape, left.shape[-1]], *strides))
        )
    return memory.new(add_all(terms), shape, x.dtype)


def _windows(
    image: Sequence[int], positions: Tensor, weight: Tensor, memory: Memory, geometry: Any
) -> tuple[Nest, Node]:
    """A convolution's nest over the positions' values, the padded image and the weight.

    Its axes are batch, group, the two sides' channels in a group, positions, and the kernel's.
    """
    (stride, dilation, groups), (w, (outer, inner, *taps)) = geometry, memory.compact(weight)
    (count, channels, *kernel), (batch, _, *size) = weight.shape, positions.shape
    at, (row, channel, *pixels), count = dense(positions.shape), dense(image), count // groups
    steps, gaps = ([a * b for a, b in zip(pixels, n, strict=True)] for n in (stride, dilation))
    zeros = [0] * len(size)
    return Nest.over(
        [batch, groups, count, channels, *size, *kernel],
        [at[0], count * at[1], at[1], 0, *at[2:], *zeros],
        [row, channels * channel, 0, channel, *steps, *gaps],
        [0, count * outer, outer, inner, *zeros, *taps],
    ), w


def _convolve(memory: Memory, x: Tensor, weight: Tensor, padding: Any, geometry: Any) -> Tensor:
    """Without a bias. ``geometry`` is the stride, the dilation and the groups."""
    stride, dilation, groups = geometry
    padded = [n + 2 * pad for n, pad in zip(x.shape[2:], padding, strict=True)]
    axes = zip(padded, weight.shape[2:], stride, dilation, strict=True)
    size = [(n - gap * (k - 1) - 1) // step + 1 for n, k, step, gap in axes]
    if min(size) < 1 or x.shape[1] != groups * weight.shape[1] or x.dtype != weight.dtype:
        raise Unfusable(f"a kernel of {tuple(weight.shape)} does not fit {tuple(x.shape)}")
    result, terms = torch.empty(len(x), len(weight), *size), []
    for part, kernel in _pieces(memory, x, 1, weight, 1) if groups == 1 else [(x, weight)]:
        image = [*part.shape[:2], *padded]
        corner = sum(a * b for a, b in zip(padding, dense(padded), strict=True))
        a = shaped.scatter(math.prod(image), [_part(memory, part, dense(image), corner)])
        nest, w = _windows(image, result, kernel, memory, geometry)
        terms.append(shaped.contract(result.numel(), a, w, nest))
    return memory.new(add_all(terms), result.shape, x.dtype)


def _convolve_back(memory: Memory, x: Tensor, weight: Tensor, extra: Any, geometry: Any) -> Tensor:
    """A transposed convolution with no padding, and ``extra`` zeros after each axis."""
    stride, dilation, groups = geometry
    axes = zip(x.shape[2:], weight.shape[2:], stride, dilation, extra, strict=True)
    size = [(n - 1) * step + gap * (k - 1) + 1 + more for n, k, step, gap, more in axes]
    image = [len(x), groups * weight.shape[1], *size]
    nest, w = _windows(image, x, weight, memory, geometry)
    value = shaped.contract(math.prod(image), memory.read(x), w, nest.places(1, 0, 2))
    return memory.new(value, image, x.dtype)


def _lookup(op: str, memory: Memory, table: Tensor, dim: int, index: Tensor, x: Tensor) -> Tensor:
    """``x`` is the table of a gather, and the values of a deposit."""
    is_gather, (at, index_strides) = op == "gather", memory.compact(index)
    value, strides = memory.compact(x) if is_gather else (memory.read(x), dense(table.shape))
    own = [strides[dim], *(0 if i == dim % table.dim() else n for i, n in enumerate(strides))]
    nest = Nest.over(
        [table.shape[dim], *index.shape], [0, *dense(index.shape)], own, [0, *index_strides]
    )
    like = index if is_gather else table
    value = shaped.lookup(op, like.numel(), value, at, nest if is_gather else nest.places(1, 0, 2))
    return memory.new(value, like.shape, x.dtype)


def _check(memory: Memory, x: Tensor, ok: Tensor, kind: int) -> Tensor:
    order = order_of(x)
    args = [memory.read(y, order) for y in (x, ok.expand(x.shape))]
    value = (
        args[0] if args[1] is const(1, x.numel()) else node("check", x.numel(), args, value=kind)
    )
    return memory.new(value, x.shape, x.dtype, order)


def _redirect(memory: Memory, x: Tensor, surrogate: Tensor) -> Tensor:
    order = order_of(x)
    value = redirected(memory.read(x, order), memory.read(surrogate, order))
    return memory.new(value, x.shape, x.dtype, order)


def _counting_axis(memory: Memory, index: Tensor) -> int:
    """The axis along which it is 0, 1, 2 and so on, if it repeats along all others; or -1."""
    value, strides = memory.compact(index)
    moving = [axis for axis, stride in enumerate(strides) if stride]
    return moving[0] if value.op == "count" and len(moving) == 1 else -1


# Operators that only decompositions call, for the nodes that torch has no operation for.
_library = torch.library.Library("rnncells_trace", "DEF")
_GEOMETRY = "int[] stride, int[] dilation, int groups"
for _schema in (
    "count(int size) -> Tensor",
    "counting_axis(Tensor index) -> int",
    "check(Tensor x, Tensor ok, int kind) -> Tensor",
    "redirect(Tensor x, Tensor surrogate) -> Tensor",
    "pick(Tensor table, int dim, Tensor index) -> Tensor",
    "deposit(Tensor like, int dim, Tensor index, Tensor values) -> Tensor",
    f"convolve(Tensor x, Tensor weight, int[] padding, {_GEOMETRY}) -> Tensor",
    f"convolve_back(Tensor x, Tensor weight, int[] extra, {_GEOMETRY}) -> Tensor",
    # The tracer itself takes these two.
    "doubles(Tensor like) -> Tensor",  # uniform random numbers, drawn in float64
    "reach(Tensor x, int dim, int bound) -> ()",  # the step counts this far along the axis
):
    _library.define(_schema)
    _library.impl(_schema.partition("(")[0], torch.library.fallthrough_kernel, "Autograd")

own = torch.ops.rnncells_trace

PRIMITIVES: dict[str, Callable[..., Any]] = {
    "sum": functools.partial(_reduce, True),
    "amax": functools.partial(_reduce, False),
    "cat": _cat,
    "flip": _flip,
    "mm": _product,
    "bmm": _product,
    "count": _count,
    "counting_axis": _counting_axis,
    "check": _check,
    "redirect": _redirect,
    "pick": lambda memory, table, dim, index: _lookup("gather", memory, table, dim, index, table),
    "deposit": functools.partial(_lookup, "deposit"),
    "convolve": lambda memory, x, w, pad, *geometry: _convolve(memory, x, w, pad, geometry),
    "convolve_back": lambda memory, x, w, more, *rest: _convolve_back(memory, x, w, more, rest),
}
