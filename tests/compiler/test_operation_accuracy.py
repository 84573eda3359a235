"""The compiler's formulas give torch's values and gradients where a naive formula would not.

The operands are constant rows, exact multiples, sentinel values, ties and the ends of the range.
"""

import functools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.expressions import expressions
from helpers.support import CPU_TARGETS, on_target, run_step
from rnncells.backends.walk import Walk

# Units of the last place, and the least size that they are counted at.
EXACT, RELATIVE, ABSOLUTE = (0, None), (8, None), (8, 1)


def signed(values, dtype):
    values = torch.tensor(values, dtype=torch.float64).to(dtype)
    return torch.cat([values, -values])


def ends(dtype):
    """Denormal numbers, those whose squares leave the range, and the largest."""
    info = torch.finfo(dtype)
    return [info.tiny * info.eps, info.tiny / 7, info.tiny**0.7, info.max**0.7, info.max]


def numbers(dtype):
    info = torch.finfo(dtype)
    kinks = [0, 0.25, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 6, 20, 1 - info.eps / 2, 1 + info.eps]
    overflows = [math.log(info.max) + step for step in (-0.2, 0.3, 1, 10, 30)]
    others = [
        1e-12,
        1e-4,
        1023 / 1024,
        1025 / 1024,
        7.7,
        15,
        41,
        127,
        140,
        1e4,
        1 / info.eps + 1,
        1e9,
    ]
    return [signed([*kinks, *overflows, *others, *ends(dtype), math.inf, math.nan], dtype)]


def pairs(dtype):
    values = signed([0, 0.1, 0.5, 1, 2, 3, 4, 1e9, *ends(dtype), math.inf, math.nan], dtype)
    return torch.cartesian_prod(values, values).unbind(1)


def triples(dtype):
    values = signed([0, 0.25, 1, 3, 1e9, math.inf, math.nan], dtype)
    return torch.cartesian_prod(values, values, values).unbind(1)


def multiples(dtype):
    counts = signed([*range(100), *(3.0**n for n in range(5, 60))], dtype)
    count, divisor = torch.cartesian_prod(counts, signed([0.1, 0.3, 1, 7, 1e-20], dtype)).unbind(1)
    return torch.cat([count * divisor, count / 10]), divisor.repeat(2)


def powers(dtype):
    info = torch.finfo(dtype)
    twos = range(int(math.log2(info.tiny * info.eps)), math.frexp(info.max)[1])
    tens = range(int(math.log10(info.tiny)), int(math.log10(info.max)) + 1)
    values = [2.0**n for n in twos] + [float(f"1e{n}") for n in tens]
    return [torch.tensor(values, dtype=dtype)]


def exponents(dtype):
    return [signed(range(1100), dtype)]


def cancelling(dtype):
    values = signed([0.1, 1 / 3, 7.7, 1e9], dtype)
    x, y = torch.cartesian_prod(values, values).unbind(1)
    return x, y, -x


def constant_rows(width, dtype):
    values = [0, 0.1, 1 / 3, 1, 3, 7.7, 1000.1, 1e9, 1e-30, 1e30, math.inf]
    return [signed(values, dtype)[:, None].repeat(1, width)]


def even_rows(dtype):
    return [signed([0, 0.25, 1, 3], dtype)[:, None].repeat(1, 41)]


def uneven_rows(dtype):
    row = torch.tensor([1, 2, 4, 4, -3, 0, 6, 2, 2, 1, 5, 0], dtype=dtype)
    marks = [1e9, -1e9, -1e30, math.inf, -math.inf, math.nan]
    rows = [row * scale for scale in (1, 2.0**-100, 2.0**-66, 2.0**100)] + [row + 1000]
    return [torch.stack(rows + [row.where(row != 4, mark) for mark in marks])]


def sentinels(dtype):
    x = torch.tensor([0.3, -2, 5], dtype=dtype).repeat(2, 1)
    return x, torch.full_like(x, -1e17), torch.full_like(x, 1e17)


STATISTICS = """
x.mean(1); x.var(1); x.std(1); x.std(1, correction=0); torch.std_mean(x, 1)[0]; x.norm(dim=1)
x.norm(1, 1); F.normalize(x); F.layer_norm(x, x.shape[1:]); F.rms_norm(x, x.shape[1:], eps=0.25)
x > x.mean(1, True)
"""
# Where torch's own result is rounding noise for some rows, the exact value follows the arrow.
NO_DEVIATION = """
x.mean(1) -> x[:, 0]; x.var(1) -> 0 * x[:, 0]; x.std(1) -> 0 * x[:, 0]; F.group_norm(x, 1) -> 0 * x
F.layer_norm(x, x.shape[1:]) -> 0 * x
(x - x.mean(1, True)) / (x.std(1, keepdim=True) + 1e-8) -> 0 * x
"""
WIDTHS = (3, 7, 41, 49, 107, 1000)

# The operands x, y and z; the error allowed in a value; the formulas. Those that are detached have
# a gradient that torch itself computes coarsely at some of these operands.
TABLE = [
    (numbers, EXACT, """
        x.floor(); x.ceil(); x.round(); x.trunc(); x.frac(); x.sign(); x.abs(); x.relu(); x.isinf()
        x.isnan(); x.isfinite(); x.nan_to_num(1, 2, 3); x.clamp(-1, 1); x.clamp(min=0)
        1 / x.round(); 1 / x.trunc(); 1 / x.ceil(); x % 0.1; x % -3; x // 0.1; x // -3; 3 % x; x % 0
        x // 0; x.fmod(0.1); x % math.inf; x // math.inf; x > 0; x.bool(); x.where(x != 0, 2)
        F.relu6(x); F.hardtanh(x); F.hardshrink(x); F.softshrink(x); F.threshold(x, 0.5, 2)
        F.leaky_relu(x); x.square(); x.reciprocal(); x / 0.3; x ** 0; x * 1e-20 * 1e-20 * 1e30
        x.copysign(-1); x + 1e-38; x.tanh() > 0; x.exp() > 0; x.sigmoid() > 0; x.expm1() > 0
    """),
    (numbers, RELATIVE, """
        x.sqrt(); x.rsqrt(); x ** 3; x ** 4; x ** -1; x ** -2; x ** -0.5; x ** 1.75; x ** -3
        2 ** x; 0.3 ** x; 0 ** x; x.exp(); x.exp2(); x.expm1(); x.log(); x.log2(); x.log10()
        x * (x + 1e-38).log(); x.logit(); x.logit(0.25); x.sin(); x.cos(); x.tan(); x.asin()
        x.acos(); x.atan(); x.sinh(); x.cosh(); x.tanh(); x.asinh(); x.acosh(); x.atanh(); x.erf()
        x.sigmoid(); F.logsigmoid(x); F.softplus(x); F.softplus(x, 2, 3); F.softsign(x); F.elu(x)
        F.selu(x); F.celu(x, 2); F.mish(x); F.hardsigmoid(x).detach(); F.hardswish(x); x.log1p()
    """),
    (numbers, ABSOLUTE, "F.silu(x); F.gelu(x); F.gelu(x, approximate='tanh'); x.sinc().detach()"),
    (pairs, EXACT, """
        x * y; x / y; x % y; x // y; x.fmod(y); x.div(y, rounding_mode='trunc'); x.maximum(y)
        x.minimum(y); x.fmax(y); x.fmin(y); x.clamp(min=y); x.clamp(max=y); x.heaviside(y); x <= y
        x != y; x.logical_xor(y); x.copysign(y.nan_to_num()); x.lerp(y, 1) == y; x.lerp(y, 0) == x
    """),
    (pairs, RELATIVE, """
        x.hypot(y).detach(); x.atan2(y).detach(); x ** y; x.lerp(y, 0.9); x.lerp(y, 0.1)
    """),
    (pairs, ABSOLUTE, "x.logaddexp(y); x.tanh().detach() * y; x.tanh().detach() * 1e38"),
    (triples, EXACT, "x.clamp(y, z); x.where(y > 0, z)"),
    (triples, RELATIVE, """
        x.lerp(y, z); x.addcmul(y, z, value=2); x.addcdiv(y, z, value=2); x.atan2(y); x.hypot(y)
        (x * 1e25).hypot(y * 1e25) * 1e-25; (x * 1e-25).hypot(y * 1e-25) * 1e25
    """),
    (triples, ABSOLUTE, "x.sinc()"),
    (multiples, EXACT, """
        x % y; x // y; x.fmod(y); x.div(y, rounding_mode='trunc'); x % 0.1; x // 0.1; x.fmod(-0.3)
        x.div(0.1, rounding_mode='floor'); x.div(0.1, rounding_mode='trunc'); (x * 10 + 1).floor()
    """),
    (powers, EXACT, "x.log2().floor(); x.log2().ceil(); x.log10().floor(); x.log10().ceil()"),
    (exponents, EXACT, "x.exp2(); 2 ** x"),
    (cancelling, EXACT, "x * y + z * y; x * y + -(x * y * 1)"),
    (sentinels, ABSOLUTE, """
        y + z + F.linear(x, w, w[0]); y + 1e17 + x @ w; y + x @ w + z
        x @ w + y + z + F.linear(x, w)
    """),
    (uneven_rows, ABSOLUTE, STATISTICS),
    *((functools.partial(constant_rows, width), EXACT, NO_DEVIATION) for width in WIDTHS),
    (even_rows, ABSOLUTE, STATISTICS),
]  # fmt: skip
CASES = [(make, error, text) for make, error, texts in TABLE for text in expressions(texts)]


def step(text, params, inputs, states):
    names = dict(zip("wxyz", [*params, *inputs], strict=False), torch=torch, F=F, math=math)
    return [eval(text, names).to(inputs[0].dtype)], []


def results(text, operands, is_fused):
    """The value, and the gradient for each operand if there is one."""
    leaves = [torch.atleast_2d(x).clone().requires_grad_() for x in operands]
    w = torch.arange(9).view(3, 3).to(leaves[0])
    if is_fused:
        (y,), _ = run_step(
            (step, text), [w], [x[None] for x in leaves], [], Walk(1, len(leaves[0]))
        )
        y = y[0]
    else:  # with a stride torch takes its scalar code, which is the same on every processor
        (y,), _ = step(text, [w], [torch.stack([x, x], -1)[..., 0] for x in leaves], [])
    upstream = 0.5 ** (torch.arange(y.numel()) % 3).view(y.shape).to(y)
    if not y.requires_grad or re.search(
        "//|heaviside|3 %", text
    ):  # torch has no derivative for them
        return [y]
    return [y, *torch.autograd.grad(y, leaves, upstream, materialize_grads=True)]


def assert_matches(actual, choices, ulps, least, operands, ignored=False):
    """Each element is near one of the choices, relative to its size or to ``least``."""
    eps = torch.finfo(actual.dtype).eps
    is_right = torch.as_tensor(ignored)
    for expected in (x.detach().to(actual.dtype) for x in choices):
        is_near = (actual - expected).abs() <= ulps * eps * expected.abs().clamp(min=least)
        is_same = (actual == expected) | (actual.isnan() & expected.isnan())
        is_right = is_right | is_same | (is_near & expected.isfinite())
    found = [*(x for x in map(torch.atleast_2d, operands) if x.shape == actual.shape), actual]
    wrong = torch.stack([*found, choices[0]], -1)[~is_right][:6].tolist()
    assert not wrong, f"operands, ours and torch's: {wrong}"


def name(value):
    return value if isinstance(value, str) else getattr(value, "__name__", "")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("make", "error", "text"), CASES, ids=name)
def test_values_and_gradients(make, error, text, dtype):
    operands, (text, _, exact) = make(dtype), text.partition(" -> ")
    ulps, least = error[0], error[1] or 16 * torch.finfo(dtype).tiny / torch.finfo(dtype).eps
    # Where float32 leads torch astray, its answer in float64 is right too.
    answers = [results(exact or text, xs, False) for xs in (operands, map(Tensor.double, operands))]
    values, *gradients = zip(*answers, strict=True)
    # A gradient has no meaning where the value is not finite, or torch's own is NaN. That of
    # a row's statistic comes from sums over the row, so is as precise as the row's largest.
    no_value = ~values[0].isfinite().view(len(values[0]), -1)
    for target in CPU_TARGETS:
        with on_target(target):
            y, *found = results(text, operands, is_fused=True)
        assert_matches(y, values, ulps, least, operands)
        for g, choices in zip(found, () if exact else gradients, strict=False):
            size = 1 if operands[0].dim() == 1 else choices[0].abs().amax(1, True).clamp(min=1)
            assert_matches(g, choices, 64, size, operands, no_value | choices[0].isnan())
