"""What the printers share: the parts of a step that stays on chip, and common spellings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rnncells.backends.gpu.call import Variant
from rnncells.backends.gpu.memory import Buffer
from rnncells.compiler.ir.graph import Block, Node, ancestors, descendants, node
from rnncells.compiler.ir.operations import has

# A GPU back end takes the operations in its SPELLINGS, and these, which need more than a formula.
WITHOUT_SPELLING = "const load state vector dot sum store next total outer".split()  # noqa: SIM905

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

Shapes = Sequence[tuple[int, ...]]  # of a program's parameters
Term = tuple[Node, int]  # a dot, and the number of one of its products


class StepParts(NamedTuple):
    nodes: list[Node]  # each after its arguments
    fixed: list[Node]  # what the step reads that is the same at every step
    terms: list[Term]
    loads: list[Node]
    nexts: dict[Node, Node]  # each state, and the effect that sets it


def parts_of(effects: Sequence[Node]) -> StepParts:
    nodes = ancestors(effects)
    varying = descendants(nodes, lambda x: has(x, "varies"))
    read = [arg for x in nodes if x in varying for arg in x.args]
    return StepParts(
        nodes,
        list(dict.fromkeys(x for x in read if x not in varying)),
        [(x, term) for x in nodes if x.op == "dot" for term in range(len(x.blocks))],
        [x for x in nodes if x.op == "load"],
        {node("state", x.width, blocks=x.blocks[:1]): x for x in effects if x.op == "next"},
    )


class Names:
    """The names in one kernel's text, and the buffers and parameters that it was found to use."""

    def __init__(self, variant: Variant, buffers: Sequence[Buffer], shapes: Shapes) -> None:
        self.variant, self.buffers, self.shapes = variant, buffers, shapes
        self.arrays: dict[int, str] = {}
        self.params: dict[int, str] = {}
        self._names: dict[object, str] = {}

    def name(self, thing: object, prefix: str = "v") -> str:
        """Numbers things in the order that they are first named."""
        return self._names.setdefault((prefix, thing), f"{prefix}{len(self._names)}")

    def array_name(self, array: int) -> str:
        return self.arrays.setdefault(array, f"{self.buffers[array].kind}{array}")

    def param(self, block: Block) -> str:
        name = self.params.setdefault(block.array, f"param{block.array}")
        return plus(name, block.row * self.shapes[block.array][-1] + block.column)


def plus(pointer: str, offset: int) -> str:
    return f"{pointer} + {offset}" if offset else pointer
