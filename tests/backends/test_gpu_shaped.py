"""Shaped programs on both GPU back ends, beside the plain loop in float64."""

import contextlib
import importlib
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import rnncells
from bench import loops, passes
from helpers import graphs as steps
from helpers.gpu_checks import check_graph, forced
from helpers.support import EMULATED_TARGETS, GPU_TARGETS, check, evaluate, on_target
from rnncells.backends.cuda import graphs
from rnncells.backends.gpu import regimes
from rnncells.backends.gpu.shaped import recurrence_of
from rnncells.backends.triton import parts
from rnncells.backends.walk import Walk
from rnncells.compiler.ir import indexing
from rnncells.compiler.planning import plan, replaying
from rnncells.compiler.tracing.trace import trace
from rnncells.runtime import fused

BACKENDS = GPU_TARGETS + EMULATED_TARGETS
REGIMES = {"triton": "per-row", "cuda": "graph"}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """So that small rows are divided, as large ones are."""
    monkeypatch.setattr(parts, "_ENOUGH", 300)


@contextlib.contextmanager
def served_by(backend):
    """Forces the back end, and checks that it runs shaped programs only. Gives its device."""
    with on_target(backend) as device, regimes.collect_used() as used:
        yield device
    assert {regime.name for regime in used} == {REGIMES[backend]}


def literature(name):
    sizes = {
        "mlstm": {"T": 3, "B": 2, "N": 3, "D": 24},
        "mamba": {"T": 3, "B": 2, "D": 100, "N": 6},
        "crf_forward": {"T": 4, "B": 2, "K": 9},
        "kalman": {"T": 2, "B": 2, "N": 3},
        "bahdanau": {"T": 2, "B": 2, "S": 5, "E": 3, "H": 3},
        "rnnt_greedy": {"T": 3, "B": 2, "H": 3, "V": 5},
        "lif": {"T": 3, "B": 2, "I": 4, "H": 5, "O": 3},
    }
    return loops.CASES[name](torch.float64, **sizes[name])


def largest_error(case, device):
    expected = passes.run(passes.plain_loop, case, case.trains, probe=True)
    found = passes.run(rnncells.scan, passes.on_device(case, device), case.trains, probe=True)
    return max(passes.error([y.cpu() for y in a], b) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "name", ["mlstm", "mamba", "crf_forward", "kalman", "bahdanau", "rnnt_greedy"]
)
def test_loops_from_the_literature(name, backend):
    with served_by(backend) as device:
        assert largest_error(literature(name), device) < 1e-11


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_flat_step_may_have_a_gradient_of_its_own(backend):
    with on_target(backend) as device:
        assert largest_error(literature("lif"), device) < 1e-11


def heads():
    """Training replays its state."""
    graph = steps.delta_rule(3, 15, 13)
    assert replaying.large_states(graph)
    return graph


WALKS = {
    "lengths": Walk(18, 3, lengths=torch.tensor([17, 0, 2])),
    "reverse": Walk(17, 2, (True,), True, torch.tensor([1, 17])),
    "packed": Walk(3, 3, (True,), batch_sizes=torch.tensor([3, 2, 1])),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("walk", WALKS)
def test_ragged_rows_with_a_replayed_state(walk, backend):
    with served_by(backend) as device:
        check_graph(heads(), WALKS[walk], device)


@pytest.mark.skipif(not EMULATED_TARGETS, reason="needs the emulator")
def test_the_real_ptx_reads_its_replayed_states_with_no_race():
    with importlib.import_module("helpers.ptx").emulated() as card, rnncells.use_backend("triton"):
        check_graph(heads(), Walk(3, 1), "cpu")
    assert len(card.launches) == 3


def test_heads_get_blocks_of_their_own_and_each_sums_its_share_of_a_gradient():
    backward = plan.training(heads(), (True,) * 4).backward
    found = parts.parts_of(recurrence_of(backward))
    assert found.number == 3 and [x.width for x in found.partial] == [15]


def unroll(cell, x):
    return cell.unroll(x)


class Moving(rnncells.Cell):
    """Accesses that a tile's own axes cannot give, in sizes that need padding."""

    def initial_state(self, x):
        return x.new_zeros(x.shape[0], 3, 5)

    def forward(self, x, h):
        h = h + x
        top, place = h.max(2)
        spread = torch.cat([h.roll(1, 1)[..., 1::2], h.flip(2)[..., :3]], 2)
        turned = h.transpose(1, 2).reshape(-1, 3, 5)
        picked = h.gather(2, (4 - place)[..., None]) * F.one_hot(place, 5)
        return top, (spread + turned + picked + h.diagonal(1, 1, 2)[..., None]).sin()


@pytest.mark.parametrize("backend", BACKENDS)
def test_values_move_within_a_row(backend):
    x, cell = torch.randn(2, 2, 3, 5), Moving()
    with rnncells.use_backend("reference"):
        expected = evaluate(cell, (x,), call=unroll)
    with served_by(backend) as device:
        check(cell, (x,), expected, device, torch.float64, unroll)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bad_index_raises_unless_it_is_padding_and_a_maximum_keeps_nan(backend):
    def step(x, h):
        h = h.gather(1, x) + h.amax(1, keepdim=True)
        return h, h

    x, h = torch.zeros(2, 2, 3, dtype=torch.long), torch.tensor([[1, 2, 3], [1, torch.nan, 3]])
    x[1, 1, 0] = 3
    with served_by(backend) as device:
        x, h = x.to(device), h.to(device)
        final = rnncells.scan(step, x, h, lengths=[2, 1])[1]
        with pytest.raises(IndexError, match="out of range"):
            rnncells.scan(step, x, h, lengths=[1, 2])
    assert final[0].tolist() == [8] * 3 and final[1].isnan().all()


@pytest.mark.parametrize(
    ("backend", "name", "sizes", "reason"),
    [
        *[(name, "conv_lstm", {"C": 1, "H": 1, "S": 9}, "left to cuDNN") for name in BACKENDS],
        *[("triton", "bahdanau", {"H": 128}, "KB of a block's registers")] * bool(GPU_TARGETS),
    ],
)
def test_what_does_not_fit_is_refused(backend, name, sizes, reason):
    with on_target(backend) as device, pytest.raises(RuntimeError, match=reason):
        passes.run(rnncells.scan, passes.on_device(loops.CASES[name](T=2, **sizes), device), False)


@pytest.mark.skipif(not EMULATED_TARGETS, reason="on a card, the other tests capture real graphs")
def test_a_step_is_captured_once_and_replays_on_the_same_memory(monkeypatch):
    """Like a CUDA graph, the stand-in repeats the recorded operations and runs none of our code."""
    capture = mock.Mock(side_effect=lambda work, device: make_fx(lambda: work())().forward)
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(graphs, "stream_to_replay_on", lambda device: 0)
    with served_by("cuda") as device:
        graph, walk = heads(), Walk(2, 3)
        shapes = [*((2, 3, n) for n in graph.inputs), (1, 3, *graph.states), *graph.params]
        with torch.inference_mode():  # the buffers must serve outside it too
            fused.run(forced(graph, walk), list(map(torch.randn, shapes)))
        for walk in (WALKS["lengths"], WALKS["packed"]):
            check_graph(graph, walk, device)
    assert capture.call_count == 4  # inference, forward, and backward with its replayed step


def test_the_ordered_sum_at_addresses_is_scatter_add():
    values, at = torch.randn(2, 3, 7), torch.randint(4, (2, 3, 7))
    expected = torch.zeros(2, 3, 5).scatter_add(-1, at, values)
    torch.testing.assert_close(indexing.added_in_order(values, at, 5), expected)


def test_no_value_as_wide_as_a_large_state_is_kept_for_every_step():
    def rwkv(params, inputs, states):
        r, k, v = inputs
        pairs = k[..., None] * v[..., None, :]
        y = (r[..., None] * (states[0] + params[0][..., None] * pairs)).sum(2)
        return [y], [0.9 * states[0] + pairs]

    graph = trace((rwkv,), ((2, 64),) * 3, ((2, 64, 64),), ((2, 64),)).graph
    for recurrence in map(recurrence_of, plan.training(graph, (True,) * 4)):
        stepwise = [x for x, axes in recurrence.given.items() if axes == 2]
        assert max(x.width for x in recurrence.kept + stepwise) == 128
