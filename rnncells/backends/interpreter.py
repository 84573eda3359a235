"""Runs a program with PyTorch operations, on any device.

This is what a back end's ``run`` must do. It serves where a compiled or exported graph has no
faster back end, and in tests it shows whether a fault is in the planner or in a kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from rnncells.backends.precision import precise, widened, without_autocast
from rnncells.backends.walk import Walk, select
from rnncells.compiler.ir.evaluate import compute
from rnncells.compiler.ir.graph import Node, node
from rnncells.compiler.ir.operations import has
from rnncells.compiler.ir.program import Program, Stage


def run(program: Program, walk: Walk, arrays: list[Tensor], params: list[Tensor]) -> None:
    """Runs the program once per direction, filling its results in place.

    ``arrays`` has a tensor for each of the program's. States are ``(D, B, width)``. A sequence's
    last axis has ``width`` columns that all directions read, or that many for each, side by side.
    ``params`` has the program's parameters for the first direction, then those for the second.
    T and B are at least 1. What is read may have any strides; what is written is contiguous.
    If the first array is 16-bit, products may be too, and any other tensor may be float32.
    """
    count, params = len(program.params), widened(params)  # gradients are never 16-bit
    for d, reverse in enumerate(walk.reverse):
        views = parts_for(d, program, walk, arrays)
        with without_autocast(arrays[0]):
            Direction(program, walk, views, params[d * count : (d + 1) * count]).run(reverse)


def parts_for(d: int, program: Program, walk: Walk, arrays: Sequence[Tensor]) -> list[Tensor]:
    """Each array's part for direction ``d``."""
    views = []
    for array, tensor in zip(program.arrays, arrays, strict=True):
        if array.kind == "saved" and program.is_shaped:
            size = walk.steps * walk.batch * array.width
            views.append(tensor[:size].view(walk.steps, walk.batch, array.width))
        elif array.kind in ("initial", "final"):
            views.append(tensor[d])
        else:
            shared = tensor.shape[-1] == array.width
            views.append(tensor.narrow(-1, 0 if shared else d * array.width, array.width))
    return views


class Direction:
    """One direction of one call. A GPU back end replaces ``_through_time`` for a shaped program."""

    def __init__(
        self, program: Program, walk: Walk, arrays: list[Tensor], params: list[Tensor]
    ) -> None:
        self.program, self.walk, self.arrays, self.params = program, walk, arrays, params
        self.like = arrays[0].new_empty(walk.steps, walk.batch, 0, dtype=precise(arrays[0].dtype))
        valid = walk.valid(self.like.device)
        self.valid = self.like.new_ones(self.like.shape[:2]).bool() if valid is None else valid
        self.values: dict[Node, Tensor] = {}  # (T, B, width), or fewer axes if they broadcast

    def run(self, reverse: bool) -> None:
        program = self.program
        replayed = [x for stage in program.replay for x in stage.nodes]
        for x in (x for x in program.nodes() + replayed if x.op == "load"):
            self.values[x] = self._layout(x).time_major(self._columns(x)).to(self.like.dtype)
        self._at_once(program.once, self.like[0, 0])  # or a constant would repeat a weight by token
        self._at_once(program.before, self.like)
        self._through_time(reverse)
        self._at_once(program.after, self.like)
        for x in program.nodes():
            if has(x, "effect") and not has(x, "state"):
                args = [self._without_padding(arg) for arg in x.args]
                if has(x, "param"):
                    compute(x, args, self.params, self.like)
                else:
                    self._columns(x).copy_(self._layout(x).restore(args[0]))

    def _through_time(self, reverse: bool) -> None:
        """Finds the values of the ``loop`` section, and writes the final states."""
        self._replay(not reverse)
        self._step_by_step(self.program.loop, reverse)

    def _without_padding(self, x: Node) -> Tensor:
        is_full = self.walk.lengths is None and self.walk.batch_sizes is None
        return self._whole(x) if is_full else select(self.valid, self._whole(x), None)

    def _whole(self, x: Node) -> Tensor:
        return self.values[x].expand(*self.like.shape[:2], x.width)

    def _at(self, x: Node, t: int) -> Tensor:
        return self.values[x][t] if self.values[x].dim() == 3 else self.values[x]

    def _replay(self, reverse: bool) -> None:
        """Steps the large states through the forward pass again. It needs no copies of them."""
        nodes = [x for stage in self.program.replay for x in stage.nodes]
        effects = {node("replayed", x.width, (), x.blocks): x for x in nodes if x.op == "replay"}
        states = {x: self._columns(x).to(self.like.dtype) for x in effects}
        self.values |= {x: self.like.new_empty(*self.like.shape[:2], x.width) for x in effects}
        for t in range(self.walk.steps if nodes else 0)[:: -1 if reverse else 1]:
            now = states | {x: self.values[x][t] for x in nodes if x.op == "load"}
            for x in self._computed(self.program.replay):
                now[x] = compute(x, [now[arg] for arg in x.args], self.params, self.like[t])
            for x, effect in effects.items():
                self.values[x][t] = states[x]
                states[x] = select(self.valid[t], now[effect.args[0]].expand_as(now[x]), now[x])

    def _layout(self, x: Node) -> Walk:
        is_saved = self.program.arrays[x.blocks[0].array].kind == "saved"
        if is_saved and self.program.is_shaped:
            return Walk(self.walk.steps, self.walk.batch)
        return self.walk._replace(batch_first=False) if is_saved else self.walk

    def _columns(self, x: Node, which: int = 0) -> Tensor:
        return self.arrays[x.blocks[which].array].narrow(-1, x.blocks[which].column, x.width)

    @staticmethod
    def _computed(stages: Sequence[Stage]) -> list[Node]:
        nodes = (x for stage in stages for x in stage.nodes)
        return [x for x in nodes if not has(x, "array") and not has(x, "effect")]

    def _at_once(self, stages: Sequence[Stage], like: Tensor) -> None:
        for x in self._computed(stages):
            self.values[x] = compute(x, [self.values[arg] for arg in x.args], self.params, like)

    def _step_by_step(self, stages: Sequence[Stage], reverse: bool) -> None:
        carried, computed = self.program.nodes("next"), self._computed(stages)
        states = {x.blocks[0]: self._columns(x).to(self.like.dtype) for x in carried}
        leaves = {arg for x in self.program.nodes() for arg in x.args if arg.op == "state"}
        for x in (*leaves, *computed):
            self.values[x] = self.like.new_empty(*self.like.shape[:2], x.width)
        for t in range(self.walk.steps)[:: -1 if reverse else 1]:
            for x in leaves:
                self.values[x][t] = states[x.blocks[0]]
            for x in computed:
                args = [self._at(arg, t) for arg in x.args]
                self.values[x][t] = compute(x, args, self.params, self.like[t])
            for x in carried:
                new = self._whole(x.args[0])[t]
                states[x.blocks[0]] = select(self.valid[t], new, states[x.blocks[0]])
        for x in carried:
            self._columns(x, 1).copy_(states[x.blocks[0]])
