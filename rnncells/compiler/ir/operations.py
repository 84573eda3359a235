"""The elementwise operations: what each means, and its derivative.

The set is small because every back end spells each entry. ``aten.py`` builds torch's other
operations from these, choosing forms whose gradients agree with torch's at the kinks too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnncells.compiler.ir.graph import Node, Operand, apply


class Op(NamedTuple):
    arity: int
    meaning: Callable[..., Tensor]
    # (gradient, result, *arguments) -> a gradient or None per argument. None: no gradient flows.
    derivative: Callable[..., Sequence[Node | None]] | None = None


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return apply("where", condition, a, b)


def trunc(a: Node) -> Node:
    return where(apply("lt", a, 0), -apply("floor", -a), apply("floor", a))


def _share(g: Node, a: Node, b: Node) -> Node:
    """The gradient of ``maximum(a, b)`` for ``a``: a tie splits it."""
    return where(apply("lt", a, b), 0, where(apply("eq", a, b), g * 0.5, g))


def _abs_derivative(g: Node, y: Node, a: Node) -> list[Node]:
    return [g * (apply("lt", 0, a) - apply("lt", a, 0))]


def _pow_derivative(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    flat = apply("eq", a, 0) * apply("le", 0, b)
    return [
        where(apply("eq", b, 0), 0, g * (b * apply("pow", a, b - 1))),
        g * where(flat, 0, y * apply("log", a)),
    ]


def _erf_derivative(g: Node, y: Node, a: Node) -> list[Node]:
    return [g * apply("exp", -(a * a)) * (2 / math.sqrt(math.pi))]


ELEMENTWISE: dict[str, Op] = {
    "copy": Op(1, torch.Tensor.detach),
    "add": Op(2, torch.add, lambda g, y, a, b: [g, g]),
    "sub": Op(2, torch.sub, lambda g, y, a, b: [g, -g]),
    "mul": Op(2, torch.mul, lambda g, y, a, b: [g * b, g * a]),
    "div": Op(2, torch.div, lambda g, y, a, b: [g / b, -(g * (y / b))]),
    "fmod": Op(2, torch.fmod, lambda g, y, a, b: [g, -(g * trunc(a / b))]),
    "neg": Op(1, torch.neg, lambda g, y, a: [-g]),
    "abs": Op(1, torch.abs, _abs_derivative),
    "maximum": Op(2, torch.maximum, lambda g, y, a, b: [_share(g, a, b), _share(g, b, a)]),
    "minimum": Op(2, torch.minimum, lambda g, y, a, b: [_share(g, b, a), _share(g, a, b)]),
    "lt": Op(2, lambda a, b: (a < b).to(a.dtype)),
    "le": Op(2, lambda a, b: (a <= b).to(a.dtype)),
    "eq": Op(2, lambda a, b: (a == b).to(a.dtype)),
    "where": Op(
        3,
        lambda c, a, b: torch.where(c != 0, a, b),
        lambda g, y, c, a, b: [None, where(c, g, 0), where(c, 0, g)],
    ),
    "floor": Op(1, torch.floor),
    "sqrt": Op(1, torch.sqrt, lambda g, y, a: [g / (y + y)]),
    "exp": Op(1, torch.exp, lambda g, y, a: [g * y]),
    "expm1": Op(1, torch.expm1, lambda g, y, a: [g * (y + 1)]),
    "log": Op(1, torch.log, lambda g, y, a: [g / a]),
    "log1p": Op(1, torch.log1p, lambda g, y, a: [g / (a + 1)]),
    "pow": Op(2, torch.pow, _pow_derivative),
    "sin": Op(1, torch.sin, lambda g, y, a: [g * apply("cos", a)]),
    "cos": Op(1, torch.cos, lambda g, y, a: [-(g * apply("sin", a))]),
    "atan": Op(1, torch.atan, lambda g, y, a: [g / (a * a + 1)]),
    "erf": Op(1, torch.erf, _erf_derivative),
    "sigmoid": Op(1, torch.sigmoid, lambda g, y, a: [apply("sigmoid_grad", g, y)]),
    "tanh": Op(1, torch.tanh, lambda g, y, a: [apply("tanh_grad", g, y)]),
    # Only backward programs hold these two.
    "sigmoid_grad": Op(2, lambda g, y: g * (1 - y) * y),
    "tanh_grad": Op(2, lambda g, y: g * (1 - y * y)),
}
