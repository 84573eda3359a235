"""The CPU engine's own regimes: threads, packing, chunks, vector functions, and its guards."""

import itertools
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rnncells
from helpers.graphs import stock
from helpers.support import CPU_TARGETS, assert_close, check, evaluate, on_target, threads, twins
from rnncells.backends import cpu
from rnncells.backends.cpu import recycle
from rnncells.backends.cpu.lower import may_flush
from rnncells.backends.walk import Walk
from rnncells.compiler.ir.graph import Block, Graph, node
from rnncells.compiler.ir.operations import ELEMENTWISE
from rnncells.compiler.planning import plan
from rnncells.runtime import fused


@pytest.fixture(params=CPU_TARGETS)
def build(request):
    with on_target(request.param) as device:
        yield device


# Sizes at which threads split columns, rows or directions, with several passes, chunks and slabs.
@pytest.mark.parametrize(
    ("kind", "sizes", "steps", "batch", "options"),
    [
        ("lstm", (9, 290), 7, 3, {}),
        ("gru", (530, 555), 1, 5, {}),
        ("lstmp", (20, 600), 5, 13, {"proj_size": 277, "bidirectional": True}),
        ("tanh", (3, 1150), 40, 9, {}),
        ("gru", (7, 20, 2), 31, 150, {"bidirectional": True}),
        ("lstm", (33, 40), 300, 2, {}),
        ("lstm", (300, 403, 3), 1, 1, {}),  # one step: the threads exchange nothing within a level
        ("gru", (1400, 149, 2), 1, 70, {"bidirectional": True}),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_results_hold_for_every_size_and_thread_count(kind, sizes, steps, batch, options, masked):
    layer, _ = twins(kind, *sizes, **options)
    args, masks = (torch.randn(steps, batch, sizes[0]),), {}
    if masked:
        masks = {
            "lengths": torch.randint(steps + 1, (batch,)),
            "resets": torch.rand(steps, batch) < 0.1,
        }
    with rnncells.use_backend("reference"):
        expected = evaluate(layer, args, **masks)
    for name in CPU_TARGETS:
        for count in (1, 2, 3) if name == CPU_TARGETS[0] else (2,):
            with on_target(name) as device, threads(count):
                check(layer, args, expected, device, **masks)


# With 2 to 16 lanes, these widths leave each kind of rest, and fill a tile to its last number.
@pytest.mark.parametrize("hidden", [1, 3, 6, 12, 19, 24, 56])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_narrow_layers_in_each_form_of_their_program(hidden, dtype):
    has_norm = dtype == torch.float64  # a norm of a few numbers magnifies float32's rounding
    layer = rnncells.Recurrent(rnncells.LSTMCell(5, hidden, layer_norm=has_norm))
    for batch, lengths in [(1, None), (3, None), (70, None), (70, torch.randint(10, (70,)))]:
        args = (torch.randn(9, batch, 5),)
        with rnncells.use_backend("reference"):
            expected = evaluate(layer, args, lengths=lengths)
        for name in CPU_TARGETS:
            with on_target(name) as device:
                check(layer, args, expected, device, dtype, lengths=lengths)


@pytest.mark.parametrize("hidden", [3, 12, 20])
def test_int8_rows_without_padding_give_what_each_gives_alone(build, hidden):
    layer, x = rnncells.quantize(rnncells.LSTM(5, hidden)), torch.randn(1, 40, 5).expand(2, -1, -1)
    with torch.no_grad():
        alone = torch.cat([layer(row)[0] for row in x.split(1, 1)], 1)
        torch.testing.assert_close(layer(x)[0], alone)


@pytest.mark.parametrize(("hidden", "steps", "batch"), [(600, 1, 2), (600, 9, 4), (24, 50, 64)])
def test_the_same_call_gives_the_same_bits(hidden, steps, batch):
    layer, args = rnncells.LSTM(8, hidden), (torch.randn(steps, batch, 8),)
    with threads(2):
        first = evaluate(layer, args, dtype=torch.float32)
        layer(*args)  # an odd number of calls in between
        torch.testing.assert_close(
            evaluate(layer, args, dtype=torch.float32), first, rtol=0, atol=0
        )


@pytest.mark.parametrize("op", ELEMENTWISE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_elementwise_operations_over_their_whole_range(build, op, dtype):
    info, arity = torch.finfo(dtype), ELEMENTWISE[op].arity
    special = torch.tensor([0, 1, 2, 0.5, 88.5, 709.5, 1e30, torch.inf, torch.nan], dtype=dtype)
    sweep = torch.cat([torch.logspace(-30, 3, 300), torch.linspace(0, 20, 300)]).to(dtype)
    if op.endswith("_grad"):
        special, sweep = special[:2], torch.rand(50, dtype=dtype) * 0.9
    values = torch.cat([special, -special, sweep, -sweep])
    values = values if arity == 1 else torch.cat([special, -special, sweep[-280::40]])
    args = [x.reshape(1, 1, -1) for x in torch.meshgrid(*[values] * arity, indexing="ij")]
    width = args[0].numel()
    loads = [node("load", width, blocks=[Block(i)]) for i in range(arity)]
    graph = Graph((width,) * arity, (), (), (node(op, width, loads),), ())
    (actual,) = fused.run(fused.Loop(graph, Walk(1, 1), "cpu", "cpu"), args)
    expected = ELEMENTWISE[op].meaning(*[x.double() for x in args]).to(dtype)
    torch.testing.assert_close(
        actual, expected, rtol=6 * info.eps, atol=2 * info.tiny, equal_nan=True
    )


def test_denormals_are_flushed_only_inside_the_engine(build):
    with threads(2):
        rnncells.LSTM(8, 32)(torch.randn(50, 64, 8))
        assert (torch.full((200_000,), 1e-39) * 2 > 0).all()


@pytest.mark.parametrize("mode", ["LSTM", "GRU", "RNN_TANH"])
@pytest.mark.parametrize("resets", [False, True])
def test_the_stock_programs_flush_denormals(mode, resets):
    graph = plan.with_resets(stock(mode, 4), True) if resets else stock(mode, 4)
    wanted = (True, *[False] * resets, *[True] * len(graph.params))
    programs = [plan.inference(graph), plan.inference(graph, scaled=True)]
    for fed in itertools.product([False, True], repeat=1 + len(graph.states)):
        programs += plan.training(graph, wanted, fed)
    assert all(map(may_flush, programs))


def test_a_decayed_state_is_flushed(build):
    layer = rnncells.RNN(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight_hh_l0, 0.5)
    y, _ = layer(torch.zeros(140, 1, 1), torch.ones(1, 1, 1))
    assert y[120] > 0 == y[130]


def test_one_layer_in_many_threads():
    layer, xs = rnncells.LSTM(8, 300), torch.randn(8, 20, 2, 8)
    with threads(2), ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(layer, xs)), [layer(x) for x in xs])


@pytest.mark.skipif(platform.machine() == "aarch64", reason="there torch's own GRU aborts on this")
def test_fewer_threads_than_were_asked_for():
    program = (
        "import torch, rnncells\n"
        "torch.set_num_threads(4)\n"
        "layer, x = rnncells.GRU(8, 500), torch.randn(20, 3, 8)\n"
        "y = layer(x)[0]\n"
        "torch.set_num_threads(1)\n"
        "torch.testing.assert_close(y, torch.nn.GRU.forward(layer, x)[0])"
    )
    environment = os.environ | {"OMP_THREAD_LIMIT": "3"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=120)


def test_python_may_exit_while_a_daemon_thread_is_in_the_engine():
    program = (
        "import threading, time, torch, rnncells\n"
        "layer, x = rnncells.GRU(8, 256).requires_grad_(False), torch.randn(1000, 8, 8)\n"
        "kept = [layer(x)]\n"
        "def serve():\n"
        "    while True:\n"
        "        kept.append(layer(x))\n"  # torch's own code aborts if the thread ends in a release
        "threading.Thread(target=serve, daemon=True).start()\n"
        "time.sleep(0.05)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_without_the_engine_the_layers_work_and_say_so_once(monkeypatch):
    ours, theirs = twins("lstm", 4, 6)
    x = torch.randn(3, 2, 4)
    monkeypatch.setattr(cpu, "builds", lambda: ("missing",))
    cpu.engine.cache_clear()
    try:
        with pytest.warns(UserWarning, match="without its CPU engine") as caught:
            assert_close([ours(x), ours.requires_grad_(False)(x)], [theirs(x), theirs(x)])
        assert len(caught) == 1
        with rnncells.use_backend("cpu"), pytest.raises(RuntimeError, match="was not built"):
            ours(x)
    finally:
        cpu.engine.cache_clear()


def test_a_missing_build_gives_way_to_the_next(monkeypatch):
    last = cpu.builds()[-1]
    monkeypatch.setattr(cpu, "builds", lambda: ("missing", last))
    assert cpu.engine.__wrapped__() is cpu.load(last)


def test_recycled_memory_is_lent_to_one_tensor_at_a_time():
    like = torch.empty(0)
    first = recycle.empty((300, 1000), like)
    address, view = first.data_ptr(), first[5]
    del first
    assert recycle.empty((300, 1000), like).data_ptr() != address
    del view
    assert recycle.empty((290, 1000), like).data_ptr() == address


@pytest.mark.parametrize(("kind", "outputs"), [("lstm", 6), ("gru", 5), ("tanh", 2)])
def test_how_much_is_kept_for_backward(kind, outputs):
    layer, x = twins(kind, 4, 6)[0], torch.randn(50, 3, 4)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y, _ = layer(x)
    own = [t for t in kept if len(t) == 50 and t.data_ptr() != x.data_ptr()]
    assert sum(t.numel() for t in own) == outputs * y.numel()
