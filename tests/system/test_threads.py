"""Layers and cells under Python's threads, too many of OpenMP's, and forks."""

import faulthandler
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import rnncells
from helpers.isolated import isolated, linux_only
from helpers.paths import PACKAGE
from helpers.support import assert_close, on_target, threads, train_once
from helpers.user_cells import Changeable, Custom
from rnncells.compat import dynamo, forks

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
        faulthandler.dump_traceback_later(120, exit=True, file=log)
        sys.stderr = log  # where multiprocessing prints an exception
        with on_target("cpu"):
            found = results(layer, x)
            with threads(1):
                torch.testing.assert_close(results(layer, x), found, rtol=0, atol=0)
        assert_right(found, layer, x)

    with tempfile.TemporaryFile("w+") as log:
        child = multiprocessing.get_context("fork").Process(target=check)
        child.start()
        child.join()
        log.seek(0)
        assert child.exitcode == 0, f"the child ended with {child.exitcode}:\n{log.read()}"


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
GATE_FILES = (forks.__file__, threading.__file__)


def fork_when(is_reached, layer, work=results):
    """Forks while another thread stands at a chosen frame of the layer's first call.

    That thread goes on only as far as it must for the fork to happen. Any further, and it might be
    caught in the first use of one of torch's operations, which takes a lock that is not ours.
    """
    x = torch.randn(3, 2, 4)
    reached, forking, forked = threading.Event(), threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set, after_in_parent=forked.set)

    def stall(frame, event, _):
        if not reached.is_set() and is_reached(frame):
            reached.set()
            forking.wait()
            time.sleep(0.1)  # a fork that does not wait would happen now
        if reached.is_set() and not forks._busy and frame.f_code.co_filename not in GATE_FILES:
            forked.wait()
            sys.setprofile(None)

    OTHER.submit(sys.setprofile, stall)
    done = OTHER.submit(work, layer, x)
    assert reached.wait(120)
    assert_right_in_a_child(layer, x)
    done.result()


def fork_during_first_calls():
    def importing(name):
        assert name not in sys.modules
        return lambda frame: frame.f_globals.get("__name__") == name

    def running(name):
        return lambda frame: (
            frame.f_code.co_name == name and str(PACKAGE) in frame.f_code.co_filename
        )

    fork_when(lambda frame: frame.f_code.co_name == "create_module", rnncells.GRU(4, 3))  # engine
    for name in [name for name in sys.modules if name.startswith("networkx")]:
        del sys.modules[name]
    fork_when(importing("networkx"), rnncells.GRU(4, 5))
    fork_when(lambda _: rnncells.compiler.ir.graph._nodes_lock.locked(), rnncells.GRU(4, 6))
    users = rnncells.Recurrent(Changeable())
    fork_when(importing("torch._dynamo"), users, lambda *_: dynamo.obstacle())
    fork_when(running("_start"), users)  # it goes on to use filelock, which has a fork handler too
    fork_when(running("values"), rnncells.Recurrent(Custom(lambda cell, y, h: -y)))  # the prologue
    fork_when(running("_backend"), rnncells.Recurrent(Custom(lambda cell, y, h: y)))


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
