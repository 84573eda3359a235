"""Cells and ``unroll``, against torch's layers and against a Python loop."""

import pytest
import torch
from torch.nn.utils import prune
from torch.utils._pytree import tree_map

import rnncells
from helpers.sampling import one_in
from helpers.support import CELLS, MASKS, assert_close, check, evaluate, twins
from helpers.tracing import gradients, python_loop, unroll
from helpers.user_cells import compare


class Nested(rnncells.Cell):
    """Nested inputs, outputs and states, an integer among them, and a learned initial state."""

    def __init__(self):
        super().__init__()
        self.start = torch.nn.Parameter(torch.tensor([[0.5, 1.0]]))

    def initial_state(self, x):
        batch = len(x["a"])
        return {"sum": self.start.expand(batch, 1, 2), "count": [torch.zeros(batch, dtype=int)]}

    def forward(self, x, state):
        total = state["sum"] + x["a"] / x["b"][:, None, None]
        return (total, x["b"]), {"sum": total, "count": [state["count"][0] + 1]}


@pytest.mark.parametrize("kind", CELLS)
def test_a_cell_is_torchs_layer_step_by_step(kind):
    torch.manual_seed(5)
    cell = CELLS[kind]()
    torch.manual_seed(5)
    layer = twins(kind, 4, 7)[1]
    x = torch.randn(5, 3, 4)
    y, state = layer(x)
    assert_close(python_loop(cell, x), (y, tree_map(lambda h: h[0], state)))


@pytest.mark.parametrize("kind", CELLS)
def test_unroll_is_the_python_loop(target, kind):
    cell, x = CELLS[kind](), torch.randn(4, 3, 4)
    args = (x, tree_map(torch.randn_like, cell.initial_state(x[0])))
    check(cell, args, evaluate(cell, args, call=python_loop), target, call=unroll)


@pytest.mark.parametrize("reverse", [False, True])
def test_masks_mean_what_they_mean_in_a_layer(target, reverse):
    cell, layer = rnncells.GRUCell(4, 7), rnncells.GRU(4, 7, bidirectional=True)
    x, h = torch.randn(4, 3, 4), torch.randn(2, 3, 7)
    weights = layer.all_weights[reverse]
    cell.load_state_dict(dict(zip(cell.state_dict(), weights, strict=True)))
    with rnncells.use_backend("reference"):
        y, final = layer(x, h, **MASKS)
    masks = MASKS | {"resets": torch.tensor(MASKS["resets"]).t()}
    x, h = x.transpose(0, 1).to(target), h[int(reverse)].to(target)
    actual = cell.to(target).unroll(x, h, reverse=reverse, batch_first=True, **masks)
    assert_close(actual, (y.chunk(2, 2)[reverse].transpose(0, 1), final[int(reverse)]))


def test_resets_go_to_a_learned_initial_state(target):
    class Learned(rnncells.GRUCell):
        def initial_state(self, x):
            return self.h2h_bias[:7].expand(len(x), 7)

    def episodes(cell, x, h):
        first, _ = python_loop(cell, x[:2], h)
        second, state = python_loop(cell, x[2:])
        return torch.cat([first, second]), state

    cell, args = Learned(4, 7), (torch.randn(4, 2, 4), torch.randn(2, 7))
    resets = torch.arange(4)[:, None].expand(4, 2) == 2
    check(cell, args, evaluate(cell, args, call=episodes), target, call=unroll, resets=resets)


def test_nested_structures_with_masks():
    cell = Nested()
    b = torch.tensor([[1.0, torch.nan, 2], [1, 0, 2], [1, 0, 0], [1, 0, 0]], requires_grad=True)
    (total, echo), state = cell.unroll({"a": torch.ones(4, 3, 1, 2), "b": b}, **MASKS)
    assert total[..., 0, 0].tolist() == [[1.5, 0, 1], [2.5, 0, 1], [1.5, 0, 0], [2.5, 0, 0]]
    assert echo.tolist() == [[1, 0, 2], [1, 0, 2], [1, 0, 0], [1, 0, 0]]
    assert state["count"][0].tolist() == [2, 0, 1]
    total.sum().backward()
    assert cell.start.grad.tolist() == [[6, 6]]
    assert b.grad.tolist() == [[-4, 0, -0.5], [-2, 0, -0.5], [-4, 0, 0], [-2, 0, 0]]


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_list_of_steps_gives_a_list_of_steps(batch_first):
    cell, x = rnncells.LSTMCell(4, 7), torch.randn(5, 3, 4)
    outputs, state = rnncells.Recurrent(cell, batch_first)(list(x))
    assert isinstance(outputs, list) and isinstance(state, rnncells.LSTMState)
    assert_close((torch.stack(outputs), state), cell.unroll(x))


def test_no_steps():
    (total, _), state = Nested().unroll({"a": torch.ones(0, 3, 1, 2), "b": torch.ones(0, 3)})
    assert total.shape == (0, 3, 1, 2)
    assert state["count"][0].tolist() == [0, 0, 0]


def test_hooks_and_changed_attributes_are_obeyed():
    cell, x = rnncells.RNNCell(4, 7), torch.randn(5, 3, 4)
    cell.unroll(x)
    cell.activation = "relu"
    assert_close(cell.unroll(x), python_loop(cell, x))
    calls = []
    cell.register_forward_hook(lambda _, args, result: calls.append(1) or (-result[0], result[1]))
    assert_close(cell.unroll(x), python_loop(cell, x))
    assert len(calls) == 10


def test_a_hook_added_after_compiling_is_obeyed():
    layer, x = rnncells.Recurrent(rnncells.GRUCell(4, 7)), torch.randn(5, 3, 4)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    compiled(x)
    layer.cell.register_forward_hook(lambda _, args, result: (-result[0], result[1]))
    assert_close(compiled(x), python_loop(layer.cell, x))


def test_forget_bias():
    cell = rnncells.LSTMPCell(4, 2, 1, forget_bias=3)
    assert cell.i2h_bias[2:4].tolist() == [3, 3] and cell.h2h_bias[2:4].tolist() == [0, 0]


def test_torchs_calling_habit_points_to_rnncells_nn():
    cell, x = rnncells.LSTMCell(4, 7), torch.randn(3, 4)
    h, c = cell(x)
    with pytest.raises(TypeError, match=r"state\[1\] must be a tensor.*rnncells\.nn"):
        cell(x, (h, c))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((torch.zeros(5, 3, 2),), ValueError, r"shape \(batch, 4\), got \(3, 2\)"),
        ((torch.zeros(5),), ValueError, "a time and a batch axis"),
        (
            (torch.zeros(5, 3, 4).double(),),
            ValueError,
            "must be torch.float32 .* got torch.float64",
        ),
        ((torch.zeros(5, 3, 4), torch.zeros(3, 7)), TypeError, "state must be a LSTMState of 2"),
        ((torch.zeros(5, 3, 4), [torch.zeros(1, 7)] * 2), ValueError, r"\(3, 7\), got \(1, 7\)"),
    ],
)
def test_bad_arguments(args, error, message):
    with pytest.raises(error, match=message):
        rnncells.LSTMCell(4, 7).unroll(*args)


IN_PLACE = {
    "lstm": lambda act: rnncells.LSTMCell(4, 4, activation=act, recurrent_activation=act),
    "lstmp": lambda act: rnncells.LSTMPCell(4, 5, 3, activation=act, peepholes=True),
    "gru": lambda act: rnncells.GRUCell(4, 4, activation=act, recurrent_activation=act),
    "conv": lambda act: rnncells.Conv1DLSTMCell(4, 2, 1, 1, activation=act),
    "residual_fn": lambda act: rnncells.ResidualCell(rnncells.GRUCell(4, 4), lambda x, y: act(y)),
}


@one_in(2)
@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", IN_PLACE)
def test_an_activation_may_work_in_place(name, backend):
    x, results = torch.randn(4, 3, 4, *[2] * (name == "conv"), requires_grad=True), []
    for inplace in (True, False):
        torch.manual_seed(0)
        cell = IN_PLACE[name](torch.nn.SiLU(inplace))
        with rnncells.use_backend(backend):
            results.append([gradients(cell.unroll(x), x), gradients(python_loop(cell, x), x)])
    assert_close(*results)


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_pruned_cell_is_fused_with_its_current_weight():
    layer = rnncells.Recurrent(rnncells.GRUCell(4, 6))
    prune.l1_unstructured(layer.cell, "h2h_weight", 0.5)
    with rnncells.use_backend("cpu"):
        for call in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
            layer.cell.h2h_weight_orig.data.mul_(1.5)
            compare(layer, call)
