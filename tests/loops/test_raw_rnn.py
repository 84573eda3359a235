"""``raw_rnn``: a loop that a function of the user's feeds and stops."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import rnncells
from helpers.support import assert_close
from helpers.tracing import gradients


def test_raw_rnn_is_unroll_with_lengths():
    cell, xs, lengths = rnncells.LSTMCell(4, 5), torch.randn(5, 3, 4), torch.tensor([4, 0, 2])
    times = []

    def loop_fn(time, output, state, total):
        times.append(time)
        total = torch.zeros(()) if output is None else None if time == 2 else total + 1
        return time >= lengths, xs[time], state, output, total

    emits, state, total = rnncells.raw_rnn(cell, loop_fn)
    assert_close((emits, state), cell.unroll(xs[:4], lengths=lengths))
    assert times == [0, 1, 2, 3, 4] and total == 3


def test_raw_rnn_counts_the_finishing_step_and_a_finished_row_stays_so():
    def loop_fn(time, output, state, _):
        finished = torch.tensor([time == 1, time == 3])
        return finished, torch.ones(2, 4), state, {"time": torch.full((2,), time)}, None

    emits, _, loop_state = rnncells.raw_rnn(rnncells.GRUCell(4, 5), loop_fn)
    assert emits["time"].tolist() == [[1, 1], [0, 2], [0, 3]]
    assert loop_state is None


@pytest.mark.parametrize(("template", "shape"), [(None, (0, 2, 5)), (torch.zeros(7), (0, 2, 7))])
def test_raw_rnn_with_no_steps(template, shape):
    h = torch.randn(2, 5)
    emits, state, _ = rnncells.raw_rnn(
        rnncells.GRUCell(4, 5), lambda *_: ([True, True], torch.ones(2, 4), h, template, None)
    )
    assert emits.shape == shape and state is h


def test_raw_rnn_checks_what_loop_fn_returns():
    cell = rnncells.GRUCell(4, 5)
    with pytest.raises(TypeError, match="got a tuple of 2"):
        rnncells.raw_rnn(cell, lambda *_: (1, 2))
    with pytest.raises(ValueError, match=r"finished must have shape \(2,\), got \(3,\)"):
        rnncells.raw_rnn(cell, lambda *_: ([0, 0, 0], torch.ones(2, 4), None, None, None))


def test_raw_rnn_ignores_what_finished_rows_are_fed():
    cell = rnncells.GRUCell(2, 3)

    def loop_fn(time, output, state, _):
        finished = torch.tensor([time >= 1, time >= 3])
        return (
            finished,
            torch.where(finished[:, None], torch.nan, torch.ones(2, 2)),
            state,
            output,
            None,
        )

    emits = rnncells.raw_rnn(cell, loop_fn)[0]
    expected = cell.unroll(torch.ones(3, 2, 2), lengths=[1, 3])[0]
    assert_close(*(gradients(y, list(cell.parameters())) for y in (emits, expected)))


def decoders(xs, lengths, head, embed):
    """Each is a ``loop_fn``."""

    def forced(time, output, state, _):
        emit = None if output is None else torch.special.i0e(head(output))
        return time >= lengths, xs.transpose(0, 1)[:, min(time, len(xs) - 1)], state, emit, None

    def up_to_the_last_input(time, output, state, memory):
        return (
            lengths - 1 <= time,
            xs[time] * 0.9**time,
            state,
            output,
            xs[0] if time == 0 else None,
        )

    def fed_back(time, output, state, _):
        if time == 0:
            return lengths == 0, xs[0], None, None, None
        x = (
            torch.nn.functional.dropout(head(output), 0.2).tanh()
            + embed.weight[None, ..., time % 4]
        )
        return (x[:, 0] > 2.5) | (time > 20), x / time, (state.h, state.c / 2), {"x": x}, None

    def sampled(time, output, state, score):
        if output is None:
            return lengths == 0, xs[0], None, None, xs.new_zeros(4)
        chances = head(output).softmax(1)
        token = torch.multinomial(chances, 1)
        score = score + chances.gather(1, token).log().squeeze(1)
        finished = (token[:, 0] == 0) & (time > 3)
        return finished, embed(token[:, 0]), state, token.double(), score

    return {f.__name__: f for f in (forced, up_to_the_last_input, fed_back, sampled)}


@pytest.mark.parametrize("name", ["forced", "up_to_the_last_input", "fed_back", "sampled"])
def test_fused_raw_rnn_gives_the_plain_loop_s_results_and_draws(name):
    torch.manual_seed(0)
    parts = torch.nn.ModuleList(
        [rnncells.LSTMCell(4, 5), torch.nn.Linear(5, 4), torch.nn.Embedding(4, 4)]
    ).double()
    xs, lengths = torch.randn(24, 4, 4, dtype=torch.float64), torch.tensor([23, 0, 2, 9])
    loop_fn, found = decoders(xs, lengths, *parts[1:])[name], []
    for backend in ("cpu", "reference"):
        torch.manual_seed(1)
        with rnncells.use_backend(backend):
            results = rnncells.raw_rnn(parts[0], loop_fn)
        results = [y for y in tree_leaves(results) if y is not None]
        found.append((gradients(results, list(parts[0].parameters())), torch.rand(3)))
    assert_close(*found)
    assert "back end: cpu" in rnncells.explain(lambda: rnncells.raw_rnn(parts[0], loop_fn))


def test_an_index_past_the_end_raises_only_in_a_step_that_the_loop_takes():
    def loop_fn(time, output, state, _):
        return time >= torch.tensor([3, 9]), xs[time], state, output, None

    xs = torch.randn(7, 2, 4)
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        rnncells.raw_rnn(rnncells.GRUCell(4, 5), loop_fn)


@pytest.mark.parametrize(
    "feed",
    [lambda time, y: y / (7 - time), lambda time, y: y - y.mean(0)],
    ids=["infinite at the end", "rows meet"],
)
def test_what_finished_rows_compute_is_as_in_the_plain_loop(feed):
    def loop_fn(time, output, state, _):
        x = first if output is None else feed(time, output)
        return time >= torch.tensor([3, 7, 5]), x, state, output, None

    cell, first, found = rnncells.GRUCell(4, 4).double(), torch.randn(3, 4).double(), []
    for backend in ("cpu", "reference"):
        with rnncells.use_backend(backend):
            found.append(gradients(rnncells.raw_rnn(cell, loop_fn)[0], list(cell.parameters())))
    assert_close(*found)
    assert all(y.isfinite().all() for y in tree_leaves(found))


def test_a_step_past_a_row_s_end_that_would_be_infinite_reaches_no_gradient():
    class Countdown(rnncells.Cell):
        def forward(self, x, left):
            return weight * x / left, left - 1

    def loop_fn(time, output, state, _):
        state = torch.tensor([[3.0], [7.0]]) if output is None else state
        return state[:, 0] <= 0, torch.ones(2, 1), state, output, None

    weight = torch.ones(1, requires_grad=True)
    total = rnncells.raw_rnn(Countdown(), loop_fn)[0].sum()
    assert_close(torch.autograd.grad(total, weight)[0][0], total.detach())
