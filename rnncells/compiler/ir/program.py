"""A program: one direction of one time loop, in the form that back ends run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rnncells.compat.forks import cached_property
from rnncells.compiler.ir.graph import Block, Node
from rnncells.compiler.ir.operations import OPERATIONS, has

SECTIONS = ("once", "before", "loop", "after")
REPLAYED_STEPS = 16


class Array(NamedTuple):
    """A tensor that a program reads or writes, other than a parameter.

    ``input`` and ``output`` are sequences in the caller's layout; an output's padding must be
    set to zero. ``saved`` is for the same back end's backward program. Its shape is time-major,
    but the GPU back ends fill it in the order of the caller's tokens.
    ``initial`` and ``final`` are the states before the first and after the last step.
    """

    kind: Literal["input", "output", "saved", "initial", "final"]
    width: int


class Stage(NamedTuple):
    """Nodes that run together, each after its arguments.

    ``map``: elementwise nodes, leaves, spreads and effects other than outer, all of one width.
    ``dot``: products of one width over the same factors. ``sum`` and ``outer``: those nodes.
    Only a map's nodes may read each other, and a spread's argument is from an earlier stage.
    """

    kind: str  # "map", or the name of a whole-row operation
    nodes: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """Four sections of stages. A node stands in one stage, and later sections may read it.

    ``once`` holds what is the same for every step and row. ``before`` does not depend on the
    state, and the next state does not depend on ``after``, so both can run over many steps at a
    time. ``loop`` runs step by step. State nodes stand in no stage and are read only in the loop.
    ``whole_row_args`` are never from ``once``, so they have a row for each token.

    A shaped program has one stage in each section, which ``planning/kernels.py`` divides. Training
    does not save its ``large`` states at each step: the backward program's ``replay`` section steps
    them forward again, from copies that a back end keeps every ``REPLAYED_STEPS`` steps. If it
    ``checks``, its last parameter counts the failures of each kind in ``checks.ERRORS``.
    """

    arrays: tuple[Array, ...]
    params: tuple[tuple[int, ...], ...]  # shapes; in a backward program the gradients follow
    once: tuple[Stage, ...]
    before: tuple[Stage, ...]
    loop: tuple[Stage, ...]
    after: tuple[Stage, ...]
    is_layer: bool = False  # copied from the graph
    is_shaped: bool = False
    large: tuple[int, ...] = ()  # the arrays of those states' initial values
    replay: tuple[Stage, ...] = ()
    checks: bool = False
    ends_early: bool = False  # copied from the graph, in inference
    effects: tuple[Node, ...] = field(default=(), repr=False)  # unscheduled, if flat and hoisted
    compiled: dict[Any, Any] = field(default_factory=dict, repr=False)  # each back end's cache

    def stages(self) -> Iterator[tuple[str, Stage]]:
        """Every stage in order, with the name of its section."""
        return ((name, stage) for name in SECTIONS for stage in getattr(self, name))

    def nodes(self, *ops: str) -> list[Node]:
        """The nodes of all stages in order, or those with one of ``ops``."""
        return [x for _, stage in self.stages() for x in stage.nodes if not ops or x.op in ops]

    @cached_property
    def is_backward(self) -> bool:
        return any(array.kind == "saved" for array in self.arrays[:-1])

    def trained(self) -> set[int]:
        """The parameters that it adds to."""
        return {x.blocks[0].array for x in self.nodes() if has(x, "effect") and has(x, "param")}

    def saved_shape(self, steps: int, batch: int) -> tuple[int, ...]:
        """Of a shaped program's saved values: those of each step, then the large states' copies."""
        each = next(array.width for array in self.arrays if array.kind == "saved")
        copies = (steps + REPLAYED_STEPS - 1) // REPLAYED_STEPS
        return (batch * (steps * each + copies * sum(self.arrays[i].width for i in self.large)),)

    def __str__(self) -> str:
        names: dict[Node, str] = {}
        lines, section = [], ""
        for name, stage in [*(("replay", stage) for stage in self.replay), *self.stages()]:
            if name != section:
                lines.append(f"{(section := name)}:")
            if not self.is_shaped:
                lines.append(f"  {stage.kind} [{stage.nodes[0].width}]")
            for x in stage.nodes:
                target = "" if has(x, "effect") else names.setdefault(x, f"v{len(names)}") + " = "
                args = [names.get(arg) or self._place(arg, arg.blocks[0]) for arg in x.args]
                places = [self._place(x, block) for block in x.blocks]
                lines.append(f"    {target}{OPERATIONS[x.op].text(x, args, places)}")
        return "\n".join(lines)

    def _place(self, x: Node, block: Block) -> str:
        array, column, row, _ = block
        if has(x, "param"):
            corner = f"{row}:, {column}:" if len(self.params[array]) == 2 else f"{column}:"
            return f"param{array}[{corner}]"
        return f"{'state' if has(x, 'state') else self.arrays[array].kind}{array}[{column}:]"
