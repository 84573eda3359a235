"""Turns a program into the engine's tables: buffers, instructions and barriers.

``csrc/cpu/program.h`` reads the result, a flat list of integers, and describes each table.
"""

from __future__ import annotations

import array
import enum
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rnncells.compiler.ir.graph import Block, Node, ancestors, descendants, users
from rnncells.compiler.ir.operations import has, whole_row_args
from rnncells.compiler.ir.program import SECTIONS, Program, Stage

# The engine takes the operations that ``program.h`` has an instruction for, and these.
WITHOUT_INSTRUCTION = ("state", "next", "total", "dot", "sum", "outer")

_ARRAY_KINDS = ("input", "output", "saved", "initial", "final")
_STAGE_KINDS = ("map", "dot", "sum", "outer")
_NONE = -1
_NOWHERE = Block(0)
_TINY, _HUGE = 1e-30, 1e8  # a constant outside this range suggests that tiny numbers matter


class Lifetime(enum.IntEnum):
    """How long a buffer's rows live."""

    TILE = 0  # one tile of one map stage; called a register here
    ONCE = 1  # the whole call; one row serves all tokens
    STEP = 2
    CHUNK = 3  # several steps, so that other sections can read it
    STATE = 4
    NEXT = 5  # follows its STATE buffer, and trades places with it after each step
    TOTAL = 6  # a running sum, added to a gradient now and then


def lower(program: Program, operations: Sequence[str]) -> bytes:
    """``operations`` names the engine's instructions in the order of their codes."""
    return as_words(_Lowering(program, operations).tables())


def as_words(tables: tuple[Any, ...]) -> bytes:
    return array.array("q", _flatten(tables)).tobytes()


def may_flush(program: Program) -> bool:
    """Whether denormal numbers, which are slow, can count as zero with no visible effect.

    Anything that divides, compares or takes a logarithm or a root could show it, and so could a
    factor that may be huge. Weights, saved values and a gated state are assumed not to be huge.
    """
    nodes, is_backward = ancestors(program.nodes()), program.is_backward
    gradients = descendants(nodes, lambda x: is_backward and x.op == "state")
    arithmetic = (x for x in nodes if x.op == "load" or has(x, "arithmetic"))
    given = descendants(arithmetic, lambda x: x.op == "load" and not is_backward)
    moderate: set[Node] = set()
    for x in nodes:
        if _is_moderate(x, moderate, program):
            moderate.add(x)
        match x.op, x.args:
            case "const", _:
                is_safe = x.value == 0 or _TINY < abs(x.value) < _HUGE
            case "mul", (a, b) if x in given:  # a gate may be denormal, and the input huge
                is_safe = any(y.op == "const" and y in moderate for y in (a, b))
            case "mul", (a, b):  # int8 weights have a scale for each row
                is_safe = a in moderate or b in moderate or (a.op, b.op) == ("dot", "vector")
            case (("abs" | "where"), (signal, *_)) if signal in gradients:
                is_safe = True  # what this drops is as tiny as the gradient that it tests
            case "where", (flag, _, _):  # the engine tests its bits
                is_safe = (flag.args[0] if flag.op == "spread" else flag).op == "load"
            case _:
                is_safe = has(x, "smooth")
        if not is_safe:
            return False
    return True


def _is_moderate(x: Node, moderate: set[Node], program: Program) -> bool:
    match x.op:
        case "const":
            return abs(x.value) <= 1
        case "load":
            return program.arrays[x.blocks[0].array].kind == "saved"
        case "where":
            return moderate.issuperset(x.args[1:])
    return has(x, "bounded") or (has(x, "arithmetic") and moderate.issuperset(x.args))


def _flatten(item: Any) -> Iterator[int]:
    """A tuple is its fields; a list is its length and then its items."""
    if isinstance(item, list):
        yield len(item)
    if isinstance(item, list | tuple):
        for part in item:
            yield from _flatten(part)
    else:
        yield struct.unpack("q", struct.pack("d", item))[0] if type(item) is float else int(item)


class _Lowering:
    def __init__(self, program: Program, operations: Sequence[str]) -> None:
        self.program = program
        self.codes = {name: code for code, name in enumerate(operations)}
        self.readers = users(program.nodes())
        self.place = {x: (name, stage) for name, stage in program.stages() for x in stage.nodes}
        self.squares = self._squares_left_to_sums()
        self.buffers: list[tuple[Lifetime, int]] = []
        self.home: dict[Node, int] = {}
        self.states: dict[Block, int] = {}
        self.accumulators: dict[Node, int] = {}
        self.registers: list[int] = []

    def tables(self) -> tuple[Any, ...]:
        carries = []
        for x in self.program.nodes("next"):
            state = self.states[x.blocks[0]] = self._buffer(Lifetime.STATE, x.width)
            self._buffer(Lifetime.NEXT, x.width)
            carries.append((state, x.blocks[0].array, x.blocks[1].array, x.blocks[0].column))
        sections = tuple(self._section(name) for name in SECTIONS)
        across = [x for _, stage in self.program.stages() for x in _read_across(stage)]
        shared = {self._read(x) for x in across}
        for state in self.states.values():  # it trades places with the buffer after it
            shared |= {state, state + 1} if shared & {state, state + 1} else set()
        return (
            [(_ARRAY_KINDS.index(a.kind), a.width) for a in self.program.arrays],
            [(len(shape), *(1, *shape)[-2:]) for shape in self.program.params],
            [(*buffer, i in shared) for i, buffer in enumerate(self.buffers)],
            carries,
            [(self.accumulators[x.args[0]], x.blocks[0]) for x in self.program.nodes("total")],
            sections,
            may_flush(self.program),
        )

    def _squares_left_to_sums(self) -> set[Node]:
        """Each ``x * x`` that is only summed, beside ``x`` as in a norm. The sum computes it."""
        found = set()
        for _, stage in self.program.stages():
            summed = {x.args[0] for x in stage.nodes if x.op == "sum"}
            for x in summed:
                is_square = x.op == "mul" and x.args[0] is x.args[1]
                if is_square and x.args[0] in summed and len(self.readers[x]) == 1:
                    found.add(x)
        return found

    def _buffer(self, lifetime: Lifetime, width: int) -> int:
        self.buffers.append((lifetime, width))
        return len(self.buffers) - 1

    def _read(self, x: Node | None) -> int:
        if x is None:
            return _NONE
        x = x.args[0] if x in self.squares else x
        return self.states[x.blocks[0]] if x.op == "state" else self.home[x]

    def _define(self, x: Node, free: list[int] | None = None) -> int:
        """Gives ``x`` the shortest-lived buffer that reaches all its readers."""
        section, stage = self.place[x]
        readers = self.readers[x]
        if free is not None and all(self.place[r][1] is stage for r in readers):
            if not free:
                self.registers.append(self._buffer(Lifetime.TILE, 0))
                free.append(self.registers[-1])
            self.home[x] = free.pop()
        elif section == "once":
            self.home[x] = self._buffer(Lifetime.ONCE, x.width)
        elif section != "loop" or any(self.place[r][0] != "loop" for r in readers):
            self.home[x] = self._buffer(Lifetime.CHUNK, x.width)
        else:
            self.home[x] = self._buffer(Lifetime.STEP, x.width)
        return self.home[x]

    def _result(self, x: Node, free: list[int] | None = None) -> int:
        """As ``_define``, but a new state that only the loop reads goes straight to its buffer."""
        readers = self.readers[x]
        if all(self.place[r][0] == "loop" for r in (x, *readers)):
            for reader in readers:
                if reader.op == "next":
                    self.home[x] = self.states[reader.blocks[0]] + 1
                    return self.home[x]
        return self._define(x, free)

    def _section(self, name: str) -> tuple[bool, list[Any]]:
        """A section's tables, with a barrier before each stage that reads others' columns."""
        stages = [part for stage in getattr(self.program, name) for part in _split_outers(stage)]
        wide = [_read_across(stage) for stage in stages]
        unseen: set[Node] = set()
        lowered = []
        for stage, needed in zip(stages, wide, strict=True):
            meets = stage.kind == "outer" or not unseen.isdisjoint(needed)
            if meets:
                unseen.clear()
            unseen.update(stage.nodes)
            body = getattr(self, f"_{stage.kind}")(stage)
            if any(body):
                lowered.append((_STAGE_KINDS.index(stage.kind), stage.nodes[0].width, meets, *body))
            else:
                assert not meets
        reads_states = any(x.op == "state" for needed in wide for x in needed)
        return reads_states, lowered

    def _dot(self, stage: Stage) -> tuple[list[Any], ...]:
        factors = [self._read(x) for x in stage.nodes[0].factors]
        return (
            [],
            factors,
            [(self._result(x), self._read(x.addend), list(x.blocks), False) for x in stage.nodes],
        )

    def _sum(self, stage: Stage) -> tuple[list[Any], ...]:
        results: list[Any] = [
            (self._result(x), self._read(x.args[0]), [], x.args[0] in self.squares)
            for x in stage.nodes
        ]
        return [], [], results

    def _outer(self, stage: Stage) -> tuple[list[Any], ...]:
        targets = [(_NONE, self._read(x.args[0]), list(x.blocks), False) for x in stage.nodes]
        return [], [self._read(stage.nodes[0].args[1])], targets

    def _map(self, stage: Stage) -> tuple[list[Any], ...]:
        steps = self._fuse(stage)
        last_read = {arg: x for x, _, args in steps for arg in args}
        free, instructions = self.registers[::-1], []
        for x, op, args in steps:
            operands = [self._read(arg) for arg in args]
            done = {self._read(arg) for arg in args if last_read[arg] is x}
            free += sorted(done.intersection(self.registers))
            if op == "next":
                op, target = "copy", self.states[x.blocks[0]] + 1
                if operands == [target]:
                    continue
            elif op == "total":
                if args[0] in self.accumulators:
                    continue
                op, target = "add", self._buffer(Lifetime.TOTAL, x.width)
                self.accumulators[args[0]] = target
                operands.append(target)
            else:
                target = _NONE if op == "store" else self._result(x, free)
            operands += [_NONE] * (3 - len(operands))
            block = x.blocks[0] if x.blocks else _NOWHERE
            instructions.append((self.codes[op], target, *operands, block, x.value))
        return instructions, [], []

    def _fuse(self, stage: Stage) -> list[tuple[Node, str, Sequence[Node]]]:
        """Each node, its instruction and its operands.

        A mul that only an add reads becomes part of it, and a spread part of a later sub or mul.
        """
        steps: dict[Node, tuple[str, Sequence[Node]]] = {}
        for x in stage.nodes:
            if x not in self.squares:
                steps[x] = (x.op, x.args)
            for a, b in (x.args, x.args[::-1]) if x.op == "add" else ():
                if a.op == "mul" and a in steps and len(self.readers[a]) == 1:
                    steps[x] = ("mul_add", (*steps.pop(a)[1], b))
                    break
        for x, (op, args) in steps.items():
            for a, b in {"sub": [args], "mul": [args, args[::-1]]}.get(op, ()):
                if b.op == "spread" and b in steps:
                    steps[x] = (f"{op}_spread", (a, b.args[0]))
        read = {arg for _, args in steps.values() for arg in args}
        return [
            (x, op, args)
            for x, (op, args) in steps.items()
            if op != "spread"
            or x in read
            or any(self.place[r][1] is not stage for r in self.readers[x])
        ]


def _split_outers(stage: Stage) -> Iterable[Stage]:
    """Groups outers with the same right side, and aligned rows so that threads never collide."""
    if stage.kind != "outer":
        return [stage]
    groups = defaultdict(list)
    for x in stage.nodes:
        left, right = x.args
        groups[right, left.width, x.blocks[0].row % left.width].append(x)
    return [Stage("outer", tuple(nodes)) for nodes in groups.values()]


def _read_across(stage: Stage) -> list[Node]:
    """The values of which a stage reads columns other than those that it writes."""
    return [a for x in stage.nodes for a in (x.args if x.op == "spread" else whole_row_args(x))]
