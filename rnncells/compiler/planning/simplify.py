"""Rewrites of a shaped graph's nodes that keep their values, and make them cheaper to compute."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rnncells.compiler.ir import shaped
from rnncells.compiler.ir.checks import ERRORS
from rnncells.compiler.ir.graph import (
    Block,
    Node,
    add_all,
    ancestors,
    apply,
    const,
    descendants,
    node,
    users,
)
from rnncells.compiler.ir.nests import Nest
from rnncells.compiler.ir.operations import ELEMENTWISE, OPERATIONS, has

Shapes = Sequence[tuple[int, ...]]

_DEEPEST_SLICE = 3  # operations that a slice passes; with more, a map has too many operands


def simplified(roots: Sequence[Node], params: Shapes) -> list[Node]:
    """With nests in place of flat operations, and each product in the form that suits its sizes."""
    nodes = ancestors(roots)
    varying = descendants(nodes, lambda x: has(x, "varies"))
    new: dict[Node, Node] = {}
    for x in nodes:
        y = _with_nests(shaped.with_args(x, [new[arg] for arg in x.args]), params)
        if y.op in ("contract", "contract_total"):
            varies = [True, False] if x.op == "dot" else [arg in varying for arg in x.args]
            y = y if _suits_product(y, varies) else _multiplied_out(y)
        new[x] = y
    return [new[x] for x in roots]


def with_fewer_passes(effects: Sequence[Node]) -> list[Node]:
    """The last rewrites, once all gradients are known."""
    return _sliced_early(_gaps_filled(effects))


def _gaps_filled(roots: Sequence[Node]) -> list[Node]:
    """Makes one scatter of those in a sum that each leave gaps, as the gradients of slices do."""
    nodes = ancestors(roots)
    readers = users(nodes)
    new: dict[Node, Node] = {}
    terms: dict[Node, list[Node]] = {}
    for x in nodes:
        new[x] = shaped.with_args(x, [new[arg] for arg in x.args])
        if x.op != "add":
            continue
        own = [terms.get(arg, [arg]) if len(readers[arg]) == 1 else [arg] for arg in x.args]
        terms[x] = own[0] + own[1]
        partial = [y for y in terms[x] if len(readers[y]) == 1 and _leaves_gaps(new[y])]
        if len(partial) > 1:
            parts = [part for y in partial for part in zip(new[y].args, new[y].nests, strict=True)]
            others = [new[y] for y in terms[x] if y not in partial]
            new[x] = add_all([shaped.scatter(x.width, parts), *others])
    return [new[x] for x in roots]


def _leaves_gaps(x: Node) -> bool:
    return x.op == "scatter" and sum(nest.written() for nest in x.nests) < x.width


def _with_nests(x: Node, params: Shapes) -> Node:
    if x.op in ("vector", "dot"):
        array, column, row, transposed = x.blocks[0]
        whole, length = (
            node("param", math.prod(params[array]), blocks=[Block(array)]),
            params[array][-1],
        )
        corner = row * length + column
    match x.op:
        case "vector":
            return shaped.view(whole, Nest.reading([x.width], [1], corner))
        case "dot":
            weight = [1, length] if transposed else [length, 1]
            nest = Nest.over(
                [x.width, x.args[0].width], [1, 0], [0, 1], weight, offsets=(0, 0, corner)
            )
            return shaped.contract(x.width, x.args[0], whole, nest)
        case "slice" | "spread":
            return shaped.view(
                x.args[0], Nest.reading([x.width], [int(x.op == "slice")], int(x.value))
            )
        case "sum" | "cat":
            starts = OPERATIONS["cat"].offsets(x)
            nests = [
                Nest.over([arg.width], [int(x.op == "cat")], [1], offsets=(start, 0))
                for arg, start in zip(x.args, starts, strict=False)
            ]
            return shaped.scatter(x.width, zip(x.args, nests, strict=True))
    return x


def _suits_product(x: Node, varies: Sequence[bool]) -> bool:
    """Whether register tiles pay. If not, it is as quick to multiply and sum within a map."""
    axes = x.nests[0].axes
    depth = math.prod(size for size, at in axes if not at[0])
    sides = [math.prod(size for size, at in axes if at[0] and not at[other]) for other in (2, 1)]
    if x.op == "contract_total":  # the steps add to its depth
        return min(sides) > 1 and max(sides) >= 8
    if depth == 1:
        return False
    if not all(varies):  # the rows add to the side that is not the weight
        return sides[list(varies).index(False)] >= 4
    is_in_line = any(size >= 8 and at[0] == 1 and sorted(at[1:]) == [0, 1] for size, at in axes)
    return is_in_line or (min(sides) >= 4 and max(sides) >= 8)


def _multiplied_out(x: Node) -> Node:
    """Its numbers come in the order of the widest of the result and the operands."""
    nest = x.nests[0].ordered(max(range(3), key=lambda i: x.nests[0].places(i).written()))
    a, b = (shaped.view(arg, nest.view_of(i)) for i, arg in enumerate(x.args, 1))
    to = nest.view_of(0).places(1, 0).merged()
    if x.op == "contract":
        return shaped.scatter(x.width, [(a * b, to)])
    return node("scatter_total", x.width, [a * b], x.blocks, x.value, [to])


def _sliced_early(roots: Sequence[Node]) -> list[Node]:
    """Takes slices before elementwise work and not after it, so that all gates are one pass."""
    nodes = ancestors(roots)
    readers = users(nodes)
    new: dict[Node, Node] = {}

    def is_only_sliced(x: Node) -> bool:
        are_slices = all(y.op == "view" and y.nests[0].strides(1)[-1:] == [1] for y in readers[x])
        return are_slices and sum(y.width for y in readers[x]) <= x.width

    def sliced(x: Node, nest: Nest, depth: int = _DEEPEST_SLICE) -> Node:
        args = []
        for arg in x.args:
            is_private = depth and arg.op in ELEMENTWISE and {*readers[arg]} == {x}
            args.append(sliced(arg, nest, depth - 1) if is_private else shaped.view(new[arg], nest))
        return node(x.op, nest.count, args)

    for x in nodes:
        if x.op == "view" and x.args[0].op in ELEMENTWISE and is_only_sliced(x.args[0]):
            new[x] = sliced(x.args[0], x.nests[0])
        else:
            new[x] = shaped.with_args(x, [new[arg] for arg in x.args])
    return [new[x] for x in roots]


def values_only(effects: Sequence[Node], failures: Block | None = None) -> list[Node]:
    """The effects without the nodes that only steer gradients, and without checks.

    With ``failures``, further effects count there how often each kind of check fails.
    """
    new: dict[Node, Node] = {}
    counts = []
    for x in ancestors(effects):
        args = [new[arg] for arg in x.args]
        new[x] = args[0] if x.op in ("custom", "copy", "check") else shaped.with_args(x, args)
        if x.op == "check" and failures is not None:
            nest = Nest.over([args[1].width], [0], [1], offsets=(int(x.value), 0)).merged()
            failed = apply("eq", args[1], 0)
            counts.append(node("scatter_total", len(ERRORS), [failed], [failures], nests=[nest]))
    return [new[x] for x in effects] + list(dict.fromkeys(counts))


def totals(gradient: Node, target: Block, is_per_row: bool) -> list[Node]:
    """The effects that sum a parameter's gradient over time, without making it for each step.

    Their blocks differ in the row, which means nothing else here, so equal terms stay apart.
    """
    return [
        node(f"{op}_total", gradient.width, args, [target._replace(row=i)], is_per_row, [nest])
        for i, (op, args, nest) in enumerate(_terms(gradient))
    ]


def _terms(x: Node) -> list[tuple[str, Sequence[Node], Nest]]:
    match x.op:
        case "add":
            return [term for arg in x.args for term in _terms(arg)]
        case "contract" | "deposit":
            return [(x.op, x.args, x.nests[0])]
        case "scatter":
            return [(x.op, [arg], nest) for arg, nest in zip(x.args, x.nests, strict=True)]
    return (
        [] if x is const(0, x.width) else [("scatter", [x], Nest.reading([x.width], [1]).merged())]
    )
