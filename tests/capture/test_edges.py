"""Any operation fuses if it is off the recurrent path: PyTorch runs it before or after the loop."""

import contextlib
import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rnncells
from helpers.support import assert_close, evaluate
from helpers.tracing import Counter, check_compiled
from rnncells.backends.walk import Walk
from rnncells.capture import choice
from rnncells.compat.exported import SAVES_VMAP
from rnncells.compiler.ir import stored

pytestmark = pytest.mark.filterwarnings("error:this step runs", "error:There is a performance")

no_rule = torch.special.i0e  # an operation that the compiler does not take


class Edged(rnncells.Cell):
    def __init__(self, before=lambda cell, x: x, after=lambda cell, x, old, h: h):
        super().__init__()
        self.cell, self.head, self.before, self.after = (
            nn.GRUCell(4, 6),
            nn.Linear(6, 4),
            before,
            after,
        )
        self.norm = nn.BatchNorm1d(4, track_running_stats=False)

    def initial_state(self, x):
        return x.new_zeros(x.shape[0], 6)

    def forward(self, x, old):
        h = self.cell(self.before(self, x), old)
        return self.after(self, x, old, h), h


def readout(cell, x, old, h):
    return no_rule(cell.head(h)).exp()


def features(cell, x):
    return no_rule(x * cell.norm.weight + cell.norm.bias)


def written(cell, x, old, h):
    y, z = torch.zeros(h.shape[0], 6, dtype=h.dtype), no_rule(h) * 2
    early = z + 1
    z += old
    y[:, :3] = z[:, 3:]
    return y + early


def without_gradient(cell, x, old, h):
    with torch.no_grad():
        scale = no_rule(h)[:, :1]
    return h * scale


CELLS = {
    "both": lambda: Edged(
        features, lambda c, x, old, h: {"y": readout(c, x, old, h) * x, "h": old}
    ),
    "batch statistics": lambda: Edged(lambda c, x: c.norm(x), lambda c, x, old, h: h - h.mean(0)),
    "sizes and chunks": lambda: Edged(
        after=lambda c, x, old, h: no_rule(h.view(h.size(0), 2, 3)).chunk(2, 1)
    ),
    "changes in place": lambda: Edged(after=written),
    "no_grad": lambda: Edged(after=without_gradient),
    "dropout stays": lambda: Edged(after=lambda c, x, old, h: no_rule(F.dropout(h, 0.5))),
    "sizes from data": lambda: Edged(after=lambda c, x, old, h: h * h[h > 0].sum()),
}


def masks(name):
    return {
        "none": {},
        "lengths": {"lengths": [2, 0, 4], "resets": torch.arange(15).view(5, 3) % 4 == 1},
        "turned": {"lengths": [5, 1, 3], "reverse": True, "batch_first": True},
    }[name]


def compare(cell, x, **options):
    found = []
    for backend in ("cpu", "reference"):
        with rnncells.use_backend(backend):
            found.append(evaluate(cell, (x,), call=type(cell).unroll, **options))
    assert_close(*found)


def padded(lengths=(5, 5, 5), batch_first=False, **_):
    is_padding = torch.arange(5)[:, None] >= torch.tensor(lengths)
    x = torch.randn(5, 3, 4).masked_fill(is_padding[..., None], torch.nan)
    return x.transpose(0, 1) if batch_first else x


@pytest.mark.parametrize("name", CELLS)
def test_edges_give_what_the_plain_loop_gives(name):
    for options in map(masks, ("none", "lengths", "turned")):
        compare(CELLS[name](), padded(**options), **options)


def test_with_no_real_step_every_gradient_is_zero():
    cell = Edged(after=lambda c, x, old, h: c.head(h / h.norm()))
    y, _ = cell.unroll(padded([0, 0, 0]), lengths=[0, 0, 0])
    y.sum().backward()
    assert not y.any() and not any(p.grad.any() for p in cell.parameters() if p.grad is not None)


@pytest.mark.parametrize("shape", [(0, 3, 4), (5, 0, 4)])
def test_an_empty_sequence_has_the_edge_s_output_shape(shape):
    assert Edged(after=readout).unroll(torch.randn(shape))[0].shape == shape


def test_an_output_may_be_changed_in_place():
    cell, x = Edged(after=readout), padded()
    expected = torch.autograd.grad((2 * cell.unroll(x)[0]).sum(), cell.head.weight)
    assert_close(torch.autograd.grad(cell.unroll(x)[0].mul_(2).sum(), cell.head.weight), expected)


def test_a_loss_with_integer_targets_and_no_state_in_its_output():
    cell, x, targets = Edged(), padded(), torch.randint(4, (5, 3))

    def step(inputs, h):
        h = cell.cell(inputs[0], h)
        return F.cross_entropy(cell.head(h), inputs[1]), h

    def run(backend):
        with rnncells.use_backend(backend):
            losses, _ = rnncells.scan(step, (x, targets), torch.zeros(3, 6))
        return losses, torch.autograd.grad(losses.sum(), cell.cell.weight_hh)

    assert_close(run("cpu"), run("reference"))


def test_an_embedding_counts_its_tokens_step_by_step():
    cell, embed, found = Edged(), nn.Embedding(3, 4, scale_grad_by_freq=True), []
    tokens = torch.randint(3, (5, 3))
    for backend in ("cpu", "reference"):
        with rnncells.use_backend(backend):
            y, _ = rnncells.scan(lambda k, h: cell(embed(k), h), tokens, torch.zeros(3, 6))
        found.append(torch.autograd.grad(y.sum(), embed.weight))
    assert_close(*found)


@pytest.mark.parametrize("read", [lambda k, y: y * F.one_hot(k, 3), F.embedding])
def test_an_index_out_of_range_raises_at_an_edge(read):
    def step(inputs, h):
        h = torch.tanh(h + inputs[0])
        return read(inputs[1], no_rule(h)), h

    x, tokens, h = torch.randn(5, 3, 3), torch.randint(3, (5, 3)), torch.zeros(3, 3)
    with rnncells.use_backend("reference"):
        expected = rnncells.scan(step, (x, tokens), h)
    assert_close(rnncells.scan(step, (x, tokens), h), expected)
    tokens[1, 0] = 3
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        rnncells.scan(step, (x, tokens), h)


@pytest.mark.parametrize("first", [torch.sin, no_rule])
def test_an_input_and_a_state_that_the_step_does_not_read(first):
    def step(inputs, state):
        h = torch.tanh(first(inputs[2]) + state[1])
        return no_rule(h) + inputs[0], (2 * h, h)

    inputs, state, found = tuple(torch.randn(3, 5, 3, 4)), tuple(torch.randn(2, 3, 4)), []
    for backend in ("cpu", "reference"):
        with rnncells.use_backend(backend):
            found.append(rnncells.scan(step, inputs, state))
    assert_close(*found)


def test_a_step_with_no_state_is_all_edge():
    x = padded()
    with rnncells.use_backend("cpu"):
        y, _ = rnncells.scan(lambda x, h: (no_rule(x), h), x, ())
    assert_close(y, no_rule(x))


WRAPPERS = {
    "zoneout": lambda cell: rnncells.ZoneoutCell(cell, zoneout_states=0.3).eval(),
    "history": rnncells.StateHistoryCell,
    "both ways": lambda cell: rnncells.BidirectionalCell(cell, copy.deepcopy(cell)),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_edges_inside_a_wrapper(name):
    options = masks("lengths")
    compare(WRAPPERS[name](Edged(features, readout)), padded(**options), **options)


def test_work_before_the_loop_moves_though_a_wrapper_reads_the_output():
    compare(rnncells.ZoneoutCell(Edged(features), zoneout_outputs=0.3), padded())


def test_an_output_that_a_wrapper_keeps_as_state_cannot_move():
    cell = rnncells.ZoneoutCell(Edged(after=readout), zoneout_outputs=0.3).eval()
    with pytest.warns(UserWarning, match="it calls special_i0e"):
        found = cell.unroll(x := padded())
    with rnncells.use_backend("reference"):
        assert_close(found, cell.unroll(x))


def test_the_warning_names_the_operation_on_the_recurrent_path():
    def step(x, h):
        h = no_rule(x.erfc() + h)
        return h.flip(0), h

    with pytest.warns(UserWarning, match="it calls special_i0e"):
        rnncells.scan(step, padded(), torch.zeros(3, 4))


def test_a_softmax_on_the_output_leaves_the_loop_its_flat_graph():
    cell, head, x = nn.GRUCell(4, 128), nn.Linear(128, 5), padded()

    def step(x, h):
        h = cell(x, h)
        return head(h).softmax(1), h

    found = rnncells.capture.attempt(step, x[0], torch.zeros(3, 128), Walk(5, 3))
    assert found.outer is not None and not stored.loads(found.equations[1]).is_shaped


def test_a_huge_output_layer_stays_out_of_the_loop(monkeypatch):
    monkeypatch.setattr(choice, "HUGE", 6 * 1000)
    cell = Edged(after=lambda c, x, old, h: c.head(h).tanh())
    cell.head = nn.Linear(6, 1000)
    report = rnncells.explain(cell, padded())
    assert "back end: cpu" in report and "1000" not in report
    compare(cell, padded())


def test_edges_under_autocast_have_the_plain_loop_s_dtypes():
    cell, found = Edged(lambda c, x: c.norm(x), readout), []
    for backend in ("cpu", "reference"):
        with rnncells.use_backend(backend), torch.autocast("cpu", torch.bfloat16):
            found.append(cell.unroll(torch.linspace(-1, 1, 60).view(5, 3, 4)))
    assert [y.dtype for y in found[0]] == [y.dtype for y in found[1]]
    assert_close(*found, torch.bfloat16)


def test_one_compiled_graph_with_edges_serves_all_sizes():
    cell = Edged(
        features, lambda c, x, old, h: readout(c, x, old, h - h.mean(0)).view(len(h), 2, 2)
    )
    check_compiled(rnncells.Recurrent(cell), (4,), Counter())


def test_an_exported_program_with_edges_is_saved_and_takes_any_size():
    layer, file = rnncells.Recurrent(Edged(lambda c, x: no_rule(x), readout)), io.BytesIO()
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    with contextlib.nullcontext() if SAVES_VMAP else pytest.warns(UserWarning, match="slow"):
        program = torch.export.export(layer, (padded(),), dynamic_shapes=sizes)
    assert ("rnncells.loop" in str(program.graph)) == SAVES_VMAP
    torch.export.save(program, file)
    x = torch.randn(7, 2, 4)
    assert_close(torch.export.load(file).module()(x), layer(x))
