"""Programs for a single step, whose states are inputs and results like any other.

With no loop to carry anything through, the derivative of such a step is again such a step. It reads
only the tape and the results' gradients. It does not compute the parameters' gradients, but gives
a row of their *operands*, so that the rows of many steps can go into one product.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rnncells.compiler.ir.graph import (
    CACHE_SIZE,
    Block,
    Graph,
    Node,
    ancestors,
    cat,
    const,
    node,
    store,
    substitute,
)
from rnncells.compiler.ir.operations import has
from rnncells.compiler.ir.program import Array, Program
from rnncells.compiler.ir.split import Splitter
from rnncells.compiler.planning import derive
from rnncells.compiler.planning.schedule import schedule

Pieces = tuple[Node, ...]  # the values that lie side by side in one array
Shapes = tuple[tuple[int, ...], ...]


class Single(NamedTuple):
    """A step whose values are cut into pieces. Its loads number the ``inputs``."""

    inputs: tuple[int, ...]  # widths
    params: Shapes
    results: tuple[Pieces, ...]

    def widths(self) -> tuple[int, ...]:
        return tuple(map(_width, self.results))

    def params_read(self) -> list[int]:
        nodes = ancestors(itertools.chain(*self.results))
        return sorted({x.blocks[0].array for x in nodes if has(x, "param")})

    def graph(self) -> Graph:
        """For ``evaluate.step``."""
        return Graph(self.inputs, (), self.params, tuple(map(cat, self.results)), ())

    def program(self) -> Program:
        """Its arrays are the inputs and then the results."""
        effects = [
            store(x, Block(array, column))
            for array, pieces in enumerate(self.results, len(self.inputs))
            for column, x in _placed(pieces)
        ]
        arrays = [Array("input", n) for n in self.inputs]
        arrays += [Array("output", n) for n in self.widths()]
        return _program(arrays, self.params, effects, False)


class Derivative(NamedTuple):
    """Its nodes read the tape as array 0, and the gradient of result ``i`` as array ``1 + i``."""

    inputs: list[Pieces | None]  # the gradient of each input; None if none reaches it
    operands: Pieces
    sums: Sums | None  # None if no gradient reaches a trained parameter


class Sums(NamedTuple):
    """How rows of operands add up to the gradients of parameters."""

    trained: tuple[int, ...]  # the numbers of those parameters
    program: Program  # its array is the operands, and its parameters are the gradients


def stacked(levels: Sequence[Graph]) -> Single:
    """One step of all levels, each with the output of the one below as its input.

    Its inputs are x and then each state of every level: all ``h``, then all ``c``. Its results are
    the top level's outputs, if it has any, and the new states in the same order.
    """
    lowest, count = levels[0], len(levels)
    widths = (*lowest.inputs, *(width for width in lowest.states for _ in levels))
    below, updates = [_load(0, 0, widths[0])], []
    for level, graph in enumerate(levels):
        new: dict[Node, Node] = {}
        for x in ancestors(graph.outputs + graph.updates):
            if x.op == "load":
                new[x] = below[0]
            elif x.op == "state":
                new[x] = _load(1 + (x.blocks[0].array - 1) * count + level, 0, x.width)
            else:
                blocks = [b._replace(array=b.array + level * len(graph.params)) for b in x.blocks]
                new[x] = node(x.op, x.width, [new[arg] for arg in x.args], blocks, x.value)
        below = [new[y] for y in graph.outputs]
        updates.append([new[h] for h in graph.updates])
    results = (*below, *itertools.chain(*zip(*updates, strict=True)))
    params = tuple(shape for graph in levels for shape in graph.params)
    splitter = Splitter(Graph(widths, (), params, results, ()))
    return Single(widths, params, tuple(tuple(x for _, x in splitter.pieces(y)) for y in results))


def with_tape(step: Single) -> Single:
    """The step with one more result, which holds all that its derivatives read but parameters.

    The inputs are copied to it too, so the caller may change them afterwards.
    """
    seeds, gradients = _backpropagated(step, [True] * len(step.results))
    loads = [x for x in ancestors(itertools.chain(*step.results)) if x.op == "load"]
    backward = [gradients[x].value for x in loads if x in gradients]
    backward += derive.parameter_effects(gradients, {i: i for i in range(len(step.params))})
    tape = tuple(dict.fromkeys([*loads, *derive.choose_saved(backward, seeds)]))
    return step._replace(results=(*step.results, tape or (const(0, 1),)))


def derivative(step: Single, fed: Sequence[bool], trained: Sequence[bool]) -> Derivative:
    """``step`` has a tape. ``fed`` marks its results that have a gradient, the tape included."""
    seeds, gradients = _backpropagated(step, fed)
    moved = {x: _load(0, column, x.width) for column, x in _placed(step.results[-1])}
    for x in seeds:
        array, column, *_ = x.blocks[0]
        moved[x] = _load(1 + array - len(step.inputs), column, x.width)
    inputs = [_gradient_of(i, width, gradients) for i, width in enumerate(step.inputs)]
    targets = {i: i for i, is_trained in enumerate(trained) if is_trained}
    effects = sorted(derive.parameter_effects(gradients, targets), key=lambda x: x.blocks)
    operands = tuple(dict.fromkeys(arg for x in effects for arg in x.args))
    in_row = {x: _load(0, column, x.width) for column, x in _placed(operands)}
    adding = tuple(x.with_args([in_row[arg] for arg in x.args]) for x in effects)
    return Derivative(
        [pieces and tuple(substitute(pieces, moved)) for pieces in inputs],
        tuple(substitute(operands, moved)),
        _sums(adding, _width(operands), step.params) if adding else None,
    )


@functools.lru_cache(CACHE_SIZE)
def _sums(effects: tuple[Node, ...], width: int, params: Shapes) -> Sums:
    """Cached, so that derivatives with the same layout of operands share one product."""
    trained = tuple(sorted({x.blocks[0].array for x in effects}))
    renumbered = [
        node(x.op, x.width, x.args, [x.blocks[0]._replace(array=trained.index(x.blocks[0].array))])
        for x in effects
    ]
    shapes = tuple(params[i] for i in trained)
    return Sums(trained, _program([Array("input", width)], shapes, renumbered, True))


def _program(arrays: list[Array], params: Shapes, effects: list[Node], hoist: bool) -> Program:
    once, before, loop, after = schedule(effects, hoist)
    return Program(tuple(arrays), params, once, before, loop, after)


def _backpropagated(
    step: Single, fed: Sequence[bool]
) -> tuple[set[Node], dict[Node, derive.Gradient]]:
    """The loads of the results' gradients, which follow the inputs, and each value's gradient."""
    seeds = [
        (x, derive.Gradient(_load(array, column, x.width)))
        for array, pieces in itertools.compress(enumerate(step.results, len(step.inputs)), fed)
        for column, x in _placed(pieces)
    ]
    return {seed.value for _, seed in seeds}, derive.backpropagate(seeds)


def _gradient_of(array: int, width: int, gradients: dict[Node, derive.Gradient]) -> Pieces | None:
    """With zeros in the columns that no gradient reaches."""
    loads = [x for x in gradients if x.op == "load" and x.blocks[0].array == array]
    pieces, end = [], 0
    for x in sorted(loads, key=lambda x: x.blocks):
        pieces += [const(0, x.blocks[0].column - end), gradients[x].value]
        end = x.blocks[0].column + x.width
    return tuple(x for x in (*pieces, const(0, width - end)) if x.width) if loads else None


def _load(array: int, column: int, width: int) -> Node:
    return node("load", width, blocks=[Block(array, column)])


def _width(pieces: Iterable[Node]) -> int:
    return sum(x.width for x in pieces)


def _placed(pieces: Pieces) -> Iterator[tuple[int, Node]]:
    """Each piece with the column at which it starts."""
    return zip(itertools.accumulate((x.width for x in pieces), initial=0), pieces, strict=False)
