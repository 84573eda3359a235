"""How calls are divided among up to 64 threads, and the wavefront's results."""

import functools
import itertools
import math

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import rnncells
from helpers.graphs import delta_rule, stock
from helpers.support import CPU_TARGETS, check, evaluate, on_target, threads, twins
from rnncells.backends import cpu
from rnncells.backends.cpu.division import Costs
from rnncells.compiler.planning import plan

THREADS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
BATCHES = (1, 2, 7, 65, 256, 2048)
LINE = 16  # floats in a cache line
MB = 1 << 20


def programs(graph):
    """For inference, and for the backward pass."""
    wanted = (True,) * (len(graph.inputs) + len(graph.params))
    return plan.inference(graph), plan.training(graph, wanted).backward


@functools.cache
def dense(mode, hidden):
    return [cpu.lowered(program) for program in programs(stock(mode, hidden))]


def divide(program, steps, batch, count, directions=1, levels=1):
    """For each wavefront or lone level: its levels, directions, parts and members."""
    return cpu.engine().divide((program,) * levels, (steps, batch, directions, count))


@pytest.mark.parametrize(("mode", "hidden"), [("GRU", 4), ("GRU", 130), ("LSTM", 1150)])
def test_every_thread_has_rows_and_columns(mode, hidden):
    sizes = itertools.product(dense(mode, hidden), (1, 9, 500), BATCHES, THREADS, (1, 2), (1, 5))
    for program, steps, batch, count, directions, levels in sizes:
        found = divide(program, steps, batch, count, directions, levels)
        assert sum(division[0] for division in found) == levels
        for together, sides, parts, members in found:
            assert together * sides * parts * members <= count
            assert sides <= directions
            assert parts <= batch
            assert members <= math.ceil(hidden / LINE)
            assert together == 1 or (steps > 1 and directions == 1)


@pytest.mark.parametrize(("hidden", "batch"), [(20, 2048), (256, 256), (1150, 20), (2048, 1)])
def test_a_large_call_uses_most_threads(hidden, batch):
    for program, count in itertools.product(dense("LSTM", hidden), THREADS):
        (found,) = divide(program, 200, batch, count)
        assert math.prod(found) > count / 2


def test_a_small_call_wakes_nobody():
    for program in dense("LSTM", 20):
        assert divide(program, 1, 2, 64, levels=3) == [(1, 1, 1, 1)] * 3
    for program in programs(delta_rule(2, 3, 5)):
        assert Costs(program, 32).choose(4, 7, 64, 4)[1][:2] == (1, 1)


def test_barriers_come_only_where_the_weights_repay_them():
    for count, batch in itertools.product(THREADS, BATCHES):
        for program in dense("LSTM", 20):
            assert divide(program, 200, batch, count)[0][3] == 1
        for hidden in (256, 1150):
            ((*_, members),) = divide(dense("LSTM", hidden)[0], 200, batch, count)
            assert members == 1 or 8 * hidden**2 * 4 / members >= 64 << 10


@pytest.mark.parametrize("hidden", [256, 1150, 4096])
def test_private_gradients_are_bounded(hidden):
    size = 8 * hidden**2 * 4
    for count, batch, directions in itertools.product(THREADS, BATCHES, (1, 2)):
        ((_, _, parts, _),) = divide(dense("LSTM", hidden)[1], 200, batch, count, directions)
        assert directions * (parts - 1) * size <= max(256 * MB, directions * size)


@pytest.mark.parametrize(("heads", "keys", "values"), [(2, 3, 5), (4, 64, 64), (1, 2048, 2048)])
def test_the_divisions_of_a_shaped_program(heads, keys, values):
    for program in programs(delta_rule(heads, keys, values)):
        costs = Costs(program, 32)
        for batch, count in itertools.product((1, 7, 2048), (1, 3, 8, 64)):
            _, found = costs.choose(200, batch, count, 4)
            assert found.parts <= batch
            assert found.parts * found.members <= count
            assert found.parts * found.members > count / 2 or batch < 2048
            assert (found.parts - 1) * keys * values * 4 <= 256 * MB or not program.is_backward


@pytest.mark.parametrize("counts", [(0, 1, 1, 1), (1, 1, 1, 0), (2**62, 4, 1, 1)])
def test_impossible_calls_are_refused(counts):
    with pytest.raises(ValueError, match="positive"):
        cpu.engine().divide((dense("GRU", 4)[0],), counts)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("levels", "count", "expected"), [(2, 2, [2]), (3, 2, [2, 1]), (4, 2, [2, 2]), (4, 4, [4])]
)
def test_narrow_levels_form_a_wavefront(batch, levels, count, expected):
    found = divide(dense("LSTM", 20)[0], 1000, batch, count, levels=levels)
    assert [division[0] for division in found] == expected


def masked_calls(steps, batch, width):
    x, lengths = torch.randn(steps, batch, width), torch.randint(steps // 2, steps, (batch,))
    yield (x,), {}
    yield (x,), {"lengths": lengths, "resets": torch.rand(steps, batch) < 0.1}
    yield (x,), {"mask": torch.rand(steps, batch) < 0.8}
    yield (pack_padded_sequence(x, lengths, enforce_sorted=False),), {}


# Four levels reuse the two outputs of inference. The last two divide each level further.
@pytest.mark.parametrize(
    ("hidden", "levels", "steps", "batch", "count"),
    [(20, 3, 60, 2, 2), (20, 4, 40, 3, 4), (20, 2, 60, 2, 4), (128, 2, 30, 1, 16)],
)
def test_a_wavefront_gives_the_plain_loops_results(hidden, levels, steps, batch, count):
    assert divide(dense("LSTM", hidden)[0], steps, batch, count, levels=levels)[0][0] > 1
    layer, _ = twins("lstm", hidden, hidden, levels)
    for target, (args, masks) in zip(
        itertools.cycle(CPU_TARGETS), masked_calls(steps, batch, hidden)
    ):
        with rnncells.use_backend("reference"):
            expected = evaluate(layer, args, **masks)
        with on_target(target) as device, threads(count):
            check(layer, args, expected, device, **masks)
