"""A step that does not fuse says why, gives what its loop gives, and slows no other model."""

import argparse
import enum
import inspect
import itertools
import random
import re
import time
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import rnncells
from helpers.isolated import isolated, linux_only
from helpers.support import assert_close
from helpers.tracing import gradients, python_loop
from rnncells.capture import graphs
from rnncells.compat import guarded

NUMBERS, SEEN, CALLS = itertools.count(), [], 0
Mode = enum.Enum("Mode", "LOUD QUIET")


class Ruled(rnncells.Cell):
    def __init__(self, rule=lambda cell, y, h: y, leak=0.5):
        super().__init__()
        self.linear, self.rule, self.leak, self.calls = nn.Linear(4, 4), rule, leak, 0

    def initial_state(self, x):
        return torch.zeros_like(x)

    def forward(self, x, h):
        h = self.rule(self, torch.tanh(self.linear(x) + self.leak * h), h)
        return h, h


def counting(cell, y, h):
    cell.calls += 1  # here
    return y


def counting_globally(cell, y, h):
    global CALLS
    CALLS += 1  # here
    return y


def hooked(cell, y, h):
    y.register_hook(lambda g: g)  # here
    return y


@torch.library.custom_op("tests::next_number", mutates_args=())
def next_number(like: torch.Tensor) -> torch.Tensor:
    return torch.full_like(like, next(NUMBERS))


next_number.register_fake(torch.empty_like)


CAUSES = {
    "it assigns to calls": counting,
    "it assigns to CALLS": counting_globally,
    "it changes SEEN": lambda cell, y, h: SEEN.append(1) or y,
    "it changes NUMBERS": lambda cell, y, h: y * next(NUMBERS),
    "it branches on the values of a tensor": lambda cell, y, h: y if y.sum() > 0 else h,
    "into Python numbers": lambda cell, y, h: y * y.tolist()[0][0],
    "it draws from Python's random module": lambda cell, y, h: y * random.random(),
    "perf_counter() and y": lambda cell, y, h: time.perf_counter() and y,
    "it prints": lambda cell, y, h: print(end="") or y,
    "it registers a hook on a tensor": hooked,
    "it calls special_i0e": lambda cell, y, h: torch.special.i0e(y),
    "it calls tests.next_number": lambda cell, y, h: y + next_number(cell.linear.bias.detach()),
    "it reads requires_grad": lambda cell, y, h: y if h.requires_grad else -y,
}


def slow_warnings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(w.message) for w in caught if re.search("slow Python|Dynamo", str(w.message))]


@pytest.fixture(autouse=True)
def distributions_check_their_arguments(monkeypatch):
    """Another test's torch.compile turns that off."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


@pytest.mark.parametrize("cause", CAUSES)
def test_the_warning_names_the_cause_and_the_line(cause):
    lines, first = inspect.getsourcelines(CAUSES[cause])
    line = first + next((i for i, text in enumerate(lines) if "# here" in text), 0)
    if "random" in cause and torch.__version__ >= "2.16":  # that Dynamo keeps no place for a draw
        line = inspect.getsourcelines(Ruled.forward)[1]
    cell = Ruled(CAUSES[cause])
    (message,) = slow_warnings(lambda: [cell.unroll(torch.randn(3, 2, 4)) for _ in range(3)])
    assert cause in message and message.endswith(f"test_unfused_steps.py:{line})")
    assert "Dynamo" not in message


def test_the_warning_names_a_hook():
    def clipper(*_):
        return None

    x, place = torch.randn(3, 2, 4), r"clipper \(.*test_unfused_steps.py:\d+\)"
    cell = Ruled()
    with nn.modules.module.register_module_forward_hook(clipper):
        assert re.search(
            f"all modules have the hook {place}", *slow_warnings(lambda: cell.unroll(x))
        )
    with cell.linear.register_full_backward_hook(clipper):
        assert re.search(f"backward hook {place}", *slow_warnings(lambda: cell.unroll(x)))
    with cell.linear.register_forward_hook(lambda *args: SEEN.append(1)):
        assert "in the hook <lambda>, it changes" in slow_warnings(lambda: cell.unroll(x))[0]
    prune.l1_unstructured(cell.linear, "weight", 0.5)
    assert re.search("to weight, in the hook of prune", *slow_warnings(lambda: cell.unroll(x)))


def test_the_warning_names_a_tensor():
    def step(x, state):
        return x, {"h": state["h"] + x, "count": state["count"] + 1}

    state = {"h": torch.zeros(2, 4), "count": torch.zeros(2, 1, dtype=torch.float64)}
    (message,) = slow_warnings(lambda: rnncells.scan(step, torch.ones(3, 2, 4), state))
    assert re.search(
        r"state\['count'\] is torch.float64 .*\(.*test_unfused_steps.py:\d+\)", message
    )


def is_leaf(x):
    return x.is_leaf


ASKING = {
    "the input's requires_grad": lambda x, h: x.requires_grad,
    "the state's requires_grad": lambda x, h: h.requires_grad,
    "by getattr": lambda x, h: getattr(x, "requires_grad"),  # noqa: B009
    "is_leaf in a helper": lambda x, h: is_leaf(h),
    "grad_fn": lambda x, h: h.grad_fn is None,
    "is_compiling": lambda x, h: torch.compiler.is_compiling(),
    "is_contiguous": lambda x, h: x.is_contiguous(),
    "stride": lambda x, h: x.stride(1) == 1,
    "_base": lambda x, h: x._base is None,
    "is": lambda x, h: h is FIRST,
    "isinstance": lambda x, h: isinstance(h, nn.Parameter),
    "hasattr": lambda x, h: hasattr(h, "is_first"),
}
FIRST = nn.Parameter(torch.ones(4, 2).mT.clone(), requires_grad=False)
FIRST.is_first = True


@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize("name", ASKING)
def test_a_step_that_inspects_its_tensors_or_modes_matches_the_plain_loop(name):
    gain, x = torch.tensor(2.0, requires_grad=True), torch.randn(4, 4, 2).mT

    def step(x, h):
        h = gain * (h + x if ASKING[name](x, h) else h - x)
        return h, h

    assert_close(*(gradients(f(step, x, FIRST), gain) for f in (rnncells.scan, python_loop)))


def test_names_that_only_resemble_such_inspection_do_not_stop_fusing():
    class Optional(Ruled):
        def forward(self, x, h, scale=None):
            gain = self.options.stride * (scale is None) * self.linear.weight.requires_grad
            return super().forward(gain * x if self.mode is Mode.QUIET else x, h)

    cell = Optional()
    cell.options, cell.mode = argparse.Namespace(stride=2), Mode.QUIET
    assert is_fused(lambda: through_one_function(cell))


@pytest.mark.filterwarnings("ignore:this step runs")
def test_a_custom_operator_is_called_at_each_step():
    ones = torch.ones(4)
    y, _ = rnncells.scan(lambda x, h: (x + next_number(ones), h), torch.zeros(3, 2, 4), ())
    assert y[:, 0, 0].diff().tolist() == [1, 1]


def through_one_function(cell, steps=3):
    return rnncells.scan(lambda x, h: cell(x, h), torch.randn(steps, 2, 4), torch.zeros(2, 4))


def is_fused(call):
    return "back end: cpu" in rnncells.explain(call)


@pytest.fixture
def captures(monkeypatch):
    """Counts Dynamo's runs, from empty caches."""
    found, own = [], guarded.Guarded.compile
    graphs._shared.cache_clear()
    monkeypatch.setattr(graphs, "_refused", {})
    monkeypatch.setattr(guarded.Guarded, "compile", lambda *a: found.append(1) or own(*a))
    return found


def noting(cell, y, h):
    if cell.mode == 2:
        cell.calls += 1
    return y


@pytest.mark.filterwarnings("ignore:this step runs")
def test_a_refusal_stays_with_its_model_and_ends_when_that_changes(captures):
    loud, quiet = Ruled(noting), Ruled(noting)
    loud.mode, quiet.mode = 2, 1
    for _ in range(20):
        through_one_function(loud)
    assert loud.calls == 60 and len(captures) == 2
    assert is_fused(lambda: through_one_function(quiet))
    assert not is_fused(lambda: through_one_function(loud))
    loud.mode = 3
    assert [is_fused(lambda: through_one_function(loud)) for _ in range(2)] == [False, True]


LONG = dict.fromkeys("abcdefghijklmnopqrstuvwxyz", 0)
# Two values of an option, and whether one asks for a side effect.
OPTIONS = {
    "an enum": (*Mode, lambda mode: mode is Mode.LOUD),
    "two flags": ({"a": True, "b": False}, {"a": False, "b": True}, lambda mode: mode["a"]),
    "a long dict": (LONG | {"log": True}, LONG | {"log": False}, lambda mode: mode["log"]),
    "arguments": (*(argparse.Namespace(log=b) for b in (True, False)), lambda mode: mode.log),
    "a function of torch's": (torch.tanh, torch.sin, lambda mode: mode == torch.tanh),
    "what no outline shows": (range(1), range(0), lambda mode: len(mode)),
}


@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize("name", OPTIONS)
def test_a_model_fuses_after_one_that_differs_in_an_option_was_refused(name, captures):
    *modes, is_loud = OPTIONS[name]
    loud, quiet = (
        Ruled(lambda cell, y, h: counting(cell, y, h) if is_loud(cell.mode) else y) for _ in modes
    )
    loud.mode, quiet.mode = modes
    assert not is_fused(lambda: through_one_function(loud))
    loud.calls = 0
    found = [is_fused(lambda: through_one_function(quiet)) for _ in range(2)]
    assert found == ["no outline" not in name, True]


@pytest.mark.filterwarnings("ignore:this step runs")
def test_refusals_of_plain_functions_do_not_spread(captures):
    for rule in (counting_globally, hooked, CAUSES["it prints"]):
        through_one_function(lambda x, h, rule=rule: (rule(None, x.clone().requires_grad_(), h), h))
    assert is_fused(lambda: through_one_function(lambda x, h: (x + h, h)))


def test_a_sweep_stays_fused_and_its_models_keep_their_graphs(captures, monkeypatch):
    monkeypatch.setattr(guarded, "MOST_GRAPHS", 2)
    cells = [Ruled(leak=trial / 8) for trial in range(6)]
    for _ in range(2):
        assert all(is_fused(lambda cell=cell: through_one_function(cell)) for cell in cells)
    assert len(captures) == len(cells)


@pytest.mark.filterwarnings("ignore:this step runs")
def test_a_number_that_has_stopped_changing_fuses_again(captures, monkeypatch):
    monkeypatch.setattr(guarded, "MOST_GRAPHS", 2)

    def run(leak):
        return rnncells.scan(lambda x, h: (h, leak * h + x), torch.ones(3, 2, 4), torch.ones(2, 4))

    for trial in range(20):
        run(trial / 20)
    assert len(captures) == 4
    assert [is_fused(lambda: run(0.123)) for _ in range(2)] == [False, True]


@pytest.mark.filterwarnings("ignore:this step runs")
def test_a_checkpoint_recomputes_as_it_ran_while_a_number_changes(captures, monkeypatch):
    monkeypatch.setattr(guarded, "MOST_GRAPHS", 1)
    layer, x = rnncells.Recurrent(Ruled()), torch.randn(3, 2, 4, requires_grad=True)
    for layer.cell.leak in (0.1, 0.2, 0.3, 0.3):
        results = checkpoint(layer, x, use_reentrant=False), python_loop(layer.cell, x)
        assert_close(*(gradients(y, x) for y in results))


@pytest.mark.filterwarnings("ignore:this step runs")
def test_an_unfused_step_is_not_captured_for_each_new_size(captures):
    for size in range(2, 14):
        state = torch.zeros(2, size), torch.randn(2, size)
        rnncells.scan(lambda x, s: (x, (torch.special.i0e(s[1]), s[0])), torch.ones(3, 2, 4), state)
    assert len(captures) == 2


def settings_around_a_capture(validates):
    torch.distributions.Distribution.set_default_validate_args(validates)
    ones = torch.ones(3, 2, 4)
    is_fused(lambda: rnncells.scan(lambda x, h: (x + h,) * 2, ones, ones[0]))
    kept = torch.distributions.Distribution._validate_args
    sample = torch.compile(
        lambda x: torch.distributions.Normal(x, x).rsample(), backend="eager", fullgraph=True
    )
    return kept, sample(ones).shape == ones.shape


@linux_only
@pytest.mark.parametrize("validates", [True, False])
def test_capture_leaves_distributions_and_a_later_compile_as_they_were(validates):
    assert isolated(settings_around_a_capture, validates) == (validates, True)


@pytest.mark.filterwarnings("ignore:this step runs")
def test_capture_of_a_refused_step_is_retried_only_now_and_then(monkeypatch):
    looks, own = [], graphs.find
    monkeypatch.setattr(graphs, "find", lambda *args: looks.append(1) or own(*args))
    cell = Ruled(noting)
    cell.mode = 2
    for _ in range(200):
        through_one_function(cell)
    assert len(looks) < 15
    cell.mode = 1
    for _ in range(140):
        y, _ = through_one_function(cell)
    assert "Stack" not in y.grad_fn.name()


@pytest.mark.filterwarnings("ignore:rnncells")
def test_with_no_engine_a_step_is_called_and_not_captured(captures, monkeypatch):
    monkeypatch.setattr(rnncells.backends.cpu, "engine", lambda: None)
    cell, x = Ruled(), torch.randn(3, 2, 4)
    torch.testing.assert_close(cell.unroll(x), python_loop(cell, x), rtol=0, atol=0)
    assert not captures
