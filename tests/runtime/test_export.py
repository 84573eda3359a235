"""``torch.export``, the stored step graph, and the operators."""

import builtins
import copy
import functools
import io
import itertools
import json
import queue
import random
import runpy
import subprocess
import sys
import types

import numpy
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rnncells
from examples import gallery
from helpers.exported import (
    Gated,
    Images,
    Masked,
    Scanned,
    Unfused,
    arguments,
    free_sizes,
    wrapped,
)
from helpers.paths import DATA
from helpers.support import assert_close, evaluate
from helpers.tracing import python_loop
from rnncells import Recurrent
from rnncells.compiler.ir import stored

STORED = DATA / "stored"
LOOP, SCAN = torch.ops.rnncells.loop.default, torch.ops.higher_order.scan


def export(model, masks=0, **options):
    args = arguments(5, 3, masks)
    return torch.export.export(model, args, dynamic_shapes=free_sizes(masks), **options)


def loops(program):
    return [x.target for x in program.graph.nodes if x.target in (LOOP, SCAN)]


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file).module()


def assert_trains_alike(module, model, args):
    """Parameters are matched by name, since export may reorder them."""

    def run(module):
        results, grads = evaluate(module, args, dtype=torch.float32)
        names = ["", *dict(module.named_parameters())]
        return results, [g for _, g in sorted(zip(names, grads, strict=True))]

    assert_close(run(module), run(model))


CASES = {
    "layer": (lambda: rnncells.LSTM(4, 6, 2, proj_size=3, batch_first=True), [LOOP, LOOP]),
    "cell": (lambda: Recurrent(rnncells.LSTMCell(4, 6, peepholes=True)), [LOOP]),
    "user's": (lambda: Recurrent(Gated()), [LOOP]),
    "wrapped": (lambda: Recurrent(wrapped()), [LOOP, LOOP]),
    "scan": (Scanned, [LOOP]),
    "unfused": (lambda: Recurrent(Unfused()), [SCAN]),
    "convolution": (Images, [LOOP]),
}


@pytest.mark.filterwarnings("ignore:this step runs in a slow")
@pytest.mark.parametrize("name", CASES)
def test_a_saved_program_runs_and_trains_at_other_sizes(name):
    make, expected = CASES[name]
    model = Masked(make()).eval()
    program = export(model, 2)
    assert loops(program) == expected
    assert_trains_alike(reloaded(program), model, arguments(7, 4, 2))


def test_a_users_cell_in_strict_mode():
    model = Masked(Recurrent(Gated()))
    program = export(model, 1, strict=True)
    assert loops(program) == [LOOP]
    assert_trains_alike(program.module(), model, arguments(7, 4, 1))


@pytest.mark.parametrize("kind", gallery.CELLS, ids=lambda kind: kind.__name__)
def test_every_style_of_cell_becomes_one_loop(kind):
    model = Recurrent(kind(4, 8)).eval()
    with torch.no_grad():
        program = export(model)
    assert loops(program) == [LOOP]
    assert_trains_alike(program.module(), model, arguments(7, 4, 0))


def test_a_step_draws_afresh_each_time():
    class Noisy(Gated):
        def forward(self, x, state):
            return torch.nn.functional.dropout(x, 0.5), state

    module = export(Recurrent(Noisy())).module()
    first, second = (module(torch.ones(50, 9, 4))[0] for _ in range(2))
    assert first.unique().tolist() == [0, 2]
    assert not (first.equal(second) or first[0].equal(first[1]))


class Tabled(Gated):
    table = torch.arange(4.0).numpy()

    def forward(self, x, state):
        return super().forward(x * torch.from_numpy(self.table).float(), state)


def test_a_step_may_make_a_constant_from_an_array():
    model, args = Recurrent(Tabled()), arguments(7, 2, 0)
    assert_close(export(model).module()(*args), model(*args))


class Counting(Gated):
    calls = 0

    def forward(self, x, state):
        self.calls += 1
        return super().forward(x * self.calls, state)


class Listing(Gated):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x, state):
        self.seen.append(None)
        return super().forward(x * len(self.seen), state)


SEEN = []


class Global(Gated):
    def forward(self, x, state):
        SEEN.append(None)
        return super().forward(x * (len(SEEN) % 5), state)


class Accumulating(Gated):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, state):
        return super().forward(x * self.total.add_(1), state)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, g: 2 * g)


class Custom(Gated):
    def forward(self, x, state):
        return super().forward(torch.vmap(torch.sin)(Doubled.apply(x)), state)


@pytest.mark.parametrize("kind", [Counting, Listing, Global, Accumulating, Custom])
def test_a_step_with_side_effects_or_rules_of_its_own_is_unrolled(kind):
    model, args = Recurrent(kind()), arguments(5, 3, 0)
    twin = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="slow Python loop"):
        program, expected = torch.export.export(model, args), twin(*args)
    assert loops(program) == []
    assert_close(program.module()(*args), expected)
    with pytest.raises(torch._dynamo.exc.UserError, match="steps"):
        export(model)


def test_a_program_loads_in_a_new_process(tmp_path):
    model, args = Masked(Recurrent(wrapped())).eval(), arguments(7, 4, 1)
    torch.export.save(export(model, 1), tmp_path / "model.pt2")
    torch.save(args, tmp_path / "args.pt")
    script = (
        "import sys, torch, rnncells\n"
        "module = torch.export.load(sys.argv[1] + '/model.pt2').module()\n"
        "torch.save(module(*torch.load(sys.argv[1] + '/args.pt')), sys.argv[1] + '/results.pt')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert_close(torch.load(tmp_path / "results.pt"), model(*args))


@pytest.mark.parametrize("version", range(1, stored.VERSION + 1))
def test_the_files_of_each_format_still_load(version):
    saved = torch.load(STORED / f"version{version}.pt")
    model = runpy.run_path(str(STORED / "make.py"))["Model"]().eval()
    model.load_state_dict(saved["state_dict"])
    module = torch.export.load(STORED / f"version{version}.pt2").module()
    assert_close(model(*saved["args"]), saved["results"])
    assert_close(module(*saved["args"]), saved["results"])
    assert_trains_alike(module, model, saved["args"])


class Spy(TorchDispatchMode):
    """Keeps the arguments of rnncells's operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "rnncells":
            self.calls[func._opname] = args
        return func(*args, **(kwargs or {}))


def operator_calls(**masks):
    layer = rnncells.LSTM(4, 6, bidirectional=True, batch_first=True)
    with Spy() as spy:
        layer(torch.randn(3, 5, 4), **masks)[0].sum().backward()
    return spy.calls


@pytest.mark.parametrize("masks", [{}, {"lengths": [5, 0, 2], "resets": torch.eye(3, 5)}])
def test_opcheck(masks):
    calls = operator_calls(**masks)
    operands, *rest, wanted = calls["forward"]
    operands = [x.detach().requires_grad_() for x in operands]
    ops, everything = torch.ops.rnncells, [True] * len(wanted)
    torch.library.opcheck(ops.loop, (operands, *rest))
    torch.library.opcheck(ops.forward, (operands, *rest, everything))
    detach = lambda x: x.detach()  # noqa: E731
    backward = torch.utils._pytree.tree_map_only(torch.Tensor, detach, calls["backward"])
    torch.library.opcheck(ops.backward, backward)


def test_a_graph_of_another_version_or_with_other_tensors_is_refused():
    operands, graph, *rest, _ = operator_calls()["forward"]
    later = json.dumps(json.loads(graph) | {"version": stored.VERSION + 1})
    with pytest.raises(ValueError, match="version 3; this release reads up to 2"):
        LOOP(operands, later, *rest)
    with pytest.raises(ValueError, match="cannot read the stored step graph"):
        LOOP(operands, graph[:-9], *rest)
    with pytest.raises(ValueError, match="expected the loop's tensor 3"):
        LOOP([*operands[:3], operands[3][1:], *operands[4:]], graph, *rest)


@pytest.mark.parametrize("draw", [random.random, numpy.random.rand], ids=["python", "numpy"])
def test_a_number_drawn_outside_torch_is_not_taken_for_all_steps(draw):
    class Drawing(rnncells.Cell):
        def forward(self, x, state):
            return x + draw(), state

    args = (torch.zeros(4, 2, 3), ())
    with pytest.warns(UserWarning, match="Python's or NumPy's generator"):
        program = torch.export.export(Recurrent(Drawing()), args)
    assert len(program.module()(*args)[0].unique()) == 4


def bumped(table):
    table += 1
    return float(table[0])


def in_a_module():
    helpers = types.ModuleType("helpers")
    helpers.__file__, helpers.count = __file__, 0
    return lambda: setattr(helpers, "count", helpers.count + 1) or helpers.count


def on(holder):
    holder.count = 0
    return lambda: setattr(holder, "count", holder.count + 1) or holder.count


def queued():
    numbers = queue.Queue()
    for number in range(9):
        numbers.put(number)
    return numbers.get


def far_in_a_list():
    numbers = [0] * 999
    return lambda: numbers.append(numbers.pop() + 1) or numbers[-1]


CHANGING = {
    "a Python module": in_a_module,
    "slots": lambda: on(type("Slotted", (), {"__slots__": ("count",)})()),
    "a function's attribute": lambda: on(lambda: None),
    "a dict's attribute": lambda: on(type("Table", (dict,), {})()),
    "a tensor's attribute": lambda: on(torch.zeros(1)),
    "a keyword's default": lambda: lambda *, numbers=[1.0, 2, 3, 4, 5]: numbers.pop(),
    "a queue": queued,
    "a long list": far_in_a_list,
    "a counter's method": lambda: itertools.count(1).__next__,
    "a counter": lambda: functools.partial(next, itertools.count(1)),
    "a list's iterator": lambda: functools.partial(next, iter([1.0, 2, 3, 4, 5])),
    "a generator": lambda: functools.partial(next, (x * x for x in range(9))),
    "an array": lambda: functools.partial(bumped, numpy.zeros(1)),
    "NumPy's Generator": lambda: numpy.random.default_rng(0).random,
    "a Random": lambda: random.Random(0).random,
    "a list": lambda: [1.0, 2, 3, 4, 5].pop,
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_number_from_a_changing_object_is_taken_at_each_step(name):
    class Taking(rnncells.Cell):
        def __init__(self):
            super().__init__()
            self.source = CHANGING[name]()

        def forward(self, x, h):
            self.last = h = h + x * self.source()
            return h, h

    class Quiet(Taking):
        def forward(self, x, h):
            return (h + x * self.source(),) * 2

    args = (torch.randn(4, 2, 3), torch.randn(2, 3))
    for kind in (Quiet, Taking):
        with pytest.warns(UserWarning, match="slow Python loop: it changes"):
            program = torch.export.export(Recurrent(kind()), args)
        assert_close(program.module()(*args), python_loop(kind(), *args))


def test_an_iterator_that_the_step_does_not_use_costs_nothing():
    model = Recurrent(Gated())
    model.cell.unrelated = itertools.count()
    assert loops(export(model)) == [LOOP]


def test_a_file_that_the_step_does_not_write_to_costs_nothing(tmp_path):
    class Logging(Gated):
        def forward(self, x, state):
            if self.training is None:
                log.write("a step")
            return super().forward(x, state)

    with open(tmp_path / "log", "w") as log:
        assert loops(export(Recurrent(Logging()))) == [LOOP]


def test_a_change_to_a_tensor_that_is_no_buffer_raises():
    count = torch.zeros(())

    class Adding(rnncells.Cell):
        def forward(self, x, h):
            return (h + x * count.add_(1),) * 2

    with pytest.raises(RuntimeError, match="changes a tensor that is not a buffer"):
        torch.export.export(Recurrent(Adding()), (torch.randn(4, 2, 3), torch.randn(2, 3)))


@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize(
    "wrapper", [rnncells.ResidualCell, rnncells.StateHistoryCell, rnncells.ZoneoutCell]
)
def test_a_wrapper_around_a_cell_that_does_not_fuse_takes_any_length(wrapper):
    class Bessel(rnncells.Cell):
        def initial_state(self, x):
            return torch.zeros_like(x)

        def forward(self, x, h):
            return (torch.special.i0e(h + x),) * 2

    model, x = Recurrent(wrapper(Bessel())).eval(), torch.randn(7, 2, 3)
    free = [{0: torch.export.Dim("steps")}]
    assert_close(torch.export.export(model, (x[:4],), dynamic_shapes=free).module()(x), model(x))


def test_a_side_effect_in_a_wrapped_cell_raises():
    model = Recurrent(rnncells.ZoneoutCell(Counting(), zoneout_outputs=0.5)).eval()
    with pytest.raises(RuntimeError, match="because it changes calls"):
        torch.export.export(model, arguments(5, 3, 0))


@pytest.mark.parametrize("method", ["initial_state", "forward"])
def test_len_of_a_dynamic_batch_raises_and_the_builtin_is_not_patched(method):
    own = builtins.len

    def measured(self, x, *state):
        assert builtins.len is own and len(x) > 0
        return getattr(Gated, method)(self, x, *state)

    model, args = Recurrent(type("Measured", (Gated,), {method: measured})()), arguments(5, 3, 0)
    with pytest.raises(RuntimeError, match=r"write x.shape\[0\] instead .*test_export.py"):
        export(model)
    program = torch.export.export(model, args, dynamic_shapes=[{0: torch.export.Dim("steps")}])
    assert loops(program) == [LOOP]


def test_a_branch_on_requires_grad_is_exported_as_the_loop_takes_it():
    class Asking(rnncells.Cell):
        def forward(self, x, h):
            return (h + x if x.requires_grad else h - x,) * 2

    args = (torch.randn(4, 2, 3), torch.randn(2, 3))
    with pytest.warns(UserWarning, match="it reads requires_grad"):
        program = torch.export.export(Recurrent(Asking()), args)
    assert_close(program.module()(*args), python_loop(Asking(), *args))


def test_a_float32_program_under_autocast_keeps_its_state_in_float32():
    class Learned(rnncells.GRUCell):
        def initial_state(self, x):
            return torch.nn.functional.linear(x, self.i2h_weight[:3])

    class Both(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.lstm = torch.nn.Linear(3, 3), rnncells.LSTM(3, 3)
            self.cell = Learned(3, 3)

        def forward(self, x):
            return *self.lstm(self.linear(x))[1], self.cell.unroll(x)[1]

    model, x = Both(), torch.randn(4, 2, 3)
    program = torch.export.export(model, (x,)).module()
    with torch.autocast("cpu"):
        torch.testing.assert_close(program(x), model(x), rtol=0, atol=0.03)
        assert {h.dtype for h in program(x)} == {torch.float32}
