"""A loop on a back end with kernels: its results, its backward pass and its autograd node."""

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
from rnncells.compat import autograd
from rnncells.compiler.ir import checks, evaluate
from rnncells.compiler.ir.graph import CACHE_SIZE, Graph
from rnncells.compiler.ir.program import Array, Program
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime import admission, derivatives, floor, plain, routing
from rnncells.runtime.compaction import Compaction
from rnncells.runtime.dtypes import cast, cast_each
from rnncells.runtime.prepared import Prepared, backward_programs
from rnncells.runtime.profiling import BACKWARD, FORWARD, labelled
from rnncells.runtime.setting import allow_fall_back, setting

Gradients = Sequence[Tensor | None]


class Loop(NamedTuple):
    """Its operands are the inputs, the initial states, and each direction's parameters.

    Its results are the outputs and the final states; ``interpreter.run`` gives the shapes. On the
    CPU engine it may have levels ``above`` the first, each with the output of the one below as its
    first input. States and parameters then go level by level, and zero states may be left out.
    """

    graph: Graph
    walk: Walk
    setting: str  # as given to use_backend
    backend: str | None  # None allocates results and leaves them empty, for fake tensors
    wanted: tuple[bool, ...] | None = None  # as for plan.training; None in inference
    above: tuple[Graph, ...] = ()
    prepared: Prepared | None = None  # then the operands and results have its shapes

    def split(self, operands: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The inputs, the states and the parameters."""
        inputs, count = len(self.graph.inputs), len(self.graph.params)
        states = len(operands) - count * len(self.walk.reverse) * (1 + len(self.above))
        return operands[:inputs], operands[inputs:states], operands[states:]

    def for_gradients(self, needed: Sequence[bool]) -> Loop:
        """The loop that can give a gradient to each operand marked in ``needed``."""
        inputs, _, params = self.split(needed)
        count = len(self.graph.params)
        wanted = (*inputs, *map(operator.or_, params[:count], params[-count:]))
        return Loop(*self[:4], wanted) if any(needed) else self

    def result_dtypes(self, operands: Tensors) -> tuple[torch.dtype, ...]:
        """The first operand has the products' dtype. Others may be float32 beside 16 bits."""
        dtype = precise(operands[0].dtype) if self.graph.float_outputs else operands[0].dtype
        return (dtype,) * len(self.graph.outputs) + tuple(h.dtype for h in self.split(operands)[1])


def run(loop: Loop, operands: Tensors) -> Tensors:
    """The results of a loop of one level, tied into autograd if any operand needs that."""
    if Int8Weight in map(type, operands):
        if found := _with_int8_products(loop, operands):
            return found
        operands = [x.dequantize() if type(x) is Int8Weight else x for x in operands]
    if torch.is_grad_enabled():
        loop = loop.for_gradients([x.requires_grad for x in operands])
    if loop.wanted is None:
        return forward(loop, operands)
    return Recorded.apply(_start, loop, *derivatives.steady(operands))


def run_prepared(prepared: Prepared, walk: Walk, operands: list[Any]) -> Tensors | None:
    """As ``run``, or None if the engine refuses the operands, which may be anything."""
    if torch.is_grad_enabled():
        needed = [getattr(x, "requires_grad", False) for x in operands]
        if True in needed:
            graph, inputs = prepared.graph, len(prepared.graph.inputs)
            wanted = (*needed[:inputs], *needed[inputs + len(graph.states) :])
            loop = Loop(graph, walk.kept(), setting.name, "cpu", wanted, (), prepared)
            return record(_start, loop, *derivatives.steady(operands))
    return prepared.forward(walk, operands, None)


def _with_int8_products(loop: Loop, operands: Tensors) -> Tensors | None:
    """The results, if the engine can multiply the int8 weights as they are."""
    if loop.backend != "cpu" or loop.graph.is_shaped or not is_inference(operands):
        return None
    inputs, states, params = loop.split(operands)
    program = plan.inference(loop.graph, loop.walk.steps > 1, scaled=True)
    given = [x if x.stride(-1) == 1 else x.contiguous() for x in (*inputs, *states)]
    x, made = given[0], program.arrays[len(given) :]
    results = [_allocate_result(array, program, loop, x, x.dtype) for array in made]
    attempt = labelled(FORWARD, cpu.attempt)
    return results if attempt(program, loop.walk, given + results, list(params)) else None


def is_inference(tensors: Sequence[Any]) -> bool:
    """Whether no gradient is wanted. Anything but a tensor makes it false."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", True):
                return False
    return True


def forward(loop: Loop, operands: Tensors) -> list[Tensor]:
    """The results of one level, followed in training by the saved values."""
    inputs, states, params = loop.split(operands)
    x, dtypes = inputs[0], loop.result_dtypes(operands)
    if loop.wanted is None:
        program = plan.inference(loop.graph, loop.backend is None or loop.walk.steps > 1)
    else:
        program = plan.training(loop.graph, loop.wanted, None).forward
        dtypes += (precise(x.dtype),)
    made = zip(program.arrays[len(inputs) + len(states) :], dtypes, strict=True)
    results = [_allocate_result(array, program, loop, x, dtype) for array, dtype in made]
    failures = [x.new_zeros(program.params[-1])] if program.checks else []
    launch = labelled(FORWARD, _launch)
    launch(loop.backend, program, loop.walk, [*inputs, *states, *results], [*params, *failures])
    if failures and loop.backend is not None:
        checks.raise_first(failures[0].tolist())
    return results


def backward(loop: Loop, operands: Tensors, kept: Tensors, grads: Gradients) -> list[Tensor]:
    """The gradients of the wanted inputs, all states, and the wanted parameters.

    ``kept`` has the lowest level's saved values, then each further level's input and saved values.
    """
    graph, walk, _, backend, wanted, above, _ = loop
    assert wanted is not None
    (inputs, states, params), x = loop.split(operands), operands[0]
    directions, turned, fed = (
        len(walk.reverse),
        walk.turned(),
        tuple([g is not None for g in grads]),
    )
    if backend != "cpu":  # only the engine reads None as zeros
        if not admission.admits_backward(loop, operands, fed):
            backend = routing.PLAIN  # which lays out the saved values in its own way
            kept = forward(loop._replace(backend=backend), operands)[-1:]
        grads = _with_zeros(loop, operands, grads)
    output_grads, final_grads = grads[: len(graph.outputs)], grads[len(graph.outputs) :]
    entries, count = (1 + len(above)) * directions, len(graph.params) * directions
    likes = zip(states or (x,) * len(graph.states), graph.states, strict=True)
    to_states = [_allocate(h, (entries, walk.batch, width)) for h, width in likes]
    to_params: list[Tensor] = []
    for level, program, widths in backward_programs(graph, above, wanted, fed):
        below = (kept[2 * level - 1], *inputs[1:]) if level else inputs
        to_inputs = [_allocate(below[i], (*x.shape[:-1], directions * n)) for i, n in widths]
        own = params[level * count : (level + 1) * count]
        interleaved, sums = _with_sums(own, directions, wanted[len(inputs) :], x)
        given = [*below, *(states or [None] * len(to_states)), kept[2 * level]]
        arrays = [*given, *output_grads, *final_grads, *to_inputs, *to_states]
        launch = labelled(BACKWARD, _launch)
        launch(backend, program, turned, arrays, interleaved, level * directions)
        for k, (i, _) in enumerate(widths if directions == 2 else ()):
            if to_inputs[k].shape != below[i].shape:  # both directions read the same input
                to_inputs[k] = torch.add(*to_inputs[k].chunk(2, -1))
        output_grads, to_params = to_inputs, sums + to_params
    return [*to_inputs, *to_states[: len(states)], *to_params]


def _with_zeros(loop: Loop, operands: Tensors, grads: Gradients) -> list[Tensor]:
    x, directions = operands[0], len(loop.walk.reverse)
    shapes = [(*x.shape[:-1], directions * y.width) for y in loop.graph.outputs]
    shapes += [(directions, loop.walk.batch, width) for width in loop.graph.states]
    return [
        x.new_zeros(shape, dtype=dtype) if g is None else g
        for g, shape, dtype in zip(grads, shapes, loop.result_dtypes(operands), strict=True)
    ]


def _with_sums(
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


def _launch(
    backend: str | None,
    program: Program,
    walk: Walk,
    arrays: list[Any],
    params: list[Tensor],
    first_entry: int = 0,
) -> None:
    if backend is None:
        return
    if not (walk.steps and walk.batch):  # with no step, the states end as they start
        kinds = [array.kind for array in program.arrays]
        starts, ends = (
            [x for x, kind in zip(arrays, kinds, strict=True) if kind == wanted]
            for wanted in ("initial", "final")
        )
        for end, start in zip(ends, starts[len(starts) - len(ends) :], strict=True):
            end.zero_() if start is None else end.copy_(start)
    elif backend == "cpu":
        cpu.run(program, walk, arrays, params, first_entry)
    else:
        routing.backend_module(backend).run(program, walk, arrays, params)


def _allocate_result(
    array: Array, program: Program, loop: Loop, x: Tensor, dtype: torch.dtype
) -> Tensor:
    walk, directions = loop.walk, len(loop.walk.reverse)
    if array.kind == "final":
        return _allocate(x, (directions, walk.batch, array.width), dtype)
    time_major = array.kind == "saved" and walk.batch_first
    shape = (*((walk.steps, walk.batch) if time_major else x.shape[:-1]), directions * array.width)
    if array.kind == "saved" and program.is_shaped:
        shape = program.saved_shape(walk.steps, walk.batch)
    if array.kind == "saved" and loop.backend == "cpu":
        return recycle.empty(shape, x)
    return _allocate(x, shape, dtype)


def _allocate(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(*shape, dtype=dtype)


def gradients(
    loop: Loop,
    operands: Tensors,
    leaves: Gradients,
    kept: Tensors,
    grads: Gradients,
    run_backward: Callable[[Loop, Tensors, Tensors, Gradients], Tensors] = backward,
) -> Gradients:
    """A gradient or None for each operand, given the same for each result.

    ``operands`` and ``leaves`` are what ``derivatives.save`` kept.
    """
    if reason := derivatives.needs_plain_loop(grads):
        allow_fall_back(loop.setting, reason)
        return derivatives.plain_gradients(functools.partial(_again, loop), operands, leaves, grads)
    fed, groups = (
        tuple([g is not None for g in grads]),
        len(loop.walk.reverse) * (1 + len(loop.above)),
    )
    places = _places(loop.graph, loop.wanted, fed, groups, len(operands))
    if True not in fed:
        found: Sequence[Tensor] = ()
    elif loop.prepared is not None:
        found = loop.prepared.backward(loop.walk, operands, kept, grads, loop.wanted, fed)  # type: ignore[arg-type]
    else:
        found = run_backward(loop, operands, kept, grads)
    return [None if i is None else found[i] for i in places]


@functools.lru_cache(CACHE_SIZE)
def _places(
    graph: Graph, wanted: tuple[bool, ...], fed: tuple[bool, ...], groups: int, count: int
) -> list[int | None]:
    """Where the gradient of each of ``count`` operands is among the results of ``backward``.

    As in autograd, an operand that no gradient reaches gets None and not zeros.
    """
    inputs, states = len(graph.inputs), count - len(graph.inputs) - groups * len(graph.params)
    is_computed = wanted[:inputs] + (True,) * states + wanted[inputs:] * groups
    reached = plan.reach(graph, fed)[1]
    reached = reached[: inputs + states] + reached[inputs + len(graph.states) :] * groups
    marks = zip(itertools.accumulate(is_computed), is_computed, reached, strict=True)
    return [total - 1 if has_one and is_reached else None for total, has_one, is_reached in marks]


def _again(loop: Loop, operands: Tensors) -> Tensors:
    """The loop's results by operations that autograd can derive to any order."""
    if (prepared := loop.prepared) is not None:
        return prepared.as_given(_again(loop._replace(prepared=None), prepared.as_rows(operands)))
    if loop.walk.has_mask():
        walk, inputs, outputs = loop.walk, len(loop.graph.inputs), len(loop.graph.outputs)
        moves = Compaction(walk._replace(lengths=None), walk.time_major(walk.lengths), None)  # type: ignore[arg-type]
        compacted = [*moves.compact(operands[:inputs]), *operands[inputs:]]
        results = _again(loop._replace(walk=moves.walk), compacted)
        return [*moves.spread(results[:outputs]), *results[outputs:]]
    inputs, states, params = loop.split(operands)
    entries = len(loop.walk.reverse) * (1 + len(loop.above))
    states = states or [inputs[0].new_zeros(entries, loop.walk.batch, n) for n in loop.graph.states]
    operands = [*inputs, *states, *params]
    if found := floor.as_stock(loop.graph, loop.walk, operands):
        return floor.again(*found)
    return plainly(loop, operands)


def plainly(loop: Loop, operands: Tensors, dtype: torch.dtype | None = None) -> list[Tensor]:
    """The results of one level from the plain loop, by default in at least float32."""
    graph, walk = loop.graph, loop.walk
    inputs, states, params = loop.split(cast(operands, dtype or precise(operands[0].dtype)))
    count, results = len(graph.params), []
    for d, reverse in enumerate(walk.reverse):
        xs = [
            x if x.shape[-1] == width else x.narrow(-1, d * width, width)
            for x, width in zip(inputs, graph.inputs, strict=True)
        ]
        own, first = params[d * count : (d + 1) * count], [h[d : d + 1] for h in states]
        step = functools.partial(evaluate.step, graph, weights=evaluate.matrices(graph, own))
        with without_autocast(xs[0]):
            ys, last = plain.over_lists(step, own, xs, first, walk._replace(reverse=(reverse,)))
        results.append(ys + last)
    axes = [-1] * len(graph.outputs) + [0] * len(states)
    joined = [torch.cat(parts, axis) for *parts, axis in zip(*results, axes, strict=True)]
    return cast_each(joined, loop.result_dtypes(operands))


def _start(loop: Loop, operands: Tensors) -> tuple[Loop, Tensors, Tensors] | None:
    if loop.prepared is None:
        found = forward(loop, operands)
    elif (found := loop.prepared.forward(loop.walk, operands, loop.wanted)) is None:
        return None
    return loop, found[:-1], found[-1:]


class Recorded(torch.autograd.Function):
    """The autograd node of every eager loop on a kernel, whatever its levels.

    ``start(argument, operands)`` runs the forward pass. It gives the loop, its results and what it
    keeps for ``backward``, or None if it refuses the operands; the node then gives None too.
    """

    @staticmethod
    def forward(ctx: Any, start: Any, argument: Any, *operands: Tensor) -> Tensors | None:
        if (found := start(argument, operands)) is None:
            return None
        ctx.loop, results, kept = found
        ctx.set_materialize_grads(False)
        derivatives.save(ctx, operands, *kept)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, leaves = ctx.saved_tensors, ctx.leaves
        operands, kept = tensors[: len(leaves)], tensors[len(leaves) :]
        return None, None, *gradients(ctx.loop, operands, leaves, kept, grads)


# For callers with a way on if the engine refuses, as it does a tensor left from ``torch.func``.
record = autograd.direct(Recorded)
