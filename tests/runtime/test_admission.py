"""What "auto" runs on a card: trials in the helper process, the race, and the verdicts on disk."""

import functools
import os
import subprocess
import sys
import tempfile
import warnings
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rnncells
from helpers import fake_card
from helpers.fake_card import configure, forget, launches
from helpers.isolated import linux_only
from helpers.paths import PACKAGE
from helpers.support import assert_close, evaluate, tensors
from rnncells import __main__ as self_test
from rnncells.backends import cpu
from rnncells.backends.gpu import timeouts
from rnncells.runtime import admission
from rnncells.runtime.admission import card, helper, store, verdicts

pytestmark = [linux_only, pytest.mark.filterwarnings("error:rnncells")]
CPU = torch.device("cpu")
BOTH_WAYS = ("forward", "backward")


@pytest.fixture(scope="module", autouse=True)
def one_helper_process(tmp_path_factory):
    with mock.patch.dict(os.environ, FAKE_CARD=str(tmp_path_factory.mktemp("card") / "settings")):
        helper.stop()
        yield
        helper.stop()


@pytest.fixture(autouse=True)
def trials(monkeypatch, tmp_path):
    """A fake card that has seen nothing yet. Gives the mock that starts each trial."""
    fake_card.install(monkeypatch.setattr)
    monkeypatch.setenv("RNNCELLS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(timeouts, "_flags", {})
    configure()
    with mock.patch.object(helper, "run", wraps=helper.run) as run:
        forget()
        yield run
        forget()


def ran(module, *args, call=None, **kwargs):
    """The launches of a training call in this process, once its results have been checked."""
    args = args or (torch.randn(3, 2, 4),)
    with rnncells.use_backend("reference"):
        expected = evaluate(module, args, call=call, **kwargs)
    launches.clear()
    assert_close(evaluate(module, args, CPU, torch.float32, call, **kwargs), expected)
    return list(launches)


def on(backend, times=1):
    return [(backend, way) for way in BOTH_WAYS for _ in range(times)] if backend else []


def elman():
    return rnncells.RNN(4, 6)


def own_step():
    return rnncells.Recurrent(rnncells.RNNCell(4, 6, activation="softsign"))


@pytest.mark.parametrize(
    ("cuda", "triton", "winner"),
    [(50, 80, "cuda"), (80, 50, "triton"), (120, 86, "triton"), (88, 90, None)],
)
def test_the_fastest_runs_if_it_gains_15_percent(trials, cuda, triton, winner):
    configure(seconds={"floor": 100, "cuda": cuda, "triton": triton})
    assert ran(elman()) == ran(elman()) == on(winner)
    assert trials.call_count == 1


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("compile error in forward", "NVRTC cannot compile a kernel: step.cu"),
        ("compile error in backward", "NVRTC cannot compile"),
        ("wrong values in forward", "values are wrong"),
        ("wrong values in backward", "values are wrong"),
        ("unwritten row", "values are wrong"),
        ("race", "other values the second time"),
        ("trap", "launch failure"),
        ("bad address", "SIGSEGV"),
        ("hang", "did not finish in time"),
        ("timeout", "waited for each other in vain"),
    ],
)
def test_a_bad_kernel_costs_one_warning(trials, fault, told):
    configure(faults={"cuda": fault, "triton": "refusal"})
    with pytest.warns(UserWarning, match=f"cuda kernels for RNN_TANH.*{told}") as caught:
        assert ran(elman()) == ran(elman(), torch.randn(3, 40, 4)) == []
    assert len(caught) == trials.call_count == 1


def test_the_long_probe_finds_a_rounding_bias_and_the_other_back_end_serves():
    configure(faults={"cuda": "rounding bias in forward"}, long_probe=256)
    with pytest.warns(UserWarning, match="cuda kernels .* in 256 steps"):
        assert ran(rnncells.RNN(4, 32)) == on("triton")


def test_a_named_back_end_raises_and_waits_for_no_trial(trials):
    configure(faults={"cuda": "compile error"})
    with rnncells.use_backend("cuda"), pytest.raises(RuntimeError, match="NVRTC"):
        elman()(torch.randn(3, 2, 4))
    with rnncells.use_backend("triton"):
        assert ran(elman()) == on("triton")
    assert not trials.called


def test_a_backward_pass_with_kernels_of_its_own_has_its_own_trial():
    configure(faults={"cuda": "wrong values in a final state's backward", "triton": "refusal"})
    layer, x = rnncells.RNN(4, 6, batch_first=True), torch.randn(2, 3, 4)
    assert ran(layer, x) == on("cuda")
    with pytest.warns(UserWarning, match="values are wrong"):
        assert ran(layer, x, call=lambda layer, x: layer(x)[1]) == [("cuda", "forward")]
    assert ran(layer, x, call=lambda layer, x: layer(x)[1]) == []


def test_after_a_backward_pass_with_no_trial_the_floor_trains_and_kernels_still_infer(trials):
    trials.side_effect = lambda job: {"floor": 3, "cuda": 1, "triton": 2}
    layer, x = elman(), torch.randn(3, 2, 4)
    final = layer(x)[1]
    busy = mock.patch.object(helper, "run", side_effect=RuntimeError("the card is busy"))
    with busy, pytest.warns(UserWarning, match="no trial could be held"):
        final.sum().backward()
    assert ran(layer, x) == []
    torch.no_grad()(layer)(x)
    assert launches == [("cuda", "forward")]


def test_a_floor_that_fails_gets_no_kernel_rejected():
    configure(faults={"floor": "crash"})
    with pytest.warns(UserWarning, match="without its GPU kernels.*SIGSEGV"):
        assert ran(elman()) == []
    assert store.read_all(CPU) == []


def test_the_times_of_a_race_that_is_cut_short_stand_for_the_whole_length():
    configure(race_values=1, faults={"triton": "refusal"})  # so 2 steps are timed for 8
    assert "floor 1.2e+04 ms; cuda 4000 ms" in rnncells.explain(elman(), torch.randn(3, 2, 4))


@pytest.mark.parametrize("change", ["a state", "the autocast dtype", "deterministic mode"])
def test_a_call_that_took_the_floor_does_not_decide_for_another_kind(trials, monkeypatch, change):
    monkeypatch.setattr(cpu, "multiplies_in", lambda dtype: True)
    trials.side_effect = lambda job: {"floor": 1, "cuda": 2, "triton": 2}
    layer, x = elman(), torch.randn(3, 2, 4)
    torch.use_deterministic_algorithms(change == "deterministic mode")
    try:
        torch.autocast("cpu", torch.bfloat16)(layer)(x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert launches == []
    trials.side_effect = lambda job: {"floor": 3, "cuda": 1, "triton": 2}
    with torch.autocast("cpu", torch.float16 if change == "the autocast dtype" else torch.bfloat16):
        layer(x, torch.zeros(1, 2, 6) if change == "a state" else None)
    assert launches == [("cuda", "forward")]


@pytest.mark.parametrize("trouble", ["no context", "no memory", "no cuBLAS", "no Python", "a bug"])
def test_a_trial_that_cannot_be_held_costs_one_warning_and_is_not_kept(monkeypatch, trouble):
    fault = "no memory for cuBLAS" if trouble == "no cuBLAS" else "out of memory"
    configure(can_open=trouble != "no context", faults={"cuda": fault})
    if trouble == "no Python":
        monkeypatch.setattr(helper, "_helper", functools.cache(helper._Helper))
        monkeypatch.setattr(sys, "executable", "/bin/false")
    if trouble == "a bug":
        monkeypatch.setattr(admission, "case_of", lambda *args: 1 / 0)
    with pytest.warns(UserWarning, match="without its GPU kernels") as caught:
        assert ran(elman()) == ran(rnncells.GRU(4, 6)) == []
    assert len(caught) == 1 and store.read_all(CPU) == []


def test_each_kind_of_call_has_its_own_verdict(trials, monkeypatch):
    trials.side_effect = lambda job: {"floor": 2, "cuda": 1, "triton": 2}
    layer, x = elman(), torch.randn(3, 9, 4)

    def is_new(call):
        before = trials.call_count
        call()
        return trials.call_count > before

    assert is_new(lambda: layer(x))
    assert not is_new(lambda: elman()(torch.randn(16, 16, 4))[0].sum().backward())
    assert is_new(lambda: layer(torch.randn(3, 17, 4)))
    assert is_new(lambda: layer(torch.randn(17, 9, 4)))
    assert is_new(lambda: torch.no_grad()(layer)(x))
    assert is_new(lambda: torch.no_grad()(layer)(x[:1]))
    assert is_new(lambda: layer(x.clone().requires_grad_()))
    assert is_new(lambda: layer(x, lengths=[2] * 9))
    assert is_new(lambda: layer(x, resets=torch.ones(3, 9)))
    assert is_new(lambda: layer(torch.nn.utils.rnn.pack_padded_sequence(x, [2] * 9)))
    assert is_new(lambda: rnncells.RNN(4, 6, bidirectional=True)(x))
    assert is_new(lambda: rnncells.RNN(4, 7)(x))
    assert is_new(lambda: elman().double()(x.double()))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert is_new(lambda: layer(x))


@pytest.mark.parametrize(("stack", "expected"), [(3.5, on("cuda", 3)), (3.4, [])])
def test_levels_leave_torchs_one_call_only_if_they_beat_it_together(trials, stack, expected):
    configure(seconds={"floor": 3, "cuda": 1, "stack": stack}, faults={"triton": "refusal"})
    layer = rnncells.LSTM(4, 6, 3, bidirectional=True, proj_size=3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LSTM with projections")
        assert ran(layer, lengths=[3, 1], resets=[[0, 0], [1, 0], [0, 0]]) == expected
    assert [call.args[0].case.levels for call in trials.call_args_list] == [1, 1, 3]


@pytest.mark.parametrize(("floor", "winner"), [(3, "cuda"), (1, None)])
def test_other_steps_race_the_plain_loop(floor, winner):
    configure(seconds={"floor": floor, "cuda": 1}, faults={"triton": "refusal"})
    assert ran(own_step(), lengths=[3, 1]) == on(winner)


def test_a_stock_cell_races_torchs_operation(trials):
    configure(faults={"triton": "refusal"})
    cell = rnncells.LSTMPCell(4, 3, 5)  # a wider projection than torch's layer takes
    assert ran(cell, call=lambda cell, x: cell.unroll(x, reverse=True)) == on("cuda")
    assert trials.call_args.args[0].case.mode == "LSTM"


@pytest.mark.parametrize("switch", ["deterministic mode", "RNNCELLS_RACE"])
def test_with_no_race_torch_takes_stock_steps_and_admitted_kernels_the_rest(
    trials, monkeypatch, switch
):
    configure(seconds={"floor": 1, "cuda": 2, "triton": 3}, faults={"cuda": "wrong values"})
    if switch == "RNNCELLS_RACE":
        monkeypatch.setenv(switch, "0")
    else:
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert ran(elman()) == [] and not trials.called
    with pytest.warns(UserWarning, match="cuda kernels"):
        assert ran(own_step()) == on("triton")


def test_no_trial_is_held_during_capture(trials):
    with mock.patch.object(card, "is_capturing", lambda: True):
        assert ran(elman()) == [] and not trials.called
    assert ran(elman()) == on("cuda")
    with mock.patch.object(card, "is_capturing", lambda: True):
        assert ran(elman()) == on("cuda")
        assert ran(elman(), call=lambda layer, x: layer(x)[1]) == [("cuda", "forward")]
    assert trials.call_count == 1


def test_a_trial_leaves_the_generator_alone_and_says_what_it_is_doing(monkeypatch):
    monkeypatch.setattr(verdicts, "LONG_WAIT", 0)
    layer, x, before = elman(), torch.randn(3, 2, 4), torch.get_rng_state()
    with mock.patch("logging.Logger.warning") as said:
        layer(x)
    assert torch.equal(torch.get_rng_state(), before)
    assert "checking its kernels" in said.call_args.args[0]


@pytest.mark.parametrize("change", [None, "damaged", "read-only", "other card", "other kernels"])
def test_verdicts_on_disk_serve_only_while_they_hold(trials, monkeypatch, tmp_path, change):
    faults = {"triton": "refusal"}
    configure(faults=faults)
    if change == "read-only":  # permissions would not stop root
        (tmp_path / "cache").write_text("")
    assert ran(elman()) == on("cuda")
    forget()
    name = change if change == "other card" else fake_card.DEFAULTS["name"]
    configure(name=name, seconds={"floor": 1, "cuda": 2}, faults=faults)
    if change == "other kernels":
        monkeypatch.setattr(store, "_sources", lambda: b"")
    for path in tmp_path.rglob("*.verdict") if change == "damaged" else ():
        path.write_bytes(path.read_bytes().replace(b"RNN", b"GRU"))
    assert ran(elman()) == ([] if change else on("cuda"))


RANK = """
import sys, torch, rnncells
from helpers import fake_card
from rnncells.runtime.admission import helper

fake_card.install()
run = helper.run
helper.run = lambda job: print("trial") or run(job)
print("ready", flush=True), sys.stdin.read()
rnncells.RNN(4, 6)(torch.randn(3, 2, 4))
print(fake_card.launches)
"""


def test_ranks_that_start_together_share_one_trial_and_run_their_script_once(tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK)
    paths = os.pathsep.join(map(str, (PACKAGE.parent, PACKAGE.parent / "tests")))
    options = {"env": os.environ | {"PYTHONPATH": paths, "TMPDIR": str(tmp_path)}, "text": True}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen([sys.executable, script], **pipes, **options) for _ in range(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 2
    for rank in ranks:
        rank.stdin.close()
    served = "[('cuda', 'forward')]\n"
    assert sorted(rank.stdout.read() for rank in ranks) == [served, f"trial\n{served}"]
    assert [rank.wait() for rank in ranks] == [0, 0]


@pytest.mark.parametrize("make", [elman, own_step])
def test_a_compiled_call_chooses_for_each_batch_when_it_runs(fresh_dynamo, make):
    module, faults = make(), {"triton": "refusal"}
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, seconds, winner in [(2, 1, "cuda"), (20, 9, None), (5, 9, "cuda")]:
        configure(seconds={"floor": 3, "cuda": seconds}, faults=faults)
        x, lengths = torch.randn(3, batch, 4), torch.arange(batch) % 4
        with rnncells.use_backend("reference"):
            expected = with_gradients(module, module(x, lengths=lengths))
        launches.clear()
        with torch.compiler.set_stance("default" if batch == 2 else "fail_on_recompile"):
            assert_close(with_gradients(module, compiled(x, lengths=lengths)), expected)
        assert launches == on(winner)


def with_gradients(module, results):
    total = sum(y.sin().sum() for y in tensors(results))
    return results, torch.autograd.grad(total, list(module.parameters()))


@pytest.mark.parametrize(("seconds", "winner"), [(1, "cuda"), (9, None)])
def test_an_exported_program_chooses_when_it_runs(trials, seconds, winner):
    configure(seconds={"floor": 3, "cuda": seconds}, faults={"triton": "refusal"})
    layer, x = rnncells.GRU(4, 6), torch.randn(3, 2, 4)
    program = torch.export.export(layer, (x,))
    assert not trials.called
    with rnncells.use_backend("reference"):
        expected = with_gradients(layer, layer(x))
    with mock.patch.object(torch, "gru", wraps=torch.gru) as operation:
        assert_close(with_gradients(layer, program.module()(x)), expected)
        with torch.no_grad():
            assert_close(program.run_decompositions({}).module()(x), expected[0])
    assert launches == on(winner) + on(winner)[:1] and operation.call_count == 2 * (not winner)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_by_the_choice_of_its_first_pass(trials, is_reentrant):
    def race(job):
        return {"floor": 3, "cuda": 1 if job.case.wanted else 4, "triton": 2}

    trials.side_effect = race
    layer, x = elman(), torch.randn(3, 2, 4, requires_grad=True)
    checkpoint(lambda x: layer(x)[0], x, use_reentrant=is_reentrant).sum().backward()
    assert launches == [("cuda", "forward"), *on("cuda")]


def test_a_later_timeout_drops_the_kernel_once_no_checkpoint_needs_it(trials):
    trials.side_effect = lambda job: {"floor": 3, "cuda": 1, "triton": 2}
    layer, x = elman(), torch.randn(3, 2, 4, requires_grad=True)
    with rnncells.use_backend("reference"):
        expected = torch.autograd.grad(layer(x)[0].sum(), x)
    y = checkpoint(lambda x: layer(x)[0], x, use_reentrant=False)
    fake_card.time_out(CPU)
    assert_close(torch.autograd.grad(y.sum(), x), expected)
    assert launches == [("cuda", "forward")] * 2
    with pytest.warns(UserWarning, match="stops using its GPU kernels") as caught:
        assert ran(layer) == ran(layer) == []
    assert len(caught) == 1


def test_explain_says_what_won_and_by_how_much():
    text = rnncells.explain(elman(), torch.randn(3, 2, 4))
    assert "back end: cuda, because of the race on this card at T=8, B=8" in text
    assert "floor 3000 ms; cuda 1000 ms (3.00x); triton 2000 ms (1.50x)" in text


def test_the_self_test_prints_the_verdicts_and_runs_no_rejected_kernel(monkeypatch, capsys):
    configure(faults={"cuda": "bad address"})
    monkeypatch.setattr(self_test, "KINDS", ["RNN"])
    with pytest.warns(UserWarning, match="cuda kernels"):
        assert self_test._race_on(CPU) == [("auto", "cpu"), ("triton", "cpu")]
    name, _, header, _, row = capsys.readouterr().out.strip().splitlines()
    assert name == "a fake card" and header == "| Call | floor | cuda | triton | Winner |"
    assert row.startswith("| RNN_TANH 64 -> 64, TF32, training, T=64, B=16 [")
    outcomes = "3000 ms | not admitted (its process ended with SIGSEGV) | 2000 ms (1.50x) | triton"
    assert row.endswith(f"] | {outcomes} |")


def test_saved_values_that_were_copied_are_computed_again_by_the_present_choice(trials):
    """As by offloading. Each back end lays them out in its own way."""
    trials.side_effect = lambda job: {"floor": 3, "cuda": 1, "triton": 2}
    layer, x = rnncells.RNN(4, 6, batch_first=True), torch.randn(2, 3, 4)
    with rnncells.use_backend("reference"):
        expected = with_gradients(layer, layer(x))
    copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x)
    with FlopCounterMode(display=False), copying:  # a dispatch mode sees the operators
        results = layer(x)
    assert_close(with_gradients(layer, results), expected)
    assert launches == [("cuda", "forward"), *on("cuda")]


@pytest.mark.parametrize("has_state", [False, True])
def test_autocast_is_raced_in_its_own_dtypes(trials, monkeypatch, has_state):
    configure(faults={"triton": "refusal"})
    monkeypatch.setattr(cpu, "multiplies_in", lambda dtype: True)
    layer, x = rnncells.GRU(4, 6), torch.randn(3, 2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        y, h = layer(x, torch.zeros(1, 2, 6) if has_state else None)
    assert (y.dtype, h.dtype, launches) == (torch.bfloat16, torch.float32, [("cuda", "forward")])
    case = trials.call_args.args[0].case
    assert case.dtypes[:2] == (y.dtype, h.dtype) and case.narrows_state != has_state


@pytest.mark.parametrize(
    "make", [rnncells.GRU, lambda *sizes: rnncells.Recurrent(rnncells.GRUCell(*sizes))]
)
def test_a_compiled_call_under_autocast_shares_the_eager_calls_verdict(
    fresh_dynamo, trials, monkeypatch, make
):
    trials.side_effect = lambda job: {"floor": 3, "cuda": 1, "triton": 2}
    monkeypatch.setattr(cpu, "multiplies_in", lambda dtype: True)
    module, x, resets = make(4, 6), torch.randn(3, 2, 4), torch.eye(3, 2).bool()
    found = []
    for call in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        with torch.autocast("cpu", torch.bfloat16):
            results = call(x, resets=resets)
        found.append(tensors(with_gradients(module, results)))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert launches == 2 * on("cuda") and trials.call_count == 1
