"""Random step graphs, and the gradients of their results under a random loss."""

import itertools

import torch

from rnncells.compiler.ir.graph import Block, Graph, apply, cat, columns, const, node, row_sum
from rnncells.compiler.ir.split import whole_arrays


class Builder:
    """Grows a graph whose values stay near 1, so that one tolerance fits them all."""

    def __init__(self, rng):
        self.rng, self.unit = rng, rng.choice([1, 3, 17, 40, 150])
        self.header = Graph(self.widths(1, 2), self.widths(0, 3), (), (), ())
        self.values = [x for group in whole_arrays(self.header) for x in group]
        self.params = []

    def widths(self, least, most):
        choices = [1, self.unit, self.unit, 2 * self.unit, 3 * self.unit]
        return tuple(self.rng.choice(choices) for _ in range(self.rng.randint(least, most)))

    def block(self, rows, width):
        """A place in a new parameter, or in one that is in use and may overlap."""
        fits = [i for i, s in enumerate(self.params) if s[0] >= rows and s[1] >= width]
        if not fits or self.rng.random() < 0.6:
            self.params.append((rows + self.rng.choice([0, 2]), width + self.rng.choice([0, 5])))
            fits = [len(self.params) - 1]
        array = self.rng.choice(fits)
        height, length = self.params[array]
        return Block(array, self.rng.randint(0, length - width), self.rng.randint(0, height - rows))

    def value(self, width):
        x, kind = self.rng.choice(self.values[-6:] + self.values), self.rng.random()
        if kind < 0.1:
            return node("vector", width, blocks=[self.block(1, width)])
        if kind < 0.13:
            return const(0.5, width)
        if kind < 0.65 and x.width >= width and width >= self.unit:
            start = self.rng.randint(0, (x.width - width) // self.unit) * self.unit
            return columns(x, start, start + width)
        if kind < 0.75 and width > self.unit:
            return cat([self.value(self.unit), self.value(width - self.unit)])
        if kind < 0.77:
            return apply("tanh", (row_sum(x) - row_sum(x * x)) * const(1 / x.width, width))
        if kind < 0.8:
            return apply("mul", row_sum(x), const(1 / x.width, width))
        if self.rng.random() < 0.3:
            return node("dot", width, [x], [self.block(x.width, width)._replace(transposed=True)])
        return node("dot", width, [x], [self.block(width, x.width)])

    def graph(self):
        for width in self.widths(1, 8):
            op = self.rng.choice(["add", "add", "add", "sub", "mul", "sigmoid", "copy", "where"])
            args = [self.value(width) for _ in range({"sigmoid": 1, "copy": 1}.get(op, 2))]
            if op == "where":
                args.insert(0, apply("lt", self.value(width), 0.123))
            x = apply(op, *args)
            self.values.append(apply("tanh", x) if op == "mul" else x)
        outputs = tuple(map(self.value, self.widths(0 if self.header.states else 1, 2)))
        updates = tuple(map(self.value, self.header.states))
        updates = tuple(x if x.op in ("state", "const") else apply("tanh", x) for x in updates)
        return Graph(self.header.inputs, self.header.states, tuple(self.params), outputs, updates)


def with_gradients(results, operands, fed=None):
    torch.manual_seed(0)
    used = results if fed is None else itertools.compress(results, fed)
    losses = [(y * torch.randn(y.shape)).sum() for y in used]
    sources = [x for x in operands if x.requires_grad]
    if not sources:
        return results
    loss = sum(losses) + 0 * sources[0].sum()
    return results, torch.autograd.grad(loss, sources, materialize_grads=True)
