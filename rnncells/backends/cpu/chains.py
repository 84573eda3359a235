"""Orders a map stage's operations for ``csrc/cpu/chain.h``, which keeps the last result at hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rnncells.compiler.ir.graph import Node


class Step(NamedTuple):
    node: Node
    op: str
    args: Sequence[Node]


def steps(nodes: Sequence[Node], readers: Mapping[Node, Sequence[Node]]) -> list[Step]:
    """Each comes after its arguments, and directly after one of them where it can."""
    waiting = _with_mul_adds(nodes, readers)
    takers: dict[Node, list[Step]] = {x: [] for x in waiting}
    for step in waiting.values():
        for arg in step.args:
            takers.get(arg, []).append(step)
    ordered: list[Step] = []
    followers: list[Step] = []
    while waiting:
        ready = [x for x in followers if x.node in waiting and waiting.keys().isdisjoint(x.args)]
        # A total leaves the value at hand, so it goes first.
        step = min(ready, key=lambda x: x.op != "total", default=next(iter(waiting.values())))
        ordered.append(waiting.pop(step.node))
        followers = takers.get(step.args[0] if step.op == "total" else step.node, [])
    return ordered


def _with_mul_adds(
    nodes: Sequence[Node], readers: Mapping[Node, Sequence[Node]]
) -> dict[Node, Step]:
    """A mul that only an add reads becomes part of it."""
    found: dict[Node, Step] = {}
    for x in nodes:
        found[x] = Step(x, x.op, x.args)
        for a, b in (x.args, x.args[::-1]) if x.op == "add" else ():
            if a.op == "mul" and a in found and len(readers[a]) == 1:
                found[x] = Step(x, "mul_add", (*found.pop(a).args, b))
                break
    return found
