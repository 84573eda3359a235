"""The demo and the benchmark run from end to end. No figure of theirs is judged here."""

import json
import re
import subprocess
import sys

import pytest
import torch

import rnncells
from examples import language_model
from helpers.paths import ROOT


def python(*args):
    return subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_the_demo_trains_like_its_twin(tmp_path, device):
    text = tmp_path / "text saved on windows.txt"
    text.write_text("the café is open\r\n" * 50, encoding="utf-16")
    options = ["--steps", "40", *(["--cpu"] if device == "cpu" else [])]
    run = python("-m", "examples.language_model", str(text), *options)
    assert run.returncode == 0, run.stderr
    ours, twin = map(float, re.search(r"loss: (\S+) with .*, (\S+) with", run.stdout).groups())
    assert ours == pytest.approx(twin, abs=0.01) and ours < 2
    place = "back end: cpu" if device == "cpu" else f"device: {torch.cuda.get_device_name()}"
    assert place in run.stdout and "x as fast" in run.stdout and "café" in run.stdout


def test_the_demo_samples_in_one_fused_loop_what_a_python_loop_would():
    model, first = language_model.Model(rnncells.LSTM, 9), torch.tensor(3)
    with rnncells.use_backend("cpu"):  # this raises for a step that does not fuse
        written, _ = language_model.sample(model, first, 30)
    assert written == language_model.sample(model, first, 30, language_model.python_loop)[0]


def test_the_demos_clock_waits_for_a_card(monkeypatch):
    waited, card = [], torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
    assert language_model.clock(torch.device("cpu")) <= language_model.clock(card)
    assert waited == [card]


def test_the_demo_names_a_file_that_it_cannot_read():
    run = python("-m", "examples.language_model", "missing.txt")
    assert run.returncode == 1 and "cannot read missing.txt" in run.stderr


def test_the_benchmark_writes_a_table_a_chart_and_the_data(tmp_path):
    rows, stem = ["vad-step", "classifier-packed", "policy"], tmp_path / "cpu"
    run = python("-m", "bench.cpu", *rows, "--seconds", "0", "--output", str(stem))
    assert run.returncode == 0, run.stderr
    assert [
        row["name"] for row in json.loads(stem.with_suffix(".json").read_bytes())["rows"]
    ] == rows
    assert b"| policy |" in stem.with_suffix(".md").read_bytes()
    assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_the_self_test_passes():
    run = python("-m", "rnncells")
    assert run.returncode == 0, run.stderr
    assert re.search(r"LSTM +cpu +matches torch", run.stdout)
