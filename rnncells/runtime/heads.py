"""Makes a row of each head, or block of channels, of a large state whose parts never meet.

That serves a batch with fewer rows than there are threads: threads that share a row must meet
several times in each step, and those with rows of their own never do.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math

import torch
from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.compiler.ir.graph import CACHE_SIZE, PER_ROW, Graph, ancestors
from rnncells.compiler.planning.simplify import simplified
from rnncells.compiler.tracing.rows import MixesRows, one_row
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime import fused

_LEAST_STATE = 4096  # numbers in one head's state; a smaller one would not repay a row's own costs
_MOST_HEADS = 256


def pay(graph: Graph, walk: Walk) -> bool:
    is_offered = graph.is_shaped and walk.batch_sizes is None and walk.steps > 0
    return is_offered and 0 < walk.batch < torch.get_num_threads() and bool(_head_of(graph))


def run(loop: fused.Loop, operands: Tensors) -> list[Tensor]:
    """As ``fused.run``."""
    head, walk = _head_of(loop.graph), loop.walk
    assert head is not None
    count = loop.graph.states[0] // head.states[0]

    def by_head(x: Tensor, width: int) -> Tensor:
        x = x.unflatten(2, (-1, width))  # an input that all heads read is repeated
        return x.expand(-1, -1, count, -1).flatten(1, 2)

    inputs, states, params = loop.split(operands)
    given = list(map(by_head, [*map(walk.time_major, inputs), *states], head.inputs + head.states))
    for p, shape in zip(params, head.params, strict=True):
        given.append(p.reshape(count, -1).repeat(walk.batch, 1) if shape[0] == PER_ROW else p)
    lengths = None if walk.lengths is None else walk.lengths.repeat_interleave(count)
    rows = Walk(walk.steps, walk.batch * count, walk.reverse, False, lengths)
    results = fused.run(loop._replace(graph=head, walk=rows), given)
    results = [y.view(len(y), walk.batch, -1) for y in results]
    return [*map(walk.restore, results[: len(head.outputs)]), *results[len(head.outputs) :]]


@functools.lru_cache(CACHE_SIZE)
def _head_of(graph: Graph) -> Graph | None:
    """The graph of one head, for as many heads as there can be."""
    if any(shape[0] == PER_ROW for shape in graph.params):
        return None
    common = math.gcd(*graph.states, *(y.width for y in graph.outputs))
    most = min(sum(graph.states) // _LEAST_STATE, _MOST_HEADS)
    for count in (n for n in range(most, 1, -1) if common % n == 0):
        with contextlib.suppress(MixesRows):
            return _divided(graph, count)
    return None


def _divided(graph: Graph, count: int) -> Graph:
    roots = simplified(graph.outputs + graph.updates, graph.params)
    roots, outers = one_row(roots, count, shares_inputs=True)
    nodes = ancestors(roots)
    if any(arg.op == "fixed" for x in nodes if x.op == "contract" for arg in x.args):
        raise MixesRows  # a head's own weight is better multiplied by many rows at once
    loads = {x for x in nodes if x.op == "load"}
    if len(loads) > len({x.blocks for x in loads}) or {*outers.values()} - {1}:
        raise MixesRows
    inputs = dict(enumerate(graph.inputs)) | {x.blocks[0].array: x.width for x in loads}
    params = [
        (PER_ROW, math.prod(shape) // count) if i in outers else shape
        for i, shape in enumerate(graph.params)
    ]
    return dataclasses.replace(
        graph,
        inputs=tuple(inputs.values()),
        states=tuple(width // count for width in graph.states),
        params=tuple(params),
        outputs=tuple(roots[: len(graph.outputs)]),
        updates=tuple(roots[len(graph.outputs) :]),
    )
