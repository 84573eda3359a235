"""The text of a kernel: constants for ``csrc/cuda/loop.cuh``, and the ``Step`` that it runs.

Only numbers and the names of operations ever become code.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from rnncells.backends.cuda.placement import CLUSTER, COOPERATIVE, TILE, Meeting, Placement
from rnncells.backends.gpu import printing
from rnncells.backends.gpu.call import Variant
from rnncells.backends.gpu.memory import Buffer
from rnncells.backends.gpu.printing import Names, Shapes, StepParts, Term, plus
from rnncells.compiler.ir.graph import Block, Node, ancestors, descendants
from rnncells.compiler.ir.operations import has

_FUNCTIONS = """neg abs maximum minimum lt le eq where floor sqrt exp expm1 log log1p pow fmod
    sin cos atan erf"""  # those of values.cuh
SPELLINGS = printing.SPELLINGS | {name: name + "({args})" for name in _FUNCTIONS.split()}

ENTRY = "rnncells_loop"
_FORMATS = ("half", "bfloat", "tf32", "single", "double")  # as in values.cuh
_TEXT = """\
{constants}

#include "cluster.cuh"
#include "loop.cuh"

struct Step {{
  struct Inputs {{
{inputs}
  }};

{members}

  DEVICE void start(const Arguments& args, int direction, Place at) {{
{start}
  }}

  DEVICE void fetch(Inputs& inputs, Place at) const {{
{fetch}
  }}

  DEVICE void prefetch_inputs(Place at) const {{
{prefetch}
  }}

  template <class F>
  DEVICE bool advance(Team& team, Place at, const Inputs& inputs, F look_ahead) {{
{advance}
    return true;
  }}

  DEVICE void store_late_results(Place at) const {{
{late}
  }}

  DEVICE void spoil(Place at) {{
{spoil}
  }}

  DEVICE void finish(Place at) const {{
{finish}
  }}
}};

KERNEL(THREADS) {entry}(const Arguments args) {{ run<Step>(args); }}
"""


class Source(NamedTuple):
    text: str
    arrays: tuple[int, ...]  # the buffers that it takes
    params: tuple[int, ...]  # the parameters that it takes, for each direction


def _indent(lines: Iterable[str], depth: int = 2) -> str:
    return "\n".join("  " * depth + line for line in lines)


def _literal(value: float) -> str:
    if math.isfinite(value):
        return f"Real({value!r})"
    return "not_a_number()" if math.isnan(value) else "-" * (value < 0) + "infinity()"


class Printer(Names):
    def __init__(
        self,
        parts: StepParts,
        placement: Placement,
        variant: Variant,
        buffers: Sequence[Buffer],
        shapes: Shapes,
    ) -> None:
        super().__init__(variant, buffers, shapes)
        self.parts, self.placement = parts, placement
        self.lines: list[str] = []  # of the function being printed
        self.known: set[Node] = set()  # what needs no statement there
        self.rough = self._rough() if variant.precision == "half" else set()
        # Stores that follow the last meeting wait for the next step's first, so as not to delay it.
        self.stores = [x for x in parts.nodes if x.op == "store"]
        last = len(placement.meetings) or None
        self.late = [x for x in self.stores if placement.levels[x] == last]

    def _rough(self) -> set[Node]:
        """The nodes whose tanh may be approximate, since a 16-bit product rounds as much.

        They follow such a product, or lead from a saved value to one in the backward pass.
        """

        def is_product(x: Node) -> bool:
            buffer = self.buffers[x.blocks[0].array] if x.op == "load" else None
            return x.op == "dot" or bool(buffer and buffer.kind == "scratch" and not buffer.precise)

        def is_saved(x: Node) -> bool:
            return x.op == "load" and self.buffers[x.blocks[0].array].kind == "saved"

        factors = [x for meeting in self.placement.meetings for x in meeting.factors]
        return descendants(self.parts.nodes, is_product) | descendants(ancestors(factors), is_saved)

    def source(self) -> Source:
        parts, name = self.parts, self.name
        loads = [(x, self._row(x.blocks[0])) for x in parts.loads]
        bodies = {
            "inputs": [f"{self._form(x.blocks[0], x.width)} {name(x)};" for x in parts.loads],
            "fetch": [f"load<{x.width}>(inputs.{name(x)}, {row});" for x, row in loads],
            "prefetch": [f"prefetch<{x.width}>({row});" for x, row in loads],
            "start": self._start(),
            "advance": self._advance(),
            "late": [self._store_result(x, name(x, "s")) for x in self.late],
            "spoil": self._spoil(),
            "finish": [self._store(x.blocks[1], x, name(h, "s")) for h, x in parts.nexts.items()],
        }
        bodies["start"][:0] = self._pointers()
        text = _TEXT.format(
            constants="\n".join(f"constexpr int {k} = {v};" for k, v in self._constants().items()),
            members=_indent(self._members(), 1),
            entry="CLUSTER_OF(BLOCKS) " * (self.placement.regime == CLUSTER) + ENTRY,
            **{key: _indent(lines) for key, lines in bodies.items()},
        )
        return Source(text, tuple(self.arrays), tuple(self.params))

    def _constants(self) -> dict[str, int]:
        placement, variant = self.placement, self.variant
        form = "bfloat" if variant.dtype == torch.bfloat16 else variant.precision
        return {
            "FORMAT_NUMBER": _FORMATS.index(form),
            "ENDS": variant.ends,
            "DIRECTIONS": variant.directions,
            "TENSORS": len(self.arrays) + variant.directions * len(self.params),
            "CLUSTER": int(placement.regime == CLUSTER),
            "COOPERATIVE": int(placement.regime == COOPERATIVE),
            "TILES": placement.tiles,
            "BLOCKS": placement.blocks,
            "SPLIT": placement.split,
            "GROUPS": placement.groups,
            "BOARD_BYTES": placement.board_bytes,
        }

    def _members(self) -> list[str]:
        lines = [f"{self._type(i)}* {name};" for i, name in self.arrays.items()]
        kept = (*self.parts.fixed, *self.parts.nexts, *self.late)
        lines += [f"Pair {self.name(x, 's')};" for x in kept]
        for (dot, term), slot in self.placement.weight_slots.items():
            sizes = f"{dot.width}, {dot.args[term].width}, {slot.in_registers}, {slot.offset}"
            lines.append(f"Weights<{sizes}> {self.name((dot, term), 'w')};")
        return lines

    def _pointers(self) -> list[str]:
        """Statements that point the tensors at this team's direction; loop.cuh handles states."""
        lines = []
        for at, (i, name) in enumerate(self.arrays.items()):
            buffer = self.buffers[i]
            shift = f" + direction * {buffer.width}" if buffer.stride(2) != buffer.width else ""
            own = f"({self._type(i)}*)args.tensors[{at}]{shift} + unit()"
            is_state = buffer.kind in ("initial", "final")
            lines.append(f"{name} = {own};" if is_state else f"{name} = held_global({own});")
        for at, (i, name) in enumerate(self.params.items(), len(self.arrays)):
            second = at + (self.variant.directions - 1) * len(self.params)
            pointer = f"direction ? args.tensors[{second}] : args.tensors[{at}]"
            kind = f"const {self._param_type(i)}*"
            lines.append(f"{kind} {name} = ({kind})({pointer});")
        return lines

    def _type(self, array: int) -> str:
        return "Real" if self.buffers[array].precise else "Stored"

    def _param_type(self, param: int) -> str:
        return "Real" if param in self.variant.precise_params else "Stored"

    def _row(self, block: Block) -> str:
        stride = self.buffers[block.array].stride(self.variant.directions)
        return plus(f"at.in({self.array_name(block.array)}, {stride})", block.column)

    def _form(self, block: Block, width: int) -> str:
        is_even = (self.buffers[block.array].width | block.column | width) % 2 == 0
        return f"{'Joined' if is_even else 'Apart'}<{self._type(block.array)}>"

    def _store(self, block: Block, x: Node, value: str) -> str:
        form = self._form(block, x.width)
        return f"store<{x.width}, {form}>({self._row(block)}, {value}, at.exists);"

    def _store_result(self, x: Node, value: str) -> str:
        return self._store(x.blocks[0], x, f"unless_padding(at, {value})")

    def _start(self) -> list[str]:
        self.lines, self.known = self._declared(ancestors(self.parts.fixed)), set()
        self._compute(self.parts.fixed)
        self.lines += [f"{self.name(x, 's')} = {self.name(x)};" for x in self.parts.fixed]
        for h in self.parts.nexts:
            form, row = self._form(h.blocks[0], h.width), self._row(h.blocks[0])
            self.lines.append(f"{self.name(h, 's')} = load_now<{h.width}, {form}>({row});")
        return self.lines + [self._load_weights(term) for term in self.parts.terms]

    def _load_weights(self, term: Term) -> str:
        block, depth = term[0].blocks[term[1]], term[0].args[term[1]].width
        stride = self.shapes[block.array][-1]
        is_paired = self.variant.precision == "half" and (stride | block.column | depth) % 2 == 0
        shape = f"1, {stride}, 0" if block.transposed else f"{stride}, 1, {int(is_paired)}"
        return f"{self.name(term, 'w')}.load<{shape}>({self.param(block)});"

    def _declared(self, nodes: Iterable[Node]) -> list[str]:
        names = [self.name(x) for x in nodes if not has(x, "effect")]
        return [f"Pair {', '.join(names)};"] if names else []

    @contextlib.contextmanager
    def _in_warps_with_rows(self) -> Iterator[None]:
        """The other warps only multiply; their arithmetic would slow these down."""
        start = len(self.lines)
        yield
        body = ["  " + line for line in self.lines[start:]]
        if self.lines[start - 1 : start] == ["}"]:  # of another such block
            self.lines[start - 1 :] = [*body, "}"]
        elif body:
            self.lines[start:] = ["if (team.has_rows()) {", *body, "}"]

    def _advance(self) -> list[str]:
        parts, name = self.parts, self.name
        held = [*parts.fixed, *parts.nexts]
        self.known = {*ancestors(held), *parts.nexts.values()}
        self.lines = [f"const Pair {name(x)} = {name(x, 's')};" for x in held]
        self.lines += self._declared(x for x in parts.nodes if x not in self.known)
        for index, meeting in enumerate(self.placement.meetings):
            self._meet(index, meeting)
        with self._in_warps_with_rows():
            self._compute(parts.nodes)
            for h, x in parts.nexts.items():
                new = f"select(at.valid, {name(x.args[0])}, {name(h)})"
                self.lines.append(f"{name(h, 's')} = {new};")
        return self.lines + ["look_ahead();"] * (not self.placement.meetings)

    def _meet(self, index: int, meeting: Meeting) -> None:
        published = {x for earlier in self.placement.meetings[:index] for x in earlier.factors}
        factors = [x for x in meeting.factors if x not in published]
        with self._in_warps_with_rows():
            self._publish(factors, meeting.sums)
        self.lines.append(f"team.arrive<{len(factors)}, {len(meeting.sums)}>();")
        with self._in_warps_with_rows():
            self._compute([x for x in self.parts.nodes if self.placement.levels[x] <= index])
        self.lines += ["look_ahead();"] * (index == 0)
        self.lines.append("if (!team.wait()) return false;")
        with self._in_warps_with_rows():
            self._compute(meeting.sums)
        if meeting.dots:
            self._multiply(meeting)

    def _spoil(self) -> list[str]:
        nan = _literal(math.nan)
        stores = [self._store(x.blocks[0], x, nan) for x in self.stores]
        return stores + [f"{self.name(h, 's')} = {nan};" for h in self.parts.nexts]

    def _publish(self, factors: Sequence[Node], sums: Sequence[Node]) -> None:
        postings = [("factor", x, self.placement.board["factor", x]) for x in factors]
        postings += [("part", x.args[0], self.placement.board["sum", x]) for x in sums]
        for kind, x, offset in postings:
            self._compute([x])
            self.lines.append(f"team.publish_{kind}<{x.width}, {offset}>({self.name(x)});")

    def _multiply(self, meeting: Meeting) -> None:
        """Each term has sums of its own, so that their chains of mmas overlap."""
        name, dots = self.name, meeting.dots
        terms = [term for term in self.parts.terms if term[0] in dots]
        body = [f"Sums {', '.join(name(term, 't') for term in terms)};"]
        for factor in meeting.factors:
            own = [(dot, i) for dot, i in terms if dot.args[i] is factor]
            width = max(
                dot.width if dot.width > 1 else TILE * self.placement.tiles for dot, _ in own
            )
            given = ", ".join(f"term({name(term, 't')}, {name(term, 'w')})" for term in own)
            sizes = f"{width}, {factor.width}, {self.placement.board['factor', factor]}"
            body.append(f"multiply<{sizes}>(team, row, {given});")
        for dot in dots:
            given = ", ".join(name(term, "t") for term in terms if term[0] is dot)
            body.append(f"{name(dot, 'r')}.deliver(team, row, {given});")
        self.lines += [f"Result<{slot}> {name(dot, 'r')};" for slot, dot in enumerate(dots)]
        self.lines += ["team.in_passes([&](int row) {", *("  " + line for line in body), "});"]
        self.lines.append(f"Pair {', '.join(name(x, 'p') for x in dots)};")
        with self._in_warps_with_rows():
            self.lines += [f"{name(x, 'p')} = {name(x, 'r')}.collect(team);" for x in dots]

    def _compute(self, roots: Sequence[Node]) -> None:
        for x in ancestors(roots):
            if x in self.known:
                continue
            self.known.add(x)
            if x in self.late:
                self.lines.append(f"{self.name(x, 's')} = {self.name(x.args[0])};")
            elif x.op == "store":
                self.lines.append(self._store_result(x, self.name(x.args[0])))
            else:
                self.lines.append(f"{self.name(x)} = {self._value(x)};")

    def _value(self, x: Node) -> str:
        args = [self.name(arg) for arg in x.args]
        match x.op:
            case "const":
                return _literal(x.value)
            case "vector":
                form = f"Apart<{self._param_type(x.blocks[0].array)}>"
                return f"load_now<{x.width}, {form}>({self.param(x.blocks[0])} + unit())"
            case "load":
                return f"widen(inputs.{self.name(x)})"
            case "sum":
                return f"team.row_sum<{self.placement.board['sum', x]}>()"
            case "tanh" if x in self.rough:
                return f"tanh_of_16_bits({args[0]})"
            case "dot":
                return " + ".join([self.name(x, "p"), *args[len(x.blocks) :]])
        return SPELLINGS[x.op].format(*args, args=", ".join(args))
