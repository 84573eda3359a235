"""How near the large rows come to the processor's peak, and how memory grows with the input."""

import argparse
import ctypes
import functools
import multiprocessing
import re
import subprocess
import tempfile
from pathlib import Path

import torch

import rnncells
from bench import workloads
from bench.contest import Contest, verify
from bench.report import machine
from bench.timing import race

LARGE = [w for w in workloads.CPU if w.hidden >= 256 and w.batch > 1]
FLAGS = "-std=c++17 -O3 -march=native -ffp-contract=fast -fopenmp -fPIC -shared"


def peak_loop() -> functools.partial[float]:
    source = Path(rnncells.__file__).parent / "csrc/cpu/peak.cpp"
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        command = ["c++", *FLAGS.split(), "-DRNNCELLS_REAL=float", source, "-o", file.name]
        subprocess.run(command, check=True)
        loop = ctypes.CDLL(file.name).multiply_add
    loop.argtypes, loop.restype = (ctypes.c_int, ctypes.c_int64, ctypes.c_float), ctypes.c_double
    return functools.partial(loop, torch.get_num_threads(), 4_000_000, 0.5)


def shares_of_peak(seconds: float) -> None:
    """Only the products with weights count as work; training does each three times."""
    peak = peak_loop()
    print("\n| Workload | Peak, GFLOP/s | Inference | Training |\n|---|--:|--:|--:|")
    for w in LARGE:
        contest = Contest(w)
        infer, (train, twin) = torch.no_grad()(contest.ours()), contest.training()
        verify(train(), twin())
        times = race({"peak": peak, "infer": infer, "train": train}, seconds)
        best = peak() / times["peak"].median
        weights = sum(p.numel() for p in contest.module.parameters() if p.dim() == 2)
        work = 2 * weights * w.steps * w.batch / best
        shares = work / times["infer"].median, 3 * work / times["train"].median
        print(f"| {w.name} | {best / 1e6:.0f} | {shares[0]:.0%} | {shares[1]:.0%} |", flush=True)


def resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def peak_memory(library: str, steps: int, batch: int, trains: bool) -> float:
    """What a call adds to the process's resident memory at its height, in outputs' worth."""
    layer = {"rnncells": rnncells, "torch": torch.nn}[library].LSTM(128, 128, 4)
    x = torch.randn(steps, batch, 128)

    def call(x: torch.Tensor) -> None:
        with torch.set_grad_enabled(trains):
            y = layer(x)[0]
        if trains:
            y.backward(x)

    call(x[:2, :2])
    Path("/proc/self/clear_refs").write_text("5")  # forgets the height so far
    before = resident("VmRSS")
    call(x)
    return (resident("VmHWM") - before) / x.nbytes


def memory() -> None:
    print("\n| LSTM 128→128 x4 | Inference | torch | Training | torch |\n|---|--:|--:|--:|--:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for steps, batch in ((400, 32), (4000, 32), (400, 320)):
            cases = [(x, steps, batch, t) for t in (False, True) for x in ("rnncells", "torch")]
            found = " | ".join(f"{x:.1f}" for x in pool.starmap(peak_memory, cases, 1))
            print(f"| T={steps}, B={batch} | {found} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="per contender and row")
    seconds = parser.parse_args().seconds
    print(machine())
    shares_of_peak(seconds)
    memory()


if __name__ == "__main__":
    main()
