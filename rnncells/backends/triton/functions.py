"""Device functions that generated steps call."""

from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


def device_function(function: Any) -> Any:
    """``triton.jit``, which the interpreter does not need here and spends a millisecond on."""
    return function if INTERPRETED else triton.jit(function)


def _on_host(meaning: Any) -> Any:
    from triton.runtime.interpreter import TensorHandle

    def function(*args: Any) -> Any:
        args = tl.broadcast(*args) if len(args) == 2 else args
        data = meaning(*(torch.tensor(x.handle.data) for x in args)).numpy()
        return tl.tensor(TensorHandle(data, args[0].dtype), args[0].type)

    return function


if INTERPRETED:  # it has no libdevice
    _NAMES = ("atan", "erf", "exp", "expm1", "fmod", "log1p", "pow", "tanh")
    libdevice = SimpleNamespace(**{name: _on_host(getattr(torch, name)) for name in _NAMES})


@device_function
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@device_function
def tanh(x: tl.tensor) -> tl.tensor:
    """Without libdevice's branch in float32. Under 0.3 the series errs by less than 2e-9."""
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
    """``total + a @ w``, with ``a`` rounded to the weight's dtype."""
    a = a.to(w.dtype)
    if INTERPRETED:  # its bfloat16 product is wrong
        a, w = a.to(total.dtype), w.to(total.dtype)
    return tl.dot(a, w, total, input_precision=PRECISION, out_dtype=total.dtype)
