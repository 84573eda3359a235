"""torch's FLOP counter and profiler see the loops."""

import collections
import contextlib

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.flop_counter import FlopCounterMode

import rnncells

X = torch.randn(5, 3, 4)


def count(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("x", [X, pack_sequence([X[:, 0], X[:2, 1]])], ids=["padded", "packed"])
def test_a_layer_counts_as_torchs(mode, x):
    theirs = torch.nn.GRU(4, 6, 2, bidirectional=True)
    ours = rnncells.convert(theirs)
    with mode():
        assert count(lambda: ours(x)) == count(lambda: theirs(x)) > 0


@pytest.mark.parametrize("frozen", [False, True])
def test_the_backward_pass_counts_the_gradients_that_are_wanted(frozen):
    theirs = torch.nn.GRU(4, 6, batch_first=True)
    theirs.weight_hh_l0.requires_grad_(not frozen)
    x, h = X.clone().requires_grad_(frozen), torch.randn(1, 5, 6, requires_grad=True)
    ours = rnncells.convert(theirs)
    expected = count(lambda: theirs(x, h)[0].sum().backward())
    assert count(lambda: ours(x, h)[0].sum().backward()) == expected > count(lambda: ours(x, h))


class Remembering(rnncells.Cell):
    """Its state is a matrix, and both sides of its product belong to the row."""

    def initial_state(self, x):
        return x.new_zeros(x.shape[0], 40, 40)

    def forward(self, x, memory):
        x = x.repeat(1, 10)
        memory = memory + x[:, :, None] * x[:, None]
        return torch.bmm(memory, x[:, :, None])[:, :, 0], memory


def test_a_users_cell_counts_as_its_own_loop_also_when_exported():
    cell, x = Remembering(), X.clone().requires_grad_()
    program = torch.export.export(rnncells.Recurrent(cell), (x,))
    assert torch.ops.rnncells.loop.default in [node.target for node in program.graph.nodes]
    module, expected = program.module(), count(lambda: [cell(step) for step in x])
    assert count(lambda: module(x)) == count(lambda: cell.unroll(x)) == expected > 0
    assert count(lambda: module(x)[0].sum().backward()) == 3 * expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: rnncells.LSTM(4, 6),
        lambda: rnncells.Recurrent(rnncells.LSTMCell(4, 6, peepholes=True)),
        lambda: rnncells.quantize(rnncells.Recurrent(rnncells.LSTMCell(4, 6, layer_norm=True))),
    ],
    ids=["layer", "cell", "int8"],
)
def test_the_profiler_names_each_loop(make):
    model = make()
    trains = any(p.requires_grad for p in model.parameters())
    with torch.profiler.profile() as profile, rnncells.use_backend("cpu"):
        with torch.no_grad():
            model(X)
        y = model(X)[0]
        if trains:
            y.sum().backward()
    names = collections.Counter(event.name for event in profile.events())
    assert (names["rnncells::forward_loop"], names["rnncells::backward_loop"]) == (2, trains)
