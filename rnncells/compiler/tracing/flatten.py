"""Rewrites a shaped graph as slices, row sums and products with blocks of weights, if it can.

That form has the tuned kernels, and suits the few wide pieces of a gated cell.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from rnncells.compiler.ir import nests
from rnncells.compiler.ir.graph import (
    Block,
    Node,
    Unfusable,
    add_all,
    ancestors,
    cat,
    columns,
    const,
    descendants,
    node,
    row_sum,
    spread,
)
from rnncells.compiler.ir.nests import Axis, Nest
from rnncells.compiler.ir.operations import ELEMENTWISE, has
from rnncells.compiler.ir.split import MAX_PIECES
from rnncells.compiler.tracing.strided import Strider

_LEAST_STRIDED = 4
_MOST_GROUPS = 32  # heads of a product, or groups of a norm

Pieces = list[tuple[int, Node]]  # each with the column at which it starts


class NotFlat(Unfusable):
    """The graph stays shaped."""


def flatten(
    roots: Sequence[Node], params: Sequence[tuple[int, ...]], strider: Strider | None
) -> list[Node]:
    flattener, nodes = _Flattener(params, strider), ancestors(roots)
    for x in descendants(nodes, lambda x: x.op == "incoming", lambda x: x.op == "custom"):
        if x.op not in (*ELEMENTWISE, "incoming"):
            raise NotFlat
    for x in nodes:
        flattener.done[x] = None  # so that nothing recurses far
        if x.op not in ("param", "view"):  # a product reads those in its own way
            flattener.value(x)
    return [flattener.value(x) for x in roots]


def _corners(nest: Nest, axes: Sequence[Axis], most: int) -> Iterator[list[int]]:
    """The offset in each place, for each combination of these axes."""
    if math.prod(axis.size for axis in axes) > most:
        raise NotFlat
    for index in itertools.product(*(range(axis.size) for axis in axes)):
        steps = [[i * n for n in axis.strides] for i, axis in zip(index, axes, strict=True)]
        yield [sum(column) for column in zip(nest.offsets, *steps, strict=True)]


def _joined(width: int, pieces: Pieces) -> Node:
    parts, end = [], 0
    for start, x in [*sorted(pieces, key=lambda piece: piece[0]), (width, None)]:
        if start < end:
            raise NotFlat
        parts += [const(0, start - end)] * (start > end) + [x] * (x is not None)
        end = start + (x.width if x else 0)
    return cat(parts)  # type: ignore[arg-type]


def _last_of(axes: Sequence[Axis], *strides: int | None) -> tuple[Axis, list[Axis]]:
    """The last axis that has these strides, where None is any but zero; and the other axes."""
    for i, axis in reversed(list(enumerate(axes))):
        if all(a if b is None else a == b for a, b in zip(axis.strides, strides, strict=False)):
            return axis, [*axes[:i], *axes[i + 1 :]]
    return Axis(1, (1, 1, 0)), list(axes)


class _Flattener:
    def __init__(self, params: Sequence[tuple[int, ...]], strider: Strider | None) -> None:
        self._params, self._strider = params, strider
        self.done: dict[Node, Node | None] = {}

    def value(self, x: Node) -> Node:
        found = self.done.get(x) or self._translate(x)
        self.done[x] = found
        return found

    def _translate(self, x: Node) -> Node:
        match x.op:
            case "param":
                return cat(self._run(x, 0, x.width, 1))
            case "view":
                return _joined(x.width, self._copied(x.args[0], x.nests[0]))
            case "scatter":
                parts = map(self._scattered, x.args, x.nests)
                return _joined(x.width, [piece for part in parts for piece in part])
            case "contract":
                return self._product(x)
        if has(x, "shaped") or (x.op == "custom" and any(a.width != x.width for a in x.args)):
            raise NotFlat
        return x.with_args([self.value(arg) for arg in x.args])

    def _copied(self, x: Node, nest: Nest) -> Pieces:
        run, others = _last_of(nest.axes, 1)
        return [
            (to, cat(self._run(x, start, run.size, run.strides[1])))
            for to, start in _corners(nest, others, MAX_PIECES)
        ]

    def _run(self, x: Node, start: int, size: int, step: int) -> list[Node]:
        """``size`` columns of ``x``, ``step`` apart."""
        parts: list[Node] = []
        while size:
            rest = self._rest(x, start)
            count = min(size, -(-rest.width // step)) if step > 0 else size
            part = None
            if step == 0 or (step == 1 and count):
                part = spread(columns(rest, 0, count if step else 1), count)
            elif step > 1 and count >= _LEAST_STRIDED and self._strider:
                part = self._strider.columns(rest, 0, step, count)
            parts.append(part or columns(rest, 0, 1))
            start, size = start + step * parts[-1].width, size - parts[-1].width
            if len(parts) > MAX_PIECES:
                raise NotFlat
        return parts

    def _rest(self, x: Node, start: int) -> Node:
        """The columns from here to the end of ``x``, or of a parameter's row."""
        if x.op != "param":
            return columns(self.value(x), start, x.width)
        array = x.blocks[0].array
        row, column = divmod(start, self._params[array][-1])
        return node("vector", self._params[array][-1] - column, blocks=[Block(array, column, row)])

    def _scattered(self, x: Node, nest: Nest) -> Pieces:
        summed = [axis for axis in nest.axes if not axis.strides[0]]
        kept = [axis for axis in nest.axes if axis.strides[0]]
        if not summed:
            return self._copied(x, nest)
        if nest.written() > _MOST_GROUPS:  # many short sums are a few additions
            corners = _corners(nest, summed, _MOST_GROUPS)
            terms = [self._copied(x, Nest(tuple(at), tuple(kept)).ordered(0)) for at in corners]
            return [(own[0][0], add_all([y for _, y in own])) for own in zip(*terms, strict=True)]
        sizes, strides = [axis.size for axis in summed], [axis.strides[1] for axis in summed]
        return [
            (to, row_sum(self._read(x, Nest.reading(sizes, strides, start))))
            for to, start in _corners(nest, kept, _MOST_GROUPS)
        ]

    def _read(self, x: Node, nest: Nest) -> Node:
        return _joined(nest.count, self._copied(x, nest.merged()))

    def _product(self, x: Node) -> Node:
        """A dot for each group. The weight's columns or its rows must be what is summed."""
        (a, weight), nest = x.args, x.nests[0]
        if a.op == "param" and (weight.op != "param" or a.width > weight.width):
            weight, a, nest = a, weight, nest.places(0, 2, 1)
        if weight.op != "param":
            raise NotFlat
        array = weight.blocks[0].array
        rows, length = (1, *self._params[array])[-2:]
        found = nests.locate(nest, 2, (rows, length))
        if found is None:
            raise NotFlat
        results, others = _last_of(found.nest.axes, None, 0, None)
        depth, groups = _last_of(others, 0, None, None)
        (n, (gap, _, across)), (k, (_, step, down)) = results, depth
        transposed = across not in (0, length) or down == length
        unit, other = (1, length) if transposed else (length, 1)
        if across not in (0, unit) or down not in (0, other) or across == down != 0:
            raise NotFlat
        pieces: Pieces = []
        for to, start, corner in _corners(nest, groups, _MOST_GROUPS):
            block = Block(array, corner % length, corner // length, transposed)
            dot = node("dot", n, [self._read(a, Nest.reading([k], [step], start))], [block])
            pieces += self._copied(dot, Nest.over([n], [gap], [1], offsets=(to, 0)))
        return _joined(x.width, pieces)
