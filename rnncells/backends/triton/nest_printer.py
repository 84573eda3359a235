"""Prints a step of a shaped recurrence as Triton statements, for one part of one row.

Each value that the step computes is a tile in registers. Its ``fetch`` loads what differs from step
to step, and what does not is loaded once, before the loop.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from rnncells.backends.gpu.shaped import Recurrence
from rnncells.backends.triton import tiles
from rnncells.backends.triton.parts import INDEX, Parts, Term
from rnncells.backends.triton.printer import SPELLINGS, filled
from rnncells.backends.triton.tiles import Held, Shape, padded
from rnncells.compiler.ir.graph import Node
from rnncells.compiler.ir.nests import Axis, Nest, locate


class Unfit(RuntimeError):
    """No kernel takes this recurrence; the message says why."""


def _shapes(recurrence: Recurrence, parts: Parts) -> dict[Node, Shape]:
    """Values that meet elementwise get one shape, which has the axes of the nests that use them."""
    updates = recurrence.updates | recurrence.replay_updates
    groups = {x: [x] for x in (*updates, *parts.terms)}
    pairs = [(x, arg) for x in parts.terms if not x.nests for arg in x.args]
    for a, b in (*updates.items(), *pairs):
        if b in groups and groups[a] is not groups[b]:
            groups[a] += groups[b]
            groups |= dict.fromkeys(groups[b], groups[a])
    cuts = {group[0]: {1, parts.width(group[0])} for group in groups.values()}
    uses = [(x, term) for x, terms in parts.terms.items() for term in terms]
    for x, (args, nest, _) in sorted(uses, key=lambda use: -use[1].nest.count):
        for place, y in enumerate((x, *args)):
            if y in groups and (axes := tiles.whole_axes(nest, place, parts.width(y))):
                finer = cuts[groups[y][0]] | {nest.axes[i].strides[place] for i in axes}
                if not any(b % a for a, b in itertools.pairwise(sorted(finer))):
                    cuts[groups[y][0]] = finer
    ordered = {x: itertools.pairwise(sorted(cuts[group[0]])[::-1]) for x, group in groups.items()}
    return {x: tuple(a // b for a, b in edges) or (1,) for x, edges in ordered.items()}


class Scope:
    """What the functions of one kernel share."""

    def __init__(self, recurrence: Recurrence, parts: Parts, real: str) -> None:
        self.recurrence, self.parts, self.real = recurrence, parts, real
        self.shapes = _shapes(recurrence, parts)
        self.pointers: dict[
            tuple[str, Node | None], str
        ] = {}  # by the kind of tensor, and its node
        self.fixed: dict[str, Held] = {}  # by the load
        self.largest_tile = 1
        self._numbers = itertools.count()

    def new(self, shape: Sequence[int]) -> Held:
        self.largest_tile = max(self.largest_tile, math.prod(padded(shape)))
        return Held(f"v{next(self._numbers)}", tuple(shape))

    def pointer(self, kind: str, x: Node | None) -> str:
        return self.pointers.setdefault((kind, x), f"{kind}{len(self.pointers)}")

    def own_part(self, x: Node, start: str) -> tuple[str, str | None]:
        """The addresses and the mask of a block's share of the value that begins at ``start``."""
        shape = self.shapes[x]
        at = tiles.addresses(tiles.in_order(shape), 0)
        return f"{start} + part * {self.parts.width(x)} + {at}", tiles.unpadded(shape)

    def load(self, x: Node, start: str) -> str:
        return _load(*self.own_part(x, start))

    def store(self, x: Node, start: str, value: str) -> str:
        at, mask = self.own_part(x, start)
        return f"tl.store({at}, {value}, {mask})"


def _load(at: str, mask: str | None) -> str:
    return f"tl.load({at}, {mask}, 0.0)" if mask else f"tl.load({at})"


class Step:
    """The statements of a step, or of a replayed one."""

    def __init__(self, scope: Scope, states: dict[Node, Held]) -> None:
        self.scope, self.values = scope, dict(states)
        self.lines: list[str] = []
        self.fetched: dict[str, Held] = {}  # by the load

    def hold(self, value: str, shape: Sequence[int]) -> Held:
        held = self.scope.new(shape)
        self.lines.append(f"{held.name} = {value}")
        return held

    def compute(self, x: Node) -> None:
        shape, terms = self.scope.shapes[x], self.scope.parts.terms[x]
        if terms:
            value = " + ".join([self._term(x, term) for term in terms])
        else:
            args = [self.in_shape(arg, shape) for arg in x.args]
            value = SPELLINGS[x.op].format(*args, real=self.scope.real)
        self.values[x] = self.hold(value, shape)

    def in_shape(self, x: Node, shape: Shape) -> str:
        """The name of a tile with the block's share of a value."""
        if x in self.values and self.values[x].shape == shape:
            return self.values[x].name
        return self._read(x, tiles.in_order(shape), 1, math.prod(shape))

    def _term(self, x: Node, term: Term) -> str:
        nest, summed = self._arranged(x, term)
        if any(nest.overlaps(0)):
            raise Unfit("its loop adds up windows that overlap")
        value = self._visited(x, term, nest)
        if summed:
            sizes = [size if i < summed else 1 for i, size in enumerate(nest.sizes)]
            reduce, none = ("largest", 'float("-inf")') if x.op == "largest" else ("tl.sum", "0.0")
            value = tiles.only(tiles.unpadded(sizes), value, none)
            value = f"{reduce}(" * summed + value + ", 0)" * summed
        rest = Nest(nest.offsets, nest.axes[summed:])
        return tiles.written(self.hold(value, rest.sizes), rest, self.scope.shapes[x])

    def _arranged(self, x: Node, term: Term) -> tuple[Nest, int]:
        """The nest, split along its tiles' axes, with the summed ones first; and their count."""
        nest = Nest(term.nest.offsets, term.nest.axes[x.op == "gather" :]).ordered(0)
        for place, y in enumerate((x, *term.args)):
            if y in self.scope.shapes and (found := locate(nest, place, self.scope.shapes[y])):
                nest = found.nest
        summed = nest.strides(0).count(0)
        if summed == len(nest.axes):  # a tile needs an axis
            nest = Nest(nest.offsets, (*nest.axes, Axis(1, (1,) * len(nest.offsets))))
        return nest, summed

    def _visited(self, x: Node, term: Term, nest: Nest) -> str:
        """What the node takes at each visit of the nest."""
        args, _, shifts = term
        if x.op not in ("gather", "deposit"):
            return " * ".join([self._read(y, nest, i, shifts[i]) for i, y in enumerate(args, 1)])
        rows = x.nests[0].axes[0]
        picks = f"{self._read(args[1], nest, 2, shifts[2])}.to(tl.int32)"
        picks = f"tl.minimum(tl.maximum({picks}, 0), {rows.size - 1})"
        if x.op == "deposit":
            index = f"part * {shifts[INDEX]} + {tiles.addresses(nest, INDEX)}"
            return f"tl.where({picks} == {index}, {self._read(args[0], nest, 1, shifts[1])}, 0.0)"
        at = f"({picks} * {rows.strides[1]} + {tiles.addresses(nest, 1)})"
        if args[0] in self.values:
            return tiles.gathered(self.values[args[0]], at, tiles.unpadded(nest.sizes))
        return _load(f"{self._start(args[0], shifts[1])} + {at}", tiles.unpadded(nest.sizes))

    def _read(self, x: Node, nest: Nest, place: int, shift: int) -> str:
        """The name of a tile with the numbers at a place."""
        if x in self.values:
            return self.hold(tiles.read(self.values[x], nest, place), nest.sizes).name
        if x.op == "const":
            return self.hold(filled(padded(nest.sizes), x.value, self.scope.real), nest.sizes).name
        sizes = tiles.sizes_at(nest, place)
        load = _load(
            f"{self._start(x, shift)} + {tiles.addresses(nest, place)}", tiles.unpadded(sizes)
        )
        loads = self.fetched if self.scope.recurrence.given[x] == 2 else self.scope.fixed
        if load not in loads:
            loads[load] = self.scope.new(sizes)
        value = tiles.repeated(loads[load].name, sizes, nest.sizes)
        return value if value == loads[load].name else self.hold(value, nest.sizes).name

    def _start(self, x: Node, shift: int) -> str:
        """The address of a given value, for this step, row and part."""
        row = ("", f" + row * {x.width}", f" + token * {x.width}")[self.scope.recurrence.given[x]]
        return self.scope.pointer("given", x) + row + f" + part * {shift}" * (shift != 0)
