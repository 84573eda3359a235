"""Admission's probes pass right kernels and fail wrong ones, whatever the step."""

import random

import pytest
import torch

from helpers.random_graphs import Builder
from helpers.support import EMULATED_TARGETS, GPU_TARGETS, on_target
from rnncells.backends.walk import Walk
from rnncells.cells import equations
from rnncells.compat import flags
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import trace
from rnncells.runtime import fused
from rnncells.runtime.admission import cases, contenders, judge

CPU = torch.device("cpu")
STEPS = {
    "tanh": lambda x, y, h: torch.tanh(x + y),
    "kinks": lambda x, y, h: (x + y).relu().clamp(max=1),
    "jumps": lambda x, y, h: (4 * (x + y)).floor().tanh() + 0.1 * y,
    "undefined below zero": lambda x, y, h: x.sqrt() + (1 + y).log(),
    "chaotic": lambda x, y, h: torch.sin(x + 10 * y),
    "overflows": lambda x, y, h: x + y * h * 30,
    "a constant beyond float16": lambda x, y, h: torch.where(x > 2, -1e9, x + y).sigmoid(),
}


@pytest.fixture(autouse=True)
def shorter_long_probe(monkeypatch):
    monkeypatch.setattr(judge, "LONG", 24)
    yield
    judge._prepared.cache_clear()


def step(rule, params, inputs, states):
    new = rule(inputs[0], states[0] @ params[0].t(), states[0])
    return [new], [new]


def graph_of(rule):
    return trace((step, rule), ((12,),), ((12,),), ((12, 12),)).graph


def case_of(graph, dtype, walk=None):
    walk = walk or Walk(3, 2, lengths=torch.tensor([3, 1]))
    loop = fused.Loop(graph, walk, "auto", None, (True,) * len(graph.inputs + graph.params))
    widths = [*graph.inputs, *graph.states, *[1] * len(graph.params) * len(walk.reverse)]
    return cases.case_of(loop, [torch.zeros(n) for n in widths], (dtype,) * len(widths))


def right(probe):
    return contenders.by_kernel("reference", probe)


def wrong(probe):
    """The weight's gradient has its rows out of order."""
    *others, last = right(probe)
    return [*others, last.roll(1, 0)]


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str
)
@pytest.mark.parametrize("name", STEPS)
def test_an_awkward_step_neither_fails_a_right_kernel_nor_passes_a_wrong_one(name, dtype):
    case = case_of(graph_of(STEPS[name]), dtype)
    judge.check(case, CPU, right, True)
    with pytest.raises(judge.Failure, match="values are wrong"):
        judge.check(case, CPU, wrong, True)


def test_a_step_that_no_probe_can_judge_is_not_admitted():
    case = case_of(graph_of(lambda x, y, h: (-1 - y * y).log() + x), torch.float32)
    with pytest.raises(judge.Failure, match="no stable, finite values"):
        judge.check(case, CPU, right, True)


@pytest.mark.parametrize("seed", range(6))
def test_right_kernels_of_random_graphs_pass_and_misplaced_rows_fail(seed):
    case = case_of(Builder(random.Random(seed)).graph(), torch.float32)
    judge.check(case, CPU, right, True)
    with pytest.raises(judge.Failure):
        judge.check(
            case, CPU, lambda probe: [y.roll(1, -1).roll(1, 0) + 1e-3 for y in right(probe)], False
        )


@pytest.mark.parametrize("ignored", ["lengths", "resets"])
def test_a_kernel_that_ignores_a_mask_fails(ignored):
    def ignoring(probe):
        if ignored == "resets":
            x, resets, *others = probe.operands
            return right(probe._replace(operands=[x, 0 * resets, *others]))
        return right(probe._replace(loop=probe.loop._replace(walk=Walk(*probe.loop.walk[:2]))))

    case = case_of(plan.with_resets(graph_of(STEPS["tanh"]), True), torch.bfloat16)
    judge.check(case, CPU, right, False)
    with pytest.raises(judge.Failure, match="values are wrong"):
        judge.check(case, CPU, ignoring, False)


@pytest.mark.parametrize("backend", GPU_TARGETS + EMULATED_TARGETS)
def test_the_real_kernels_pass(monkeypatch, backend):
    monkeypatch.setattr(judge, "SHORT", (3,))
    shapes = ((18, 4), (18, 6), (18,), (18,))
    graph = trace(equations.stock("GRU", True), ((4,),), ((6,),), shapes).graph
    walk = Walk(3, 2, batch_sizes=torch.tensor([2, 1, 1]))
    with on_target(backend) as device:
        case, device = case_of(graph, torch.float16, walk), torch.empty(0, device=device).device
        judge.check(case, device, lambda probe: contenders.by_kernel(backend, probe), False)


def test_a_trial_can_be_given_the_flags_of_its_parent():
    before, stamps = flags.read(), set()
    try:
        for i in range(len(before)):
            flags.write(changed := flags.Flags(*(x != (i == j) for j, x in enumerate(before))))
            assert flags.read() == changed
            stamps.add(flags.stamp())
    finally:
        flags.write(before)
    assert len(stamps | {flags.stamp()}) == 1 + len(before)
