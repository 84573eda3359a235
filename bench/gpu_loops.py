"""The GPU benchmark's rows whose steps are shaped. As a script it is like ``bench/gpu_rows.py``."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

import rnncells
from bench import loops, passes
from bench.gpu_report import MODES
from bench.gpu_rows import compare, errors, parse, reporting, times

# Each with its sizes for a dry run. The last has weights that no block can hold.
LOOPS = {
    "mlstm": {"N": 2, "D": 4},
    "deltanet": {"N": 2, "D": 4},
    "mamba": {"D": 6, "N": 4},
    "crf_forward": {"K": 3},
    "kalman": {},
    "bahdanau": {"S": 4, "E": 3, "H": 2},
}


def case_of(name: str, device: str, is_tiny: bool) -> loops.Case:
    sizes = {"T": 3, "B": 2} | LOOPS[name] if is_tiny else {}
    return passes.on_device(loops.CASES[name](**sizes), device)


def results(loop: Callable[..., Any], case: loops.Case, mode: str) -> list[Tensor]:
    values, gradients = passes.run(loop, case, mode == "training", probe=True)
    return [*values, *gradients]


def check(name: str, case: loops.Case, path: Path, backends: Sequence[str]) -> None:
    exact = results(passes.plain_loop, case, "training")
    for backend, mode in itertools.product(backends, MODES):
        key = {"kind": "check", "row": name, "dtype": "float32", "mode": mode, "backend": backend}
        with reporting(path, key) as record:
            ours = functools.partial(results, rnncells.scan, case, mode)
            compare(record, ours, exact, errors(exact, exact))


def measure(
    name: str, case: loops.Case, path: Path, backends: Sequence[str], seconds: float
) -> None:
    device = next(case.module.parameters()).device.type
    for mode in MODES:
        key = {"kind": "time", "row": name, "dtype": "float32", "mode": mode}
        with reporting(path, key | {"against cuDNN": False}) as record:
            ours, theirs = (
                functools.partial(passes.run, loop, case, mode == "training")
                for loop in (rnncells.scan, passes.plain_loop)
            )
            record |= times(key, ours, theirs, backends, path, device, seconds)


def main() -> None:
    args = parse(list(LOOPS))
    case = case_of(args.row, args.device, args.dry_run)
    if args.action in ("check", "auto"):
        check(args.row, case, args.results, args.backends)
    if args.action in ("time", "auto"):
        measure(args.row, case, args.results, args.backends, args.seconds)


if __name__ == "__main__":
    main()
