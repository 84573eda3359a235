"""Makes the nodes that hold nests, each in its simplest form.

Equal things must become equal nodes, and a view must cost nothing: so a view of a view is one view,
a slice of a concatenation is that part, and a product reads its operands where they lie.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rnncells.compiler.ir import nests
from rnncells.compiler.ir.graph import Node, const, node
from rnncells.compiler.ir.nests import Nest

Part = tuple[Node, Nest]  # a value, and a nest over a result and that value


def view(x: Node, nest: Nest) -> Node:
    """``result[place 0] = x[place 1]``. The nest reaches each number of the result once."""
    nest = nest.ordered(0)
    if x.op == "const":
        return const(x.value, nest.count)
    if nest.count == x.width and nest.strides(1) in ([], [1]):
        return x
    if x.op == "view" and (direct := nests.through(nest, 1, x.nests[0])):
        return view(x.args[0], direct)
    if x.op == "scatter" and (parts := _parts_within(x, nest)) is not None:
        is_one_part = [own.count for _, own in parts] in ([], [nest.count])
        if is_one_part or nest.count <= x.width:  # a broadcast of several would be copied in full
            return scatter(nest.count, parts)
    return node("view", nest.count, [x], nests=[nest])


def _parts_within(x: Node, nest: Nest) -> list[Part] | None:
    found = []
    for arg, part in zip(x.args, x.nests, strict=True):
        if (own := nests.within(nest, part, x.width)) is None:
            return None
        if own != "nothing":
            found.append((arg, own))
    return found


def _in_order(x: Node, nest: Nest) -> Part:
    """The same part, with a value that its nest reads whole and in order."""
    nest = nest.ordered(int(nest.repeats(0) or any(nest.overlaps(0))))
    return view(x, nest.view_of(1)), nest.view_of(0).places(1, 0).merged()


def scatter(width: int, parts: Iterable[Part]) -> Node:
    """Zeros, with ``result[place 0] += x[place 1]`` for each part: sums, joins and padding."""
    found: list[Part] = []
    for x, nest in (_in_order(*part) for part in parts):
        if x is not const(0, x.width):
            found += _unnested(x, nest) or [(x, nest)]
    if not found:
        return const(0, width)
    if len(found) == 1 and found[0][0].width == width and found[0][1].strides(0) in ([], [1]):
        return found[0][0]
    found.sort(key=lambda part: part[1].offsets)
    return node("scatter", width, [x for x, _ in found], nests=[nest for _, nest in found])


def _unnested(x: Node, nest: Nest) -> list[Part] | None:
    """The parts of a join that is itself only a part."""
    if x.op != "scatter" or any(own.repeats(0) for own in (nest, *x.nests)):
        return None
    moved = [nests.through(own, 0, nest.places(1, 0)) for own in x.nests]
    return None if None in moved else list(map(_in_order, x.args, filter(None, moved)))


def largest(x: Node, nest: Nest) -> Node:
    """``result[place 0]`` is the largest ``x[place 1]``, or NaN if there is one."""
    if not nest.repeats(0):
        return view(x, nest)
    x, nest = _in_order(x, nest)
    return node("largest", nest.written(), [x], nests=[nest])


def contract(width: int, a: Node, b: Node, nest: Nest) -> Node:
    """Zeros, with ``result[place 0] += a[place 1] * b[place 2]``: any product or convolution."""
    args = [a, b]
    for i, x in enumerate(args):
        if x.op == "view" and (direct := nests.through(nest, i + 1, x.nests[0])):
            args[i], nest = x.args[0], direct
    return node("contract", width, args, nests=[nest.ordered(1).ordered(0)])


def lookup(op: str, width: int, x: Node, index: Node, nest: Nest) -> Node:
    """A ``gather`` from the table ``x``, or its opposite, a ``deposit`` of ``x`` into zeros.

    The nest does not walk its first axis, which lies in the table: place 2 of ``index`` picks along
    it.
    """
    rest = Nest(nest.offsets, nest.axes[1:]).ordered(int(op == "deposit"))
    return node(op, width, [x, index], nests=[Nest(rest.offsets, nest.axes[:1] + rest.axes)])


def rebuilt(op: str, width: int, args: Sequence[Node], own: Sequence[Nest]) -> Node:
    """The node of any of the above kinds."""
    match op:
        case "view":
            return view(args[0], own[0])
        case "scatter":
            return scatter(width, zip(args, own, strict=True))
        case "largest":
            return largest(args[0], own[0])
        case "contract":
            return contract(width, args[0], args[1], own[0])
    return lookup(op, width, args[0], args[1], own[0])


def with_args(x: Node, args: Sequence[Node]) -> Node:
    """``Node.with_args``, simplified anew."""
    if tuple(args) == x.args:
        return x
    return rebuilt(x.op, x.width, args, x.nests) if x.nests and not x.blocks else x.with_args(args)


def is_in_form(x: Node) -> bool:
    """Whether a node's nests read and write whole values in order wherever the planner needs it."""

    def is_whole(nest: Nest, place: int, value: Node) -> bool:
        own = nest.view_of(place).merged()
        return (own.count, own.offsets[1]) == (value.width, 0) and own.strides(1) in ([], [1])

    nest = x.nests[0]
    match x.op:
        case "view":
            return is_whole(nest, 0, x)
        case "scatter" | "largest":
            is_covered = nest.written() == x.width and not any(nest.overlaps(0))
            parts = zip(x.args, x.nests, strict=True)
            return all(is_whole(own, 1, a) for a, own in parts) and (
                x.op != "largest" or is_covered
            )
        case "gather" | "deposit":
            other, rest = int(x.op == "deposit"), Nest(nest.offsets, nest.axes[1:])
            is_picked = not (nest.axes[0].strides[other] or nest.axes[0].strides[2])
            return is_picked and is_whole(rest, other, (x, *x.args)[other])
    return True
