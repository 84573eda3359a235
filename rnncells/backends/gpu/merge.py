"""Joins neighbouring blocks of a parameter, so that four gates take one cuBLAS call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from rnncells.compiler.ir.graph import Block, Node

_Item = TypeVar("_Item")


class JoinedTerm(NamedTuple):
    """Factors side by side, times the block of a weight that starts at ``block``."""

    factors: tuple[Node, ...]
    block: Block


def _runs(items: Iterable[_Item], follows: Callable[[_Item, _Item], bool]) -> list[list[_Item]]:
    """Chains of items, each of which follows the one before it."""
    runs: list[list[_Item]] = []
    for item in items:
        run = next((run for run in runs if follows(run[-1], item)), None)
        if run is None:
            runs.append([item])
        else:
            run.append(item)
    return runs


def terms(dot: Node) -> list[JoinedTerm]:
    """A dot's products, with those over neighbouring blocks of a weight joined."""
    pairs = sorted(zip(dot.blocks, dot.factors, strict=True), key=lambda pair: pair[0])
    runs = _runs(pairs, lambda a, b: a[0].shifted(0, a[1].width) == b[0])
    return [JoinedTerm(tuple(factor for _, factor in run), run[0][0]) for run in runs]


def dots(nodes: Iterable[Node]) -> list[list[Node]]:
    """Runs of dots over the same factors and neighbouring weight rows: one wider product each."""

    def follows(a: Node, b: Node) -> bool:
        return [
            JoinedTerm(factors, block.shifted(a.width)) for factors, block in terms(a)
        ] == terms(b)

    return _runs(sorted(nodes, key=lambda x: x.blocks), follows)


def gradients(nodes: Iterable[Node]) -> list[list[Node]]:
    """Runs of outers, or of totals, whose first arguments can stand side by side."""

    def follows(a: Node, b: Node) -> bool:
        corner, width = a.blocks[0], a.args[0].width
        end = corner.shifted(width) if a.op == "outer" else corner.shifted(0, width)
        return (a.op, a.args[1:], end) == (b.op, b.args[1:], b.blocks[0])

    return _runs(sorted(nodes, key=lambda x: x.blocks), follows)


def are_adjacent_loads(nodes: Sequence[Node]) -> bool:
    return all(x.op == "load" for x in nodes) and all(
        a.blocks[0].shifted(0, a.width) == b.blocks[0] for a, b in itertools.pairwise(nodes)
    )
