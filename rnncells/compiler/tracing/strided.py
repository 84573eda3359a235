"""Every n-th column of a value, as with gates that are interleaved: ``view(B, H, 4).unbind(-1)``.

A graph has only runs of neighbouring columns. So the stride is pushed down to the parameters that
the value is made from, and each strided part of one becomes a parameter of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from rnncells.compiler.ir.graph import Block, Node, node
from rnncells.compiler.ir.operations import ELEMENTWISE


class Part(NamedTuple):
    """``size`` rows (axis 0) or columns (axis -1) of a parameter, ``step`` apart."""

    param: int
    axis: int
    start: int
    step: int
    size: int


def part_of(param: Tensor, axis: int, start: int, step: int, size: int) -> Tensor:
    picked = slice(start, start + step * (size - 1) + 1, step)
    return param[picked] if axis == 0 else param[..., picked]


class Strider:
    def __init__(self, params: Sequence[tuple[int, ...]]) -> None:
        self.shapes = list(params)  # and then those of the parts
        self.parts: list[Part] = []
        self.columns = functools.cache(self._columns)

    def _columns(self, x: Node, start: int, step: int, count: int) -> Node | None:
        """Columns of ``x``, ``step`` apart. None if they are an input's or a state's."""
        match x.op:
            case "const" | "spread":
                return node(x.op, count, x.args, value=x.value)
            case "slice":
                return self.columns(x.args[0], start + int(x.value), step, count)
            case "vector" | "dot":
                block = x.blocks[0]
                by_rows = x.op == "dot" and not block.transposed
                first = start + (block.row if by_rows else block.column)
                array = self._part(Part(block.array, 0 if by_rows else -1, first, step, count))
                corner = (block.column, 0) if by_rows else (0, block.row)
                return node(x.op, count, x.args, [Block(array, *corner, block.transposed)])
        if x.op not in ELEMENTWISE:
            return None
        args = [self.columns(arg, start, step, count) for arg in x.args]
        return node(x.op, count, filter(None, args)) if all(args) else None

    def _part(self, part: Part) -> int:
        if part not in self.parts:
            shape = list(self.shapes[part.param])
            shape[part.axis] = part.size
            self.parts.append(part)
            self.shapes.append(tuple(shape))
        return len(self.shapes) - len(self.parts) + self.parts.index(part)
