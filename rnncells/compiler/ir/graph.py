"""The step graph: what one step of a cell computes for one batch row.

Every value is a row of ``width`` numbers; truth values are 0 and 1, and integers are whole numbers
of the same type. ``operations.py`` lists the kinds of node. A program also holds effects, which
write to memory and have no value.

A *flat* graph has only runs of columns, sums of whole rows and products with blocks of weights,
which the tuned kernels take. A *shaped* one gives values any axes, through ``nests.py``.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from rnncells.compat.forks import new_lock
from rnncells.compiler.ir.nests import Nest

CACHE_SIZE = 256  # entries in each cache of graphs or programs
PER_ROW = -1  # in a parameter's shape it stands for B


class Unfusable(Exception):
    """The compiler cannot take this step; the message says why."""


class Block(NamedTuple):
    """Where a block of an array starts. Its size follows from the node that holds it.

    ``array`` numbers the parameters or the loop's arrays, as the operation's traits say.
    A 1-D parameter is one row. A dot with ``n`` results from ``k`` columns reads ``n`` rows and
    ``k`` columns from here, as ``F.linear`` does; if ``transposed``, ``k`` rows and ``n`` columns.
    """

    array: int
    column: int = 0
    row: int = 0
    transposed: bool = False

    def shifted(self, results: int, operands: int = 0) -> Block:
        """The part of a dot's block that starts at this result and this operand column."""
        rows, columns = (operands, results) if self.transposed else (results, operands)
        return self._replace(row=self.row + rows, column=self.column + columns)

    def flipped(self) -> Block:
        return self._replace(transposed=not self.transposed)

    def matrix(self, params: Sequence[Tensor], results: int, operands: int) -> Tensor:
        """A dot's or an outer's block, as a ``(results, operands)`` view."""
        rows, columns = (operands, results) if self.transposed else (results, operands)
        whole = params[self.array]
        view = narrow(whole if whole.dim() == 2 else whole[None], 0, self.row, rows)
        view = narrow(view, 1, self.column, columns)
        return view.t() if self.transposed else view

    def vector(self, params: Sequence[Tensor], width: int) -> Tensor:
        """The part of a parameter that a vector reads or a total writes."""
        whole = params[self.array]
        return narrow(whole if whole.dim() == 1 else whole[self.row], 0, self.column, width)


def narrow(x: Tensor, axis: int, start: int, size: int) -> Tensor:
    """Skips ``Tensor.narrow`` for a whole axis, where its backward pass would copy for nothing."""
    return x if x.shape[axis] == size else x.narrow(axis, start, size)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value or effect. Nodes made by ``node`` are equal only if they are the same object."""

    op: str
    width: int
    args: tuple[Node, ...] = ()
    blocks: tuple[Block, ...] = ()
    value: float = 0.0
    nests: tuple[Nest, ...] = ()

    @property
    def factors(self) -> tuple[Node, ...]:
        """The arguments of a dot that are multiplied by a weight."""
        return self.args[: len(self.blocks)]

    @property
    def addend(self) -> Node | None:
        """The argument of a dot that is added to its products."""
        return self.args[-1] if len(self.args) > len(self.blocks) else None

    def with_args(self, args: Sequence[Node]) -> Node:
        return node(self.op, self.width, args, self.blocks, self.value, self.nests)

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Node | float


@dataclass(frozen=True, eq=False)
class Graph:
    """One step. Arrays are numbered through ``inputs`` and then ``states``."""

    inputs: tuple[int, ...]  # widths
    states: tuple[int, ...]  # widths
    params: tuple[tuple[int, ...], ...]  # shapes, 1-D or 2-D; or (PER_ROW, width)
    outputs: tuple[Node, ...]
    updates: tuple[Node, ...]  # the new states
    is_layer: bool = False  # its float32 products follow cuDNN's TF32 flag, and not that of matmul
    float_outputs: bool = False  # its outputs stay float32 when its products are 16-bit
    is_shaped: bool = False
    # Its maker promises that once a row's first state has no zero, that row's outputs are zeros and
    # its states stay as they are. A back end may then skip the rest of its steps.
    ends_early: bool = False


_nodes: weakref.WeakValueDictionary[tuple[object, ...], Node] = weakref.WeakValueDictionary()
_nodes_lock = new_lock()


def node(
    op: str,
    width: int,
    args: Iterable[Node] = (),
    blocks: Iterable[Block] = (),
    value: float = 0.0,
    nests: Iterable[Nest] = (),
) -> Node:
    """Equal fields give the same object, so that equal subexpressions are computed once."""
    new = Node(op, width, tuple(args), tuple(blocks), float(value), tuple(nests))
    with _nodes_lock:
        return _nodes.setdefault((op, width, new.args, new.blocks, new.value.hex(), new.nests), new)


def store(x: Node, block: Block) -> Node:
    return node("store", x.width, [x], [block])


def const(value: float, width: int) -> Node:
    return node("const", width, value=value)


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise node; numbers and width-1 values are broadcast."""
    width = max(x.width for x in operands if isinstance(x, Node))
    args = [spread(x, width) if isinstance(x, Node) else const(x, width) for x in operands]
    return node(op, width, args)


def spread(x: Node, width: int) -> Node:
    if x.width == width:
        return x
    assert x.width == 1
    return const(x.value, width) if x.op == "const" else node("spread", width, [x])


def row_sum(x: Node) -> Node:
    return x if x.width == 1 else node("sum", 1, [x])


def columns(x: Node, start: int, stop: int) -> Node:
    width = stop - start
    if width == x.width:
        return x
    match x.op:
        case "const":
            return const(x.value, width)
        case "vector":
            return node("vector", width, blocks=[x.blocks[0].shifted(0, start)])
        case "slice":
            return columns(x.args[0], int(x.value) + start, int(x.value) + stop)
    return node("slice", width, [x], value=start)


def cat(parts: Sequence[Node]) -> Node:
    if parts[0].op == "const" and all(x is parts[0] for x in parts):
        return const(parts[0].value, parts[0].width * len(parts))
    return parts[0] if len(parts) == 1 else node("cat", sum(x.width for x in parts), parts)


def add_all(terms: Sequence[Node]) -> Node:
    return sum(terms[1:], terms[0])


def ancestors(roots: Iterable[Node], is_end: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all that they depend on, up to any end, each after its arguments."""
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [x for x in stack[-1].args if x not in done]
        if waiting and not (is_end and is_end(stack[-1])):
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def descendants(
    nodes: Iterable[Node],
    is_source: Callable[[Node], bool],
    is_end: Callable[[Node], bool] = lambda x: False,
) -> set[Node]:
    """Those of the ordered ``nodes`` that are a source or depend on one, up to an end."""
    found: set[Node] = set()
    for x in nodes:
        if is_source(x) or not (found.isdisjoint(x.args) or is_end(x)):
            found.add(x)
    return found


def users(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each of ``nodes`` and their arguments, those of ``nodes`` that read it, once per use."""
    found: dict[Node, list[Node]] = {x: [] for x in nodes}
    for x in nodes:
        for arg in x.args:
            found.setdefault(arg, []).append(x)
    return found


def substitute(roots: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    """The roots, rebuilt to read each value of ``replacements`` where they read its key."""
    new = dict(replacements)
    for x in ancestors(roots):
        if x not in new:
            new[x] = x.with_args([new[arg] for arg in x.args])
    return [new[x] for x in roots]
