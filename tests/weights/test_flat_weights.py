"""All of a module's weights as one vector: flattening, splitting and loading."""

import pytest
import torch

import rnncells
from helpers.support import KINDS, twins
from rnncells import flatten_rnn_params as flatten


def test_known_lengths():
    assert flatten(rnncells.LSTM(7, 10)).shape == (760,)
    assert flatten(rnncells.LSTM(50, 50, 3).unfuse()).shape == (61_200,)


def test_pieces_are_views_and_take_gradients():
    flat = torch.zeros(760, requires_grad=True)
    rnncells.split_rnn_params(flat, "lstm", 1, 7, 10)["l0_h2h_weight"].sum().backward()
    assert flat.grad.nonzero().flatten().tolist() == list(range(280, 680))
    array = flat.grad.numpy()
    rnncells.split_rnn_params(array, "lstm", 1, 7, 10)["l0_h2h_bias"][-1] = 5
    assert array[-1] == 5


@pytest.mark.parametrize(
    ("shape", "args", "message"),
    [
        ((761,), ("lstm", 1, 7, 10), r"760 values, got shape \(761,\)"),
        ((1, 760), ("lstm", 1, 7, 10), "must be a vector"),
        ((760,), ("rnn", 1, 7, 10), "mode must be one of"),
        ((760,), ("gru", 1, 7, 10, False, 3), "projection_size needs mode='lstm'"),
        ((760,), ("lstm", 0, 7, 10), "num_layers must be at least 1"),
    ],
)
def test_bad_splits(shape, args, message):
    with pytest.raises(ValueError, match=message):
        rnncells.split_rnn_params(torch.zeros(shape), *args)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_flat_weights_go_between_layers_and_stacks(kind, bias):
    options = {"bidirectional": True, "bias": bias}
    source = twins(kind, 4, 5, 2, **options)[1]
    name, more = KINDS[kind]
    lazy = getattr(rnncells, name)(None, 5, 2, **options, **more)
    layer = twins(kind, 4, 5, 2, **options)[0]
    rnncells.load_rnn_params(lazy, flatten(source).detach().double().numpy())
    rnncells.load_rnn_params(layer.unfuse(), flatten(source))
    for module in (lazy, layer):
        torch.testing.assert_close(module.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_bad_vector_changes_nothing():
    layer = rnncells.GRU(2, 3, bias=False)
    before = flatten(layer)
    for flat, message in [(before[1:], "63 values"), (before + 1, "l0_i2h_bias in flat is not")]:
        with pytest.raises(ValueError, match=message):
            rnncells.load_rnn_params(layer, flat)
    assert torch.equal(flatten(layer), before)
