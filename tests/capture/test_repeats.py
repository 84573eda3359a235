"""A repeated ``scan`` or ``unroll`` takes a short way, and still sees every change."""

import pytest
import torch

import rnncells
from bench import loops, passes
from helpers.support import assert_close
from rnncells.capture import repeats
from rnncells.compat import paths
from rnncells.runtime import entrance


@pytest.fixture
def long_ways(monkeypatch):
    monkeypatch.setattr(repeats, "_known", {})
    calls, run = [], entrance.run
    monkeypatch.setattr(entrance, "run", lambda call: calls.append(call) or run(call))
    return calls


@pytest.mark.parametrize("name", ["biquad", "crf_forward", "neural_ode", "ea_lstm"])
def test_a_second_call_gives_the_same_bits(name, long_ways):
    case = loops.CASES[name](T=5, B=7)
    first, second = (passes.run(rnncells.scan, case, True, probe=True) for _ in range(2))
    assert len(long_ways) == 1
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_changes_between_calls_take_effect(long_ways):
    gain, options = torch.tensor(0.5), {"function": torch.tanh}

    def step(x, h):
        return (options["function"](x + gain * h),) * 2

    def check(xs, **way):
        time_major = xs.transpose(0, 1) if way.get("batch_first") else xs
        order = -1 if way.get("reverse") else 1
        h, outputs = torch.ones(3, 2), []
        for x in list(time_major)[::order]:
            outputs.append(h := step(x, h)[0])
        expected = torch.stack(outputs[::order], int("batch_first" in way)), h
        assert_close(rnncells.scan(step, xs, torch.ones(3, 2), **way), expected)

    check(torch.randn(4, 3, 2))
    gain.mul_(3)
    check(torch.randn(6, 3, 4)[..., ::2], reverse=True)
    check(torch.randn(3, 5, 2), batch_first=True)
    assert len(long_ways) == 1
    options["function"] = torch.sin
    check(torch.randn(4, 3, 2))
    options["function"] = torch.special.i0e
    with pytest.warns(UserWarning, match="i0e"):
        check(torch.randn(4, 3, 2))


def test_a_view_that_negates_its_memory(long_ways):
    def step(x, h):
        return (x + h,) * 2

    xs = torch.randn(4, 3, 1, dtype=torch.complex64).conj().imag
    for _ in range(2):
        assert_close(rnncells.scan(step, xs, torch.zeros(3, 1))[0], xs.cumsum(0))
    assert len(long_ways) == 1


class Mixed(rnncells.Cell):
    """It has a dict for a state, noise, and a tensor that is no parameter."""

    def __init__(self):
        super().__init__()
        self.mix, self.memory = torch.nn.Linear(24, 24).double(), torch.randn(24).double()

    def initial_state(self, x):
        return {"h": torch.zeros_like(x)}

    def forward(self, x, state):
        h = torch.tanh(self.mix(state["h"]) + x * self.memory) + torch.rand_like(x)
        return (h, h * h), {"h": h}


def test_a_cell_repeats_with_lengths_and_second_derivatives(long_ways):
    cell, xs = Mixed(), torch.randn(4, 2, 24).double().requires_grad_()

    def results(**options):
        torch.manual_seed(1)
        (y, total), state = cell.unroll(xs, **options)
        loss, sources = y.square().sum() + total.sum() + state["h"].sum(), [xs, *cell.parameters()]
        first = torch.autograd.grad(loss, sources, retain_graph=True)
        slope = torch.autograd.grad(loss, xs, create_graph=True)[0]
        return y, total, state, first, torch.autograd.grad(slope.square().sum(), sources)

    for options in ({}, {"reverse": True}, {"lengths": [4, 2]}):
        cell.memory = torch.randn(24).double()
        with rnncells.use_backend("reference"):
            expected = results(**options)
        assert_close(results(**options), expected)
    assert len(long_ways) == 1
    with pytest.raises(ValueError, match="must have shape"):
        cell.unroll(xs, {"h": torch.zeros(2, 1).double()})
    torch.compiler.reset()
    assert_close(results(**options), expected)
    assert len(long_ways) == 2


class FromOnes(rnncells.Cell):
    def initial_state(self, x):
        return {"total": torch.ones_like(x)}

    def forward(self, x, state):
        return state["total"] + x, {"total": state["total"] + x}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("loop", [rnncells.Cell.unroll, rnncells.scan])
def test_a_none_in_a_dict_still_means_the_initial_state(loop, trains):
    cell, xs = FromOnes(), torch.randn(4, 3, 2, requires_grad=trains)
    assert_close(loop(cell, xs, {"total": torch.zeros(3, 2)})[0], xs.cumsum(0))
    for mask in (None, torch.ones(4, 3, dtype=torch.bool)):
        assert_close(loop(cell, xs, {"total": None}, mask=mask)[0], 1 + xs.cumsum(0))


def test_a_repeat_finds_tensors_under_any_name_or_key(long_ways):
    class Holder:
        shared = torch.randn(2)

    holder, name = Holder(), "a name"
    table = {"it's": torch.randn(2), (1, 2): [torch.randn(2)]}
    setattr(holder, name, torch.randn(2))

    def step(x, h):
        return (x * table["it's"] + h * table[1, 2][0] + getattr(holder, name) + holder.shared,) * 2

    for _ in range(2):
        table["it's"], table[1, 2][0], Holder.shared, vars(holder)[name] = map(torch.randn, [2] * 4)
        xs, h = torch.randn(2, 3, 2), torch.randn(3, 2)
        assert_close(rnncells.scan(step, xs, h)[1], step(xs[1], step(xs[0], h)[1])[1])
    assert len(long_ways) == 1


@pytest.mark.parametrize("path", ["print(L['x'])", "L[L['x']]", "other['x']", "L['x'] + 1"])
def test_a_path_of_an_unknown_form_is_refused(path):
    with pytest.raises(ValueError, match=r"unknown form|malformed"):
        paths.reader([path], {})
