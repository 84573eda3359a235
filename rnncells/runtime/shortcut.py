"""The short way to the CPU engine, for built-in layers and cells: all levels in one call.

A streaming step is over in a few microseconds, less than the general route spends on checks and
views. Here the engine does the checking (``csrc/cpu/stack.h``). Whatever it refuses takes the
general route, which repairs it or says what is wrong.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.autograd.function import Function

from rnncells.backends import cpu
from rnncells.backends.walk import Walk
from rnncells.compat import checkpoints
from rnncells.compat.modes import is_any_autocast_enabled
from rnncells.compiler.ir.graph import CACHE_SIZE, Graph
from rnncells.compiler.ir.program import Program
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime import derivatives, floor, fused, routing
from rnncells.runtime.floor.stock import Call, mode_of_graph

Form = Literal["layer", "unroll", "step"]  # a cell's states are (B, H), and its step has no T
Masks = tuple[Tensor | None, Tensor | None, Tensor | None]  # lengths, batch sizes, reset flags
State = Any  # None for zeros, a tensor, or a tuple of two

_PLAIN = (Tensor, torch.nn.Parameter)  # the classes that the engine reads


class _Programs(dict[int, tuple[object, ...]]):
    """The levels' programs, planned when the engine first asks for them."""

    def __init__(self, planned: Callable[[bool, bool], list[Program]]) -> None:
        self.planned = planned

    def __missing__(self, variant: int) -> tuple[object, ...]:
        programs = self.planned(bool(variant & 1), bool(variant & 2))  # many steps, int8
        return self.setdefault(variant, tuple(map(cpu.lowered, programs)))


class Route:
    """All that a module's options decide."""

    def __init__(
        self,
        graphs: Sequence[Graph],
        form: Form,
        reverse: tuple[bool, ...] = (False,),
        batch_first: bool = False,
        takes_autocast: bool = True,
    ) -> None:
        self.takes_autocast = takes_autocast
        if form == "step":  # the output is the first state
            graphs = [dataclasses.replace(graph, outputs=()) for graph in graphs]
        self.graphs, self.form, self.reverse, self.batch_first = graphs, form, reverse, batch_first
        self.turned = tuple(not each for each in reverse)  # the backward pass's directions
        self.weights_per_level = len(reverse) * len(graphs[0].params)
        rest = (len(graphs), reverse, batch_first, get_args(Form).index(form))
        self.inference = (_Programs(functools.partial(_inference, graphs)), *rest)
        self.training = [  # without and with a gradient for the input
            (_Programs(functools.partial(_training, graphs, wants_x)), *rest)
            for wants_x in (False, True)
        ]


def _inference(graphs: Sequence[Graph], hoist: bool, scaled: bool) -> list[Program]:
    return [plan.inference(graph, hoist, scaled) for graph in graphs]


def _training(graphs: Sequence[Graph], wants_x: bool, hoist: bool, scaled: bool) -> list[Program]:
    return [_plans(graph, wants_x or i > 0, None).forward for i, graph in enumerate(graphs)]


@functools.lru_cache(CACHE_SIZE)
def _plans(graph: Graph, wants_x: bool, live: tuple[bool, ...] | None) -> plan.Training:
    flags = (False,) * (len(graph.inputs) - 1)
    return plan.training(graph, (wants_x, *flags, *[True] * len(graph.params)), live)


def registered(own: dict[str, Any], names: Sequence[str]) -> list[Any] | None:
    """The weights from a module's ``__dict__``, if all are its parameters and none is computed."""
    found = own["_parameters"]
    weights = [found[name] for name in names if name in found and name not in own]
    return weights if len(weights) == len(names) else None


def run(
    route: Route,
    x: Any,
    state: State,
    weights: Any,
    names: Sequence[str] | None,
    masks: Masks | None = None,
) -> Any:
    """The output and the final state, or just the state of a step; None if the call is refused.

    ``weights`` is a list, or a module's ``__dict__`` that has them by ``names``. The caller has
    asked ``is_plain_cpu_call``.
    """
    engine = cpu.engine()
    if engine is None:
        return None
    if may_mix := is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
        if not route.takes_autocast or not cpu.multiplies_in(torch.get_autocast_dtype("cpu")):
            return None
        x = _rounded(x)  # only products read it; the state stays as it is
    if is_grad_enabled():
        weights, names = weights if names is None else registered(weights, names), None
        if weights is None:
            return None
        states = () if state is None else state if isinstance(state, tuple) else (state,)
        if not fused.is_inference((*weights, x, *states)):
            return _train(route, x, state, states, weights, masks, may_mix)
    return engine.run_stack(
        route.inference, x, state, weights, names, masks, may_mix, get_num_threads()
    )


def _rounded(x: Any) -> Any:
    return x.bfloat16() if type(x) in _PLAIN and x.dtype == torch.float32 and x.is_cpu else x


def _train(
    route: Route,
    x: Any,
    state: State,
    states: Sequence[Any],
    weights: list[Any],
    masks: Masks | None,
    may_mix: bool,
) -> Any:
    """For batched layers with no frozen weight; the general route spares a frozen one's work."""
    is_packed = masks is not None and masks[1] is not None
    if route.form != "layer" or type(x) not in _PLAIN or x.dim() != 3 - is_packed:
        return None
    for weight in weights:
        if not getattr(weight, "requires_grad", False):
            return None
    # A checkpoint's recomputation has to save the same tensors, even if it is refused here, or
    # its forward pass was: a dispatch mode may watch just one of them.
    if checkpoints.innermost() is not None:
        return None
    arguments = (route.training[x.requires_grad], x, state, weights, None, masks, may_mix)
    found = _Node.apply(route, arguments, *derivatives.steady((x, *states, *weights)))
    return found and (found[0], found[1] if len(found) == 2 else found[1:])


class _Node(Function):
    """Its graphs are those of torch's layers, where any result depends on every operand."""

    @staticmethod
    def forward(ctx: Any, route: Route, arguments: Any, *operands: Tensor) -> Tensors | None:
        found = cpu.engine().run_stack(*arguments, get_num_threads())  # type: ignore[union-attr]
        if found is None:
            return None
        y, state, kept = found
        finals = state if type(state) is tuple else (state,)
        lengths, batch_sizes, ctx.flags = arguments[5] or (None, None, None)
        steps = (kept[0] if batch_sizes is None else batch_sizes).shape[0]
        walk = (steps, finals[0].shape[1], route.turned, route.batch_first, lengths, batch_sizes)
        ctx.route, ctx.turned, ctx.setting = route, Walk(*walk), routing.setting.name
        ctx.set_materialize_grads(False)
        derivatives.save(ctx, operands, *kept)
        return y, *finals

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        operands, kept = tensors[: len(wanted)], tensors[len(wanted) :]
        flags = () if ctx.flags is None else (ctx.flags,)
        if reason := derivatives.needs_plain_loop(grads):
            routing.fall_back(ctx.setting, reason)
            again = functools.partial(_again, ctx.route, ctx.turned.turned(), flags)
            return None, None, *derivatives.plain_gradients(again, operands, ctx.leaves, grads)
        if grads[0] is None and all(g is None for g in grads):
            return (None,) * (2 + len(wanted))
        found = _backward(ctx.route, ctx.turned, flags, operands, kept, grads, wanted[0])
        return None, None, *found


def _split(route: Route, operands: Tensors) -> tuple[Tensor, Tensors, list[Tensors]]:
    """The input, the states if any were given, and each level's weights."""
    count = route.weights_per_level
    first = len(operands) - count * len(route.graphs)
    return (
        operands[0],
        operands[1:first],
        [operands[i : i + count] for i in range(first, len(operands), count)],
    )


def _backward(
    route: Route,
    walk: Walk,
    flags: Tensors,
    operands: Tensors,
    kept: Tensors,
    grads: Sequence[Tensor | None],
    wants_x: bool,
) -> list[Tensor | None]:
    """``kept`` has the lowest level's saved values, then each further level's input and its."""
    x, states, weights = _split(route, operands)
    levels, directions, widths = len(route.graphs), len(walk.reverse), route.graphs[0].states
    g, *seeds = grads
    likes = zip(states or (x,) * len(widths), widths, strict=True)
    firsts = [like.new_empty(levels * directions, walk.batch, width) for like, width in likes]
    found: list[Any] = []
    for level in reversed(range(levels)):
        graph, below = route.graphs[level], kept[2 * level - 1] if level else x
        live = plan.reach(graph, tuple([seed is not None for seed in (g, *seeds)]))[0]
        *leading, width = below.shape
        to_below = [x.new_empty(*leading, directions * width)] if level or wants_x else []
        params, sums = fused.with_sums(weights[level], directions, (True,) * len(graph.params), x)
        initial: Sequence[Tensor | None] = states or (None,) * len(widths)
        arrays = [below, *flags, *initial, kept[2 * level], g, *seeds]
        program = _plans(graph, bool(to_below), live).backward
        cpu.run(program, walk, [*arrays, *to_below, *firsts], params, level * directions)
        g = fused.of_all_directions(to_below[0], below) if to_below else None
        found[:0] = sums
    return [g, *firsts[: len(states)], *found]


def _again(route: Route, walk: Walk, flags: Tensors, operands: Tensors) -> Tensors:
    """The node's results by operations that autograd can derive to any order."""
    x, states, _ = _split(route, operands)
    entries, graph = len(route.graphs) * len(walk.reverse), route.graphs[0]
    zeros = [] if states else [x.new_zeros(entries, walk.batch, width) for width in graph.states]
    mode = mode_of_graph(graph)
    assert mode is not None
    call = Call(mode, walk, floor.resets_of(flags[0], walk) if flags else None)
    return floor.again(call, [x, *zeros, *operands[1:]])
