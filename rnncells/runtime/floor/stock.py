"""The steps that torch has an operation for, and a call of a stack of them."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.compat.probes import constant
from rnncells.compiler.ir.graph import CACHE_SIZE, Graph
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import Equations, Tensors, trace
from rnncells.runtime import plain

# By torch's name for the mode, and the number of weights. ``cells/equations.py`` fills it.
EQUATIONS: dict[tuple[str, int], Equations] = {}
GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


class Stock(NamedTuple):
    """A call of torch's own operation, whose results are the output and the final states.

    Its operands are the input, the states ``(L * D, B, H)``, and the weights in torch's order.
    """

    mode: str
    walk: Walk
    resets: Tensor | None = None  # (T, B)
    dropout: float = 0  # between the levels; only if ``floor.draws_masks``

    def split(self, operands: Tensors) -> tuple[Tensor, Tensors, Tensors]:
        edge = 3 if self.mode == "LSTM" else 2
        return operands[0], operands[1:edge], operands[edge:]


@constant
def mode_of(equations: Equations) -> str | None:
    return next((mode for (mode, _), own in EQUATIONS.items() if own == equations), None)


@functools.lru_cache(CACHE_SIZE)
def mode_of_graph(graph: Graph) -> str | None:
    """The mode whose step this is, with or without resets to zero."""
    modes = (mode for (mode, _), own in EQUATIONS.items() if is_step_of(graph, mode, own))
    return next(modes, None)


def is_step_of(graph: Graph, mode: str, equations: Equations) -> bool:
    """Whether the graph has these equations, whose weights are laid out as the mode's."""
    if graph.params != _weight_shapes(mode, len(equations[1]), graph):
        return False
    widths = (((graph.inputs[0],),), tuple((width,) for width in graph.states))
    own = trace(equations, *widths, graph.params).graph
    own = plan.with_resets(own, True) if len(graph.inputs) > 1 else own
    return (own.inputs, own.outputs, own.updates) == (graph.inputs, graph.outputs, graph.updates)


def _weight_shapes(mode: str, count: int, graph: Graph) -> tuple[tuple[int, ...], ...] | None:
    if len(graph.states) != 1 + (mode == "LSTM"):
        return None
    width, hidden, (biased, projected) = graph.states[0], graph.states[-1], divmod(count - 2, 2)
    if width != hidden and not projected:
        return None
    rows = GATES[mode] * hidden
    products = (rows, graph.inputs[0]), (rows, width)
    return *products, *[(rows,)] * 2 * biased, *[(width, hidden)] * projected


def by_reference(call: Stock, operands: Tensors) -> list[Tensor]:
    """The results from the reference loop."""
    x, states, weights = call.split(operands)
    directions, count = len(call.walk.reverse), len(weights) // len(states[0])
    function, *options = EQUATIONS[call.mode, count]
    step, finals = functools.partial(function, *options), []
    for i in range(0, len(states[0]), directions):
        own, first = (
            weights[i * count : (i + directions) * count],
            [h[i:][:directions] for h in states],
        )
        (x,), last = plain.over_lists(step, own, [x], first, call.walk, call.resets)
        finals.append(last)
    return [x, *map(torch.cat, zip(*finals, strict=True))]
