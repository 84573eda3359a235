"""Nodes computed by PyTorch: the meaning of a graph, differentiable to any order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rnncells.compiler.ir.graph import Graph, Node, ancestors, descendants, narrow, users
from rnncells.compiler.ir.operations import OPERATIONS, custom_parts, has, incoming


def compute(x: Node, args: Sequence[Tensor], params: Sequence[Tensor], like: Tensor) -> Tensor:
    """A node's value, with the dtype and device of ``like``, and its shape up to the last axis."""
    meaning = OPERATIONS[x.op].meaning
    assert meaning is not None
    value = meaning(x, args, params, like)
    return value.expand(*like.shape[:-1], x.width) if has(x, "broadcast") else value


def matrices(graph: Graph, params: Sequence[Tensor]) -> dict[Node, Tensor]:
    """For each product that reads only a part of a weight, a copy of that part.

    A loop cuts them once: the backward pass of each cut fills a tensor as large as the whole.
    """
    dots = [x for x in ancestors(graph.outputs + graph.updates) if x.op == "dot"]
    parts = [(x, _matrix(x, params), params[x.blocks[0].array]) for x in dots if len(x.args) == 1]
    return {
        x: part.clone(memory_format=torch.contiguous_format)
        for x, part, whole in parts
        if part.numel() < whole.numel()
    }


def _matrix(dot: Node, params: Sequence[Tensor]) -> Tensor:
    return dot.blocks[0].matrix(params, dot.width, dot.args[0].width)


def step(
    graph: Graph,
    params: Sequence[Tensor],
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    weights: dict[Node, Tensor] | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """One step of the graph on ``(B, width)`` tensors: its outputs and its new states.

    ``weights`` is the result of ``matrices``, if the caller has it.
    """
    arrays, weights = [*inputs, *states], weights or {}
    values: dict[Node, Tensor] = {}
    for x, joined in _in_order(graph):
        if x.op == "custom" and torch.onnx.is_in_onnx_export():  # which has no gradients
            values[x] = values[x.args[0]]
        elif x.op == "custom":
            given = [*x.args[: 1 + len(x.args) // 2], *_rules(x)[1]]
            value, *others = (values[arg] for arg in given)
            value = value.expand(*arrays[0].shape[:-1], x.width)  # so each row has a gradient
            values[x] = _Custom.apply(x, params, arrays[0], value, *others)
        elif has(x, "array"):
            values[x] = narrow(arrays[x.blocks[0].array], -1, x.blocks[0].column, x.width)
        elif joined and x.op == "add":
            dot, bias = joined
            weight = weights[dot] if dot in weights else _matrix(dot, params)
            values[x] = F.linear(
                values[dot.args[0]], weight, bias.blocks[0].vector(params, x.width)
            )
        elif joined:
            parts = values[x.args[0]].split([part.width for part in joined], -1)
            values.update(zip(joined, parts, strict=True))
        elif x in weights:
            values[x] = F.linear(values[x.args[0]], weights[x])
        else:
            values[x] = compute(x, [values[arg] for arg in x.args], params, arrays[0])
    for x in graph.outputs + graph.updates:
        if values[x].dim() == 1:  # all rows share it
            values[x] = values[x].expand(arrays[0].shape[0], -1)
    return [values[x] for x in graph.outputs], [values[x] for x in graph.updates]


@functools.lru_cache(32)
def _rules(x: Node) -> tuple[list[Node], list[Node]]:
    """The nodes that give a custom node's gradients, and the values of the step that they read."""
    gradients = custom_parts(x)[1]
    nodes = ancestors(gradients, lambda y: y.op == "custom")
    own = descendants(nodes, lambda y: y is incoming(x))
    read = [*gradients, *(arg for y in nodes if y in own for arg in y.args)]
    return [y for y in nodes if y in own and y.args], [
        y for y in dict.fromkeys(read) if y not in own
    ]


class _Custom(torch.autograd.Function):
    """Takes a custom node's value, its inputs, and what ``_rules`` says that it reads."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Node, params: Sequence[Tensor], like: Tensor, *values: Tensor) -> Tensor:
        return values[0].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.x, ctx.params = inputs[:2]
        ctx.save_for_backward(inputs[2], *inputs[4 + len(ctx.x.args) // 2 :])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (nodes, read), (like, *saved) = _rules(ctx.x), ctx.saved_tensors
        values = {incoming(ctx.x): g, **dict(zip(read, saved, strict=True))}
        for y in nodes:
            values[y] = compute(y, [values[arg] for arg in y.args], ctx.params, like)
        return *[None] * 4, *(values[y] for y in custom_parts(ctx.x)[1]), *[None] * len(read)


@functools.lru_cache(32)
def _in_order(graph: Graph) -> list[tuple[Node, Sequence[Node]]]:
    """The nodes to compute, each with any others that the same torch call computes.

    A product and its bias are one ``linear``, and a row of gates is one ``split``. As separate
    calls they would make the backward pass slower than that of the user's own step.
    """
    roots = graph.outputs + graph.updates
    nodes = ancestors(roots)
    readers = users(nodes)
    covered = {y for x in nodes if x.op == "custom" for y in (incoming(x), *_rules(x)[0])}
    found: dict[Node, Sequence[Node]] = {}
    for x in nodes:
        if x.op == "add" and [arg.op for arg in x.args] == ["dot", "vector"] and x not in covered:
            found[x] = x.args
            covered |= {arg for arg in x.args if len(readers[arg]) == 1 and arg not in roots}
        slices = sorted((y for y in readers[x] if y.op == "slice"), key=lambda y: y.value)
        edges = list(itertools.accumulate((y.width for y in slices), initial=0))
        if slices and x not in covered and edges == [*(y.value for y in slices), x.width]:
            first = min(slices, key=nodes.index)
            found[first], covered = tuple(slices), covered | {*slices} - {first}
    return [(x, found.get(x, ())) for x in nodes if x not in covered]
