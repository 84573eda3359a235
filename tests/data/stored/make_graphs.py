"""Saves shaped step graphs as text, each with a call's operands, results and gradients.

Every later release must read them. ``python tests/data/stored/make_graphs.py`` names its file after
the version of the format, and never overwrites one.
"""

import json
from pathlib import Path

import torch
import torch.nn.functional as F

import rnncells
from rnncells.compiler.ir import stored


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.floor()

    @staticmethod
    def backward(ctx, g):
        return g / (1 + ctx.saved_tensors[0] ** 2)


def attention(x, h, weight, memory):
    scores = (memory @ (h + x)[..., None]).softmax(1)
    return ((scores * memory).sum(1) @ weight).tanh()


def lookup(x, h, weight, memory):
    best = (h + x).argmax(1)
    return (x + F.embedding(best, weight).scatter_add(1, best[:, None], h[:, :1])).tanh()


def convolution(x, h, weight, memory):
    image = torch.stack([x, h.flip(1)], 1)
    return F.conv1d(image, weight[:2, :3][None], padding=1)[:, 0].tanh()


def custom(x, h, weight, memory):
    return Rounded.apply(x + h @ weight).softmax(1)


def flat_custom(x, h, weight, memory):
    return Rounded.apply(x + h @ weight).tanh()


class Loop(torch.nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.rule = rule

    def forward(self, x, h, *params):
        return rnncells.scan(lambda x, h: (self.rule(x, h, *params),) * 2, x, h)


def with_gradients(results, operands):
    loss = sum(y.sin().sum() for y in results)
    return [*results, *torch.autograd.grad(loss, operands, materialize_grads=True)]


def run(graph, operands):
    operands = [x.detach().requires_grad_() for x in operands]
    results = torch.ops.rnncells.loop(operands, graph, "cpu", "f", False, None, None)
    return with_gradients(results, operands)


class Watch(torch.overrides.TorchFunctionMode):
    """Keeps the graph and the operands of the loop."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.rnncells.loop.default:
            self.operands, self.graph = args[:2]
        return func(*args, **(kwargs or {}))


def saved(rule):
    shapes = (3, 2, 5), (2, 5), (5, 5), (2, 4, 5)
    args = tuple(torch.randn(shape, dtype=torch.float64).round(decimals=3) for shape in shapes)
    module = torch.export.export(Loop(rule), args).module()
    with Watch() as watch:
        module(*args)
    found = run(watch.graph, watch.operands)
    with rnncells.use_backend("reference"):
        y, _ = Loop(rule)(x := args[0].clone().requires_grad_(), *args[1:])
    plain = with_gradients([y, y[-1]], [x])
    torch.testing.assert_close([found[0], found[2]], [plain[0], plain[2]])
    lists = {"operands": watch.operands, "expected": found}
    lists = {name: [x.tolist() for x in tensors] for name, tensors in lists.items()}
    return {"name": rule.__name__, "graph": watch.graph, **lists}


def main():
    torch.manual_seed(0)
    graphs = [saved(rule) for rule in (attention, lookup, convolution, custom, flat_custom)]
    with Path(__file__).with_name(f"graphs-version{stored.VERSION}.json").open("x") as file:
        file.write("[\n" + ",\n".join(map(json.dumps, graphs)) + "\n]\n")


if __name__ == "__main__":
    main()
