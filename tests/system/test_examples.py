"""The examples run briefly, and start to learn."""

import re
import runpy
import sys

import pytest

from helpers.launch import torchrun
from helpers.paths import ROOT
from helpers.support import threads

EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.filterwarnings("error:this step runs in a slow")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example; gives the numbers that ``pattern`` finds in its output."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, steps, pattern, plot=tmp_path / "plot.png"):
        monkeypatch.setattr(sys, "argv", [name, "--steps", str(steps), "--plot", str(plot)])
        with threads(1):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert plot.read_bytes().startswith(b"\x89PNG")
        return map(float, re.search(pattern, capsys.readouterr().out, re.S).groups())

    return run


def test_recurrent_ppo(run):
    first, last = run("recurrent_ppo.py", 8, r"return: (\d+) at first, (\d+)")
    assert last > 1.3 * first


def test_seq2seq(run):
    (right,) = run("seq2seq.py", 50, r"exactly: (\d+) of 500")
    assert right > 25


def test_conv_lstm(run):
    error, still = run("conv_lstm.py", 20, r"error: (\S+);.* gives (\S+)")
    assert error < still


@pytest.mark.filterwarnings("ignore")
def test_streaming(run):
    difference, error, noise = run("streaming.py", 60, r"by (\S+)\n.*error: (\S+), from (\S+)")
    assert difference < 2e-5 and error < noise / 2


def test_bad_options_are_refused_before_training(run, tmp_path, capsys):
    for steps, plot, message in [(0, "a.png", "at least 1"), (1, "none/a.png", "that exists")]:
        with pytest.raises(SystemExit):
            run("seq2seq.py", steps, "", tmp_path / plot)
        assert message in capsys.readouterr().err


def test_the_language_model_under_torchrun(tmp_path):
    (tmp_path / "text").write_text("the shop is open\n" * 50)
    output = torchrun(EXAMPLES / "distributed.py", tmp_path / "text", "--steps", "40")
    assert float(re.search(r"loss: (\S+) over 2 processes", output)[1]) < 2
    assert output.count("sample:") == 1 and "shop" in output
