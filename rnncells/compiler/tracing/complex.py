"""torch's operations on complex tensors in terms of their two parts, by ATen name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnncells.compat.trees import tree_map

Pair = tuple[Any, Any]  # the imaginary part is None for a real operand


def join(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _parts(x: Any) -> Pair:
    if isinstance(x, Tensor) and x.is_complex():
        return torch.view_as_real(x).unbind(-1)  # type: ignore[return-value]
    return (x.real, x.imag) if isinstance(x, complex) else (x, None)


def _filled(x: Any) -> Pair:
    real, imaginary = _parts(x)
    if imaginary is None:
        return real, torch.zeros_like(real) if isinstance(real, Tensor) else 0
    return real, imaginary


def by_parts(func: Any, args: Any, kwargs: Any) -> Tensor:
    """An operation that treats both parts alike. Masks, indices and other integers stay whole."""

    def part(i: int, x: Any) -> Any:
        is_tensor = isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
        return _filled(x)[i] if is_tensor or isinstance(x, float | complex) else x

    return join(*(func(*tree_map(lambda x, i=i: part(i, x), args), **kwargs) for i in (0, 1)))


def _bilinear(multiply: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    def rule(x: Any, y: Any) -> Tensor:
        (a, b), (c, d) = _parts(x), _parts(y)
        if b is None:
            return join(multiply(a, c), multiply(a, d))
        if d is None:
            return join(multiply(a, c), multiply(b, c))
        return join(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))

    return rule


def _add(x: Any, y: Any, alpha: complex = 1) -> Tensor:
    (a, b), (c, d) = _filled(x), _filled(y if alpha == 1 else y * alpha)
    return join(a + c, b + d)


def _div(x: Any, y: Any) -> Tensor:
    """Scales by the divisor's larger part, so that its square cannot overflow."""
    (a, b), (c, d) = _filled(x), _parts(y)
    if d is None:
        return join(a / c, b / c)
    if not isinstance(y, Tensor):
        return x * (1 / y)
    scale = torch.maximum(c.abs(), d.abs()).detach()
    c, d = c / scale, d / scale
    size = (c * c + d * d) * scale
    return join((a * c + b * d) / size, (b * c - a * d) / size)


def _away_from_zero(x: Tensor, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The function of the parts, with no gradient at zero."""
    a, b = _parts(x)
    is_zero = (a == 0) & (b == 0)
    return torch.where(is_zero, function(a, b).detach(), function(torch.where(is_zero, 1, a), b))


def _sgn(x: Tensor) -> Tensor:
    size = x.abs()
    return torch.where(size == 0, 0.0, x / torch.where(size == 0, 1, size))


def polar(size: Tensor, angle: Tensor) -> Tensor:
    return join(size * angle.cos(), size * angle.sin())


def _exp(x: Tensor) -> Tensor:
    a, b = _parts(x)
    return polar(a.exp(), b)


def _pow(x: Any, power: Any) -> Tensor:
    if not isinstance(power, int | float) or power not in (1, 2, 3):
        raise NotImplementedError("only squares and cubes of complex numbers are fused")
    return x.clone() if power == 1 else _pow(x, power - 1) * x


def _conjugate(x: Tensor) -> Tensor:
    a, b = _parts(x)
    return join(a, -b)


def _fill_where(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return join(*(a.masked_fill(mask, b) for a, b in zip(_parts(x), _filled(value), strict=True)))


BY_PARTS = ("clone", "neg", "sum", "mean", "cat", "flip", "where", "pick", "deposit", "check")

COMPLEX_RULES: dict[str, Callable[..., Tensor]] = {
    "add": _add,
    "sub": lambda x, y, alpha=1: _add(x, -y, alpha),
    "rsub": lambda x, y, alpha=1: _add(y, -x, alpha),
    "mul": _bilinear(lambda a, b: a * b),
    "mm": _bilinear(torch.mm),
    "bmm": _bilinear(torch.bmm),
    "div": _div,
    "reciprocal": lambda x: _div(1, x),
    "addcmul": lambda x, a, b, value=1: _add(x, a * b, value),
    "pow": _pow,
    "exp": _exp,
    "log": lambda x: join(x.abs().log(), x.angle()),
    "abs": lambda x: _away_from_zero(x, torch.hypot),
    "angle": lambda x: _away_from_zero(x, lambda a, b: torch.atan2(b, a)),
    "sgn": _sgn,
    "masked_fill": _fill_where,
    **dict.fromkeys(("_conj", "_conj_physical", "conj_physical"), _conjugate),
}
