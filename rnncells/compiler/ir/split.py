"""Cuts values at gate boundaries, which removes every slice and cat.

A product that is chunked into four gates becomes four products over four blocks of its weight,
and a product over ``cat([x, h])`` becomes a sum of two. Later passes can then move, save and
fuse each piece by itself.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable

from rnncells.compiler.ir.graph import Block, Graph, Node, Unfusable, ancestors, node
from rnncells.compiler.ir.operations import OPERATIONS, has

# Refuses steps that fall apart into single columns, since each piece costs a whole SIMD vector.
MAX_PIECES = 64
_WIDE_PIECE = 16


def whole_arrays(graph: Graph) -> tuple[list[Node], list[Node]]:
    """The nodes that read each input and each state."""
    first = len(graph.inputs)
    return (
        [node("load", width, blocks=[Block(i)]) for i, width in enumerate(graph.inputs)],
        [node("state", width, blocks=[Block(i)]) for i, width in enumerate(graph.states, first)],
    )


def _find_cuts(graph: Graph) -> dict[Node, set[int]]:
    """Passes each value's edges and cuts on to the values that line up with it, until all agree."""
    # In (a, b, offset), column i of a lines up with column i + offset of b.
    links = [(new, old, 0) for new, old in zip(graph.updates, whole_arrays(graph)[1], strict=True)]
    for x in ancestors(graph.outputs + graph.updates):
        links += zip(x.args, itertools.repeat(x), OPERATIONS[x.op].offsets(x))
    links += [(b, a, -offset) for a, b, offset in reversed(links)]
    links = [(a, b, offset) for a, b, offset in links if not has(b, "broadcast")]
    cuts: dict[Node, set[int]] = defaultdict(set)
    changed = True
    while changed:
        changed = False
        for a, b, offset in links:
            found = {offset + i for i in (0, a.width, *cuts[a]) if 0 < offset + i < b.width}
            changed |= not found <= cuts[b]
            cuts[b] |= found
            if len(cuts[b]) >= MAX_PIECES:
                raise Unfusable(f"slicing cuts a value into more than {MAX_PIECES} pieces")
    return cuts


class Splitter:
    """Gives the pieces of a graph's values. ``piece(x, start, stop)`` must not span a cut."""

    def __init__(self, graph: Graph) -> None:
        if graph.is_shaped:  # its values stay whole
            self._cuts: dict[Node, set[int]] = defaultdict(set)
            self.piece: Callable[[Node, int, int], Node] = lambda x, start, stop: x
            return
        self._cuts = _find_cuts(graph)
        self.piece = functools.cache(lambda x, i, j: OPERATIONS[x.op].piece(x, i, j, self))
        for x in ancestors(graph.outputs + graph.updates):  # in order, so recursion stays shallow
            self.pieces(x)

    def pieces(self, x: Node) -> list[tuple[int, Node]]:
        """Each piece of ``x`` with the column at which it starts."""
        edges = [0, *sorted(self._cuts[x]), x.width]
        return [(start, self.piece(x, start, stop)) for start, stop in itertools.pairwise(edges)]


def suits_flat_engine(graph: Graph) -> bool:
    """Whether the CPU runs a flat graph faster as it is than as a shaped one.

    The flat engine spends a whole vector on each piece of each row, and is tuned for products.
    """
    splitter = Splitter(graph)
    pieces = [x for root in graph.outputs + graph.updates for _, x in splitter.pieces(root)]
    dots = [x.width for x in ancestors(pieces) if x.op == "dot"]
    return (
        bool(dots)
        and sum(dots) >= _WIDE_PIECE * len(dots)
        and min(graph.states or [_WIDE_PIECE]) >= _WIDE_PIECE / 2
    )
