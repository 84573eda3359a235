"""Loop nests over flat values: how a graph says transposes, broadcasts, axis sums and products.

A value is a flat run of numbers. A nest visits every combination of its axes' indices, and at each
it addresses one number in each of several values, its *places*: the place's offset, plus each index
times that axis's stride. Place 0 is the node's result, and the others are its arguments.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each place


class Nest(NamedTuple):
    offsets: tuple[int, ...]  # one for each place
    axes: tuple[Axis, ...]  # outermost first

    @staticmethod
    def over(sizes: Sequence[int], *strides: Sequence[int], offsets: Sequence[int] = ()) -> Nest:
        """From each place's strides. The offsets are zero unless given."""
        axes = tuple(Axis(size, tuple(own)) for size, *own in zip(sizes, *strides, strict=True))
        return Nest(tuple(offsets) or (0,) * len(strides), axes)

    @staticmethod
    def reading(sizes: Sequence[int], strides: Sequence[int], offset: int = 0) -> Nest:
        """The nest of a view: it fills its result in order."""
        return Nest.over(sizes, dense(sizes), strides, offsets=(0, offset))

    @property
    def sizes(self) -> list[int]:
        return [axis.size for axis in self.axes]

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.sizes)

    def strides(self, place: int) -> list[int]:
        return [axis.strides[place] for axis in self.axes]

    def places(self, *order: int) -> Nest:
        """With these of its places, in this order."""
        offsets = [self.offsets[i] for i in order]
        return Nest.over(self.sizes, *map(self.strides, order), offsets=offsets)

    def view_of(self, place: int) -> Nest:
        """The view that holds this place's number at each visit."""
        return Nest.reading(self.sizes, self.strides(place), self.offsets[place])

    def span(self, place: int) -> tuple[int, int]:
        """The lowest and the highest address."""
        ends = [(axis.size - 1) * axis.strides[place] for axis in self.axes]
        low, high = sum(min(n, 0) for n in ends), sum(max(n, 0) for n in ends)
        return self.offsets[place] + low, self.offsets[place] + high

    def repeats(self, place: int) -> bool:
        """Whether an axis stays on one number: a broadcast when reading, and a sum when writing."""
        return any(size > 1 and not strides[place] for size, strides in self.axes)

    def overlaps(self, place: int) -> list[bool]:
        """Marks the axes whose steps may meet those of others, as a convolution's windows do."""
        marks, reach, run = [False] * len(self.axes), 0, []
        for i in sorted(range(len(self.axes)), key=lambda i: abs(self.axes[i].strides[place])):
            if stride := abs(self.axes[i].strides[place]):
                run.append(i)
                for j in run if stride <= reach else ():
                    marks[j] = True
                reach += (self.axes[i].size - 1) * stride
        return marks

    def written(self) -> int:
        """How many numbers of the result it reaches, unless its axes overlap."""
        return math.prod(size for size, strides in self.axes if strides[0])

    def merged(self) -> Nest:
        """The same visits in the same order, with the fewest axes."""
        axes: list[Axis] = []
        for size, strides in (axis for axis in self.axes if axis.size > 1):
            if axes and axes[-1].strides == tuple(size * n for n in strides):
                size *= axes.pop().size
            axes.append(Axis(size, strides))
        return Nest(self.offsets, tuple(axes))

    def ordered(self, place: int) -> Nest:
        """The same visits, in the order of this place's addresses."""
        offsets, axes = self.offsets, []
        for size, strides in self.axes:
            if strides[place] < 0:
                offsets = tuple(at + (size - 1) * n for at, n in zip(offsets, strides, strict=True))
                strides = tuple(-n for n in strides)
            axes.append(Axis(size, strides))
        axes.sort(key=lambda axis: -(axis.strides[place] or math.inf))
        return Nest(offsets, tuple(axes)).merged()

    def __str__(self) -> str:
        places = [f"{at}+{self.strides(i)}" for i, at in enumerate(self.offsets)]
        return f"{'x'.join(map(str, self.sizes)) or 1}: {', '.join(places)}"


def dense(sizes: Sequence[int]) -> list[int]:
    """The strides of a contiguous array."""
    return [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]


class Located(NamedTuple):
    """A place seen as an array: each axis of ``nest`` moves along one coordinate of it, or none."""

    nest: Nest
    start: list[int]  # by coordinate
    moves: list[tuple[int, int]]  # by axis: the coordinate and the step, which is 0 for none

    def along(self, coordinate: int) -> list[int]:
        return [i for i, (c, step) in enumerate(self.moves) if c == coordinate and step]

    def span(self, coordinate: int) -> tuple[int, int]:
        ends = [(self.nest.axes[i].size - 1) * self.moves[i][1] for i in self.along(coordinate)]
        start = self.start[coordinate]
        return start + sum(min(n, 0) for n in ends), start + sum(max(n, 0) for n in ends)

    def with_strides(self, place: int, offset: int, strides: Sequence[int]) -> Nest:
        """The nest, if the array's coordinates had these strides and this offset."""
        offsets, columns = list(self.nest.offsets), []
        offsets[place] = offset + sum(i * n for i, n in zip(self.start, strides, strict=True))
        for i in range(len(offsets)):
            own = [step and step * strides[c] for c, step in self.moves]
            columns.append(own if i == place else self.nest.strides(i))
        return Nest.over(self.nest.sizes, *columns, offsets=offsets)


def locate(nest: Nest, place: int, shape: Sequence[int]) -> Located | None:
    """Splits the axes until each follows one coordinate of ``shape``; None if they cannot."""
    units, waiting = dense(shape), list(nest.axes[::-1])
    axes, moves = [], []
    while waiting:
        size, strides = axis = waiting.pop()
        stride = strides[place] if size > 1 else 0
        c = next((c for c, unit in enumerate(units) if unit <= abs(stride)), 0)
        step, rest = divmod(stride, units[c]) if stride else (0, 0)
        if rest:
            return None
        if c and (size - 1) * abs(step) >= shape[c]:
            inner, rest = divmod(shape[c], abs(step))
            if rest or size % inner:
                return None
            waiting += [
                Axis(inner, strides),
                Axis(size // inner, tuple(inner * n for n in strides)),
            ]
        else:
            axes.append(axis)
            moves.append((c, step))
    start = [nest.offsets[place] // unit % size for unit, size in zip(units, shape, strict=True)]
    found = Located(Nest(nest.offsets, tuple(axes)), start, moves)
    spans = map(found.span, range(len(shape)))
    fits = all(low >= 0 and high < size for (low, high), size in zip(spans, shape, strict=True))
    return found if fits else None


def through(nest: Nest, place: int, view: Nest) -> Nest | None:
    """The nest with a place that is a view's result moved to that view's argument."""
    found = locate(nest, place, view.sizes)
    return found and found.with_strides(place, view.offsets[1], view.strides(1))


class Box(NamedTuple):
    """A slice of a contiguous array."""

    shape: list[int]
    start: list[int]
    sizes: list[int]
    axes: list[int | None]  # for each coordinate, the nest's axis that runs along it


def as_box(nest: Nest, place: int, width: int) -> Box | None:
    """What the nest reaches of a value of this width, if that is a slice in some shape."""
    strides = [own[place] for size, own in nest.axes if size > 1 and own[place]]
    units = sorted({1, width, *strides}, reverse=True)
    pairs = list(itertools.pairwise(units))
    if units[-1] < 1 or len({*strides}) < len(strides) or any(a % b for a, b in pairs):
        return None
    shape = [a // b for a, b in pairs]
    found = locate(nest, place, shape)
    if found is None or len(found.nest.axes) != len(nest.axes):
        return None
    axes = [next(iter(found.along(c)), None) for c in range(len(shape))]
    return Box(shape, found.start, [1 if i is None else nest.axes[i].size for i in axes], axes)


def within(view: Nest, part: Nest, width: int) -> Nest | Literal["nothing"] | None:
    """What a view reads of one part of a scatter, as a nest over its result and that argument.

    None if no nest says it.
    """
    box = None if part.repeats(0) else as_box(part, 0, width)
    if box is None or (found := locate(view, 1, box.shape)) is None:
        return None
    sizes, offset, start, is_box = found.nest.sizes, view.offsets[0], list(found.start), True
    for c, (low, size) in enumerate(zip(box.start, box.sizes, strict=True)):
        (first, last), (i, *others) = found.span(c), found.along(c) or [0]
        if last < low or first >= low + size:
            return "nothing"
        if first < low or last >= low + size:
            if others or (step := found.moves[i][1]) < 0:
                is_box = False
                continue
            skipped = max(0, -((start[c] - low) // step))
            sizes[i] = min(sizes[i], -((start[c] - low - size) // step)) - skipped
            if sizes[i] < 1:
                return "nothing"
            start[c] += skipped * step
            offset += skipped * found.nest.axes[i].strides[0]
        start[c] -= low
    cut = Nest.over(sizes, *map(found.nest.strides, (0, 1)), offsets=(offset, 0))
    strides = [0 if i is None else part.axes[i].strides[1] for i in box.axes]
    inside = Located(cut, start, found.moves).with_strides(1, part.offsets[1], strides)
    return inside if is_box else None


def around(box: Box) -> list[Nest]:
    """The rest of the array, as slices that are each read and written at the same addresses."""
    start, sizes, units, found = [0] * len(box.shape), list(box.shape), dense(box.shape), []
    for c, (low, size) in enumerate(zip(box.start, box.sizes, strict=True)):
        for side in ((0, low), (low + size, box.shape[c] - low - size)):
            start[c], sizes[c] = side
            offset = sum(i * unit for i, unit in zip(start, units, strict=True))
            found += [Nest.over(sizes, units, units, offsets=(offset, offset))] * (sizes[c] > 0)
        start[c], sizes[c] = low, size
    return found
