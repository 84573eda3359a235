"""The Triton back end: each regime, steps that no built-in cell has, and every operation."""

import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import rnncells
from helpers.gpu_checks import (
    assert_a_graph_replays,
    assert_denormals_are_kept,
    assert_means,
    assert_state_is_float32,
    assert_tf32_rounds_both_operands,
    check_float32_beside,
    check_graph,
    forget_programs,
    hard_operands,
    loop_results,
    only,
    template_of,
)
from helpers.graphs import (
    Step,
    chained,
    elementwise,
    layer_norm,
    narrow,
    no_input_read,
    no_parameter,
    no_state,
    stock,
    summed_state,
)
from helpers.sampling import one_in
from helpers.support import assert_close, check, evaluate, on_target, random_state, tf32, twins
from rnncells.backends import triton as backend
from rnncells.backends.gpu import tasks
from rnncells.backends.walk import Walk
from rnncells.compiler.ir.graph import node
from rnncells.compiler.ir.operations import ELEMENTWISE
from rnncells.compiler.planning import plan
from rnncells.runtime import fused, routing

pytest.importorskip("triton")

from rnncells.backends.triton import launch


@pytest.fixture
def device():
    with on_target("triton") as device:
        yield device


@pytest.fixture
def launches(monkeypatch):
    """The template of each launch. Programs are planned afresh, so none has kernels yet."""
    forget_programs()
    found, run = [], launch.Kernel.launch

    def recording(kernel, *args):
        found.append(template_of(kernel.source))
        run(kernel, *args)

    monkeypatch.setattr(launch.Kernel, "launch", recording)
    yield found
    forget_programs()


@pytest.fixture(params=["resident", "stepped"])
def regime(request, launches):
    with only(request.param):
        yield request.param
    assert ("all_steps" if request.param == "stepped" else "stepped") not in launches
    assert launches


WALKS = {
    "plain": Walk(4, 3),
    "one step": Walk(1, 2, (True,)),
    "lengths": Walk(4, 3, (False, True), True, torch.tensor([2, 0, 4])),
}


@one_in(3)
@pytest.mark.parametrize("walk", WALKS)
@pytest.mark.parametrize(
    "make", [layer_norm, chained, narrow, elementwise, no_parameter, no_input_read, summed_state]
)
def test_steps_of_every_shape(device, regime, make, walk):
    check_graph(make(19), WALKS[walk], device)


@pytest.mark.parametrize("walk", WALKS)
def test_a_step_with_no_state(device, walk):
    check_graph(no_state(131), WALKS[walk], device)


def test_a_step_with_no_product_is_one_launch(device, launches):
    check_graph(elementwise(150), Walk(3, 6, (False, True)), device)
    assert launches.count("all_steps") == 3 and set(launches) <= {"all_steps", "all_tokens"}


@one_in(2)
@pytest.mark.parametrize(("kind", "batch"), [("lstm", 3), ("lstmp", 3), ("gru", 33)])
def test_layers_with_masks_in_each_regime(device, regime, kind, batch):
    layer, _ = twins(kind, 5, 21, bidirectional=True)
    args = (torch.randn(4, batch, 5), random_state(layer, batch))
    masks = {"lengths": torch.randint(5, (batch,)), "resets": torch.rand(4, batch) < 0.3}
    with rnncells.use_backend("reference"):
        expected = evaluate(layer, args, **masks)
    check(layer, args, expected, device, **masks)


@one_in(2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_packed_in_each_regime_and_dtype(device, regime, dtype):
    walk = Walk(4, 3, (False, True), batch_sizes=torch.tensor([3, 2, 2, 1]))
    check_graph(stock("LSTM", 9), walk, device, dtype)


def test_tf32_is_as_accurate_as_float16(device, regime):
    walk, graph = WALKS["lengths"], stock("GRU", 37)
    expected = loop_results(graph, walk, "cpu", torch.float64, fused.plainly)
    with tf32(True):
        found = loop_results(graph, walk, device, torch.float32, fused.run)
    assert_close(found, expected, torch.float16)  # both have ten bits of mantissa


def test_tf32_rounds_both_operands(device, regime):
    assert_tf32_rounds_both_operands(device)


def test_denormals_are_kept(device):
    assert_denormals_are_kept(device)


def test_a_compiled_layer_runs_the_kernels(device, launches):
    ours, theirs = twins("gru", 4, 6)

    def compiled(layer, x):
        return torch.compile(layer, fullgraph=True, backend="aot_eager")(x)

    args = (torch.randn(3, 2, 4),)
    assert_close(evaluate(ours, args, device, torch.float32, compiled), evaluate(theirs, args))
    assert launches == ["all_steps"] * 2


def test_16_bit_types_keep_the_state_and_the_sums_in_float32(device, regime):
    assert_state_is_float32(device)


@pytest.mark.parametrize(
    ("dtype", "walk"), [(torch.float16, "plain"), (torch.bfloat16, "lengths")], ids=str
)
def test_a_16_bit_call_does_not_round_its_float32_tensors(device, regime, dtype, walk):
    check_float32_beside(dtype, WALKS[walk], device)


def test_directions_may_differ_in_the_dtype_of_a_bias_and_never_of_a_weight(device):
    step = Step((2,), (2,))
    x, h = step.leaves
    program = plan.inference(step.graph((), (step.linear(h, 2) * x + step.vector(2),)))
    half = {"dtype": torch.float16, "device": device}
    final = torch.empty(2, 1, 2, device=device)
    arrays = [torch.ones(2, 1, 2, **half), torch.ones(2, 1, 2, **half), final]
    weight, biases = torch.zeros(2, 2, **half), torch.tensor([2048.0, 2048.5], device=device)
    walk = Walk(2, 1, (False, True))
    backend.run(program, walk, arrays, [weight, biases.half(), weight, biases])
    assert final.flatten().tolist() == [2048, 2048, 2048, 2048.5]
    with pytest.raises(ValueError, match="do not fit"):
        backend.run(program, walk, arrays, [weight.float(), biases] * 2)


def test_lengths_on_the_device_may_hold_anything(device, regime):
    wild, tame = torch.tensor([-(2**40), 2**32, 2]), torch.tensor([0, 3, 2])
    walk, graph = Walk(3, 3, (False, True)), stock("GRU", 5)
    found = [
        loop_results(graph, walk._replace(lengths=n), device, torch.float32, fused.run)
        for n in (wild, tame)
    ]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_wide_lstm_takes_one_launch_each_way(device, launches):
    ours, theirs = twins("lstm", 3, 131)
    args = (torch.randn(3, 2, 3),)
    assert_close(evaluate(ours, args, device, torch.float32), evaluate(theirs, args))
    assert launches == ["stepped"] * 2


def test_a_loop_that_outgrows_shared_memory_is_stepped(device, launches, monkeypatch):
    monkeypatch.setattr(launch.Kernel, "fits", lambda kernel: False)
    check_graph(stock("RNN_TANH", 5), Walk(2, 2), device)
    assert "stepped" in launches and "all_steps" not in launches


@pytest.mark.parametrize("mode", ["LSTM", "GRU"])
def test_gates_share_their_cublas_calls(mode):
    def kinds(program):
        found = tasks.list_tasks(program, [False] * len(program.arrays), False).tasks
        return [type(task).__name__ for task in found]

    forward, backward = plan.training(stock(mode, 7), (True,) * 5)
    assert kinds(forward) == ["ProductTask", "LoopTask"]
    assert kinds(backward) == ["LoopTask", "ProductTask", *["GradientTask"] * 4]


@pytest.mark.parametrize("op", ELEMENTWISE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_elementwise_operations(device, op, dtype):
    args = hard_operands(op, dtype)
    step = Step((16,) * len(args), ())
    graph = step.graph((node(op, 16, step.leaves),), ())
    loop = fused.Loop(graph, Walk(1, args[0].shape[1]), "triton", "triton")
    assert_means(op, args, *fused.run(loop, [x.to(device) for x in args]))


def test_constants_keep_their_value(device):
    values = [torch.inf, -torch.inf, torch.nan, 0.1, 1e-300, -0.0]
    step = Step((1,), ())
    graph = step.graph(tuple(step.leaves[0] / value for value in values), ())
    x = torch.ones(1, 1, 1, dtype=torch.float64, device=device)
    actual = fused.run(fused.Loop(graph, Walk(1, 1), "triton", "triton"), [x])
    torch.testing.assert_close(
        torch.cat(actual).flatten().cpu(),
        1 / torch.tensor(values, dtype=torch.float64),
        rtol=1e-15,
        atol=0,
        equal_nan=True,
    )


def test_no_kernel_is_made_for_a_new_length_or_batch(device, monkeypatch):
    layer = rnncells.GRU(4, 6, device=device)
    layer(torch.randn(2, 1, 4, device=device))[0].sum().backward()
    monkeypatch.setattr(launch.Kernel, "__init__", lambda *args: pytest.fail("a new kernel"))
    layer(torch.randn(3, 16, 4, device=device))[0].sum().backward()


def test_without_triton_auto_warns_once_and_triton_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(backend, "obstacle", backend.obstacle.__wrapped__)
    like = SimpleNamespace(device=torch.device("cuda"), dtype=torch.float32, is_cuda=True)
    graph = stock("GRU", 5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(routing.absence_for_step(like.device) for _ in range(2))
    assert ["Triton is not installed" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(RuntimeError, match=r"triton back end .* not installed"):
        routing.kernel_for("triton", graph, like.device, like.dtype)[0]


def test_triton_is_imported_only_when_used():
    program = (
        "import os, sys, torch, rnncells, rnncells.backends.triton\n"
        "os.environ.pop('TRITON_INTERPRET', None)\n"
        "layer, x = rnncells.GRU(4, 6), torch.randn(3, 2, 4)\n"
        "layer(x)\n"
        "assert 'triton' not in sys.modules\n"
        "with rnncells.use_backend('triton'): layer(x)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "it takes CUDA tensors, or CPU ones under TRITON_INTERPRET=1" in done.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_cuda_graph_replays_the_loop(device, regime, place):
    assert_a_graph_replays(device, place)
