"""The activations that files record, and whether a module's activation is the same function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from rnncells.cells.equations import ACTIVATIONS


class Recorded(NamedTuple):
    """An activation in a file."""

    code: str  # how a user passes it to a cell
    function: Callable[[Tensor], Tensor] | None  # None if the model's author wrote it

    def __repr__(self) -> str:
        return self.code

    def matches(self, activation: Any) -> bool:
        """Compares values, since a user's function can be spelled in any way."""
        if self.function is None:
            return not isinstance(activation, str)
        function = ACTIVATIONS[activation] if isinstance(activation, str) else activation
        like = next(function.parameters(), None) if isinstance(function, torch.nn.Module) else None
        x = torch.linspace(-8, 8, 65, dtype=torch.float32, device="cpu")[None]
        x = x if like is None else x.to(like)
        try:
            with torch.no_grad():
                return torch.allclose(function(x.clone()), self.function(x), 1e-5, 1e-6)
        except RuntimeError:  # it has a weight for each unit, which no recorded activation has
            return False


# Functions that cells have no name for: the code of each, and the function of x, a and b.
_FORMULAS: dict[str, tuple[str, Callable[[Tensor, float, float], Tensor]]] = {
    "linear": ("x", lambda x, a, b: x),
    "affine": ("{a:g} * x + {b:g}", lambda x, a, b: a * x + b),
    "exponential": ("x.exp()", lambda x, a, b: x.exp()),
    "clamp": ("x.clamp({a:g}, {b:g})", lambda x, a, b: x.clamp(a, b)),
    "softmax": ("x.softmax(1)", lambda x, a, b: x.softmax(1)),
    "mish": ("torch.nn.functional.mish(x)", lambda x, a, b: F.mish(x)),
    "hard_swish": ("torch.nn.functional.hardswish(x)", lambda x, a, b: F.hardswish(x)),
    "elu": ("torch.nn.functional.elu(x, {a:g})", lambda x, a, b: F.elu(x, a)),
    "leaky_relu": ("x.where(x > 0, {a:g} * x)", lambda x, a, b: F.leaky_relu(x, a)),
    "thresholded_relu": ("x.where(x > {a:g}, 0)", lambda x, a, b: x.where(x > a, 0)),
    "scaled_tanh": ("{a:g} * ({b:g} * x).tanh()", lambda x, a, b: a * (b * x).tanh()),
    "hard_sigmoid": ("({a:g} * x + {b:g}).clamp(0, 1)", lambda x, a, b: (a * x + b).clamp(0, 1)),
}


def named(name: str) -> Recorded:
    return Recorded(f'"{name}"', ACTIVATIONS[name])


def formula(kind: str, a: float = 0.0, b: float = 0.0) -> Recorded:
    """One of the functions above, under its name if cells have one for these constants."""
    code, function = _FORMULAS[kind]
    found = Recorded(f"lambda x: {code.format(a=a, b=b)}", lambda x: function(x, a, b))
    return next((named(name) for name in ACTIVATIONS if found.matches(name)), found)


def unknown(name: str) -> Recorded:
    return Recorded(f"<your function for {name}>", None)


STOCK = {"activation": named("tanh"), "recurrent_activation": named("sigmoid")}
