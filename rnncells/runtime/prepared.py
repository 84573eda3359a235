"""Loops on the CPU engine whose tensors have the caller's own shapes, planned once for all calls.

A view or an allocation in Python takes as long as a short loop runs. So the engine checks each
tensor and makes each result itself (``csrc/cpu/prepared.h``), from a table of *places*: where each
of a program's arrays and parameters comes from. It takes float32 and float64, and nothing packed.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from rnncells.backends import cpu
from rnncells.backends.cpu import recycle, shaped
from rnncells.backends.walk import Walk
from rnncells.compiler.ir import checks
from rnncells.compiler.ir.graph import CACHE_SIZE, Graph
from rnncells.compiler.ir.program import Program
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import Shapes, Tensors, feature_rows
from rnncells.runtime.profiling import BACKWARD, FORWARD, labelled

Marks = tuple[bool, ...]

# An array's place is (source, layout, feature shape), and its source is a given tensor's number or
# _NEW. A parameter's place is such a number, or the complement of one for zeros like that tensor.
_NEW = -1
_AS_IT_IS, _SEQUENCE, _STATE = -2, -1, 0  # a layout n above these is a layer's state, (n, B, H)


class _Pass(NamedTuple):
    """One entry into the engine."""

    program: Program
    places: tuple[
        Any, Any, int, bool
    ]  # of arrays and parameters; ``first``; whether it is backward
    halved: Sequence[int] = ()  # the new tensors that hold a gradient from each of two directions


class Prepared:
    """A loop's graphs, with the feature shapes of its inputs, states and outputs.

    Sequences are ``(T, B, ...)`` or batch-first, and states ``(B, ...)``. The operands, results and
    gradients are in the order of ``fused.Loop``.
    """

    def __init__(
        self,
        graphs: Sequence[Graph],
        shapes: Sequence[Shapes],
        directions: int = 1,
        entries: int = 0,
    ) -> None:
        """With ``entries`` it is a layer, whose states have a leading axis of that size."""
        self.graph, self._above = graphs[0], tuple(graphs[1:])
        self._inputs, self._states, self._outputs = shapes
        self._directions, self._state_layout = directions, entries or _STATE
        self._forward = functools.cache(self._forward_pass)
        self._backward = functools.cache(self._backward_passes)

    def forward(self, walk: Walk, operands: Sequence[Any], wanted: Marks | None) -> Any:
        """As ``fused.forward`` for one level and direction, or None if the engine refuses."""
        step, given, x = self._forward(wanted, walk.steps > 1), [*operands], operands[0]
        program = step.program
        if wanted is not None:
            shape = (walk.steps, walk.batch, program.arrays[-1].width)
            saved = recycle.empty(
                program.saved_shape(*shape[:2]) if program.is_shaped else shape, x
            )
            given.append(saved)
        if program.checks:
            given.append(x.new_zeros(program.params[-1]))
        if (results := labelled(FORWARD, _enter)(step, walk, given)) is None:
            return None
        if program.checks:
            checks.raise_first(given[-1].tolist())
        return results if wanted is None else [*results, saved]

    def backward(
        self, walk: Walk, operands: Tensors, kept: Tensors, grads: Any, wanted: Marks, fed: Marks
    ) -> Sequence[Tensor]:
        """As ``fused.backward``, with a None at the end. ``fed`` marks the given gradients."""
        passes, arrange = self._backward(wanted, fed, len(operands))
        known = [*operands, *kept, *grads, None]
        for step in passes:
            if (made := labelled(BACKWARD, _enter)(step, walk, known)) is None:
                raise cpu.misfit(known)
            for i in step.halved:
                made[i] = torch.add(*made[i].chunk(2, -1))
            known += made
        return arrange(known)

    def as_rows(self, operands: Tensors) -> list[Tensor]:
        """The operands as the graph takes them."""
        if self._state_layout != _STATE:
            return list(operands)
        inputs, states = len(self._inputs), len(self._inputs) + len(self._states)
        rows = [*operands[:inputs], *(h.unsqueeze(0) for h in operands[inputs:states])]
        return [*(feature_rows(x, 2) for x in rows), *operands[states:]]

    def as_given(self, results: Tensors) -> list[Tensor]:
        """The graph's results in the caller's shapes."""
        if self._state_layout != _STATE:
            return list(results)
        pairs = zip(results, (*self._outputs, *self._states), strict=True)
        found, count = [y.reshape((*y.shape[:2], *shape)) for y, shape in pairs], len(self._outputs)
        return [*found[:count], *(h.squeeze(0) for h in found[count:])]

    def _forward_pass(self, wanted: Marks | None, is_long: bool) -> _Pass:
        graph, numbers = self.graph, itertools.count()
        is_training = wanted is not None
        program = (
            plan.training(graph, wanted, None).forward
            if is_training
            else plan.inference(graph, is_long)
        )
        arrays = [(next(numbers), _SEQUENCE, shape) for shape in self._inputs]
        arrays += [(next(numbers), self._state_layout, shape) for shape in self._states]
        params = [next(numbers) for _ in graph.params]
        arrays += [(_NEW, _SEQUENCE, shape) for shape in self._outputs]
        arrays += [(_NEW, self._state_layout, shape) for shape in self._states]
        arrays += [(next(numbers), _AS_IT_IS, ())] if is_training else []
        params += [next(numbers)] if program.checks else []
        return _Pass(program, (tuple(arrays), tuple(params), 0, False))

    def _backward_passes(
        self, wanted: Marks, fed: Marks, count: int
    ) -> tuple[list[_Pass], Callable[[Any], Any]]:
        """A pass for each level, and what picks the gradients from all tensors that are then known.

        They are numbered: ``count`` operands, what was kept, the gradients, None, and the new ones.
        """
        graph, directions, layout = self.graph, self._directions, self._state_layout
        inputs, each = len(graph.inputs), len(graph.params)
        weights = count - each * directions * (1 + len(self._above))  # where they start
        grads = count + 1 + 2 * len(self._above)
        finals, none = grads + len(graph.outputs), grads + len(fed)
        states = range(inputs, weights) or [none] * len(graph.states)  # zeros may be left out
        numbers, passes = itertools.count(none + 1), []
        to_outputs = list(range(grads, finals))
        to_states: list[int] = []
        to_params: list[int] = []
        for level, program, widths in backward_programs(graph, self._above, wanted, fed):
            if not any(program.stages()):  # no gradient reaches any operand
                return [], tuple
            shapes = (self._outputs[0], *self._inputs[1:]) if level else self._inputs
            below = [count + 2 * level - 1 if level else 0, *range(1, inputs)]
            made = [shapes[i] if directions == 1 else (directions * n,) for i, n in widths]
            arrays = [
                *_placed(below, _SEQUENCE, shapes),
                *_placed(states, layout, self._states),
                (count + 2 * level, _AS_IT_IS, ()),
                *_placed(to_outputs, _SEQUENCE, self._outputs),
                *_placed(range(finals, none), layout, self._states),
                *_placed([_NEW] * len(made), _SEQUENCE, made),
                *_placed(to_states or [_NEW] * len(graph.states), layout, self._states),
            ]
            to_outputs = [next(numbers) for _ in made]
            to_states = to_states or [next(numbers) for _ in graph.states]
            params: list[int] = []
            for group in range(level * directions, (level + 1) * directions):
                own = range(weights + group * each, weights + (group + 1) * each)
                params += [*own, *(~i for i in itertools.compress(own, wanted[inputs:]))]
            to_params[:0] = [next(numbers) for i in params if i < 0]
            places = tuple(arrays), tuple(params), level * directions, True
            passes.append(_Pass(program, places, range(len(made) * (directions - 1))))
        order = [*to_outputs, *to_states[: weights - inputs], *to_params]
        return passes, operator.itemgetter(*order, none)  # None makes it a tuple even for one


def of_rows(graphs: Sequence[Graph], directions: int) -> Prepared:
    """For tensors as the graphs take them: with one feature axis, and states ``(L * D, B, H)``."""
    first, *others = graphs[0].inputs  # the others, such as resets, differ by direction
    outputs = [directions * y.width for y in graphs[0].outputs]
    widths = [first, *(directions * width for width in others)], graphs[0].states, outputs
    shapes = [tuple((width,) for width in group) for group in widths]
    return Prepared(graphs, shapes, directions, len(graphs) * directions)


def _is_plain(x: Any) -> bool:
    """Whether a contiguous copy means the same, and the engine could read that."""
    is_tensor = type(x) in (Tensor, torch.nn.Parameter)
    return is_tensor and x.is_cpu and x.layout == torch.strided and not x.is_nested


def _placed(sources: Sequence[int], layout: int, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [(source, layout, shape) for source, shape in zip(sources, shapes, strict=True)]


def _enter(step: _Pass, walk: Walk, given: list[Any]) -> Any:
    """The new tensors, or None. If the engine refuses, ``given`` gets contiguous copies."""
    engine: Any = cpu.engine()
    if step.program.is_shaped:
        lowered, division = shaped.divided(engine, step.program, walk, given[0].itemsize)
    else:
        lowered, division = cpu.lowered(step.program), None
    made = engine.run_prepared(lowered, division, step.places, walk, given, get_num_threads())
    if made is None and (step.program.is_backward or all(map(_is_plain, given))):
        given[:] = cpu.readable(given)
        made = engine.run_prepared(lowered, division, step.places, walk, given, get_num_threads())
    return made


@functools.lru_cache(CACHE_SIZE)
def backward_programs(
    graph: Graph, above: tuple[Graph, ...], wanted: Marks, fed: Marks
) -> list[tuple[int, Program, list[tuple[int, int]]]]:
    """From the top down: each level, its program, and the number and width of its wanted inputs.

    ``fed`` marks the results that have a gradient.
    """
    found = []
    for level, own in enumerate((graph, *above)):
        marks = wanted_at(level, wanted)
        live = plan.reach(own, fed if level == len(above) else (True, *fed[1:]))[0]
        inputs = list(itertools.compress(enumerate(own.inputs), marks))
        found.append((level, plan.training(own, marks, live).backward, inputs))
    return found[::-1]


def wanted_at(level: int, wanted: Marks) -> Marks:
    """A level above the first always needs its input's gradient, for the level below."""
    return (True, *wanted[1:]) if level else wanted
