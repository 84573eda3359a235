"""Random numbers in a step. They become inputs, so tracing draws none and leaves the seed alone.

Each of torch's samplers is written as the plain fill that it makes on the CPU, and arithmetic on
it. Under one seed the fills then use the generator just as the plain loop does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnncells.compiler.ir.checks import BadArgument
from rnncells.compiler.tracing.selections import require

# The methods that fill a tensor in place, given only numbers.
FILLS = ("uniform", "normal", "bernoulli", "exponential", "random", "cauchy", "log_normal")


class Draw(NamedTuple):
    """Random numbers of shape ``(B, *shape)`` that a step takes; ``draw_into`` makes them."""

    method: str
    args: tuple[float, ...]
    shape: tuple[int, ...]


def draw_into(tensor: Tensor, method: str, args: Sequence[float]) -> None:
    getattr(tensor, method)(*args)


def _blank(like: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    if isinstance(like, Tensor):
        return torch.empty(like.shape, dtype=dtype or like.dtype)
    return torch.empty(like, dtype=dtype)


def _bernoulli(x: Tensor, p: Any = None) -> Tensor:
    if isinstance(p, float | int):
        return _blank(x).bernoulli_(p)
    chance = x if p is None else p.expand(x.shape)
    chance = require(chance, (chance >= 0) & (chance <= 1), BadArgument)
    return (_blank(chance).uniform_() < chance).to(x.dtype)


def _normal(mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    if size is not None:
        return _blank(size, **options).normal_(mean, std)
    if not isinstance(std, Tensor):
        return (_blank(mean).normal_(0, std) + mean).detach() + _no_gradient(mean)
    std = require(std, std >= 0, BadArgument)
    return (_blank(std + mean).normal_(0, 1) * std + mean).detach() + _no_gradient(std + mean)


def _no_gradient(x: Tensor) -> Tensor:
    """Zeros. torch gives a sample's parameters a gradient of zero, and not None."""
    return torch.where(torch.zeros((), dtype=torch.bool), x, 0)


def _multinomial(p: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """The winner of an exponential race, as in torch."""
    if num_samples != 1:
        raise NotImplementedError("only one sample for each distribution is fused")
    p = require(p.detach(), (p >= 0) & (p < torch.inf), BadArgument)
    winner = (p / _blank(p).exponential_(1)).argmax(-1, keepdim=True)
    return require(winner, p.sum(-1, keepdim=True) > 0, BadArgument)


def _randint(*args: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _blank(args[-1], dtype or torch.int64).random_(*(0, *args[:-1])[-2:])


SAMPLERS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(
        ("rand", "rand_like"), lambda like, **options: _blank(like, **options).uniform_()
    ),
    **dict.fromkeys(
        ("randn", "randn_like"), lambda like, **options: _blank(like, **options).normal_()
    ),
    "randint": _randint,
    "randint_like": lambda x, *ends, **options: _blank(x, **options).random_(*(0, *ends)[-2:]),
    "bernoulli": _bernoulli,
    "normal": _normal,
    "multinomial": _multinomial,
}
