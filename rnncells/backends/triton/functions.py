"""Device functions that generated steps call."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from rnncells.compat.triton_internals import is_interpreting, on_arrays

INTERPRETED = tl.constexpr(is_interpreting())


def device_function(function: Any) -> Any:
    """``triton.jit``, skipped under the interpreter, where it only costs a millisecond."""
    return function if INTERPRETED else triton.jit(function)


def _on_host(meaning: Callable[..., Tensor]) -> Any:
    return on_arrays(lambda *args: meaning(*map(torch.tensor, args)).numpy())


def _nearest_tf32(x: Tensor) -> Tensor:
    """Ten bits of mantissa, with ties away from zero."""
    return torch.where(x.isnan(), x, ((x.view(torch.int32) + 0x1000) & -0x2000).view(x.dtype))


@device_function
def to_tf32(x: tl.tensor) -> tl.tensor:
    """Rounds to TF32. Tensor cores would truncate, which shrinks the state at every step."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


if INTERPRETED:  # it has no libdevice, and runs no PTX
    import numpy

    _NAMES = ("atan", "erf", "exp", "expm1", "log1p", "pow", "tanh")
    libdevice = SimpleNamespace(**{name: _on_host(getattr(torch, name)) for name in _NAMES})
    libdevice.fmod = on_arrays(numpy.fmod)  # torch's gives NaN where the quotient overflows
    to_tf32 = _on_host(_nearest_tf32)


@device_function
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's ``/`` is approximate in float32, so a whole quotient could come out just below."""
    a, b = tl.broadcast(a, b)
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@device_function
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@device_function
def tanh(x: tl.tensor) -> tl.tensor:
    """Branch-free in float32, unlike libdevice's. Under 0.3 the series errs by under 2e-9."""
    if x.dtype == tl.float64:
        y = libdevice.tanh(x)
    else:
        s = x * x
        series = -1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835 - s * (1382 / 155925))))
        e = tl.exp(-2 * tl.abs(x))
        y = tl.where(s < 0.09, x * (1 + s * series), tl.where(x < 0, e - 1, 1 - e) / (1 + e))
    return y


@device_function
def weights(
    corner: tl.tensor,
    k: tl.tensor,  # [depth, 1]
    K: tl.constexpr,
    K_STRIDE: tl.constexpr,
    n: tl.tensor,  # [1, columns]
    N: tl.constexpr,
    N_STRIDE: tl.constexpr,
) -> tl.tensor:
    """A tile of a block of ``K`` operands by ``N`` results; zero outside the block."""
    offsets = k.to(tl.int64) * K_STRIDE + n.to(tl.int64) * N_STRIDE
    return tl.load(corner + offsets, (k < K) & (n < N), 0.0)


@device_function
def product(a: tl.tensor, w: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """``total + a @ w``, with ``a`` rounded to the weight's dtype. See ``to_tf32`` too."""
    a = a.to(w.dtype)
    if INTERPRETED:  # its bfloat16 product is wrong
        a, w = a.to(total.dtype), w.to(total.dtype)
    return tl.dot(a, w, total, input_precision=PRECISION, out_dtype=total.dtype)
