"""Programs for a graph: one for inference, or a forward and a backward one for training.

A forward program's arrays are ``inputs, initial states, outputs, final states`` and, in
training, ``saved``. A backward program's are ``inputs, initial states, saved``, the gradients of
the outputs and of the final states, and then its results: the gradients of the wanted inputs and
of all initial states. Its parameters are the graph's, then the wanted ones' gradients, which
must start at zero. It walks through time the other way.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rnncells.compiler.ir.checks import ERRORS
from rnncells.compiler.ir.graph import (
    CACHE_SIZE,
    Block,
    Graph,
    Node,
    ancestors,
    const,
    node,
    store,
    substitute,
)
from rnncells.compiler.ir.operations import OPERATIONS, custom_parts, has, where
from rnncells.compiler.ir.program import Array, Program, Stage
from rnncells.compiler.ir.split import Splitter, whole_arrays
from rnncells.compiler.planning import derive, replaying
from rnncells.compiler.planning.schedule import schedule
from rnncells.compiler.planning.sections import sections
from rnncells.compiler.planning.simplify import simplified, values_only, with_fewer_passes


class Training(NamedTuple):
    forward: Program
    backward: Program


def _arrays(kind: str, widths: Iterable[int]) -> list[Array]:
    return [Array(kind, width) for width in widths]  # type: ignore[arg-type]


def _next(x: Node, initial: int, final: int, column: int) -> Node:
    return node("next", x.width, [x], [Block(initial, column), Block(final, column)])


@functools.lru_cache(CACHE_SIZE)
def _prepared(graph: Graph) -> tuple[Graph, Splitter]:
    """The graph in the form that is planned, and its pieces."""
    if graph.is_shaped:
        roots, count = simplified(graph.outputs + graph.updates, graph.params), len(graph.outputs)
        graph = dataclasses.replace(graph, outputs=(*roots[:count],), updates=(*roots[count:],))
    return graph, Splitter(graph)


def _forward(graph: Graph, splitter: Splitter) -> tuple[list[Array], list[Node]]:
    arrays = _arrays("input", graph.inputs) + _arrays("initial", graph.states)
    effects = []
    for output in graph.outputs:
        effects += [store(x, Block(len(arrays), column)) for column, x in splitter.pieces(output)]
        arrays.append(Array("output", output.width))
    for state, update in zip(whole_arrays(graph)[1], graph.updates, strict=True):
        for column, old in splitter.pieces(state):
            new = splitter.piece(update, column, column + old.width)
            effects.append(_next(new, state.blocks[0].array, len(arrays), column))
        arrays.append(Array("final", state.width))
    return arrays, effects


@functools.lru_cache(CACHE_SIZE)
def inference(graph: Graph, hoist: bool = True, scaled: bool = False) -> Program:
    """The forward program that saves nothing. ``hoist=False`` suits a single step.

    ``scaled`` is for int8: each weight gets a vector of row scales, appended to the parameters.
    """
    arrays, effects = _forward(*_prepared(graph))
    params = graph.params
    if scaled:
        dots = [x for x in ancestors(effects) if x.op == "dot"]
        weights = sorted({x.blocks[0].array for x in dots})
        scales = {array: len(params) + i for i, array in enumerate(weights)}
        params += tuple(params[array][:1] for array in weights)
        effects = _with_scales(effects, scales)
    program = _program(graph, arrays, params, effects, hoist)
    return dataclasses.replace(program, ends_early=graph.ends_early)


def _program(
    graph: Graph,
    arrays: Sequence[Array],
    params: tuple[tuple[int, ...], ...],
    effects: Sequence[Node],
    hoist: bool = True,
) -> Program:
    if not graph.is_shaped:
        effects = tuple(_runnable(graph, effects))
        once, before, loop, after = schedule(effects, hoist)
        stages, kept = (once, before, loop, after), effects if hoist else ()
        return Program(tuple(arrays), params, *stages, graph.is_layer, effects=kept)
    checks = any(x.op == "check" for x in ancestors(effects))
    effects = with_fewer_passes(simplified(values_only(effects, Block(len(params))), params))
    params += ((len(ERRORS),),) * checks
    replay = ancestors(x for x in effects if x.op == "replay")
    parts = [*sections([x for x in effects if x.op != "replay"]).values(), replay]
    once, before, loop, after, again = ((Stage("shaped", (*x,)),) if x else () for x in parts)
    stages = once, before, loop, after
    return Program(tuple(arrays), params, *stages, is_shaped=True, replay=again, checks=checks)


def rescheduled(program: Program, hoist: bool, bare: bool = False) -> Program:
    """The same flat program in other sections; see ``schedule``."""
    once, before, loop, after = schedule(program.effects, hoist, bare)
    return dataclasses.replace(
        program, once=once, before=before, loop=loop, after=after, compiled={}
    )


def _runnable(graph: Graph, effects: Sequence[Node]) -> list[Node]:
    """The effects without the nodes that no back end takes."""
    needs_it = graph.is_shaped or any(x.op == "custom" for x in ancestors(effects))
    return values_only(effects) if needs_it else list(effects)


def _with_scales(effects: Sequence[Node], scales: dict[int, int]) -> list[Node]:
    new: dict[Node, Node] = {}
    for x in ancestors(effects):
        new[x] = x.with_args([new[arg] for arg in x.args])
        if x.op == "dot" and not x.blocks[0].transposed:  # int8 has no transposed products
            block = Block(scales[x.blocks[0].array], x.blocks[0].row)
            new[x] *= node("vector", x.width, blocks=[block])
    return [new[x] for x in effects]


@functools.lru_cache(CACHE_SIZE)
def training(
    graph: Graph, wanted: tuple[bool, ...], live: tuple[bool, ...] | None = None
) -> Training:
    """Both programs; ``wanted`` marks the inputs, then the parameters, that need a gradient.

    ``live`` marks the outputs and final states that are given a gradient, as ``reach`` returns it.
    """
    graph, splitter = _prepared(graph)
    arrays, effects = _forward(graph, splitter)
    given = len(graph.inputs) + len(graph.states)
    results = tuple(effects)
    backward, seeds = _backward(graph, splitter, results, wanted, _all_fed(graph))

    large = replaying.large_states(graph)
    replay = replaying.replay_effects(graph, large)
    backward = _runnable(graph, backward + replay)
    saved = derive.choose_saved(
        backward, seeds, replaying.costly_to_recompute(graph, backward, large)
    )
    starts = list(itertools.accumulate((x.width for x in saved), initial=0))
    places = list(zip(saved, starts, strict=False))
    effects += [store(x, Block(len(arrays), column)) for x, column in places]
    loads = {x: node("load", x.width, blocks=[Block(given, column)]) for x, column in places}
    if live is not None:  # a smaller backward pass can use the same saved values
        backward = _runnable(graph, _backward(graph, splitter, results, wanted, live)[0] + replay)
    backward = substitute(backward, replaying.replayed_states(graph, large) | loads)

    tape = Array("saved", starts[-1])
    backward_arrays = (
        *arrays[:given],
        tape,
        *_arrays("input", (x.width for x in graph.outputs)),
        *_arrays("initial", graph.states),
        *_arrays("output", itertools.compress(graph.inputs, wanted)),
        *_arrays("final", graph.states),
    )
    shapes = (*graph.params, *itertools.compress(graph.params, wanted[len(graph.inputs) :]))
    programs = (
        _program(graph, (*arrays, tape), graph.params, effects),
        _program(graph, backward_arrays, shapes, backward),
    )
    return Training(*(dataclasses.replace(program, large=large) for program in programs))


@functools.lru_cache(CACHE_SIZE)
def reach(graph: Graph, fed: tuple[bool, ...]) -> tuple[tuple[bool, ...] | None, tuple[bool, ...]]:
    """Where gradients go if only the outputs and final states marked in ``fed`` have one.

    Gives ``fed``, or None if the backward program for all results will do, and then the inputs,
    states and parameters that are reached.
    """
    flow, first = _flow(graph, fed), len(graph.inputs)
    reached = [False] * first + [*flow.live[len(graph.outputs) :]] + [False] * len(graph.params)
    for x in _differentiated(itertools.compress(graph.outputs + graph.updates, flow.live)):
        if x.op == "load":
            reached[x.blocks[0].array] = True
        elif has(x, "param"):
            reached[first + len(graph.states) + x.blocks[0].array] = True
    return None if flow == _flow(graph, _all_fed(graph)) else fed, tuple(reached)


class _Flow(NamedTuple):
    """Which outputs and new states have a gradient. The others are skipped, as 0 * NaN is NaN."""

    live: tuple[bool, ...]  # at some step
    steady: tuple[bool, ...]  # at every step


def _all_fed(graph: Graph) -> tuple[bool, ...]:
    return (True,) * (len(graph.outputs) + len(graph.states))


def _flow(graph: Graph, fed: tuple[bool, ...]) -> _Flow:
    count = len(graph.outputs)
    live = _settled(graph, fed, operator.or_, through_resets=True)
    if any(fed[:count]):  # a final state's gradient may be zeros that torch.compile filled in
        return _Flow(live, fed[:count] + (False,) * len(graph.states))
    return _Flow(live, _settled(graph, fed, operator.and_, through_resets=False))


def _settled(
    graph: Graph,
    marks: tuple[bool, ...],
    combine: Callable[[bool, bool], bool],
    through_resets: bool,
) -> tuple[bool, ...]:
    """Combines each state's mark with whether a marked result reads it, until nothing changes."""
    count, states = len(graph.outputs), whole_arrays(graph)[1]
    while True:
        roots = itertools.compress(graph.outputs + graph.updates, marks)
        read = _differentiated(roots, through_resets)
        new = (*marks[:count], *map(combine, marks[count:], (h in read for h in states)))
        if new == marks:
            return marks
        marks = new


def _differentiated(roots: Iterable[Node], through_resets: bool = True) -> set[Node]:
    """The values of one step that the roots pass a gradient to."""
    seen: set[Node] = set()
    waiting = list(roots)
    while waiting:
        if (x := waiting.pop()) in seen:
            continue
        seen.add(x)
        if x.op == "where":
            waiting += [arg for arg in x.args[1:] if through_resets or arg.op != "state"]
        elif x.op in ("custom", "check", "gather", "deposit"):
            waiting += custom_parts(x)[0] if x.op == "custom" else x.args[:1]
        elif OPERATIONS[x.op].derivative or has(x, "graph_only"):
            waiting += x.args
    return seen


def _backward(
    graph: Graph,
    splitter: Splitter,
    forward: Sequence[Node],
    wanted: Sequence[bool],
    fed: tuple[bool, ...],
) -> tuple[list[Node], set[Node]]:
    """The backward effects, which still read forward values, and the incoming gradients."""
    flow, seeds = _flow(graph, fed), []
    for x in forward:
        result = x.blocks[-1].array - len(graph.inputs) - len(graph.states)
        # The backward arrays have ``saved`` before the results' gradients, so add 1 to the number.
        block = x.blocks[-1]._replace(array=x.blocks[-1].array + 1)
        seed = node("load" if x.op == "store" else "state", x.width, (), [block])
        if flow.live[result]:
            seeds.append((x.args[0], derive.Gradient(seed, () if flow.steady[result] else (seed,))))
    gradients = derive.backpropagate(seeds)

    def pieces(whole: Node) -> Iterator[tuple[int, Node]]:
        return (
            (i, gradients[x].cleaned() if x in gradients else const(0, x.width))
            for i, x in splitter.pieces(whole)
        )

    inputs, states = whole_arrays(graph)
    first_state = len(inputs) + len(states) + 1 + len(graph.outputs)
    results = itertools.count(first_state + len(states))
    effects = []
    for whole in itertools.compress(inputs, wanted):
        array = next(results)
        effects += [store(g, Block(array, column)) for column, g in pieces(whole)]
    for initial, whole in enumerate(states, first_state):
        array = next(results)
        effects += [_next(g, initial, array, column) for column, g in pieces(whole)]
    trained = itertools.compress(itertools.count(), wanted[len(inputs) :])
    targets = dict(zip(trained, itertools.count(len(graph.params)), strict=False))
    return effects + derive.parameter_effects(gradients, targets), {g.value for _, g in seeds}


@functools.lru_cache(CACHE_SIZE)
def only_multiplied(graph: Graph) -> tuple[bool, ...]:
    """For each input, whether nothing but products reads it."""
    effects = _forward(*_prepared(graph))[1]
    others = [x for x in ancestors(effects) if x.op != "dot"]
    read = {arg.blocks[0].array for x in others for arg in x.args if arg.op == "load"}
    return tuple(i not in read for i in range(len(graph.inputs)))


@functools.lru_cache(CACHE_SIZE)
def with_resets(graph: Graph, to_zero: bool) -> Graph:
    """The graph with one more input, a flag that resets the row's state before the step.

    Unless the state goes ``to_zero``, one further input per state holds its fresh value.
    """
    widths = (*graph.inputs, 1, *(() if to_zero else graph.states))
    loads, states = whole_arrays(Graph(widths, graph.states, graph.params, (), ()))
    flag, *given = loads[len(graph.inputs) :]
    fresh: Sequence[Node | float] = [0.0] * len(states) if to_zero else given
    selected = [where(flag, new, state) for new, state in zip(fresh, states, strict=True)]
    replacements = dict(zip(whole_arrays(graph)[1], selected, strict=True))
    roots = tuple(substitute(graph.outputs + graph.updates, replacements))
    count = len(graph.outputs)
    return dataclasses.replace(graph, inputs=widths, outputs=roots[:count], updates=roots[count:])
