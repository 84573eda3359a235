"""Where no kernel of rnncells runs, a stock layer or cell calls torch's own operation."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rnncells
from helpers.sampling import one_in
from helpers.support import KINDS, assert_close, check, evaluate, random_state, tensors, twins
from rnncells.backends import cpu
from rnncells.compat import probes
from rnncells.runtime import derivatives, plain, routing
from rnncells.runtime.floor import operation, padding

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
STEPS, LENGTHS = 9, [9, 0, 4, 7]


@pytest.fixture
def no_engine(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(cpu, "engine", lambda: None)


@contextlib.contextmanager
def only_torchs():
    """Gives the calls of torch's operation. It must be called, and the reference loop must not."""
    with (
        mock.patch.object(operation, "_operation", wraps=operation._operation) as calls,
        mock.patch.object(plain, "over_trees", side_effect=AssertionError("the plain loop ran")),
    ):
        yield calls
    assert calls.called


def plainly(*args, **kwargs):
    with rnncells.use_backend("reference"):
        return evaluate(*args, **kwargs)


def masked(form, batch_first=False):
    """An input with NaN in its padding, and the masks."""
    x, resets, found = torch.randn(STEPS, 4, 4), torch.rand(STEPS, 4) < 0.3, {}
    if "lengths" in form:
        found["lengths"] = torch.tensor([3, 0, 1, 2] if "short" in form else LENGTHS)
        x[torch.arange(STEPS)[:, None] >= found["lengths"]] = torch.nan
    if "resets" in form:
        resets[0] = torch.tensor([True, True, False, False])
        found["resets"] = resets.t() if batch_first else resets
    return x.transpose(0, 1) if batch_first else x, found


FORMS = ["plain", "lengths", "short lengths", "resets", "lengths, resets"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", [*FORMS, "packed", "unbatched"])
@pytest.mark.parametrize("both", [False, True])
def test_a_layer_with_no_engine(no_engine, kind, form, both):
    layer = twins(kind, 4, 6, 2, bidirectional=both, batch_first=both, bias=kind != "tanh")[0]
    (x, given), state = masked(form, both), random_state(layer, 4)
    if form == "packed":
        x = pack_padded_sequence(x, [2, 9, 4, 4], both, False)
    args = (x[0], random_state(layer)) if form == "unbatched" else (x, state)
    expected = plainly(layer, args, **given)
    with only_torchs():
        check(layer, args, expected, "cpu", **given)
        y, state = layer(*args, **given)
    assert all(t.is_contiguous() for t in tensors((y, state)))
    sum(t.mul_(2).sum() for t in tensors((y, state))).backward()


@pytest.mark.parametrize("kind", KINDS)
def test_lengths_that_cannot_be_read_on_the_host(no_engine, monkeypatch, kind):
    """A CPU tensor stands for one on a GPU. The ReLU layer would overflow in its padding."""
    monkeypatch.setattr(padding, "has_values", lambda x: False)
    monkeypatch.setattr(padding, "_packed", None)
    layer = twins(kind, 4, 6, 2, bidirectional=True)[0]
    if kind == "relu":
        layer.weight_hh_l0.data.abs_().mul_(8)
    args, lengths = (torch.randn(80, 3, 4), random_state(layer, 3)), [2, 0, 3]
    args[0][3:] = torch.nan
    expected = plainly(layer, args, lengths=lengths)
    with only_torchs():
        check(layer, args, expected, "cpu", lengths=lengths)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["time first", "batch first", "packed"])
def test_one_step(no_engine, kind, form):
    ours, theirs = twins(kind, 4, 6, 2, batch_first=form == "batch first", bias=form != "packed")
    x = torch.randn(3, 1, 4) if form == "batch first" else torch.randn(1, 3, 4)
    args = (pack_padded_sequence(x, [1] * 3) if form == "packed" else x, random_state(ours, 3))
    check(ours, args, evaluate(theirs, args), "cpu")
    results = tensors(ours(*args))
    assert len({y.data_ptr() for y in results}) == len(results)
    sum(y.mul_(2).sum() for y in results).backward()


@pytest.mark.parametrize(
    "args",
    [
        (torch.zeros(2, 3, 5),),
        (torch.zeros(2, 3, 4).double(),),
        (torch.zeros(2, 3, 4), torch.zeros(1, 3, 6)),
        (torch.zeros(2, 3, 4), (torch.zeros(1, 1, 6),) * 2),
        (torch.zeros(2, 3, 4), (torch.zeros(1, 3, 6).double(),) * 2),
    ],
)
def test_mistakes_do_not_reach_the_operation(no_engine, monkeypatch, args):
    monkeypatch.setattr(operation, "run", None)
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)expected|must be|does not match"):
        rnncells.LSTM(4, 6)(*args)


@pytest.mark.parametrize("lengths", [[0, 0], [3, 3]])
def test_all_rows_empty_or_full(no_engine, lengths):
    layer = rnncells.LSTM(4, 6)
    args = (torch.randn(3, 2, 4), random_state(layer, 2))
    check(layer, args, plainly(layer, args, lengths=lengths), "cpu", lengths=lengths)


@pytest.mark.parametrize("shape", [(0, 2, 4), (3, 0, 4)])
def test_no_steps_or_no_rows(no_engine, shape):
    y, h = rnncells.GRU(4, 6)(torch.randn(shape), first := torch.randn(1, shape[1], 6))
    assert y.shape == (*shape[:2], 6) and torch.equal(h, first)


def test_dropout_draws_torchs_masks(no_engine):
    ours, theirs = twins("lstm", 4, 6, 3, dropout=0.5)
    args = (torch.randn(5, 3, 4),)
    with only_torchs():
        check(ours, args, evaluate(theirs, args, dtype=torch.float32), "cpu")


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["lstm", "lstmp", "gru"])
def test_a_dense_cells_unroll(no_engine, kind, form, reverse):
    cell, (x, given) = twins(kind, 4, 6)[0].unfuse()[0], masked(form)
    args = (x, cell(torch.randn(4, 4))[1])
    given |= {"reverse": reverse, "call": lambda cell, *args, **rest: cell.unroll(*args, **rest)}
    expected = plainly(cell, args, **given)
    with only_torchs():
        check(cell, args, expected, "cpu", **given)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_dense_cells_unroll_of_one_step(no_engine, kind, has_state, batch_first):
    cell, x = twins(kind, 4, 6)[0].unfuse()[0], torch.randn((3, 1, 4) if batch_first else (1, 3, 4))
    args = (x, cell(torch.randn(3, 4))[1]) if has_state else (x,)

    def call(cell, *args):
        results = tensors(cell.unroll(*args, batch_first=batch_first))
        assert len({y.data_ptr() for y in results}) == len(results)
        return [y.mul_(2) for y in results]

    check(cell, args, plainly(cell, args, call=call), "cpu", call=call)
    with torch.no_grad(), pytest.raises(ValueError, match="shape"):
        cell.unroll(x, cell(torch.randn(1, 4))[1], batch_first=batch_first)


def test_a_projection_that_is_not_narrower(no_engine):
    layer, args = rnncells.Recurrent(rnncells.LSTMPCell(4, 6, 6)), (torch.randn(3, 2, 4),)
    check(layer, args, plainly(layer, args), "cpu")


def test_int8_weights(no_engine):
    layer, x = rnncells.quantize(rnncells.GRU(4, 6)), torch.randn(3, 2, 4)
    with rnncells.use_backend("reference"):
        expected = layer(x)
    with only_torchs():
        assert_close(layer(x), expected)


@pytest.mark.parametrize("cause", ["private name", "device", "dtype", "transform"])
def test_each_cause_is_explained_and_a_named_back_end_raises(monkeypatch, cause):
    dtype = torch.complex64 if cause == "dtype" else torch.float32
    ours, theirs = twins("gru", 4, 6, dtype=dtype)
    x, why = torch.randn(3, 2, 4, dtype=dtype), {"dtype": "complex64", "transform": "torch.func"}

    def run(layer):
        return torch.func.vjp(layer, x)[0] if cause == "transform" else layer(x)

    if cause == "private name":
        monkeypatch.setattr(probes, "missing", ["torch._C:_gone"])
        monkeypatch.setattr(probes, "_warned", probes.lacks)
        why[cause] = "has no torch._C._gone"
    if cause == "device":
        why[cause] = routing.absence(torch.device("mps"))
        monkeypatch.setattr(routing, "absence", lambda device: why[cause])
        monkeypatch.setattr(routing, "is_plain_cpu_call", lambda: False)
    with only_torchs():
        torch.testing.assert_close(run(ours), run(theirs))
        report = rnncells.explain(lambda: run(ours))
    assert "back end: torch's own operation" in report and why[cause] in report
    with rnncells.use_backend("cuda"), pytest.raises(RuntimeError, match="cuda back end"):
        run(ours)


def penalty(layer, x, state, **given):
    results = tensors(layer(x, state, **given))
    sources = [x, *tensors(state), *layer.parameters()]
    return torch.autograd.grad(sum(y.sin().sum() for y in results), sources, create_graph=True)


@one_in(2)
@pytest.mark.parametrize("route", ["short", "general", "watched"])
@pytest.mark.parametrize("form", ["plain", "lengths", "lengths, resets"])
@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives_recompute_with_torchs_operation(monkeypatch, kind, form, route):
    layer = twins(kind, 4, 6, 2, bidirectional=True, bias=form != "plain")[0]
    x, given = masked(form)
    args = (x, random_state(layer, 4))
    expected = plainly(layer, args, call=penalty, **given)
    if route == "general":
        monkeypatch.setattr(routing, "is_plain_cpu_call", lambda: False)

    def call(layer, *args, **given):
        def forward(*args, **given):
            with FlopCounterMode(display=False) if route == "watched" else contextlib.nullcontext():
                return layer(*args, **given)

        forward.parameters = layer.parameters
        return penalty(forward, *args, **given)

    with only_torchs():
        assert_close(evaluate(layer, args, dtype=torch.float32, call=call, **given), expected)


@pytest.mark.parametrize("route", ["short", "general"])
def test_a_penalty_on_the_gradient_of_a_computed_input(monkeypatch, route):
    if route == "general":
        monkeypatch.setattr(routing, "is_plain_cpu_call", lambda: False)

    def slope(layer, x):
        x = x.tanh()
        return torch.autograd.grad(layer(x)[0].sin().sum(), x, create_graph=True)

    ours, theirs = twins("gru", 4, 6, 2)
    args = (torch.randn(3, 2, 4),)
    assert_close(evaluate(ours, args, call=slope), evaluate(theirs, args, call=slope))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("form", ["plain", "lengths", "resets"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("name", ["grad", "jacrev", "jacfwd", "hessian", "vmap", "batched"])
def test_function_transforms_use_torchs_operation_where_it_supports_them(kind, name, form):
    layer, (x, given) = twins(kind, 4, 3)[0], masked(form)

    def loss(x):
        return layer(x, **given)[0].sin().sum()

    def run():
        if name == "batched":
            y = layer(x.requires_grad_(), **given)[0].sum((0, 2))
            vjp = lambda seed: torch.autograd.grad(y, x, seed, retain_graph=True)  # noqa: E731
            return torch.func.vmap(vjp)(torch.eye(4))
        return getattr(torch.func, name)(loss)(x[None] if name == "vmap" else x)

    with rnncells.use_backend("reference"):
        expected = run()
    is_torchs = name in ("grad", "jacrev") and form != "resets"
    with only_torchs() if is_torchs else contextlib.nullcontext():
        assert_close(run(), expected)


@one_in(2)
@pytest.mark.parametrize("form", ["plain", "lengths, resets", "packed"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_one_compiled_graph_serves_all_sizes_with_one_forward_pass(no_engine, kind, form):
    layer = twins(kind, 4, 6, 2, bidirectional=True)[0]
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for steps, batch in ((5, 7), (11, 9)):
        x, lengths = torch.randn(steps, batch, 4), torch.arange(batch) % 4 + 1
        given = {"lengths": lengths - 1, "resets": x[..., 0] > 1} if "lengths" in form else {}
        x = pack_padded_sequence(x, lengths, enforce_sorted=False) if form == "packed" else x

        def train(call, x=x, given=given):
            results = tensors(call(x, **given))
            return results, torch.autograd.grad(
                [y.sin().sum() for y in results], layer.parameters()
            )

        with rnncells.use_backend("reference"):
            expected = train(layer)
        stance = "fail_on_recompile" if steps > 5 else "default"
        with only_torchs() as calls, torch.compiler.set_stance(stance):
            assert_close(train(compiled), expected)
            with torch.no_grad():
                assert_close(compiled(x, **given), expected[0])
        assert calls.call_count == 2


@pytest.mark.parametrize("form", ["plain", "lengths, resets", "packed"])
def test_without_fullgraph_a_layer_runs_outside_the_compiled_graph(no_engine, form):
    layer, (x, given), graphs = rnncells.LSTM(4, 6), masked(form), []
    x = pack_padded_sequence(x, [9, 7, 4, 4]) if form == "packed" else x

    def model(x):
        return [y.sin() for y in tensors(layer(x, **given))]

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    with only_torchs():
        assert_close(torch.compile(model, backend=backend)(x), model(x))
    assert "sin" in "".join(graphs) and "rnncells" not in "".join(graphs)


def test_inductor_may_reuse_its_buffers(no_engine):
    layer, x = rnncells.LSTM(4, 4), torch.randn(5, 3, 4, requires_grad=True)

    def model(x):
        return (layer(layer(x * 2)[0].add(1))[0] * 3).sin().sum()

    sources = [x, *layer.parameters()]
    found, expected = (
        torch.autograd.grad(f(x), sources) for f in (torch.compile(model, fullgraph=True), model)
    )
    assert_close(found, expected)


def test_the_compiled_graph_is_freed_with_the_saved_tensors(no_engine, monkeypatch):
    kept, attach = [], derivatives.attach

    def noting(token, recorded):
        kept.append(weakref.ref(recorded[0][0]))
        attach(token, recorded)

    monkeypatch.setattr(derivatives, "attach", noting)
    compiled = torch.compile(rnncells.GRU(4, 6), fullgraph=True, backend="aot_eager")
    compiled(torch.randn(3, 2, 4))
    gc.disable()
    try:
        loss = compiled(torch.randn(3, 2, 4))[0].sum()
        loss.backward(retain_graph=True)
        assert kept[-1]() is not None
        loss.backward()
        assert kept[-1]() is None
        compiled(torch.randn(3, 2, 4))
        assert kept[-1]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("how", ["checkpoint", "inner checkpoint", "copies", "second derivative"])
def test_a_compiled_layer_whose_graph_is_not_kept(no_engine, how):
    layer, x = rnncells.LSTM(4, 6), torch.randn(3, 2, 4, requires_grad=True)

    def gradient(prepare):
        with contextlib.ExitStack() as stack:
            if how == "copies":
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*[torch.clone] * 2))
            if how == "checkpoint":
                y, _ = checkpoint(prepare(layer), x, use_reentrant=False)
            elif how == "inner checkpoint":
                y, _ = prepare(lambda x: checkpoint(layer, x, use_reentrant=False))(x)
            else:
                y, _ = prepare(layer)(x)
        if how == "second derivative":
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(y.sin().sum(), [x, layer.weight_hh_l0])

    backend = "eager" if how == "second derivative" else "aot_eager"
    found = gradient(lambda f: torch.compile(f, fullgraph=True, backend=backend))
    assert_close(found, gradient(lambda f: f))


def test_an_exported_program_holds_the_loop_and_runs_torchs_operation(no_engine):
    layer, (x, given) = rnncells.LSTM(4, 6, bidirectional=True), masked("lengths, resets")
    program = torch.export.export(layer, (x,), given)
    assert "rnncells.loop" in str(program.graph)
    with rnncells.use_backend("reference"):
        expected = layer(x, **given)
    with only_torchs():
        assert_close(program.module()(x, **given), expected)
