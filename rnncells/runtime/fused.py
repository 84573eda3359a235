"""A graph's loop on a back end: the result tensors, the backward pass and its autograd node."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnncells.backends import cpu
from rnncells.backends.cpu import recycle
from rnncells.backends.int8 import Int8Weight
from rnncells.backends.precision import precise, without_autocast
from rnncells.backends.walk import Walk
from rnncells.compiler.ir import evaluate
from rnncells.compiler.ir.graph import Graph
from rnncells.compiler.ir.program import Array, Program
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime import derivatives, floor, reference, routing
from rnncells.runtime.dtypes import cast, cast_each

Live = Sequence[bool] | None  # as for plan.training


class Loop(NamedTuple):
    """Its operands are the inputs, the initial states, and each direction's parameters.

    Its results are the outputs and the final states; ``interpreter.run`` gives the shapes.
    """

    graph: Graph
    walk: Walk
    setting: str  # as given to use_backend
    backend: str | None  # None allocates results and leaves them empty, for fake tensors
    wanted: tuple[bool, ...] | None = None  # as for plan.training; None in inference

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        inputs, states = len(self.graph.inputs), len(self.graph.states)
        rest = list(operands[inputs:])
        return list(operands[:inputs]), rest[:states], rest[states:]

    def for_gradients(self, needed: Sequence[bool]) -> Loop:
        """The loop that can give a gradient to each operand marked in ``needed``."""
        inputs, _, params = self.split(needed)
        count = len(self.graph.params)
        wanted = (*inputs, *map(operator.or_, params[:count], params[-count:]))
        return Loop(*self[:-1], wanted) if any(needed) else self

    def result_dtypes(self, operands: Tensors) -> tuple[torch.dtype, ...]:
        """The first operand has the products' dtype. Others may be float32 beside 16 bits."""
        dtype = precise(operands[0].dtype) if self.graph.float_outputs else operands[0].dtype
        return (dtype,) * len(self.graph.outputs) + tuple(h.dtype for h in self.split(operands)[1])


def run(loop: Loop, operands: Tensors) -> Tensors:
    """The loop's results, tied into autograd if any operand needs that."""
    if torch.is_grad_enabled():
        loop = loop.for_gradients([x.requires_grad for x in operands])
    if loop.wanted is None:
        return forward(loop, operands)
    return _Node.apply(loop, *derivatives.steady(operands))


def run_int8(loop: Loop, operands: Tensors) -> Tensors:
    """As ``run`` with some int8 weights, which the engine multiplies as they are if it can."""
    if loop.backend == "cpu" and is_inference(operands):
        inputs, states, params = loop.split(operands)
        program = plan.inference(loop.graph, loop.walk.steps > 1, scaled=True)
        given = [x if x.stride(-1) == 1 else x.contiguous() for x in inputs + states]
        made = program.arrays[len(given) :]
        results = [_allocate(array, loop, given[0], given[0].dtype) for array in made]
        if cpu.attempt(program, loop.walk, given + results, params):
            return results
    return run(loop, [x.dequantize() if type(x) is Int8Weight else x for x in operands])


def is_inference(tensors: Sequence[Any]) -> bool:
    """Whether no gradient is wanted. Anything but a tensor makes it false."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", True):
                return False
    return True


def forward(loop: Loop, operands: Tensors) -> list[Tensor]:
    """The results, followed in training by the saved values."""
    inputs, states, params = loop.split(operands)
    dtypes = loop.result_dtypes(operands)
    if loop.wanted is None:
        program = plan.inference(loop.graph, loop.backend is None or loop.walk.steps > 1)
    else:
        program = plan.training(loop.graph, loop.wanted, None).forward
        dtypes += (precise(inputs[0].dtype),)
    return _execute(program, loop, inputs + states, dtypes, states, params)


def backward(loop: Loop, operands: Tensors, live: Live, saved: Tensor, grads: Tensors) -> Tensors:
    """The gradients of the wanted inputs, all states, and each direction's wanted parameters."""
    assert loop.wanted is not None
    inputs, states, params = loop.split(operands)
    trained = loop.wanted[len(inputs) :]
    interleaved, sums = with_sums(params, len(loop.walk.reverse), trained, saved)
    program = plan.training(loop.graph, loop.wanted, None if live is None else tuple(live)).backward
    given, turned = [*inputs, *states, saved, *grads], loop._replace(walk=loop.walk.turned())
    dtypes = [x.dtype for x in (*itertools.compress(inputs, loop.wanted), *states)]
    results = _execute(
        program, turned, given, dtypes, grads[len(loop.graph.outputs) :], interleaved
    )
    for i, x in enumerate(itertools.compress(inputs, loop.wanted)):
        results[i] = of_all_directions(results[i], x)
    owners = itertools.compress(params, itertools.cycle(trained))
    return results + cast_each(sums, tuple([p.dtype for p in owners]))


def with_sums(
    params: Tensors, directions: int, trained: Sequence[bool], like: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """A backward program's parameters, and the zeroed gradients among them."""
    count, sums, interleaved = len(trained), [], []
    dtype = precise(like.dtype)
    for d in range(directions):
        own = params[d * count : (d + 1) * count]
        new = [like.new_zeros(*p.shape, dtype=dtype) for p in itertools.compress(own, trained)]
        sums += new
        interleaved += [*own, *new]
    return interleaved, sums


def of_all_directions(gradient: Tensor, x: Tensor) -> Tensor:
    """An input that both directions read gets a gradient from each, side by side."""
    return gradient if gradient.shape == x.shape else torch.add(*gradient.chunk(2, -1))


def _execute(
    program: Program,
    loop: Loop,
    given: list[Tensor],
    dtypes: Sequence[torch.dtype],
    states: Tensors,
    params: list[Tensor],
) -> list[Tensor]:
    """The program's other arrays, in ``dtypes``. With no step, ``states`` are the final ones."""
    walk, made = loop.walk, program.arrays[len(given) :]
    results = [_allocate(a, loop, given[0], dtype) for a, dtype in zip(made, dtypes, strict=True)]
    if loop.backend is None:
        return results
    if walk.steps and walk.batch:
        routing.module(loop.backend).run(program, walk, given + results, params)
    else:
        finals = [y for y, array in zip(results, made, strict=True) if array.kind == "final"]
        for final, state in zip(finals, states, strict=True):
            final.copy_(state)
    return results


def _allocate(array: Array, loop: Loop, x: Tensor, dtype: torch.dtype) -> Tensor:
    walk, directions = loop.walk, len(loop.walk.reverse)
    if array.kind == "final":
        return x.new_empty(directions, walk.batch, array.width, dtype=dtype)
    time_major = array.kind == "saved" and walk.batch_first
    shape = (*((walk.steps, walk.batch) if time_major else x.shape[:-1]), directions * array.width)
    if array.kind == "saved" and loop.backend == "cpu":
        return recycle.empty(shape, x)
    return x.new_empty(*shape, dtype=dtype)


def gradients(
    loop: Loop,
    operands: Tensors,
    leaves: Sequence[Tensor | None],
    saved: Tensor,
    grads: Sequence[Tensor | None],
    run_backward: Callable[[Loop, Tensors, Live, Tensor, Tensors], Tensors] = backward,
) -> list[Tensor | None]:
    """A gradient or None for each operand, given the same for each result.

    ``operands`` and ``leaves`` are what ``derivatives.save`` kept.
    """
    assert loop.wanted is not None
    if reason := derivatives.needs_plain_loop(grads):
        routing.fall_back(loop.setting, reason)
        return derivatives.plain_gradients(functools.partial(_again, loop), operands, leaves, grads)
    graph, directions = loop.graph, len(loop.walk.reverse)
    live, reached = plan.reach(graph, tuple([g is not None for g in grads]))
    shapes = [(*operands[0].shape[:-1], directions * y.width) for y in graph.outputs]
    shapes += [(directions, loop.walk.batch, width) for width in graph.states]
    seeds = [
        operands[0].new_zeros(shape[-1], dtype=dtype).expand(*shape) if g is None else g
        for g, shape, dtype in zip(grads, shapes, loop.result_dtypes(operands), strict=True)
    ]
    found = iter(run_backward(loop, operands, live, saved, seeds))
    first, given = len(graph.inputs), len(graph.inputs) + len(graph.states)
    present = loop.wanted[:first] + (True,) * len(graph.states) + loop.wanted[first:] * directions
    results = [next(found) if has_one else None for has_one in present]
    reached = reached[:given] + reached[given:] * directions
    return [g if is_reached else None for g, is_reached in zip(results, reached, strict=True)]


def _again(loop: Loop, operands: Tensors) -> Tensors:
    """The loop's results by operations that autograd can derive to any order."""
    if found := floor.call_of(loop.graph, loop.walk, operands):
        return cast_each(floor.again(*found), loop.result_dtypes(operands))
    return plain(loop, operands)


def plain(loop: Loop, operands: Tensors) -> list[Tensor]:
    """The loop's results from the reference loop."""
    graph, walk = loop.graph, loop.walk
    inputs, states, params = loop.split(cast(operands, precise(operands[0].dtype)))
    count, step, results = len(graph.params), functools.partial(evaluate.step, graph), []
    for d, reverse in enumerate(walk.reverse):
        xs = [
            x if x.shape[-1] == width else x.narrow(-1, d * width, width)
            for x, width in zip(inputs, graph.inputs, strict=True)
        ]
        own, first = params[d * count : (d + 1) * count], [h[d : d + 1] for h in states]
        with without_autocast(xs[0]):
            ys, last = reference.scan(step, own, xs, first, walk._replace(reverse=(reverse,)))
        results.append(ys + last)
    axes = [-1] * len(graph.outputs) + [0] * len(states)
    joined = [torch.cat(parts, axis) for *parts, axis in zip(*results, axes, strict=True)]
    return cast_each(joined, loop.result_dtypes(operands))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, *operands: Tensor) -> tuple[Tensor, ...]:
        *results, saved = forward(loop, operands)
        ctx.loop = loop
        ctx.set_materialize_grads(False)
        derivatives.save(ctx, operands, saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        *operands, saved = ctx.saved_tensors
        return None, *gradients(ctx.loop, operands, ctx.leaves, saved, grads)
