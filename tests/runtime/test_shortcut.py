"""The shortcut to the CPU engine, which skips Python's checks: the calls it takes and refuses."""

import contextlib
import functools
import gc
import platform
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rnncells
from helpers.engine_calls import shortcut_calls
from helpers.support import CPU_TARGETS, assert_close, evaluate, on_target, random_state, twins
from rnncells.backends import cpu


def plainly(function, *args, **kwargs):
    with rnncells.use_backend("reference"):
        return function(*args, **kwargs)


@pytest.mark.parametrize("kind", ["lstmp", "gru"])
@pytest.mark.parametrize("levels", [1, 2, 3, 4])
@pytest.mark.parametrize("form", ["plain", "unbatched", "packed", "lengths", "resets"])
def test_a_whole_stack_is_one_call(kind, levels, form):
    options = {"bidirectional": levels % 2 == 0, "batch_first": levels > 2}
    layer, x = twins(kind, 4, 6, levels, **options)[0], torch.randn(3, 3, 4)
    masks = {"lengths": {"lengths": [1, 3, 0]}, "resets": {"resets": torch.eye(3)}}.get(form, {})
    x = {"unbatched": x[0], "packed": pack_padded_sequence(x, [3, 1, 1])}.get(form, x)
    state = tree_map(torch.randn_like, layer(x)[1])
    for args in ((x,), (x, state)):
        expected = plainly(evaluate, layer, args, **masks)
        with shortcut_calls() as taken:
            assert_close(evaluate(layer, args, dtype=torch.float32, **masks), expected)
            with torch.no_grad():
                assert_close(layer(*args, **masks), expected[0])
        assert taken.count(True) == 2


@pytest.mark.parametrize("which", range(3))
def test_the_gradient_of_one_result(which):
    ours, theirs = twins("lstm", 4, 6, 3, bidirectional=True)
    x = torch.randn(3, 2, 4)
    for layer in (ours, theirs):
        tree_leaves(layer(x))[which].square().sum().backward()
    assert_close(*([p.grad for p in layer.parameters()] for layer in (ours, theirs)))


@pytest.mark.parametrize("pair", [list, rnncells.LSTMState._make])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_list_or_a_named_tuple_serves_as_the_state_in_training(pair, dtype):
    ours, theirs = twins("lstm", 4, 6, 2)
    args = (torch.randn(3, 2, 4), random_state(ours, 2))

    def call(layer, x, state):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            return layer(x, pair(state))

    found = evaluate(ours, args, dtype=torch.float32, call=call)
    assert_close(found, evaluate(theirs, args), dtype)


@pytest.mark.parametrize("grad", [False, True])
def test_autocast_applies_to_a_parameter_as_input(grad):
    layer, x = rnncells.GRU(4, 6), torch.randn(3, 2, 4)
    with torch.autocast("cpu"), torch.set_grad_enabled(grad):
        torch.testing.assert_close(layer(torch.nn.Parameter(x)), layer(x), rtol=0, atol=0)


@torch.no_grad()
def test_a_single_step_under_autocast_has_float32_products():
    layer, x = rnncells.LSTM(4, 6, 2), torch.randn(1, 1, 4)
    y, state = layer(x, first := random_state(layer, 1))
    with torch.autocast("cpu"):
        torch.testing.assert_close(layer(x, first), (y.bfloat16(), state), rtol=0, atol=0)


@pytest.mark.parametrize("which", range(2))
def test_a_tensor_subclass_is_taken_and_given_back(which):
    class Tagged(torch.Tensor):
        pass

    def call(layer, *args):
        results = layer(*[x.as_subclass(Tagged) if i == which else x for i, x in enumerate(args)])
        assert all(type(y) is Tagged for y in results)
        return results

    ours, theirs = twins("gru", 4, 6, 2)
    args = (torch.randn(3, 2, 4), random_state(ours, 2))
    assert_close(evaluate(ours, args, call=call), evaluate(theirs, args))


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_saves_the_same_if_one_pass_is_watched(watched):
    ours, theirs = twins("gru", 4, 6, 2)
    x, modes = torch.randn(3, 2, 4), {watched: FlopCounterMode(display=False)}
    for layer in (ours, theirs):
        with modes.get("forward", contextlib.nullcontext()):
            y, _ = checkpoint(layer, x, use_reentrant=False)
        with modes.get("backward", contextlib.nullcontext()):
            y.sum().backward()
    assert_close(*([p.grad for p in layer.parameters()] for layer in (ours, theirs)))


@pytest.mark.parametrize("sizes", [(0, 6), (4, 0)])
@torch.no_grad()
def test_torchs_cells_may_have_a_size_of_zero(sizes):
    cell, x = rnncells.nn.GRUCell(*sizes), torch.randn(2, sizes[0])
    assert_close(cell(x), torch.nn.GRUCell.forward(cell, x))


@torch.no_grad()
def test_inference_holds_two_outputs_however_deep_the_stack(monkeypatch):
    layer, x = rnncells.GRU(4, 6, 5), torch.randn(7, 2, 4)
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "empty", empty := mock.Mock(wraps=cpu.empty))
        cpu.load(cpu.builds()[0])
        layer(x)
    cpu.load(cpu.builds()[0])
    assert [call.args[0] for call in empty.mock_calls] == [(5, 2, 6), (7, 2, 6), (7, 2, 6)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_results_are_ordinary_tensors(mode):
    with mode():
        results = tree_leaves(rnncells.LSTM(4, 6)(torch.randn(1, 1, 4)))
        assert len({y.data_ptr() for y in results}) == 3
        for y in results:
            assert y.is_inference() == (mode is torch.inference_mode) and y.is_contiguous()
            assert y.resize_(100).shape == (100,)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "args",
    [
        (torch.zeros(1, 2, 4).bfloat16(),),
        (torch.zeros(1, 2, 8),),  # as wide as two directions' inputs
        (torch.zeros(1, 2, 4), (torch.zeros(2, 2, 6),)),
        (torch.zeros(1, 2, 4), torch.zeros(4, 2, 6)),
        (torch.zeros(1, 2, 4), torch.zeros(2, 6)),
        (torch.zeros(1, 4), torch.zeros(2, 1, 6)),
        (torch.zeros(1, 2, 4), torch.zeros(2, 2, 6).double()),
    ],
)
def test_wrong_shapes_and_dtypes_raise(args, grad):
    layer = rnncells.GRU(4, 6, bidirectional=True)
    with torch.set_grad_enabled(grad), pytest.raises((RuntimeError, TypeError, ValueError)):
        layer(*args)


@torch.no_grad()
def test_a_weight_in_the_instances_dict_hides_the_parameter():
    layer, x = rnncells.GRU(4, 6), torch.randn(1, 2, 4)
    before = layer(x)
    vars(layer)["weight_ih_l0"] = -layer.weight_ih_l0
    assert_close(layer(-x), before)


@torch.no_grad()
def test_an_option_that_a_subclass_computes():
    class Scheduled(rnncells.GRU):
        dropout = property(lambda self: 1.0, lambda self, rate: None)

    layer, x = Scheduled(4, 6, 2), torch.randn(1, 2, 4)
    assert_close(layer(x)[0], layer(-x)[0])


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (rnncells.RNNCell, "activation", "relu"),
        (rnncells.RNNCell, "activation", torch.sin),
        (rnncells.RNNCell, "activation", torch.nn.Softsign()),
        (rnncells.GRUCell, "recurrent_activation", "tanh"),
        (rnncells.GRUCell, "reset_after", False),
        (rnncells.LSTMCell, "cell_clip", 0.01),
        (lambda *sizes: rnncells.LSTMPCell(*sizes, 3), "proj_clip", 0.01),
    ],
)
@torch.no_grad()
def test_a_cells_changed_option_is_obeyed(make, name, value):
    cell, x = make(4, 6), torch.randn(2, 4)
    state = cell(x)[1]
    before = cell(x, state)
    setattr(cell, name, value)
    assert not torch.allclose(cell(x, state)[0], before[0])
    assert_close(cell(x, state), plainly(cell, x, state))
    assert_close(cell.unroll(x[None], state)[1], plainly(cell, x, state)[1])


@pytest.mark.parametrize("grad", [False, True])
def test_no_reference_is_kept_or_lost(grad):
    layer, x, h = rnncells.GRU(4, 6, 3), torch.randn(2, 2, 4), torch.randn(3, 2, 6)
    watched = [x, h, *layer.parameters()]
    with torch.set_grad_enabled(grad):
        layer(x, h)
        before = list(map(sys.getrefcount, watched))
        y, last = layer(x, h)
        assert sys.getrefcount(y) == sys.getrefcount(last) == 2
        del y, last
        with pytest.raises(RuntimeError):
            layer(x, h[:2])
    assert list(map(sys.getrefcount, watched)) == before


@pytest.mark.parametrize("masks", [{}, {"lengths": [3, 3]}])
def test_a_weight_that_torchs_list_of_names_has_been_pointed_to(masks):
    layers, x, weight = twins("lstm", 4, 6), torch.randn(3, 2, 4), torch.randn(24, 6)
    for layer in layers:
        layer.other = torch.nn.Parameter(weight)
        layer._flat_weights_names[1] = "other"
        layer._init_flat_weights()
    assert_close(layers[0](x, **masks), layers[1](x))


def test_a_cells_activation_is_not_kept_alive():
    activation = functools.partial(torch.mul, other=2)
    rnncells.RNNCell(4, 6, activation=activation)(torch.randn(2, 4))
    watched = weakref.ref(activation)
    del activation
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (2, 3), (9, 20)])
@pytest.mark.parametrize("name", CPU_TARGETS)
@torch.no_grad()
def test_16_bit_tensors_are_read_in_place_and_rounded_as_torch_does(name, dtype, steps, batch):
    layer, x = rnncells.LSTM(21, 36, dtype=dtype), torch.randn(steps, batch, 21, dtype=dtype)
    x[0, 1:2, 0] = torch.nan
    state = tuple(torch.randn(2, 1, batch, 36, dtype=dtype))
    with on_target(name), rnncells.use_backend("auto"):
        if cpu.multiplies_in(dtype):
            pytest.skip("these products round their factors")
        with shortcut_calls() as taken:
            found = layer(x, state)
        expected = layer.float()(x.float(), tuple(h.float() for h in state))
    has_no_float16 = name == "cpu-portable" and platform.machine() in ("x86_64", "AMD64")
    assert any(taken) == (dtype == torch.bfloat16 or not has_no_float16)
    expected = tree_map(lambda y: y.to(dtype), expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("levels", [1, 2, 3, 4])
@torch.no_grad()
def test_a_step_under_autocast_rounds_only_its_output(levels, dtype):
    layer, x = rnncells.LSTM(5, 21, levels), torch.randn(1, 1, 5)
    with torch.autocast("cpu", dtype), shortcut_calls() as taken:
        found = layer(x)
    output, state = layer(x)
    assert taken == [True]
    torch.testing.assert_close(found, (output.to(dtype), state), rtol=0, atol=0)


@pytest.mark.parametrize("steps", [1, 5])
def test_a_gradient_of_zeros_that_has_no_memory(steps):
    def gradients(layer):
        y, h = layer(x)
        return torch.autograd.grad(y.sgn().sum() + h.sum(), [*layer.parameters()])

    layer, theirs = twins("gru", 3, 4)
    x = torch.randn(steps, 2, 3).double()
    assert_close(gradients(layer.double()), gradients(theirs.double()))
