"""Runs a function in a process of its own, where it may crash, hang, fork or run out of memory."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc, fork and rlimits")


def isolated(function, *args, seconds=300, threads=1):
    """Its result, from a process in which rnncells has not run. A death or a hang raises."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "networkx", "pytest", "hypothesis"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_run, function, args, seconds, threads).result()


def _run(function, args, seconds, threads):
    signal.alarm(seconds)
    gc.freeze()  # or each collection walks all of torch's objects, and copies their shared pages
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    return function(*args)


def memory():
    """This process's address space and resident memory, in bytes."""
    pages = Path("/proc/self/statm").read_text().split()[:2]
    return [int(count) * os.sysconf("SC_PAGE_SIZE") for count in pages]


@contextlib.contextmanager
def spare_memory(size):
    """Allocations fail once the address space has grown by so many bytes."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory()[0] + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
