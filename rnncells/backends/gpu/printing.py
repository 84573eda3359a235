"""What the printers share: the parts of a step that stays on chip, and common spellings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rnncells.compiler.ir.graph import Node, ancestors, descendants, node

# The operations that read the same in Python and in C++.
SPELLINGS = {
    "copy": "{0}",
    "spread": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "sigmoid": "sigmoid({0})",
    "tanh": "tanh({0})",
    "sigmoid_grad": "{0} * (1 - {1}) * {1}",
    "tanh_grad": "{0} * (1 - {1} * {1})",
}

Term = tuple[Node, int]  # a dot, and the number of one of its products


class StepParts(NamedTuple):
    nodes: list[Node]  # each after its arguments
    fixed: list[Node]  # what the step reads that is the same at every step
    terms: list[Term]
    loads: list[Node]
    nexts: dict[Node, Node]  # each state, and the effect that sets it


def parts_of(effects: Sequence[Node]) -> StepParts:
    nodes = ancestors(effects)
    varying = descendants(nodes, lambda x: x.op in ("load", "state", "dot", "sum"))
    read = [arg for x in nodes if x in varying or x in effects for arg in x.args]
    return StepParts(
        nodes,
        list(dict.fromkeys(x for x in read if x not in varying)),
        [(x, term) for x in nodes if x.op == "dot" for term in range(len(x.blocks))],
        [x for x in nodes if x.op == "load"],
        {node("state", x.width, blocks=x.blocks[:1]): x for x in effects if x.op == "next"},
    )


class Names:
    """Numbers things in the order that they are first named."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}

    def __call__(self, thing: object, prefix: str = "v") -> str:
        return self._names.setdefault((prefix, thing), f"{prefix}{len(self._names)}")


def plus(pointer: str, offset: int) -> str:
    return f"{pointer} + {offset}" if offset else pointer
