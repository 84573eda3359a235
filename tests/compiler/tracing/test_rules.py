"""The tracer's rules give torch's values, dtypes, gradients and random numbers, or they refuse."""

import pytest
import torch

from helpers import expressions as texts
from helpers.expressions import expressions
from helpers.rules import Expression
from helpers.support import TOLERANCE
from rnncells.compiler.ir.checks import BadArgument, BadIndex, LargeInteger
from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing.rows import MixesRows

GROUPS = (
    *(texts.REDUCTIONS, texts.SELECTIONS, texts.LOOKUPS, texts.LAYOUTS, texts.IMAGES),
    *(texts.LAYERS, texts.LINEAR_ALGEBRA, texts.COMPLEX, texts.INTEGERS, texts.IN_PLACE),
)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def assert_alike(actual, expected, tolerance):
    for i, (a, e) in enumerate(zip(actual, expected, strict=True)):
        scale = e.abs().nan_to_num(0, 0).max().item() if e.is_floating_point() else 0
        scale = e.abs().max().item() if e.is_complex() else scale
        atol = tolerance * max(scale, 1)
        torch.testing.assert_close(
            a, e, rtol=0, atol=atol, equal_nan=True, msg=lambda text, i=i: f"tensor {i}: {text}"
        )


def check(text, dtype, target="cpu"):
    case = Expression(text, dtype)
    expected, actual = case.plainly(), case.fused(target)
    assert_alike(actual, expected, TOLERANCE[dtype])
    assert_alike(case.gradients(actual), case.gradients(expected), TOLERANCE[dtype])


@pytest.mark.parametrize("text", expressions("".join(GROUPS)))
def test_values_dtypes_and_gradients(text):
    check(text, torch.float64)


def test_the_graphs_own_meaning_passes_gradients_from_a_shared_maximum():
    check("x * v.max(0)[0]", torch.float64, "reference")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("text", expressions(texts.SAMPLERS))
def test_a_seed_gives_the_plain_loops_numbers(text, dtype):
    check(text, dtype)


ACROSS_ROWS = """
x.flip(0); x.roll(1); x.roll(15, 0); x.cumsum(0); x.softmax(0); x.sort(0); x.cummax(0); x.tril()
x[-9:]; x.tril(99); x - x.max(); x * rows[:, None]; x[rows - 1]; x[k[:, 0] % 3]; x[rows, rows]
x[rows.flip(0), k[:, 0]]; x.split(9)[0]; x.take(k); x[0].expand_as(x); F.pad(x, (0, 0, 1, -1))
x.t().reshape(x.shape); x * torch.randn(12); x * torch.rand(()); x * m.any(); put(x, 0, 1)
F.batch_norm(x, None, None, training=True); x.scatter(0, k % 3, 1); x.index_add(0, rows * 0, y)
x * F.mse_loss(x, y); torch.cdist(x, y)[:, :2]; put(x, (0, k[:, 0]), 1); torch.fft.fft(x, dim=0)
x * x.diagonal()[:, None]
"""


@pytest.mark.parametrize("text", expressions(ACROSS_ROWS))
def test_rows_that_meet_are_never_taken_for_one_rows_step(text):
    with pytest.raises(MixesRows):
        Expression(text).traced()


@pytest.mark.parametrize("text", ["x * len(x)", "x * torch.ones_like(x).sum()"])
def test_the_batch_size_shows_in_the_graph(text):
    """Capture compares two such traces."""
    first, second = (Expression(text).traced(batch).graph for batch in (3, 5))
    assert first.outputs != second.outputs


REFUSED = {
    "x[m]": "not fixed",
    "F.one_hot(k)": "needs num_classes",
    "x.topk(2, sorted=False)": "order of its results",
    "r.repeat(1, 4).sort()": "more than 512",
    "x.median()": "arguments that are not fused",
    "x.scatter(1, k, 2, reduce='add')": "arguments that are not fused",
    "x.scatter_reduce(1, k, y, 'prod')": "takes the prod",
    "F.embedding(k, w, sparse=True)": "sparse",
    "F.interpolate(a, 7)": "whole number",
    "F.grid_sample(g, g[..., :2], 'nearest', align_corners=True)": "only bilinear",
    "r[:, :33].diag_embed().inverse()": "up to 32 rows",
    "z.asin()": "on complex numbers",
    "i | j": "bits of integers",
    "i & 5": "mask",
    "i ** j": "power",
    "x * torch.empty_like(x)": "nothing has filled",
    "(x * 2).detach_()": "detach_",
    "(x * 2).data.clamp_(0)": "does not own",
    "(z * 2).conj().mul_(2)": "does not own",
    "(x * 2)[:, None].expand(-1, 2, -1).add_(1)": "one place twice|more than one element",
    "x.as_strided((3, 6), (12, 2))": "lies in memory",
    "x.view(torch.int64)": "bits",
    "torch.randn_like(a.mT)": "transposed",
    "torch.randint(2**60, x.shape)": "too large",
    "torch.rand(x.shape, generator=torch.Generator())": "generator",
}


@pytest.mark.parametrize("text", REFUSED)
def test_a_rule_that_cannot_match_torch_refuses(text):
    with pytest.raises(Unfusable, match=REFUSED[text]):
        Expression(text).traced()


FAILING = {
    "x.gather(1, k - 1)": BadIndex,
    "w[k + 9]": BadIndex,
    "x[rows, k[:, 0] - 24]": BadIndex,
    "x.scatter(1, k[:, :1] + 12, 0)": BadIndex,
    "F.one_hot(k, 5)": BadArgument,
    "x.scatter(1, k * 0, y)": BadArgument,
    "j // i": BadArgument,
    "(q * 0).inverse()": BadArgument,
    "torch.linalg.cholesky(-s)": BadArgument,
    "torch.multinomial(x, 1)": BadArgument,
    "torch.bernoulli(x)": BadArgument,
    "torch.normal(x, y)": BadArgument,
    "u * 99": LargeInteger,
    "i * 2**23": LargeInteger,
    "i % (2**31 - 1)": LargeInteger,
    "i.masked_fill(m, 2**30 + 1)": LargeInteger,
    "n.long()": LargeInteger,
}


@pytest.mark.parametrize("text", FAILING)
def test_values_that_a_graph_cannot_take_fail_a_check(text):
    with pytest.raises(FAILING[text]):
        Expression(text, torch.float32).fused()
