"""``Stateful`` carries a module's state from one chunk of a sequence to the next."""

import copy

import numpy
import pytest
import torch
from torch.utils._pytree import tree_leaves

import rnncells
from examples.gallery import DreamerGRU
from helpers.support import assert_close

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


def test_stateful_around_a_fused_layer_resets_rows():
    layer, xs = (
        rnncells.Recurrent(rnncells.ResidualCell(rnncells.GRU(6, 6, 2))),
        torch.randn(4, 2, 6),
    )
    stream = rnncells.Stateful(layer)
    stream(xs[:2])
    stream.reset([1])
    stream(xs[:0])
    assert_close(stream(xs[2:])[0], layer(xs, resets=[[0, 0], [0, 0], [0, 1], [0, 0]])[0][2:])
