"""Layers and cells under Python's threads, too many of OpenMP's, and forks."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import rnncells
from helpers.isolated import isolated, linux_only
from helpers.support import assert_close, on_target, threads, train_once
from helpers.user_cells import Changeable, Custom

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore:.*fork")]


def results(layer, x, train=True):
    with torch.set_grad_enabled(train):
        return train_once(layer, x) if train else [layer(x)[0]]


def assert_right(found, *call):
    with on_target("reference"):
        assert_close(found, results(*call))


def share_from_the_first_call():
    warnings.simplefilter("error", UserWarning)  # a slow loop would warn
    sys.setswitchinterval(2e-4)
    layers = [
        rnncells.GRU(None, 40, 2, bidirectional=True),
        rnncells.Recurrent(rnncells.ResidualCell(rnncells.LSTMCell(None, 4))),
        rnncells.Recurrent(Changeable()),
    ]
    together = [[layer] * 8 for layer in layers]
    together.append([rnncells.LSTM(4, size) for size in range(1, 7)] + layers[-1:] * 2)
    for group in together:
        gate = threading.Barrier(len(group))

        def work(i, group=group, gate=gate):
            calls = [(group[i], torch.randn(5, 1 + i, 4), (i + k) % 2 == 0) for k in range(4)]
            gate.wait()
            return [(results(*call), *call) for call in calls]

        with ThreadPoolExecutor(len(group)) as pool:
            for done in list(pool.map(work, range(len(group)))):
                for found in done:
                    assert_right(*found)
    assert not is_in_torch_dispatch_mode()


def test_many_threads_from_the_first_call_on():
    isolated(share_from_the_first_call)


def test_a_thread_that_outlives_the_main_one():
    program = (
        "import threading, torch, rnncells\n"
        "def serve():\n"
        "    threading.main_thread().join()\n"
        "    print(*rnncells.GRU(4, 6)(torch.randn(3, 2, 4))[0].shape)\n"
        "threading.Thread(target=serve).start()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert done.stdout.split() == [b"3", b"2", b"6"], done.stderr.decode()


@pytest.mark.parametrize(("hidden", "batch"), [(400, 2), (24, 64)])  # by columns, and by rows
def test_more_threads_than_cores(hidden, batch):
    call = rnncells.LSTM(4, hidden), torch.randn(10, batch, 4)
    with threads(min(4 * os.cpu_count(), 64)):
        found = results(*call)
    with threads(1):
        assert_right(found, *call)


def assert_right_in_a_child(layer, x):
    def check():
        signal.alarm(120)
        with on_target("cpu"):
            found = results(layer, x)
            with threads(1):
                torch.testing.assert_close(results(layer, x), found, rtol=0, atol=0)
        assert_right(found, layer, x)

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0


def fork_after_training():
    call = rnncells.GRU(4, 200), torch.randn(10, 32, 4)  # torch too uses threads at this size
    results(*call)
    assert_right_in_a_child(*call)
    assert_right(results(*call), *call)
    dataset, layer = torch.randn(4, 10, 4), call[0].requires_grad_(False)
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size=2,
        num_workers=2,
        collate_fn=lambda rows: layer(torch.stack(rows, 1))[0],
        multiprocessing_context="fork",
        timeout=120,
    )
    assert_close(torch.cat(list(loader), 1), layer(dataset.transpose(0, 1))[0])


def test_children_and_data_loaders_after_the_parent_has_run():
    isolated(fork_after_training, threads=2)


OTHER = ThreadPoolExecutor(1)  # torch 2.11 may crash once a thread that compiled has ended


def fork_when(is_reached, layer):
    """Forks while another thread stands at a chosen frame of the layer's first call."""
    x, reached, forking = torch.randn(3, 2, 4), threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)

    def stall(frame, event, _):
        if not reached.is_set() and is_reached(frame):
            reached.set()
            forking.wait()
            time.sleep(0.1)

    OTHER.submit(sys.setprofile, stall)
    done = OTHER.submit(results, layer, x)
    assert reached.wait(120)
    assert_right_in_a_child(layer, x)
    done.result()


def fork_during_first_calls():
    def importing(name):
        assert name not in sys.modules
        return lambda frame: frame.f_globals.get("__name__") == name

    # Each of torch's operations takes a lock on its first use, which is not ours to guard.
    results(rnncells.GRU(4, 3), torch.randn(3, 2, 4))
    for name in [name for name in sys.modules if name.startswith("networkx")]:
        del sys.modules[name]
    fork_when(importing("networkx"), rnncells.GRU(4, 5))
    fork_when(lambda _: rnncells.compiler.ir.graph._nodes_lock.locked(), rnncells.GRU(4, 6))
    fork_when(importing("torch._dynamo"), rnncells.Recurrent(Changeable()))
    capturing = rnncells.Recurrent(Custom(lambda cell, y, h: y))
    fork_when(lambda frame: frame.f_code.co_name == "_backend", capturing)


def test_a_fork_while_another_thread_makes_a_first_call():
    isolated(fork_during_first_calls)


@pytest.mark.usefixtures("fresh_dynamo")
def test_another_threads_compiling_changes_nothing():
    cell, x = Changeable(), torch.randn(3, 2, 4)
    pool = ThreadPoolExecutor(1)

    def fused():
        with rnncells.use_backend("cpu"):
            return cell.unroll(x)

    # Dynamo guards on a thread's own settings, and a new capture would wait for the compilation.
    expected = pool.submit(fused).result()

    def backend(graph, inputs):
        torch.testing.assert_close(pool.submit(fused).result(60), expected, rtol=0, atol=0)
        return graph

    assert torch.compile(lambda y: y + 1, backend=backend, fullgraph=True)(x).shape == x.shape
    pool.shutdown()
