"""Trees of cells: against loops written by hand, across back ends, and under torch.compile."""

import pickle
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import rnncells
from helpers.engine_calls import shortcut_calls
from helpers.sampling import one_in
from helpers.support import MASKS, assert_close, check, evaluate, on_target
from helpers.tracing import check_compiled, python_loop, unroll
from helpers.user_cells import PLAIN, Custom
from rnncells import BidirectionalCell as Bi
from rnncells import DeviceCell as Device
from rnncells import DropoutCell, DropoutWrapper, GRUCell, LSTMCell, LSTMPCell, RNNCell
from rnncells import ResidualCell as Residual
from rnncells import SequentialRNNCell as Stack
from rnncells import StateHistoryCell as History
from rnncells import VariationalDropoutCell as Variational
from rnncells import ZoneoutCell as Zoneout
from rnncells.runtime import fused


def variational(size, hidden):
    return Variational(LSTMCell(size, hidden), 0.2, 0.3, 0.4)


STEPPED = {
    "zoneout(residual)": lambda: Zoneout(Residual(LSTMCell(4, 4)), 0.3, 0.3),
    "zoneout(stack)": lambda: Zoneout(
        Stack(GRUCell(4, 5), DropoutCell(0.3), LSTMPCell(5, 6, 3, cell_clip=0.5)), 0.2, 0.4
    ),
    "history(dropout(zoneout))": lambda: History(
        DropoutWrapper(Zoneout(GRUCell(4, 5), 0.5), 0.1, 0.2, 0.3)
    ),
    "variational(stack)": lambda: Variational(
        Stack(LSTMCell(4, 3), Stack(Residual(RNNCell(3, 3)))), 0.2, 0.3, 0.4, per_row=False
    ),
    "residual(stack)": lambda: Residual(Stack(DropoutCell(0.2), variational(4, 5), GRUCell(5, 4))),
}
WHOLE = {
    "stack(bi(variational))": lambda: Stack(
        Bi(variational(4, 3), variational(4, 3)), Bi(variational(6, 2), variational(6, 2))
    ),
    "variational(residual(bi))": lambda: Variational(
        Residual(Bi(LSTMCell(4, 3), GRUCell(4, 1))), 0.3, 0, 0.3
    ),
    "bi(stack, zoneout)": lambda: Bi(
        Stack(GRUCell(4, 3), GRUCell(3, 2)), Zoneout(RNNCell(4, 2), 0, 0.5)
    ),
    "residual(layer)": lambda: Residual(rnncells.LSTM(4, 2, 2, bidirectional=True)),
}
TREES = STEPPED | WHOLE


class Leaky(rnncells.Cell):
    """A user's cell with a learned initial state, whose output is wider than its input."""

    def __init__(self):
        super().__init__()
        self.start = torch.nn.Parameter(torch.randn(4))

    def initial_state(self, x):
        return self.start.expand(x.shape[0], 4)

    def forward(self, x, h):
        h = 0.9 * h + x
        return torch.cat([h, x], 1), h


class LearnedStack(Stack):
    def initial_state(self, x):
        return tuple(cell.h2h_bias[:4].expand(len(x), 4) for cell in self)


def conv():
    return rnncells.Conv1DLSTMCell(4, 4, 3, 3, i2h_pad="same")


OTHERS = {
    "user's cell": lambda: Zoneout(Stack(Leaky(), GRUCell(8, 3)), 0.3, 0.2),
    "learned stack": lambda: LearnedStack(GRUCell(4, 4), GRUCell(4, 4)),
    "residual_fn": lambda: Zoneout(Residual(GRUCell(4, 3), lambda x, y: x[:, :2] * y[:, 1:]), 0.5),
    "residual_fn(stack)": lambda: Residual(Stack(GRUCell(4, 3), GRUCell(3, 4)), torch.maximum),
    "device": lambda: Zoneout(Device(Stack(Device(GRUCell(4, 3), "cpu")), "cpu"), 0.5, 0.2),
    "device(stack)": lambda: Device(Stack(GRUCell(4, 3), Stack()), "cpu"),
    "conv": lambda: Residual(Stack(Zoneout(conv(), 0.3, 0.3), Variational(conv(), 0.5))),
}


def by_rows(cell, x, state, *, lengths, resets, reverse):
    """What lengths and resets mean: each row stepped by hand, alone."""
    outputs, finals = [], []
    blank = tree_map(torch.zeros_like, cell(x[0, :1].nan_to_num())[0])
    for b, length in enumerate(lengths):
        h, ys = tree_map(lambda h, b=b: h[b : b + 1], state), [blank] * len(x)
        for t in range(length)[:: -1 if reverse else 1]:
            if (t + 1 < length and resets[t + 1][b]) if reverse else resets[t][b]:
                h = None
            ys[t], h = cell(x[t, b : b + 1], h)
        outputs.append(tree_map(lambda *y: torch.stack(y), *ys))
        finals.append(h)
    join = lambda trees, axis: tree_map(lambda *h: torch.cat(h, axis), *trees)  # noqa: E731
    return join(outputs, 1), join(finals, 0)


def arguments(cell, *size):
    x = torch.randn(4, 3, 4, *size)
    state = tree_map(torch.randn_like, cell.initial_state(x[0]))
    x[:, 1], x[2:, 2] = torch.nan, torch.inf  # the padding under MASKS
    return x, state


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", STEPPED | OTHERS)
def test_unroll_is_the_loop_by_hand(name, reverse):
    cell = (STEPPED | OTHERS)[name]().eval()
    args = arguments(cell, *[3] * (name == "conv"))
    expected = evaluate(cell, args, call=by_rows, reverse=reverse, **MASKS)
    with on_target("cpu" if name in STEPPED else "auto"):
        check(cell, args, expected, "cpu", call=unroll, reverse=reverse, **MASKS)


@one_in(2, target="triton")
@pytest.mark.parametrize("name", TREES)
def test_training_is_the_same_on_every_back_end(target, name):
    cell = TREES[name]()
    args = arguments(cell)
    with on_target("reference"):
        expected = evaluate(cell, args, target, call=unroll, **MASKS)
    check(cell, args, expected, target, call=unroll, **MASKS)


@pytest.mark.parametrize("name", TREES)
def test_batch_first_and_copies_draw_the_same_masks(name):
    cell = TREES[name]()
    x, state = arguments(cell)
    torch.manual_seed(3)
    expected = cell.unroll(x, state, **MASKS)
    twin, resets = pickle.loads(pickle.dumps(cell)), torch.tensor(MASKS["resets"]).t()
    torch.manual_seed(3)
    y, final = rnncells.Recurrent(twin, True)(
        x.transpose(0, 1), state, **MASKS | {"resets": resets}
    )
    assert all(leaf.is_contiguous() for leaf in tree_leaves(y))
    assert_close((tree_map(lambda y: y.transpose(0, 1), y), final), expected)


@pytest.mark.parametrize("name", TREES)
def test_empty_inputs_and_autocast(name):
    cell = TREES[name]()
    for leading in [(0, 2), (2, 0)]:
        y, _ = cell.unroll(torch.zeros(*leading, 4))
        assert {leaf.shape[:2] for leaf in tree_leaves(y)} == {leading}
    with torch.autocast("cpu"):
        y, state = cell.unroll(torch.randn(3, 2, 4))
    assert tree_leaves(y)[0].dtype == torch.bfloat16
    assert {leaf.dtype for leaf in tree_leaves(state)} == {torch.float32}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("right", [LSTMCell, GRUCell])
def test_bidirectional_is_two_unrolls(right, reverse):
    def apart(cell, x, state, reverse, **masks):
        y, left = cell.l_cell.unroll(x, state[0], reverse=reverse, **masks)
        z, right = cell.r_cell.unroll(x, state[1], reverse=not reverse, **masks)
        return torch.cat([y, z], 2), (left, right)

    sides = (Zoneout(kind(4, 3), 0.3, 0.3) for kind in (LSTMCell, right))
    cell, options = Bi(*sides), MASKS | {"reverse": reverse}
    args = arguments(cell)
    with on_target("cpu"):
        check(
            cell, args, evaluate(cell, args, call=apart, **options), "cpu", call=unroll, **options
        )


@pytest.mark.parametrize(
    ("name", "loops"),
    [("zoneout(stack)", 1), ("residual(stack)", 2), ("stack(bi(variational))", 2)],
)
def test_the_number_of_fused_loops(name, loops):
    with mock.patch.object(fused, "run", wraps=fused.run) as run, shortcut_calls() as taken:
        TREES[name]().unroll(torch.randn(5, 3, 4))
    assert run.call_count + taken.count(True) == loops


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_residual_around_a_layer_is_one_around_its_cells(batch_first, reverse):
    layer = rnncells.GRU(4, 4, 2, batch_first=batch_first)
    x, state = arguments(Residual(layer))
    y, final = Residual(layer).unroll(x, state, reverse=reverse, **MASKS)
    expected = Residual(layer.unfuse()).unroll(x, state.unbind(), reverse=reverse, **MASKS)
    assert_close((y, final.unbind()), expected)
    assert_close(python_loop(Residual(layer), x[:, :1]), Residual(layer).unroll(x[:, :1]))


def test_state_history_has_every_state():
    cell, x = LSTMCell(4, 5), torch.randn(3, 2, 4)
    (y, states), final = History(cell).unroll(x)
    assert isinstance(states, rnncells.LSTMState)
    assert_close((y, final), cell.unroll(x))
    assert_close(states.c[1], cell.unroll(x[:2])[1].c)


def test_device_cell_moves_the_base_and_its_arguments():
    cell, x = Device(GRUCell(4, 4), "meta"), torch.randn(3, 2, 4)
    for results in (cell(x[0], x[1]), Residual(cell).unroll(x, x[0]), History(cell).unroll(x)):
        assert all(leaf.is_meta for leaf in tree_leaves(results))


@pytest.mark.parametrize("path", ["", "0", "0.base_cell", "0.base_cell.base_cell", "1"])
def test_hooks_run_once_a_step_at_any_depth(path):
    cell = Stack(Zoneout(Residual(LSTMCell(4, 4)), 0.3, 0.3), DropoutCell(0.5)).eval()
    x, calls = torch.randn(5, 3, 4), []
    hook = lambda _, args, result: calls.append(1) or (-result[0], result[1])  # noqa: E731
    cell.get_submodule(path).register_forward_hook(hook)
    results = cell.unroll(x)
    assert len(calls) == 5
    assert_close(results, python_loop(cell, x))


def test_learning_a_cells_output_size_leaves_no_trace():
    class Noisy(Leaky):
        def forward(self, x, h):
            return super().forward(self.norm(x) + torch.randn_like(x), h)

    cell, x = Noisy(), torch.randn(3, 4)
    cell.norm = torch.nn.BatchNorm1d(4)
    stack, before = Stack(cell, GRUCell(8, 2)), torch.get_rng_state()
    assert stack.initial_state(x)[1].shape == (3, 2)
    assert cell.norm.num_batches_tracked == 0 and torch.equal(torch.get_rng_state(), before)


def test_a_stack_is_a_list():
    cells = [GRUCell(None, 3), DropoutCell(0.5), LSTMCell(None, 2)]
    stack = Stack(*cells[:2]).append(cells[2])
    assert (len(stack), stack[-1], list(stack[1:])) == (3, cells[2], cells[1:])
    assert list(dict(stack.named_children())) == ["0", "1", "2"]
    _, (h, nothing, (_, c)) = stack(torch.randn(5, 4), (None, None, None))
    assert (h.shape, nothing, c.shape, cells[2].input_size) == ((5, 3), (), (5, 2), 3)


@pytest.mark.parametrize("base", ["stack(bi(variational))", "residual(layer)"])
@pytest.mark.parametrize(
    "wrap",
    [Zoneout, History, lambda c: Variational(c, 0, 0.1), lambda c: DropoutWrapper(c, 0, 0.1)],
)
def test_a_nesting_with_no_meaning_raises_when_built(wrap, base):
    with pytest.raises(ValueError, match=r"step by step, but a .* whole sequence"):
        wrap(WHOLE[base]())


X = torch.zeros(3, 2, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Stack(GRUCell(4, 4), torch.nn.GRUCell(4, 4)), TypeError, "cell 1 must be"),
        (lambda: Residual(torch.nn.GRU(4, 4)), TypeError, "base_cell must be"),
        (lambda: Residual(GRUCell(4, 1)).unroll(X), ValueError, r"got \[\(1,\)\] for \[\(4,\)\]"),
        (lambda: Stack(Bi(GRUCell(4, 4), GRUCell(4, 4)))(X[0]), TypeError, "call unroll"),
        (lambda: Stack(GRUCell(4, 4), Stack()).unroll(X, X[0]), TypeError, "one entry per cell"),
        (lambda: Zoneout(GRUCell(4, 4), 0.5)(X[0], X[0]), TypeError, "the previous output"),
        (lambda: Bi(History(GRUCell(4, 4)), GRUCell(4, 4)).unroll(X), ValueError, "must be alike"),
        (lambda: Zoneout(GRUCell(4, 4), 1.5), ValueError, "zoneout_outputs must be a probability"),
        (lambda: Device(GRUCell(4, 4), "gpu"), ValueError, "device must name a device"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@one_in(2)
@pytest.mark.parametrize("name", TREES)
def test_compile_makes_one_graph(name):
    check_compiled(rnncells.Recurrent(TREES[name]()), (4,), "eager")


@pytest.mark.parametrize("name", ["zoneout(stack)", "residual_fn"])
def test_compile_in_eval_mode(name):
    check_compiled(rnncells.Recurrent((TREES | OTHERS)[name]()).eval(), (4,), "aot_eager")


def test_compile_follows_a_changed_rate():
    torch.compiler.reset()
    layer, x = rnncells.Recurrent(Zoneout(GRUCell(4, 3), 0, 0.2)).eval(), torch.randn(5, 2, 4)
    compiled = torch.compile(layer, backend="eager", fullgraph=True, dynamic=True)
    compiled(x)
    layer.cell.zoneout_states = 0.7
    assert_close(compiled(x), layer(x))


@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Stack(Custom(PLAIN["i0e"])), (4,)),
        (lambda: Residual(History(DropoutCell(0)), lambda x, y: x + 2 * y[0]), (4,)),
        (
            lambda: Variational(
                Stack(Zoneout(DropoutCell(0), 1), rnncells.Conv1DRNNCell(4, 2, 1, 1)), 0, 1e-12
            ),
            (4, 3),
        ),
    ],
)
def test_trees_in_which_some_wrappers_add_nothing(make, shape):
    cell, args = make(), (torch.randn(3, 2, *shape),)
    check(cell, args, evaluate(cell, args, call=python_loop), "cpu", call=unroll)
