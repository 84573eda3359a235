"""The loops of ``loops.py`` beside the plain loop, and beside JAX where it is installed."""

import argparse
import importlib.util
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial

import numpy as np
import torch

import rnncells
from bench import loops, passes
from bench.report import machine
from bench.timing import race

MODES = ("Inference", "Training")
MEMORY = """
import torch, rnncells
from bench import loops, passes
# getrusage would start from the peak of the parent process.
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
passes.run(rnncells.scan, loops.CASES["{0}"](T=2, B=8, N=8), True)
start, case = peak(), loops.CASES["{0}"](T=2048, B=8, N=8)
values, gradients = passes.run(rnncells.scan, case, True)
print(peak() - start - sum(x.nbytes for x in (*case.inputs, *values, *gradients)) / 2**20)
"""


def verify(name: str) -> float:
    """Checks values and gradients in float64. Gives the seconds that the first call takes."""
    case = loops.CASES[name](torch.float64)
    start = time.perf_counter()
    with rnncells.use_backend("cpu"):  # it raises if the step does not fuse
        found = passes.run(rnncells.scan, case, case.trains, probe=True)
    seconds = time.perf_counter() - start
    expected = passes.run(passes.plain_loop, case, case.trains, probe=True)
    assert max(map(passes.error, found, expected)) < 1e-9, name
    return seconds


def jax_calls(name: str, case: loops.Case) -> list:
    if importlib.util.find_spec("jax") is None:
        return []
    from bench import loops_jax

    if name not in loops_jax.STEPS:
        return []
    calls = loops_jax.calls(name, case)
    values = [torch.from_numpy(np.array(y)) for y in calls[0]()]
    assert passes.error(values, passes.run(passes.plain_loop, case, False)[0]) < 1e-3, name
    return calls


def measure(name: str, seconds: float) -> list[dict[str, float]]:
    """For each mode, each contender's median in milliseconds."""
    case = loops.CASES[name]()
    peers, found = jax_calls(name, case), []
    for train in (False, True)[: 1 + case.trains]:
        contenders = {
            "rnncells": partial(passes.run, rnncells.scan, case, train),
            "loop": partial(passes.run, passes.plain_loop, case, train),
            **({"JAX": peers[train]} if peers else {}),
        }
        found.append({who: timing.median for who, timing in race(contenders, seconds).items()})
    return found


def wide_recurrence(seconds: float) -> None:
    a, b, h = torch.rand(512, 16, 2048), torch.randn(512, 16, 2048), torch.zeros(16, 2048)

    def step(x: tuple[torch.Tensor, ...], h: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (x[0] * h + x[1],) * 2

    calls = [partial(loop, step, (a, b), h) for loop in (rnncells.scan, passes.plain_loop)]
    assert passes.error(calls[0](), calls[1]()) < 1e-5
    names = ("rnncells", "loop", "product")
    times = race(dict(zip(names, [*calls, lambda: a * b], strict=True)), seconds)
    ours, loop, product = (timing.median for timing in times.values())
    print(f"h = a * h + b over {tuple(a.shape)}: {loop / ours:.2f}x its loop,", end=" ")
    print(f"{product / ours:.2f}x the speed of a * b, which moves as much memory")


def large_state_memory() -> None:
    for name in ("deltanet", "mlstm"):
        command = [sys.executable, "-c", MEMORY.format(name)]
        extra = float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
        print(f"{name}, 8 heads of 64x64, T=2048, B=8: {extra:.0f} MB beyond its own tensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default all: {', '.join(loops.CASES)}")
    parser.add_argument("--seconds", type=float, default=0.4, help="per contender, row and mode")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(loops.CASES):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    warnings.filterwarnings("error", "this step runs in a slow")
    passes.run(rnncells.scan, loops.CASES["hmm"](T=2, K=2), True)  # imports Dynamo
    columns = [text for mode in MODES for text in (f"{mode}, ms", "vs loop", "vs JAX")]
    print(f"{machine()}\n\n| Loop | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    ratios: dict[str, list[float]] = {"loop": [], "JAX": []}
    first_calls = []
    for name in options.rows or loops.CASES:
        first_calls.append(verify(name))
        cells = []
        for times in measure(name, options.seconds):
            cells.append(f"{times['rnncells']:.3g}")
            for peer, own in ratios.items():
                own += [times[peer] / times["rnncells"]] if peer in times else []
                cells.append(f"{own[-1]:.3g}x" if peer in times else "")
        print(f"| {name} | {' | '.join(cells + [''] * (len(columns) - len(cells)))} |", flush=True)
    print()
    for peer, own in ratios.items():
        if own:
            mean = statistics.geometric_mean(own)
            print(f"Against {peer}: geometric mean {mean:.2f}x, lowest {min(own):.2f}x")
    print(f"A first call takes at most {max(first_calls):.2f} s, once Dynamo is imported")
    if not options.rows:
        wide_recurrence(options.seconds)
        large_state_memory()


if __name__ == "__main__":
    main()
