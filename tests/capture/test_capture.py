"""A user's cell gives what its plain loop gives, whatever it does."""

import inspect
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import rnncells
from helpers.sampling import one_in
from helpers.support import assert_close
from helpers.tracing import Counter, gradients, python_loop
from helpers.user_cells import (
    FUSED,
    PLAIN,
    Changeable,
    Custom,
    compare,
    stateful_cell,
)
from rnncells import scan

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.mark.parametrize("name", FUSED)
def test_unusual_steps_that_fuse(name):
    layer = rnncells.Recurrent(Custom(FUSED[name]))
    with rnncells.use_backend("cpu"):
        for batch in (3, 6, 1, 2):
            compare(layer, layer, batch)


@pytest.mark.parametrize("name", ["divides by B", "branches on B", "slice assignment", "no_grad"])
def test_unusual_steps_compiled(name):
    layer = rnncells.Recurrent(Custom(FUSED[name]))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with rnncells.use_backend("cpu"):
        for batch in (3, 5):
            compare(layer, compiled, batch)


def test_randomness_is_fresh_at_each_step_when_compiled():
    layer = rnncells.Recurrent(Custom(lambda cell, y, h: F.dropout(y * 0 + 1, 0.5)))
    with rnncells.use_backend("cpu"):
        y, _ = torch.compile(layer, fullgraph=True, backend="aot_eager")(torch.randn(400, 2, 4))
    assert set(y.unique().tolist()) == {0, 2}
    assert (y.mean(0) - 1).abs().max() < 0.25


@one_in(2, compiled=True)
@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_steps_that_need_the_plain_loop(name, compiled):
    def run(cell, call):
        x = torch.randn(3, 3, 4, requires_grad=True)
        results = [gradients(call(x), [x, cell.h2h.weight]) for _ in range(2)]
        return results, list(cell.buffers()), torch.tensor([cell.calls, len(cell.log), 0.0])

    cell = stateful_cell(name)
    expected = run(cell, lambda x: python_loop(cell, x))
    layer = rnncells.Recurrent(stateful_cell(name))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = run(layer.cell, torch.compile(layer, backend="eager") if compiled else layer)
    assert_close(actual, expected)
    if not compiled:
        assert sum("slow Python loop" in str(w.message) for w in caught) == 1
        with rnncells.use_backend("cpu"), pytest.raises(RuntimeError, match="cpu back end cannot"):
            layer(torch.randn(3, 3, 4))


@pytest.mark.parametrize(("name", "words"), [("i0e", "special_i0e"), ("item", "")])
def test_the_warning_names_the_operation_and_the_line(name, words):
    line = inspect.getsourcelines(PLAIN[name])[1]
    with pytest.warns(UserWarning, match=rf"{words}.*user_cells.py:{line}\)"):
        stateful_cell(name).unroll(torch.randn(3, 3, 4))


@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize("hook", ["backward", "prune", "global"])
def test_hooks_added_later(hook):
    layer = rnncells.Recurrent(Changeable())
    compare(layer, layer)
    if hook == "backward":
        layer.cell.i2h.register_full_backward_hook(lambda m, given, _: (given[0] * 2,))
    elif hook == "prune":
        prune.l1_unstructured(layer.cell.h2h, "weight", 0.5)
    else:
        doubled = lambda m, x, y: y * 2 if isinstance(m, nn.Linear) else None  # noqa: E731
        with nn.modules.module.register_module_forward_hook(doubled):
            compare(layer, layer)
    compare(layer, layer)


def test_a_cell_that_keeps_changing_ends_on_the_plain_loop(monkeypatch):
    monkeypatch.setattr(rnncells.compat.guarded, "MOST_GRAPHS", 2)
    layer = rnncells.Recurrent(Changeable())
    with pytest.warns(UserWarning, match="alpha keeps changing"):
        for layer.cell.alpha in (0.1, 0.2, 0.3, 0.4, 0.5):
            compare(layer, layer)


def test_with_compiling_switched_off():
    layer = rnncells.Recurrent(Changeable())
    with torch.compiler.set_stance("force_eager"), pytest.warns(UserWarning, match="switched off"):
        compare(layer, layer)
    assert "back end: cpu" in rnncells.explain(layer, torch.randn(3, 2, 4))


def test_other_sizes_and_other_instances_need_no_new_graph():
    cells, counts = [Changeable(), Changeable()], torch._dynamo.utils.counters["stats"]
    cells[0].unroll(torch.randn(3, 2, 4), torch.randn(2, 6))
    before = counts["unique_graphs"]
    for batch in (5, 4, 6):
        cells[1].unroll(torch.randn(batch, 7, 4).transpose(0, 1), torch.randn(6, batch).t())
    assert counts["unique_graphs"] == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    cell, x = Custom(FUSED["slice assignment"]), torch.randn(3, 2, 4)
    with mode(), rnncells.use_backend("cpu"):
        assert_close(cell.unroll(x), python_loop(cell, x))


@pytest.mark.parametrize("shape", [(0, 2, 4), (3, 0, 4)])
def test_empty_input(shape):
    with rnncells.use_backend("cpu"):
        y, h = Changeable().unroll(torch.randn(shape))
    assert (y.shape, h.shape) == ((*shape[:2], 6), (shape[1], 6))


@pytest.mark.filterwarnings("ignore:this step runs")
def test_a_mistake_in_the_step_raises_torchs_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        Changeable().unroll(torch.randn(3, 2, 5))


def test_masks_are_run_time_values_when_compiled():
    layer, counter = rnncells.Recurrent(Custom(FUSED["views by B"]), batch_first=True), Counter()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for batch, steps in [(5, 7), (9, 8)]:
        x = torch.randn(batch, steps, 4)
        masks = {
            "lengths": torch.randint(steps, (batch,)),
            "resets": torch.rand(batch, steps) < 0.3,
        }
        assert_close(compiled(x, **masks), layer(x, **masks))
    assert counter.graphs == 1


def test_a_hook_on_a_closed_over_module_after_compiling():
    linear, xs = nn.Linear(2, 2), torch.randn(3, 4, 2)

    def model(xs):
        return scan(lambda x, h: (h, linear(h + x)), xs, xs[0])

    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(xs)
    linear.register_forward_hook(lambda m, x, y: y * 3)
    assert_close(compiled(xs), model(xs))


def test_checkpointing_a_cells_first_call():
    layer = rnncells.Recurrent(Custom(lambda cell, y, h: y * cell.h2h.bias.sigmoid()))
    compare(layer, lambda x: checkpoint(layer, x, use_reentrant=False))


def test_a_cell_with_a_lazy_module():
    layer = rnncells.Recurrent(Custom(lambda cell, y, h: y))
    layer.cell.i2h = nn.LazyLinear(6)
    assert layer(torch.randn(2, 3, 4))[0].shape == (2, 3, 6)
    compare(layer, layer)
    assert "back end: cpu" in rnncells.explain(layer, torch.randn(2, 3, 4))


def test_many_instances_do_not_use_up_each_others_graphs():
    with mock.patch.object(rnncells.compat.guarded, "MOST_GRAPHS", 2), rnncells.use_backend("cpu"):
        for alpha in (0.11, 0.12, 0.13, 0.14):
            layer = rnncells.Recurrent(Changeable())
            layer.cell.alpha = alpha
            compare(layer, layer)


def test_a_function_of_weights_alone_runs_once_before_the_loop():
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            ctx.save_for_backward(w)
            return (w * 8).round() / 8

        @staticmethod
        def backward(ctx, g):
            return g * (ctx.saved_tensors[0].abs() < 0.1)

    weight, xs = torch.randn(16, 16).div(4).requires_grad_(), torch.randn(5, 3, 16)

    def step(x, h):
        return ((x + h @ Rounded.apply(weight)).tanh(),) * 2

    found = []
    for backend in ("cpu", "reference"):
        with rnncells.use_backend(backend):
            ys = rnncells.scan(step, xs, xs[0])[0]
        found.append((ys, torch.autograd.grad(ys.sum(), weight)))
    assert_close(*found)
    program = str(rnncells.explain(lambda: rnncells.scan(step, xs, xs[0])))
    assert "tanh" in program and "floor" not in program
