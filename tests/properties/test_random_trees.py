"""Random trees of wrappers over the cell library, against the same cells stepped by hand."""

import contextlib
import functools
from unittest import mock

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

import rnncells
from helpers.properties import HOST_TARGETS, Call, cases, compare, plain_loop, values
from helpers.support import GPU_TARGETS
from rnncells import BidirectionalCell, DropoutCell, ResidualCell, SequentialRNNCell
from rnncells.cells import masks

ACTIVATIONS = "tanh relu sigmoid softsign softplus elu selu leaky_relu swish gelu".split()  # noqa: SIM905


class Own(rnncells.Cell):
    """A user's cell with a learned initial state, which may have its own dropout."""

    def __init__(self, inputs, hidden, rate, fuses):
        super().__init__()
        self.linear, self.rate, self.fuses = torch.nn.Linear(inputs + hidden, hidden), rate, fuses
        self.start = torch.nn.Parameter(torch.randn(hidden))

    def initial_state(self, x):
        return {"h": self.start.expand(x.shape[0], -1)}

    def forward(self, x, state):
        h = self.linear(F.dropout(torch.cat([x, state["h"]], 1), self.rate, self.training))
        h = h.tanh() if self.fuses else torch.special.i0e(h)
        return F.dropout(h, self.rate, self.training), {"h": h}


def gated(x, y):
    return y * x.mean(1, keepdim=True).sigmoid()


class Grower:
    """Makes trees of one kind of leaf: dense, convolutional, or mostly a user's own."""

    def __init__(self, rng, kind, own_rate=0.0):
        self.rng, self.kind, self.own_rate = rng, kind, own_rate
        self.widths = (4,) if kind == "own" else (1, 3, 4, 17) if kind == "dense" else (1, 2, 3)

    def maybe(self, **choices):
        return {k: self.rng.choice(v) for k, v in choices.items() if self.rng.random() < 0.3}

    def rates(self, count):
        return [self.rng.choice([0, 0, 0.25, 0.5]) for _ in range(count)]

    def leaf(self, inputs, outputs):
        rng, name = self.rng, self.rng.choice(["RNN", "GRU", "LSTM"])
        if self.kind == "own" and rng.random() < 0.7:
            return Own(inputs, outputs, self.own_rate, rng.random() < 0.85)
        options = self.maybe(activation=ACTIVATIONS, bias=[False])
        options |= {} if name == "RNN" else self.maybe(recurrent_activation=["softsign"])
        options |= self.maybe(reset_after=[False]) if name == "GRU" else {}
        if self.kind == "conv":
            make = getattr(rnncells, f"Conv1D{name}Cell")
            options |= self.maybe(i2h_dilate=[2], h2h_dilate=[2])
            return make(inputs, outputs, 3, rng.choice([1, 3]), i2h_pad="same", **options)
        options |= self.maybe(layer_norm=[outputs > 3])
        options |= self.maybe(peepholes=[True], cell_clip=[0.4]) if name == "LSTM" else {}
        if name == "LSTM" and rng.random() < 0.3:
            return rnncells.LSTMPCell(inputs, 5, outputs, **options | self.maybe(proj_clip=[0.1]))
        return getattr(rnncells, f"{name}Cell")(inputs, outputs, **options)

    def tree(self, inputs, outputs, depth, stepwise=False):
        """With ``stepwise``, one that has a single step."""
        rng = self.rng
        if depth == 0 or rng.random() < 0.1:
            return self.leaf(inputs, outputs)

        def below(inputs=inputs, outputs=outputs, needs_step=False):
            return self.tree(inputs, outputs, depth - 1, stepwise or needs_step)

        kind = rng.choice("stack stack stack both residual dropout dropout zoneout device".split())  # noqa: SIM905
        if kind == "both" and outputs > 1 and not stepwise:
            state, left = rng.getstate(), below(outputs=outputs // 2)
            if rng.random() < 0.5:  # the same equations, which share a loop
                rng.setstate(state)
            return BidirectionalCell(left, below(outputs=outputs - outputs // 2))
        if kind == "residual" and (inputs == outputs or self.kind == "own"):
            joins = [None] * (inputs == outputs) + [gated] * (self.kind == "own")
            return ResidualCell(below(), rng.choice(joins))
        if kind == "dropout":
            rates, wrap = self.rates(3), rnncells.DropoutWrapper
            if rng.random() < 0.5:
                wrap = functools.partial(rnncells.VariationalDropoutCell, **self.maybe(per_row=[0]))
            return wrap(below(needs_step=rates[1] > 0), *rates)
        if kind == "zoneout":
            return rnncells.ZoneoutCell(below(needs_step=True), *self.rates(2), rng.random() < 0.7)
        if kind == "device":
            return rnncells.DeviceCell(below(), "cpu")
        middle = rng.choice([*self.widths, outputs])
        between = [DropoutCell(0.25)] if rng.random() < 0.3 else []
        return SequentialRNNCell(below(outputs=middle), *between, below(inputs=middle))


def fixed_mask(shape, rate, like):
    """The same at every step and in every row, so that steps by hand get what an unroll gets."""
    return ((torch.arange(shape[-1]) + 8 * rate) % 3 < 1.5).to(like).expand(shape).clone()


@contextlib.contextmanager
def fixed_masks():
    def dropout(x, p, training=True):
        return x * masks.scaled(x.shape, p, x) if training and p else x

    with mock.patch.object(masks, "draw", fixed_mask), mock.patch.object(F, "dropout", dropout):
        yield


def by_hand(call, cell, x, state):
    """A cell that has no step is taken apart."""
    if not any(isinstance(part, BidirectionalCell) for part in cell.modules()):

        def step(x, state):
            masks.renew_masks(cell)  # the number of rows changes
            return cell(x, state)

        fresh = cell.initial_state(x[0].nan_to_num())
        return plain_loop(step, x, fresh if state is None else state, call, fresh)
    if isinstance(cell, BidirectionalCell):
        ways, states = (call, call._replace(reverse=not call.reverse)), state or (None, None)
        sides = zip(ways, (cell.l_cell, cell.r_cell), (x, x), states, strict=True)
        ys, finals = zip(*(by_hand(*side) for side in sides), strict=True)
        return torch.cat(ys, 2), finals
    if isinstance(cell, SequentialRNNCell):
        finals = []
        for part, own in zip(cell, state or [None] * len(cell), strict=True):
            x, final = by_hand(call, part, x, own)
            finals.append(final)
        return x, finals
    x = x.nan_to_num()
    dropped = F.dropout(x, getattr(cell, "drop_inputs", 0), cell.training)
    y, state = by_hand(call, cell.base_cell, dropped, state)
    if isinstance(cell, ResidualCell):
        join = cell.residual_fn or torch.add
        y = join(x.flatten(0, 1), y.flatten(0, 1)).view(y.shape)
    return F.dropout(y, getattr(cell, "drop_outputs", 0), cell.training), state


def unrolled(call, cell, x, state):
    return call.unroll(cell.unroll, x, state)


def check_tree(rng, target, kind, mode, call, depth):
    """In the mode "seeded" the masks are real, and the oracle is the reference back end."""
    grower = Grower(rng, kind, 0.3 * (mode == "seeded"))
    inputs = rng.choice(grower.widths)
    cell = grower.tree(inputs, rng.choice([*grower.widths, inputs]), depth)
    if rng.random() < 0.1 and cell._why_no_step() is None:
        cell = rnncells.StateHistoryCell(cell)
    if not all(getattr(part, "fuses", True) for part in cell.modules()):
        target = "auto"
    hypothesis.note(f"{cell}\n{mode} on {target}: {call}")
    x, state = call.sequence(rng, inputs, *[4] * (kind == "conv")), None
    if rng.random() < 0.6:
        state = tree_map(lambda h: values(rng, *h.shape), cell.initial_state(x[0]))
    run, oracle = (
        functools.partial(f, call) for f in (unrolled, unrolled if mode == "seeded" else by_hand)
    )
    with fixed_masks() if mode == "fixed" else contextlib.nullcontext():
        compare(rng, target, call, cell.train(mode != "eval"), (x, state), run, oracle)


@cases(0.6)
def test_random_trees(rng):
    kind, mode = rng.choice(["dense"] * 5 + ["conv"]), rng.choice(["eval", "fixed", "seeded"])
    target = rng.choice(HOST_TARGETS[mode == "seeded" :])
    check_tree(rng, target, kind, mode, Call.random(rng, (1, 2, 4)), rng.randint(0, 3))


@pytest.mark.filterwarnings("ignore:this step runs")
@cases(0.1)
def test_random_trees_with_a_users_cells(rng):
    mode, call = rng.choice(["eval", "seeded", "seeded"]), Call.random(rng, (1, 2, 4), (2, 3, 7))
    check_tree(rng, rng.choice(HOST_TARGETS[1:]), "own", mode, call, rng.randint(1, 3))


@pytest.mark.parametrize("backend", GPU_TARGETS)
@cases(0.004)
def test_random_trees_on_the_gpu_back_ends(backend, rng):
    mode, call = rng.choice(["eval", "fixed"]), Call.random(rng, (1, 3), (1, 3))
    with mock.patch.object(rnncells, "DeviceCell", lambda cell, device: cell):
        check_tree(rng, backend, "dense", mode, call, rng.randint(1, 2))
