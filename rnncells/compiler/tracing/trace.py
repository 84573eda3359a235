"""Records a step written in plain PyTorch as a graph.

The step runs once on CPU tensors under a dispatch mode. That needs neither Dynamo nor ``make_fx``,
whose import alone would add over a second to a layer's first call.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnncells.compat.forks import delaying_forks
from rnncells.compiler.ir import evaluate, stored
from rnncells.compiler.ir.graph import (
    CACHE_SIZE,
    PER_ROW,
    Graph,
    Node,
    Unfusable,
    ancestors,
    node,
    substitute,
)
from rnncells.compiler.ir.operations import has
from rnncells.compiler.ir.split import Splitter, suits_flat_engine
from rnncells.compiler.tracing import inserts
from rnncells.compiler.tracing.draws import Draw
from rnncells.compiler.tracing.flatten import flatten
from rnncells.compiler.tracing.rows import MixesRows, one_row
from rnncells.compiler.tracing.strided import Part, Strider
from rnncells.compiler.tracing.tracer import Tracer

BATCH = 3  # rows in the trace of a step that does not care how many there are

Shapes = tuple[tuple[int, ...], ...]
Tensors = Sequence[Tensor]
Results = tuple[Tensors, Tensors]  # outputs, and new or final states
Example = tuple[tuple[int, ...], torch.dtype]  # a tensor's shape and dtype

# ``(function, *options)``, hashable. ``function(*options, params, inputs, states)`` takes three
# sequences of tensors and returns two, the outputs and the new states. It reads nothing else.
Equations = tuple[Any, ...]


class Trace(NamedTuple):
    """A parameter with a part for each row is an array ``(outer, B, inner)``, which the graph takes
    as ``(B, outer * inner)``. A flat graph takes those as inputs, after the step's own.
    """

    graph: Graph  # its other parameters have the shapes that ``matrix_shape`` gives
    output_shapes: Shapes  # without the batch axis; a complex number is a last axis of 2
    draws: tuple[Draw, ...] = ()  # the graph's last inputs
    parts: tuple[Part, ...] = ()  # the graph's last parameters
    per_row: tuple[tuple[int, int], ...] = ()  # each such parameter's number, and its ``outer``


class Options(NamedTuple):
    """How a user's step is traced."""

    narrow: torch.dtype | None = None  # the dtype of autocast, if the step is for that
    for_engine: bool = False  # a step that could be flat stays shaped if the CPU runs that faster
    is_one_row: bool = False  # all of the batch is the graph's one row
    per_row: tuple[int, ...] = ()  # the parameters that are known to be batch-first


def call(equations: Equations, *operands: Tensors) -> Results:
    return equations[0](*equations[1:], *operands)


def matrix_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape in which a graph takes a parameter."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape),)


def as_matrix(param: Tensor) -> Tensor:
    """The parameter in that shape."""
    axes = param.dim()
    return param if 0 < axes < 3 else param.flatten(0, -2) if axes else param.unsqueeze(0)


def feature_rows(x: Tensor, leading: int) -> Tensor:
    """``x`` with exactly one feature axis after the ``leading`` ones, as a graph's values have."""
    axes = x.dim() - leading
    return x if axes == 1 else x.flatten(leading) if axes else x.unsqueeze(-1)


def number_type(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """The dtype of a graph, given those of the step's inputs, states and parameters."""
    inexact = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    first = inexact[0] if inexact else torch.float32
    return {torch.complex64: torch.float32, torch.complex128: torch.float64}.get(first, first)


def stored_step(
    text: str, output_shapes: Shapes, params: Tensors, inputs: Tensors, states: Tensors
) -> Results:
    """The equations of a step that has been traced already, and is never traced again.

    Among other equations that are being traced, its graph becomes a part of theirs.
    """
    graph = stored.loads(text)
    if not torch.compiler.is_dynamo_compiling() and inserts.current.tracer is not None:
        outputs, updates = inserts.splice(graph, params, [*inputs, *states])
    else:
        xs, hs = ([feature_rows(x, 1) for x in tensors] for tensors in (inputs, states))
        xs = [x.to(xs[0].dtype) if x.dtype == torch.bool else x for x in xs]
        outputs, updates = evaluate.step(graph, params, xs, hs)
    return (
        [y.reshape(y.shape[0], *shape) for y, shape in zip(outputs, output_shapes, strict=True)],
        [new.reshape(old.shape) for new, old in zip(updates, states, strict=True)],
    )


@functools.lru_cache(CACHE_SIZE)
def trace(equations: Equations, inputs: Shapes, states: Shapes, params: Shapes) -> Trace:
    """The graph of a step that draws no random numbers, given its shapes without the batch axis.

    Raises ``Unfusable`` if the step does something that a graph cannot express.
    """
    if equations[0] is stored_step:
        return Trace(stored.loads(equations[1]), equations[2])
    found = record(
        functools.partial(call, equations),
        [(shape, torch.float32) for shape in params],
        *([((BATCH, *shape), torch.float32) for shape in shapes] for shapes in (inputs, states)),
    )
    if found.draws:
        raise Unfusable("it draws random numbers")
    return found


@delaying_forks()
def record(
    step: Callable[..., Results], *examples: Sequence[Example], options: Options | None = None
) -> Trace:
    """Traces ``step(params, inputs, states)`` on tensors like the examples.

    Only with ``options`` may the graph ask for parts of the parameters, strided or for each row.
    """
    found: Future[Trace] = Future()

    def work() -> None:
        try:
            found.set_result(_record(step, examples, options))
        except BaseException as error:
            found.set_exception(error)

    # Autocast, inference mode, fake tensors and default devices are all set per thread. An executor
    # would refuse the work once the main thread has ended.
    (fresh_thread := threading.Thread(target=work)).start()
    fresh_thread.join()
    return found.result()


def _record(step: Callable[..., Results], examples: Any, given: Options | None) -> Trace:
    options = given or Options()
    params, xs, hs = ([torch.empty(s, dtype=dtype) for s, dtype in group] for group in examples)
    if any(x.numel() == 0 for x in (*params, *xs, *hs)):
        raise Unfusable("a tensor is empty")
    first = int(not options.is_one_row)
    batch = len(xs[0]) if first else 1
    tracer = Tracer(batch, number_type([x.dtype for x in xs + hs + params]), options.narrow)
    for array, x in enumerate(xs + hs):
        tracer.declare(x, "load" if array < len(xs) else "state", array)
    for array, x in enumerate(params):
        tracer.declare(x, "param", array)
    with inserts.tracing(tracer):
        outputs, updates = step(params, xs, hs)
    _check_results(tracer, outputs, updates, hs)
    if first and any(x.shape[:1] != (batch,) for x in (*xs, *hs, *outputs)):
        raise MixesRows("a tensor lacks the batch axis")
    roots = inserts.asserted([tracer.memory.read(y) for y in (*outputs, *updates)])
    roots, per_row = one_row(roots, batch, inserts.spliced)
    per_row = dict.fromkeys(options.per_row, 1) | per_row
    draws = tuple(x._replace(shape=_row_shape(x.shape, batch, first)) for x in tracer.draws)
    shapes = [matrix_shape(_real_shape(p)) for p in params]
    fixed = {x.blocks[0].array: x.width for x in ancestors(roots) if x.op == "fixed"}
    for i in sorted({*per_row, *fixed}):
        shapes[i] = PER_ROW, fixed.get(i, math.prod(shapes[i]) // batch)
    if any(x.op == "param" and x.blocks[0].array in per_row for x in ancestors(roots)):
        raise MixesRows
    widths = [math.prod(_real_shape(x)) // batch for x in xs + hs]
    inputs = (*widths[: len(xs)], *(math.prod(draw.shape) for draw in draws))
    graph = Graph(inputs, tuple(widths[len(xs) :]), tuple(shapes), (), (), is_shaped=True)
    graph = _with_roots(graph, _number_draws(roots, len(xs), len(draws)), len(outputs))
    output_shapes = tuple(_real_shape(y)[first:] for y in outputs)
    found = Trace(graph, output_shapes, draws, (), tuple(sorted(per_row.items())))
    with contextlib.suppress(Unfusable):
        flat = _flattened(found, len(xs), given is not None)
        return flat if not options.for_engine or suits_flat_engine(flat.graph) else found
    return found


def _real_shape(x: Tensor) -> tuple[int, ...]:
    return (*x.shape, *[2] * x.is_complex())


def _row_shape(shape: Sequence[int], batch: int, first: int) -> tuple[int, ...]:
    """Of one row's share of a draw. The batch may have been flattened with other axes."""
    if tuple(shape[:first]) in ((), (batch,)):
        return tuple(shape[first:])
    return (math.prod(shape) // batch or 1,)


def _check_results(tracer: Tracer, outputs: Tensors, updates: Tensors, states: Tensors) -> None:
    if [h.shape for h in updates] != [h.shape for h in states]:
        raise Unfusable("the step changes the shape of its state")
    pairs = [(h.dtype, new.dtype) for h, new in zip(states, updates, strict=True)]
    pairs += [
        (tracer.dtype, y.dtype.to_real()) for y in outputs if y.dtype.to_real().is_floating_point
    ]
    pairs += [(tracer.dtype, h.dtype.to_real()) for h in states if h.is_complex()]
    for old, new in pairs:
        if old != new:
            raise Unfusable(f"it turns {old} into {new}")


def _with_roots(graph: Graph, roots: Sequence[Node], outputs: int) -> Graph:
    return dataclasses.replace(
        graph, outputs=tuple(roots[:outputs]), updates=tuple(roots[outputs:])
    )


def _renumbered(roots: Sequence[Node], number: Callable[[Node], int]) -> list[Node]:
    """The roots, with each node that has a block reading the array that ``number`` gives for it."""
    new: dict[Node, Node] = {}
    for x in ancestors(roots):
        blocks = [block._replace(array=number(x)) for block in x.blocks]
        new[x] = node(x.op, x.width, [new[arg] for arg in x.args], blocks, x.value, x.nests)
    return [new[x] for x in roots]


def _number_draws(roots: Sequence[Node], inputs: int, draws: int) -> list[Node]:
    """Puts the draws after the other inputs, which moves the states along."""

    def number(x: Node) -> int:
        array = x.blocks[0].array
        return inputs - 1 - array if array < 0 else array + draws * (x.op == "state")

    return _renumbered(roots, number)


def _flattened(found: Trace, inputs: int, may_ask: bool) -> Trace:
    """The same trace with a flat graph. Raises ``Unfusable`` if there is none."""
    graph, moved = found.graph, [i for i, _ in found.per_row]
    kept = [i for i in range(len(graph.params)) if i not in moved]
    if any(graph.params[i][0] == PER_ROW for i in kept) or (moved and not may_ask):
        raise MixesRows

    def number(x: Node) -> int:
        array = x.blocks[0].array
        if has(x, "array"):
            return array + len(moved) * (array >= inputs)
        return inputs + moved.index(array) if x.op == "fixed" else kept.index(array)

    roots = _renumbered(graph.outputs + graph.updates, number)
    loads = {x: node("load", x.width, blocks=x.blocks) for x in ancestors(roots) if x.op == "fixed"}
    strider = Strider([graph.params[i] for i in kept])
    roots = flatten(substitute(roots, loads), strider.shapes, strider if may_ask else None)
    widths = (*graph.inputs[:inputs], *(graph.params[i][1] for i in moved), *graph.inputs[inputs:])
    flat = Graph(widths, graph.states, tuple(strider.shapes), (), ())
    flat = _with_roots(flat, roots, len(graph.outputs))
    Splitter(flat)  # refuses now what planning would refuse later
    return found._replace(graph=flat, parts=tuple(strider.parts))
