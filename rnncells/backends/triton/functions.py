"""Device functions that generated steps call."""

import math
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
_MINUS_LOG2_E = tl.constexpr(-math.log2(math.e))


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


@device_function
def quick_exp2(x: tl.tensor) -> tl.tensor:
    """One instruction, which gives zero for a denormal result. ``tl.exp2`` takes four."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)


@device_function
def quick_inverse(x: tl.tensor) -> tl.tensor:
    """As exact as Triton's ``1 / x``, without its rescaling of values beyond 2^126 and 2^-126."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)


# A product leaves two neighbouring columns in each thread. ``tl.load`` and ``tl.store`` choose
# their own threads, and so move each tile through shared memory, between two barriers. Inline PTX
# runs in whichever thread has the values. A pair must be aligned, and have one mask.
_GUARD = "{ .reg .pred p; setp.ne.b32 p, $2, 0; "
_LOAD32 = tl.constexpr(_GUARD + "mov.b32 $0, 0; @p ld.global.b32 $0, [$1]; }")
_LOAD64 = tl.constexpr(_GUARD + "mov.b64 $0, 0; @p ld.global.b64 $0, [$1]; }")
_STORE16 = tl.constexpr(_GUARD + "@p st.global.v2.b16 [$1], {$3, $4}; }")
_STORE32 = tl.constexpr(_GUARD + "@p st.global.v2.b32 [$1], {$3, $4}; }")


@device_function
def _by_pairs(x: tl.tensor) -> tl.tuple:
    """The even columns, and the odd ones."""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@device_function
def load_pairs(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """``tl.load`` of 16 or 32 bits, from elements that the kernel never writes."""
    given = [_by_pairs(pointers)[0].to(tl.int64), _by_pairs(mask)[0].to(tl.int32)]
    kind: tl.constexpr = pointers.dtype.element_ty
    if kind == tl.float32:
        both = tl.inline_asm_elementwise(_LOAD64, "=&l,l,r", given, tl.int64, True, 1)
        bits = tl.join(both.to(tl.int32), (both >> 32).to(tl.int32))
    else:
        both = tl.inline_asm_elementwise(_LOAD32, "=&r,l,r", given, tl.int32, True, 1)
        bits = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16))
    return tl.reshape(bits, pointers.shape).to(kind, bitcast=True)


@device_function
def store_pairs(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """``tl.store`` of 16 or 32 bits."""
    even, odd = _by_pairs(tl.broadcast_to(values, pointers.shape).to(pointers.dtype.element_ty))
    address, guard = _by_pairs(pointers)[0].to(tl.int64), _by_pairs(mask)[0].to(tl.int32)
    if even.dtype == tl.float32:
        given = [address, guard, even.to(tl.int32, bitcast=True), odd.to(tl.int32, bitcast=True)]
        tl.inline_asm_elementwise(_STORE32, "=r,l,r,r,r", given, tl.int32, False, 1)
    else:
        given = [address, guard, even.to(tl.int16, bitcast=True), odd.to(tl.int16, bitcast=True)]
        tl.inline_asm_elementwise(_STORE16, "=r,l,r,h,h", given, tl.int32, False, 1)


if INTERPRETED:  # it has no libdevice, and runs no PTX
    import numpy

    _NAMES = ("atan", "erf", "exp", "expm1", "log1p", "pow", "tanh")
    libdevice = SimpleNamespace(**{name: _on_host(getattr(torch, name)) for name in _NAMES})
    libdevice.fmod = on_arrays(numpy.fmod)  # torch's gives NaN where the quotient overflows
    to_tf32 = _on_host(_nearest_tf32)
    quick_exp2, quick_inverse = _on_host(torch.exp2), _on_host(torch.reciprocal)
    load_pairs = lambda pointers, mask: tl.load(pointers, mask, 0.0)  # noqa: E731
    store_pairs = lambda pointers, values, mask: tl.store(pointers, values, mask)  # noqa: E731


@device_function
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's ``/`` is approximate in float32, so a whole quotient could come out just below."""
    a, b = tl.broadcast(a, b)
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@device_function
def sigmoid(x: tl.tensor) -> tl.tensor:
    """The quarters keep the inverse normal, so that the result can be denormal."""
    if x.dtype == tl.float64:
        y = 1 / (1 + tl.exp(-x))
    else:
        y = 0.25 * quick_inverse(0.25 + 0.25 * quick_exp2(x * _MINUS_LOG2_E))
    return y


@device_function
def tanh(x: tl.tensor) -> tl.tensor:
    """Branch-free in float32, unlike libdevice's. Under 0.3 the series errs by under 2e-9."""
    if x.dtype == tl.float64:
        y = libdevice.tanh(x)
    else:
        s = x * x
        series = -1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835 - s * (1382 / 155925))))
        e = quick_exp2(tl.abs(x) * (_MINUS_LOG2_E * 2))
        far = tl.where(x < 0, e - 1, 1 - e) * quick_inverse(1 + e)
        y = tl.where(s < 0.09, x * (1 + s * series), far)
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


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@device_function
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """``tl.max`` would skip a NaN."""
    return tl.reduce(x, AXIS, _larger)


@device_function
def take(x: tl.tensor, places: tl.tensor) -> tl.tensor:
    """The numbers at these places of a tile, which is counted through in order."""
    found = tl.gather(tl.reshape(x, (x.numel,)), tl.reshape(places, (places.numel,)), 0)
    return tl.reshape(found, places.shape)
