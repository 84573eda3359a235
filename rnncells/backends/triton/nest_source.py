"""The text of a shaped recurrence's kernel: the functions that ``templates.one_row`` takes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from rnncells.backends.gpu.shaped import Recurrence
from rnncells.backends.triton.nest_printer import Scope, Step, Unfit
from rnncells.backends.triton.parts import Parts, parts_of
from rnncells.backends.triton.printer import Tile, filled
from rnncells.backends.triton.source import HEADER, POINTER_TYPES, Source, as_tuple, define
from rnncells.backends.triton.tiles import Held, padded
from rnncells.compiler.ir.graph import Node

# A block has at most 256 KB of registers.
_LARGEST_TILE, _MOST_CARRIED = 64 << 10, 128 << 10  # bytes; and of all that lasts beyond a step
_PER_WARP, _MOST_WARPS = 256, 8  # numbers of the largest tile; eight warps can use all registers

_STEP = ("token", "slot", "fixed", "inputs", "state")
_ARGUMENTS = {  # after ``memory``, in the template's order
    "start": (),
    "fetch": ("token",),
    "step": _STEP,
    "finish": ("state",),
    "keep": ("copy", "state"),
    "restore": ("copy",),
    "fetch_again": ("token",),
    "replay": _STEP,
}


class RowSource(NamedTuple):
    """Its kernel takes these tensors, the lengths, B, and whether the forward pass is reversed."""

    source: Source
    tensors: list[tuple[str, Node | None]]  # each one's kind, and the node that it is for
    parts: Parts


def for_recurrence(recurrence: Recurrence, dtype: torch.dtype) -> RowSource:
    """Raises ``Unfit`` if a block's registers cannot hold its share of a row."""
    parts = parts_of(recurrence)
    scope = Scope(recurrence, parts, "tl.float64" if dtype == torch.float64 else "tl.float32")
    functions = _Functions(scope)
    for what, size, limit in (
        ("a value or a product", scope.largest_tile, _LARGEST_TILE),
        ("the states and weights", functions.carried, _MOST_CARRIED),
    ):
        if size * dtype.itemsize > limit:
            raise Unfit(
                f"{what} in its loop would take {size * dtype.itemsize >> 10} KB of a block's "
                f"registers, and the limit is {limit >> 10}"
            )
    signature = [(name, POINTER_TYPES[dtype]) for name in scope.pointers.values()]
    signature += [("lengths", "*i64"), ("batch", "i64"), ("reverse", "i64")]
    text = _text(scope, functions.bodies, dict(signature))
    (numbers,) = padded([max(scope.largest_tile, functions.carried // 4)])
    tile = Tile(1, None, min(_MOST_WARPS, max(1, numbers // _PER_WARP)))
    return RowSource(Source(text, tuple(signature), (), (), tile, ()), list(scope.pointers), parts)


def _text(scope: Scope, bodies: dict[str, list[str]], arguments: Iterable[str]) -> str:
    memory, number = as_tuple([*scope.pointers.values(), "row", "part"]), scope.parts.number
    texts = [
        define(
            "device_function", name, ("memory", *_ARGUMENTS[name]), [f"{memory} = memory", *body]
        )
        for name, body in bodies.items()
    ]
    given = [memory, "(row, tl.load(lengths + row), batch, reverse)"]
    given += [name if name in bodies else "None" for name in _ARGUMENTS]
    lines = [
        f"row, part = (tl.program_id(0) // {number}).to(tl.int64), tl.program_id(0) % {number}",
        f"one_row({', '.join(given)}, {scope.recurrence.outside.is_backward})",
    ]
    entry = define("triton.jit", "kernel", arguments, lines)
    return "\n\n".join([HEADER.format(template="one_row"), *texts, entry])


def _names(values: Iterable[Held]) -> str:
    return as_tuple(x.name for x in values)


def _loading(loads: dict[str, Held]) -> list[str]:
    return [f"{x.name} = {load}" for load, x in loads.items()]


class _Functions:
    """Prints the functions' bodies. The template's ``state`` has the states, then the sums."""

    def __init__(self, scope: Scope) -> None:
        self.scope, recurrence = scope, scope.recurrence
        self.states = {x: scope.new(scope.shapes[x]) for x in recurrence.updates}
        self.sums = {x: scope.new(scope.shapes[x.args[0]]) for x in recurrence.totals}
        self.replayed = {x: scope.new(scope.shapes[x]) for x in recurrence.replay_updates}
        state = [*self.states.values(), *self.sums.values()]
        self.state, self.bodies = _names(state), dict[str, list[str]]()
        steps = [("fetch", "step", self._step(), self.state)]
        if self.replayed:
            steps.append(("fetch_again", "replay", self._replay(), _names(self.replayed.values())))
        fixed = _names(scope.fixed.values())
        for fetch, name, step, own in steps:
            inputs = _names(step.fetched.values())
            self.bodies[fetch] = [*_loading(step.fetched), f"return {inputs}"]
            self.bodies[name] = [f"{fixed} = fixed", f"{inputs} = inputs", f"{own} = state"]
            self.bodies[name] += step.lines
        self._move_states(fixed)
        self._copy_large_states()
        carried = [*state, *scope.fixed.values(), *steps[0][2].fetched.values()]
        self.carried = sum(math.prod(padded(x.shape)) for x in carried)

    def _at(self, kind: str, x: Node, row: str, width: int) -> str:
        return f"{self.scope.pointer(kind, x)} + {row} * {width}"

    def _step(self) -> Step:
        scope, recurrence = self.scope, self.scope.recurrence
        step = Step(scope, self.states)
        for x in self.replayed:
            load = scope.load(x, self._at("history", x, "slot", x.width))
            step.values[x] = step.hold(load, scope.shapes[x])
        for x in (*self.states, *self.replayed, *recurrence.nodes):
            if x not in step.values:
                step.compute(x)
            if x in recurrence.kept:  # stored as soon as it is known, to free its registers
                start = self._at("kept", x, "token", scope.parts.number * scope.parts.width(x))
                step.lines.append(scope.store(x, start, step.values[x].name))
        new = [step.in_shape(recurrence.updates[x], h.shape) for x, h in self.states.items()]
        new += [f"{h.name} + {step.values[x.args[0]].name}" for x, h in self.sums.items()]
        step.lines.append(f"return {as_tuple(new)}")
        return step

    def _replay(self) -> Step:
        scope, recurrence = self.scope, self.scope.recurrence
        step = Step(scope, self.replayed)
        for x, h in self.replayed.items():
            step.lines.append(scope.store(x, self._at("history", x, "slot", x.width), h.name))
        for x in recurrence.replay_nodes:
            step.compute(x)
        new = [
            step.in_shape(recurrence.replay_updates[x], h.shape) for x, h in self.replayed.items()
        ]
        step.lines.append(f"return {as_tuple(new)}")
        return step

    def _move_states(self, fixed: str) -> None:
        scope = self.scope
        start, finish = _loading(scope.fixed), [f"{self.state} = state"]
        for x, h in self.states.items():
            start.append(f"{h.name} = {scope.load(x, self._at('initial', x, 'row', x.width))}")
            finish.append(scope.store(x, self._at("final", x, "row", x.width), h.name))
        for x, h in self.sums.items():
            start.append(f"{h.name} = {filled(padded(h.shape), 0.0, scope.real)}")
            finish.append(
                scope.store(x.args[0], self._at("sum", x, "row", x.args[0].width), h.name)
            )
        self.bodies |= {"start": [*start, f"return {fixed}, {self.state}"], "finish": finish}

    def _copy_large_states(self) -> None:
        scope, program = self.scope, self.scope.recurrence.outside
        width = sum(program.arrays[array].width for array in program.large)
        starts = {
            x: f"{scope.pointer('copies', None)} + copy * {width} + {column}"
            for x, column in scope.recurrence.large.items()
        }
        if self.replayed:
            self.bodies["restore"] = [
                f"return {as_tuple(scope.load(x, starts[x]) for x in self.replayed)}"
            ]
        elif starts:
            stores = [scope.store(x, start, self.states[x].name) for x, start in starts.items()]
            self.bodies["keep"] = [f"{self.state} = state", *stores]
