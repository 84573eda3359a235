"""torch's elementwise operations in terms of the graph's, by ATen name.

A rule takes the operation's arguments with a node in place of each tensor. At a kink it passes the
gradient that torch passes, and a branch that is not taken never turns a gradient into NaN. It gives
torch's result at multiples, infinities and the ends of the range too, in any precision.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from rnncells.compiler.ir.graph import Node, Operand, apply, const
from rnncells.compiler.ir.operations import has, trunc, where

Rule = Callable[..., Node]

# From this version on, clamp, fmax and fmin split the gradient between tensors that tie, and clamp
# passes none at a bound that is a number.
_SPLITS_TIES = torch.__version__ >= "2.14.0.dev0"

exp, expm1, log, log1p, sqrt, tanh, sigmoid, floor, lt, le, eq = (
    functools.partial(apply, op)
    for op in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "floor", "lt", "le", "eq")
)
magnitude, detach, fmod = (functools.partial(apply, op) for op in ("abs", "copy", "fmod"))

SQUARABLE = 1e15  # up to this, and down to its inverse, sums of squares stay normal float32
_LARGE = 1e8  # past this, x * x + 1 rounds to x * x


def _scaled(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else x * factor


def _not(a: Operand) -> Any:
    return eq(a, 0) if isinstance(a, Node) else a == 0


def truth(a: Operand) -> Any:
    """1 for any number but zero."""
    return a if isinstance(a, Node) and has(a, "truth") else _not(_not(a))


def _ne(a: Node, b: Operand) -> Node:
    return truth(a) if b == 0 else _not(eq(a, b))


def _where(condition: Node, a: Operand, b: Operand) -> Node:
    """``where`` takes any number but zero as true, so a test for that can go."""
    inner = condition.args[0] if condition.op == "eq" else condition
    is_test = inner.op == "eq" and condition.args[1] is inner.args[1] is const(0, inner.width)
    return where(inner.args[0] if is_test else condition, a, b)


def _is_infinite(a: Node) -> Node:
    return eq(magnitude(a), math.inf)


def _sign(a: Node) -> Node:
    return lt(0, a) - lt(a, 0)


def _round(a: Node, decimals: int = 0) -> Node:
    if decimals:
        scale = 10.0 ** abs(decimals)
        return _round(a * scale) / scale if decimals > 0 else _round(a / scale) * scale
    low = floor(a)
    is_odd = low - floor(low * 0.5) * 2
    return where(where(eq(a - low, 0.5), is_odd, lt(0.5, a - low)), -(-1 - low), low)  # keeps -0


def _wraps(rest: Node, b: Operand) -> Node:
    """Whether ``fmod``'s remainder and the divisor have opposite signs."""
    if isinstance(b, Node):
        return where(lt(b, 0), lt(0, rest), lt(rest, 0))
    return lt(0, rest) if b < 0 else lt(rest, 0)


def _floor_divide(a: Operand, b: Operand) -> Node:
    """As Python's ``//``, which floors the exact quotient and not the rounded one."""
    rest, quotient = fmod(a, b), apply("div", a, b)
    near = (a - rest) / b - _wraps(rest, b)
    whole = floor(near) + lt(0.5, near - floor(near))
    by_zero = eq(b, 0) if isinstance(b, Node) else const(b == 0, rest.width)
    return detach(where(by_zero, quotient, where(eq(near, 0), quotient * 0, whole)))


def _div(a: Node, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    return a / b if rounding_mode is None else trunc(a / b)


def _remainder(a: Operand, b: Operand) -> Node:
    rest = fmod(a, b)
    wraps = _wraps(rest, b)
    rest = where(wraps, rest + b, rest)
    if not isinstance(b, Node):
        return rest
    # The derivative of fmod rounds the quotient, so it is one off at some multiples. Add a term
    # whose value is zero and whose gradient corrects that.
    missing = _floor_divide(a, b) - (trunc(a / b) - wraps)
    is_off = eq(magnitude(missing), 1)
    return where(is_off, rest - (b - detach(b)) * where(is_off, missing, 0), rest)


def _is_negative(a: Node) -> Node:
    """True for -0 too."""
    return lt(a, 0) + lt(1 / a, 0)


def _copysign(a: Node, b: Operand) -> Node:
    sign = where(_is_negative(b), -1, 1) if isinstance(b, Node) else math.copysign(1, b)
    return magnitude(a) * sign


def _atan2(y: Node, x: Node) -> Node:
    steep = lt(magnitude(x), magnitude(y))
    smaller, larger = where(steep, x, y), where(steep, y, x)
    infinite, zero = _is_infinite(x) * _is_infinite(y), eq(larger, 0)
    smaller = where(infinite, _sign(smaller), where(zero, detach(smaller), smaller))
    larger = where(infinite + zero, where(_is_negative(larger), -1, 1), larger)
    angle, half_turn = apply("atan", smaller / larger), where(_is_negative(y), -math.pi, math.pi)
    return where(steep, half_turn * 0.5 - angle, where(_is_negative(x), angle + half_turn, angle))


def _hypot(a: Node, b: Node) -> Node:
    """An infinity wins over NaN."""
    infinite = _is_infinite(a) + _is_infinite(b)
    a, b = where(infinite, 1, a), where(infinite, 1, b)
    size = detach(apply("maximum", magnitude(a), magnitude(b)))
    is_extreme = lt(0, size) * lt(size, 1 / SQUARABLE) + lt(SQUARABLE, size)
    # A scale near size ** 0.75 keeps both the squares and the scaled gradient in range.
    scale = apply("pow", 2, floor(log(where(is_extreme, size, 1)) * (0.75 / math.log(2))))
    a, b = a / scale, b / scale
    return where(infinite, math.inf, sqrt(a * a + b * b) * scale)


def _lerp(a: Node, b: Node, weight: Operand) -> Node:
    """Starts from the nearer end, so that weights 0 and 1 give exactly ``a`` and ``b``."""
    if not isinstance(weight, Node):
        return a + (b - a) * weight if abs(weight) < 0.5 else b + (b - a) * (weight - 1)
    near = lt(magnitude(weight), 0.5)
    return where(near, a, b) + (b - a) * where(near, weight, weight - 1)


def _logarithm(base: int, a: Node) -> Node:
    """Takes out the nearest power of the base, for which the result is then exact."""
    factor = 1 / math.log(base)
    whole = floor(log(a) * factor + 0.5)
    power = apply("pow", base, whole)
    is_precise = lt(0, power) if base == 2 else lt(1 / power, math.inf)  # not if denormal
    is_usable = is_precise * lt(power, math.inf)
    return where(is_usable, whole, 0) + log(a / where(is_usable, power, 1)) * factor


def _sinc(a: Node) -> Node:
    small = lt(magnitude(a), 1e-3)
    angle, square = where(small, 1, a) * math.pi, _pow(where(small, a, 0) * math.pi, 2)
    return where(small, 1 - square * (1 / 6 - square * (1 / 120)), apply("sin", angle) / angle)


def _unless_nan(picks_first: Node, a: Node, b: Node) -> Node:
    picked = where(picks_first + _not(eq(b, b)), a, b)
    return where(eq(a, b), apply("maximum", a, b), picked) if _SPLITS_TIES else picked


def _pow(a: Operand, b: Operand) -> Node:
    if isinstance(a, Node) and not isinstance(b, Node):
        if b in (1, 2, 3, 4):
            return functools.reduce(Node.__mul__, [a] * int(b))
        if b == 0.5:
            return sqrt(a)
        if b == -0.5:
            return 1 / sqrt(a)
        if b in (-1, -2):
            return _pow(1 / a, -b)
    return apply("pow", a, b)


def _clamp(a: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    """The gradient passes at the bounds too. NaN anywhere gives NaN, and passes none."""
    raised = a if min is None else apply("maximum", a, min)
    bound = detach(raised if max is None else apply("minimum", raised, max))
    if isinstance(max, Node):
        bound = where(lt(max, raised), max, bound)
    if isinstance(min, Node):
        is_ordered = le if _SPLITS_TIES else lt  # whether min gets the gradient if it equals max
        bound = where(lt(a, min) if max is None else lt(a, min) * is_ordered(min, max), min, bound)
    tests = ([] if min is None else [le(min, a)]) + ([] if max is None else [le(a, max)])
    return where(functools.reduce(Node.__mul__, tests), a, bound)


def _torch_clamp(a: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if not _SPLITS_TIES:
        return _clamp(a, min, max)
    y = a
    if min is not None:
        y = apply("maximum", y, min) if isinstance(min, Node) else where(le(y, min), min, y)
    if max is not None:
        y = apply("minimum", y, max) if isinstance(max, Node) else where(le(max, y), max, y)
    if isinstance(min, Node) and isinstance(max, Node):  # equal bounds split no gradient
        return where(eq(min, max), _clamp(a, min, max), y)
    return y


def _hardtanh(a: Node, min_val: float = -1, max_val: float = 1) -> Node:
    return where(le(a, min_val), min_val, where(le(max_val, a), max_val, a))


def _elu(a: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    negative = expm1(_scaled(where(lt(0, a), 0, a), input_scale))
    return where(lt(0, a), _scaled(a, scale), _scaled(negative, alpha * scale))


def _softplus(a: Node, beta: float = 1, threshold: float = 20) -> Node:
    scaled = _scaled(a, beta)
    linear = lt(threshold, scaled)
    return where(linear, a, _scaled(log1p(exp(where(linear, 0, scaled))), 1 / beta))


def _log_sigmoid(a: Node) -> Node:
    negative = lt(a, 0)
    return where(negative, a, 0) - log1p(exp(where(negative, a, -a)))


def _logaddexp(a: Node, b: Node) -> Node:
    first, infinite = lt(b, a), eq(a, b) * _is_infinite(a)
    high, low = where(first, a, b), where(first, b, a)
    return high + log1p(exp(where(infinite, 0, low - high)))


def _gelu(a: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return a * sigmoid((a + a * a * a * 0.044715) * (2 * math.sqrt(2 / math.pi)))
    return a * (apply("erf", a * math.sqrt(0.5)) * 0.5 + 0.5)


def _logit(a: Node, eps: float | None = None) -> Node:
    a = a if eps is None else _clamp(a, eps, 1 - eps)
    # Two logarithms keep the gradient infinite, and not NaN, at both ends.
    scale = where(eq(a, 1), 1, detach(1 - a))
    return log(a / scale) - log((1 - a) / scale)


def _inverse_hyperbolic(a: Node, near: Callable[[Node], Node]) -> Node:
    """``near(a)``, or ``log(2a)`` for an ``a`` so large that its square might overflow."""
    large = lt(_LARGE, a)
    return where(large, log(where(large, a, 1)) + math.log(2), near(where(large, 2, a)))


def _asinh(a: Node) -> Node:
    sign = where(lt(a, 0), -1, 1)
    return sign * _inverse_hyperbolic(a * sign, lambda x: log1p(x + x * x / (sqrt(x * x + 1) + 1)))


def _acosh(a: Node) -> Node:
    return _inverse_hyperbolic(a, lambda x: log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


def _hyperbolic(a: Node, is_odd: bool) -> Node:
    """sinh or cosh. Both stay finite a little further than exp does."""
    large = lt(40, magnitude(a))
    x, far = where(large, 0, a), exp(magnitude(a) - 64) * (math.exp(64) / 2)
    if is_odd:
        return where(large, far * _sign(a), (expm1(x) - expm1(-x)) * 0.5)
    return where(large, far, (exp(x) + exp(-x)) * 0.5)


def _asin(a: Node) -> Node:
    return apply("atan", a / (sqrt(1 - a) * sqrt(1 + a) + 1)) * 2


def _acos(a: Node) -> Node:
    size = where(lt(a, 0), -a, a)
    angle = apply("atan", sqrt(1 - size) / sqrt(1 + size)) * 2
    return where(lt(a, 0), math.pi - angle, angle)


def _times_log(a: Operand, b: Operand, logarithm: Rule) -> Node:
    """Zero where ``a`` is, unless ``b`` is NaN."""
    width = (a if isinstance(a, Node) else b).width  # type: ignore[union-attr]
    a, b = (x if isinstance(x, Node) else const(x, width) for x in (a, b))
    value = logarithm(b)
    is_skipped = eq(a, 0) * eq(b, b) * _not(lt(magnitude(value), math.inf))
    return a * where(is_skipped, 0, value)


def _nan_to_num(a: Node, nan: float = 0, posinf: float = 0, neginf: float = 0) -> Node:
    finite = where(eq(a, math.inf), posinf, where(eq(a, -math.inf), neginf, a))
    return where(eq(a, a), finite, nan)


_SAME_NAME = (
    "mul neg abs maximum minimum floor sqrt exp expm1 log log1p sin cos atan erf sigmoid tanh"
)

# Rules whose result may be bool.
LOGICAL_RULES: dict[str, Rule] = {
    "lt": lt,
    "le": le,
    "eq": eq,
    "ne": _ne,
    "gt": lambda a, b: lt(b, a),
    "ge": lambda a, b: le(b, a),
    "isnan": lambda a: _not(eq(a, a)),
    "isinf": _is_infinite,
    "isposinf": lambda a: eq(a, math.inf),
    "isneginf": lambda a: eq(a, -math.inf),
    "signbit": lambda a: truth(_is_negative(a)),
    "where": _where,
    "mul": Node.__mul__,
    **dict.fromkeys(("logical_not", "bitwise_not"), _not),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: truth(a) * truth(b)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: lt(0, truth(a) + truth(b))),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: _not(eq(_not(a), _not(b)))),
}

ELEMENTWISE_RULES: dict[str, Rule] = {
    **{name: functools.partial(apply, name) for name in _SAME_NAME.split()},
    **LOGICAL_RULES,
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "div": _div,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": fmod,
    "fmax": lambda a, b: _unless_nan(le(b, a), a, b),
    "fmin": lambda a, b: _unless_nan(le(a, b), a, b),
    "copysign": _copysign,
    "heaviside": lambda a, values: where(eq(a, 0), values, lt(0, a)),
    "hypot": _hypot,
    "atan2": _atan2,
    "acosh": _acosh,
    "sinc": _sinc,
    "addcmul": lambda a, b, c, value=1: a + _scaled(b, value) * c,
    "addcdiv": lambda a, b, c, value=1: a + _scaled(b, value) / c,
    "lerp": _lerp,
    "reciprocal": lambda a: 1 / a,
    "rsqrt": lambda a: 1 / sqrt(a),
    "pow": _pow,
    "exp2": lambda a: apply("pow", 2, a),
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
    "logit": _logit,
    "logaddexp": _logaddexp,
    "xlogy": lambda a, b: _times_log(a, b, log),
    "special_xlog1py": lambda a, b: _times_log(a, b, log1p),
    "deg2rad": lambda a: a * (math.pi / 180),
    "rad2deg": lambda a: a * (180 / math.pi),
    "tan": lambda a: apply("sin", a) / apply("cos", a),
    "asin": _asin,
    "acos": _acos,
    "sinh": lambda a: _hyperbolic(a, is_odd=True),
    "cosh": lambda a: _hyperbolic(a, is_odd=False),
    "asinh": _asinh,
    "atanh": lambda a: (log1p(a) - log1p(-a)) * 0.5,
    "sign": _sign,
    "sgn": _sign,
    "ceil": lambda a: -floor(-a),
    "trunc": trunc,
    "round": _round,
    "frac": lambda a: a - trunc(a),
    "clamp": _torch_clamp,
    "clamp_min": _torch_clamp,
    "clamp_max": lambda a, max: _torch_clamp(a, None, max),
    "masked_fill": lambda a, mask, value: _where(mask, value, a),
    "nan_to_num": _nan_to_num,
    "relu": lambda a: where(le(a, 0), 0, a),
    "threshold": lambda a, threshold, value: where(le(a, threshold), value, a),
    "leaky_relu": lambda a, negative_slope=0.01: where(lt(0, a), a, a * negative_slope),
    "_prelu_kernel": lambda a, weight: where(lt(0, a), a, a * weight),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda a: (_hardtanh(a, -3, 3) + 3) / 6,
    "hardswish": lambda a: a * (_hardtanh(a, -3, 3) + 3) / 6,
    "hardshrink": lambda a, lambd=0.5: where(le(magnitude(a), lambd), 0, a),
    "softshrink": lambda a, lambd=0.5: a - _clamp(a, -lambd, lambd),
    "elu": _elu,
    "celu": lambda a, alpha=1: _elu(a, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "silu": lambda a: a * sigmoid(a),
    "mish": lambda a: a * tanh(_softplus(a, threshold=40)),
    "gelu": _gelu,
    "log_sigmoid_forward": _log_sigmoid,
}


def _whole_power(a: Operand, b: Operand) -> Any:
    """``pow`` itself is exact only for a base of two."""
    if isinstance(a, Node) and not isinstance(b, Node):
        return functools.reduce(Node.__mul__, [a] * int(b)) if b else const(1, a.width)
    if a != 2:
        raise NotImplementedError("raises an integer other than 2 to a power that is not fixed")
    return floor(apply("pow", 2, b)) if isinstance(b, Node) else 2**b


def _low_bits(a: Node, mask: Operand) -> Node:
    if isinstance(mask, Node) or mask < 0 or int(mask) & (int(mask) + 1):
        raise NotImplementedError("its mask is not a number such as 1, 3 or 7")
    return _remainder(a, mask + 1)


def _no_rule(*args: Operand) -> Node:
    raise NotImplementedError("combines the bits of integers")


# These take the place of the above where the result is an integer.
INTEGER_RULES: dict[str, Rule] = {
    "pow": _whole_power,
    "bitwise_not": lambda a: -1 - a,
    "bitwise_and": _low_bits,
    **dict.fromkeys(("bitwise_or", "bitwise_xor"), _no_rule),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), lambda a, b: a * _whole_power(2, b)),
    **dict.fromkeys(
        ("bitwise_right_shift", "__rshift__"), lambda a, b: floor(a / _whole_power(2, b))
    ),
}
