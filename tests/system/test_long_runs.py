"""Errors that would only show with time: over a whole training run, and over 100,000 steps."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from helpers.sampling import one_in
from helpers.support import CPU_TARGETS, TOLERANCE, on_target, threads, twins
from helpers.tracing import python_loop
from helpers.user_cells import Custom


@pytest.fixture(autouse=True)
def engine_on_one_thread():
    with on_target("cpu"), threads(1):
        yield


def train(module, run, dtype, updates=300):
    """Learns to sum the last two inputs. Gives the losses and the final weights."""
    module = module.to(dtype)
    optimizer, losses = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9), []
    torch.manual_seed(1)
    for _ in range(updates):
        x = torch.randn(6, 8, 4, dtype=dtype)
        wanted = (x + F.pad(x, (0, 0, 0, 0, 1, -1)))[..., :2] / 4
        loss = F.mse_loss(run(module, x)[..., :2], wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses), [param.detach() for param in module.parameters()]


def assert_same_run(ours, theirs, dtype):
    (losses, weights), tolerance = theirs, {torch.float32: 1e-5, torch.float64: 1e-13}[dtype]
    assert losses[-10:].mean() < 0.5 * losses[:10].mean()
    torch.testing.assert_close(ours, (losses, weights), rtol=0, atol=tolerance)


def padded(layer, x):
    return layer(x)[0]


def packed(layer, x):
    y, _ = layer(pack_padded_sequence(x, [6, 2, 5, 6, 4, 6, 6, 3], enforce_sorted=False))
    return pad_packed_sequence(y)[0]


TWINS = {
    "lstm": ("lstm", {}, padded),
    "gru": ("gru", {"num_layers": 2, "dropout": 0.2}, padded),
    "rnn": ("tanh", {"bidirectional": True}, padded),
    "packed": ("lstm", {"num_layers": 2, "bidirectional": True, "dropout": 0.2}, packed),
}


@one_in(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", TWINS)
def test_a_layer_trains_as_torchs_does(name, dtype):
    kind, options, run = TWINS[name]
    assert_same_run(*(train(layer, run, dtype) for layer in twins(kind, 4, 20, **options)), dtype)


def test_a_users_cell_trains_as_its_plain_loop_does():
    cell = Custom(lambda cell, y, h: F.dropout(y, 0.1) + 0.2 * F.layer_norm(h, (6,), eps=1))
    runs = (lambda cell, x: cell.unroll(x)[0], lambda cell, x: python_loop(cell, x)[0])
    assert_same_run(
        *(train(copy.deepcopy(cell), run, torch.float32) for run in runs), torch.float32
    )


STEPS, WINDOW = 100_000, 10_000


def long_results(layer, x, upstream):
    x = x.to(layer.weight_hh_l0.dtype, copy=True).requires_grad_()
    y, _ = layer(x)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream.to(y))]


@functools.cache
def long_case(kind):
    """Operands that bfloat16 holds exactly, and the results in float64.

    Those come from the engine, since torch's loop is too slow for a test. Torch confirms the
    outputs at the end, and the input's gradient at the start, where each has come furthest.
    """
    torch.manual_seed(0)
    ours, theirs = (layer.bfloat16().double() for layer in twins(kind, 4, 8))
    for layer in (ours, theirs) if kind != "tanh" else ():
        layer.bias_hh_l0.data[:8], layer.bias_hh_l0.data[8:16] = -3, 3  # a memory of 20 steps
    x, upstream = torch.randn(STEPS, 1, 4).bfloat16(), torch.randn(STEPS, 1, 8).bfloat16()
    exact = long_results(ours, x, upstream)
    with torch.no_grad():
        last = theirs(x[-2500:].double())[0][-1]
    first = long_results(theirs, x[:2500], upstream[:2500])[1][0]
    torch.testing.assert_close((exact[0][-1], exact[1][0]), (last, first), rtol=0, atol=1e-11)
    return ours, x, upstream, exact


def long_errors(kind, dtype):
    """Relative errors: of outputs and input gradients by window, and of each weight's gradient."""
    layer, x, upstream, exact = long_case(kind)
    found = long_results(copy.deepcopy(layer).to(dtype), x, upstream)
    windows = [STEPS // WINDOW] * 2 + [1] * len(exact[2:])
    return [
        (a.double() - e).detach().reshape(n, -1).norm(dim=1) / e.detach().reshape(n, -1).norm(dim=1)
        for a, e, n in zip(found, exact, windows, strict=True)
    ]


@pytest.mark.parametrize("build", CPU_TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
def test_errors_do_not_grow(kind, dtype, build):
    with on_target(build):
        outputs, inputs, *weights = long_errors(kind, dtype)
    for errors in (outputs, inputs):
        assert errors.max() < min(TOLERANCE[dtype], 1.5 * errors.min())
    assert max(weights) < TOLERANCE[dtype]


@pytest.mark.parametrize("build", CPU_TARGETS)
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_long_memory_keeps_its_gradients_in_bfloat16(kind, build):
    layer = twins(kind, 4, 8, bidirectional=True)[0].bfloat16()
    for bias in (layer.bias_hh_l0, layer.bias_hh_l0_reverse):
        bias.data[:8], bias.data[8:16] = -7, 7  # a memory of 1,000 steps
    x, upstream = torch.randn(3000, 2, 4).bfloat16(), torch.randn(3000, 2, 16).bfloat16()
    exact = long_results(copy.deepcopy(layer).double(), x, upstream)
    with on_target(build):
        found = long_results(layer, x, upstream)
    for a, e in zip(found, exact, strict=True):
        assert (a - e).norm() < TOLERANCE[torch.bfloat16] * e.norm()
