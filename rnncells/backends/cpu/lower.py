"""Turns a program into the engine's tables: buffers, instructions and barriers.

``csrc/cpu/program.h`` reads the result, a flat list of integers, and describes each table.
"""

from __future__ import annotations

import array
import enum
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rnncells.backends.cpu import chains
from rnncells.compiler.ir.graph import Block, Node, ancestors, descendants, users
from rnncells.compiler.ir.operations import has, whole_row_args
from rnncells.compiler.ir.program import SECTIONS, Program, Stage
from rnncells.compiler.planning import plan

# The engine takes the operations that ``program.h`` has an instruction for, and these.
WITHOUT_INSTRUCTION = ("state", "next", "dot", "sum", "outer")

_ARRAY_KINDS = ("input", "output", "saved", "initial", "final")
_STAGE_KINDS = ("map", "dot", "sum", "outer")
_NONE = -1
_WIDEST_TINY_STEP = 64  # four of the widest vectors; see best_form in module.cpp
_NOWHERE = Block(0)
_FILLS = ("const", "vector", "load", "spread")
_NO_MAP: tuple[list[Any], ...] = ([], [], [], [])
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
    others = [make(program) if program.effects else None for make in (_for_many_rows, _for_tiny)]
    forms = ([_Lowering(x, operations).tables()] if x else [] for x in (program, *others))
    return as_words(tuple(forms))


def _for_many_rows(program: Program) -> Program | None:
    """With all its work in the loop, if that joins the inputs' products to the state's."""
    if not any(stage.kind == "dot" for stage in program.before):
        return None
    joined = plan.rescheduled(program, hoist=False)
    return joined if len(joined.nodes("dot")) < len(program.nodes("dot")) else None


def _for_tiny(program: Program) -> Program | None:
    """With all that can leave the loop outside it, where each instruction covers many steps."""
    widest = max((x.width for x in program.nodes("next")), default=0)
    return plan.rescheduled(program, True, bare=True) if 0 < widest <= _WIDEST_TINY_STEP else None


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
        self.respread = set(filter(self._is_spread_by_readers, program.nodes("spread")))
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

    def _is_spread_by_readers(self, x: Node) -> bool:
        """Spreading anew in each stage that reads ``x`` is cheaper than keeping its rows."""
        places = [self.place[r] for r in self.readers[x]]
        here, stage = self.place[x]
        is_read_here = any(there is stage for _, there in places)
        return is_read_here and all((name, y.kind) == (here, "map") for name, y in places)

    def _buffer(self, lifetime: Lifetime, width: int) -> int:
        self.buffers.append((lifetime, width))
        return len(self.buffers) - 1

    def _register(self, free: list[int]) -> int:
        if not free:
            self.registers.append(self._buffer(Lifetime.TILE, 0))
            return self.registers[-1]
        return free.pop()

    def _next_buffer(self, x: Node) -> int:
        return self.states[x.blocks[0]] + 1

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
            self.home[x] = self._register(free)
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
                    self.home[x] = self._next_buffer(reader)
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
            *_NO_MAP,
            factors,
            [(self._result(x), self._read(x.addend), list(x.blocks), False) for x in stage.nodes],
        )

    def _sum(self, stage: Stage) -> tuple[list[Any], ...]:
        results: list[Any] = [
            (self._result(x), self._read(x.args[0]), [], x.args[0] in self.squares)
            for x in stage.nodes
        ]
        return *_NO_MAP, [], results

    def _outer(self, stage: Stage) -> tuple[list[Any], ...]:
        targets = [(_NONE, self._read(x.args[0]), list(x.blocks), False) for x in stage.nodes]
        return *_NO_MAP, [self._read(stage.nodes[0].args[1])], targets

    def _map(self, stage: Stage) -> tuple[list[Any], ...]:
        """The buffers that it uses, what fills them, the instructions, and what stores them."""
        nodes = [x for x in stage.nodes if x not in self.squares and x not in self.respread]
        free, fills = self.registers[::-1], []
        for x in dict.fromkeys(arg for y in nodes for arg in y.args if arg in self.respread):
            self.home[x] = self._register(free)
            fills.append(self._move(x, self.home[x]))
        fills += [self._move(x, self._result(x, free), True) for x in nodes if x.op in _FILLS]
        computed = [x for x in nodes if x.op not in (*_FILLS, "store")]
        # Stores follow all the instructions, so a stored value keeps its register to the end.
        for x in computed:
            if any(
                r.op in ("store", "next") or self.place[r][1] is not stage for r in self.readers[x]
            ):
                self._result(x, free)
        instructions = self._instructions(chains.steps(computed, self.readers), free)
        stores, unstored = [], set(computed)
        for x in (y for y in nodes if y.op == "store"):
            stores.append(self._move(x, self._read(x.args[0]), x.args[0] in unstored))
            unstored.discard(x.args[0])
        used = {move[1] for move in fills + stores}.union(*(x[1:] for x in instructions))
        return sorted(used - {_NONE}), fills, instructions, stores, [], []

    def _move(self, x: Node, buffer: int, is_only_move: bool = False) -> tuple[Any, ...]:
        source = self._read(x.args[0]) if x.op == "spread" else _NONE
        may_alias = is_only_move and buffer in self.registers
        block = x.blocks[0] if x.blocks else _NOWHERE
        return self.codes[x.op], buffer, source, may_alias, block, x.value

    def _instructions(self, steps: list[chains.Step], free: list[int]) -> list[tuple[int, ...]]:
        steps = [step for step in steps if self._has_work(step.node)]
        uses = Counter(arg for step in steps for arg in step.args)
        temporary = {step.node for step in steps} - self.home.keys()
        instructions, running = [], None
        for i, (x, op, args) in enumerate(steps):
            place = args.index(running) if running in args else 0
            start = _NONE if running in args else self._read(args[0])
            others = [self._read(arg) for arg in (*args[:place], *args[place + 1 :])]
            uses.subtract(args)
            done = temporary.intersection(args) & self.home.keys()
            free += sorted(self.home[arg] for arg in done if not uses[arg])
            running, target = x, self.home.get(x, _NONE)
            if op == "next":
                running, op, target = args[0], "copy", self._next_buffer(x)
            elif op == "total":
                running, others = args[0], [self.accumulators[args[0]]]
            elif x in temporary and (uses[x] > 1 or x not in steps[i + 1].args):
                target = self.home[x] = self._register(free)
            others += [_NONE] * (2 - len(others))
            instructions.append((3 * self.codes[op] + place, start, *others, target))
        return instructions

    def _has_work(self, x: Node) -> bool:
        """A new state may be in its place already, and all totals of one value share a sum."""
        if x.op == "next":
            return self._read(x.args[0]) != self._next_buffer(x)
        if x.op == "total":
            if x.args[0] in self.accumulators:
                return False
            self.accumulators[x.args[0]] = self._buffer(Lifetime.TOTAL, x.width)
        return True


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
