"""Steps and calls on which a fused loop could quietly part from the plain one."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import rnncells
from helpers.support import assert_close
from helpers.tracing import Counter, gradients, python_loop
from helpers.user_cells import Changeable, Custom, compare
from rnncells import scan

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
both_routes = pytest.mark.parametrize("backend", ["cpu", "reference"])


@both_routes
@pytest.mark.parametrize("reverse", [False, True])
def test_a_step_that_is_infinite_on_all_but_real_steps(backend, reverse):
    gain, sign = torch.tensor(0.5, requires_grad=True), -1 if reverse else 1

    def step(time, last):
        return gain * torch.log(sign * (time - last)), time

    times = torch.arange(1.0, 6)[:, None, None].expand(5, 3, 1) ** 2
    with rnncells.use_backend(backend):
        y, _ = scan(
            step, times, torch.full((3, 1), -30.0 * sign), lengths=[2, 4, 0], reverse=reverse
        )
    assert_close(torch.autograd.grad(y.sum(), gain), y.sum() / gain)


def test_raw_rnn_ignores_what_finished_rows_are_fed():
    cell = rnncells.GRUCell(2, 3)

    def loop_fn(time, output, state, _):
        finished = torch.tensor([time >= 1, time >= 3])
        return (
            finished,
            torch.where(finished[:, None], torch.nan, torch.ones(2, 2)),
            state,
            output,
            None,
        )

    emits = rnncells.raw_rnn(cell, loop_fn)[0]
    expected = cell.unroll(torch.ones(3, 2, 2), lengths=[1, 3])[0]
    assert_close(*(gradients(y, list(cell.parameters())) for y in (emits, expected)))


@pytest.mark.filterwarnings("ignore:this step runs")
def test_a_state_changed_in_place_stops_at_its_length():
    _, h = scan(
        lambda x, h: (h * 1, h.add_(x)),
        torch.ones(5, 4, 1),
        torch.zeros(4, 1),
        lengths=[5, 2, 1, 0],
    )
    assert h[:, 0].tolist() == [5, 2, 1, 0]


@pytest.mark.parametrize("compiled", [False, True])
def test_results_that_the_loss_ignores_give_no_gradient(target, compiled):
    used, unused = (torch.ones(2, device=target, requires_grad=True) for _ in range(2))

    def step(x, state):
        h, total = state
        infinite = (h * 0).log() * unused
        return infinite, (h + x * used, total + infinite)

    def model(xs):
        return scan(step, xs, (xs[0], xs[0]))[1][0]

    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    run(torch.ones(3, 4, 2, device=target)).sum().backward()
    assert used.grad.tolist() == [12, 12] and unused.grad is None


@both_routes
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


RULES = {
    "counts rows": lambda cell, y, h: y * cell.h2h.bias.expand_as(h).sum(0),
    "gates by einsum": lambda cell, y, h: torch.einsum(
        "bi,gih->bgh", y, cell.h2h.weight.view(2, 6, 3)
    ).flatten(1),
    "gates last": lambda cell, y, h: torch.einsum(
        "igh,bi->bhg", cell.h2h.weight.view(6, 2, 3), y
    ).flatten(1),
    "sized by B": lambda cell, y, h: y + torch.zeros(y.size(0), 6) + 0 * torch.randn(h.shape),
}


@pytest.mark.parametrize("name", RULES)
def test_steps_that_fuse(name):
    layer, counter = rnncells.Recurrent(Custom(RULES[name])), Counter()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    with rnncells.use_backend("cpu"):
        for batch in (7, 3, 5):
            compare(layer, layer, batch)
            compare(layer, compiled, batch)
    assert counter.graphs == (3 if name == "counts rows" else 1)


@pytest.mark.parametrize("compiled", [False, True])
def test_interleaved_gates(target, compiled):
    linear, u = nn.Linear(4, 3 * 70, device=target), torch.randn(70, 3 * 70, device=target) / 8
    sources = [u.requires_grad_(), *linear.parameters()]

    def step(x, h):
        f, r, new = (linear(x) + h @ u).view(-1, 70, 3).unbind(-1)
        h = torch.lerp(new.tanh(), h, f.sigmoid())
        return h * r.sigmoid(), h

    xs, h = torch.randn(3, 2, 4, device=target), torch.zeros(2, 70, device=target)
    run = torch.compile(scan, fullgraph=True, backend="aot_eager") if compiled else scan
    assert_close(gradients(run(step, xs, h), sources), gradients(python_loop(step, xs, h), sources))


def test_a_float64_step_with_a_number_beyond_float32():
    xs = torch.tensor([[[torch.inf, 1.0]]] * 2, dtype=torch.float64)
    with rnncells.use_backend("cpu"):
        assert torch.equal(scan(lambda x, h: (x.nan_to_num(), h), xs, ())[0], xs.nan_to_num())


def test_an_output_that_happens_to_be_three_long():
    three = torch.arange(3.0)
    y, _ = scan(lambda x, h: ((three * 1, torch.randn(3)), h + x), torch.ones(6, 5), torch.ones(5))
    assert y[0].tolist() == [[0, 1, 2]] * 6 and y[1].shape == (6, 3)


@pytest.mark.filterwarnings("ignore:this step runs")
def test_precision_that_a_step_asks_for():
    epoch, xs = torch.full((1,), 1.7e9, dtype=torch.float64), torch.full((2, 3, 1), 1000.25)
    assert scan(lambda x, h: (((epoch + x) - epoch).float(), h), xs, ())[0].unique() == 1000.25
    with torch.autocast("cpu"):
        assert scan(lambda x, h: (x - 1000, h), xs, ())[0].unique() == 0.25


def test_a_hook_on_a_closed_over_module_after_compiling():
    linear, xs = nn.Linear(2, 2), torch.randn(3, 4, 2)

    def model(xs):
        return scan(lambda x, h: (h, linear(h + x)), xs, xs[0])

    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(xs)
    linear.register_forward_hook(lambda m, x, y: y * 3)
    assert_close(compiled(xs), model(xs))


def noisy(activation=torch.tanh):
    cell = Custom(lambda cell, y, h: F.dropout(activation(y), 0.5))
    cell.i2h = nn.Linear(6, 6)
    return cell


def zoned(*cells):
    return rnncells.ZoneoutCell(rnncells.SequentialRNNCell(*cells), 0.2, 0.5)


OWN_DROPOUT = {
    "variational": lambda: rnncells.VariationalDropoutCell(noisy(), 0.2, 0.5, 0.3),
    "stack": lambda: zoned(noisy(), rnncells.DropoutCell(0.3), noisy()),
    "partly fused": lambda: zoned(noisy(), noisy(lambda y: y.softmax(1)), noisy()),
    "both ways": lambda: rnncells.BidirectionalCell(zoned(noisy()), zoned(noisy())),
    "residual_fn": lambda: rnncells.ResidualCell(noisy(), lambda x, y: F.dropout(x, 0.5) + y),
}


@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize("name", OWN_DROPOUT)
def test_a_wrapped_cell_with_its_own_dropout_draws_alike_everywhere(name):
    cell, x, results = OWN_DROPOUT[name](), torch.randn(5, 3, 6), []
    for backend in ("auto" if name == "partly fused" else "cpu", "reference"):
        torch.manual_seed(1)
        with rnncells.use_backend(backend):
            results.append(cell.unroll(x))
    assert_close(*results)


@pytest.mark.parametrize("gradients_on", [False, True])
def test_a_lazily_negated_input(gradients_on):
    layer, x = rnncells.GRU(1, 3), torch.randn(4, 2, 1, dtype=torch.complex64).conj().imag
    with torch.set_grad_enabled(gradients_on):
        assert_close(layer(x), layer(x.resolve_neg()))


def test_checkpointing_a_cells_first_call():
    layer = rnncells.Recurrent(Custom(lambda cell, y, h: y * cell.h2h.bias.sigmoid()))
    compare(layer, lambda x: checkpoint(layer, x, use_reentrant=False))


def test_another_threads_compiling_changes_nothing():
    cell, x = Changeable(), torch.randn(3, 2, 4)
    expected = cell.unroll(x)

    def fused():
        with rnncells.use_backend("cpu"):
            return cell.unroll(x)

    def backend(graph, inputs):
        with ThreadPoolExecutor(1) as pool:
            torch.testing.assert_close(pool.submit(fused).result(), expected, rtol=0, atol=0)
        return graph

    assert torch.compile(lambda y: y + 1, backend=backend, fullgraph=True)(x).shape == x.shape


def test_a_pruned_cell_is_fused_with_its_current_weight():
    layer = rnncells.Recurrent(rnncells.GRUCell(4, 6))
    prune.l1_unstructured(layer.cell, "h2h_weight", 0.5)
    with rnncells.use_backend("cpu"):
        for call in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
            layer.cell.h2h_weight_orig.data.mul_(1.5)
            compare(layer, call)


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


def test_stateful_around_a_fused_layer_resets_rows():
    layer, xs = (
        rnncells.Recurrent(rnncells.ResidualCell(rnncells.GRU(6, 6, 2))),
        torch.randn(4, 2, 6),
    )
    stream = rnncells.Stateful(layer)
    stream(xs[:2])
    stream.reset([1])
    stream(xs[:0])
    assert_close(stream(xs[2:])[0], layer(xs, resets=[[0, 0], [0, 0], [0, 1], [0, 0]])[0][2:])


@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize(
    "make",
    [
        lambda: rnncells.LSTMCell(32, 64, layer_norm=True),
        lambda: rnncells.RNNCell(None, 64, activation="relu"),
        lambda: prune.l1_unstructured(rnncells.GRUCell(32, 8), "h2h_weight", 0.5),
    ],
)
def test_check_cell_passes_right_cells(make, monkeypatch):
    monkeypatch.setattr(rnncells.testing, "os", mock.Mock(environ={}))
    for _ in range(3):
        rnncells.testing.check_cell(make(), torch.randn(30, 8, 32))


@pytest.mark.parametrize("size", [lambda h: h.shape[0], len], ids=["shape", "len"])
def test_a_state_that_never_meets_the_input_may_be_sized_by_its_batch(size):
    def step(x, h):
        return x * 2, h.view(size(h), 2, 3).flip(1).flatten(1).sin()

    for batch in (4, 2):
        args = torch.randn(3, batch, 1), torch.randn(batch, 6)
        with rnncells.use_backend("cpu"):
            assert_close(scan(step, *args, lengths=[3] * batch), python_loop(step, *args))


def test_a_kernel_with_any_stride_on_an_axis_of_one():
    cell, x = rnncells.Conv1DRNNCell(2, 1, 3, 1).double(), torch.randn(2, 2, 2, 4).double()
    weight = cell.i2h_weight
    expected = gradients(python_loop(cell, x), weight)
    weight.data = x.new_empty_strided((1, 2, 3), (2, 1, 2)).copy_(weight.data)
    assert_close(gradients(cell.unroll(x), weight), expected)


@pytest.mark.filterwarnings("ignore:this step runs")
def test_parts_of_a_tensor_that_has_a_storage_offset():
    weight, total, xs = torch.randn(9)[2:].detach(), torch.zeros(9)[2:], torch.randn(3, 4, 2)
    with rnncells.use_backend("cpu"):
        y, _ = scan(lambda x, h: (x * weight[:2].softmax(0), h), xs, ())
    assert_close(y, xs * weight[:2].softmax(0))
    y, _ = scan(lambda x, h: (x * 0 + total[:2].add_(1), h), xs, ())
    assert y[:, 0, 0].tolist() == [1, 2, 3]
