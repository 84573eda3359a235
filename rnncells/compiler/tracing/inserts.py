"""What a step can put into the trace that is under way, beside torch's operations.

That is a graph that was traced before, a function with a backward pass of its own, and assertions.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compiler.ir import shaped
from rnncells.compiler.ir.checks import ERRORS, BadArgument
from rnncells.compiler.ir.graph import Graph, Node, ancestors, apply, node
from rnncells.compiler.ir.nests import Nest
from rnncells.compiler.ir.operations import has
from rnncells.compiler.tracing.memory import as_real
from rnncells.compiler.tracing.replacements import Replacing
from rnncells.compiler.tracing.tracer import Tracer

Tensors = Sequence[Tensor]


class _Current(threading.local):
    """The trace that this thread makes. Each trace has a thread of its own."""

    def __init__(self) -> None:
        self.tracer: Any = None
        self.spliced: list[tuple[Node, list[int]]] = []  # a result, and its parameters' numbers
        self.customs = 0


current = _Current()


@contextlib.contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    current.tracer = tracer
    with Replacing(), tracer:
        yield


def splice(graph: Graph, params: Tensors, arrays: Tensors) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and new states of a finished graph, which becomes a part of this one.

    ``arrays`` are its inputs and states, and ``params`` are among the step's own.
    """
    tracer, results = current.tracer, []
    with tracer.paused():
        args = [tracer.memory.read(x) for x in arrays]
        numbers = [tracer.memory.read(p).blocks[0].array for p in params]
        for x in graph.outputs + graph.updates:
            value = node("spliced", tracer.batch * x.width, args, value=len(current.spliced))
            current.spliced.append((x, numbers))
            results.append(tracer.memory.new(value, (tracer.batch, x.width), tracer.dtype))
    return results[: len(graph.outputs)], results[len(graph.outputs) :]


def spliced(stand_in: Node, arrays: Sequence[Node]) -> Node:
    """What a node of ``splice`` stands for, given one row of its arguments."""
    root, numbers = current.spliced[int(stand_in.value)]
    new: dict[Node, Node] = {}
    for x in ancestors([root]):
        if has(x, "array"):
            new[x] = arrays[x.blocks[0].array]
        else:
            blocks = [block._replace(array=numbers[block.array]) for block in x.blocks]
            new[x] = node(x.op, x.width, [new[arg] for arg in x.args], blocks, x.value, x.nests)
    return new[root]


def custom(
    inputs: Sequence[Any], outputs: Tensors, backward: Callable[[Tensors], Sequence[Any]]
) -> list[Tensor]:
    """The outputs, with the gradients that ``backward`` gives the inputs from theirs.

    Several outputs become one value, since ``backward`` needs all their gradients at once.
    """
    tracer, memory = current.tracer, current.tracer.memory
    current.customs = number = current.customs + 1
    reals = [as_real(y) for y in outputs]
    rows = tracer.batch if all(y.shape[:1] == (tracer.batch,) for y in reals) else 1
    joined = torch.cat([y.reshape(rows, -1) for y in reals], 1)

    def apart(value: Node) -> list[Tensor]:
        with tracer.paused():
            whole = memory.new(value, joined.shape, joined.dtype)
        parts = whole.split([y.numel() // rows for y in reals], 1)
        found = [part.reshape(y.shape).clone() for part, y in zip(parts, reals, strict=True)]
        pairs = zip(found, outputs, strict=True)
        return [torch.view_as_complex(y) if like.is_complex() else y for y, like in pairs]

    gradients = backward(apart(node("incoming", joined.numel(), value=number)))
    pairs = [
        (x, g.sum_to_size(x.shape))
        for x, g in zip(inputs, gradients, strict=False)
        if isinstance(x, Tensor) and g is not None
    ]
    with tracer.paused():
        args = [memory.read(x) for x in (joined, *(x for x, _ in pairs), *(g for _, g in pairs))]
    return apart(node("custom", joined.numel(), args, value=number))


def asserted(roots: list[Node]) -> list[Node]:
    """The roots, of which the last now fails a check where one of the step's assertions does."""
    tracer = current.tracer
    for test in tracer.assertions if roots else ():
        rows = tracer.batch if test.shape[:1] == (tracer.batch,) else 1
        nest = Nest.over([rows, test.numel() // rows], [1, 0], [test.numel() // rows, 1])
        failures = shaped.scatter(rows, [(apply("eq", tracer.memory.read(test), 0), nest)])
        failures = shaped.view(failures, Nest.reading([tracer.batch], [int(rows > 1)]))
        args = [roots[-1], apply("eq", failures, 0)]
        roots[-1] = node("check", roots[-1].width, args, value=ERRORS.index(BadArgument))
    return roots
