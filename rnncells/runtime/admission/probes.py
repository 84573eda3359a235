"""Seeded operands for any step graph, with ragged rows if the case has them."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.graph import PER_ROW, Graph, Node, ancestors, descendants
from rnncells.compiler.ir.operations import has
from rnncells.compiler.planning import plan
from rnncells.runtime.admission.cases import DEVICE_LENGTHS, FULL, PACKED, Case
from rnncells.runtime.fused import Loop

# "signed" suits most steps, and "positive" those that take a logarithm or a root. "orthogonal"
# keeps an ungated state's norm, so that a bias in the rounding adds up over the steps.
Style = Literal["signed", "positive", "orthogonal"]

_RARE = 0.03  # how often a flag is set, if like a reset


class Probe(NamedTuple):
    loop: Loop  # with no back end
    operands: list[Tensor]
    grads: list[Tensor | None]  # for the results; all None in inference


def draw(case: Case, device: torch.device, style: Style, steps: int, rows: int, seed: int) -> Probe:
    graph, source = stored.loads(case.graph), _Source(device, style, seed)
    walk = _walk(case, device, steps, rows)
    loop, directions = Loop(graph, walk, "auto", None, case.wanted), len(case.reverse)
    inputs = [
        source.flags(walk, width) if i in _flags(graph, "load") else source.input(walk, width)
        for i, width in enumerate(case.input_widths)
    ]
    states = [source.values((directions, rows, width), 0.5, 0.05) for width in graph.states]
    params = [p for _ in range(directions) for p in source.params(graph, rows)]
    pairs = zip([*inputs, *states, *params], case.dtypes, strict=True)
    operands = [x.to(dtype) for x, dtype in pairs]
    shapes = [(*inputs[0].shape[:-1], directions * y.width) for y in graph.outputs]
    shapes += [h.shape for h in states]
    fed = case.live or (case.wanted is not None,) * len(shapes)
    results = zip(shapes, loop.result_dtypes(operands), fed, strict=True)
    grads = [source.normal(shape).to(dtype) if is_fed else None for shape, dtype, is_fed in results]
    return Probe(loop, operands, grads)


def tokens_that_fit(case: Case, values: int) -> int:
    """How many steps of rows have this many values in the graph's widest node, weights aside."""
    graph = stored.loads(case.graph)
    nodes = ancestors(graph.outputs + graph.updates)
    varying = descendants(nodes, lambda x: has(x, "array")) if graph.is_shaped else nodes
    return values // max((x.width for x in varying), default=1)


def _walk(case: Case, device: torch.device, steps: int, rows: int) -> Walk:
    """The first row has every step. Most have over half of them, and the last as few as it may."""
    walk = Walk(steps, rows, case.reverse, case.batch_first)
    if case.ends == FULL:
        return walk
    lengths = steps - 7 * torch.arange(rows) % (steps // 2 + 1)
    lengths[-1] = int(case.ends == PACKED)
    if case.ends == PACKED:
        return walk._replace(batch_sizes=(lengths > torch.arange(steps)[:, None]).sum(1))
    return walk._replace(lengths=lengths.to(device) if case.ends == DEVICE_LENGTHS else lengths)


def _flags(graph: Graph, *ops: str) -> set[int]:
    """The arrays that choose between values. Never being zero, they would test only one choice."""
    tests = [
        _unmoved(x.args[0]) for x in ancestors(graph.outputs + graph.updates) if x.op == "where"
    ]
    return {x.blocks[0].array for x in tests if x.op in ops}


def _unmoved(x: Node) -> Node:
    return _unmoved(x.args[0]) if x.op in ("spread", "view") else x


def _depths(graph: Graph) -> dict[int, int]:
    """For each parameter that a shaped graph multiplies, the terms in each sum."""
    return {
        arg.blocks[0].array: x.nests[0].count // x.nests[0].written()
        for x in ancestors(graph.outputs + graph.updates)
        if x.op == "contract"
        for arg in map(_unmoved, x.args)
        if arg.op in ("param", "fixed")
    }


class _Source:
    def __init__(self, device: torch.device, style: Style, seed: int) -> None:
        self.device, self.style = device, style
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def values(self, shape: tuple[int, ...], scale: float, small: float = 0.002) -> Tensor:
        """``small`` is the scale that keeps an orthogonal recurrence all but linear."""
        if self.style == "positive":
            return (0.25 + 0.5 * self.uniform(shape)) * scale
        return self.normal(shape) * (small if self.style == "orthogonal" else scale)

    def input(self, walk: Walk, width: int) -> Tensor:
        """Its padding is NaN, which must reach no result."""
        x = self.values((walk.steps, walk.batch, width), 1)
        valid = walk.valid(self.device)
        return walk.restore(x if valid is None else x.where(valid[..., None], math.nan))

    def flags(self, walk: Walk, width: int) -> Tensor:
        """Seldom set, as resets are; but in every fourth row seldom clear, as a mask is."""
        flags = self.uniform((walk.steps, walk.batch, width)) < _RARE
        flags[:, 3::4] = self.uniform(flags[:, 3::4].shape) < 0.8
        return walk.restore(flags)

    def params(self, graph: Graph, rows: int) -> list[Tensor]:
        shapes = [tuple(rows if n == PER_ROW else n for n in shape) for shape in graph.params]
        params = [self.values(shape, 0.5) for shape in shapes]
        for i, depth in _depths(graph).items():
            params[i] = self.values(shapes[i], self._scale(depth))
        for i in _flags(graph, "param", "fixed"):
            params[i] = self.uniform(shapes[i]) < 0.5
            params[i][..., :2] = torch.tensor([True, False])[: shapes[i][-1]]  # no mask hides all
        for dot in plan.inference(graph).nodes("dot"):
            total = sum(factor.width for factor in dot.factors)
            for factor, block in zip(dot.factors, dot.blocks, strict=True):
                weight = self._weight(dot.width, factor.width, total)
                block.matrix(params, dot.width, factor.width).copy_(weight)
        return params

    def _scale(self, summed: int) -> float:
        """Of a weight, so that a sum of this many products is about as large as its operands."""
        return 1 / summed ** (1 if self.style == "positive" else 0.5)

    def _weight(self, rows: int, columns: int, summed: int) -> Tensor:
        if self.style != "orthogonal":
            return self.values((rows, columns), self._scale(summed))
        size = max(rows, columns)  # a cosine transform is dense and orthogonal, and needs no QR
        shuffled = self.uniform((size,)).argsort()[:rows, None].double() + 0.5
        angles = shuffled * (torch.arange(columns, device=self.device) + 0.5) * (math.pi / size)
        return angles.cos() * math.sqrt(2 / size) * self.normal((columns,)).sign()
