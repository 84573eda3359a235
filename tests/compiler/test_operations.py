"""Each of torch's operations that the compiler takes gives torch's values and gradients."""

import pytest
import torch
import torch.nn.functional as F

import rnncells
from helpers.expressions import ELEMENTWISE, ROWS, expressions
from helpers.support import assert_close, run_step
from rnncells.backends.walk import Walk
from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing.trace import trace

REFUSED = {
    "torch.special.i0e(x)": "aten.special_i0e",
    "x - x.mean(0)": "rows of the batch",
    "x * x.repeat(1, 9).sum(0)[:12]": "rows of the batch",
    "x.roll(3, 0)": "picks among the rows",
    "x[:100]": "picks among the rows",
    "(x @ y.t()) @ x": "rows of the batch",
    "x.add_(1)": "does not own",
    "x * v.mul_(2)": "does not own",
    "(x * 2).detach().mul_(2)": "does not own",
    "x.half().float()": "converts to torch.float16",
    "x.sigmoid().bernoulli()": "draws random numbers",
    "x * x.sum().item()": "_local_scalar_dense",
}


def step(text, params, inputs, states):
    names = dict(zip("vwxy", [*params, *inputs], strict=True), torch=torch, F=F)
    return [eval(text, names)], []


@pytest.mark.parametrize("text", expressions(ELEMENTWISE) + expressions(ROWS))
def test_values_and_gradients(text):
    v, w, x, y = (torch.randn(s).double() for s in [(12,), (12, 12), (2, 5, 12), (2, 5, 12)])
    x[0], y[0, :2] = (x[0] * 2).round() / 2, y[0, :2].round()  # kinks and ties
    leaves = [t.requires_grad_() for t in (v, w, x, y)]
    results = []
    for backend in ("cpu", "reference"):
        with rnncells.use_backend(backend):
            (output,), _ = run_step((step, text), leaves[:2], leaves[2:], [], Walk(2, 5))
        loss = (output * torch.arange(output.numel()).view(output.shape).cos()).sum()
        results.append([output, torch.autograd.grad(loss, leaves, materialize_grads=True)])
    assert_close(*results)


@pytest.mark.parametrize("text", REFUSED)
def test_refusals_say_why(text):
    with pytest.raises(Unfusable, match=REFUSED[text]):
        trace((step, text), ((12,), (12,)), (), ((12,), (12, 12)))
