"""Nodes computed by PyTorch: the meaning of a graph, differentiable to any order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from rnncells.compiler.ir.graph import Block, Graph, Node, ancestors, users
from rnncells.compiler.ir.operations import ELEMENTWISE


def block_view(params: Sequence[Tensor], block: Block, results: int, operands: int) -> Tensor:
    """A dot's or an outer's block, as a ``(results, operands)`` view."""
    rows, columns = (operands, results) if block.transposed else (results, operands)
    whole = params[block.array]
    view = _part(whole if whole.dim() == 2 else whole[None], 0, block.row, rows)
    view = _part(view, 1, block.column, columns)
    return view.t() if block.transposed else view


def _part(x: Tensor, axis: int, start: int, size: int) -> Tensor:
    """``narrow``, whose backward pass would copy a gradient even if the part is the whole."""
    return x if x.shape[axis] == size else x.narrow(axis, start, size)


def vector_view(params: Sequence[Tensor], x: Node) -> Tensor:
    """The part of a parameter that a vector reads or a total writes."""
    param, block = params[x.blocks[0].array], x.blocks[0]
    return _part(param if param.dim() == 1 else param[block.row], 0, block.column, x.width)


def compute(x: Node, args: Sequence[Tensor], params: Sequence[Tensor], like: Tensor) -> Tensor:
    """The value of any node but a load, a state or an effect.

    Values have the dtype and device of ``like``, and its shape up to the last axis.
    """
    shape = (*like.shape[:-1], x.width)
    match x.op:
        case "const":
            return like.new_full((), x.value).expand(shape)
        case "vector":
            return vector_view(params, x).expand(shape)
        case "dot":
            terms = [
                arg @ block_view(params, block, x.width, arg.shape[-1]).t()
                for arg, block in zip(args, x.blocks, strict=False)
            ]
            terms += args[len(x.blocks) :]
            return sum(terms[1:], terms[0])
        case "sum":
            return args[0].sum(-1, keepdim=True)
        case "spread":
            return args[0].expand(shape)
        case "slice":
            return args[0].narrow(-1, int(x.value), x.width)
        case "cat":
            return torch.cat(list(args), -1)
    return ELEMENTWISE[x.op].meaning(*args)


def step(
    graph: Graph, params: Sequence[Tensor], inputs: Sequence[Tensor], states: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """One step of the graph on ``(B, width)`` tensors: its outputs and its new states."""
    arrays = [*inputs, *states]
    values: dict[Node, Tensor] = {}
    for x, joined in _in_order(graph):
        if x.op in ("load", "state"):
            values[x] = _part(arrays[x.blocks[0].array], -1, x.blocks[0].column, x.width)
        elif joined and x.op == "add":
            dot, bias = joined
            weight = block_view(params, dot.blocks[0], x.width, dot.args[0].width)
            values[x] = F.linear(values[dot.args[0]], weight, vector_view(params, bias))
        elif joined:
            parts = values[x.args[0]].split([part.width for part in joined], -1)
            values.update(zip(joined, parts, strict=True))
        else:
            values[x] = compute(x, [values[arg] for arg in x.args], params, arrays[0])
    return [values[x] for x in graph.outputs], [values[x] for x in graph.updates]


@functools.lru_cache(32)
def _in_order(graph: Graph) -> list[tuple[Node, Sequence[Node]]]:
    """The nodes to compute, each with those that one operation of torch's computes along with it.

    A product takes its bias, and gates are split off together. Apart, they would make the backward
    pass slower than that of the step as it was written.
    """
    roots = graph.outputs + graph.updates
    nodes = ancestors(roots)
    readers = users(nodes)
    covered: set[Node] = set()
    found: dict[Node, Sequence[Node]] = {}
    for x in nodes:
        if x.op == "add" and [arg.op for arg in x.args] == ["dot", "vector"]:
            found[x] = x.args
            covered |= {arg for arg in x.args if len(readers[arg]) == 1 and arg not in roots}
        slices = sorted((y for y in readers[x] if y.op == "slice"), key=lambda y: y.value)
        edges = list(itertools.accumulate((y.width for y in slices), initial=0))
        if slices and edges == [*(y.value for y in slices), x.width]:
            first = min(slices, key=nodes.index)
            found[first], covered = tuple(slices), covered | {*slices} - {first}
    return [(x, found.get(x, ())) for x in nodes if x not in covered]
