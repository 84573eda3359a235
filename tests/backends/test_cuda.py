"""The CUDA kernels against the float64 reference: on a card, or else on the PTX emulator."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import rnncells
from helpers import gpu_checks, graphs
from helpers.gpu_checks import DTYPES, check_graph, check_in, loop_results
from helpers.graphs import Step, stock
from helpers.support import IS_FULL, check, evaluate, on_target, random_state, tf32, twins
from rnncells.backends.gpu import regimes
from rnncells.backends.walk import Walk
from rnncells.compiler.ir.graph import apply, const
from rnncells.runtime import fused

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from rnncells.backends import cuda
from rnncells.backends.cuda import driver, kernel, placement

HAS_CARD = torch.cuda.is_available()
needs_card = pytest.mark.skipif(not HAS_CARD, reason="needs a CUDA card")

BOTH = (False, True)
WALKS = {
    "plain": Walk(3, 5),
    "lengths": Walk(4, 6, BOTH, True, torch.tensor([2, 0, 4, 1, 4, 3])),
    "packed": Walk(4, 9, BOTH, batch_sizes=torch.tensor([9, 5, 2, 1])),
}


def forget_kernels():
    gpu_checks.forget_programs()
    cuda._regimes.cache_clear()


@pytest.fixture
def device():
    forget_kernels()
    with on_target("cuda") as device:
        yield device
    forget_kernels()


# With no card, test_ptx.py takes the cluster regime.
HAS_CLUSTERS = HAS_CARD and torch.cuda.get_device_capability() >= (9, 0)


REGIMES = ["single-block", "cooperative"] + ["cluster"] * HAS_CLUSTERS


def in_regimes(names, cases):
    """Each case in each regime. The emulator is slow, so there the suite takes them in turn."""
    rows = [
        (regime, *case)
        for i, case in enumerate(cases)
        for regime in (REGIMES if HAS_CARD or IS_FULL else [REGIMES[i % 2]])
    ]
    return pytest.mark.parametrize(("regime", *names), rows, indirect=["regime"])


@pytest.fixture(params=REGIMES)
def regime(request):
    with gpu_checks.only(request.param), regimes.collect_used() as found:
        yield request.param
    assert {regime.name for regime in found} == {request.param}


@in_regimes(
    ("dtype", "sizes", "walk"),
    [
        ("fp16", ("LSTM", 40), "lengths"),
        ("bf16", ("GRU", 37), "packed"),
        ("tf32", ("LSTM", 33, 18), "plain"),
        ("fp32", ("GRU", 32), "packed"),
        ("fp64", ("LSTM", 21, 5), "lengths"),
    ],
)
def test_built_in_cells(device, regime, dtype, sizes, walk):
    check_in(dtype, stock(*sizes), WALKS[walk], device)


@in_regimes(
    ("make", "dtype", "walk"),
    [
        (graphs.layer_norm, "fp32", "lengths"),
        (graphs.chained, "tf32", "plain"),
        (graphs.narrow, "fp16", "lengths"),
        (graphs.narrow, "fp64", "packed"),
        (graphs.elementwise, "fp32", "plain"),
        (graphs.no_input_read, "fp32", "lengths"),
    ],
)
def test_steps_of_every_shape(device, regime, make, dtype, walk):
    check_in(dtype, make(19), WALKS[walk], device)


def test_layers_with_masks(device, regime):
    layer, _ = twins("lstm", 5, 21, bidirectional=True)
    args = (torch.randn(9, 7, 5), random_state(layer, 7))
    masks = {"lengths": torch.randint(10, (7,)), "resets": torch.rand(9, 7) < 0.3}
    with rnncells.use_backend("reference"):
        expected = evaluate(layer, args, **masks)
    check(layer, args, expected, device, **masks)


@pytest.mark.parametrize(
    ("dtype", "graph", "expected"),
    [
        ("fp16", lambda: stock("LSTM", 128), "single-block"),
        ("tf32", lambda: stock("LSTM", 128), "single-block"),
        ("bf16", lambda: stock("RNN_TANH", 290), "cluster"),  # more than 8 blocks, and a spare tile
        ("bf16", lambda: stock("RNN_TANH", 520), "cooperative"),  # warps have 2 or 3 chunks
        ("fp64", lambda: graphs.layer_norm(140), "cooperative"),  # a lane sums two tiles
    ],
)
def test_sizes_that_fill_a_block(device, dtype, graph, expected):
    if expected == "cluster" and HAS_CARD and not HAS_CLUSTERS:
        expected = "cooperative"
    with regimes.collect_used() as found:
        check_in(dtype, graph(), Walk(2, 3), device)
    assert [regime.name for regime in found] == [expected] * 3


def test_weights_in_shared_memory(device, regime, monkeypatch):
    monkeypatch.setattr(placement, "_spare_registers", lambda *args: 8)
    check_in("fp16", stock("GRU", 40), WALKS["plain"], device)


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_a_batch_too_large_for_one_launch(device, monkeypatch, dtype):
    launches, load = [], driver.load

    def on_a_small_card(*args):
        function = load(*args)
        record = lambda *given: launches.append(given[0][0]) or function.launch(*given)  # noqa: E731
        return SimpleNamespace(resident_blocks=7, launch=record)

    monkeypatch.setattr(driver, "load", on_a_small_card)
    with gpu_checks.only("cooperative"):
        check_in(dtype, stock("GRU", 32), Walk(2, 70, BOTH), device)
    assert launches == [6, 6] * 3


def test_teams_take_as_few_rows_as_the_fewest_launches_allow():
    assert kernel.team_rows(16, 1, at_once=2, least=8, most=32) == 8
    assert kernel.team_rows(16, 2, at_once=2, least=8, most=32) == 16
    assert kernel.team_rows(40, 2, at_once=2, least=8, most=32) == 24
    assert kernel.team_rows(16, 1, at_once=7, least=4, most=16) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_elementwise_operations(device, dtype):
    gpu_checks.assert_operations_in_a_loop(device, dtype)


def test_constants_keep_their_value(device):
    values = [torch.inf, -torch.inf, torch.nan, 0.1, 1e-300, -0.0]
    step = Step((1,), (1,) * len(values))
    pairs = zip(step.leaves[1:], values, strict=True)
    graph = step.graph((), tuple(apply("div", h, const(value, 1)) for h, value in pairs))
    ones = torch.ones(1, 1, 1, dtype=torch.float64, device=device)
    found = fused.run(fused.Loop(graph, Walk(1, 1), "cuda", "cuda"), [ones] * (1 + len(values)))
    expected = 1 / torch.tensor(values, dtype=torch.float64)
    torch.testing.assert_close(
        torch.cat(found).flatten().cpu(), expected, rtol=1e-15, atol=0, equal_nan=True
    )


def test_tf32_rounds_both_operands(device, regime):
    gpu_checks.assert_tf32_rounds_both_operands(device)


def test_denormals_are_kept(device):
    gpu_checks.assert_denormals_are_kept(device)


def test_16_bit_types_keep_the_state_in_float32(device):
    gpu_checks.assert_state_is_float32(device)


@pytest.mark.parametrize(("dtype", "walk"), [("fp16", "plain"), ("bf16", "packed")])
def test_a_16_bit_call_does_not_round_its_float32_tensors(device, regime, dtype, walk):
    gpu_checks.check_float32_beside(DTYPES[dtype], WALKS[walk], device)


def test_out_of_range_lengths_and_a_row_of_nan_leave_other_rows_unchanged(device, regime):
    layer = rnncells.LSTM(3, 40, bidirectional=True, device=device, dtype=torch.float16)
    x = torch.randn(3, 4, 3, device=device, dtype=torch.float16)
    with torch.no_grad(), mock.patch("rnncells.runtime.masks.whole_lengths", lambda n, _: n):
        tame = layer(x, lengths=torch.tensor([0, 3, 2, 3], device=device))[0]
        x[:, 3] = torch.nan
        wild = layer(x, lengths=torch.tensor([-(2**40), 2**32, 2, 3], device=device))[0]
    assert torch.equal(wild[:, :3], tame[:, :3]) and wild[:, 3].isnan().all()


def test_no_kernel_is_made_for_a_new_length_or_batch(device, regime, monkeypatch):
    check_graph(stock("GRU", 32), Walk(2, 1), device)
    monkeypatch.setattr(driver, "load", lambda *args: pytest.fail("a new kernel"))
    check_graph(stock("GRU", 32), Walk(3, 17), device)


def test_it_raises_where_no_kernel_fits(device):
    layer = rnncells.LSTM(1, 2100, device=device)
    with pytest.raises(RuntimeError, match=r"cuda back end .* 2100 wide with 67.3 MiB"):
        layer(torch.ones(2, 1, 1, device=device))


def test_it_raises_where_a_token_would_not_fit_in_32_bits(device):
    call = SimpleNamespace(tokens=2**31)
    with pytest.raises(ValueError, match=r"fewer than 2\^31 tokens"):
        kernel.Kernel.__call__(SimpleNamespace(regime=None), call)


def test_it_refuses_cpu_tensors():
    with rnncells.use_backend("cuda"), pytest.raises(RuntimeError, match="takes CUDA tensors"):
        rnncells.GRU(4, 6)(torch.randn(3, 2, 4))


@needs_card
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "sizes", [("GRU", 128), ("GRU", 384), ("LSTM", 512, 200), ("LSTM", 768)], ids=str
)
def test_long_runs_on_many_blocks(device, dtype, sizes):
    """A race needs many steps and a full card to show; it changes bits from run to run."""
    graph, walk = stock(*sizes), Walk(40, 45, BOTH, lengths=torch.arange(45))
    if reason := cuda.refusal(graph, torch.empty(0, device=device).device, DTYPES[dtype]):
        pytest.skip(reason)
    check_in(dtype, graph, walk, device)
    with tf32(dtype == "tf32"):
        runs = [loop_results(graph, walk, device, DTYPES[dtype], fused.run) for _ in range(2)]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@needs_card
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_cuda_graph_replays_the_loop(device, regime, place):
    gpu_checks.assert_a_graph_replays(device, place)


@needs_card
def test_it_runs_on_the_callers_stream_and_never_waits(device, regime):
    layer, x = rnncells.GRU(4, 21, device=device), torch.randn(5, 3, 4, device=device)
    masks = {"lengths": [5, 0, 2], "resets": torch.rand(5, 3) < 0.3}
    expected, late = layer(x, **masks)[0], torch.zeros_like(x)
    expected.sum().backward()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # a kernel on another stream would find zeros
            found = layer(late.copy_(x), **masks)[0]
            found.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert torch.equal(found, expected)
