"""A user's cell gives what its plain loop gives, whatever it does and however it has changed."""

import inspect
import random
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import assert_close
from torch import nn
from torch.nn.utils import parametrizations, prune
from tracing import Counter, gradients, python_loop

import rnncells

GAIN = 1.0


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    rnncells.capture.graphs._shared.cache_clear()


class Custom(rnncells.Cell):
    """Its new state is ``rule(cell, tanh(W x + U h), h)``."""

    def __init__(self, rule):
        super().__init__()
        self.i2h, self.h2h, self.rule = nn.Linear(4, 6), nn.Linear(6, 6), rule

    def initial_state(self, x):
        return x.new_zeros(x.shape[0], 6)

    def forward(self, x, h):
        h = self.rule(self, torch.tanh(self.i2h(x) + self.h2h(h)), h)
        return h, h


class Changeable(Custom):
    def __init__(self):
        super().__init__(None)
        self.alpha, self.count, self.mode, self.act = 0.5, 1, "plain", torch.tanh
        self.options, self.items, self.box = {"a": 1.0}, [1.0], types.SimpleNamespace(a=1.0)
        self.plain, self.extra, self.inner = torch.ones(6), None, nn.LeakyReLU(0.1)
        self.register_buffer("buffer", torch.ones(6))
        scale = [1.0]
        self.closure, self.scale = (lambda y: y * scale[0]), scale

    def forward(self, x, h):
        y = self.act(self.i2h(x) + self.h2h(h)) * self.alpha * GAIN * self.plain * self.buffer
        for _ in range(self.count):
            y = self.closure(self.inner(y)) * self.options["a"] * self.items[-1] * self.box.a
        y = y if self.mode == "plain" else -y
        y = y if self.extra is None else self.extra(y)
        y = self.finish(y) if self.training else y + 1
        return y, y

    def finish(self, y):
        return y


CHANGES = """
cell.alpha = 0.9; cell.count = 2; cell.mode = 'other'; cell.act = torch.sin; cell.eval()
cell.options['a'] = 2.0; cell.items.append(3.0); cell.box.a = 2.0; cell.scale[0] = 2.0
cell.inner.negative_slope = 0.7; cell.inner = nn.ELU(); cell.h2h = nn.Linear(6, 6)
cell.extra = nn.Linear(6, 6); cell.h2h.bias = None; cell.h2h.weight = nn.Parameter(torch.eye(6))
cell.h2h.weight.data.mul_(2); cell.plain.mul_(2); cell.plain = torch.rand(6)
cell.plain = torch.tensor(2.0); cell.buffer = torch.rand(6); cell.finish = torch.sin
cell.h2h.register_forward_hook(lambda m, x, y: y * 3); parametrizations.weight_norm(cell.h2h)
cell.register_forward_pre_hook(lambda m, args: (args[0] * 2, args[1]))
patch.setattr(Changeable, 'finish', lambda self, y: y * 2); patch.setitem(globals(), 'GAIN', 2.0)
"""


def compare(layer, call, batch=3):
    x = torch.randn(4, batch, 4, requires_grad=True)
    sources = [x, *layer.parameters()]
    torch.manual_seed(4)
    actual = gradients(call(x), sources)
    torch.manual_seed(4)
    assert_close(actual, gradients(python_loop(layer.cell, x), sources))


@pytest.mark.parametrize("change", CHANGES.strip().replace("\n", "; ").split("; "))
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_nothing_is_stale(change, compiled, monkeypatch):
    layer = rnncells.Recurrent(Changeable())
    call = torch.compile(layer, fullgraph=True, backend="eager") if compiled else layer
    with rnncells.use_backend("cpu"):
        compare(layer, call)
        exec(change, globals(), {"cell": layer.cell, "patch": monkeypatch, "_": parametrizations})
        compare(layer, call)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return (y > 0).float()

    @staticmethod
    def backward(ctx, g):
        return g * 0.3


def without_gradient(cell, y, h):
    with torch.no_grad():
        gate = (h + cell.h2h.bias * 2).sigmoid()
    return y * gate


def assigned(cell, y, h):
    new = torch.zeros(y.shape[0], 6)
    new[:, :2], new[:, 3:] = y[:, 4:], h[:, :3] + y[:, :3]
    new[:, 2] = 1
    return new


FUSED = {
    "divides by B": lambda cell, y, h: y / y.shape[0],
    "branches on B": lambda cell, y, h: y if len(y) > 3 else -y,
    "counts rows": lambda cell, y, h: y + torch.arange(len(y))[:, None],
    "views by B": lambda cell, y, h: y.view(y.size(0), 2, 3).flip(1).reshape(y.shape),
    "dropout": lambda cell, y, h: F.dropout(y, 0.3) + F.dropout(h, 0.5),
    "noise": lambda cell, y, h: y + torch.randn_like(y) * torch.rand(y.shape),
    "zoneout": lambda cell, y, h: h.where(torch.full_like(h, 0.3).bernoulli().bool(), y),
    "no_grad": without_gradient,
    "slice assignment": assigned,
    "in-place weights": lambda cell, y, h: y * (cell.h2h.bias * 2).neg_(),
    "keeps its state": lambda cell, y, h: h + 0 * y,
}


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


def counting(cell, y, h):
    cell.calls += 1
    return y * cell.calls


def updating(cell, y, h):
    cell.total.add_(1)
    return y * cell.total.clone()


def logging(cell, y, h):
    cell.log.append(1)
    return y * len(cell.log)


def gradient_hook(cell, y, h):
    y.register_hook(lambda g: g * 2)
    return y


def replacing(cell, y, h):
    cell.total.data = cell.total + 1
    return y * cell.total.clone()


def inferring(cell, y, h):
    with torch.inference_mode():
        gate = h.softmax(1)
    return y * gate.clone()


PLAIN = {
    "Python's random": lambda cell, y, h: y * random.uniform(0, 1),
    "batch norm of weights": lambda cell, y, h: y + cell.norm(cell.h2h.weight)[0],
    "replaced data": replacing,
    "inference mode": inferring,
    "vmap": lambda cell, y, h: torch.vmap(lambda row: row.softmax(0))(y),
    "softmax": lambda cell, y, h: y.softmax(1),
    "batch mean": lambda cell, y, h: y - y.mean(0),
    "branch on data": lambda cell, y, h: y if y.sum() > 0 else -y,
    "item": lambda cell, y, h: y * y.max().item(),
    "batch norm": lambda cell, y, h: cell.norm(y),
    "custom backward": lambda cell, y, h: y + Spike.apply(h),
    "weight dropout": lambda cell, y, h: y @ F.dropout(cell.h2h.weight, 0.5),
    "counter": counting,
    "buffer": updating,
    "list": logging,
    "gradient hook": gradient_hook,
}


def stateful_cell(name):
    torch.manual_seed(0)
    random.seed(0)
    cell = Custom(PLAIN[name])
    cell.calls, cell.log, cell.norm = 0, [], nn.BatchNorm1d(6)
    cell.register_buffer("total", torch.zeros(()))
    return cell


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


@pytest.mark.parametrize(("name", "words"), [("softmax", "_softmax"), ("item", "")])
def test_the_warning_names_the_operation_and_the_line(name, words):
    line = inspect.getsourcelines(PLAIN[name])[1]
    with pytest.warns(UserWarning, match=rf"{words}.*test_capture.py:{line}\)"):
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
