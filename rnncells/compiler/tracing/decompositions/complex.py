"""Operations on complex tensors in terms of their two parts.

These rules take the place of the usual ones wherever an argument is complex.
"""

from __future__ import annotations

import cmath
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compiler.tracing.decompositions.common import Rules
from rnncells.compiler.tracing.primitives import own

Pair = tuple[Any, Any]  # tensors or numbers

_SATURATED = 20  # past this real part, tanh is 1 in any precision
_MOST_FACTORS = 8  # of a whole power that is multiplied out


def join(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def polar(size: Tensor, angle: Tensor) -> Tensor:
    return join(size * angle.cos(), size * angle.sin())


def is_complex(x: Any) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def _parts(x: Any) -> Pair:
    if is_complex(x):
        return x.real, x.imag
    return x, torch.zeros_like(x) if isinstance(x, Tensor) else 0


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in this dtype, if either that or the tensor's is complex."""
    if dtype == torch.bool:
        return x != 0
    real, imaginary = (part.to(dtype.to_real(), copy=True) for part in _parts(x))
    return join(real, imaginary) if dtype.is_complex else real


def _by_parts(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The rule of an operation that treats both parts of its first argument alike."""

    def rule(x: Tensor, *args: Any, **options: Any) -> Tensor:
        return join(function(x.real, *args, **options), function(x.imag, *args, **options))

    return rule


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    reals, imaginaries = zip(*map(_parts, tensors), strict=True)
    return join(torch.cat(reals, dim), torch.cat(imaginaries, dim))


def _where(condition: Tensor, x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = _parts(x), _parts(y)
    return join(torch.where(condition, a, c), torch.where(condition, b, d))


def _deposit(like: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return join(*(own.deposit(like.real, dim, index, part) for part in _parts(values)))


def _bilinear(multiply: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    def rule(x: Any, y: Any) -> Tensor:
        if not is_complex(x):
            return join(multiply(x, y.real), multiply(x, y.imag))
        if not is_complex(y):
            return join(multiply(x.real, y), multiply(x.imag, y))
        (a, b), (c, d) = _parts(x), _parts(y)
        return join(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))

    return rule


def _add(x: Any, y: Any, alpha: complex = 1) -> Tensor:
    (a, b), (c, d) = _parts(x), _parts(y if alpha == 1 else y * alpha)
    return join(a + c, b + d)


def _div(x: Any, y: Any) -> Tensor:
    """Scales by the divisor's larger part, so that its square cannot overflow."""
    (a, b), (c, d) = _parts(x), _parts(y)
    if not is_complex(y):
        return join(a / y, b / y)
    if not isinstance(y, Tensor):
        return x * (1 / y)
    scale = torch.maximum(c.abs(), d.abs()).detach()
    c, d = c / scale, d / scale
    size = (c * c + d * d) * scale
    return join((a * c + b * d) / size, (b * c - a * d) / size)


def _eq(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = _parts(x), _parts(y)
    return (a == c) & (b == d)


def _abs(x: Tensor) -> Tensor:
    """It has no gradient at zero."""
    is_zero = x == 0
    return torch.where(is_zero, 0, torch.hypot(torch.where(is_zero, 1, x.real), x.imag))


def _angle(x: Tensor) -> Tensor:
    """It has no gradient at zero."""
    is_zero = x == 0
    real, imaginary = (torch.where(is_zero, part.detach(), part) for part in _parts(x))
    return torch.atan2(imaginary, real)


def _sgn(x: Tensor) -> Tensor:
    size = x.abs()
    return _where(size == 0, 0, x / torch.where(size == 0, 1, size))


def _expm1(x: Tensor) -> Tensor:
    a, b = _parts(x)
    return join(a.expm1() * b.cos() - 2 * (b / 2).sin().square(), a.exp() * b.sin())


def _tanh(x: Tensor) -> Tensor:
    a, b = x.real.clamp(-_SATURATED, _SATURATED), x.imag
    size = a.sinh().square() + b.cos().square()
    return join(a.sinh() * a.cosh() / size, b.sin() * b.cos() / size)


def _pow(x: Any, power: Any) -> Tensor:
    if not isinstance(x, Tensor):
        return (power * cmath.log(x)).exp()
    if isinstance(power, int | float) and abs(power) in range(_MOST_FACTORS + 1):
        if power == 0:
            return torch.ones_like(x)
        base = x.clone() if power > 0 else x.reciprocal()
        return functools.reduce(torch.mul, [base] * int(abs(power)))
    return (power * join(*_parts(x)).log()).exp()


def _conjugate(x: Tensor) -> Tensor:
    return join(x.real, -x.imag)


RULES: Rules = {
    "clone": _by_parts(torch.clone),
    "neg": _by_parts(torch.neg),
    "sum": _by_parts(torch.sum),
    "mean": _by_parts(torch.mean),
    "flip": _by_parts(torch.flip),
    "pick": _by_parts(own.pick),
    "check": _by_parts(own.check),
    "deposit": _deposit,
    "cat": _cat,
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "add": _add,
    "sub": lambda x, y, alpha=1: _add(x, -y, alpha),
    "rsub": lambda x, y, alpha=1: _add(y, -x, alpha),
    "mul": _bilinear(lambda a, b: a * b),
    "mm": _bilinear(torch.mm),
    "bmm": _bilinear(torch.bmm),
    "div": _div,
    "reciprocal": lambda x: _div(1, x),
    "addcmul": lambda x, a, b, value=1: _add(x, a * b, value),
    "addcdiv": lambda x, a, b, value=1: _add(x, a / b, value),
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "eq": _eq,
    "ne": lambda x, y: ~_eq(x, y),
    "isnan": lambda x: x.real.isnan() | x.imag.isnan(),
    "abs": _abs,
    "angle": _angle,
    "sgn": _sgn,
    "pow": _pow,
    "sqrt": lambda x: polar(x.abs().sqrt(), x.angle() / 2),
    "rsqrt": lambda x: polar(x.abs().rsqrt(), x.angle() / -2),
    "exp": lambda x: polar(x.real.exp(), x.imag),
    "expm1": _expm1,
    "log": lambda x: join(x.abs().log(), x.angle()),
    "sin": lambda x: join(x.real.sin() * x.imag.cosh(), x.real.cos() * x.imag.sinh()),
    "cos": lambda x: join(x.real.cos() * x.imag.cosh(), -x.real.sin() * x.imag.sinh()),
    "tanh": _tanh,
    "sigmoid": lambda x: (_tanh(x / 2) + 1) / 2,
    **dict.fromkeys(("_conj", "_conj_physical", "conj_physical"), _conjugate),
}
