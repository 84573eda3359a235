"""The instructions on floating-point numbers, and the conversions to and from them.

An approximate instruction gives the exact result, rounded, unless its error could matter.
"""

import numpy as np

from .integers import COMPARISONS
from .registers import DTYPES
from .table import arity, elementwise, instruction

FLOAT = "(f32|f64)"
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def widened(x, kind):
    """The value of a 16-bit number or of a tensor core's operand, given its bits."""
    if kind == "bf16":
        return (x.astype(np.uint32) << 16).view(np.float32)
    if kind == "tf32":  # tensor cores cut the extra bits off
        return (x & 0xFFFFE000).view(np.float32)
    return x.view(DTYPES[kind])


def _narrowed(x, kind):
    """The bits of the nearest 16-bit number, with ties to even."""
    if kind == "f16":
        return x.astype(np.float16).view(np.uint16)
    bits = x.view(np.uint32)
    return np.where(np.isnan(x), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16)


def _flushing(function):
    """``.ftz`` takes denormal operands and results for zero."""

    def flushed(x):
        return np.where(np.abs(x) < np.finfo(x.dtype).tiny, x * 0, x)

    return lambda *args: flushed(function(*map(flushed, args)))


def _halves(x):
    """Two numbers of 26 bits whose sum is ``x``, so that their products are exact."""
    scaled = x * (2**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _sum_and_error(a, b):
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _fused(a, b, c):
    """``a * b + c`` with an unrounded product, on which libdevice relies."""
    if a.dtype == np.float32:
        return (np.multiply(a, b, dtype=np.float64) + c).astype(np.float32)
    product, (a1, a2), (b1, b2) = a * b, _halves(a), _halves(b)
    total, error = _sum_and_error(product, c)
    error += a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


def _directed_sum(a, b, mode):
    """The sum of two float64 arrays as float32, rounded toward zero, down or up."""
    total, error = _sum_and_error(a, b)
    nearest = total.astype(np.float32)
    missing = np.where(np.isfinite(total), total - nearest + error, 0)
    toward = {"rz": -np.sign(total), "rm": -1, "rp": 1}[mode] * np.full_like(nearest, np.inf)
    return np.where(missing * toward > 0, np.nextafter(nearest, toward.astype(np.float32)), nearest)


_ROUNDED = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": _fused,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "neg": np.negative,
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "div.full": np.divide,
    "div.approx": lambda a, b: a * np.where(np.abs(b) > 2.0**126, 0 / b, 1 / b),
    "rcp.approx": np.reciprocal,
    "sqrt.approx": np.sqrt,
    "rsqrt.approx": lambda x: 1 / np.sqrt(x),
    "ex2.approx": lambda x: np.exp2(x, dtype=np.float64).astype(np.float32),
    "tanh.approx": lambda x: np.tanh(x) * np.float32(1 - 2**-11),  # its worst error, always
}


@instruction(f"(add|sub|mul)(?:.rn)?(.ftz)?.{FLOAT}")
@instruction(f"(fma|div|rcp|sqrt).rn(.ftz)?.{FLOAT}")
@instruction(f"(abs|neg|copysign|min|max|min.NaN|max.NaN)(.ftz)?.{FLOAT}")
@instruction("(div.full|(?:div|rcp|sqrt|rsqrt|ex2|tanh).approx)(.ftz)?.(f32)")
def arithmetic(operands, name, flushes, kind):
    function = _flushing(_ROUNDED[name]) if flushes else _ROUNDED[name]
    return elementwise(function, operands, kind, [kind] * arity(_ROUNDED[name]))


@instruction("(add|sub|mul|neg|abs)(?:.rn)?.(f16|bf16)(x2)?")
def arithmetic_in_16_bits(operands, name, kind, is_pair):
    """LLVM makes these of a float32 operation between conversions, which gives the same bits."""
    bits = "b32" if is_pair else "b16"

    def function(*args):
        values = [widened(x.view(np.uint16), kind).astype(np.float32) for x in args]
        return _narrowed(_ROUNDED[name](*values), kind).view(DTYPES[bits])

    return elementwise(function, operands, bits, [bits] * arity(_ROUNDED[name]))


@instruction("(add|fma).(rz|rm|rp).f32")
def directed(operands, name, mode):
    def function(*args):
        *factors, last = (x.astype(np.float64) for x in args)
        return _directed_sum(np.prod(factors, axis=0), last, mode)

    return elementwise(function, operands, "f32", ["f32"] * (len(operands) - 1))


@instruction("rcp.approx.ftz.f64")
def rough_reciprocal(operands):
    """It reads and writes the upper word alone."""

    def upper(x):
        return (x.view(np.uint64) >> 32 << 32).view(np.float64)

    return elementwise(_flushing(lambda x: upper(1 / upper(x))), operands, "f64", ["f64"])


@instruction(f"setp.(?:(eq|ne|lt|le|gt|ge)(u)?|(nan|num)).{FLOAT}")
def compare(operands, name, accepts_nan, test, kind):
    def function(a, b):
        has_nan = np.isnan(a) | np.isnan(b)
        if test:
            return has_nan if test == "nan" else ~has_nan
        found = COMPARISONS[name](a, b)
        return found | has_nan if accepts_nan else found & ~has_nan

    return elementwise(function, operands, "pred", [kind, kind])


@instruction(f"cvt.rn.{FLOAT}.([su](?:8|16|32|64))")
@instruction("cvt.rn.(f32).(f64)")
@instruction("cvt.(f64).(f32)")
def convert(operands, result, source):
    return elementwise(lambda x: x.astype(DTYPES[result]), operands, result, [source])


@instruction("cvt.f32.(f16|bf16)")
def widen(operands, kind):
    return elementwise(lambda x: widened(x, kind).astype(np.float32), operands, "f32", ["b16"])


@instruction("cvt.rn.(f16|bf16).f32")
def narrow(operands, kind):
    return elementwise(lambda x: _narrowed(x, kind), operands, "b16", ["f32"])


@instruction("cvt.rn.(f16|bf16)x2.f32")
def narrow_two(operands, kind):
    def function(high, low):
        return _narrowed(high, kind).astype(np.uint32) << 16 | _narrowed(low, kind)

    return elementwise(function, operands, "b32", ["f32", "f32"])


@instruction("cvt.rna.tf32.f32")
def round_to_tf32(operands):
    """To nearest, with ties away from zero."""

    def function(x):
        return np.where(np.isnan(x), 0x7FFFE000, x.view(np.uint32) + 0x1000 & 0xFFFFE000)

    return elementwise(function, operands, "b32", ["f32"])


@instruction("cvt.sat.f32.f32")
def saturate(operands):
    return elementwise(lambda x: np.fmin(np.fmax(x, 0), 1), operands, "f32", ["f32"])


@instruction(f"cvt.(r[nzmp]i).{FLOAT}.\\2")
def round_to_whole(operands, mode, kind):
    return elementwise(_TO_WHOLE[mode], operands, kind, [kind])


@instruction(f"cvt.(r[nzmp]i).([su]32).{FLOAT}")
def to_integer(operands, mode, result, source):
    limits = np.iinfo(DTYPES[result])

    def function(x):
        whole = np.nan_to_num(_TO_WHOLE[mode](x.astype(np.float64)))
        return whole.clip(limits.min, limits.max).astype(limits.dtype)

    return elementwise(function, operands, result, [source])
