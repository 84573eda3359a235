"""A step samples from ``torch.distributions`` while that checks its arguments."""

import pytest
import torch
from torch import distributions

import rnncells
from helpers.support import assert_close

SAMPLERS = {
    "normal": lambda y: distributions.Normal(y, y.exp()).rsample(),
    "categorical": lambda y: y - distributions.Categorical(logits=y).sample()[:, None],
    "log_prob": lambda y: distributions.Normal(y, 2.0).log_prob(
        distributions.Bernoulli(y.sigmoid()).sample()
    ),
}


@pytest.fixture(autouse=True)
def arguments_are_checked(monkeypatch):
    """Another test's torch.compile turns that off."""
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)


@pytest.mark.parametrize("name", SAMPLERS)
def test_samples_are_those_of_the_plain_loop(name):
    x, found = torch.randn(6, 3, 4, dtype=torch.float64, requires_grad=True), []

    def step(x, h):
        h = SAMPLERS[name](torch.tanh(x + h))
        return h, h

    for backend in ("cpu", "reference"):
        torch.manual_seed(0)
        with rnncells.use_backend(backend):
            y, _ = rnncells.scan(step, x, torch.zeros_like(x[0]))
        found.append((y, torch.autograd.grad(y.sin().sum(), x)))
    assert_close(*found)


def test_a_bad_argument_raises_as_in_torch():
    def step(scale, h):
        h = distributions.Normal(h, scale).sample()
        return h, h

    scales, h = torch.ones(5, 3, 2), torch.zeros(3, 2)
    assert "back end: cpu" in rnncells.explain(lambda: rnncells.scan(step, scales, h))
    scales[3, 1] = -1
    with pytest.raises(ValueError, match="Expected parameter scale"):
        rnncells.scan(step, scales, h)
