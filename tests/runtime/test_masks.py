"""Lengths and resets, against torch's layers run on each row and each episode alone."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import rnncells
from helpers.sampling import one_in
from helpers.support import assert_close, check, evaluate, random_state, twins
from helpers.tracing import python_loop
from helpers.user_cells import Custom
from rnncells import scan

LENGTHS = [3, 0, 5, 1, 5]
RESETS = torch.tensor(
    [[1, 1, 0, 0, 0], [0, 0, 1, 1, 0], [1, 0, 1, 0, 0], [1, 1, 0, 0, 0], [0, 0, 1, 0, 0]]
)


def one_row(layer, x, state, resets):
    """An unbatched row with no padding: its output and final state."""
    if len(x) == 0:
        return x.new_zeros(
            0, (1 + layer.bidirectional) * (layer.proj_size or layer.hidden_size)
        ), state
    edges = sorted({0, len(x), *resets.nonzero().flatten().tolist()})
    entries = layer.num_layers * (1 + layer.bidirectional)
    is_backward = (torch.arange(entries) % 2 == 1)[:, None] & layer.bidirectional
    outputs, finals = [], []
    for start, stop in itertools.pairwise(edges):
        keeps = torch.where(is_backward, stop == len(x), start == 0 and not bool(resets[0]))
        output, final = layer(x[start:stop], tree_map(lambda h, keeps=keeps: h * keeps, state))
        outputs.append(output)
        finals.append(final)
    last = tree_map(lambda a, b: torch.where(is_backward, a, b), finals[0], finals[-1])
    return torch.cat(outputs), last


def row_by_row(layer, x, state, lengths=None, resets=None):
    outputs, finals = [], []
    for row, length in enumerate(lengths or [len(x)] * x.shape[1]):
        cuts = torch.zeros(length) if resets is None else resets[:length, row]
        own = tree_map(lambda h, row=row: h[:, row], state)
        output, final = one_row(layer, x[:length, row], own, cuts)
        outputs.append(torch.nn.functional.pad(output, (0, 0, 0, len(x) - length)))
        finals.append(final)
    return torch.stack(outputs, 1), tree_map(lambda *h: torch.stack(h, 1), *finals)


def padded_with_nan(lengths, steps, width):
    x = torch.randn(steps, len(lengths), width)
    x[torch.arange(steps)[:, None] >= torch.tensor(lengths)] = torch.nan
    return x


@one_in(3, target="triton")
@pytest.mark.parametrize("kind", ["lstmp", "gru", "relu"])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("masks", [["lengths"], ["resets"], ["lengths", "resets"]], ids="+".join)
def test_rows_and_episodes_give_what_they_give_alone(target, kind, bidirectional, masks):
    ours, theirs = twins(kind, 4, 6, 2, bidirectional=bidirectional)
    given = {name: {"lengths": LENGTHS, "resets": RESETS}[name] for name in masks}
    args = (padded_with_nan(given.get("lengths", [5] * 5), 5, 4), random_state(ours, 5))
    check(ours, args, evaluate(theirs, args, call=row_by_row, **given), target, **given)


def test_batch_first(target):
    ours, theirs = twins("lstm", 4, 6, bidirectional=True)
    ours.batch_first = True

    def call(layer, x, state, lengths, resets):
        y, state = layer(x.transpose(0, 1), state, lengths=lengths, resets=resets.t())
        return y.transpose(0, 1), state

    given = {"lengths": LENGTHS[:4], "resets": RESETS[:, :4]}
    args = (padded_with_nan(LENGTHS[:4], 5, 4), random_state(ours, 4))
    check(ours, args, evaluate(theirs, args, call=row_by_row, **given), target, call=call, **given)


@pytest.mark.parametrize("lengths", [LENGTHS, [0] * 5])
def test_padding_is_exactly_zero_and_length_zero_keeps_the_state(target, lengths):
    layer = rnncells.GRU(4, 6, bidirectional=True, device=target)
    x = padded_with_nan(lengths, 5, 4).to(target).requires_grad_()
    h = random_state(layer, 5).to(target)
    y, final = layer(x, h, lengths=lengths)
    padding = x.isnan()[..., 0]
    y.backward(torch.where(padding[..., None], torch.nan, torch.ones_like(y)))
    assert not y[padding].any() and not x.grad[padding].any()
    assert torch.equal(final[:, 1], h[:, 1])
    assert all(param.grad.isfinite().all() for param in layer.parameters())


def test_nan_does_not_cross_a_reset(target):
    layer = rnncells.LSTM(4, 6, device=target)
    x = torch.randn(4, 1, 4, device=target)
    x[0] = torch.nan
    y, _ = layer(x, resets=[[0], [0], [1], [0]])
    assert y[:2].isnan().all()
    assert_close(y[2:], layer(x[2:])[0])


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        np.array,
        lambda v: np.array(v[::-1], np.uint16)[::-1],
        lambda v: np.array(v, ">f4"),
        lambda v: list(np.array(v)),
        lambda v: [torch.tensor(n) for n in v],
        lambda v: torch.tensor(v, dtype=torch.uint8),
        lambda v: torch.tensor(v, dtype=torch.float16),
        lambda v: torch.tensor(v).repeat_interleave(2)[::2],
    ],
)
def test_lengths_in_any_form(form):
    layer, x = rnncells.GRU(4, 6), torch.randn(5, 5, 4)
    assert torch.equal(layer(x, lengths=form(LENGTHS))[0], layer(x, lengths=LENGTHS)[0])


@pytest.mark.parametrize(
    "form",
    [torch.Tensor.tolist, torch.Tensor.bool, torch.Tensor.double, lambda v: v.bool().numpy()],
)
def test_resets_in_any_form(form):
    layer, x = rnncells.GRU(4, 6), torch.randn(5, 5, 4)
    assert torch.equal(layer(x, resets=form(RESETS))[0], layer(x, resets=RESETS)[0])


def test_unbatched_masks_drop_the_batch_axis():
    layer, x = rnncells.GRU(4, 6, batch_first=True), torch.randn(5, 4)
    y, h = layer(x[None], lengths=[4], resets=RESETS[None, :, 2])
    assert_close(layer(x, lengths=4, resets=RESETS[:, 2]), (y[0], h[:, 0]))


def test_masks_changed_after_forward_do_not_reach_backward():
    layer, x = rnncells.GRU(4, 6), torch.randn(5, 5, 4, requires_grad=True)
    lengths, resets = torch.tensor(LENGTHS), RESETS.float()
    expected = torch.autograd.grad(layer(x, lengths=lengths, resets=resets)[0].sum(), x)
    y, _ = layer(x, lengths=lengths, resets=resets)
    lengths.fill_(5), resets.zero_()
    assert_close(torch.autograd.grad(y.sum(), x), expected)


fused_and_plain = pytest.mark.parametrize("backend", ["cpu", "reference"])


@pytest.mark.usefixtures("fresh_dynamo")
@fused_and_plain
@pytest.mark.parametrize("reverse", [False, True])
def test_a_step_that_is_infinite_on_padding_has_finite_gradients(backend, reverse):
    gain, sign = torch.tensor(0.5, requires_grad=True), -1 if reverse else 1

    def step(time, last):
        return gain * torch.log(sign * (time - last)), time

    times = torch.arange(1.0, 6)[:, None, None].expand(5, 3, 1) ** 2
    with rnncells.use_backend(backend):
        y, _ = scan(
            step, times, torch.full((3, 1), -30.0 * sign), lengths=[2, 4, 0], reverse=reverse
        )
    assert_close(torch.autograd.grad(y.sum(), gain), y.sum() / gain)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.filterwarnings("ignore:this step runs")
def test_a_state_changed_in_place_stops_at_its_length():
    _, h = scan(
        lambda x, h: (h * 1, h.add_(x)),
        torch.ones(5, 4, 1),
        torch.zeros(4, 1),
        lengths=[5, 2, 1, 0],
    )
    assert h[:, 0].tolist() == [5, 2, 1, 0]


@pytest.mark.usefixtures("fresh_dynamo")
@fused_and_plain
def test_an_initial_state_is_never_made_from_padding(backend):
    class FromInput(Custom):
        def initial_state(self, x):
            return self.i2h(x)

    cell, x = FromInput(lambda cell, y, h: y), torch.randn(4, 3, 4)
    x[2:, 0], x[:, 1] = torch.nan, torch.nan
    with rnncells.use_backend(backend):
        y, h = cell.unroll(x, lengths=[2, 0, 4], reverse=True)
    assert_close(y[:2, :1].flip(0), python_loop(cell, x[:2, :1].flip(0))[0])
    assert h.isfinite().all()
