"""Where an unroll cannot do just what a Python loop does, nothing shows or it raises."""

import collections
import multiprocessing
import threading
import types
import weakref
from unittest import mock

import pytest
import torch
from support import assert_close
from torch import nn
from tracing import Counter, gradients, python_loop

import rnncells
from rnncells.backends import reference

pytestmark = pytest.mark.filterwarnings("ignore:this step runs")

CALLS = 0


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Mean(rnncells.Cell):
    def __init__(self, start):
        super().__init__()
        self.start, self.first = start, nn.Parameter(torch.ones(4))

    def initial_state(self, x):
        return self.start(self, x)

    def forward(self, x, h):
        h = h + self.first * (x - h) / 4
        return h, h


def assigned(cell, x):
    h = torch.zeros(x.shape)
    h[:, :2] = x[:, 2:]
    return h


READING = {
    "itself": lambda cell, x: x,
    "computed": lambda cell, x: cell.first * x.detach().tanh(),
    "assigned": assigned,
    "copied": lambda cell, x: torch.empty_like(x).copy_(x),
    "broadcast": lambda cell, x: torch.broadcast_tensors(cell.first, x)[1],
    "a number": lambda cell, x: x.new_full(x.shape, x.max().item()),
}
BLIND = {
    "like a part": lambda cell, x: torch.ones_like(x[:, :1]).repeat(1, 4),
    "learned": lambda cell, x: cell.first.to(x).type_as(x).expand_as(x),
    "broadcast": lambda cell, x: torch.broadcast_tensors(cell.first, x)[0],
    "an empty slice": lambda cell, x: torch.cat([x[:, :0], x.new_ones(x.shape)], 1),
    "old style": lambda cell, x: x.data.new(len(x), 4).zero_() + x.clone().zero_() + 0 * x,
}


@pytest.mark.parametrize("name", READING)
def test_an_initial_state_reads_x_only_where_that_is_the_first_input(name):
    cell, x = Mean(READING[name]), torch.randn(5, 3, 4)
    with rnncells.use_backend("reference"):
        assert_close(cell.unroll(x), python_loop(cell, x))
        with pytest.raises(
            ValueError, match="initial_state reads the values of x, but with resets"
        ):
            cell.unroll(x, resets=torch.eye(5, 3))


@pytest.mark.parametrize("name", BLIND)
def test_an_initial_state_that_takes_only_sizes_serves_resets(name):
    cell, x = Mean(BLIND[name]), torch.randn(5, 3, 4)
    resets = torch.arange(5)[:, None].expand(5, 3) == 2
    expected = torch.cat([python_loop(cell, part)[0] for part in (x[:2], x[2:])])
    assert_close(cell.unroll(x, resets=resets)[0], expected)


def test_a_stack_makes_no_initial_state_from_a_stand_in():
    below, above = rnncells.GRUCell(4, 4), Mean(READING["itself"])
    stack, x = rnncells.SequentialRNNCell(below, above), torch.randn(5, 3, 4)
    assert_close(stack.unroll(x)[0], python_loop(above, python_loop(below, x)[0])[0])
    compiled = torch.compile(stack, fullgraph=True, backend="eager")
    for cell in (stack, compiled, rnncells.ResidualCell(stack)):
        assert_close(cell(x[0])[0], cell.unroll(x)[0][0])
    for call in (stack.initial_state, rnncells.StateHistoryCell(stack)):
        with pytest.raises(ValueError, match="above another cell in a stack"):
            call(x[0])


class Clipped(Mean):
    def forward(self, x, h):
        h = x + h if x.abs().max() < 100 else h
        return h, h


def test_a_step_may_read_values_though_an_initial_state_calls_it():
    cell = rnncells.ZoneoutCell(Clipped(BLIND["learned"]), zoneout_outputs=0.5).eval()
    x, resets = torch.randn(4, 3, 4), torch.arange(4)[:, None].expand(4, 3) == 2
    expected = torch.cat([python_loop(cell, part)[0] for part in x.chunk(2)])
    assert_close(cell.unroll(x, resets=resets)[0], expected)


def test_an_initial_state_is_watched_when_compiled():
    x, resets = torch.randn(5, 3, 4), torch.eye(5, 3).bool()
    layer = rnncells.Recurrent(Mean(BLIND["learned"]))
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert_close(compiled(x, resets=resets), layer(x, resets=resets))
    layer.cell.start = READING["computed"]
    with pytest.raises(ValueError, match="reads the values of x"):
        torch.compile(layer, backend="eager")(x, resets=resets)


class Tally:
    total = 0

    def __call__(self, module, args, output):
        self.calls = getattr(self, "calls", 0) + 1
        Tally.total += 1


class Busy(rnncells.Cell):
    def __init__(self):
        super().__init__()
        self.linear, self.seen, self.plain = nn.LazyLinear(4), collections.deque(), torch.zeros(())
        self.box = types.SimpleNamespace(calls=0)

    def initial_state(self, x):
        return torch.zeros_like(x)

    def forward(self, x, h):
        global CALLS
        CALLS += 1
        self.box.calls += 1
        self.plain += 1
        self.seen.append(x)
        return self.linear(x + h), h


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_hooks_and_side_effects_see_one_call_a_step(compiled):
    cell, tally, outputs = Busy(), Tally(), []
    layer = rnncells.Recurrent(rnncells.ZoneoutCell(cell, zoneout_outputs=0.5))
    layer.cell.initial_state(torch.randn(2, 4))
    assert cell.linear.in_features == 4
    cell.linear.register_forward_hook(tally)
    cell.linear.register_forward_hook(lambda module, args, y: outputs.append(y))
    before = CALLS, Tally.total
    (torch.compile(layer, backend="eager") if compiled else layer)(torch.randn(3, 2, 4))
    counts = [CALLS - before[0], Tally.total - before[1], tally.calls, len(outputs)]
    assert [*counts, cell.box.calls, len(cell.seen), cell.plain.item()] == [3] * 7


class Waiting(Mean):
    """Its step lets the test's thread work in the middle of a trial."""

    def __init__(self):
        super().__init__(BLIND["learned"])
        self.meeting, self.log, self.steps, self.seen = threading.Barrier(2), [], 0, torch.zeros(())

    def forward(self, x, h):
        self.steps += 1
        self.last = h
        self.meeting.wait(60)
        self.meeting.wait(60)
        return x, h


def during_a_trial(cell, action):
    wrapper = rnncells.ZoneoutCell(cell, zoneout_outputs=0.5)
    thread = threading.Thread(target=wrapper.initial_state, args=[torch.randn(2, 4)])
    thread.start()
    cell.meeting.wait(60)
    try:
        action()
    finally:
        cell.meeting.wait(60)
        thread.join()


def test_a_trial_leaves_another_threads_changes():
    cell = Waiting()
    during_a_trial(cell, lambda: (cell.log.append(1), cell.eval(), cell.seen.add_(1)))
    assert (cell.log, cell.training, cell.seen.item()) == ([1], False, 1)
    assert cell.steps == 0 and not hasattr(cell, "last")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_child_forked_during_a_trial_can_make_its_own():
    wrapper = rnncells.ZoneoutCell(Mean(BLIND["learned"]), zoneout_outputs=0.5)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=wrapper.initial_state, args=[torch.randn(2, 4)], daemon=True)
    during_a_trial(Waiting(), child.start)
    child.join(60)
    assert child.exitcode == 0


def test_a_trial_leaves_a_lazy_module_its_own_tensors():
    cell = Busy()
    cell.linear.scale = scale = torch.ones(4)
    rnncells.ZoneoutCell(cell, zoneout_outputs=0.5).initial_state(torch.randn(2, 4))
    assert cell.linear.scale is scale


class Strict:
    __slots__ = ()

    def __getattr__(self, name):
        raise KeyError(name)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trial_takes_whatever_a_cell_holds():
    cell, x = Busy(), torch.randn(2, 4)
    cell.linear = getattr(torch.jit, "script", lambda module: module)(nn.Linear(4, 5))
    cell.held = [Strict(), mock.Mock(), weakref.proxy(Tally())]
    _, output = rnncells.ZoneoutCell(cell, zoneout_outputs=0.5).initial_state(x)
    assert output.shape == (2, 5) and cell.box.calls == 0


class Wide(Mean):
    copies = 2

    def forward(self, x, h):
        return {"y": torch.cat([x + h] * self.copies, 1)}, x


def test_a_fused_cell_needs_no_trial_to_tell_its_output(monkeypatch):
    cell, x = Wide(BLIND["learned"]), torch.randn(3, 2, 4)
    wrapper = rnncells.DropoutWrapper(cell, drop_outputs=0.5)
    torch.manual_seed(0)
    first = wrapper.unroll(x)
    monkeypatch.delattr(rnncells.cells.base, "trial")
    torch.manual_seed(0)
    assert_close(wrapper.unroll(x), first)
    cell.copies = 3
    assert wrapper.unroll(x)[0]["y"].shape == (3, 2, 12)


def test_a_method_replaced_on_a_built_in_class_is_called(monkeypatch):
    cell, x = rnncells.GRUCell(4, 4), torch.randn(3, 2, 4)
    monkeypatch.setattr(rnncells.GRUCell, "forward", lambda self, x, h: (x + h, x + h))
    assert_close(cell.unroll(x)[0], x.cumsum(0))


class Soft(Mean):
    def forward(self, x, h):
        h = (x + self.first * h).softmax(1)
        return h, h


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_plain_loop_is_left_out_of_the_graph_if_that_may_break(fullgraph, monkeypatch):
    monkeypatch.setattr(reference, "MOST_UNROLLED", 2)
    layer, counter, graphs = rnncells.Recurrent(Soft(BLIND["learned"])), Counter(), []
    model = torch.compile(lambda x: layer(x.sin())[0].cos(), fullgraph=fullgraph, backend=counter)
    for steps in (3, 4, 5) if fullgraph else (3, 4, 5, 6):
        x = torch.randn(steps, 2, 4, requires_grad=True)
        expected = python_loop(layer.cell, x.sin())[0].cos()
        sources = [x, layer.cell.first]
        assert_close(gradients(model(x), sources), gradients(expected, sources))
        graphs.append(counter.graphs)
    assert graphs == [1, 2, 3] if fullgraph else graphs[1] == graphs[-1]
