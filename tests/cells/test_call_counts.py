"""A user's code is called when their own loop would call it, and at no other time."""

import collections
import itertools
import threading

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import rnncells
from helpers.sampling import one_in
from helpers.support import assert_close
from helpers.tracing import Counter, gradients, python_loop
from rnncells import (
    BidirectionalCell,
    DropoutWrapper,
    GRUCell,
    LSTMCell,
    ResidualCell,
    SequentialRNNCell,
    StateHistoryCell,
    VariationalDropoutCell,
    ZoneoutCell,
)
from rnncells.runtime import plain

pytestmark = pytest.mark.filterwarnings("ignore:this step runs")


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
}
BLIND = {
    "like a part": lambda cell, x: torch.ones_like(x[:, :1]).repeat(1, 4),
    "learned": lambda cell, x: cell.first.to(x).type_as(x).expand_as(x),
    "repeated": lambda cell, x: cell.first.repeat(x.shape[0], 1),
    "broadcast learned": lambda cell, x: torch.broadcast_tensors(cell.first, x)[0],
    "times zero": lambda cell, x: x.clone().zero_() + 0 * x,
    "old style": lambda cell, x: x.data.new(len(x), 4).zero_(),
    "from a weight": lambda cell, x: cell.first.new_zeros(x.size(0), 4),
}
UNFUSED = {
    "a number": lambda cell, x: x.new_full(x.shape, x.max().item()),
    "i0e": lambda cell, x: torch.special.i0e(x),
    "an empty slice": lambda cell, x: torch.cat([x[:, :0], x.new_ones(x.shape)], 1),
}
RESETS = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 0], [1, 1, 0], [0, 0, 1]]).bool()


def resetting_loop(cell, xs, state):
    outputs = []
    for x, rows in zip(xs, RESETS, strict=True):
        y, state = cell(x, torch.where(rows[:, None], cell.initial_state(x), state))
        outputs.append(y)
    return torch.stack(outputs), state


@pytest.mark.parametrize("name", READING | BLIND | UNFUSED)
def test_a_reset_takes_the_initial_state_of_that_steps_input(name):
    cell = Mean((READING | BLIND | UNFUSED)[name])
    x, h = torch.randn(5, 3, 4, requires_grad=True), torch.randn(3, 4)
    with rnncells.use_backend("auto" if name in UNFUSED else "cpu"):
        actual = gradients(cell.unroll(x, h, resets=RESETS), [x, cell.first])
    assert_close(actual, gradients(resetting_loop(cell, x, h), [x, cell.first]))


@pytest.mark.parametrize("name", ["learned", "computed"])
def test_resets_when_compiled_and_exported(name):
    layer, x = rnncells.Recurrent(Mean((READING | BLIND)[name])), torch.randn(5, 3, 4)
    expected = resetting_loop(layer.cell, x, layer.cell.initial_state(x[0]))
    with rnncells.use_backend("cpu"):
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert_close(compiled(x, resets=RESETS), expected)
        program = torch.export.export(layer, (x,), {"resets": RESETS})
    assert_close(program.module()(x, resets=RESETS), expected)


class Busy(Mean):
    """It counts its calls, which keeps Dynamo from telling its output's shape."""

    def __init__(self, start=BLIND["learned"]):
        super().__init__(start)
        self.calls = collections.Counter()

    def initial_state(self, x):
        self.calls["initial_state"] += 1
        return super().initial_state(x)

    def forward(self, x, h):
        self.calls["forward"] += 1
        return super().forward(x, h)


class Holding(rnncells.Cell):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def initial_state(self, x):
        return self.inner.initial_state(x)

    def forward(self, x, state):
        return self.inner(x, state)


def stack(cell):
    return SequentialRNNCell(cell, Mean(READING["computed"]), LSTMCell(4, 4))


TREES = {
    "alone": lambda cell: cell,
    "stack": stack,
    "zoneout": lambda cell: ZoneoutCell(cell, 0.5, 0.25),
    "zoneout(stack)": lambda cell: ZoneoutCell(stack(cell), 0.5, 0.25),
    "zoneout(above)": lambda cell: ZoneoutCell(SequentialRNNCell(GRUCell(4, 4), cell), 0, 0.5),
    "zoneout(holding(stack))": lambda cell: ZoneoutCell(Holding(stack(cell)), 0, 0.25),
    "dropout": lambda cell: DropoutWrapper(cell, 0.2, 0.2, 0.2),
    "variational(stack)": lambda cell: VariationalDropoutCell(stack(cell), 0.2, 0.2, 0.2),
    "history(stack)": lambda cell: StateHistoryCell(stack(cell)),
    "residual_fn": lambda cell: ZoneoutCell(ResidualCell(cell, torch.maximum), 0.5),
}


def hand_loop(cell, xs):
    outputs, state = [], None
    for x in xs:
        y, state = cell(x, state)
        outputs.append(y)
    return tree_map(lambda *ys: torch.stack(ys), *outputs), state


@one_in(2)
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", TREES)
def test_one_call_for_each_step_and_one_initial_state_unless_it_is_given(name, backend):
    busy = Busy()
    cell, x = TREES[name](busy), torch.randn(3, 2, 4)
    with rnncells.use_backend(backend):
        _, state = cell.unroll(x)
        assert busy.calls == {"forward": 3, "initial_state": 1}
        cell.unroll(x, state, lengths=[3, 1])
        cell(x[0], state)
        y, _ = cell.unroll(x[:0], state)
    assert busy.calls == {"forward": 7, "initial_state": 1}
    assert tree_leaves(y)[0].shape == (0, 2, 4)


@one_in(2)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kind", [Busy, Mean])
@pytest.mark.parametrize("name", TREES)
def test_episodes_give_what_each_gives_alone(name, kind, reverse):
    cell, x = TREES[name](kind(READING["computed"])).eval(), torch.randn(5, 3, 4)
    lengths = [5, 4, 2]
    x[4:, 1], x[2:, 2] = torch.nan, torch.nan
    y, final = cell.unroll(x, lengths=lengths, resets=RESETS, reverse=reverse)
    for row, length in enumerate(lengths):
        edges = [0, *(t for t in range(1, length) if RESETS[t, row]), length]
        episodes = [list(range(a, b)) for a, b in itertools.pairwise(edges)]
        for steps in episodes[::-1] if reverse else episodes:
            steps = steps[::-1] if reverse else steps
            alone, last = hand_loop(cell, x[steps, row : row + 1])
            assert_close([leaf[steps, row : row + 1] for leaf in tree_leaves(y)], alone)
        assert_close([leaf[row : row + 1] for leaf in tree_leaves(final)], last)


def test_an_empty_row_keeps_an_initial_state_made_at_the_first_step():
    cell = StateHistoryCell(SequentialRNNCell(Busy(), Busy()))
    _, state = cell.unroll(torch.randn(3, 2, 4), lengths=[2, 0])
    assert [h[1].tolist() for h in state] == [[1] * 4] * 2


def test_a_batch_with_no_steps_gives_zero_gradients():
    cell = Busy(lambda cell, x: torch.zeros_like(x))
    cell.unroll(torch.randn(3, 2, 4), lengths=[0, 0])[0].sum().backward()
    assert cell.first.grad.tolist() == [0] * 4


def test_variational_masks_of_a_state_made_late_last_for_the_unroll():
    class Showing(Busy):
        def forward(self, x, h):
            self.calls["forward"] += 1
            return x + h, torch.ones_like(h)

    cell = VariationalDropoutCell(SequentialRNNCell(Showing(), Showing()), drop_states=0.5)
    y, _ = cell.unroll(torch.zeros(4, 9, 4))
    assert y.unique().tolist() == [0, 2, 4] and (y == y[0]).all()


def test_a_stacks_initial_state_has_none_for_what_needs_a_first_step():
    x = torch.randn(2, 4)
    known = SequentialRNNCell(Mean(BLIND["learned"]), Mean(BLIND["learned"]), GRUCell(4, 3))
    assert [h.shape for h in known.initial_state(x)] == [(2, 4), (2, 4), (2, 3)]
    cell = stack(Mean(BLIND["learned"]))
    state = cell.initial_state(x)
    assert state[0].shape == (2, 4) and state[1] is None
    assert_close(cell(x, state), cell(x))
    assert_close(cell.unroll(x[None], state), hand_loop(cell, x[None]))


def test_a_built_in_cell_above_a_users_cell_needs_no_step_for_its_initial_state():
    cell, x = SequentialRNNCell(Busy(), ResidualCell(GRUCell(4, 4))), torch.randn(3, 2, 4)
    assert [h.shape for h in cell.initial_state(x[0])] == [(2, 4), (2, 4)]
    assert not cell[0].calls["forward"]


def test_scan_takes_a_cells_initial_state_with_none_in_it():
    cell, x = stack(Busy()), torch.randn(3, 2, 4)
    assert_close(rnncells.scan(cell, x, cell.initial_state(x[0])), hand_loop(cell, x))
    with pytest.raises(ValueError, match="must agree in the number of steps"):
        rnncells.scan(cell, x, cell.initial_state(x[0]), steps=2)


@pytest.mark.parametrize("name", TREES)
def test_no_steps_of_a_cell_that_branches_on_data(name):
    class Branching(Busy):
        def forward(self, x, h):
            return super().forward(x, h if h.sum() > 0 else -h)

    inner, x = Branching(), torch.randn(3, 2, 4)
    cell = TREES[name](inner)
    empty = tree_leaves(cell.unroll(x[:0])[0])[0]
    assert not inner.calls["forward"]
    assert empty.shape == tree_leaves(cell.unroll(x)[0])[0][:0].shape


def test_a_state_that_fits_one_cell_is_checked_again_for_another():
    x = torch.randn(3, 2, 4)
    Mean(lambda cell, x: x.new_zeros(2, 1)).unroll(x)
    with pytest.raises(ValueError, match=r"state must have shape \(2, 4\), got \(2, 1\)"):
        Mean(BLIND["learned"]).unroll(x, torch.zeros(2, 1))


def test_a_given_state_is_checked_and_fitted_with_no_call():
    class Paired(Mean):
        def initial_state(self, x):
            return rnncells.LSTMState(x * 0, x * 0)

        def forward(self, x, state):
            return x + state.c, rnncells.LSTMState(x, state.h)

    cell, x = Paired(None), torch.randn(3, 2, 4)
    assert_close(cell.unroll(x, [x[0], x[1]]), cell.unroll(x, rnncells.LSTMState(x[0], x[1])))
    with pytest.raises(TypeError, match="state must be a LSTMState of 2, got a Tensor"):
        cell.unroll(x, x[0])
    with pytest.raises(ValueError, match=r"state\[1\] must have shape \(2, 4\), got \(1, 4\)"):
        cell.unroll(x, (x[0], x[1, :1]))


@pytest.mark.parametrize("name", ["alone", "stack", "zoneout(stack)"])
def test_a_stream_starts_once_and_restarts_rows_from_their_next_input(name):
    busy = Busy(READING["computed"])
    layer, x = rnncells.Recurrent(TREES[name](busy).eval()), torch.randn(4, 2, 4)
    stream = rnncells.Stateful(layer)
    first = [stream(chunk)[0] for chunk in x[:2].split(1)]
    assert busy.calls == {"forward": 2, "initial_state": 1}
    stream.reset([1])
    stream(x[:0])
    stream(torch.full((1, 2, 4), torch.nan), lengths=[0, 0])
    expected = layer(x, resets=[[0, 0], [0, 0], [0, 1], [0, 0]])[0]
    assert_close(torch.cat([*first, stream(x[2:])[0]]), expected)


@pytest.mark.parametrize("steps", [0, 2])
def test_raw_rnn_and_scan_make_no_extra_call(steps):
    cell, x = Busy(), torch.randn(3, 2, 4)
    emits, _, _ = rnncells.raw_rnn(
        cell, lambda t, y, h, _: ([t >= steps] * 2, x[t], x[0] if t == 0 else h, y, None)
    )
    y, _ = rnncells.scan(lambda x, h: cell(x, h), x[:steps], x[0])
    assert cell.calls == collections.Counter(forward=2 * steps)
    assert emits.shape == y.shape == (steps, 2, 4)


def test_both_directions_make_no_extra_call():
    cells = Busy(), Busy()
    SequentialRNNCell(BidirectionalCell(*cells), GRUCell(8, 2)).unroll(torch.randn(3, 2, 4))
    assert [cell.calls for cell in cells] == [{"forward": 3, "initial_state": 1}] * 2


def test_hooks_see_one_call_a_step_when_compiled():
    cell, outputs = Mean(BLIND["learned"]), []
    cell.register_forward_hook(lambda module, args, y: outputs.append(y))
    layer = rnncells.Recurrent(ZoneoutCell(cell, zoneout_outputs=0.5))
    torch.compile(layer, backend="eager")(torch.randn(3, 2, 4))
    assert len(outputs) == 3


def test_a_lazy_module_gets_its_size_from_the_first_real_step():
    cell = Holding(Mean(BLIND["learned"]))
    cell.head = nn.LazyLinear(5)
    cell.forward = lambda x, h: (cell.head(x + h), h)
    assert ZoneoutCell(cell, zoneout_outputs=0.5).unroll(torch.randn(3, 2, 4))[0].shape == (3, 2, 5)


def test_another_threads_write_is_kept():
    class Slow(Mean):
        def forward(self, x, h):
            timer.start()
            timer.join()
            return super().forward(x, h)

    cell = Slow(BLIND["learned"])
    cell.log = log = []
    timer = threading.Thread(target=log.append, args=["kept"])
    ZoneoutCell(cell, zoneout_outputs=0.1).unroll(torch.zeros(1, 2, 4))
    assert log == ["kept"]


def test_a_changed_output_size_reaches_the_wrappers_masks():
    class Wide(Mean):
        copies = 2

        def forward(self, x, h):
            return {"y": torch.cat([x + h] * self.copies, 1)}, x

    cell, x = Wide(BLIND["learned"]), torch.randn(3, 2, 4)
    for cell.copies in (2, 3):
        y, _ = DropoutWrapper(cell, drop_outputs=0.5).unroll(x)
        assert y["y"].shape == (3, 2, 4 * cell.copies)


def test_a_method_replaced_on_a_built_in_class_is_called(monkeypatch):
    cell, x = GRUCell(4, 4), torch.randn(3, 2, 4)
    monkeypatch.setattr(GRUCell, "forward", lambda self, x, h: (x + h, x + h))
    assert_close(cell.unroll(x)[0], x.cumsum(0))


class Bessel(Mean):
    def forward(self, x, h):
        h = torch.special.i0e(x + self.first * h)
        return h, h


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_plain_loop_is_compiled_only_under_fullgraph(fullgraph, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(plain, "MOST_UNROLLED", 2)
    layer, counter, graphs = rnncells.Recurrent(Bessel(BLIND["learned"])), Counter(), []
    model = torch.compile(lambda x: layer(x.sin())[0].cos(), fullgraph=fullgraph, backend=counter)
    for steps in (3, 4, 5) if fullgraph else (3, 4, 5, 6):
        x = torch.randn(steps, 2, 4, requires_grad=True)
        expected = python_loop(layer.cell, x.sin())[0].cos()
        sources = [x, layer.cell.first]
        assert_close(gradients(model(x), sources), gradients(expected, sources))
        graphs.append(counter.graphs)
    assert graphs == [1, 2, 3] if fullgraph else graphs[1] == graphs[-1]
