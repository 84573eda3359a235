"""The table of operations: one row for each kind of node, with all that the compiler knows of it.

The set is small because every back end spells each row. ``tracing/`` builds torch's other
operations from these, choosing forms whose gradients agree with torch's at the kinks too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rnncells.compat.modes import has_values
from rnncells.compiler.ir import checks, indexing, shaped
from rnncells.compiler.ir.graph import (
    PER_ROW,
    Graph,
    Node,
    Operand,
    add_all,
    apply,
    node,
    row_sum,
    spread,
    substitute,
)

Trait = Literal[
    "effect",  # it writes to memory and has no value
    "array",  # its blocks address the loop's sequences or states
    "param",  # its blocks address parameters
    "state",  # it reads or sets the state
    "value",  # it uses ``Node.value``
    "varies",  # it is computed for each row and step, even if its arguments are constant
    "whole_row",  # it reads all columns of an argument, so it has a stage of its own, not a map
    "fans_out",  # one column of an argument reaches every column of the result
    "broadcast",  # it repeats a few numbers over rows or columns, so any piece is free to make
    "not_recomputed",  # the backward pass cannot, or should not, compute it again
    "keeps_zeros",  # a zero gradient gives its arguments zeros, even where they are NaN
    "smooth",  # flushing a denormal argument changes it only a little, forward and backward
    "arithmetic",  # it is of moderate size if its arguments are
    "bounded",  # it lies between -1 and 1
    "truth",  # it is 0 or 1
    "graph_only",  # the planner removes it, so no back end sees it
    "shaped",  # only a shaped graph, and its programs, may hold it
    "program_only",  # only the planner makes it, so a stored step may not hold it
]
Derivative = Callable[..., Sequence[Node | None]]


def _leaf_piece(x: Node, start: int, stop: int, splitter: Any) -> Node:
    return node(x.op, stop - start, (), [block.shifted(0, start) for block in x.blocks], x.value)


class Operation(NamedTuple):
    """A row. In its functions ``x`` is the node."""

    arity: int | None  # its arguments in a graph; None for any number
    traits: Set[Trait]
    # The shape rule, which a stored graph's nodes must pass after their arguments are counted.
    fits: Callable[[Node, Graph], bool] = lambda x, graph: True
    # (x, its arguments' values, params, a tensor of the dtype and device to use): it in PyTorch,
    # before any broadcast. None if it addresses an array, whose layout only the caller knows.
    meaning: Callable[[Node, Sequence[Tensor], Sequence[Tensor], Tensor], Tensor] | None = None
    # (gradient, x, *arguments): a gradient or None for each argument. None: no gradient flows.
    derivative: Derivative | None = None
    # The column of x at which each argument starts, if their columns line up. Cuts travel along.
    offsets: Callable[[Node], Iterable[int]] = lambda x: ()
    # (x, start, stop, the ``Splitter``): those columns of x, made from pieces of its arguments.
    piece: Callable[[Node, int, int, Any], Node] = _leaf_piece
    # (x, its arguments' names, its blocks' names): its line in ``print(program)``.
    text: Callable[[Node, list[str], list[str]], str] = lambda x, args, at: _call(x, args)


def has(x: Node, trait: Trait) -> bool:
    return trait in OPERATIONS[x.op].traits


def whole_row_args(x: Node) -> Sequence[Node]:
    """The arguments that must be complete, in all columns, before any column of ``x`` is."""
    return x.factors if x.op == "dot" else x.args if has(x, "whole_row") else ()


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return apply("where", condition, a, b)


def trunc(a: Node) -> Node:
    return where(apply("lt", a, 0), -apply("floor", -a), apply("floor", a))


def _share(g: Node, a: Node, b: Node) -> Node:
    """The gradient of ``maximum(a, b)`` for ``a``: a tie splits it."""
    return where(apply("lt", a, b), 0, where(apply("eq", a, b), g * 0.5, g))


def _mul_derivative(g: Node, y: Node, a: Node, b: Node) -> list[Node | None]:
    return [(g + g) * a, None] if a is b else [g * b, g * a]


def _pow_derivative(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    flat = apply("eq", a, 0) * apply("le", 0, b)
    return [
        where(apply("eq", b, 0), 0, g * (b * apply("pow", a, b - 1))),
        g * where(flat, 0, y * apply("log", a)),
    ]


class Elementwise(NamedTuple):
    """The short form of a row, for an operation on arguments that are as wide as its result."""

    arity: int
    meaning: Callable[..., Tensor]  # of the arguments' values
    derivative: Derivative | None = None
    traits: Set[Trait] = frozenset()

    def in_full(self) -> Operation:
        return Operation(
            self.arity,
            self.traits,
            fits=lambda x, graph: all(arg.width == x.width for arg in x.args),
            meaning=lambda x, args, params, like: self.meaning(*args),
            derivative=self.derivative,
            offsets=lambda x: [0] * self.arity,
            piece=lambda x, i, j, cut: node(x.op, j - i, [cut.piece(a, i, j) for a in x.args]),
        )


_E = Elementwise
_LINEAR: Set[Trait] = {"smooth", "arithmetic", "keeps_zeros"}
_GATE: Set[Trait] = {"smooth", "bounded"}

ELEMENTWISE: dict[str, Elementwise] = {
    "copy": _E(1, torch.Tensor.detach, None, {"smooth", "arithmetic"}),
    "add": _E(2, torch.add, lambda g, y, a, b: [g, g], _LINEAR),
    "sub": _E(2, torch.sub, lambda g, y, a, b: [g, -g], _LINEAR),
    "mul": _E(2, torch.mul, _mul_derivative, {"arithmetic"}),
    "div": _E(2, torch.div, lambda g, y, a, b: [g / b, -(g * (y / b))]),
    "fmod": _E(2, torch.fmod, lambda g, y, a, b: [g, -(g * trunc(a / b))]),
    "neg": _E(1, torch.neg, lambda g, y, a: [-g], _LINEAR),
    "abs": _E(1, torch.abs, lambda g, y, a: [g * (apply("lt", 0, a) - apply("lt", a, 0))]),
    "maximum": _E(2, torch.maximum, lambda g, y, a, b: [_share(g, a, b), _share(g, b, a)]),
    "minimum": _E(2, torch.minimum, lambda g, y, a, b: [_share(g, b, a), _share(g, a, b)]),
    "lt": _E(2, lambda a, b: (a < b).to(a.dtype), None, {"truth"}),
    "le": _E(2, lambda a, b: (a <= b).to(a.dtype), None, {"truth"}),
    "eq": _E(2, lambda a, b: (a == b).to(a.dtype), None, {"truth"}),
    "where": _E(
        3,
        lambda c, a, b: torch.where(c != 0, a, b),
        lambda g, y, c, a, b: [None, where(c, g, 0), where(c, 0, g)],
        {"keeps_zeros"},
    ),
    "floor": _E(1, torch.floor),
    "sqrt": _E(1, torch.sqrt, lambda g, y, a: [g / (y + y)]),
    "exp": _E(1, torch.exp, lambda g, y, a: [g * y]),
    "expm1": _E(1, torch.expm1, lambda g, y, a: [g * (y + 1)]),
    "log": _E(1, torch.log, lambda g, y, a: [g / a]),
    "log1p": _E(1, torch.log1p, lambda g, y, a: [g / (a + 1)]),
    "pow": _E(2, torch.pow, _pow_derivative),
    "sin": _E(1, torch.sin, lambda g, y, a: [g * apply("cos", a)]),
    "cos": _E(1, torch.cos, lambda g, y, a: [-(g * apply("sin", a))]),
    "atan": _E(1, torch.atan, lambda g, y, a: [g / (a * a + 1)]),
    "erf": _E(1, torch.erf, lambda g, y, a: [g * apply("exp", -(a * a)) * (2 / math.pi**0.5)]),
    "sigmoid": _E(1, torch.sigmoid, lambda g, y, a: [apply("sigmoid_grad", g, y)], _GATE),
    "tanh": _E(1, torch.tanh, lambda g, y, a: [apply("tanh_grad", g, y)], _GATE),
    "sigmoid_grad": _E(
        2,
        lambda g, y: g * (1 - y) * y,
        lambda g, y, a, b: [apply("sigmoid_grad", g, b), g * a * (1 - (b + b))],
        {"smooth", "program_only"},
    ),
    "tanh_grad": _E(
        2,
        lambda g, y: g * (1 - y * y),
        lambda g, y, a, b: [apply("tanh_grad", g, b), -(g * a * (b + b))],
        {"smooth", "program_only"},
    ),
}


def _call(x: Node, args: list[str]) -> str:
    return f"{x.op}({', '.join(args)})" + "".join(f" [{nest}]" for nest in x.nests)


def _is_whole_array(x: Node, widths: Sequence[int], first: int) -> bool:
    """Whether ``x`` reads all of one of these arrays, which are numbered from ``first``."""
    array, *corner = x.blocks[0]
    return not any(corner) and 0 <= array - first < len(widths) and x.width == widths[array - first]


def _is_inside_param(x: Node, graph: Graph, results: int, operands: int) -> bool:
    end = x.blocks[0].shifted(results, operands)
    rows, columns = (1, *graph.params[end.array])[-2:]
    return end.row <= rows and end.column <= columns


def _dot(x: Node, args: Sequence[Tensor], params: Sequence[Tensor], like: Tensor) -> Tensor:
    pairs = zip(args, x.blocks, strict=False)
    terms = [arg @ block.matrix(params, x.width, arg.shape[-1]).t() for arg, block in pairs]
    return sum([*terms[1:], *args[len(terms) :]], terms[0])


def _dot_piece(x: Node, start: int, stop: int, splitter: Any) -> Node:
    parts = [(part, x.blocks[0].shifted(start, at)) for at, part in splitter.pieces(x.args[0])]
    return add_all([node("dot", stop - start, [part], [block]) for part, block in parts])


def _dot_text(x: Node, args: list[str], at: list[str]) -> str:
    terms = [f"{args[i]} @ {at[i]}" + ".T" * (not b.transposed) for i, b in enumerate(x.blocks)]
    return " + ".join(terms + args[len(terms) :])


def _cat_piece(x: Node, start: int, stop: int, splitter: Any) -> Node:
    """A piece never spans two arguments, since there is a cut wherever they meet."""
    starts = zip(x.args, OPERATIONS["cat"].offsets(x), strict=False)
    arg, at = next((arg, at) for arg, at in starts if start < at + arg.width)
    return splitter.piece(arg, start - at, stop - at)


def _outer(x: Node, args: Sequence[Tensor], params: Sequence[Tensor], like: Tensor) -> Tensor:
    left, right = (arg.flatten(0, 1) for arg in args)
    return x.blocks[0].matrix(params, left.shape[1], x.width).add_(left.t() @ right)


def _nests_fit(x: Node, graph: Graph) -> bool:
    """Whether the nests stay inside their values, and in the form that ``shaped.py`` gives them."""
    groups = [[arg] for arg in x.args] if x.op == "scatter" else [list(x.args)]
    for args, nest in zip(groups, x.nests, strict=True):
        widths = [y.width for y in (x, *args)]
        if {len(nest.offsets), *(len(axis.strides) for axis in nest.axes)} != {len(widths)}:
            return False
        spans = zip(map(nest.span, range(len(widths))), widths, strict=True)
        if any(low < 0 or high >= width for (low, high), width in spans):
            return False
        if nest.count > math.prod(widths):
            return False
    return shaped.is_in_form(x)


def _transposed(g: Node, y: Node, *args: Node) -> list[Node]:
    """The gradients of a view or a scatter: each number goes back the way that it came."""
    return [
        shaped.scatter(x.width, [(g, nest.places(1, 0))])
        for x, nest in zip(args, y.nests, strict=True)
    ]


def _largest_derivative(g: Node, y: Node, a: Node) -> list[Node]:
    """Ties share the gradient."""
    back = y.nests[0].places(1, 0)
    is_top = apply("eq", a, shaped.view(y, back))
    return [shaped.view(g / shaped.scatter(y.width, [(is_top, y.nests[0])]), back) * is_top]


def _contract_derivative(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    return [
        shaped.contract(a.width, g, b, y.nests[0].places(1, 0, 2)),
        shaped.contract(b.width, g, a, y.nests[0].places(2, 0, 1)),
    ]


def _lookup_derivative(g: Node, y: Node, a: Node, index: Node) -> list[Node | None]:
    opposite = "deposit" if y.op == "gather" else "gather"
    return [shaped.lookup(opposite, a.width, g, index, y.nests[0].places(1, 0, 2)), None]


def custom_parts(x: Node) -> tuple[Sequence[Node], Sequence[Node]]:
    """A custom node's inputs, and the gradient of each in terms of ``incoming(x)``."""
    count = len(x.args) // 2
    return x.args[1 : 1 + count], x.args[1 + count :]


def incoming(x: Node) -> Node:
    return node("incoming", x.width, value=x.value)


def _custom_derivative(g: Node, y: Node, *args: Node) -> list[Node | None]:
    gradients = substitute(custom_parts(y)[1], {incoming(y): g})
    return [None, *gradients, *[None] * len(gradients)]


def _custom_fits(x: Node, graph: Graph) -> bool:
    inputs, gradients = ([y.width for y in part] for part in custom_parts(x))
    is_elementwise = all(arg.width == x.width for arg in x.args)
    is_whole = len(x.args) % 2 == 1 and x.args[0].width == x.width and inputs == gradients
    return is_whole and (is_elementwise or graph.is_shaped)


def _checked(x: Node, args: Sequence[Tensor], params: Sequence[Tensor], like: Tensor) -> Tensor:
    if has_values(args[1]) and not args[1].all():
        raise checks.ERRORS[int(x.value)]
    return args[0]


def _whole_param(x: Node, args: Sequence[Tensor], params: Sequence[Tensor], like: Tensor) -> Tensor:
    return params[x.blocks[0].array].flatten(int(x.op == "fixed"))


def _is_whole_param(x: Node, graph: Graph) -> bool:
    array, *corner = x.blocks[0]
    shape = graph.params[array]
    is_right = shape == (PER_ROW, x.width) if x.op == "fixed" else math.prod(shape) == x.width
    return is_right and not any(corner)


def _with_nests(
    arity: int | None, meaning: Callable[..., Tensor], derivative: Derivative, *traits: Trait
) -> Operation:
    return Operation(
        arity,
        {"shaped", *traits},
        _nests_fit,
        lambda x, args, params, like: meaning(x, args),
        derivative,
    )


def _total_of(op: str) -> Operation:
    """The effect that adds such a node to a gradient: over steps, and over rows unless per row."""

    def add(x: Node, args: Sequence[Tensor], params: Sequence[Tensor], like: Tensor) -> Tensor:
        target = params[x.blocks[0].array]
        kept = int(x.value)
        if op == "scatter":
            total = indexing.scatter(x, [args[0].sum(0 if kept else (0, 1))])
        else:
            total = getattr(indexing, op)(x, args, kept)
        return target.add_(total.view(target.shape))

    return Operation(
        None,
        {"shaped", "param", "value", *_EFFECT},
        meaning=add,
        text=lambda x, args, at: f"{at[0]} += {_call(x, args)}",
    )


_EFFECT: Set[Trait] = {"effect", "program_only", "varies", "smooth"}

OPERATIONS: dict[str, Operation] = {
    **{name: row.in_full() for name, row in ELEMENTWISE.items()},
    "const": Operation(  # ``value`` in every column
        0,
        {"value", "broadcast"},
        meaning=lambda x, args, params, like: like.new_full((), x.value),
        text=lambda x, args, at: repr(x.value),
    ),
    "load": Operation(  # columns of a sequence, at the current step
        0,
        {"array", "varies", "smooth"},
        fits=lambda x, graph: _is_whole_array(x, graph.inputs, 0),
        text=lambda x, args, at: at[0],
    ),
    "state": Operation(  # columns of a state, as the previous step left them
        0,
        {"array", "state", "varies", "not_recomputed", "smooth"},
        fits=lambda x, graph: _is_whole_array(x, graph.states, len(graph.inputs)),
        text=lambda x, args, at: at[0],
    ),
    "vector": Operation(  # columns of one row of a parameter
        0,
        {"param", "broadcast", "smooth"},
        fits=lambda x, graph: not x.blocks[0].transposed and _is_inside_param(x, graph, 1, x.width),
        meaning=lambda x, args, params, like: x.blocks[0].vector(params, x.width),
        text=lambda x, args, at: at[0],
    ),
    "dot": Operation(  # args[0] times a weight; in a program, a sum of these and maybe an addend
        1,
        {"param", "varies", "whole_row", "fans_out", "not_recomputed", "smooth"},
        fits=lambda x, graph: _is_inside_param(x, graph, x.width, x.args[0].width),
        meaning=_dot,
        derivative=lambda g, y, a: [node("dot", a.width, [g], [y.blocks[0].flipped()])],
        piece=_dot_piece,
        text=_dot_text,
    ),
    "sum": Operation(  # the sum along its argument's row
        1,
        {"varies", "whole_row", "not_recomputed", "keeps_zeros", "smooth"},
        fits=lambda x, graph: x.width == 1,
        meaning=lambda x, args, params, like: args[0].sum(-1, keepdim=True),
        derivative=lambda g, y, a: [spread(g, a.width)],
        piece=lambda x, i, j, cut: add_all([row_sum(part) for _, part in cut.pieces(x.args[0])]),
    ),
    "spread": Operation(  # its width-1 argument, repeated
        1,
        {"fans_out", "broadcast", *_LINEAR},
        fits=lambda x, graph: x.args[0].width == 1,
        meaning=lambda x, args, params, like: args[0],
        derivative=lambda g, y, a: [-row_sum(g.args[0]) if g.op == "neg" else row_sum(g)],
        piece=lambda x, i, j, cut: spread(cut.piece(x.args[0], 0, 1), j - i),
    ),
    "slice": Operation(  # columns of its argument, from ``value`` on
        1,
        {"value", "graph_only"},
        fits=lambda x, graph: x.value.is_integer() and 0 <= x.value <= x.args[0].width - x.width,
        meaning=lambda x, args, params, like: args[0].narrow(-1, int(x.value), x.width),
        offsets=lambda x: [-int(x.value)],
        piece=lambda x, i, j, cut: cut.piece(x.args[0], int(x.value) + i, int(x.value) + j),
    ),
    "cat": Operation(  # its arguments side by side
        None,
        {"graph_only"},
        fits=lambda x, graph: sum(arg.width for arg in x.args) == x.width,
        meaning=lambda x, args, params, like: torch.cat(list(args), -1),
        offsets=lambda x: itertools.accumulate((arg.width for arg in x.args[:-1]), initial=0),
        piece=_cat_piece,
    ),
    "custom": Operation(  # ``args[0]``, with the gradients of ``custom_parts``; ``value`` names it
        None,
        {"value", "graph_only"},
        fits=_custom_fits,
        meaning=lambda x, args, params, like: args[0],
        derivative=_custom_derivative,
        offsets=lambda x: [0] * len(x.args),
        piece=lambda x, i, j, cut: node(
            x.op, j - i, [cut.piece(a, i, j) for a in x.args], value=x.value
        ),
    ),
    # The gradient of the custom node that has the same ``value``.
    "incoming": Operation(0, {"value", "broadcast", "graph_only"}),
    "check": Operation(  # ``args[0]``; a zero in ``args[1]`` raises the error that ``value`` names
        2,
        {"shaped", "value", "graph_only", "keeps_zeros"},
        fits=lambda x, graph: x.value in range(len(checks.ERRORS)) and x.args[0].width == x.width,
        meaning=_checked,
        derivative=lambda g, y, a, ok: [g, None],
    ),
    "count": Operation(  # 0, 1, 2 and so on
        0,
        {"shaped"},
        meaning=lambda x, args, params, like: torch.arange(x.width, device=like.device).to(like),
    ),
    # All of a parameter; and all of this row's part of one that has a part for each row.
    "param": Operation(
        0, {"shaped", "param"}, _is_whole_param, _whole_param, text=lambda x, args, at: at[0]
    ),
    "fixed": Operation(
        0,
        {"shaped", "param", "varies"},
        _is_whole_param,
        _whole_param,
        text=lambda x, args, at: at[0],
    ),
    # ``shaped.py`` says what these do.
    "view": _with_nests(1, indexing.view, _transposed, "keeps_zeros"),
    "scatter": _with_nests(None, indexing.scatter, _transposed, "keeps_zeros"),
    "largest": _with_nests(1, indexing.largest, _largest_derivative),
    "contract": _with_nests(2, indexing.contract, _contract_derivative),
    "gather": _with_nests(2, indexing.gather, _lookup_derivative, "keeps_zeros"),
    "deposit": _with_nests(2, indexing.deposit, _lookup_derivative, "keeps_zeros"),
    **{f"{op}_total": _total_of(op) for op in ("scatter", "contract", "deposit")},
    # A state of the forward pass that was not saved, and the effect that gives its next value.
    "replayed": Operation(0, {"shaped", "array", "varies", "program_only"}),
    "replay": Operation(
        1, {"shaped", "array", *_EFFECT}, text=lambda x, args, at: f"{at[0]} <- {args[0]}"
    ),
    # Writes its argument to a sequence.
    "store": Operation(1, {"array", *_EFFECT}, text=lambda x, args, at: f"{at[0]} <- {args[0]}"),
    "next": Operation(  # sets the state ``blocks[0]``; after the last step, writes ``blocks[1]``
        1, {"array", "state", *_EFFECT}, text=lambda x, args, at: f"{at[0]} <- {args[0]}"
    ),
    "total": Operation(  # adds its argument, summed over steps and rows, to a parameter's row
        1,
        {"param", *_EFFECT},
        meaning=lambda x, args, ps, like: x.blocks[0].vector(ps, x.width).add_(args[0].sum((0, 1))),
        text=lambda x, args, at: f"{at[0]} += {_call(x, args)}",
    ),
    "outer": Operation(  # adds ``args[0].T @ args[1]``, over steps and rows, to a parameter's block
        2,
        {"param", "whole_row", *_EFFECT},
        meaning=_outer,
        text=lambda x, args, at: f"{at[0]} += {_call(x, args)}",
    ),
}
WITH_NESTS = frozenset(name for name, row in OPERATIONS.items() if row.fits is _nests_fit)
