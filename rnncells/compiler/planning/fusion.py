"""Groups a section's work into as few kernels as it can.

A map kernel takes elementwise nodes of one width, the views that they read, and the puts that write
or sum them. Each other node is a kernel by itself.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Sequence

from rnncells.compiler.ir.graph import Node
from rnncells.compiler.ir.nests import Nest
from rnncells.compiler.ir.operations import ELEMENTWISE

FREE = ("view", "const", "load", "param", "fixed", "state", "replayed")  # no kernel computes these
_WRITING = ("scatter", "largest", "scatter_total", "store", "next", "replay")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Put(Node):
    """Writes its argument, through its nest, to the value or the target of ``owner``."""

    owner: Node = None  # type: ignore[assignment]

    @staticmethod
    def of(owner: Node, value: Node, nest: Nest) -> Put:
        return Put("put", value.width, (value,), nests=(nest,), owner=owner)


def is_mapped(x: Node) -> bool:
    return x.op in ELEMENTWISE or x.op in _WRITING or x.op == "put"


def source_of(x: Node) -> Node:
    return x.args[0] if x.op == "view" else x


def _joined(cuts: Iterable[int]) -> list[int] | None:
    """The strides of one shape that has all these, if there is one."""
    found = sorted({1, *cuts})
    return None if any(b % a for a, b in itertools.pairwise(found)) else found


def _cuts(nest: Nest) -> Iterable[int]:
    return itertools.accumulate(nest.sizes[::-1], operator.mul)


def cuts_of(x: Node) -> list[int] | None:
    """The strides that a map's shape must have to take ``x``; None if no one shape will do."""
    if x.op == "scatter":  # each part has a map of its own
        parts = [cuts_of(Put.of(x, *part)) for part in zip(x.args, x.nests, strict=True)]
        return None if None in parts else []
    nests = [*x.nests, *(arg.nests[0] for arg in x.args if arg.op == "view")]
    return _joined([x.args[0].width, *(cut for nest in nests for cut in _cuts(nest))])


def shape_of(group: Sequence[Node]) -> list[int]:
    cuts = sorted({cut for x in group for cut in cuts_of(x) or ()}, reverse=True)
    return [a // b for a, b in itertools.pairwise(cuts)]


def _levels(items: Sequence[Node]) -> dict[Node, int]:
    """Items of one level need nothing from each other's kernels, but for elementwise values."""
    makers: dict[Node, list[Node]] = {}
    for x in items:
        makers.setdefault(x.owner if isinstance(x, Put) else x, []).append(x)
    needs = {
        x: [
            (y, int(not (y is arg and y.op in ELEMENTWISE and is_mapped(x))))
            for arg in x.args
            for y in makers.get(source_of(arg), ())
        ]
        for x in items
    }
    level: dict[Node, int] = {}
    for x in items:
        level[x] = max((level[y] + gap for y, gap in needs[x]), default=0)
    # Delay each elementwise value until its first reader, so that it need not go through memory.
    latest: dict[Node, int] = {}
    for x in reversed(items):
        level[x] = latest.get(x, level[x]) if x.op in ELEMENTWISE else level[x]
        for y, gap in () if isinstance(x, Put) and x.owner.blocks else needs[x]:
            latest[y] = min(latest.get(y, level[x]), level[x] - gap)
    for x in items:
        level[x] = max([level[x], *(level[y] + gap for y, gap in needs[x])])
    return level


def groups(items: Sequence[Node]) -> list[list[Node]]:
    """The items of each kernel, in an order in which they can run."""
    level = _levels(items)
    found: list[list[Node]] = []
    open_maps: dict[tuple[int, int], list[tuple[int, list[int]]]] = {}  # each group and its cuts
    number: dict[Node, int] = {}
    for x in sorted(items, key=level.__getitem__):
        number[x] = len(found)
        if is_mapped(x):
            own, first = cuts_of(x) or [], max(number.get(arg, 0) for arg in x.args)
            maps = open_maps.setdefault((level[x], x.width), [])
            for i, cuts in maps:
                if i >= first and _joined([*cuts, *own]):
                    number[x], cuts[:] = i, {*cuts, *own}
                    break
            else:
                maps.append((len(found), own))
        found += [[]] * (number[x] == len(found))
        found[number[x]].append(x)
    return found
