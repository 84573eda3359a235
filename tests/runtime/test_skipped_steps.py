"""``mask``: a row gives what its real steps give alone."""

import functools

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_leaves, tree_map

import rnncells
from helpers.exported import Gated, Masked, Unfused, arguments, free_sizes
from helpers.sampling import one_in
from helpers.support import assert_close, check, evaluate, random_state, threads, twins
from rnncells import Recurrent, Stateful
from rnncells.runtime import routing
from rnncells.runtime.compaction import Compaction

pytestmark = pytest.mark.filterwarnings("ignore:this step runs")

# Rows: left padding, no real step, holes, right padding, all real.
MASK = torch.tensor(
    [[0, 0, 1, 1, 1, 1], [0] * 6, [1, 0, 0, 1, 0, 1], [1, 1, 1, 0, 0, 0], [1] * 6]
).T.bool()
# At a skipped step before, between and after the real ones, and at real steps.
RESETS = torch.tensor(
    [[1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, 0], [0, 1, 0, 0, 1, 0], [0, 0, 0, 0, 1, 0], [0, 0, 1] * 2]
).T.bool()
ALL = {"mask": MASK, "resets": RESETS, "lengths": [6, 6, 5, 6, 3]}
alone_and_with_others = pytest.mark.parametrize(
    "given", [{"mask": MASK}, ALL], ids=["alone", "all"]
)


def skipping_nan(width=4):
    return torch.randn(6, 5, width).masked_fill(~MASK[..., None], torch.nan)


def row_by_row(run, axis):
    """A call that gives each row's real steps to ``run``. States have their batch at ``axis``."""

    def call(module, x, state=None, *, mask, resets=None, lengths=(6,) * 5):
        outputs, finals = [], []
        for row, length in enumerate(lengths):
            steps, masks = [t for t in range(length) if mask[t, row]], {}
            if resets is not None:
                gaps = zip([-1, *steps], steps, strict=False)
                cuts = [resets[last + 1 : t + 1, row].any() for last, t in gaps]
                masks = {"resets": torch.tensor(cuts).view(-1, 1)}
            own = tree_map(lambda h, row=row: h if h is None else h.narrow(axis, row, 1), state)
            y, final = run(module, x[steps, row : row + 1], own, **masks)
            places = torch.tensor(steps, dtype=torch.long)
            outputs.append(y.new_zeros(len(x), *y.shape[1:]).index_copy(0, places, y))
            finals.append(final)
        return torch.cat(outputs, 1), tree_map(lambda *h: torch.cat(h, axis), *finals)

    return call


def called(module, *args, **kwargs):
    return module(*args, **kwargs)


def expected_of(module, args, given, run=called, axis=1):
    with rnncells.use_backend("reference"):
        return evaluate(module, args, call=row_by_row(run, axis), **given)


def transposed(module, x, *state, **given):
    given = {name: v if name == "lengths" else v.T for name, v in given.items()}
    y, state = module(x.transpose(0, 1), *state, **given)
    return y.transpose(0, 1), state


@alone_and_with_others
def test_a_layer(target, given):
    layer, _ = twins("lstm", 4, 6, 2, bidirectional=True)
    args = (skipping_nan(), random_state(layer, 5))
    check(layer, args, expected_of(layer, args, given), target, **given)


@alone_and_with_others
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_batch_first_and_torchs_own_operation(kind, given, monkeypatch):
    layer, _ = twins(kind, 4, 6, 2, bidirectional=True)
    args = (skipping_nan(), random_state(layer, 5))
    expected, layer.batch_first = expected_of(layer, args, given), True
    check(layer, args, expected, "cpu", call=transposed, **given)
    monkeypatch.setattr(routing.cpu, "engine", lambda: None)
    assert "torch" in str(rnncells.explain(layer, args[0], mask=MASK))
    check(layer, args, expected, "cpu", call=transposed, **given)


@pytest.mark.parametrize("count", [1, 3])
def test_the_engine_skips_steps_where_they_lie(count, monkeypatch):
    """The sizes make several passes over the rows, and several chunks of steps."""
    layer = rnncells.GRU(4, 40, 2, bidirectional=True)
    cell = Recurrent(rnncells.LSTMCell(4, 40))
    mask = torch.rand(23, 70) < torch.rand(70)
    args = (torch.randn(23, 70, 4).masked_fill(~mask[..., None], torch.nan),)
    given = [{"mask": mask}, {"mask": mask.long(), "lengths": torch.randint(24, (70,))}]
    with rnncells.use_backend("reference"):
        expected = [(evaluate(layer, args, **g), evaluate(cell, args, **g)) for g in given]
    monkeypatch.delattr(Compaction, "compact")
    for masks, (of_layer, of_cell) in zip(given, expected, strict=True):
        with threads(count), rnncells.use_backend("cpu"):
            check(layer, args, of_layer, "cpu", **masks)
            check(cell, args, of_cell, "cpu", **masks)


class Paired(rnncells.Cell):
    """It has two inputs and two outputs, and starts from a row's first input."""

    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(24, 24).double()

    def initial_state(self, x):
        return x[0].sin()

    def forward(self, x, h):
        h = torch.tanh(self.mix(h) + x[0] * x[1])
        return (h, h * h), h


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("way", ["unroll", "batch first", "scan", "built in"])
def test_a_repeated_call_skips_steps_where_they_lie(way, reverse, monkeypatch):
    cell = rnncells.GRUCell(24, 24).double() if way == "built in" else Paired()
    xs = [skipping_nan(24).double().requires_grad_() for _ in range(1 + (way != "built in"))]
    first, sources = torch.randn(5, 24).double(), [*xs, *cell.parameters()]

    def loop(mask):
        if way == "scan":
            return rnncells.scan(cell, tuple(xs), first, mask=mask, reverse=reverse)
        if way == "built in":
            return cell.unroll(xs[0], first, mask=mask, reverse=reverse)
        if way == "unroll":
            return cell.unroll(tuple(xs), mask=mask, reverse=reverse)
        turned = tuple(x.transpose(0, 1) for x in xs)
        return cell.unroll(turned, mask=mask.T, reverse=reverse, batch_first=True)

    def results():
        found = loop(mask := MASK.clone())
        mask.fill_(True)
        loss = sum(y.sin().sum() for y in tree_leaves(found))
        grads = torch.autograd.grad(loss, sources, retain_graph=True)
        slope = torch.autograd.grad(loss, xs[0], create_graph=True)[0]
        return found, grads, torch.autograd.grad(slope.square().sum(), sources)

    with rnncells.use_backend("reference"):
        expected = results()
    for _ in range(2):
        assert_close(results(), expected)
    monkeypatch.delattr(Compaction, "compact")
    assert_close(loop(MASK), expected[0])


def wrapped():
    return rnncells.SequentialRNNCell(
        rnncells.BidirectionalCell(rnncells.GRUCell(4, 3), rnncells.LSTMCell(4, 3)),
        rnncells.ResidualCell(rnncells.ZoneoutCell(rnncells.RNNCell(6, 6), 0.3, 0.2)),
    ).eval()


CELLS = {
    "built in": lambda: rnncells.LSTMCell(4, 6),
    "wrapped": wrapped,
    "learned start": Gated,
    "unfused": Unfused,
}


@one_in(2)
@pytest.mark.parametrize(("given", "reverse"), [({"mask": MASK}, True), (ALL, False)])
@pytest.mark.parametrize("name", CELLS)
def test_unroll(name, given, reverse):
    def run(cell, x, state=None, **masks):
        return cell.unroll(x, state, reverse=reverse, **masks)

    cell, args = CELLS[name](), (skipping_nan(),)
    check(cell, args, expected_of(cell, args, given, run, 0), "cpu", call=run, **given)


def test_recurrent_takes_batch_first_input_and_lists_of_steps():
    cell, x = rnncells.GRUCell(4, 6), skipping_nan()
    y, h = row_by_row(called, 0)(Recurrent(cell), x, **ALL)
    assert_close(transposed(Recurrent(cell, batch_first=True), x, **ALL), (y, h))
    assert_close(Recurrent(cell)(list(x), **ALL), (list(y), h))


def test_scan_with_and_without_a_batch_or_inputs():
    def count(x, n):
        return n + 1, n + 1

    counts = MASK.cumsum(0) * MASK
    y, n = rnncells.scan(count, None, torch.zeros(5, dtype=torch.long), steps=6, mask=MASK)
    assert y.equal(counts) and n.equal(MASK.sum(0))
    x = skipping_nan()[:, 2].requires_grad_()
    y, h = rnncells.scan(lambda x, h: (h + x, h + x), x, torch.zeros(4), mask=MASK[:, 2])
    assert_close((y, h), (x.nan_to_num().cumsum(0) * MASK[:, 2:3], x.nansum(0)))
    assert torch.autograd.grad(y.sum(), x)[0][:, 0].tolist() == [3, 0, 0, 2, 0, 1]
    y, _ = rnncells.scan(count, None, 0, steps=6, mask=MASK[:, 2], resets=RESETS[:, 2])
    assert y.tolist() == [1, 0, 0, 1, 0, 1]


class FromInput(Gated):
    def initial_state(self, x):
        return {"h": x[:, :1] * self.first}


@pytest.mark.parametrize("make", [lambda: rnncells.LSTM(4, 6), lambda: Recurrent(Gated())])
@pytest.mark.parametrize("size", [1, 2])
def test_chunks_equal_the_whole_when_a_reset_waits_for_the_next(make, size):
    module, x = make(), skipping_nan()
    stream, chunks = Stateful(module), zip(*(v.split(size) for v in (x, MASK, RESETS)), strict=True)
    outputs = [stream(part, mask=mask, resets=resets)[0] for part, mask, resets in chunks]
    assert_close((torch.cat(outputs), stream.state), module(x, mask=MASK, resets=RESETS))
    more = torch.randn(2, 5, 4)
    masks = {
        "mask": torch.cat([MASK, MASK[:2] | True]),
        "resets": torch.cat([RESETS, MASK[:2] & False]),
    }
    assert_close(stream(more)[0], module(torch.cat([x, more]), **masks)[0][6:])


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_row_starts_from_its_first_real_input(is_restarted):
    module, x = Recurrent(FromInput()), skipping_nan()
    stream = Stateful(module)
    if is_restarted:
        stream(torch.randn(2, 5, 4))
        stream.reset(range(5))
    outputs = [stream(x[part], mask=MASK[part])[0] for part in (slice(1), slice(1, 6))]
    assert_close(torch.cat(outputs), row_by_row(called, 0)(module, x, mask=MASK)[0])


@pytest.mark.parametrize("resets", [None, RESETS])
def test_skipped_steps_are_zero_and_take_no_gradient(resets):
    layer, x = rnncells.GRU(4, 6, bidirectional=True), skipping_nan().requires_grad_()
    mask = MASK.clone()
    y, _ = layer(x, mask=mask, resets=resets)
    mask.fill_(True)  # the backward pass must not see this
    assert not y[~MASK].any()
    y.mul_(2).backward(torch.ones_like(y).masked_fill(~MASK[..., None], torch.nan))
    assert not x.grad[~MASK].any() and x.grad.isfinite().all()
    assert all(param.grad.isfinite().all() for param in layer.parameters())


@pytest.mark.parametrize("resets", [None, [[0, 0, 1], [0, 1, 0]]])
def test_second_derivatives(resets):
    layer = rnncells.GRU(2, 2, 2, bidirectional=True, batch_first=True).double()
    x = torch.randn(2, 3, 2, dtype=torch.float64, requires_grad=True)
    mask = torch.tensor([[0, 1, 1], [1, 0, 1]]).bool()
    run = functools.partial(layer, mask=mask, resets=resets)
    assert torch.autograd.gradgradcheck(run, x, fast_mode=True)
    once, again = (
        torch.autograd.grad(run(x)[0].sum(), x, create_graph=keep) for keep in (False, True)
    )
    assert_close(again, once)


@pytest.mark.parametrize(
    "form",
    [torch.Tensor.tolist, torch.Tensor.long, torch.Tensor.numpy, lambda v: v.contiguous().byte()],
)
def test_a_mask_in_any_form(form):
    layer, x = rnncells.GRU(4, 6), skipping_nan()
    assert_close(layer(x, mask=form(MASK)), row_by_row(called, 1)(layer, x, mask=MASK))


def test_unbatched_and_empty_input():
    layer, x = rnncells.GRU(4, 6), skipping_nan()
    y, h = layer(x, mask=MASK)
    for is_training in (False, True):
        with torch.set_grad_enabled(is_training):
            assert_close(layer(x[:, 2], mask=MASK[:, 2]), (y[:, 2], h[:, 2]))
    assert_close(layer(x[:0], h, mask=MASK[:0], resets=RESETS[:0]), (y[:0], h))
    assert_close(layer(x[:, :0], mask=MASK[:, :0]), (y[:, :0], h[:, :0]))


@pytest.mark.parametrize("is_training", [False, True])
def test_bad_masks_raise(is_training):
    layer, x = rnncells.GRU(4, 6).requires_grad_(is_training), torch.randn(6, 5, 4)
    for mask in (
        MASK.T,
        MASK[0],
        MASK[0].long(),
        MASK[:, 0],
        MASK[..., None],
        MASK[1:],
        MASK[:, :1],
    ):
        with pytest.raises(ValueError, match=r"mask must have shape \(6, 5\), got"):
            layer(x, mask=mask)
    with pytest.raises(ValueError, match=r"mask must have shape \(6,\), got"):
        layer(x[:, 0], mask=MASK[:, :1])
    with pytest.raises(ValueError, match="mask must hold only 0 and 1, got 2"):
        layer(x, mask=MASK.byte() * 2)
    with pytest.raises(ValueError, match="mask cannot be given with a PackedSequence"):
        layer(pack_sequence([x[0]]), mask=MASK[:5, :1])


@pytest.mark.usefixtures("fresh_dynamo")
def test_one_compiled_or_exported_graph_serves_all_masks():
    model = Masked(rnncells.GRU(4, 6, batch_first=True, bidirectional=True))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    exported = torch.export.export(model, arguments(5, 3, 3), dynamic_shapes=free_sizes(3))
    compiled(*(x.requires_grad_(x.is_floating_point()) for x in arguments(5, 3, 3)))
    args = arguments(7, 2, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        x = args[0].requires_grad_()
        results = [module(*args) for module in (compiled, exported.module(), model)]
    *found, expected = [(y, h, torch.autograd.grad(y.sum(), x)) for y, h in results]
    assert_close(found, [expected] * 2)
