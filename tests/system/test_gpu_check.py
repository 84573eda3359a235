"""``make gpu-check``, with no card: a dry run, its time limits, and its verdicts."""

import select
import subprocess
import sys
import types

import pytest
import torch

from bench import gpu, gpu_loops, gpu_rows
from bench.gpu_report import BACKENDS, Report, read, write

pytest.importorskip("triton")


def test_a_dry_run_checks_and_times_a_row(tmp_path):
    arguments = f"ARGS=--dry-run --rows elman --jobs 1 --seconds 1000 --out {tmp_path}"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", arguments]
    done = subprocess.run(command, cwd=gpu.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    report = (tmp_path / "report.md").read_text()
    assert report in done.stdout and "1 passed" in (tmp_path / "log.txt").read_text()
    *rows, on_cpu = [line for line in report.splitlines() if line.startswith("| elman")]
    assert report.index("## CPU rows") < report.index(on_cpu)
    assert len(rows) == 6 and all("x triton resident" in row and "refused" in row for row in rows)
    assert "- auto against cuDNN, float32, training: " in report


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("name", ["tagger-packed", "policy", "world-model"])
def test_rows_are_checked_against_torch(tmp_path, monkeypatch, name):
    monkeypatch.setattr(gpu_rows, "DTYPES", ["float16"])
    (workload,) = [gpu_rows.tiny(w) for w in gpu_rows.GPU if w.name == name]
    gpu_rows.check(workload, "cpu", tmp_path / "results", BACKENDS)
    records = read(tmp_path / "results", "check")
    assert [0 < r.get("error", 1) < 5e-3 for r in records] == [True] * 4 + [False] * 2
    assert not any("failed" in record for record in records)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_a_shaped_row_is_checked_and_timed(tmp_path):
    case, path = gpu_loops.case_of("crf_forward", "cpu", is_tiny=True), tmp_path / "results"
    gpu_loops.check("crf_forward", case, path, gpu_rows.FORCED)
    gpu_loops.measure("crf_forward", case, path, gpu_rows.FORCED, 0)
    rows = [line for line in Report(path).table() if line.startswith("| crf_forward")]
    assert len(rows) == 2 and all("x triton per-row" in row and "refused" in row for row in rows)


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_result_is_never_timed(tmp_path, monkeypatch, factor):
    ours = gpu_rows.Contest.ours
    monkeypatch.setattr(gpu_rows.Contest, "ours", lambda c: lambda: [ours(c)()[0] * factor])
    workload, path = gpu_rows.tiny(gpu_rows.GPU[0]), tmp_path / "results"
    gpu_rows.check(workload, "cpu", path, ["auto"])
    gpu_rows.measure(workload, "cpu", path, ["auto"], 0)
    assert [list(record["ms"]) for record in read(path, "time")] == [["torch"]] * 6
    assert "on auto, first of 6" in str(Report(path))


def test_a_hang_or_a_crash_loses_only_its_own_part(tmp_path, monkeypatch):
    class Started(subprocess.Popen):
        def __enter__(self):
            select.select([self.stdout], [], [])  # its time counts from its first output
            return self

    monkeypatch.setattr(subprocess, "Popen", Started)
    monkeypatch.setattr(gpu, "time", types.SimpleNamespace(monotonic=lambda: 0))
    runner = gpu.Runner(tmp_path)
    hang = "import signal; signal.signal(2, signal.SIG_IGN); print('so far'); signal.pause()"
    for code, seconds in [(hang, 0.1), ("1 / 0", 60), ("pass", 60), ("pass", 0)]:
        runner.run(gpu.Part(code, ["-c", code]), seconds)
    outcomes = [part["outcome"] for part in read(runner.results, "part")]
    assert outcomes == ["out of time", "failed", "passed", "not started, for lack of time"]
    assert "\nso far\n" in runner.log.read_text()
    assert "ZeroDivisionError" in runner.report.read_text()


def test_every_parity_part_names_a_file():
    assert all((gpu.ROOT / p.arguments[-3]).exists() for p in gpu.parity_parts(gpu.PARITY))


@pytest.mark.parametrize(
    ("first", "second", "outcome"), [(5, 1, "meets"), (9, 0.9, "MISSES"), (2, 1.5, "MISSES")]
)
def test_auto_meets_its_target_only_if_fast_on_the_whole_and_never_slow(
    tmp_path, first, second, outcome
):
    path = tmp_path / "results"
    for row, speedup in (("a", first), ("b", second)):
        case = {"kind": "time", "row": row, "dtype": "float16", "mode": "training"}
        for name, torchs in (("auto", speedup), ("cuda", 100)):  # each has its own torch
            times = {"torch": [torchs] * 3, name: [1] * 3}
            write(path, case | {"ms": times, "against cuDNN": True})
    auto, cuda = Report(path).means()
    assert auto.endswith(f"worst {second:.2f}x; {outcome} the target")
    assert cuda == "- cuda against cuDNN, float16, training: 100.00x over 2, worst 100.00x"
