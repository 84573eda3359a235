"""Cuts values at gate boundaries, which removes every slice and cat.

A product that is chunked into four gates becomes four products over four blocks of its weight,
and a product over ``cat([x, h])`` becomes a sum of two. Later passes can then move, save and
fuse each piece by itself.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict

from rnncells.compiler.ir.graph import (
    Block,
    Graph,
    Node,
    Unfusable,
    add_all,
    ancestors,
    const,
    node,
    row_sum,
    spread,
)
from rnncells.compiler.ir.operations import ELEMENTWISE

# Interleaved gates or a rolled state would fall into single columns, each a whole vector wide.
MAX_PIECES = 64

# These are made to measure for each reader, so one reader's cuts need not reach another.
_UNCUT = ("const", "vector", "spread")


def whole_arrays(graph: Graph) -> tuple[list[Node], list[Node]]:
    """The nodes that read each input and each state."""
    first = len(graph.inputs)
    return (
        [node("load", width, blocks=[Block(i)]) for i, width in enumerate(graph.inputs)],
        [node("state", width, blocks=[Block(i)]) for i, width in enumerate(graph.states, first)],
    )


def _links(graph: Graph) -> list[tuple[Node, Node, int]]:
    """Triples (part, whole, offset): column i of the part lines up with i + offset of the whole."""
    links = [(new, old, 0) for new, old in zip(graph.updates, whole_arrays(graph)[1], strict=True)]
    for x in ancestors(graph.outputs + graph.updates):
        if x.op == "slice":
            links.append((x, x.args[0], int(x.value)))
        elif x.op == "cat":
            starts = itertools.accumulate((arg.width for arg in x.args), initial=0)
            links += [(arg, x, start) for arg, start in zip(x.args, starts, strict=False)]
        elif x.op in ELEMENTWISE:
            links += [(arg, x, 0) for arg in x.args]
    return links


def _find_cuts(graph: Graph) -> dict[Node, set[int]]:
    cuts: dict[Node, set[int]] = defaultdict(set)
    links, changed = _links(graph), True
    while changed:
        changed = False
        for part, whole, offset in links:
            up = {offset + i for i in (0, part.width, *cuts[part])}
            down = {i - offset for i in cuts[whole]}
            for x, found in ((whole, up), (part, down)):
                new = {i for i in found if 0 < i < x.width} - cuts[x]
                if new and x.op not in _UNCUT:
                    cuts[x] |= new
                    changed = True
                if len(cuts[x]) >= MAX_PIECES:
                    raise Unfusable(f"slicing cuts a value into more than {MAX_PIECES} pieces")
    return cuts


class Splitter:
    """Gives the pieces of a graph's values."""

    def __init__(self, graph: Graph) -> None:
        self._cuts = _find_cuts(graph)
        self.piece = functools.cache(self._piece)
        for x in ancestors(graph.outputs + graph.updates):  # in order, so recursion stays shallow
            self.pieces(x)

    def pieces(self, x: Node) -> list[tuple[int, Node]]:
        """Each piece of ``x`` with the column at which it starts."""
        edges = [0, *sorted(self._cuts[x]), x.width]
        return [(start, self.piece(x, start, stop)) for start, stop in itertools.pairwise(edges)]

    def _piece(self, x: Node, start: int, stop: int) -> Node:
        width = stop - start
        match x.op:
            case "const":
                return const(x.value, width)
            case "load" | "state" | "vector":
                return node(x.op, width, blocks=[x.blocks[0].shifted(0, start)])
            case "spread":
                return spread(self.piece(x.args[0], 0, 1), width)
            case "sum":
                return add_all([row_sum(part) for _, part in self.pieces(x.args[0])])
            case "dot":
                return add_all(
                    [
                        node("dot", width, [part], [x.blocks[0].shifted(start, column)])
                        for column, part in self.pieces(x.args[0])
                    ]
                )
            case "slice":
                return self.piece(x.args[0], int(x.value) + start, int(x.value) + stop)
            case "cat":
                for arg in x.args:
                    if start < arg.width:
                        return self.piece(arg, start, stop)
                    start, stop = start - arg.width, stop - arg.width
        return node(x.op, width, [self.piece(arg, start, stop) for arg in x.args])
