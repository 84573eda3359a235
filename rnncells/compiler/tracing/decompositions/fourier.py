"""Fourier transforms, as products with small matrices of roots of unity."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rnncells.compiler.tracing.decompositions.common import Rules
from rnncells.compiler.tracing.decompositions.complex import join
from rnncells.compiler.tracing.primitives import own

_LONGEST_DIRECT = 64  # a longer transform is split in two, unless its length is prime
_LARGEST_PRIME = 1024  # its matrix has a million entries


def _roots(like: Tensor, rows: int, columns: int, order: int, sign: int) -> Tensor:
    """``exp(sign * 2πi * row * column / order)``."""
    turns = own.count(rows)[:, None] * own.count(columns) % order
    angle = turns.to(like.dtype.to_real()) * (sign * 2 * math.pi / order)
    return join(angle.cos(), angle.sin())


def _transformed(x: Tensor, sign: int) -> Tensor:
    """Along the last axis, with no scaling. The split is that of Cooley and Tukey."""
    size = x.shape[-1]
    outer = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    if outer == 1 and size > _LARGEST_PRIME:
        raise NotImplementedError(f"its length has the prime factor {size}")
    if outer == 1 or size <= _LONGEST_DIRECT:
        return (x.reshape(-1, size) @ _roots(x, size, size, size, sign)).view(x.shape)
    columns = _transformed(x.unflatten(-1, (outer, -1)).mT, sign)
    turned = columns * _roots(x, size // outer, outer, size, sign)
    return _transformed(turned.mT, sign).mT.flatten(-2)


def _complex_to_complex(x: Tensor, dims: Sequence[int], scaling: int, forward: bool) -> Tensor:
    """The result is divided by the square root of the length, ``scaling`` times."""
    for dim in dims:
        x = _transformed(x.movedim(dim, -1), -1 if forward else 1).movedim(-1, dim)
        x = x * x.shape[dim] ** (-scaling / 2) if scaling else x
    return x


def _real_to_complex(x: Tensor, dims: Sequence[int], scaling: int, onesided: bool) -> Tensor:
    *others, last = dims
    y = _complex_to_complex(x, [last], scaling, True)
    if onesided:
        y = y.narrow(last, 0, x.shape[last] // 2 + 1)
    return _complex_to_complex(y, others, scaling, True)


def _complex_to_real(x: Tensor, dims: Sequence[int], scaling: int, size: int) -> Tensor:
    """The missing half of the spectrum mirrors the given one."""
    *others, last = dims
    x = _complex_to_complex(x, others, scaling, False).narrow(last, 0, size // 2 + 1)
    if mirrored := (size - 1) // 2:
        x = torch.cat([x, x.narrow(last, 1, mirrored).flip(last).conj()], last)
    return _complex_to_complex(x, [last], scaling, False).real.clone()


RULES: Rules = {
    "_fft_c2c": _complex_to_complex,
    "_fft_r2c": _real_to_complex,
    "_fft_c2r": _complex_to_real,
}
