"""A shaped program as buffers and loop nests, which is all that a back end needs to know of it.

Each kernel is one nest over places in buffers. A back end adds an axis for the rows and, in the
sections ``before`` and ``after``, one for the steps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rnncells.compiler.ir import nests
from rnncells.compiler.ir.graph import PER_ROW, Node, ancestors, descendants, node, users
from rnncells.compiler.ir.nests import Nest
from rnncells.compiler.ir.operations import ELEMENTWISE, has
from rnncells.compiler.ir.program import Program
from rnncells.compiler.planning import fusion
from rnncells.compiler.planning.sections import NARROW, sections

Role = Literal[
    # The caller's tensors; ``source`` numbers the program's arrays, or its parameters.
    "sequence",  # an input or an output
    "boundary",  # an initial or a final state
    "tape",  # the saved values of each step
    "copies",  # the large states every ``REPLAYED_STEPS`` steps, which follow the tape in its array
    "param",
    "gradient",  # a parameter that all rows add to
    "fixed",  # a parameter with a part for each row, or its gradient
    # The back end's own memory.
    "once",  # shared by all rows
    "step",  # for each row, during one step
    "chunk",  # for each row and each step that ``before`` and ``after`` cover
    "state",  # for each row; after each step it trades places with the buffer that follows it
    "history",  # for each row and each replayed step
    "upcoming",  # the history that comes before it in the list, one step later
]
# ``start`` and ``finish`` move a row's states in and out. ``keep`` copies the large ones before
# each run of replayed steps, and ``restore`` begins the history with those copies.
PHASES = ("once", "start", "keep", "restore", "replay", "before", "loop", "after", "finish")
MODES = ("set", "sum", "largest", "add to")  # of a write; "sum" and "largest" start afresh


class Buffer(NamedTuple):
    role: Role
    width: int
    source: int = 0


class Line(NamedTuple):
    """An instruction of a map: an elementwise operation, "const", "read" or one of ``MODES``."""

    op: str
    args: tuple[int, ...] = ()  # earlier lines
    place: int = 0  # that it reads or writes
    value: float = 0


class Kernel(NamedTuple):
    """Outside a map, the places are the node's, and the result is set unless it ``adds``."""

    kind: str  # "map", "contract", "gather", "deposit" or "count"
    nest: Nest
    buffers: tuple[int, ...]  # by place
    lines: tuple[Line, ...] = ()
    adds: bool = False

    def targets(self) -> list[int]:
        """The places that it writes."""
        return [x.place for x in self.lines if x.op in MODES] if self.lines else [0]

    def divisible(self) -> list[bool]:
        """Marks the axes that threads may divide, since no two indices write the same number."""
        targets = self.targets()
        added = [self.buffers[x.place] for x in self.lines if x.op == "add to"]
        overlaps = [self.nest.overlaps(place) for place in targets]
        return [
            len({*added}) == len(added)
            and all(axis.strides[place] for place in targets)
            and not any(marks[i] for marks in overlaps)
            and (i > 0 or self.kind not in ("gather", "deposit"))
            for i, axis in enumerate(self.nest.axes)
        ]


class Kernels(NamedTuple):
    buffers: list[Buffer]
    phases: dict[str, list[Kernel]]


Home = tuple[int, int]  # a buffer, and an offset in it


def kernels(program: Program, apart: bool = False) -> Kernels:
    """With ``apart``, the loop does as little as it can, and touches no tensor of the caller's."""
    return _Lowering(program, apart).run()


def _with_copies(effects: Sequence[Node], apart: bool) -> list[Node]:
    """Makes a copy wherever a kernel needs in memory what is only a view or a constant."""
    new: dict[Node, Node] = {}
    for x in ancestors(effects):
        args = [new[arg] for arg in x.args]
        is_in_map = fusion.is_mapped(x) and fusion.cuts_of(x.with_args(args)) is not None
        loose = ("view", "const") if not fusion.is_mapped(x) else () if is_in_map else ("view",)
        new[x] = x.with_args([node("copy", a.width, [a]) if a.op in loose else a for a in args])
        if apart and x.op in ("load", "fixed"):
            new[x] = node("copy", x.width, [x])
    return [new[x] for x in effects]


def _kept(state: Node) -> Node:
    """Stands for a state's value at each step of a chunk."""
    return node("kept", state.width, [state])


def _identity(width: int) -> Nest:
    return Nest.reading([width], [1]).merged()


def _are_disjoint(x: Node) -> bool:
    """Whether no two parts of a scatter meet."""
    reached = [Nest(own.offsets, tuple(a for a in own.axes if a.strides[0])) for own in x.nests]
    return not any(any(own.overlaps(0)) for own in reached) and all(
        a.span(0)[1] < b.span(0)[0] or nests.within(a.view_of(0), b, x.width) == "nothing"
        for i, b in enumerate(reached)
        for a in reached[:i]
    )


class _Lowering:
    def __init__(self, program: Program, apart: bool) -> None:
        self.program, self.apart = program, apart
        self.buffers: list[Buffer] = []
        self.homes: dict[Node, Home] = {}
        self.phases: dict[str, list[Kernel]] = {name: [] for name in PHASES}
        self.states: dict[int, int] = {}  # by the array of the initial value
        self.histories: dict[int, int] = {}
        self.disjoint: dict[Node, bool] = {}  # by scatter
        self.trained = program.trained()

    def run(self) -> Kernels:
        program = self.program
        self._move_states()
        replay = [x for stage in program.replay for x in stage.nodes if x.op == "replay"]
        nodes = ancestors(_with_copies(replay, False))
        varying = descendants(nodes, lambda x: has(x, "varies"))
        self._lower(
            {
                "once": [x for x in nodes if x not in varying],
                "replay": [x for x in nodes if x in varying],
            }
        )
        effects = _with_copies([x for x in program.nodes() if has(x, "effect")], self.apart)
        self._lower(sections(effects, math.inf if self.apart else NARROW))
        return _with_reuse(self.buffers, self.phases)

    def _new(self, role: Role, width: int, source: int = 0) -> int:
        self.buffers.append(Buffer(role, width, source))
        return len(self.buffers) - 1

    def _given(self, buffer: Buffer) -> int:
        return self.buffers.index(buffer) if buffer in self.buffers else self._new(*buffer)

    def _array(self, number: int) -> int:
        kind, width = self.program.arrays[number]
        role: Role = (
            "tape"
            if kind == "saved"
            else "boundary"
            if kind in ("initial", "final")
            else "sequence"
        )
        return self._given(Buffer(role, width, number))

    def _param(self, number: int) -> int:
        shape = self.program.params[number]
        role: Role = (
            "fixed" if shape[0] == PER_ROW else "gradient" if number in self.trained else "param"
        )
        return self._given(Buffer(role, abs(math.prod(shape)), number))

    def _copy(self, phase: str, to: Home, source: Home, width: int) -> None:
        nest = Nest.over([width], [1], [1], offsets=(to[1], source[1]))
        lines = Line("read", place=1), Line("set", (0,), 0)
        self.phases[phase].append(Kernel("map", nest, (to[0], source[0]), lines))

    def _move_states(self) -> None:
        program, offset = self.program, 0
        for x in program.nodes("next"):
            initial, final = (block.array for block in x.blocks)
            state = self.states[initial] = self._new("state", x.width)
            self._new("step", x.width)
            self._copy("start", (state, 0), (self._array(initial), 0), x.width)
            self._copy("finish", (self._array(final), 0), (state, 0), x.width)
        for array in program.large:
            saved = [kind for kind, _ in program.arrays].index("saved")
            width, total = (
                program.arrays[array].width,
                sum(program.arrays[i].width for i in program.large),
            )
            copies = self._given(Buffer("copies", total, saved)), offset
            offset += width
            if array in self.states:
                self._copy("keep", copies, (self.states[array], 0), width)
            elif any(
                x.op == "replay" and x.blocks[0].array == array
                for s in program.replay
                for x in s.nodes
            ):
                self.histories[array] = self._new("history", width)
                self._new("upcoming", width)
                self._copy("restore", (self.histories[array], 0), copies, width)

    def _target(self, x: Node) -> Home:
        """Where an effect writes."""
        array, column, *_ = x.blocks[0]
        if x.op in ("next", "replay"):
            return (self.states if x.op == "next" else self.histories)[array] + 1, 0
        return (self._array(array), column) if x.op == "store" else (self._param(array), 0)

    def _lower(self, members: dict[str, list[Node]]) -> None:
        self.phase_of = {x: name for name, nodes in members.items() for x in nodes}
        self.readers = users(list(self.phase_of))
        self.homes, self.disjoint = {}, {}
        for x, name in self.phase_of.items():
            if x.op in ("next", "replay", "store") and self._may_lie_in(x.args[0], x, name):
                self.homes.setdefault(x.args[0], self._target(x))
        items = {name: self._items(nodes) for name, nodes in members.items()}
        read = (fusion.source_of(arg) for x in items.get("after", ()) for arg in x.args)
        for state in dict.fromkeys(x for x in read if x.op == "state"):
            self.homes[_kept(state)] = self._new("chunk", state.width), 0
            items["loop"].append(fusion.Put.of(_kept(state), state, _identity(state.width)))
        groups = [(name, group) for name, own in items.items() for group in fusion.groups(own)]
        group_of = {x: group for _, group in groups for x in group}
        self.needed = {
            fusion.source_of(arg)
            for x, group in group_of.items()
            for arg in x.args
            if group_of.get(arg) is not group
        }
        for name, group in groups:
            self._emit(name, group)

    def _read_in(self, x: Node) -> set[str]:
        return {
            self.phase_of[z]
            for y in self.readers[x]
            for z in (self.readers[y] if y.op == "view" else [y])
        }

    def _may_lie_in(self, x: Node, effect: Node, phase: str) -> bool:
        """Whether a value can be computed straight into the place that the effect copies it to."""
        if self.phase_of.get(x) != phase or x.op in fusion.FREE:
            return False
        if effect.op == "store":
            return not self.apart and x.op not in ELEMENTWISE
        return self._read_in(x) == {phase}

    def _items(self, nodes: Sequence[Node]) -> list[Node]:
        """What the kernels compute. A scatter's parts, and effects on whole values, become puts."""
        items: list[Node] = []
        for x in nodes:
            if x.op in ("next", "replay", "store"):
                is_there = self.homes.get(x.args[0]) == self._target(x)
                items += [] if is_there else [fusion.Put.of(x, x.args[0], _identity(x.width))]
            elif x.op in ("scatter", "largest", "scatter_total"):
                items += [fusion.Put.of(x, *part) for part in zip(x.args, x.nests, strict=True)]
            elif x.op not in fusion.FREE:
                items.append(x)
        return items

    def _home(self, x: Node, phase: str) -> Home:
        if x in self.homes:
            return self.homes[x]
        if has(x, "effect"):
            return self._target(x)
        array, column, *_ = x.blocks[0] if x.blocks else (0, 0)
        match x.op:
            case "load":
                return self._array(array), column
            case "param" | "fixed":
                return self._param(array), 0
            case "replayed":
                return self.histories[array], 0
            case "state":
                return self.homes[_kept(x)] if phase == "after" else (self.states[array], 0)
        own = self.phase_of[x]
        is_brief = own == "replay" or (own == "loop" and self._read_in(x) == {own})
        role: Role = "once" if own == "once" else "step" if is_brief else "chunk"
        self.homes[x] = self._new(role, x.width), 0
        return self.homes[x]

    def _emit(self, phase: str, group: Sequence[Node]) -> None:
        x = group[0]
        if fusion.is_mapped(x):
            kernel = self._map(phase, group)
        else:
            kind, nest = (
                x.op.removesuffix("_total"),
                x.nests[0] if x.nests else _identity(x.width).places(0),
            )
            is_whole = kind != "deposit" and nest.written() == x.width and not any(nest.overlaps(0))
            if not (has(x, "effect") or is_whole):
                self._clear(phase, x)
            buffers, starts = zip(*(self._home(y, phase) for y in (x, *x.args)), strict=True)
            offsets = tuple(a + b for a, b in zip(starts, nest.offsets, strict=True))
            kernel = Kernel(
                kind, Nest(offsets, nest.axes), buffers, (), has(x, "effect") or not is_whole
            )
        self.phases[phase].append(kernel)

    def _clear(self, phase: str, x: Node) -> None:
        buffer, offset = self._home(x, phase)
        nest, lines = (
            Nest.over([x.width], [1], offsets=[offset]),
            (Line("const"), Line("set", (0,))),
        )
        self.phases[phase].append(Kernel("map", nest, (buffer,), lines))

    def _mode(self, phase: str, put: fusion.Put) -> str:
        x = put.owner
        if x.op == "scatter":
            if x not in self.disjoint:
                self.disjoint[x] = _are_disjoint(x)
                if not self.disjoint[x] or sum(own.written() for own in x.nests) < x.width:
                    self._clear(phase, x)
            return "add to" if not self.disjoint[x] else "sum" if put.nests[0].repeats(0) else "set"
        return {"largest": "largest", "scatter_total": "add to"}.get(x.op, "set")

    def _map(self, phase: str, group: Sequence[Node]) -> Kernel:
        sizes = fusion.shape_of(group)
        whole, lines, places = Nest.reading(sizes, nests.dense(sizes)), [], []  # type: ignore[var-annotated]
        number: dict[Node, int] = {}

        def place(x: Node, view: Nest | None = None) -> int:
            nest, (buffer, start) = (
                (view and nests.through(whole, 1, view)) or whole,
                self._home(x, phase),
            )
            places.append((buffer, start + nest.offsets[1], nest.strides(1)))
            return len(places) - 1

        for x in group:
            for arg in (arg for arg in x.args if arg not in number):
                number[arg] = len(lines)
                view = arg.nests[0] if arg.op == "view" else None
                is_const = arg.op == "const"
                lines.append(
                    Line("const", value=arg.value)
                    if is_const
                    else Line("read", (), place(fusion.source_of(arg), view))
                )
            args = tuple(number[arg] for arg in x.args)
            number[x] = len(lines)
            if isinstance(x, fusion.Put):
                lines.append(
                    Line(self._mode(phase, x), args, place(x.owner, x.nests[0].places(1, 0)))
                )
                continue
            lines.append(Line(x.op, args))
            if x in self.needed or x in self.homes:
                lines.append(Line("set", (number[x],), place(x)))
        buffers, offsets, strides = zip(*places, strict=True)
        return Kernel("map", Nest.over(sizes, *strides, offsets=offsets), buffers, tuple(lines))


def _with_reuse(buffers: list[Buffer], phases: dict[str, list[Kernel]]) -> Kernels:
    """Lets a phase's values share a buffer if they never live together, to stay in cache."""
    uses: dict[int, list[tuple[str, int]]] = {}
    for name, found in phases.items():
        for i, kernel in enumerate(found):
            for buffer in kernel.buffers:
                uses.setdefault(buffer, []).append((name, i))
    kept: list[Buffer] = []
    number: dict[int, int] = {}
    busy_until: dict[tuple[str, int], int] = {}  # by phase and new number
    is_brief = [
        b.role in ("step", "chunk")
        and buffers[i - 1].role != "state"
        and len({name for name, _ in uses[i]}) == 1
        for i, b in enumerate(buffers)
    ]
    for i in sorted(range(len(buffers)), key=lambda i: uses[i][0][1] if is_brief[i] else -1):
        number[i] = len(kept)
        if is_brief[i]:
            name, first = uses[i][0]
            free = (
                j
                for (own, j), last in busy_until.items()
                if own == name and last < first and kept[j] == buffers[i]
            )
            number[i] = next(free, len(kept))
            busy_until[name, number[i]] = uses[i][-1][1]
        kept += [buffers[i]] * (number[i] == len(kept))
    return Kernels(
        kept,
        {
            name: [k._replace(buffers=tuple(number[i] for i in k.buffers)) for k in found]
            for name, found in phases.items()
        },
    )
