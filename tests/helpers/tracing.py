"""What the tests of compiled and captured steps share."""

import torch
from torch.utils._pytree import tree_leaves

from helpers.support import assert_close


def unroll(cell, *args, **kwargs):
    return cell.unroll(*args, **kwargs)


def python_loop(cell, xs, state=None):
    outputs = []
    for x in xs:
        y, state = cell(x, state)
        outputs.append(y)
    return torch.stack(outputs), state


class Counter:
    """A compiler back end that counts graphs and runs them through AOTAutograd."""

    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        self.graphs += 1
        return compiled


def gradients(results, sources):
    loss = sum(y.sin().sum() for y in tree_leaves(results))
    return results, torch.autograd.grad(loss, sources)


def check_compiled(layer, features, backend):
    """One graph gives eager mode's results and gradients at two sizes."""
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for stance, steps, batch in [("default", 7, 9), ("fail_on_recompile", 8, 11)]:
        x, found = torch.randn(steps, batch, *features, requires_grad=True), []
        masks = {
            "lengths": torch.randint(steps, (batch,)),
            "resets": torch.rand(steps, batch) < 0.3,
        }
        for module in (compiled, layer):
            torch.manual_seed(3)
            with torch.compiler.set_stance(stance if module is compiled else "default"):
                results = module(x, **masks)
            loss = sum(y.square().sum() for y in tree_leaves(results))
            found.append((results, torch.autograd.grad(loss, [x, *layer.parameters()])))
        assert_close(*found)
