"""What "auto" runs on a card for a step whose values have axes of their own."""

import functools
import tempfile
from unittest import mock

import pytest
import torch
from torch import nn

import rnncells
from bench import loops, passes
from helpers import fake_card
from helpers.fake_card import configure, launches
from helpers.isolated import linux_only
from helpers.support import assert_close, evaluate
from rnncells.compiler.ir import evaluate as graph_meaning
from rnncells.runtime.admission import card, contenders, helper, judge, trial

pytestmark = linux_only
CPU = torch.device("cpu")
NEITHER = {"cuda": "refusal", "triton": "refusal"}


@pytest.fixture(autouse=True)
def trials(monkeypatch, tmp_path):
    """A fake card. Gives the mock that stands for each trial."""
    fake_card.install(monkeypatch.setattr)
    monkeypatch.setenv("FAKE_CARD", str(tmp_path / "settings"))
    monkeypatch.setenv("RNNCELLS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    configure()
    with mock.patch.object(helper, "run") as run:
        fake_card.forget()
        yield run
        fake_card.forget()


@pytest.fixture
def graph_steps():
    with mock.patch.object(graph_meaning, "step", wraps=graph_meaning.step) as step:
        yield step


class Smoothing(rnncells.Cell):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv, self.dropout = nn.Conv1d(2, 2, 3, padding=1), dropout

    def initial_state(self, x):
        return torch.zeros_like(x)

    def forward(self, x, h):
        h = nn.functional.dropout(self.conv(h) + x, self.dropout).softmax(2)
        return h, h


def check(module, call=None):
    args = (torch.randn(3, 2, 2, 5),)
    with rnncells.use_backend("reference"):
        expected = evaluate(module, args, CPU, torch.float32)
    assert_close(evaluate(module, args, CPU, torch.float32, call), expected)


@pytest.mark.parametrize("wrap", [lambda cell: cell, rnncells.ResidualCell])
def test_a_step_that_no_back_end_takes_is_called_itself_with_no_trial(trials, graph_steps, wrap):
    configure(faults=NEITHER)
    with pytest.warns(UserWarning, match="slow Python loop: it refuses"):
        check(rnncells.Recurrent(wrap(Smoothing())))
    assert not (trials.called or graph_steps.called or launches)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("seconds", "served"), [(1, 4), (9, 0)])
def test_a_step_whose_kernels_lose_the_race_is_called_itself(trials, graph_steps, seconds, served):
    trials.return_value = {"floor": 3, "triton": seconds}
    check(rnncells.Recurrent(rnncells.BidirectionalCell(Smoothing(0.5), Smoothing(0.5))))
    assert [name for name, _ in launches] == ["triton"] * served
    assert trials.call_count == 2 and not graph_steps.called


@pytest.mark.filterwarnings("ignore:this step runs in a slow")
@pytest.mark.parametrize("how", ["compiled", "compiled whole", "exported"])
def test_such_a_step_can_be_compiled_and_exported(fresh_dynamo, trials, how):
    def call(module, x):
        if how == "exported":
            return torch.export.export(module, (x.detach(),)).module()(x)
        return torch.compile(module, fullgraph=how != "compiled", backend="aot_eager")(x)

    configure(faults=NEITHER)
    check(rnncells.Recurrent(Smoothing()), call)
    assert not (trials.called or launches)


def test_a_graph_is_replayed_only_where_no_kernel_fits_and_it_has_won_a_race(trials, monkeypatch):
    configure(faults={"triton": "refusal"})
    trials.return_value, module = {"floor": 3, "cuda": 1}, rnncells.Recurrent(Smoothing())
    check(module)
    assert [name for name, _ in launches] == ["cuda"] * 2
    fake_card.forget()
    monkeypatch.setenv("RNNCELLS_RACE", "0")
    check(module)
    assert trials.call_count == 1 and not launches


def test_the_race_allows_for_the_users_loop_being_faster_than_its_floor(trials, monkeypatch):
    def in_this_process(job):
        return trial._Trial(job, lambda news: None)._admit_and_race()

    monkeypatch.setattr(card, "open_in_new_process", lambda device: None)
    monkeypatch.setattr(judge, "check", lambda *args: None)
    monkeypatch.setattr(trial._Trial, "_suspect", lambda *args: None)
    monkeypatch.setattr(trial._Trial, "_race", lambda *args: {"floor": 4, "triton": 2})
    trials.side_effect = in_this_process
    text = rnncells.explain(Smoothing(), torch.randn(3, 2, 2, 5))
    assert "back end: reference" in text and "floor 2000 ms; triton 2000 ms (1.00x)" in text


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("bahdanau", {"S": 3, "E": 2, "H": 24}), ("char_rnn", {"B": 2, "V": 5, "H": 3})],
)
def test_probes_suit_a_masked_memory_and_an_index(trials, monkeypatch, name, sizes):
    monkeypatch.setattr(judge, "SHORT", (3,))
    trials.return_value, case = {"floor": 1, "triton": 1}, loops.CASES[name](T=2, **sizes)
    passes.run(rnncells.scan, case, case.trains)
    case = trials.call_args.args[0].case
    right = functools.partial(contenders.by_kernel, "reference")
    judge.check(case, CPU, right, False)
    with pytest.raises(judge.Failure, match="values are wrong"):
        judge.check(case, CPU, lambda probe: [y.roll(1, -1) for y in right(probe)], False)
    assert contenders.for_race("floor", case, CPU)()
