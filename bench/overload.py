"""How much slower a call gets when its threads cannot all have a core, beside torch. Linux only."""

import argparse
import contextlib
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from bench import workloads
from bench.contest import Contest

ROWS = ("denoise-step", "denoise", "forecast", "speaker")


class Load(NamedTuple):
    cores: int
    threads: int
    busy_loops: int = 0


def loads() -> dict[str, Load]:
    cores = torch.get_num_threads()
    return {
        "quiet": Load(cores, cores),
        "busy": Load(cores, cores, busy_loops=cores),
        "crowded": Load(cores, 4 * cores),
        "one-core": Load(1, 2),
    }


@contextlib.contextmanager
def under(load: Load) -> Iterator[None]:
    """Processes that start in this block inherit the load's cores, as under ``taskset``."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[: load.cores])
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(load.busy_loops)]
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
        for loop in loops:
            loop.kill()
            loop.wait()


def mean_time(call: Callable[[], object], seconds: float) -> float:
    """In milliseconds. A median would hide the few calls that lose a whole time slice."""
    call()
    count, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds:
        call()
        count += 1
    return spent / count * 1e3


def measure(rows: list[str], threads: int, seconds: float) -> list[list[float]]:
    """For each row, our time and torch's, in inference."""
    with torch.no_grad():
        torch.set_num_threads(1)
        contests = [Contest(w) for w in workloads.CPU if w.name in rows]
        torch.set_num_threads(threads)
        return [[mean_time(call, seconds) for call in (c.ours(), c.theirs())] for c in contests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help="rows of bench.cpu")
    parser.add_argument("--seconds", type=float, default=2, help="per contender, row and load")
    options = parser.parse_args()
    rows = [w.name for w in workloads.CPU if w.name in options.rows]
    if unknown := set(options.rows) - set(rows):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    print("| Load | Row | rnncells, ms | Slowdown | torch, ms | Slowdown |")
    print("|---|---|--:|--:|--:|--:|")
    quiet: list[list[float]] = []
    for name, load in loads().items():
        # A new process, since OpenMP counts its cores once.
        with under(load), multiprocessing.get_context("spawn").Pool(1) as pool:
            found = pool.apply(measure, (rows, load.threads, options.seconds))
        quiet = quiet or found
        for row, times, before in zip(rows, found, quiet, strict=True):
            cells = (f"{t:.3g} | {t / b:.1f}x" for t, b in zip(times, before, strict=True))
            print(f"| {name} | {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
