"""The real PTX of both GPU back ends, run on the CPU against the float64 reference.

The suite takes a few cases. ``make ptx-check`` sets ``RNNCELLS_FULL``, and takes them all.
"""

import itertools
import struct
from unittest import mock

import pytest
import torch

import rnncells
from helpers import gpu_checks, graphs
from helpers.gpu_checks import DTYPES, check_in
from helpers.graphs import stock
from helpers.support import IS_FULL, assert_close, evaluate, random_state, tf32, twins
from rnncells.backends.gpu import call, regimes
from rnncells.backends.walk import Walk

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from helpers import ptx

BACKENDS = {regime.name: regime.backend for regime in regimes.REGIMES}
WITH_WEIGHTS = [name for name in BACKENDS if name != "weightless"]
BOTH = (False, True)
WALKS = {
    "plain": Walk(3, 5),
    "lengths": Walk(4, 6, BOTH, True, torch.tensor([2, 0, 4, 1, 4, 3])),
    "packed": Walk(4, 35, BOTH, batch_sizes=torch.tensor([35, 17, 2, 1])),
}


def cases(names, *axes, short=()):
    """Every combination, or in the suite those whose names are in ``short``."""
    every = {"-".join(map(str, case)): case for case in itertools.product(*axes)}
    chosen = list(every) if IS_FULL else short
    return pytest.mark.parametrize(names, [every[name] for name in chosen], ids=chosen)


@pytest.fixture
def card(regime):
    """Only this regime may take a loop, and it must have."""
    with (
        ptx.emulated() as card,
        rnncells.use_backend(BACKENDS[regime]),
        gpu_checks.only(regime),
        regimes.collect_used() as found,
        tf32(False),
    ):
        yield card
    assert card.launches and {x.name for x in found} == {regime}


@cases(
    ("regime", "dtype", "walk"),
    BACKENDS,
    DTYPES,
    WALKS,
    short=[
        "cluster-fp16-lengths",
        "weightless-fp32-lengths",
        "resident-bf16-packed",
        "stepped-fp64-plain",
    ],
)
def test_each_regime_and_precision(card, regime, dtype, walk):
    """Widths that fill their tiles, and that do not."""
    sizes = {"plain": ("LSTM", 32), "lengths": ("LSTM", 27, 18), "packed": ("GRU", 21)}[walk]
    graph = graphs.elementwise(4 * sizes[1]) if regime == "weightless" else stock(*sizes)
    check_in(dtype, graph, WALKS[walk], "cpu")


class Leaky(rnncells.Cell):
    """It has no recurrent product."""

    def __init__(self, width):
        super().__init__()
        self.decay = torch.nn.Parameter(torch.rand(width))

    def initial_state(self, x):
        return torch.zeros_like(x)

    def forward(self, x, h):
        h = torch.tanh(x + self.decay * h)
        return h, h


@cases(("regime", "dtype"), BACKENDS, DTYPES, short=["cooperative-bf16"])
def test_a_layer_with_lengths_and_resets(card, regime, dtype):
    layer, _ = twins("gru", 5, 21, bidirectional=True)
    args = (torch.randn(4, 7, 5), random_state(layer, 7))
    if regime == "weightless":
        layer, args = rnncells.Recurrent(Leaky(5)), (args[0], torch.randn(7, 5))
    masks = {"lengths": torch.randint(5, (7,)), "resets": torch.rand(4, 7) < 0.3}
    with rnncells.use_backend("reference"):
        expected = evaluate(layer, args, **masks)
    with tf32(dtype == "tf32"):
        found = evaluate(layer, args, "cpu", DTYPES[dtype], **masks)
    assert_close(found, expected, torch.float16 if dtype == "tf32" else DTYPES[dtype])


@cases(
    ("regime", "layout"),
    BACKENDS,
    ["time_major", "batch_first"],
    short=["cooperative-time_major", "stepped-batch_first"],
)
def test_a_loop_stops_at_the_longest_row(card, regime, layout):
    """The results are NaN until written, so the padding past that row must be zeroed."""
    graph = graphs.elementwise(20) if regime == "weightless" else stock("GRU", 20)
    walk = Walk(7, 3, BOTH, layout == "batch_first", torch.tensor([2, 0, 3]))
    check_in("fp16", graph, walk, "cpu")
    for launch in card.launches:  # each has the clock: the steps, the batch and the strides
        assert struct.pack("3q", 3, 3, 1 if walk.batch_first else 3) in launch.parameters


@cases(("shape", "processors"), ["layer_norm", "chained"], [2, 6], short=["layer_norm-6"])
def test_stepped_blocks_take_several_tiles_on_a_small_card(shape, processors):
    with (
        ptx.emulated(ptx.Card(processors=processors)) as card,
        rnncells.use_backend("triton"),
        gpu_checks.only("stepped"),
    ):
        check_in("fp16", getattr(graphs, shape)(40), Walk(3, 18, BOTH), "cpu")
    assert {x.grid for x in card.launches if x.cooperative} == {(processors // 2, 1, 2)}


@cases(("regime", "dtype"), WITH_WEIGHTS, DTYPES, short=["stepped-tf32"])
def test_wide_steps(card, regime, dtype):
    """A block is full, or there are many, and a streamed product goes round its pipeline."""
    on_chip = {"fp32": 64, "fp64": 32}.get(dtype, 128)
    hidden = {"cluster": 2 * on_chip + 34, "cooperative": 290, "stepped": 264}.get(regime, on_chip)
    check_in(dtype, stock("GRU", hidden), Walk(2, 3), "cpu")


@cases(
    ("layer", "rows"),
    ["LSTM 192 tf32", "LSTM 256 fp16", "GRU 384 tf32", "LSTM 512 bf16"],
    [3, 11, 21],
    short=[],
)
def test_clusters_of_6_to_16_blocks(layer, rows):
    """The card holds one at a time, so a team takes 4 or 12 rows, or the batch needs two teams."""
    mode, hidden, dtype = layer.split()
    with (
        ptx.emulated(ptx.Card(processors=int(hidden) // 32)),
        rnncells.use_backend("cuda"),
        regimes.collect_used() as found,
        mock.patch.object(regimes, "REGIMES", regimes.REGIMES[:2]),
    ):
        check_in(dtype, stock(mode, int(hidden)), Walk(5, rows), "cpu")
    assert {x.name for x in found} == {"cluster"}


@cases(("regime", "shape"), ["cluster"], ["layer_norm", "narrow"], short=[])
def test_sums_and_narrow_values_reach_more_than_8_blocks(card, regime, shape):
    check_in("fp16", getattr(graphs, shape)(290), Walk(3, 5), "cpu")


@cases(("architecture",), [80, 90], short=["90"])
def test_a_card_that_cannot_run_the_cluster_takes_the_cooperative_regime(architecture):
    with (
        ptx.emulated(ptx.Card(architecture, cluster=1)) as card,
        rnncells.use_backend("cuda"),
        mock.patch.object(regimes, "REGIMES", regimes.REGIMES[1:]),
    ):
        check_in("fp16", stock("RNN_TANH", 32), Walk(3, 5), "cpu")
    assert sum(launch.cooperative for launch in card.launches) == 3


@cases(
    ("regime", "dtype", "shape"),
    WITH_WEIGHTS,
    ["fp16", "tf32", "fp32"],
    ["layer_norm", "chained", "narrow", "no_input_read"],
    short=["cluster-tf32-layer_norm", "resident-fp32-layer_norm"],
)
def test_steps_of_every_shape(card, regime, dtype, shape):
    """These have row sums, and passes before and after the loop."""
    check_in(dtype, getattr(graphs, shape)(19), WALKS["lengths"], "cpu")


@cases(
    ("dtype", "width", "architecture"),
    ["fp16", "bf16", "tf32", "fp32"],
    [13, 40, 136],
    [80, 90],
    short=["fp16-136-90", "tf32-40-90"],
)
def test_the_products_around_the_loop(dtype, width, architecture):
    """Triton multiplies in place of cuBLAS. There are enough tokens for two shares of a sum."""
    step = graphs.Step((width,), ())
    graph = step.graph((step.linear(step.leaves[0], width),), ())
    with (
        ptx.emulated(ptx.Card(architecture)) as card,
        rnncells.use_backend("triton"),
        mock.patch.object(call, "is_cublas_precision", lambda *args: False),
    ):
        check_in(dtype, graph, Walk(10, 27), "cpu")
    assert any("mma" in launch.ptx for launch in card.launches) == (dtype != "fp32")


@cases(("backend", "dtype"), ["cuda", "triton"], ["fp32", "fp64"], short=["triton-fp32"])
def test_elementwise_operations(backend, dtype):
    """On hard operands, through the real libdevice."""
    with ptx.emulated(), rnncells.use_backend(backend):
        gpu_checks.assert_operations_in_a_loop("cpu", DTYPES[dtype])


@cases(("regime",), WITH_WEIGHTS, short=["resident"])
def test_tf32_rounds_both_operands(card, regime):
    gpu_checks.assert_tf32_rounds_both_operands("cpu")


@cases(("regime",), BACKENDS, short=["weightless"])
def test_denormals_are_kept(card, regime):
    gpu_checks.assert_denormals_are_kept("cpu")
