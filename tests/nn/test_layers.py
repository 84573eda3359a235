"""The layers against torch's, on every back end: outputs, states and all gradients."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import rnncells
from helpers.sampling import one_in
from helpers.support import KINDS, assert_close, check, evaluate, random_state, twins

every_kind = pytest.mark.parametrize("kind", KINDS)


@one_in(2, target="triton")
@every_kind
@pytest.mark.parametrize(
    ("sizes", "steps", "batch", "options"),
    [
        ((5, 17, 1), 4, 3, {}),
        ((1, 4, 1), 1, 1, {}),
        ((19, 7, 3), 3, 9, {"bidirectional": True, "batch_first": True}),
        ((3, 65, 2), 2, 17, {"bias": False}),
    ],
)
def test_matches_torch(target, kind, sizes, steps, batch, options):
    ours, theirs = twins(kind, *sizes, **options)
    x = torch.randn(*((batch, steps) if ours.batch_first else (steps, batch)), sizes[0])
    args = (x, random_state(ours, batch))
    check(ours, args, evaluate(theirs, args), target)


@one_in(2, target="triton")
@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_other_dtypes(target, kind, dtype):
    ours, theirs = twins(kind, 6, 9, 2, bidirectional=True)
    args = (torch.randn(4, 3, 6),)
    check(ours, args, evaluate(theirs, args), target, dtype)
    output, state = ours.to(target, dtype)(args[0].to(target, dtype))
    assert output.dtype == state[0].dtype == dtype


@pytest.mark.parametrize("kind", ["lstmp", "gru"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_unbatched(target, kind, batch_first):
    ours, theirs = twins(kind, 4, 6, 2, batch_first=batch_first)
    args = (torch.randn(3, 4), random_state(ours))
    check(ours, args, evaluate(theirs, args), target)


@one_in(2, target="triton")
@every_kind
@pytest.mark.parametrize("lengths", [[4, 4, 2, 1], [2, 4, 1, 3]])
def test_packed(target, kind, lengths):
    ours, theirs = twins(kind, 4, 6, 2, bidirectional=True, batch_first=True)
    is_sorted = lengths == sorted(lengths, reverse=True)
    packed = pack_padded_sequence(torch.randn(4, 4, 4), lengths, enforce_sorted=is_sorted)
    args = (packed, random_state(ours, 4))
    check(ours, args, evaluate(theirs, args), target)


@pytest.mark.parametrize("batch_first", [False, True])
def test_dropout_draws_the_masks_that_torch_draws(target, batch_first):
    if target.type != "cpu":
        pytest.skip("cuDNN has its own generator")
    ours, theirs = twins("gru", 4, 6, 3, dropout=0.4, batch_first=batch_first)
    args = (torch.randn(5, 3, 4),)
    check(ours, args, evaluate(theirs, args), target)
    check(ours.eval(), args, evaluate(theirs.eval(), args), target)


def test_known_value(target):
    layer = rnncells.LSTM(2, 2, 6, bidirectional=True, device=target)
    for name, param in layer.named_parameters():
        torch.nn.init.constant_(param, float(name.startswith("weight")))
    output, _ = layer(torch.ones(2, 2, 2, device=target))
    first, second = 0.72045636, 0.95215213
    expected = torch.tensor([[first, first, second, second], [second, second, first, first]])
    torch.testing.assert_close(output.cpu(), expected[:, None].expand(2, 2, 4), rtol=0, atol=1e-6)


@one_in(2, target="triton")
@pytest.mark.parametrize("frozen", ["weight", "bias", "_reverse", "l0", "_"])
def test_frozen_parameters(target, frozen):
    ours, theirs = twins("lstm", 4, 5, 2, bidirectional=True)
    for name, param in (*ours.named_parameters(), *theirs.named_parameters()):
        param.requires_grad_(frozen not in name)
    args = (torch.randn(3, 2, 4),)
    check(ours, args, evaluate(theirs, args), target)


def test_input_that_needs_no_gradient(target):
    ours, theirs = twins("gru", 4, 5)
    x = torch.randn(3, 2, 4)

    def call(layer):
        return layer(x.to(layer.weight_hh_l0))

    check(ours, (), evaluate(theirs, (), call=call), target, call=call)


def test_any_strides(target):
    ours, theirs = twins("lstm", 4, 5)

    def call(layer, x, h, w):
        state = (h.expand(1, 2, 5), h.expand(1, 2, 5))
        weights = {"weight_hh_l0": w.t(), "weight_ih_l0": w.t()[:, 1:]}
        y, _ = torch.func.functional_call(layer, weights, (x[::2].transpose(1, 2), state))
        return y.sum(), y.transpose(0, 2)

    args = (torch.randn(6, 4, 2), torch.randn(5), torch.randn(5, 20) / 3)
    check(ours, args, evaluate(theirs, args, call=call), target, call=call)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0), (0, 0)])
def test_empty_input_gives_the_initial_state(target, steps, batch):
    layer = rnncells.GRU(4, 5, 2, bidirectional=True, device=target)
    h = random_state(layer, batch).to(target).requires_grad_()
    output, final = layer(torch.randn(steps, batch, 4, device=target), h)
    assert output.shape == (steps, batch, 10)
    assert torch.equal(final, h)
    (final.sum() + output.sum()).backward()
    assert torch.equal(h.grad, torch.ones_like(h))


def test_results_may_be_changed_in_place(target):
    ours, theirs = twins("lstm", 4, 5, batch_first=True)

    def in_place(layer, x):
        y, (h, c) = layer(x)
        return y.mul_(2).relu_().view(-1), h.add_(1), c.zero_()

    def copying(layer, x):
        y, (h, c) = layer(x)
        return (y * 2).relu().flatten(), h + 1, c * 0

    args = (torch.randn(2, 3, 4),)
    check(ours, args, evaluate(theirs, args, call=copying), target, call=in_place)


@pytest.mark.parametrize("steps", [1, 20])
def test_weights_changed_through_data_are_seen(target, steps):
    ours, theirs = (layer.to(target) for layer in twins("gru", 4, 5))
    x = torch.randn(steps, 2, 4, device=target)
    with torch.no_grad():
        ours(x)
        for param in (*ours.parameters(), *theirs.parameters()):
            param.data.mul_(-0.5)
        assert_close(ours(x), theirs.cpu()(x.cpu()))


@every_kind
def test_is_torchs_layer_with_the_same_initial_values(kind):
    name, options = KINDS[kind]
    layers = []
    for library in (rnncells, torch.nn):
        torch.manual_seed(3)
        layers.append(getattr(library, name)(4, 5, 2, bidirectional=True, **options))
    ours, theirs = layers
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs).replace("(", "[rnncells](", 1)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_forget_bias():
    torch.manual_seed(3)
    layer = rnncells.LSTM(4, 5, 2, bidirectional=True, forget_bias=1.5)
    torch.manual_seed(3)
    expected = torch.nn.LSTM(4, 5, 2, bidirectional=True).state_dict()
    for name, value in expected.items():
        if name.startswith("bias"):
            value[5:10] = 1.5 if "ih" in name else 0
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)
    layer.reset_parameters()
    assert layer.bias_ih_l1_reverse[5:10].tolist() == [1.5] * 5


@pytest.mark.parametrize("gradients_on", [False, True])
def test_an_input_with_the_negative_bit_set(gradients_on):
    layer, x = rnncells.GRU(1, 3), torch.randn(4, 2, 1, dtype=torch.complex64).conj().imag
    with torch.set_grad_enabled(gradients_on):
        assert_close(layer(x), layer(x.resolve_neg()))
