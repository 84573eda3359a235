"""``explain`` and ``testing.check_cell``."""

import types
from unittest import mock

import pytest
import torch
from torch.nn.utils import prune

import rnncells
from examples.gallery import RecurrentDropoutLSTM
from helpers.user_cells import PLAIN, Custom
from rnncells.backends import cpu


@pytest.fixture(autouse=True)
def without_tritons_interpreter(monkeypatch):
    """It would take a minute to repeat what the gallery's tests show."""
    monkeypatch.setattr(rnncells.testing, "os", types.SimpleNamespace(environ={}))


def test_explain_shows_each_loop_of_a_model():
    layer = rnncells.GRU(4, 5, 2, bidirectional=True).requires_grad_(False)
    text = rnncells.explain(layer, torch.randn(6, 3, 4))
    assert text.count("6 steps of 3 rows, forward and backward\n  back end: cpu, because") == 2
    before, loop = text.split("Loop 2")[0].split("before:")[1].split("loop:")
    assert "@ param0[" in before and "@ param1[" in loop and "tanh(" in loop


@pytest.mark.filterwarnings("ignore:this step runs")
def test_explain_says_why_a_step_is_not_fused():
    text = rnncells.explain(Custom(PLAIN["i0e"]), torch.randn(6, 3, 4), reverse=True)
    assert "backward\n  back end: reference, because it calls special_i0e" in text
    with rnncells.use_backend("reference"):
        assert "asked for" in rnncells.explain(rnncells.GRU(4, 5), torch.randn(6, 3, 4))


def test_explain_changes_nothing():
    stream, x = rnncells.Stateful(rnncells.GRU(4, 5, 2, dropout=0.5)), torch.randn(6, 3, 4)
    seed = torch.get_rng_state()
    rnncells.explain(stream, x)
    assert stream.state is None and torch.equal(torch.get_rng_state(), seed)


@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize("make", [lambda: RecurrentDropoutLSTM(4, 6), lambda: Custom(PLAIN["i0e"])])
def test_check_cell_passes_and_changes_nothing(make):
    cell, x = make(), torch.randn(4, 3, 4)
    seed = torch.get_rng_state()
    rnncells.testing.check_cell(cell, x)
    assert cell.training and torch.equal(torch.get_rng_state(), seed)
    assert all(p.grad is None and p.dtype == torch.float32 for p in cell.parameters())


def test_check_cell_finds_a_wrong_gradient(monkeypatch):
    def faulty(program, walk, arrays, params, first_entry, run=cpu.run):
        run(program, walk, arrays, params, first_entry)
        if len(params) > 4:
            params[-1] *= 1.01

    monkeypatch.setattr(cpu, "run", faulty)
    with pytest.raises(AssertionError, match=r"gradient of h2h_bias on the cpu back end in .*64"):
        rnncells.testing.check_cell(rnncells.GRUCell(4, 6), torch.randn(4, 3, 4))


@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize(
    "make",
    [
        lambda: rnncells.LSTMCell(32, 64, layer_norm=True),
        lambda: rnncells.RNNCell(None, 64, activation="relu"),
        lambda: prune.l1_unstructured(rnncells.GRUCell(32, 8), "h2h_weight", 0.5),
    ],
)
def test_check_cell_passes_right_cells(make, monkeypatch):
    monkeypatch.setattr(rnncells.testing, "os", mock.Mock(environ={}))
    for _ in range(3):
        rnncells.testing.check_cell(make(), torch.randn(30, 8, 32))
