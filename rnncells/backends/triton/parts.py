"""Divides a row of a shaped recurrence among blocks that never need each other, as heads do not.

Each value that a step computes is cut into equal runs, and a block holds one run of each. What the
step is given lies in memory, where a block may read any of it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rnncells.backends.gpu.shaped import Recurrence
from rnncells.compiler.ir.graph import Node
from rnncells.compiler.ir.nests import Axis, Nest, locate

_ENOUGH = 2048  # numbers in a block's largest tile; smaller parts would idle some of its threads
INDEX = 3  # a deposit's further place, whose address is the index that it compares with


class Term(NamedTuple):
    """One of a node's nests, within one part."""

    args: Sequence[Node]  # at the places after the first
    nest: Nest
    shifts: tuple[int, ...]  # by place, from one part to the next


class Parts(NamedTuple):
    number: int
    terms: dict[Node, list[Term]]
    partial: set[Node]  # sums over the parts; each block gives its own, and none reads them

    def width(self, x: Node) -> int:
        """Of a block's share of a value."""
        return x.width if x in self.partial else x.width // self.number


def parts_of(recurrence: Recurrence) -> Parts:
    """The fewest parts that are small enough, or else the most that there can be."""
    nodes = [*recurrence.updates, *recurrence.nodes, *recurrence.replay_nodes]
    most = max(size for x in nodes for size in (x.width, *(nest.count for nest in x.nests)))
    common = math.gcd(*(x.width for x in (*recurrence.updates, *recurrence.replay_updates)))
    low = [n for n in range(1, math.isqrt(common) + 1) if common % n == 0]
    for number in sorted({*low, *(common // n for n in low)}):
        if found := _divided(recurrence, number):
            best = found
            if most <= _ENOUGH * number:
                break
    return best


def _divided(recurrence: Recurrence, number: int) -> Parts | None:
    nodes = recurrence.nodes + recurrence.replay_nodes
    read = {arg for x in (*nodes, *recurrence.totals) for arg in x.args}
    read |= {*recurrence.updates.values(), *recurrence.replay_updates.values()}
    parts = Parts(number, {}, set())
    for x in nodes:
        terms = _terms(x, recurrence, number, True) if x.width % number == 0 else None
        if terms is None and x not in read and x.op in ("scatter", "contract", "deposit"):
            terms = _terms(x, recurrence, number, False)
            parts.partial.add(x)
        if terms is None:
            return None
        parts.terms[x] = terms
    return parts


def _terms(x: Node, recurrence: Recurrence, number: int, is_cut: bool) -> list[Term] | None:
    """None if a part needs another. Unless the result ``is_cut``, all parts must add to it."""
    terms = []
    for i, nest in enumerate(x.nests):
        args = x.args[i : i + 1] if x.op == "scatter" else x.args
        if x.op == "deposit":
            axes = [Axis(size, (*at, int(j == 0))) for j, (size, at) in enumerate(nest.axes)]
            nest = Nest((*nest.offsets, 0), tuple(axes))
        held = {place: y for place, y in enumerate(args, 1) if y not in recurrence.given}
        widths = {place: y.width // number for place, y in ({0: x} if is_cut else {}).items()}
        widths |= {place: y.width // number for place, y in held.items()}
        found = _within_part(nest, widths, number)
        if found is None or (found[1][0] and not is_cut):
            return None
        terms.append(Term(args, *found))
    return terms


def _within_part(
    nest: Nest, widths: dict[int, int], number: int
) -> tuple[Nest, tuple[int, ...]] | None:
    """Takes out the axis that goes from part to part. ``widths`` has the places that are cut."""
    if number == 1:
        return nest, (0,) * len(nest.offsets)
    first = min(widths, default=None)
    found = None if first is None else locate(nest, first, [number, widths[first]])
    if found is None or len(along := found.along(0)) != 1:
        return None
    axes = list(found.nest.axes)
    size, shifts = axes.pop(along[0])
    rest = Nest(nest.offsets, tuple(axes))
    stays = all(
        shifts[place] == width and rest.span(place)[0] >= 0 and rest.span(place)[1] < width
        for place, width in widths.items()
    )
    return (rest, shifts) if size == number and stays else None
