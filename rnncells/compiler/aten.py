"""torch's elementwise operations in terms of the graph's, by ATen name.

A rule takes the operation's arguments with a node in place of each tensor. At a kink it passes the
gradient that torch passes, and a branch that is not taken never turns a gradient into NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from rnncells.compiler.graph import Node, Operand, apply, const
from rnncells.compiler.ops import where

Rule = Callable[..., Node]

# From this version on, clamp, fmax and fmin split the gradient between tensors that tie, and clamp
# passes none at a bound that is a number.
_SPLITS_TIES = torch.__version__ >= "2.14.0.dev0"

exp, expm1, log, log1p, sqrt, tanh, sigmoid, floor, lt, le, eq = (
    functools.partial(apply, op)
    for op in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "floor", "lt", "le", "eq")
)


def _scaled(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else x * factor


def _not(a: Node) -> Node:
    return eq(a, 0)


def _truth(a: Node) -> Node:
    return a if a.op in ("lt", "le", "eq") else _not(_not(a))


def _ne(a: Node, b: Operand) -> Node:
    return _truth(a) if b == 0 else _not(eq(a, b))


def _where(condition: Node, a: Operand, b: Operand) -> Node:
    """``where`` takes any number but zero as true, so a test for that can go."""
    inner = condition.args[0] if condition.op == "eq" else condition
    is_test = inner.op == "eq" and condition.args[1] is inner.args[1] is const(0, inner.width)
    return where(inner.args[0] if is_test else condition, a, b)


def _sign(a: Node) -> Node:
    return lt(0, a) - lt(a, 0)


def _trunc(a: Node) -> Node:
    return where(lt(a, 0), -floor(-a), floor(a))


def _round(a: Node) -> Node:
    low = floor(a)
    is_odd = low - floor(low * 0.5) * 2
    return low + where(eq(a - low, 0.5), is_odd, lt(0.5, a - low))


def _div(a: Node, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":  # a quotient that only rounds up to a whole number is below it
        return _round((a - _remainder(a, b)) / b)
    return a / b if rounding_mode is None else _trunc(a / b)


def _remainder(a: Operand, b: Operand) -> Node:
    """Exact where the product is; otherwise off by the rounding of ``a``, but within its range."""
    rest = a - floor(apply("div", a, b)) * b
    return where(lt(rest * b, 0), rest + b, rest)


def _copysign(a: Node, b: Operand) -> Node:
    negative = lt(b, 0) + lt(1 / b, 0) if isinstance(b, Node) else a * 0 + (math.copysign(1, b) < 0)
    return apply("abs", a) * where(negative, -1, 1)


def _atan2(y: Node, x: Node) -> Node:
    steep = lt(apply("abs", x), apply("abs", y))
    larger = where(steep, y, x)
    angle = apply("atan", where(steep, x, y) / where(eq(larger, 0), 1, larger))
    half_turn = _copysign(const(math.pi, y.width), apply("copy", y))
    return where(steep, half_turn * 0.5 - angle, angle + where(lt(x, 0), half_turn, 0))


def _sinc(a: Node) -> Node:
    angle = where(eq(a, 0), 1, a) * math.pi
    return where(eq(a, 0), 1, apply("sin", angle) / angle)


def _unless_nan(picks_first: Node, a: Node, b: Node) -> Node:
    picked = where(picks_first + _not(eq(b, b)), a, b)
    return where(eq(a, b), apply("maximum", a, b), picked) if _SPLITS_TIES else picked


def _pow(a: Operand, b: Operand) -> Node:
    if isinstance(a, Node) and not isinstance(b, Node):
        if b in (1, 2, 3, 4):
            return functools.reduce(Node.__mul__, [a] * int(b))
        if b == 0.5:
            return sqrt(a)
        if b in (-0.5, -1, -2):
            return 1 / _pow(a, -b)
    return apply("pow", a, b)


def _clamp(a: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    """The gradient passes at the bounds too, and a bound that is NaN gives NaN."""
    if min is not None:
        a = where(lt(a, min) + _not(eq(min, min)) if isinstance(min, Node) else lt(a, min), min, a)
    if max is not None:
        a = where(lt(max, a) + _not(eq(max, max)) if isinstance(max, Node) else lt(max, a), max, a)
    return a


def _torch_clamp(a: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if not _SPLITS_TIES:
        return _clamp(a, min, max)
    y = a
    if min is not None:
        y = apply("maximum", y, min) if isinstance(min, Node) else where(le(y, min), min, y)
    if max is not None:
        y = apply("minimum", y, max) if isinstance(max, Node) else where(le(max, y), max, y)
    if isinstance(min, Node) and isinstance(max, Node):  # bounds that meet split nothing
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
    first, infinite = lt(b, a), eq(a, b) * eq(apply("abs", a), math.inf)
    high, low = where(first, a, b), where(first, b, a)
    return high + log1p(exp(where(infinite, 0, low - high)))


def _gelu(a: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return a * sigmoid((a + a * a * a * 0.044715) * (2 * math.sqrt(2 / math.pi)))
    return a * (apply("erf", a * math.sqrt(0.5)) * 0.5 + 0.5)


def _logit(a: Node, eps: float | None = None) -> Node:
    a = a if eps is None else _clamp(a, eps, 1 - eps)
    return log(a / (1 - a))


def _asinh(a: Node) -> Node:
    sign = where(lt(a, 0), -1, 1)
    a = a * sign
    large = lt(1e8, a)  # the square would overflow, and 1 no longer counts beside it
    small = where(large, 0, a)
    near = log1p(small + small * small / (sqrt(small * small + 1) + 1))
    return sign * where(large, log(where(large, a, 1)) + math.log(2), near)


def _asin(a: Node) -> Node:
    return apply("atan", a / (sqrt((1 - a) * (1 + a)) + 1)) * 2


def _nan_to_num(a: Node, nan: float, posinf: float, neginf: float) -> Node:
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
    "isinf": lambda a: eq(apply("abs", a), math.inf),
    "where": _where,
    "mul": Node.__mul__,
    **dict.fromkeys(("logical_not", "bitwise_not"), _not),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: _truth(a) * _truth(b)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: lt(0, _truth(a) + _truth(b))),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: _not(eq(_not(a), _not(b)))),
}

ELEMENTWISE_RULES: dict[str, Rule] = {
    **{name: functools.partial(apply, name) for name in _SAME_NAME.split()},
    **LOGICAL_RULES,
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, "floor"),
    "remainder": _remainder,
    "fmod": lambda a, b: a - _trunc(a / b) * b,
    "fmax": lambda a, b: _unless_nan(le(b, a), a, b),
    "fmin": lambda a, b: _unless_nan(le(a, b), a, b),
    "copysign": _copysign,
    "heaviside": lambda a, values: where(eq(a, 0), values, lt(0, a)),
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "atan2": _atan2,
    "acosh": lambda a: log(a + sqrt((a - 1) * (a + 1))),
    "sinc": _sinc,
    "addcmul": lambda a, b, c, value=1: a + _scaled(b * c, value),
    "addcdiv": lambda a, b, c, value=1: a + _scaled(b / c, value),
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "reciprocal": lambda a: 1 / a,
    "rsqrt": lambda a: 1 / sqrt(a),
    "pow": _pow,
    "exp2": lambda a: exp(a * math.log(2)),
    "log2": lambda a: log(a) * (1 / math.log(2)),
    "log10": lambda a: log(a) * (1 / math.log(10)),
    "logit": _logit,
    "logaddexp": _logaddexp,
    "tan": lambda a: apply("sin", a) / apply("cos", a),
    "asin": _asin,
    "acos": lambda a: apply("atan", sqrt((1 - a) / (1 + a))) * 2,
    "sinh": lambda a: (expm1(a) - expm1(-a)) * 0.5,
    "cosh": lambda a: (exp(a) + exp(-a)) * 0.5,
    "asinh": _asinh,
    "atanh": lambda a: (log1p(a) - log1p(-a)) * 0.5,
    "sign": _sign,
    "sgn": _sign,
    "ceil": lambda a: -floor(-a),
    "trunc": _trunc,
    "round": _round,
    "frac": lambda a: a - _trunc(a),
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
    "hardsigmoid": lambda a: _hardtanh(a, -3, 3) / 6 + 0.5,
    "hardswish": lambda a: a * (_hardtanh(a, -3, 3) / 6 + 0.5),
    "hardshrink": lambda a, lambd=0.5: where(le(apply("abs", a), lambd), 0, a),
    "softshrink": lambda a, lambd=0.5: a - _clamp(a, -lambd, lambd),
    "elu": _elu,
    "celu": lambda a, alpha=1: _elu(a, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "silu": lambda a: a * sigmoid(a),
    "mish": lambda a: a * tanh(_softplus(a, threshold=40)),
    "gelu": _gelu,
    "log_sigmoid_forward": _log_sigmoid,
}
