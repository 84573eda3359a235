"""The dense cells' options, and input sizes that are inferred."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_map

import rnncells
from helpers.engine_calls import shortcut_calls
from helpers.support import CELLS, assert_close, check, evaluate, on_target
from helpers.tracing import check_compiled, python_loop, unroll
from rnncells import GRUCell, LSTMCell, LSTMPCell, RNNCell
from rnncells.cells.equations import ACTIVATIONS

OPTIONS = {
    "peepholes": lambda: LSTMCell(4, 5, peepholes=True, cell_clip=0.4),
    "all": lambda: LSTMPCell(4, 5, 3, peepholes=True, proj_clip=0.3, layer_norm=True),
    "lstm norm": lambda: LSTMCell(4, 5, layer_norm=True, bias=False),
    "reset before": lambda: GRUCell(4, 5, reset_after=False, recurrent_activation="softsign"),
    "gru norm": lambda: GRUCell(4, 5, layer_norm=True),
    "reset before, norm": lambda: GRUCell(4, 5, reset_after=False, layer_norm=True),
    "rnn norm": lambda: RNNCell(4, 5, layer_norm=True),
}


def randomized(cell):
    for param in cell.parameters():
        torch.nn.init.uniform_(param, -1, 1)
    return cell


def check_against_loop(cell, device):
    x = torch.randn(3, 2, 4)
    args = (x, tree_map(torch.randn_like, cell.initial_state(x[0])))
    check(cell, args, evaluate(cell, args, call=python_loop), device, call=unroll)


@pytest.mark.parametrize("name", OPTIONS)
def test_options_on_every_back_end(target, name):
    check_against_loop(randomized(OPTIONS[name]()), target)


@pytest.mark.parametrize("name", OPTIONS | CELLS)
def test_inference_by_hand_runs_on_the_engine(name):
    cell, x = randomized((OPTIONS | CELLS)[name]()), torch.randn(3, 2, 4)
    expected = evaluate(cell, (x,), call=python_loop)[0]
    general = mock.patch.object(cell, "_params", side_effect=AssertionError("the general route"))
    with torch.no_grad(), general, shortcut_calls() as taken:
        assert_close(python_loop(cell, x), expected, torch.float32)
        assert_close(cell.unroll(x), expected, torch.float32)
    assert taken == [True] * 4


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_named_activations_are_fused(name):
    cell, x = RNNCell(4, 5, activation=name, bias=False), torch.randn(2, 4)
    others = {"swish": F.silu, "hard_sigmoid_keras3": F.hardsigmoid}
    others["hard_sigmoid_keras2"] = lambda x: F.hardsigmoid(1.2 * x)
    function = others.get(name) or getattr(F, name)
    assert_close(cell(x)[0], function(x @ cell.i2h_weight.T))
    with on_target("cpu") as device:
        check_against_loop(cell, device)


def norm(x, gain):
    return (x - x.mean(1, True)) / (x.var(1, False, True) + 1e-5).sqrt() * gain


def test_layer_norm_lstm_is_the_papers():
    cell, (x, h, c) = randomized(LSTMCell(5, 5, layer_norm=True)), torch.randn(3, 2, 5)
    total = norm(x @ cell.i2h_weight.T, cell.i2h_norm_weight) + cell.i2h_bias + cell.h2h_bias
    i, f, g, o = (total + norm(h @ cell.h2h_weight.T, cell.h2h_norm_weight)).chunk(4, 1)
    new_c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    new_h = o.sigmoid() * (norm(new_c, cell.c_norm_weight) + cell.c_norm_bias).tanh()
    assert_close(cell(x, (h, c))[1], (new_h, new_c))


def test_layer_norm_gru_and_rnn_are_the_papers():
    gru, (x, h) = GRUCell(5, 5, layer_norm=True, bias=False), torch.randn(2, 2, 5)
    x_rz, x_n = (norm(part, 1) for part in (x @ gru.i2h_weight.T).split(10, 1))
    h_rz, h_n = (norm(part, 1) for part in (h @ gru.h2h_weight.T).split(10, 1))
    r, z = (x_rz + h_rz).sigmoid().chunk(2, 1)
    assert_close(gru(x, h)[0], z * h + (1 - z) * (x_n + r * h_n).tanh())
    rnn = randomized(RNNCell(5, 5, layer_norm=True))
    total = norm(x @ rnn.i2h_weight.T + h @ rnn.h2h_weight.T, rnn.norm_weight)
    assert_close(rnn(x, h)[0], (total + rnn.i2h_bias + rnn.h2h_bias).tanh())


def test_a_callable_activation_may_change_or_have_parameters():
    slope = [0.1]
    cell, x = GRUCell(4, 5, activation=lambda x: F.leaky_relu(x, slope[0])), torch.randn(3, 2, 4)
    before = cell.unroll(x)[0]
    slope[0] = 0.9
    assert not torch.allclose(cell.unroll(x)[0], before)
    assert_close(cell.unroll(x), python_loop(cell, x))
    learned = RNNCell(4, 5, activation=torch.nn.PReLU())
    assert learned.activation.weight.item() == 0.25
    check_against_loop(learned, "cpu")


def test_a_callable_activation_compiles_to_one_graph():
    cell = LSTMCell(4, 3, activation=lambda x: 2 * x.tanh(), cell_clip=0.5)
    check_compiled(rnncells.Recurrent(cell), (4,), "eager")


@pytest.mark.parametrize("change", ["prune", "weight norm", "tensor", "hidden"])
def test_weights_are_read_by_attribute(change):
    cell, x = LSTMCell(4, 5), torch.randn(3, 2, 4)
    twin = copy.deepcopy(cell)
    if change == "prune":
        prune.l1_unstructured(cell, "h2h_weight", 0.5)
        cell.h2h_weight_orig.data.mul_(2)
        twin.h2h_weight.data = cell.h2h_weight_orig.data * cell.h2h_weight_mask
    elif change == "weight norm":
        parametrizations.weight_norm(cell, "h2h_weight")
        cell.parametrizations.h2h_weight.original0.data.mul_(2)
        twin.h2h_weight.data.mul_(2)
    elif change == "hidden":
        cell.__dict__["h2h_weight"] = twin.h2h_weight.data.mul_(2).clone()
    else:
        del cell.h2h_weight
        cell.h2h_weight = twin.h2h_weight.data.mul_(2).clone()
    assert_close((cell.unroll(x), python_loop(cell, x)), (twin.unroll(x),) * 2)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (torch.zeros(1, 5), r"shape \(2, 5\), got \(1, 5\)"),
        (torch.zeros(2, 5, 5), r"shape \(2, 5\), got \(2, 5, 5\)"),
        (torch.zeros(2, 5).double(), "must be torch.float32"),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_a_step_by_hand_checks_its_state(state, message, grad):
    for cell in (RNNCell(4, 5), GRUCell(4, 5), LSTMCell(4, 5)):
        with pytest.raises(ValueError, match=message), torch.set_grad_enabled(grad):
            cell(torch.zeros(2, 4), (torch.zeros(2, 5), state) if cell.gates == 4 else state)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "tan"}, ValueError, "activation must be .* got 'tan'"),
        ({"recurrent_activation": torch.nn.ReLU}, TypeError, "recurrent_activation must be"),
        ({"cell_clip": 0}, ValueError, "cell_clip must be positive"),
        ({"proj_clip": "1"}, TypeError, "proj_clip must be a number"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        LSTMPCell(4, 5, 3, **options)


LAZY = {
    "cell": (lambda size: rnncells.Recurrent(LSTMCell(size, 5, forget_bias=2)), ()),
    "conv": (lambda size: rnncells.Recurrent(rnncells.Conv1DGRUCell(size, 2, 3, 3)), (6,)),
    "lstm": (lambda size: rnncells.LSTM(size, 5, 2, bidirectional=True, forget_bias=2), ()),
    "gru": (lambda size: rnncells.GRU(input_size=size, hidden_size=5), ()),
    "rnn": (lambda size: rnncells.RNN(size, 5, 1, "relu"), ()),
}


@pytest.mark.parametrize("name", LAZY)
def test_the_input_size_is_inferred_at_the_first_call(name):
    make, size = LAZY[name]
    lazy = pickle.loads(pickle.dumps(copy.deepcopy(make(None)))).double()
    lazy.load_state_dict(make(None).state_dict())
    params, x = list(lazy.parameters()), torch.randn(3, 2, 4, *size).double()
    with pytest.raises(ValueError, match="float32"):
        lazy(torch.randn(3, 2, 9, *size))
    with torch.inference_mode():
        lazy(x)
    assert all(a is b for a, b in zip(params, lazy.parameters(), strict=True))
    assert 0 < params[0].abs().max() <= 5**-0.5
    known = make(4).double()
    known.load_state_dict(lazy.state_dict())
    assert repr(lazy) == repr(known)
    assert_close(evaluate(lazy, (x,)), evaluate(known, (x,)))


@pytest.mark.parametrize("name", LAZY)
def test_the_input_size_is_inferred_from_a_state_dict(name):
    make, size = LAZY[name]
    lazy, known, x = make(None), make(4), torch.randn(3, 2, 4, *size)
    with pytest.raises(RuntimeError, match="size mismatch"):
        lazy.load_state_dict({key: torch.zeros(7, 7) for key in known.state_dict()})
    lazy.load_state_dict(known.state_dict())
    assert_close(lazy(x), known(x))


def test_the_input_size_is_inferred_in_a_compiled_model():
    torch.compiler.reset()
    layer, x = rnncells.GRU(None, 5), torch.randn(3, 2, 4)
    assert_close(torch.compile(layer, backend="eager")(x), layer(x))
