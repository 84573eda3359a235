"""Where values lie between kernels, and the cutting of a graph into kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from rnncells.compiler.ir.graph import Block, Node, ancestors, node, store, substitute

# Scratch values start at a multiple of this many elements, so that 16-byte loads can read them.
ALIGNMENT = 8

Phase = TypeVar("Phase", bound=int | tuple[int, int])


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


class Buffer(NamedTuple):
    """A contiguous tensor that ``load``, ``store``, ``state`` and ``next`` nodes name by number.

    ``initial`` and ``final`` are ``(D, B, width)``. The others have a row for each token, in the
    caller's order, with ``width`` columns for each direction, or for both if ``shared``.
    """

    kind: str  # a program's kinds of array, or a name for memory of the back end's own
    width: int
    shared: bool = False
    precise: bool = False  # at least float32; otherwise it has the call's dtype

    def stride(self, directions: int) -> int:
        """The elements from one row to the next."""
        is_single = self.shared or self.kind in ("initial", "final")
        return self.width if is_single else directions * self.width


class Scratch:
    """Adds a buffer to a list, and widens it as columns are asked for."""

    def __init__(self, buffers: list[Buffer], kind: str, precise: bool) -> None:
        self._buffers, self._array = buffers, len(buffers)
        buffers.append(Buffer(kind, 0, precise=precise))

    def place(self, values: Sequence[Node]) -> list[Node]:
        """A load for each value, from new columns side by side."""
        buffer = self._buffers[self._array]
        column, loads = buffer.width, []
        for x in values:
            loads.append(node("load", x.width, blocks=[Block(self._array, column)]))
            column += x.width
        self._buffers[self._array] = buffer._replace(width=column + -column % ALIGNMENT)
        return loads


def cut(
    effects: Mapping[Phase, Sequence[Node]], home: Mapping[Node, Phase], scratch: Scratch
) -> dict[Phase, tuple[Node, ...]]:
    """The effects of each phase (one kernel), in order, as graphs that share nothing but memory.

    A value with a ``home`` phase is computed there and reaches later ones through ``scratch``. Any
    other is computed again by each phase that reads it.
    """
    roots = {phase: list(effects.get(phase, ())) for phase in sorted({*effects, *home.values()})}
    places: dict[Node, Node] = {}
    done = {}
    for phase in reversed(roots):
        needed, foreign = set(roots[phase]), []
        for x in reversed(ancestors(roots[phase])):
            if x in needed and home.get(x, phase) == phase:
                needed.update(x.args)
            elif x in needed:
                foreign.append(x)
        for x in foreign:
            if x not in places:
                (places[x],) = scratch.place([x])
                roots[home[x]].append(store(x, places[x].blocks[0]))
        done[phase] = tuple(substitute(roots[phase], {x: places[x] for x in foreign}))
    return {phase: done[phase] for phase in roots if done[phase]}
