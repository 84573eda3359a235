"""The random wrappers: rates, scaling, what shares a mask, seeds, eval mode and gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rnncells
from helpers.support import assert_close, check, evaluate, on_target
from helpers.tracing import python_loop, unroll
from helpers.user_cells import Custom
from rnncells import DropoutCell, DropoutWrapper, LSTMCell, LSTMState, ZoneoutCell
from rnncells import StateHistoryCell as History
from rnncells import VariationalDropoutCell as Variational
from rnncells.cells import masks

T, B, H = 6, 40, 50
ONES = torch.ones(T, B, H)
RUNS = pytest.mark.parametrize("run", [unroll, python_loop])


class Echo(rnncells.Cell):
    """Its output is what it was given, and its new state is all ones."""

    def initial_state(self, x):
        return LSTMState(torch.ones_like(x), torch.ones_like(x))

    def forward(self, x, state):
        return torch.cat([x, *state], 1), self.initial_state(x)


def assert_rate(hits, rate):
    assert abs(hits.double().mean() - rate) <= 4.5 * (rate * (1 - rate) / hits.numel()) ** 0.5


def assert_dropped(x, rate):
    assert_rate(x == 0, rate)
    assert x.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])


@pytest.mark.parametrize("rate", [0, 0.001, 0.0038, 0.3, 0.5, 0.9, 0.999, 1])
def test_bulk_masks_have_the_exact_rate_everywhere(rate):
    mask = masks.draw((500_001, 7), rate, torch.ones(7))
    assert mask.count_nonzero() == mask.sum()
    for part in (mask, *mask.unbind(1), mask[:100_000], mask[-100_000:]):
        assert_rate(part, rate)
    assert_rate(mask[:, 0] * mask[:, 1], rate**2)


@RUNS
@pytest.mark.parametrize("wrap", [lambda cell: cell, ZoneoutCell])
def test_dropout_cell(run, wrap):
    cell = wrap(DropoutCell(0.3))
    y, state = run(cell, ONES)
    assert_dropped(y, 0.3)
    assert state == () and not torch.equal(y[0], y[1])
    assert torch.equal(run(cell.eval(), ONES)[0], ONES)
    assert not run(wrap(DropoutCell(1)), ONES)[0].any()


@RUNS
def test_variational_masks_last_a_sequence(run):
    y, state = run(Variational(Echo(), 0.2, 0.4), ONES)
    x, h, c = y[0].chunk(3, 1)
    assert (y == y[0]).all() and not torch.equal(x[0], x[1])
    assert_dropped(x, 0.2)
    assert_dropped(h, 0.4)
    assert_rate((x == 0) & (h == 0), 0.08)
    assert (c == 1).all() and (state.h == 1).all()
    y, _ = run(Variational(Echo(), drop_outputs=0.6), ONES)
    assert_dropped(y[0], 0.6)
    assert (y == y[0]).all()
    y, _ = run(Variational(Echo(), 0.2, 0.4, 0.3, per_row=False), ONES)
    assert (y == y[0, 0]).all() and (y == 0).any()


@pytest.mark.parametrize("hooked", [False, True])
def test_variational_masks_are_new_at_each_unroll_and_reset(hooked):
    cell = rnncells.SequentialRNNCell(Variational(LSTMCell(H, H), drop_outputs=0.5))
    if hooked:
        cell.register_forward_hook(lambda *_: None)
    by_hand = cell(ONES[0])[0] == 0
    first, second = (cell.unroll(ONES)[0] == 0 for _ in range(2))
    assert (first == first[0]).all() and not torch.equal(first, second)
    assert not torch.equal(first[0], by_hand) and torch.equal(cell(ONES[0])[0] == 0, by_hand)
    with pytest.raises(ValueError, match=r"call reset\(\)"):
        cell(ONES[0, :1])
    cell.reset()
    assert not torch.equal(cell(ONES[0])[0] == 0, by_hand)


@RUNS
def test_dropout_wrapper_masks_are_fresh(run):
    y, state = run(DropoutWrapper(Echo(), 0.2, 0.4), ONES)
    x, h, c = y.chunk(3, 2)
    assert_dropped(x, 0.2)
    assert_dropped(h[1:], 0.4)
    assert_dropped(state.h, 0.4)
    assert_rate((h[1] == 0) & (h[2] == 0), 0.16)
    assert (h[0] == 1).all() and (c == 1).all()
    assert_dropped(run(DropoutWrapper(Echo(), drop_outputs=0.6), ONES)[0], 0.6)
    _, state = run(DropoutWrapper(Echo(), 0, 0.4, state_filter=lambda _: (False, True)), ONES)
    assert_dropped(state.c, 0.4)
    assert (state.h == 1).all()
    with pytest.raises(TypeError, match="state_filter must give bools"):
        run(DropoutWrapper(Echo(), 0, 0.4, state_filter=lambda _: (False,)), ONES)


def test_state_dropout_reaches_every_h_of_a_stack():
    stack = rnncells.SequentialRNNCell(LSTMCell(H, H), rnncells.GRUCell(H, H))
    _, ((h, c), top) = DropoutWrapper(stack, 0, 0.4).unroll(ONES)
    assert_rate(torch.cat([h, top]) == 0, 0.4)
    assert c.all()


def zoned(cell, run):
    """Where the output, h and c kept their old values, and the first two."""
    x = torch.randn(T, B, H)
    if run is unroll:
        (y, ((h, c), _)), _ = History(cell).unroll(x)
    else:
        state, steps = None, []
        for step in x:
            y, state = cell(step, state)
            steps.append((y, *state[0]))
        y, h, c = map(torch.stack, zip(*steps, strict=True))
    return [v == torch.cat([torch.zeros(1, B, H), v[:-1]]) for v in (y, h, c)], y, h


@RUNS
def test_zoneout_rates_and_sharing(run):
    (y, h, c), _, _ = zoned(ZoneoutCell(LSTMCell(H, H), 0.2, 0.4), run)
    for kept, rate in [(y, 0.2), (h, 0.4), (c, 0.4), (y & h, 0.08), (h & c, 0.16)]:
        assert_rate(kept, rate)
    assert_rate(h[0] & h[1], 0.16)
    (kept, _, _), y, h = zoned(ZoneoutCell(LSTMCell(H, H), 0.3, 0.3), run)
    assert_rate(kept, 0.3)
    assert torch.equal(y, h)


@RUNS
def test_zoneout_in_eval_mode(run):
    base, x, (h, c, old) = LSTMCell(4, 4), torch.randn(3, 2, 4), torch.randn(3, 2, 4)
    y, new = base(x[0], (h, c))
    mean = 0.25 * old + 0.75 * y
    expected = mean[None], ((0.4 * h + 0.6 * new.h, 0.4 * c + 0.6 * new.c), mean)
    assert_close(run(ZoneoutCell(base, 0.25, 0.4).eval(), x[:1], ((h, c), old)), expected)
    assert_close(run(ZoneoutCell(base, 0, 0.4, expectation=False).eval(), x), base.unroll(x))


@pytest.mark.parametrize("wrap", [Variational, DropoutWrapper, ZoneoutCell])
def test_seeds(wrap):
    cell, x = wrap(LSTMCell(H, H), 0.3, 0.3), torch.randn(20, B, H)
    results = []
    for seed, backend in [(1, "cpu"), (1, "reference"), (2, "cpu")]:
        torch.manual_seed(seed)
        with on_target(backend):
            results.append(cell.unroll(x)[0])
    assert_close(results[0], results[1])
    assert not torch.allclose(results[0], results[2], atol=1e-2)


@RUNS
@pytest.mark.parametrize("wrap", [Variational, DropoutWrapper])
def test_dropout_in_eval_mode_is_the_base(wrap, run):
    base, x = LSTMCell(4, 5), torch.randn(3, 2, 4)
    assert_close(run(wrap(base, 0.5, 0.5, 0.5).eval(), x), base.unroll(x))


def test_a_variational_unroll_has_the_masks_and_gradients_of_steps_by_hand():
    cell, args = Variational(LSTMCell(4, 5), 0.4, 0.4, 0.4), (torch.randn(4, 3, 4),)
    with on_target("cpu"):
        check(cell, args, evaluate(cell, args, call=python_loop), "cpu", call=unroll)


@pytest.mark.parametrize("wrap", [DropoutWrapper, ZoneoutCell])
def test_gradients_match_finite_differences(wrap):
    cell = wrap(LSTMCell(2, 3), 0.3, 0.4).double()

    def seeded(x):
        torch.manual_seed(4)
        return cell.unroll(x)[0]

    with on_target("cpu"):
        assert torch.autograd.gradcheck(seeded, torch.randn(4, 2, 2).double().requires_grad_())


def noisy(activation=torch.tanh):
    cell = Custom(lambda cell, y, h: F.dropout(activation(y), 0.5))
    cell.i2h = nn.Linear(6, 6)
    return cell


def zoneout_stack(*cells):
    return rnncells.ZoneoutCell(rnncells.SequentialRNNCell(*cells), 0.2, 0.5)


OWN_DROPOUT = {
    "variational": lambda: rnncells.VariationalDropoutCell(noisy(), 0.2, 0.5, 0.3),
    "stack": lambda: zoneout_stack(noisy(), rnncells.DropoutCell(0.3), noisy()),
    "partly fused": lambda: zoneout_stack(noisy(), noisy(torch.special.i0e), noisy()),
    "both ways": lambda: rnncells.BidirectionalCell(zoneout_stack(noisy()), zoneout_stack(noisy())),
    "residual_fn": lambda: rnncells.ResidualCell(noisy(), lambda x, y: F.dropout(x, 0.5) + y),
}


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize("name", OWN_DROPOUT)
def test_a_wrapped_cell_with_its_own_dropout_draws_alike_everywhere(name):
    cell, x, results = OWN_DROPOUT[name](), torch.randn(5, 3, 6), []
    for backend in ("auto" if name == "partly fused" else "cpu", "reference"):
        torch.manual_seed(1)
        with rnncells.use_backend(backend):
            results.append(cell.unroll(x))
    assert_close(*results)


@pytest.mark.parametrize(
    "make", [lambda: DropoutCell(0.5), lambda: ZoneoutCell(LSTMCell(256, 256), 0, 0.5)]
)
def test_a_captured_wrapper_draws_its_plain_loops_large_masks(make):
    cell, args = make(), (torch.randn(2, 64, 256),)
    cell.register_forward_pre_hook(lambda module, args: None)
    with on_target("reference"):
        expected = evaluate(cell, args, dtype=torch.float32, call=unroll)
    with on_target("cpu"):
        assert_close(evaluate(cell, args, dtype=torch.float32, call=unroll), expected)


def test_a_dropout_cell_stepped_by_hand_draws_torchs_masks():
    results = []
    for call in (lambda: DropoutCell(0.3)(ONES[0])[0], lambda: F.dropout(ONES[0], 0.3)):
        torch.manual_seed(1)
        results.append(call())
    assert torch.equal(*results)
