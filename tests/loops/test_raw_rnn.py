"""``raw_rnn``: a loop that a function of the user's feeds and stops."""

import pytest
import torch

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
