"""When "auto" sends a layer to cuDNN. With no card, torch's CPU operation stands in for it."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import rnncells
from helpers.sampling import one_in
from helpers.support import KINDS, assert_close, check, evaluate, random_state, tensors, twins
from rnncells.compat import probes
from rnncells.compat.trees import tree_leaves, tree_map
from rnncells.runtime import admission, floor, routing
from rnncells.runtime.admission import card
from rnncells.runtime.floor import operation

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    monkeypatch.setenv("RNNCELLS_RACE", "0")
    monkeypatch.setattr(card, "holds", lambda x: True)
    monkeypatch.setattr(card, "is_capturing", lambda: False)
    monkeypatch.setattr(admission, "_choices", {})
    monkeypatch.setattr(operation, "DERIVED_TWICE", ())
    monkeypatch.setattr(routing, "is_plain_cpu_call", lambda: False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with mock.patch.object(operation, "run", wraps=operation.run) as run:
        yield run


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["padded", "packed", "unbatched"])
def test_the_cudnn_route_gives_torchs_results(calls, kind, form):
    ours, theirs = twins(kind, 4, 6, 2, bidirectional=True, batch_first=True)
    x = torch.randn(3, 5, 4)
    args = {
        "padded": (x,),
        "packed": (pack_padded_sequence(x, [2, 5, 3], True, False), random_state(ours, 3)),
        "unbatched": (x[0], random_state(ours)),
    }[form]
    check(ours.eval(), args, evaluate(theirs, args), DEVICE)
    assert calls.call_count == 2


def two_layers_with_dropout(call):
    torch.manual_seed(1)
    layers = [rnncells.GRU(4, 4, 2, dropout=0.5, device=DEVICE) for _ in range(2)]
    x = torch.randn(5, 3, 4, device=DEVICE, requires_grad=True)
    y = call(lambda x: layers[1](x)[0], call(lambda x: layers[0](x)[0], x))
    y.sin().sum().backward()
    return y, x.grad, [p.grad for p in layers[1].parameters()]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("form", ["padded", "packed", "one step"])
def test_dropout_between_levels_is_one_call_with_torchs_masks(calls, form, grad):
    x = torch.randn(1 if form == "one step" else 5, 3, 4, device=DEVICE)
    x = pack_padded_sequence(x, [5, 4, 2]) if form == "packed" else x
    results = []
    for layer in twins("lstm", 4, 6, 3, dropout=0.5, device=DEVICE):
        for _ in range(2):  # the second call's route is remembered
            torch.manual_seed(1)
            with torch.set_grad_enabled(grad):
                results.append(layer(x))
    assert calls.call_count == 2
    assert_close(results[:2], results[2:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint_dropout_draws_masks_that_it_can_draw_again(calls, reentrant):
    actual = two_layers_with_dropout(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    assert [call.args[0].dropout for call in calls.mock_calls] == [0] * 8
    with rnncells.use_backend("reference"):
        assert_close(actual, two_layers_with_dropout(lambda f, x: f(x)))


def test_a_gradient_through_cudnns_dropout_may_keep_its_graph_as_in_torch():
    x, found = torch.randn(5, 3, 4, device=DEVICE, requires_grad=True), []
    for layer in twins("gru", 4, 4, 2, dropout=0.5, device=DEVICE):
        torch.manual_seed(1)
        found.append(torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True))
    assert_close(*found)


def test_with_cudnn_off_dropout_has_a_second_derivative(calls, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    layer = rnncells.GRU(4, 4, 2, dropout=0.5, device=DEVICE)
    x, found = torch.randn(5, 3, 4, device=DEVICE, requires_grad=True), []
    for backend in ("auto", "reference"):
        torch.manual_seed(1)
        with rnncells.use_backend(backend):
            (first,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), x))
    assert [call.args[0].dropout for call in calls.mock_calls] == [0, 0]
    assert_close(*found)


def test_a_repeated_call_skips_the_routing_unless_a_back_end_is_named(calls):
    layer, x = rnncells.GRU(4, 6, device=DEVICE), torch.randn(3, 2, 4, device=DEVICE)
    expected = layer(x)
    with mock.patch.object(routing, "decide", wraps=routing.decide) as decide:
        assert_close(layer(x), expected)
        assert not decide.called
        with rnncells.use_backend("reference"):
            assert_close(layer(x), expected)
    assert decide.called and calls.call_count == 2


@pytest.mark.parametrize(
    ("duplicate", "flattenings"),
    [
        (copy.deepcopy, 1),
        (lambda layer: rnncells.fuse(layer.unfuse()), 2),  # the first is of the empty layer
        (copy.copy, 0),
        (lambda layer: pickle.loads(pickle.dumps(layer)), 0),
    ],
    ids=["deep copy", "fuse", "shallow copy", "pickle"],
)
def test_a_copy_is_flattened_only_if_it_has_weights_of_its_own(duplicate, flattenings):
    layer, x = rnncells.GRU(4, 6, device=DEVICE), torch.randn(3, 2, 4, device=DEVICE)
    with mock.patch.object(torch.nn.RNNBase, "flatten_parameters") as flatten:
        twin = duplicate(layer)
    assert flatten.call_count == flattenings and vars(twin).keys() == vars(layer).keys()
    assert_close(twin(x), layer(x))


@pytest.mark.skipif(DEVICE.type != "cuda", reason="only cuDNN has a block of weights")
def test_cudnn_copies_no_weights_of_a_deep_copy():
    layer = copy.deepcopy(rnncells.LSTM(4, 6, 2, device=DEVICE))
    assert len({w.untyped_storage().data_ptr() for w in layer.parameters()}) == 1


def test_explain_names_the_route(calls):
    layer = rnncells.GRU(4, 6, device=DEVICE)
    assert "operation, because RNNCELLS_RACE is 0" in rnncells.explain(
        layer, torch.randn(5, 3, 4, device=DEVICE)
    )


def test_results_may_be_viewed_and_changed_in_place(calls):
    ours, theirs = twins("lstm", 4, 5, batch_first=True)
    args = (torch.randn(2, 3, 4),)
    expected = evaluate(theirs, args, call=lambda layer, x: layer(x)[0].flatten() * 2)
    check(ours, args, expected, DEVICE, call=lambda layer, x: layer(x)[0].mul_(2).view(-1))
    assert calls.called


def test_second_derivatives_work_though_cudnn_has_none(calls, monkeypatch):
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: g))

    lstm = torch.lstm
    monkeypatch.setattr(torch, "lstm", lambda *args: [Once.apply(y) for y in lstm(*args)])

    def penalty(layer, x, h):
        y, (_, c) = layer(x, (h, h))
        return torch.autograd.grad(y.sin().sum() + c.sum(), (x, h), create_graph=True)

    ours, theirs = twins("lstm", 3, 4, 2)
    args = (torch.randn(3, 2, 3), torch.randn(2, 2, 4))
    assert_close(evaluate(ours, args, DEVICE, call=penalty), evaluate(theirs, args, call=penalty))
    assert calls.called


def test_autocast_gives_its_dtype(calls):
    layer, x = rnncells.GRU(4, 6, device=DEVICE), torch.randn(3, 2, 4, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y, h = layer(x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and h.dtype == layer.weight_hh_l0.grad.dtype == torch.float32
    assert calls.called


@one_in(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "form", ["padded", "packed", "dropout", "no kernel", "compiled", "compiled, no kernel"]
)
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_autocast_runs_in_16_bits_unless_a_state_is_given(monkeypatch, kind, form, dtype):
    monkeypatch.setattr(floor, "ALWAYS_WIDENED", ())
    if form.endswith("no kernel"):
        monkeypatch.setattr(card, "holds", lambda x: False)
        monkeypatch.setattr(routing, "absence", probes.constant(lambda device: "it has no kernel"))
    layer = twins(kind, 4, 6, 2, dropout=1e-9 * (form == "dropout"), device=DEVICE)[0]
    x, seen, real = torch.randn(3, 2, 4, device=DEVICE), [], getattr(torch, kind)
    x = pack_padded_sequence(x, [3, 2]) if form == "packed" else x

    def noting(*args):
        floats = [t for t in tree_leaves(args) if torch.is_tensor(t) and t.is_floating_point()]
        seen.extend((t.dtype, torch.is_autocast_enabled(DEVICE.type)) for t in floats)
        return real(*args)

    def with_gradients(results):
        total = sum(y.float().sin().sum() for y in tensors(results))
        return tensors(results), torch.autograd.grad(total, layer.parameters())

    expected, zeros = with_gradients(layer(x)), tree_map(torch.zeros_like, layer(x)[1])
    monkeypatch.setattr(torch, kind, noting)
    torch.compiler.reset()
    call = (
        torch.compile(layer, fullgraph=True, backend="aot_eager") if "compiled" in form else layer
    )
    for state, inside in ((None, dtype), (zeros, torch.float32)):
        with torch.autocast(DEVICE.type, dtype):
            results = call(x, state)
        (y, *rest), gradients = found = with_gradients(results)
        assert set(seen) == {(inside, False)}
        assert y.dtype == dtype and {t.dtype for t in (*rest, *gradients)} == {torch.float32}
        assert_close(found, expected, dtype)
        seen.clear()


def test_flat_weights_are_cast_as_one_block(calls, monkeypatch):
    monkeypatch.setattr(floor, "ALWAYS_WIDENED", ())
    layer, x = rnncells.GRU(4, 6, 2, device=DEVICE), torch.randn(3, 2, 4, device=DEVICE)
    weights = list(layer.parameters())
    if DEVICE.type == "cpu":  # in an order of its own, as cuDNN may
        laid = sorted(weights, key=torch.Tensor.dim)
        vector_to_parameters(parameters_to_vector(laid).detach(), laid)
    expected = torch.autograd.grad(layer(x)[0].sum(), weights)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y, _ = layer(x)
    given = calls.call_args.args[1][2:]
    assert {w.dtype for w in given} == {torch.bfloat16}
    assert len({w.untyped_storage().data_ptr() for w in given}) == 1
    assert [w.storage_offset() for w in given] == [w.storage_offset() for w in weights]
    assert_close(torch.autograd.grad(y.sum(), weights), expected, torch.bfloat16)


def test_autocast_is_off_in_the_operation(calls, monkeypatch):
    """Under any autocast, torch has cuDNN compute in float16, which ends at 65,504."""
    seen, relu = [], torch.rnn_relu
    monkeypatch.setattr(
        torch,
        "rnn_relu",
        lambda *args: seen.append(torch.is_autocast_enabled(DEVICE.type)) or relu(*args),
    )
    layer = rnncells.RNN(1, 1, nonlinearity="relu", bias=False, device=DEVICE)
    layer.load_state_dict({name: torch.ones(1, 1) for name in layer.state_dict()})
    with torch.autocast(DEVICE.type, torch.bfloat16):
        _, h = layer(torch.full((2, 1, 1), 2.0**20, device=DEVICE))
    assert seen == [False] and h.item() == 2**21


def test_an_empty_input_and_a_named_back_end_do_not_take_it(calls):
    layer, x = rnncells.GRU(4, 6, device=DEVICE), torch.randn(3, 2, 4, device=DEVICE)
    assert layer(x[:0])[0].shape == (0, 2, 6)
    with rnncells.use_backend("reference"):
        layer(x)
    assert not calls.called


@pytest.mark.parametrize("is_compiled", [False, True])
def test_lengths_on_the_host_are_packed_for_one_call(calls, is_compiled):
    layer, x = rnncells.GRU(4, 6, 2, device=DEVICE), torch.randn(3, 2, 4, device=DEVICE)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    found = call(x, lengths=torch.tensor([1, 2]))
    assert calls.call_count == 1 and calls.call_args.args[0].walk.batch_sizes.tolist() == [2, 1]
    with rnncells.use_backend("reference"):
        assert_close(found, layer(x, lengths=[1, 2]))


def test_weights_are_flattened_when_a_layer_is_built_moved_or_asked():
    with mock.patch.object(torch.nn.RNNBase, "flatten_parameters") as flatten:
        layer = rnncells.GRU(4, 6).double()
        layer.flatten_parameters()
    assert flatten.call_count == 3


@pytest.mark.parametrize("case", ["lazy", "int8", "compiled"])
def test_weights_that_cannot_be_flattened_are_left_alone(case):
    layer = rnncells.GRU(None if case == "lazy" else 4, 6)
    layer = rnncells.quantize(layer) if case == "int8" else layer

    def model(x):
        layer.flatten_parameters()
        return layer(x)

    with mock.patch.object(torch.nn.RNNBase, "flatten_parameters") as flatten:
        if case == "compiled":
            torch.compile(model, fullgraph=True, backend="eager")(torch.randn(3, 2, 4))
        else:
            layer.flatten_parameters()
    assert not flatten.called


def test_computed_weights_survive_flattening():
    layer, x = rnncells.GRU(4, 6, device=DEVICE), torch.randn(3, 2, 4, device=DEVICE)
    torch.nn.utils.parametrizations.weight_norm(layer, "weight_hh_l0")
    expected = layer(x)
    layer.flatten_parameters()
    assert_close(layer(x), expected)


@pytest.mark.parametrize("sized_by", ["call", "state dict"])
def test_a_lazy_layer_is_flattened_once_its_size_is_known(sized_by):
    layer, sizes = rnncells.LSTM(None, 6), []

    def flatten(self):
        sizes.append((self.input_size, [w.data_ptr() != 0 for w in self._flat_weights]))

    given = torch.nn.LSTM(4, 6).state_dict()
    with mock.patch.object(torch.nn.RNNBase, "flatten_parameters", flatten):
        layer.to(DEVICE, torch.float64)
        if sized_by == "call":
            layer(torch.randn(3, 2, 4, device=DEVICE).double())
        else:
            layer.load_state_dict(given)
    assert sizes == [(4, [True] * 4)]
