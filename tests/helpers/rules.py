"""Runs an expression as a traced step and in plain PyTorch, with no Dynamo in between."""

import math
import re

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from helpers.support import on_target, run_step
from rnncells.backends.walk import Walk
from rnncells.capture import noise
from rnncells.capture.coding import Coding, encoded
from rnncells.compiler.ir import stored
from rnncells.compiler.tracing.trace import BATCH, as_matrix, record, stored_step

WALK = Walk(2, 7)  # more rows than a trace has


def _random(*shape, dtype=torch.float64):
    return torch.randn(WALK.steps, WALK.batch, *shape, dtype=dtype)


def _tied(*shape, dtype=torch.float64):
    """Its first step has zeros and ties."""
    x = _random(*shape, dtype=dtype)
    numbers = torch.view_as_real(x) if x.is_complex() else x
    numbers[0] = numbers[0].round() + 0
    return x


def _sprinkled(*numbers):
    x = _tied(12)
    for number in numbers:
        x[..., 1:][_random(11) > 1.2] = number
    return x


def _integers(low, high, width, dtype=torch.int64):
    return torch.randint(low, high, (WALK.steps, WALK.batch, width), dtype=dtype)


def _positive_definite():
    q = _random(4, 4)
    return q @ q.mT + torch.eye(4)


# One step's operands, without the batch axis.
INPUTS = {
    "x": lambda: _tied(12),
    "y": lambda: _tied(12),
    "d": lambda: _random(12),  # no two are equal
    "r": lambda: _random(130),
    "e": lambda: _sprinkled(-math.inf),
    "n": lambda: _sprinkled(math.nan, math.inf, -math.inf),  # it gets no gradient
    "a": lambda: _tied(3, 4),
    "g": lambda: _tied(2, 5, 6),
    "q": lambda: _random(4, 4),
    "s": _positive_definite,
    "z": lambda: _tied(6, dtype=torch.complex128),
    "c": lambda: _tied(6, dtype=torch.complex128),
    "i": lambda: _integers(-3, 4, 12),
    "j": lambda: _integers(1, 4, 12),
    "u": lambda: _integers(0, 9, 12, torch.uint8),
    "k": lambda: _integers(0, 12, 4),  # indices into x
    "p": lambda: _random(12).argsort()[..., :4].clone(),  # those, without repeats
    "m": lambda: _random(12) > 0,
}
PARAMS = {
    "v": lambda: torch.randn(12, dtype=torch.float64),
    "w": lambda: torch.randn(12, 12, dtype=torch.float64),
    "f": lambda: torch.randn(4, 2, 3, 3, dtype=torch.float64),
    "cw": lambda: torch.randn(6, 6, dtype=torch.complex128),
}


def put(x, index, values):
    x = x.clone()
    x[index] = values
    return x


class Expression:
    """A step with no state. Its operands are those of the above that its text names."""

    def __init__(self, text, dtype=torch.float64):
        self.text, self.dtype = text, dtype
        words = {"x", *re.findall(r"\w+", text)}
        self.inputs, self.params = (
            {name: self._leaf(name, make()) for name, make in table.items() if name in words}
            for table in (INPUTS, PARAMS)
        )
        self.leaves = [x for x in (self.inputs | self.params).values() if x.requires_grad]

    def _leaf(self, name, x):
        if not (x.is_floating_point() or x.is_complex()):
            return x
        x = x.to(self.dtype.to_complex() if x.is_complex() else self.dtype)
        return x.requires_grad_(name != "n")

    def step(self, params, inputs, states=()):
        names = dict(zip([*self.params, *self.inputs], [*params, *inputs], strict=True))
        names |= {"rows": torch.arange(len(inputs[0])), "attend": F.scaled_dot_product_attention}
        results = tree_leaves(eval(self.text, names | {"torch": torch, "F": F, "put": put}))
        self.dtypes = tuple(y.dtype for y in results)
        return results, []

    def traced(self, batch=BATCH):
        params = [(x.shape, x.dtype) for x in self.params.values()]
        inputs = [((batch, *x.shape[2:]), x.dtype) for x in self.inputs.values()]
        return record(self.step, params, inputs, [])

    def plainly(self):
        torch.manual_seed(1)
        steps = zip(*self.inputs.values(), strict=True)
        results = [self.step(self.params.values(), xs)[0] for xs in steps]
        return [torch.stack(ys) for ys in zip(*results, strict=True)]

    def fused(self, target="cpu"):
        found = self.traced()
        equations = (stored_step, stored.dumps(found.graph), found.output_shapes)
        params = [as_matrix(encoded(x, self.dtype)) for x in self.params.values()]
        inputs = [encoded(x, self.dtype) for x in self.inputs.values()]
        torch.manual_seed(1)
        inputs += noise.settle(noise.reserve(found.draws, inputs[0], WALK), WALK, True)
        with on_target(target):
            outputs, _ = run_step(equations, params, inputs, [], WALK)
        return Coding(self.dtype, self.dtypes, (), False).results(outputs, [], WALK)[0]

    def gradients(self, results):
        """Under an uneven gradient for each finite number of the results."""
        loss = self.leaves[0].sum() * 0
        for number, y in enumerate(results):
            y = (torch.view_as_real(y.resolve_conj()) if y.is_complex() else y).flatten()
            weights = torch.arange(len(y), dtype=self.dtype).add(number).cos()
            loss = loss + (y * weights).where(y.isfinite(), 0).sum()
        return torch.autograd.grad(loss, self.leaves, materialize_grads=True)
