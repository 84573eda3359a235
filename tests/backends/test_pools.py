"""The engine on pools that do not give each task a thread: it must end, and give the same bits."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import rnncells
from helpers.graphs import stock
from helpers.literature import as_numbers, case, divided, found, plain_call
from helpers.support import threads, train_once
from rnncells.backends import cpu
from rnncells.backends.cpu import machine
from rnncells.compiler.planning import plan

Index = ctypes.c_int64
Task = ctypes.CFUNCTYPE(None, Index, Index, ctypes.c_void_p)
Pool = ctypes.CFUNCTYPE(ctypes.c_int32, Index, Index, Index, Task, ctypes.c_void_p)


def one_thread(count, run):
    run(0, count)


def queue(count, run):
    for i in range(count):
        run(i, i + 1)


def queue_from_its_end(count, run):
    for i in reversed(range(count)):
        run(i, i + 1)


def two_threads(count, run):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, (0, count // 2), (count // 2, count)))


def broken(count, run):
    return 1


@contextlib.contextmanager
def on_pool(deal):
    """Gives a list with the number of tasks in each call that reaches the pool."""
    counts, build = [], cpu.engine().__spec__.name.rpartition("_")[2]

    @Pool
    def parallel_for(begin, end, grain, task, context):
        counts.append(end)
        return deal(end, lambda first, last: task(first, last, context)) or 0

    address = ctypes.cast(parallel_for, ctypes.c_void_p).value
    try:
        with (
            mock.patch.object(machine, "pool", lambda: (address, 64)),
            # Loading makes the engine forget that this pool is slow, or it would do without.
            mock.patch.object(cpu, "engine", lambda: cpu.load(build)),
        ):
            yield counts
    finally:
        cpu.load(build)


def layer_call(hidden, steps, batch):
    layer, x = rnncells.LSTM(8, hidden, 2), torch.randn(steps, batch, 8)

    def call():
        with threads(4), rnncells.use_backend("cpu"):
            return train_once(layer, x)

    return call


def shaped_call(parts, members):
    c = case("bahdanau")

    def call():
        with divided(False, parts, members, 3, 2), rnncells.use_backend("cpu"):
            return as_numbers(found(c, plain_call(c)))

    return call


CALLS = {
    "columns": lambda: layer_call(400, 6, 1),
    "levels": lambda: layer_call(16, 400, 2),
    "rows": lambda: layer_call(16, 40, 64),
    "shaped teams": lambda: shaped_call(2, 2),
    "shaped rows": lambda: shaped_call(3, 1),
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]()


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_any_pool_gives_the_same_bits(call):
    expected = call()
    for deal in (one_thread, queue, queue_from_its_end, two_threads, broken):
        with on_pool(deal) as counts:
            assert_same_bits(call(), expected)
        assert max(counts) > 2


def test_a_team_after_a_wavefront_that_one_thread_ran():
    layer, x = rnncells.LSTM(128, 128, 3), torch.randn(100, 1, 128)
    program = cpu.lowered(plan.inference(stock("LSTM", 128)))
    assert cpu.engine().divide((program,) * 3, (100, 1, 1, 2)) == [(2, 1, 1, 1), (1, 1, 1, 2)]
    with threads(2), torch.no_grad():
        expected = layer(x)
        with on_pool(one_thread):
            assert_same_bits(layer(x), expected)


def test_a_call_from_inside_torchs_pool(call):
    expected, nested = call(), []
    task = Task(lambda begin, end, context: begin or nested.append(call()))
    with threads(4):
        assert Pool(machine.pool()[0])(0, 2, 1, task, None) == 0
    assert_same_bits(nested, [expected])


def test_tasks_take_the_callers_treatment_of_denormals():
    x = torch.full((300, 64, 32), 1e-40)

    def call():
        with threads(2), rnncells.use_backend("cpu"):
            return rnncells.scan(lambda y, h: (y / h, h), x, torch.full((64, 32), 1e-10))[0]

    assert (call() > 0).all()
    flushes = torch.set_flush_denormal(True)
    try:
        flushed = call()
    finally:
        torch.set_flush_denormal(False)
    assert (flushed == 0).all() or not flushes
