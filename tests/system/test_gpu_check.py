"""``make gpu-check``, with no card: a dry run, its time limits, and its verdicts."""

import itertools
import subprocess
import sys
import time

import pytest
import torch

from bench import gpu, gpu_rows
from bench.gpu_report import DTYPES, MODES, Report, read, write

pytest.importorskip("triton")


def test_a_dry_run_checks_and_times_a_row(tmp_path):
    arguments = f"ARGS=--dry-run --rows elman --jobs 1 --out {tmp_path}"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", arguments]
    done = subprocess.run(command, cwd=gpu.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    report = (tmp_path / "report.md").read_text()
    assert report in done.stdout and "1 passed" in (tmp_path / "log.txt").read_text()
    rows = [line for line in report.splitlines() if line.startswith("| elman")]
    assert len(rows) == 6 and all("x triton resident" in row and "refused" in row for row in rows)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("name", ["tagger-packed", "policy", "world-model"])
def test_rows_are_checked_against_torch(tmp_path, monkeypatch, name):
    monkeypatch.setattr(gpu_rows, "DTYPES", ["float16"])
    (workload,) = [gpu_rows.tiny(w) for w in gpu_rows.GPU if w.name == name]
    gpu_rows.check(workload, "cpu", tmp_path / "results")
    records = read(tmp_path / "results", "check")
    assert [0 < r.get("error", 1) < 5e-3 for r in records] == [True] * 4 + [False] * 2
    assert not any("failed" in record for record in records)


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_result_is_never_timed(tmp_path, monkeypatch, factor):
    ours = gpu_rows.Contest.ours
    monkeypatch.setattr(gpu_rows.Contest, "ours", lambda c: lambda: [ours(c)()[0] * factor])
    monkeypatch.setattr(gpu_rows, "BACKENDS", ["auto"])
    workload, path = gpu_rows.tiny(gpu_rows.GPU[0]), tmp_path / "results"
    gpu_rows.check(workload, "cpu", path)
    gpu_rows.measure(workload, "cpu", path, 0)
    assert [list(record["ms"]) for record in read(path, "time")] == [["torch"]] * 6
    assert "on auto, first of 6" in str(Report(path))


def test_a_hang_or_a_crash_loses_only_its_own_part(tmp_path):
    runner = gpu.Runner(tmp_path)
    hang = "import signal; signal.signal(2, signal.SIG_IGN); print('so far'); signal.pause()"
    for code, seconds in [(hang, 2), ("1 / 0", 60), ("pass", 60), ("pass", 0)]:
        runner.run(gpu.Part(code, ["-c", code]), time.monotonic() + seconds)
    outcomes = [part["outcome"] for part in read(runner.results, "part")]
    assert outcomes == ["out of time", "failed", "passed", "not started, for lack of time"]
    assert "\nso far\n" in runner.log.read_text()
    assert "ZeroDivisionError" in runner.report.read_text()


def test_every_parity_part_names_a_file():
    assert all((gpu.ROOT / p.arguments[-3]).exists() for p in gpu.parity_parts(gpu.PARITY))


@pytest.mark.parametrize(
    ("parity", "slowest", "verdict"),
    [
        ("passed", 1.0, "YES"),
        ("passed", 1.1, "no (1."),
        ("passed", None, "no, since not every row"),
        ("out of time", 1.0, "no, since its back end"),
    ],
)
def test_a_regime_wins_only_if_right_and_never_slow(tmp_path, parity, slowest, verdict):
    path = tmp_path / "results"
    write(path, {"kind": "part", "name": "", "backend": "cuda", "outcome": parity, "last line": ""})
    for (row, ms), dtype, mode in itertools.product([("a", 0.5), ("b", slowest)], DTYPES, MODES):
        case = {"row": row, "dtype": dtype, "mode": mode}
        write(path, case | {"kind": "check", "backend": "cuda", "ran": ["cuda cooperative"]})
        if ms:
            times = {"ms": {"torch": [1] * 3, "cuda": [ms] * 3}, "against cuDNN": True}
            write(path, case | times | {"kind": "time"})
    half, tf32 = Report(path).verdicts()
    assert half.startswith(f"- cuda cooperative, half: {verdict}") and f"tf32: {verdict}" in tf32
