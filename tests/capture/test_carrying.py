"""A tensor that a step keeps on a module is carried as state, and left as its loop leaves it."""

import copy

import pytest
import torch
from torch import nn

import rnncells
from helpers.support import assert_close

pytestmark = pytest.mark.filterwarnings("error:this step runs")


class Keeping(rnncells.Cell):
    def __init__(self, rule):
        super().__init__()
        self.linear, self.rule, self.calls = nn.Linear(4, 4), rule, 0
        self.memory, self.gain, self.table = None, None, {"v": 0.0}
        self.register_buffer("level", torch.ones(3, 4))
        self.register_buffer("lazy", torch.zeros(0), persistent=False)

    def initial_state(self, x):
        return torch.zeros_like(x)

    def forward(self, x, h):
        h = torch.tanh(self.rule(self, self.linear(x + h), x))
        return 2 * h, h

    def kept(self):
        found = (self.memory, self.gain, self.table["v"], self.level, self.lazy)
        return [x for x in found if torch.is_tensor(x) and x.numel()]


def attribute(cell, y, x):
    if cell.memory is None:
        cell.memory, cell.gain = torch.zeros_like(y), cell.linear.bias.exp()
    cell.memory = 0.5 * cell.memory + y * cell.gain
    return cell.memory


def buffer(cell, y, x):
    if cell.lazy.shape != y.shape:
        cell.lazy = torch.zeros_like(y)
    cell.lazy = 0.5 * cell.lazy + y
    return cell.lazy


def entry(cell, y, x):
    cell.table["v"] = 0.5 * cell.table["v"] + nn.functional.dropout(y, 0.5)
    return cell.table["v"]


def in_place(cell, y, x):
    cell.level.mul_(0.5).add_(y)
    return cell.level + 1


def without_history(cell, y, x):
    y = y + cell.level + (0 if cell.memory is None else cell.memory)
    cell.level, cell.memory = 0.5 * cell.level + x, y.detach()
    return y


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        if v.requires_grad:
            ctx.save_for_backward(v)
        return (v > 0).to(v)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0] ** 2)


def spiking(cell, y, x):
    spikes = Spike.apply(buffer(cell, y, x))
    cell.lazy = cell.lazy - spikes
    return spikes


RULES = {f.__name__: f for f in (attribute, spiking, entry, in_place, without_history)}


def results(cell, backend, call):
    """Of two calls in a row."""
    cell, x = copy.deepcopy(cell).double(), torch.linspace(-2, 2, 84).view(7, 3, 4).double()
    level = cell.level
    torch.manual_seed(0)
    with rnncells.use_backend(backend):
        found = [*call(cell, x), *call(cell, x), *cell.kept()]
    found = [y for y in found if torch.is_tensor(y)]
    loss = sum(y.sin().sum() for y in found)
    facts = [y.requires_grad for y in cell.kept()], cell.level is level, cell.calls
    return (found, torch.autograd.grad(loss, list(cell.parameters()))), facts


def compare(cell, call=Keeping.unroll, backend="cpu"):
    (found, facts), (expected, true) = (results(cell, b, call) for b in (backend, "reference"))
    assert_close(found, expected)
    assert facts == true


@pytest.mark.parametrize("name", RULES)
def test_what_a_step_keeps_is_carried(name):
    compare(Keeping(RULES[name]))


def test_a_reset_leaves_what_is_kept():
    resets = torch.arange(21).view(7, 3) % 4 == 0

    def call(cell, x):
        return cell.unroll(x.transpose(0, 1), resets=resets.t(), reverse=True, batch_first=True)

    compare(Keeping(attribute), call)


def test_lengths_with_no_other_state():
    def call(cell, x):
        x[5:], x[2:, 0] = torch.nan, torch.nan
        step = lambda x, _: (buffer(cell, cell.linear(x), x).tanh(), ())  # noqa: E731
        return rnncells.scan(step, x, (), lengths=[2, 5, 5], reverse=True)

    compare(Keeping(None), call)


def test_a_step_may_change_its_own_state_in_place():
    def call(cell, x):
        def step(x, state):
            total, count = state
            total += cell.linear(x + total).tanh()
            return total * count, (total, count + 1)

        total = torch.zeros_like(x[0])
        y, state = rnncells.scan(step, x, (total, torch.ones(3, 1, dtype=x.dtype)))
        return y, total, *state

    compare(Keeping(None), call)


def shared(cell, y, x):
    cell.gain = y.mean() if cell.gain is None else 0.5 * cell.gain + y.mean()
    return y * cell.gain


def test_a_tensor_that_all_rows_share_and_lengths():
    compare(Keeping(shared), lambda cell, x: cell.unroll(x, lengths=[2, 7, 4]))


def warming_up(cell, y, x):
    if cell.calls == 0:
        cell.calls, cell.level = 1, 2 * cell.level
    else:
        cell.level = 0.5 * cell.level + y
    return x


def test_a_first_step_that_differs_from_the_others():
    def call(cell, x):
        return rnncells.scan(lambda x, _: (warming_up(cell, cell.linear(x), x), ()), x, ())

    compare(Keeping(None), call)


def test_an_error_midway_leaves_the_buffer_as_the_plain_loop_does():
    def step(x, h):
        cell.level.add_(1)
        h = h + table[cell.level.long()]
        return h, h

    cell, table = Keeping(None), torch.randn(6)
    level = cell.level
    with pytest.raises(IndexError, match="index 6"):
        rnncells.scan(step, torch.zeros(9, 3, 4), torch.zeros(3, 4))
    assert cell.level is level and level.eq(6).all()


def counting(cell, y, x):
    cell.calls += 1
    return attribute(cell, y, x) * cell.calls


def growing(cell, y, x):
    cell.memory = y if cell.memory is None else torch.cat([cell.memory, y])
    return y + cell.memory.sum(0)


def with_an_alias(cell, y, x):
    cell.memory = cell.level
    cell.level.add_(y)
    return cell.memory + 1


def with_two_names(cell, y, x):
    y = y + (1 if cell.memory is cell.gain else 0)
    cell.memory = cell.gain = 2 * y
    return y


@pytest.mark.parametrize("rule", [counting, growing, with_an_alias, with_two_names])
def test_any_other_change_keeps_the_plain_loop(rule):
    with pytest.warns(UserWarning, match="this step runs"):
        compare(Keeping(rule), backend="auto")


def test_a_change_in_place_that_the_step_also_reads_by_another_name():
    def call(cell, x):
        view = cell.level[:, :1]
        step = lambda x, _: (in_place(cell, cell.linear(x), x) + view, ())  # noqa: E731
        return rnncells.scan(step, x, ())

    with pytest.warns(UserWarning, match="this step runs"):
        compare(Keeping(None), call, "auto")


def test_inside_a_wrapper_s_loop_it_is_a_plain_loop():
    with pytest.warns(UserWarning, match="it assigns to memory"):
        compare(Keeping(attribute), lambda c, x: rnncells.StateHistoryCell(c).unroll(x)[0], "auto")


def test_under_torch_compile_the_loop_fuses_outside_the_graph():
    torch.compiler.reset()
    compare(Keeping(attribute), lambda c, x: torch.compile(c.unroll, backend="eager")(x))


LAYERS = {
    "torch's LSTM": lambda: nn.LSTM(4, 5, 2, dropout=0.3, batch_first=True),
    "torch's GRU": lambda: nn.GRU(4, 5, 2, bias=False, batch_first=True),
    "our LSTM": lambda: rnncells.LSTM(4, 5, bidirectional=True, batch_first=True),
    "our LSTM with a projection": lambda: rnncells.LSTM(4, 7, 2, proj_size=5, batch_first=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_is_called_for_one_step_fuses(name):
    layer, x, found = LAYERS[name](), torch.randn(6, 3, 4), []
    state = [torch.randn(3, 2, 5), torch.randn(3, 2, layer.hidden_size)][: 1 + ("LSTM" in name)]

    def step(x, state):
        state = [h.transpose(0, 1).contiguous() for h in state]
        y, state = layer(x.unsqueeze(1), tuple(state) if len(state) == 2 else state[0])
        return y.squeeze(1), [h.transpose(0, 1) for h in (state if "LSTM" in name else [state])]

    for backend in ("cpu", "reference"):
        torch.manual_seed(0)
        with rnncells.use_backend(backend):
            y, last = rnncells.scan(step, x, state)
        found.append((y, last, torch.autograd.grad(y.sin().sum(), list(layer.parameters()))))
    assert_close(*found)
