"""Random numbers in a step. They become inputs, so tracing draws none and leaves the seed alone.

Each of torch's samplers is written as the plain fill that it makes on the CPU, and arithmetic on
it. Under one seed the fills then use the generator just as the plain loop does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnncells.compiler.ir.checks import BadArgument
from rnncells.compiler.tracing.decompositions.common import Rules, require, with_gradient_of
from rnncells.compiler.tracing.primitives import own

# The methods that fill a tensor in place, given only numbers.
FILLS = (
    *("uniform", "normal", "bernoulli", "exponential"),
    *("random", "cauchy", "log_normal", "geometric"),
)


class Draw(NamedTuple):
    """Random numbers of shape ``(B, *shape)`` that a step takes; ``draw_into`` makes them."""

    method: str
    args: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None  # if not the graph's; each precision draws other numbers


def draw_into(tensor: Tensor, draw: Draw) -> None:
    if draw.dtype is None:
        getattr(tensor, draw.method)(*draw.args)
    else:
        tensor.copy_(getattr(torch.empty_like(tensor, dtype=draw.dtype), draw.method)(*draw.args))


def _blank(like: Tensor | Sequence[int], dtype: torch.dtype | None = None, **options: Any) -> Any:
    """What torch would fill, given a tensor or a shape."""
    if isinstance(like, Tensor):
        return torch.empty_like(like, dtype=dtype, memory_format=options.get("memory_format"))
    return torch.empty(like, dtype=dtype)


def _randn(like: Tensor | Sequence[int], **options: Any) -> Tensor:
    x = _blank(like, **options)
    if x.is_complex():
        return torch.view_as_complex(x.real.new_empty(*x.shape, 2).normal_(0, math.sqrt(0.5)))
    return x.normal_()


def _randint(*args: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    *bounds, shape = args
    return _blank(shape, dtype or torch.int64).random_(*bounds)


def _without_gradient(sample: Tensor, *parameters: Any) -> Tensor:
    """torch gives a sample's parameters a gradient of zero, and not None."""
    zeros = torch.where(torch.tensor(False), sum(parameters), 0).expand(sample.shape)
    return with_gradient_of(zeros, sample)


def _bernoulli(x: Tensor, p: Any = None) -> Tensor:
    if isinstance(p, float | int):
        return x.new_empty(x.shape).bernoulli_(p)
    chance = x if p is None else p.expand(x.shape)
    chance = require(chance, (chance >= 0) & (chance <= 1), BadArgument)
    sample = (chance.new_empty(x.shape).uniform_() < chance).to(x.dtype)
    return _without_gradient(sample, chance)


def _normal(mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    if size is not None:
        return _blank(size, **options).normal_(mean, std)
    if not isinstance(std, Tensor):
        return _without_gradient(mean.new_empty(mean.shape).normal_(0, std) + mean, mean)
    std, like = require(std, std >= 0, BadArgument), mean + std
    return _without_gradient(like.new_empty(like.shape).normal_() * std + mean, mean, std)


def _multinomial(p: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """As in torch: the winners of an exponential race, or else places in the running sum."""
    p = require(p.detach(), (p >= 0) & (p < torch.inf), BadArgument)
    total = p.sum(-1, keepdim=True)
    if replacement and num_samples > 1:
        spots = own.doubles(p.new_empty(*p.shape[:-1], num_samples))
        picked = torch.searchsorted((p.cumsum(-1) / total)[..., :-1], spots)
    else:
        times = p / _blank(p).exponential_(1)
        picked = times.argmax(-1, True) if num_samples == 1 else times.topk(num_samples)[1]
    return require(picked, total > 0, BadArgument)


SAMPLERS: Rules = {
    **dict.fromkeys(("rand", "rand_like"), lambda like, **kind: _blank(like, **kind).uniform_()),
    **dict.fromkeys(("randn", "randn_like"), _randn),
    "randint": _randint,
    "randint_like": lambda x, *bounds, **options: _blank(x, **options).random_(*bounds),
    "bernoulli": _bernoulli,
    "normal": _normal,
    "multinomial": _multinomial,
}
