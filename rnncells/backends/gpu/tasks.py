"""A program as a list of tasks for a GPU. Only the ``LoopTask`` among them runs step by step."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rnncells.backends.gpu import merge
from rnncells.backends.gpu.memory import Buffer, Scratch, cut
from rnncells.compiler.ir.graph import Block, Node, node, store
from rnncells.compiler.ir.operations import has
from rnncells.compiler.ir.program import SECTIONS, Program

Phase = tuple[int, int]  # a section, and a level in it: even ones are kernels, odd ones cuBLAS
_LOOP: Phase = (SECTIONS.index("loop"), 0)
_AFTER: Phase = (SECTIONS.index("after"), 0)


class Span(NamedTuple):
    """Columns of a buffer, over all tokens."""

    start: Block
    width: int


class ProductTask(NamedTuple):
    """Sets ``result`` to the sum of each span times its block of a weight."""

    result: Span
    terms: tuple[tuple[Span, Block], ...]


class GradientTask(NamedTuple):
    """Adds ``left.T @ right`` to a block, or with no ``right`` the sum of ``left``'s rows."""

    block: Block
    left: Span
    right: Span | None = None


class PassTask(NamedTuple):
    """One kernel over all tokens, each by itself: elementwise nodes, sums, spreads and stores.

    The leaves are const, vector and load nodes. Every token is stored: the padding as zero.
    """

    effects: tuple[Node, ...]


class LoopTask(NamedTuple):
    """The time loop. Its step is like a ``PassTask``, with dots, states and a ``next`` too."""

    effects: tuple[Node, ...]


Task = ProductTask | GradientTask | PassTask | LoopTask


class TaskList(NamedTuple):
    buffers: tuple[Buffer, ...]  # the program's arrays, then scratch
    tasks: tuple[Task, ...]


def list_tasks(
    program: Program, shared: Sequence[bool], padded: bool, precise: Collection[int] = ()
) -> TaskList:
    """``shared`` marks the arrays that both directions read; ``padded`` says there are lengths.

    The arrays numbered in ``precise`` are float32 in a 16-bit call, so cuBLAS never sees them.
    """
    arrays = enumerate(zip(program.arrays, shared, strict=True))
    buffers = [Buffer(*array, is_shared, i in precise) for i, (array, is_shared) in arrays]
    return _TaskBuilder(program, buffers, padded).build()


def _span(loads: Sequence[Node]) -> Span:
    return Span(loads[0].blocks[0], sum(x.width for x in loads))


class _TaskBuilder:
    """Rebuilds the nodes so that each result of cuBLAS is a load, and each operand a store.

    Constants, and the adding of a bias to a cuBLAS result, have no ``home`` kernel: each kernel
    that needs them computes them, which saves a launch and a trip through memory.
    """

    def __init__(self, program: Program, buffers: list[Buffer], padded: bool) -> None:
        self.program, self.buffers, self.padded = program, buffers, padded
        self.matrices = Scratch(self.buffers, "scratch", precise=False)
        self.values = Scratch(self.buffers, "scratch", precise=True)
        self.has_loop = bool(program.nodes("next"))
        states = [arg for x in program.nodes() for arg in x.args if arg.op == "state"]
        self.new: dict[Node, Node] = {x: x for x in states}
        self.home: dict[Node, Phase] = dict.fromkeys(states, _LOOP)  # of new nodes
        self.ready: dict[Node, Phase] = {}  # the first kernel that can read each old node
        self.effects: dict[Phase, list[Node]] = defaultdict(list)
        self.operands: dict[tuple[Node, ...], Span] = {}
        self.products: list[tuple[Phase, Task]] = []

    def build(self) -> TaskList:
        for name in SECTIONS:
            nodes = [x for stage in getattr(self.program, name) for x in stage.nodes]
            self._section((SECTIONS.index(name), 0), nodes)
        # Totals come last, so that they find the operands of all products in memory.
        runs = [run for op in ("outer", "total") for run in merge.gradients(self.program.nodes(op))]
        gradients = [self._gradient(run) for run in runs]
        kernels: list[tuple[Phase, Task]] = [
            (phase, LoopTask(effects) if self._is_loop(phase) else PassTask(effects))
            for phase, effects in cut(self.effects, self.home, self.values).items()
        ]
        ordered = [task for _, task in sorted(kernels + self.products, key=lambda pair: pair[0])]
        return TaskList(tuple(self.buffers), (*ordered, *gradients))

    def _is_loop(self, phase: Phase) -> bool:
        return self.has_loop and phase == _LOOP

    def _section(self, start: Phase, nodes: Sequence[Node]) -> None:
        dots: dict[Phase, list[Node]] = defaultdict(list)
        for x in nodes:
            self.ready[x] = self._earliest(x.args, start)
            if x.op == "dot" and not self._is_loop(start):
                section, level = self._earliest(x.factors, start)
                dots[section, level + 1].append(x)
                self.ready[x] = max(self.ready[x], (section, level + 2))
        runs = [(phase, run) for phase, group in dots.items() for run in merge.dots(group)]
        results = {x: y for _, run in runs for x, y in zip(run, self._results(run), strict=True)}
        for x in nodes:
            if x in results:
                bias = x.addend
                self.new[x] = results[x] if bias is None else results[x] + self.new[bias]
            elif not (has(x, "effect") and has(x, "param")):
                self._rebuild(x)
        for phase, run in runs:
            terms = [(self._operand(xs, start, "dot"), block) for xs, block in merge.terms(run[0])]
            self.products.append(
                (phase, ProductTask(_span([results[x] for x in run]), tuple(terms)))
            )

    def _is_precise(self, access: Node) -> bool:
        return self.buffers[access.blocks[0].array].precise

    def _earliest(self, args: Sequence[Node], start: Phase) -> Phase:
        return max([start, *(self.ready.get(arg, start) for arg in args)])

    def _results(self, run: Sequence[Node]) -> list[Node]:
        """Where cuBLAS puts these dots: if possible, straight into the program's output."""
        if len(run) == 1 and run[0].addend is None and not self.padded:
            for x in self.program.nodes("store"):
                if x.args[0] is run[0] and not self._is_precise(x):
                    return [node("load", x.width, blocks=x.blocks)]
        return self.matrices.place(run)

    def _rebuild(self, x: Node) -> None:
        args, phase = tuple(self.new[arg] for arg in x.args), self.ready[x]
        # A distinct object, since equal nodes of two sections have different homes.
        new = self.new[x] = dataclasses.replace(x, args=args) if args else x.with_args(())
        if has(x, "effect"):
            if (args[0].op, args[0].blocks) != ("load", x.blocks):
                self.effects[phase].append(new)
        elif args and phase[0] != SECTIONS.index("once"):
            self.home[new] = phase

    def _operand(self, nodes: Sequence[Node], start: Phase, op: str) -> Span:
        """The nodes side by side in memory, for a dot, an outer or a total.

        Outers and totals sum over tokens, so their padding must be zero. A total reads float32
        values, unless a product has the rounded ones in memory already, as for its bias.
        """
        new = tuple(self.new[x] for x in nodes)
        is_in_place = merge.are_adjacent_loads(new) and (op == "dot" or not self.padded)
        if is_in_place and (op == "total" or not self._is_precise(new[0])):
            return _span(new)
        if new not in self.operands:
            places = (self.values if op == "total" else self.matrices).place(new)
            self.operands[new] = _span(places)
            for old, x, place in zip(nodes, new, places, strict=True):
                phase = self.home.get(x) or self._earliest([old], start)
                self.effects[phase].append(store(x, place.blocks[0]))
        return self.operands[new]

    def _gradient(self, run: Sequence[Node]) -> GradientTask:
        op = run[0].op
        left = self._operand([x.args[0] for x in run], _AFTER, op)
        right = self._operand(run[0].args[1:], _AFTER, op) if op == "outer" else None
        return GradientTask(run[0].blocks[0], left, right)
