"""``raw_rnn``, ``Stateful`` and the operations on padded sequences."""

import copy

import numpy
import pytest
import torch
from torch.utils._pytree import tree_leaves

import rnncells
from examples.gallery import DreamerGRU
from helpers.support import assert_close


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


MODULES = {
    "layer": lambda: rnncells.LSTM(4, 5, 2),
    "cell": lambda: rnncells.Recurrent(rnncells.LSTMCell(4, 5)),
    "learned start": lambda: rnncells.Recurrent(DreamerGRU(4, 5)),
}
every_module = pytest.mark.parametrize("kind", MODULES)


@every_module
def test_chunks_equal_the_whole(kind):
    module, xs = MODULES[kind](), torch.randn(7, 3, 4)
    stream = rnncells.Stateful(module)
    outputs = [stream(chunk)[0] for chunk in xs.split([1, 4, 2])]
    assert_close((torch.cat(outputs), stream.state), module(xs))
    assert not any(h.requires_grad for h in tree_leaves(stream.state))
    assert list(stream.state_dict()) == [f"module.{name}" for name in module.state_dict()]


@every_module
@pytest.mark.parametrize("rows", [[0, -1], torch.tensor([True, False, True])])
def test_resetting_rows(kind, rows):
    module, xs = MODULES[kind](), torch.randn(4, 3, 4)
    stream = rnncells.Stateful(module)
    stream(xs[:2])
    stream.reset(rows)
    resets = torch.zeros(4, 3)
    resets[2, ::2] = 1
    assert_close(stream(xs[2:])[0], module(xs, resets=resets)[0][2:])


@every_module
def test_a_new_batch_size_needs_a_reset(kind):
    stream = rnncells.Stateful(MODULES[kind]())
    stream(torch.randn(2, 3, 4))
    with pytest.raises(ValueError, match=r"has 3 rows but the input has 1; call reset\(\)"):
        stream(torch.randn(2, 1, 4))
    with pytest.raises(ValueError, match="indices below 3"):
        stream.reset([3])
    stream.reset()
    assert stream(torch.randn(2, 1, 4))[0].shape == (2, 1, 5)


def restarted_rows(rows, batch):
    stream = rnncells.Stateful(rnncells.GRU(4, 5))
    stream(torch.randn(2, batch, 4))
    stream.reset(rows)
    return (stream.state[0] == 0).all(1).nonzero()[:, 0].tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rows", "batch", "expected"),
    [
        (torch.tensor([0, 0, 0, 1]), 4, [3]),
        ([1, 0, 1], 3, [0, 2]),
        ([0, 0], 2, []),
        (numpy.array([1, 1]), 2, [0, 1]),
        (numpy.array([1, 0, 0])[::-1], 3, [2]),
        (torch.tensor([0, 1], dtype=torch.uint8), 2, [1]),
        (torch.tensor([[0.0], [1.0]]), 2, [1]),
        ([0, 1], 2, [0, 1]),
        (torch.tensor([0, 1]), 3, [0, 1]),
        (torch.tensor([2, 0, 0]), 3, [0, 2]),
        (torch.tensor(0), 1, [0]),
        ([], 2, []),
    ],
)
def test_rows_are_told_from_a_mask(rows, batch, expected):
    assert restarted_rows(rows, batch) == expected


def test_rows_that_may_be_either_are_indices_with_a_warning():
    with pytest.warns(UserWarning, match="pass bools"):
        assert restarted_rows(torch.tensor([0, 1]), 2) == [0, 1]
    for rows in (torch.tensor([1], dtype=torch.uint8), [0.5, 1.0]):
        with pytest.raises(ValueError, match="one truth value for each of 2 rows"):
            restarted_rows(rows, 2)


def test_the_state_can_be_assigned_copied_and_converted():
    layer, x, h = rnncells.GRU(4, 5), torch.randn(2, 3, 4), torch.randn(1, 3, 5)
    stream = rnncells.Stateful(layer)
    stream.state = h
    assert_close(copy.deepcopy(stream).double()(x.double()), layer(x, h), torch.float32)
    assert torch.equal(stream.state, h)


def test_stateful_compiles():
    layer, xs = rnncells.LSTM(4, 5), torch.randn(6, 3, 4)
    compiled = torch.compile(rnncells.Stateful(layer), fullgraph=True, backend="aot_eager")
    assert_close(torch.cat([compiled(chunk)[0] for chunk in xs.split(2)]), layer(xs)[0])


def test_a_backward_direction_cannot_be_streamed():
    with pytest.raises(ValueError, match="one way"):
        rnncells.Stateful(rnncells.GRU(4, 5, bidirectional=True))


@pytest.mark.parametrize("batch_first", [False, True])
def test_sequence_operations(batch_first):
    rows = torch.tensor([[1.0, 2, 3, 9], [9, 9, 9, 9], [4, 5, 6, 7]], requires_grad=True)
    lengths, turn = [3, 0, 4], (lambda x: x if batch_first else x.transpose(0, 1))
    x = turn(rows.where(rows != 9, torch.nan))[..., None]
    masked = rnncells.sequence_mask(x, lengths, -1, batch_first)
    assert turn(masked)[..., 0].tolist() == [[1, 2, 3, -1], [-1] * 4, [4, 5, 6, 7]]
    flipped = rnncells.sequence_reverse(masked, lengths, batch_first=batch_first)
    assert turn(flipped)[..., 0].tolist() == [[3, 2, 1, -1], [-1] * 4, [7, 6, 5, 4]]
    last = rnncells.sequence_last(x, lengths, batch_first=batch_first)
    assert last.tolist() == [[3], [0], [7]]
    assert torch.autograd.grad(last.sum(), rows)[0].tolist() == [
        [0, 0, 1, 0],
        [0] * 4,
        [0, 0, 0, 1],
    ]
    with pytest.raises(ValueError, match="from 0 to 4, got 5"):
        rnncells.sequence_last(x, [1, 5, 1], batch_first=batch_first)
