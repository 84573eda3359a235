"""Cuts a step into phases, for loops whose rows are too wide for one block.

A product needs whole rows from the phase before it, and is tiled over its results. A row sum
needs a block that holds whole rows. So odd phases have the products and even ones the sums.
What passes between phases goes through rings: buffers with rows for a few steps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rnncells.backends.gpu.memory import Buffer, Scratch, cut
from rnncells.compiler.ir.graph import Node, ancestors, node, store


class Phases(NamedTuple):
    buffers: tuple[Buffer, ...]  # the task list's, then the rings
    # The effects of each phase. A dot's factors are loads, and a next has the old state too.
    effects: list[tuple[Node, ...]]
    start: list[Node]  # copies the initial state into the rings
    finish: list[Node]  # copies the final state out of them


def cut_step(effects: Sequence[Node], buffers: Sequence[Buffer], is_16_bit: bool) -> Phases:
    return _PhaseBuilder(effects, buffers, is_16_bit).build()


class _PhaseBuilder:
    """A value that needs no product or sum has no ``home`` phase: each reader recomputes it."""

    def __init__(self, effects: Sequence[Node], buffers: Sequence[Buffer], is_16_bit: bool) -> None:
        self.effects, self.buffers = effects, list(buffers)
        self.values = Scratch(self.buffers, "ring", precise=True)
        self.factors = Scratch(self.buffers, "ring", precise=False)
        self.states = {x.blocks[0]: self.values.place([x])[0] for x in effects if x.op == "next"}
        # Every block of columns reads all of a factor, so a 16-bit copy of a state pays.
        self.to_copy = set(self.states.values()) if is_16_bit else set()
        self.home: dict[Node, int] = {}
        self.places: dict[Node, Node] = {}
        self.roots: dict[int, list[Node]] = defaultdict(list)

    def build(self) -> Phases:
        new: dict[Node, Node] = {}
        for x in ancestors(self.effects):
            new[x] = self._rebuild(x, [new[arg] for arg in x.args])
        first, start, finish = min([*self.roots, *self.home.values()], default=0), [], []
        for x in self.effects:
            roots = self.roots[self.home.get(new[x], first)]
            roots.append(new[x])
            if x.op == "next":
                state, initial = self.states[x.blocks[0]], node("load", x.width, (), x.blocks[:1])
                start.append(store(initial, state.blocks[0]))
                finish.append(store(state, x.blocks[1]))
                if copy := self.places.get(state):
                    roots.append(node("next", x.width, new[x].args, copy.blocks))
                    start.append(store(initial, copy.blocks[0]))
        effects = list(cut(self.roots, self.home, self.values).values())
        return Phases(tuple(self.buffers), effects, start, finish)

    def _rebuild(self, x: Node, args: list[Node]) -> Node:
        phases = [self.home[arg] for arg in args if arg in self.home]
        match x.op:
            case "state":
                return self.states[x.blocks[0]]
            case "next":
                old = self.states[x.blocks[0]]
                new = node("next", x.width, [*args, old], old.blocks)
            case "dot":
                factors, addend = args[: len(x.blocks)], args[len(x.blocks) :]
                phases += [self.home.get(factor, 0) + 1 for factor in factors]
                phases = [max(phases) | 1]
                new = x.with_args([*map(self._in_memory, factors), *addend])
            case "sum":
                phases = [(max(phases, default=0) + 1) & ~1]
                new = x.with_args(args)
            case _:
                new = x.with_args(args)
        if phases:
            self.home[new] = max(phases)
        return new

    def _in_memory(self, factor: Node) -> Node:
        if factor not in self.places and (factor.op != "load" or factor in self.to_copy):
            place = self.places[factor] = self.factors.place([factor])[0]
            if factor.op != "load":
                self.roots[self.home.get(factor, 0)].append(store(factor, place.blocks[0]))
        return self.places.get(factor, factor)
