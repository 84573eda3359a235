"""Checks and times the GPU back ends, then "auto", then the CPU rows, with no network.

Each part is a process with a time limit, and results are saved as they come, so a fault or a hang
loses only that part. Forced back ends are checked side by side. All else runs one part at a time,
since it takes timings, as "auto" does in its first call.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from bench.gpu_loops import LOOPS
from bench.gpu_report import Report, write
from bench.gpu_rows import GPU
from bench.workloads import CPU
from rnncells.backends import cpu
from rnncells.runtime.admission import standings, store

ROOT = Path(__file__).parents[1]
ROWS = [*(workload.name for workload in GPU), *LOOPS]
CHECKING_SHARE = 0.45  # of the first stage's time
TIMING_LIMIT, AUTO_LIMIT = 40, 120  # seconds for one row; "auto" has trials to wait for

CELL_TESTS = ("runtime/test_masks", "cells/test_cells", "system/test_gallery")
# For each back end, a test file and the -k of each process. The simplest kernels go first.
PARITY = {
    "cuda": [
        ("backends/test_cuda", "single"),
        ("backends/test_cuda", "cluster"),
        ("backends/test_cuda", "cooperative"),
        ("backends/test_cuda", "not (single or cluster or cooperative or long_runs)"),
        ("backends/test_cuda", "long_runs"),
        ("backends/test_gpu_shaped", "cuda"),
        *((name, "cuda") for name in ("nn/test_layers", *CELL_TESTS)),
    ],
    "triton": [
        ("backends/test_triton", "resident"),
        ("backends/test_triton", "stepped"),
        ("backends/test_triton", "not (resident or stepped)"),
        ("backends/test_triton_flags", ""),
        ("backends/test_gpu_shaped", "not cuda"),
        ("nn/test_layers", "triton and matches_torch"),
        ("nn/test_layers", "triton and not matches_torch"),
        *((name, "triton") for name in CELL_TESTS),
    ],
    "auto": [("nn/test_cudnn_route", "")],
}
DRY_PARITY = {"triton": [("nn/test_layers", "triton and known_value")]}


class Part(NamedTuple):
    name: str
    arguments: list[str]  # for Python
    threads: int = 2


class Runner:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.results, self.log, self.report = (
            folder / name for name in ("results.jsonl", "log.txt", "report.md")
        )
        self.results.write_text("")
        self.log.write_text("")
        self._lock = threading.Lock()

    def run(self, part: Part, deadline: float) -> None:
        start = time.monotonic()
        outcome, output = _execute(part, deadline - start)
        seconds, last = round(time.monotonic() - start), output.strip().rpartition("\n")[2][-200:]
        record = {"kind": "part", "name": part.name, "outcome": outcome}
        with self._lock:
            write(self.results, record | {"seconds": seconds, "last line": last})
            with self.log.open("a") as log:
                log.write(f"==== {part.name}: {outcome}\n{output[-100_000:]}\n")
            self.report.write_text(str(Report(self.results)))
            print(f"{part.name}: {outcome}, {seconds} s", flush=True)


def _execute(part: Part, seconds: float) -> tuple[str, str]:
    if seconds <= 0:
        return "not started, for lack of time", ""
    with subprocess.Popen(
        [sys.executable, "-u", *part.arguments],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": str(part.threads)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
            return "failed" if process.returncode else "passed", output
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            return "out of time", process.communicate(timeout=3)[0]
        process.kill()
        return "out of time", process.communicate()[0]


def parity_parts(table: dict[str, list[tuple[str, str]]]) -> list[Part]:
    pytest = ["-m", "pytest", "-v", "--tb=short", "--maxfail=8", "-p", "no:cacheprovider"]
    return [
        Part(f"{name}.py -k '{k}'", [*pytest, f"tests/{name}.py", "-k", k])
        for selections in table.values()
        for name, k in selections
    ]


def machine(is_dry: bool) -> str:
    versions = [f"torch {torch.__version__}", f"cuDNN {torch.backends.cudnn.version()}"]
    for name in ("triton", "cuda-bindings"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    card = "A dry run on the CPU: no figure counts" if is_dry else torch.cuda.get_device_name()
    return ", ".join([card, *versions])


def on_row(args: argparse.Namespace, runner: Runner, action: str, row: str) -> Part:
    given = [action, row, str(runner.results), *["--dry-run"] * args.dry_run]
    module = "bench.gpu_loops" if row in LOOPS else "bench.gpu_rows"
    return Part(f"{action} {row}", ["-m", module, *given])


def row_deadline(args: argparse.Namespace, seconds: float, end: float) -> float:
    """A dry run interprets its kernels, so limits that are meant for a card do not apply."""
    return end if args.dry_run else min(end, time.monotonic() + seconds)


def forced(args: argparse.Namespace, runner: Runner, end: float) -> None:
    rows = [name for name in ROWS if name in args.rows]
    parity = [] if args.no_parity else parity_parts(DRY_PARITY if args.dry_run else PARITY)
    deadline = end - (1 - CHECKING_SHARE) * args.seconds
    with ThreadPoolExecutor(args.jobs) as tests, ThreadPoolExecutor(-(-args.jobs // 2)) as checks:
        # In two queues, so that slow tests cannot keep the rows from being checked.
        running = [tests.submit(runner.run, part, deadline) for part in parity]
        for row in rows:
            running.append(checks.submit(runner.run, on_row(args, runner, "check", row), deadline))
    for future in running:
        future.result()
    for row in rows:
        runner.run(on_row(args, runner, "time", row), row_deadline(args, TIMING_LIMIT, end))


def auto(args: argparse.Namespace, runner: Runner, end: float) -> None:
    for row in [name for name in ROWS if name in args.rows]:
        runner.run(on_row(args, runner, "auto", row), row_deadline(args, AUTO_LIMIT, end))
    if not args.dry_run:
        table = standings.table(store.read_all(torch.device("cuda", 0)))
        write(runner.results, {"kind": "verdicts", "text": table})


def on_all_cores(args: argparse.Namespace, runner: Runner, end: float) -> None:
    cores = 1 if args.dry_run else len(os.sched_getaffinity(0))
    if not cpu.engine():
        runner.run(Part("build the CPU engine", ["setup.py", "build_ext", "--inplace"]), end)
    for row in [w.name for w in CPU if w.name in args.rows]:
        part = on_row(args, runner, "cpu", row)._replace(threads=cores)
        runner.run(part, row_deadline(args, TIMING_LIMIT, end))


STAGES = {"forced": forced, "auto": auto, "cpu": on_all_cores}


def parse() -> argparse.Namespace:
    names = list(dict.fromkeys([*ROWS, *(workload.name for workload in CPU)]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT") or "build/gpu-check")
    parser.add_argument("--rows", nargs="*", choices=names, default=names, metavar="ROW")
    parser.add_argument("--stages", nargs="*", choices=STAGES, default=list(STAGES))
    parser.add_argument("--no-parity", action="store_true")
    parser.add_argument("--seconds", type=float, default=450, help="for each stage")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, on the CPU")
    args = parser.parse_args()
    if not args.dry_run and not torch.cuda.is_available():
        parser.error("torch finds no CUDA card; --dry-run needs none")
    return args


def main() -> int:
    args = parse()
    runner = Runner(args.out.resolve())
    write(runner.results, {"kind": "machine", "text": machine(args.dry_run)})
    if args.dry_run:
        os.environ["TRITON_INTERPRET"] = "1"
    for stage in args.stages:
        STAGES[stage](args, runner, time.monotonic() + args.seconds)
    report = Report(runner.results)
    runner.report.write_text(str(report))
    print(f"\nSaved in {args.out}\n\n{report}")
    return int(any(report.problems()))


if __name__ == "__main__":
    sys.exit(main())
