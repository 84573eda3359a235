"""Records a step written in plain PyTorch as a graph.

The step runs once on CPU tensors under a dispatch mode. That needs neither Dynamo nor ``make_fx``,
whose import alone would add over a second to a layer's first call.
"""

from __future__ import annotations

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
    Block,
    Graph,
    Node,
    Unfusable,
    ancestors,
    node,
    substitute,
)
from rnncells.compiler.ir.split import Splitter
from rnncells.compiler.tracing.strided import Part, Strider
from rnncells.compiler.tracing.tracer import Draw, Tracer, matrix_shape

BATCH = 3  # rows in the trace of a step that does not care how many there are

Shapes = tuple[tuple[int, ...], ...]
Tensors = Sequence[Tensor]
Results = tuple[Tensors, Tensors]  # outputs, and new or final states
Example = tuple[tuple[int, ...], torch.dtype]  # a tensor's shape and dtype

# ``(function, *options)``, hashable. ``function(*options, params, inputs, states)`` takes three
# sequences of tensors and returns two, the outputs and the new states. It reads nothing else.
Equations = tuple[Any, ...]


class Trace(NamedTuple):
    graph: Graph  # its parameters have the shapes that ``matrix_shape`` gives
    output_shapes: Shapes  # without the batch axis
    draws: tuple[Draw, ...]  # the graph's last inputs
    parts: tuple[Part, ...]  # the graph's last parameters


class _Thread(threading.local):
    tracer: Tracer | None = None  # while this thread traces


_thread = _Thread()


def call(equations: Equations, *operands: Tensors) -> Results:
    return equations[0](*equations[1:], *operands)


def feature_rows(x: Tensor, leading: int) -> Tensor:
    """``x`` with exactly one feature axis after the ``leading`` ones, as a graph's values have."""
    return x if x.dim() == leading + 1 else x.unsqueeze(-1).flatten(leading)


def stored_step(
    text: str, output_shapes: Shapes, params: Tensors, inputs: Tensors, states: Tensors
) -> Results:
    """The equations of a step that has been traced already, and is never traced again.

    Among other equations that are being traced, its graph becomes a part of theirs.
    """
    graph = stored.loads(text)
    if not torch.compiler.is_dynamo_compiling() and _thread.tracer is not None:
        outputs, updates = _thread.tracer.splice(graph, params, [*inputs, *states])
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
        return Trace(stored.loads(equations[1]), equations[2], (), ())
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
    step: Callable[..., tuple[Tensors, Tensors]],
    *examples: Sequence[Example],
    parts: bool = False,
    narrow: torch.dtype | None = None,
) -> Trace:
    """Traces ``step(params, inputs, states)`` on tensors like the examples.

    With ``parts``, the graph may ask for strided parts of the parameters as further ones.
    ``narrow`` is as for ``Tracer``.
    """
    found: Future[Trace] = Future()

    def work() -> None:
        try:
            found.set_result(_record(step, examples, parts, narrow))
        except BaseException as error:
            found.set_exception(error)

    # Autocast, inference mode, fake tensors and default devices are all set per thread. An executor
    # would refuse the work once the main thread has ended.
    (fresh_thread := threading.Thread(target=work)).start()
    fresh_thread.join()
    return found.result()


def _record(
    step: Callable[..., tuple[Tensors, Tensors]],
    examples: Any,
    parts: bool,
    narrow: torch.dtype | None,
) -> Trace:
    params, xs, hs = ([torch.zeros(s, dtype=dtype) for s, dtype in group] for group in examples)
    if any(x.numel() == 0 for x in (*params, *xs, *hs)):
        raise Unfusable("a tensor is empty")
    strider = Strider([matrix_shape(p.shape) for p in params])
    tracer = Tracer(params, len(xs[0]), xs[0].dtype, strider if parts else None, narrow)
    for array, x in enumerate(xs + hs):
        tracer.declare(x, "load" if array < len(xs) else "state", array)
    _thread.tracer = tracer  # the thread ends with this trace
    with tracer:
        outputs, updates = step(params, xs, hs)
    if [h.shape for h in updates] != [h.shape for h in hs]:
        raise Unfusable("the step changes the shape of its state")
    for y in (*outputs, *updates):
        if y.dtype != xs[0].dtype:
            raise Unfusable(f"it turns {xs[0].dtype} into {y.dtype}")
    roots = _number_draws(
        [tracer.result(y) for y in (*outputs, *updates)], len(xs), len(tracer.draws)
    )
    graph = Graph(
        (*(x[0].numel() for x in xs), *(math.prod(draw.shape) for draw in tracer.draws)),
        tuple(h[0].numel() for h in hs),
        tuple(strider.shapes),
        tuple(roots[: len(outputs)]),
        tuple(roots[len(outputs) :]),
    )
    Splitter(graph)  # refuses now what planning would refuse later
    shapes = tuple(tuple(y.shape[1:]) for y in outputs)
    return Trace(graph, shapes, tuple(tracer.draws), tuple(strider.parts))


def _number_draws(roots: list[Node], inputs: int, draws: int) -> list[Node]:
    """Puts the draws after the other inputs, which moves the states along."""
    moved = {}
    for x in ancestors(roots):
        if x.op == "state" or (x.op == "load" and x.blocks[0].array < 0):
            array = x.blocks[0].array
            array = inputs - 1 - array if array < 0 else array + draws
            moved[x] = node(x.op, x.width, blocks=[Block(array)])
    return substitute(roots, moved)
