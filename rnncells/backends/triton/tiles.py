"""Triton expressions that read and write tiles through nests, as ``ir/indexing.py`` does in torch.

A tile's axes are padded to powers of two, and the padding holds anything. Where a nest only
reorders or repeats a tile's axes, no number moves. Any other access is a gather on the chip.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rnncells.compiler.ir.nests import Nest, dense

Shape = tuple[int, ...]


class Held(NamedTuple):
    """A value in registers."""

    name: str
    shape: Shape  # without the padding


def padded(sizes: Iterable[int]) -> Shape:
    return tuple(1 << (size - 1).bit_length() for size in sizes)


def in_order(shape: Sequence[int]) -> Nest:
    """Visits each number of a value of this shape, at both places."""
    return Nest.reading(shape, dense(shape))


def sizes_at(nest: Nest, place: int) -> list[int]:
    """Of what is read at a place, before it is repeated."""
    return [size if strides[place] else 1 for size, strides in nest.axes]


def whole_axes(nest: Nest, place: int, width: int) -> list[int] | None:
    """The axes that move at a place, outermost first, if they visit each of its numbers once."""
    sizes, strides = sizes_at(nest, place), nest.strides(place)
    axes = sorted((i for i, size in enumerate(sizes) if size > 1), key=lambda i: -strides[i])
    is_dense = [strides[i] for i in axes] == dense([sizes[i] for i in axes])
    return axes if is_dense and math.prod(sizes) == width else None


def _indices(sizes: Sequence[int], axis: int) -> str:
    slices = ", ".join(":" if i == axis else "None" for i in range(len(sizes)))
    return f"tl.arange(0, {padded(sizes)[axis]})" + f"[{slices}]" * (len(sizes) > 1)


def addresses(nest: Nest, place: int) -> str:
    sizes, offset = sizes_at(nest, place), nest.offsets[place]
    terms = [
        _indices(sizes, i) + f" * {stride}" * (stride != 1)
        for i, stride in enumerate(nest.strides(place))
        if sizes[i] > 1
    ]
    if not terms:
        return f"tl.full({padded(sizes)}, {offset}, tl.int32)"
    return f"({' + '.join(terms + [str(offset)] * (offset != 0))})"


def unpadded(sizes: Sequence[int]) -> str | None:
    """The mask of a tile's real numbers; None if all are."""
    ends = [(i, size) for i, size in enumerate(sizes) if size & (size - 1)]
    return " & ".join(f"({_indices(sizes, i)} < {size})" for i, size in ends) or None


def only(mask: str | None, value: str, other: str) -> str:
    return value if mask is None else f"tl.where({mask}, {value}, {other})"


def repeated(value: str, sizes: Sequence[int], to: Sequence[int]) -> str:
    return value if padded(sizes) == padded(to) else f"tl.broadcast_to({value}, {padded(to)})"


def _reshaped(value: str, sizes: Sequence[int], to: Sequence[int]) -> str:
    return value if padded(sizes) == padded(to) else f"tl.reshape({value}, {padded(to)})"


def _coarsest(shape: Sequence[int]) -> list[int]:
    """The shape with the fewest axes whose tile has each number at the same place."""
    found = [1]
    for size in shape[::-1]:
        if found[0] & (found[0] - 1) and size > 1:
            found.insert(0, size)
        else:
            found[0] *= size
    return found


def read(x: Held, nest: Nest, place: int) -> str:
    """The numbers at a place, with an axis for each of the nest's."""
    sizes, axes = sizes_at(nest, place), whole_axes(nest, place, math.prod(x.shape))
    seen = [sizes[i] for i in axes or ()]
    if axes is None or _coarsest(seen) != _coarsest(x.shape):
        value = gathered(x, addresses(nest, place), unpadded(sizes))
    elif axes == sorted(axes):
        value = _reshaped(x.name, x.shape, sizes)
    else:
        order = tuple(map(axes.index, sorted(axes)))
        value = f"tl.permute({_reshaped(x.name, x.shape, seen)}, {order})"
        value = _reshaped(value, [seen[i] for i in order], sizes)
    return repeated(value, sizes, nest.sizes)


def gathered(x: Held, at: str, mask: str | None) -> str:
    """The numbers at these addresses, which need to be in range only where the mask is true."""
    shape = _coarsest(x.shape)
    if len(shape) > 1:
        axes = zip(shape, dense(shape), dense(padded(shape)), strict=True)
        at = " + ".join(f"{at} // {unit} % {size} * {stride}" for size, unit, stride in axes)
    return f"take({x.name}, {only(mask, at, '0')})"


def written(x: Held, nest: Nest, shape: Shape) -> str:
    """A tile of this shape, with ``x`` at place 0 of the nest and zeros elsewhere.

    ``x`` has the nest's axes, whose strides are positive, descending, and do not overlap.
    """
    if whole_axes(nest, 0, math.prod(shape)) is not None:
        return read(x, in_order(shape), 1)
    rest = f"({addresses(in_order(shape), 0)} - {nest.offsets[0]})"
    tests, terms = [f"({rest} >= 0)"], []
    for (size, (stride, *_)), unit in zip(nest.axes, dense(x.shape), strict=True):
        tests.append(f"({rest} < {size * stride})")
        terms.append(f"{rest} // {stride} * {unit}")
        rest = f"{rest} % {stride}"
    mask = " & ".join([*tests, f"({rest} == 0)"])
    return only(mask, gathered(x, f"({' + '.join(terms)})", mask), "0.0")
