"""NaN and infinity spoil a gradient only where they do in autograd, which skips unused branches."""

import functools
import itertools
import math

import pytest
import torch

import rnncells
from helpers.support import TARGETS, on_target, run_step
from rnncells.backends.walk import Walk

WIDTH = 4


def predicting(w, v, x, h):
    """The last input reaches only the final state."""
    return [h], [torch.tanh(h @ w + x @ w.t() + v)]


def delayed(w, v, x, a, b, c):
    """An input takes three steps to reach the output."""
    return [a * v], [torch.tanh(b @ w) + a / 2, b * c.sigmoid(), torch.sin(x * v) * v[0]]


def normalizing(w, v, x, h, mean):
    new = torch.nn.functional.layer_norm(h + x, (WIDTH,), v)
    return [h - mean, new @ w], [new, mean.lerp(x, 0.25)]


def forgetting(w, v, x, h, last):
    """Only the last input reaches the second final state."""
    return [h @ w], [h.tanh() * v, (x * v).exp()]


STEPS = {predicting: 1, delayed: 3, normalizing: 2, forgetting: 2}  # and their states


def step(function, params, inputs, states):
    return function(*params, *inputs, *states)


def operands(function, steps, batch):
    shapes = [(WIDTH, WIDTH), (WIDTH,), (steps, batch, WIDTH), *[(batch, WIDTH)] * STEPS[function]]
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def plain(function, w, v, x, *states, reverse=False):
    outputs = []
    for x_t in x.flip(0) if reverse else x:
        ys, states = function(w, v, x_t, *states)
        outputs.append(ys)
    return [*(torch.stack(ys) for ys in zip(*outputs, strict=True)), *states]


def fused(function, w, v, x, *states, reverse=False, lengths=None, resets=None):
    walk = Walk(*x.shape[:2], (reverse,), lengths=lengths)
    ys, finals = run_step((step, function), [w, v], [x], [h[None] for h in states], walk, resets)
    return [*ys, *finals]


def gradients(run, tensors, fed, device="cpu"):
    leaves = [x.to(device, copy=True).requires_grad_() for x in tensors]
    results = run(*leaves)
    loss = sum(results[i].sin().sum() for i in fed)
    return [g.cpu() for g in torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, equal_nan=True)


def losses(function):
    """Each result alone, and the first with the last."""
    count = len(plain(function, *operands(function, 1, 1)))
    return [*zip(range(count)), (0, count - 1)]


@pytest.mark.parametrize("function", STEPS)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(("steps", "reverse"), [(1, False), (5, False), (5, True)])
@pytest.mark.parametrize("name", ["interpreter", "cpu"])
def test_a_bad_input_at_any_step_under_any_loss(name, function, bad, steps, reverse):
    theirs, ours = (functools.partial(run, function, reverse=reverse) for run in (plain, fused))
    for t, fed in itertools.product(range(steps), losses(function)):
        tensors = operands(function, steps, 2)
        tensors[2][t, 1] = bad
        with on_target(name):
            assert_same(gradients(ours, tensors, fed), gradients(theirs, tensors, fed))


def test_a_bad_weight_that_only_the_new_state_reads():
    tensors = operands(predicting, 1, 2)
    tensors[0][1, 2] = math.nan
    theirs, ours = (functools.partial(run, predicting) for run in (plain, fused))
    with on_target("cpu"):
        assert_same(gradients(ours, tensors, [0]), gradients(theirs, tensors, [0]))


@pytest.mark.parametrize("name", [name for name in TARGETS if name != "reference"])
@pytest.mark.parametrize("function", [predicting, delayed])
def test_each_row_gives_what_it_gives_alone(name, function):
    tensors, lengths = operands(function, 5, 3), torch.tensor([2, 5, 4])
    tensors[2][lengths - 1, range(3)] = math.nan

    def alone(w, v, x, *states):
        rows = [(x[:n, i : i + 1], *(h[i : i + 1] for h in states)) for i, n in enumerate(lengths)]
        return [torch.cat([plain(function, w, v, *row)[0] for row in rows])]

    expected = gradients(alone, tensors, [0])
    assert all(g.isfinite().all() for g in expected)
    with on_target(name) as device:
        ours = functools.partial(fused, function, lengths=lengths)
        assert_same(gradients(ours, tensors, [0], device), expected)


@pytest.mark.parametrize("function", STEPS)
def test_each_episode_gives_what_it_gives_alone(function):
    tensors, resets = operands(function, 8, 2), (torch.arange(8) == 4)[:, None].repeat(1, 2)
    tensors[2][3] = math.nan

    def alone(w, v, x, *states):
        first = plain(function, w, v, x[:4], *states)
        second = plain(function, w, v, x[4:], *map(torch.zeros_like, states))
        outputs = zip(first[: -len(states)], second, strict=False)
        return [*map(torch.cat, outputs), *second[-len(states) :]]

    for fed in losses(function):
        with on_target("cpu"):
            actual = gradients(functools.partial(fused, function, resets=resets), tensors, fed)
        assert_same(actual, gradients(alone, tensors, fed))


def test_a_layers_final_state_does_not_feel_an_earlier_episode():
    layer, x = rnncells.LSTM(3, WIDTH), torch.randn(6, 2, 3)
    x[1], resets = math.nan, (torch.arange(6) == 3)[:, None].repeat(1, 2)
    finals = layer(x, resets=resets)[1][0], layer(x[3:])[1][0]
    assert_same(*(torch.autograd.grad(h.sum(), list(layer.parameters())) for h in finals))


def test_a_compiled_call_whose_final_state_is_not_in_the_loss():
    def run(w, v, x, h):
        return rnncells.scan(lambda x, h: (h, torch.tanh(h @ w + x @ w.t() + v)), x, h)

    tensors = operands(predicting, 5, 2)
    tensors[2][-1] = math.nan
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    expected = gradients(functools.partial(plain, predicting), tensors, [0])
    assert_same(gradients(compiled, tensors, [0]), expected)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("compiled", [False, True])
def test_results_that_the_loss_ignores_give_no_gradient(target, compiled):
    used, unused = (torch.ones(2, device=target, requires_grad=True) for _ in range(2))

    def step(x, state):
        h, total = state
        infinite = (h * 0).log() * unused
        return infinite, (h + x * used, total + infinite)

    def model(xs):
        return rnncells.scan(step, xs, (xs[0], xs[0]))[1][0]

    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    run(torch.ones(3, 4, 2, device=target)).sum().backward()
    assert used.grad.tolist() == [12, 12] and unused.grad is None
