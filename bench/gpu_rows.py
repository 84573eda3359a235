"""The GPU benchmark's rows. As a script it checks or times one, for ``bench/gpu.py``."""

import argparse
import contextlib
import functools
import itertools
import json
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import rnncells
from bench import cpu, report
from bench.contest import Contest
from bench.gpu_report import DTYPES, MODES, Record, read, write
from bench.timing import race
from bench.workloads import CPU, Workload
from rnncells.backends.gpu import regimes

GPU = [
    *(workload for workload in CPU if workload.steps > 1),
    Workload("unmix", "LSTM", 512, 256, 3, 258, 16, bidirectional=True),
    Workload("segmentation", "LSTM", 60, 128, 4, 589, 32, bidirectional=True),
    Workload("dual-path", "LSTM", 128, 128, 1, 250, 520, bidirectional=True),
    Workload("cudnn-best", "LSTM", 768, 768, 1, 1024, 16),
    Workload("world-model", "WorldModelGRU", 512, 512, 1, 64, 16),
    Workload("speech", "LSTM", 1024, 1024, 2, 400, 64, bidirectional=True, mask="lengths"),
    Workload("speech-packed", "LSTM", 1024, 1024, 2, 400, 64, bidirectional=True, mask="packed"),
    Workload("rnnoise", "GRU", 384, 384, 3, 2000, 128),
]

FORCED = ("triton", "cuda")  # cuda goes last: after a fault in a kernel, every later call fails

# Of a tensor's error over its norm, against float32 without TF32; TF32 has float16's ten bits.
# On a row that amplifies rounding, twice torch's own error passes too.
TOLERANCE = {"float16": 5e-3, "bfloat16": 4e-2, "float32": 5e-3}


class WorldModelGRU(rnncells.Cell):
    """One product over ``[x, h]``, and one LayerNorm over all gates."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.inputs, self.hidden = inputs, hidden
        self.linear = nn.Linear(inputs + hidden, 3 * hidden, bias=False)
        self.norm = nn.LayerNorm(3 * hidden)

    def initial_state(self, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape[0], self.hidden)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return self._update(self.linear(torch.cat([x, h], 1)), h)

    def from_x(self, x: Tensor) -> Tensor:
        return x @ self.linear.weight[:, : self.inputs].t()

    def recur(self, from_x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return self._update(from_x.addmm(h, self.linear.weight[:, self.inputs :].t()), h)

    def _update(self, gates: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        reset, candidate, update = self.norm(gates).chunk(3, 1)
        h = torch.lerp(h, torch.tanh(reset.sigmoid() * candidate), torch.sigmoid(update - 1))
        return h, h


def tiny(w: Workload) -> Workload:
    sizes = {"inputs": 4, "hidden": 6, "layers": 1, "steps": 3, "batch": 2}
    return w._replace(**sizes, projection=min(w.projection, 3))


def contest_of(w: Workload, device: str, dtype: str) -> Contest:
    if w.kind != "WorldModelGRU":
        return Contest(w, device, getattr(torch, dtype))
    contest = Contest(w._replace(kind="GRU"), device, getattr(torch, dtype))  # for its input
    contest.workload, contest.peer = w, WorldModelGRU(w.inputs, w.hidden).to(contest.x)
    contest.module = rnncells.Recurrent(contest.peer)
    return contest


def results(contest: Contest, side: str, mode: str) -> list[Tensor]:
    """The output, and in training the gradients under a fixed upstream gradient."""
    forward, module = {
        "ours": (contest.ours(), contest.module),
        "theirs": (contest.theirs(), contest.peer),
    }[side]
    sources = [contest.x.requires_grad_(), *module.parameters()]
    with torch.set_grad_enabled(mode == "training"):
        output = forward()[0]
    if mode == "inference":
        return [output]
    torch.manual_seed(1)
    upstream = torch.randn(output.shape, device=output.device).bfloat16().to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, sources, upstream)]


def exact_results(contest: Contest) -> list[Tensor]:
    exact = contest_of(contest.workload, contest.x.device.type, "float32")
    exact.peer.load_state_dict(contest.peer.state_dict())
    exact.x.copy_(contest.x.detach())
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        return results(exact, "theirs", "training")
    finally:
        torch.backends.cudnn.allow_tf32 = before


def errors(found: list[Tensor], exact: list[Tensor]) -> Tensor:
    return torch.stack([(a - e).norm() / e.norm() for a, e in zip(found, exact, strict=False)])


@contextlib.contextmanager
def reporting(path: Path, record: Record) -> Iterator[Record]:
    """Saves the record, with the error if there is one, and goes on."""
    try:
        yield record
    except Exception as error:
        is_refusal = "back end cannot run this loop" in str(error)
        record["refused" if is_refusal else "failed"] = str(error).strip()[:300] or repr(error)
        if not is_refusal:
            traceback.print_exc()
    write(path, record)


def check(w: Workload, device: str, path: Path, backends: Sequence[str]) -> None:
    for backend, dtype in itertools.product(backends, DTYPES):
        prepare = functools.cache(functools.partial(_prepare, w, device, dtype))
        for mode in MODES:
            key = {"kind": "check", "row": w.name, "dtype": dtype, "mode": mode, "backend": backend}
            with reporting(path, key) as record:
                contest, *yardsticks = prepare()
                compare(record, functools.partial(results, contest, "ours", mode), *yardsticks)


def _prepare(w: Workload, device: str, dtype: str) -> tuple[Contest, list[Tensor], Tensor]:
    contest = contest_of(w, device, dtype)
    exact = exact_results(contest)
    return contest, exact, errors(results(contest, "theirs", "training"), exact)


def compare(
    record: Record, call: Callable[[], list[Tensor]], exact: list[Tensor], theirs: Tensor
) -> None:
    """Makes the call on the record's back end. ``theirs`` are torch's own errors."""
    start = time.perf_counter()
    with rnncells.use_backend(record["backend"]), regimes.collect_used() as used:
        ours = errors(call(), exact)
    record["error"], record["torch's error"] = ours.max().item(), theirs.max().item()
    record["first call, s"] = round(time.perf_counter() - start, 2)
    record["ran"] = sorted({f"{regime.backend} {regime.name}" for regime in used})
    limits = (2 * theirs[: len(ours)]).nan_to_num(0, 0).clamp(min=TOLERANCE[record["dtype"]])
    if not (ours <= limits).all():
        record["failed"] = f"errors of the output and gradients: {json.dumps(ours.tolist())}"


def measure(w: Workload, device: str, path: Path, backends: Sequence[str], seconds: float) -> None:
    for dtype, mode in itertools.product(DTYPES, MODES):
        key = {"kind": "time", "row": w.name, "shape": str(w), "dtype": dtype, "mode": mode}
        key["against cuDNN"] = w.is_stock and w.mask != "resets"
        with reporting(path, key) as record, torch.set_grad_enabled(mode == "training"):
            contest = contest_of(w, device, dtype)
            is_training = mode == "training"
            ours, theirs = contest.training() if is_training else (contest.ours(), contest.theirs())
            record |= times(key, ours, theirs, backends, path, device, seconds)


def times(
    key: Record,
    ours: Callable[[], Any],
    theirs: Callable[[], Any],
    backends: Sequence[str],
    path: Path,
    device: str,
    seconds: float,
) -> Record:
    """Of torch, and of each back end whose results for this row, dtype and mode were right."""
    right = {
        r["backend"]
        for r in read(path, "check")
        if all(r[name] == key[name] for name in ("row", "dtype", "mode"))
        and not {"failed", "refused"}.intersection(r)
    }
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    calls = {"torch": theirs}
    calls |= {name: functools.partial(_forced, name, ours) for name in backends if name in right}
    found = {"ms": race(calls, seconds, wait)}
    return found | {"host ms": {name: _host_time(call, wait) for name, call in calls.items()}}


def _forced(backend: str, call: Callable[[], Any]) -> None:
    with rnncells.use_backend(backend):
        call()


def _host_time(call: Callable[[], Any], wait: Callable[[], Any]) -> float:
    """Until the call returns. Where this is near the whole time, the card waits for the host."""
    start = time.perf_counter()
    call()
    elapsed = time.perf_counter() - start
    wait()
    return float(f"{elapsed * 1e3:.3g}")


def parse(rows: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "time", "auto", "cpu"])
    parser.add_argument("row", choices=rows)
    parser.add_argument("results", type=Path, help="the file of records to add to")
    parser.add_argument("--dry-run", action="store_true")
    args = parser.parse_args()
    args.backends = ["auto"] if args.action == "auto" else FORCED
    args.device, args.seconds = ("cpu", 0) if args.dry_run else ("cuda", 0.05)
    return args


def main() -> None:
    rows = {workload.name: workload for workload in (*CPU, *GPU)}
    args = parse(list(rows))
    workload = tiny(rows[args.row]) if args.dry_run else rows[args.row]
    device, backends, seconds = args.device, args.backends, args.seconds
    if args.action in ("check", "auto"):
        check(workload, device, args.results, backends)
    if args.action in ("time", "auto"):
        measure(workload, device, args.results, backends, seconds)
    if args.action == "cpu":
        row = cpu.measure(workload, 10 * seconds)
        write(args.results, {"kind": "cpu", "machine": report.machine(), **row})


if __name__ == "__main__":
    main()
