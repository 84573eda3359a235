"""What every back end must get right, in cases where a mistake would raise no error."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import rnncells
from helpers.sampling import one_in
from helpers.support import (
    EMULATED_TARGETS,
    GPU_TARGETS,
    IS_FULL,
    TARGETS,
    assert_close,
    check,
    evaluate,
    on_target,
    twins,
)
from helpers.tracing import gradients, python_loop, unroll
from helpers.user_cells import FUSED, Changeable, Custom, stateful_cell
from rnncells.compiler.planning import plan
from rnncells.runtime.setting import Refused, setting


@pytest.fixture(params=TARGETS + EMULATED_TARGETS)
def device(request):
    with on_target(request.param) as device:
        yield device


def assert_is_its_loop(cell, call, device, batch=2):
    x = torch.randn(3, batch, 4, device=device, requires_grad=True)
    actual = gradients(call(x), [x, *cell.parameters()])
    with on_target("reference"):
        expected = gradients(python_loop(cell, x), [x, *cell.parameters()])
    assert_close(actual, expected)
    with torch.no_grad():
        assert_close(call(x), expected[0])


@pytest.mark.parametrize("make", [lambda: rnncells.GRUCell(4, 6), Changeable], ids=["ours", "own"])
def test_weights_changed_through_data_reach_a_cell_and_its_gradients(device, make):
    cell = make().to(device)
    for change in (lambda p: p, lambda p: p.mul_(-0.5), lambda p: p.copy_(torch.rand_like(p))):
        for param in cell.parameters():
            change(param.data)
        assert_is_its_loop(cell, cell.unroll, device)
        assert_is_its_loop(cell, lambda x: python_loop(cell, x), device)


@one_in(2)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_changed_cell_gets_new_kernels(device, compiled):
    """``test_changed_cells`` has the many ways, which Dynamo notices for all back ends."""
    cell = Changeable().to(device)
    cell.plain, layer = cell.plain.to(device), rnncells.Recurrent(cell)
    torch._dynamo.reset_code(rnncells.Recurrent.forward.__code__)
    call = torch.compile(layer, fullgraph=True, backend="eager") if compiled else layer
    x = torch.randn(3, 2, 4, device=device)
    before = call(x)
    cell.alpha, cell.scale[0], cell.inner = 0.9, 2.0, torch.nn.ELU()
    cell.eval().h2h.register_forward_hook(lambda module, x, y: y * 3)
    assert_close(call(x), python_loop(cell, x))
    assert not torch.allclose(before[0], call(x)[0])


def test_a_step_that_reads_the_batch_size(device):
    cell = Custom(FUSED["divides by B"]).to(device)
    for batch in (2, 3):
        assert_is_its_loop(cell, cell.unroll, device, batch)


@pytest.mark.parametrize("backend", GPU_TARGETS + EMULATED_TARGETS)
def test_a_gpu_back_end_refuses_a_step_that_needs_the_plain_loop(backend):
    for name in ("branch on data", "batch norm", "counter"):
        with on_target(backend) as device, pytest.raises(Refused):
            stateful_cell(name).to(device).unroll(torch.randn(3, 3, 4, device=device))


def test_two_dropout_masks_are_drawn_anew_each_step_and_match_the_reference(device):
    own = Custom(lambda cell, y, h: F.dropout(y * 0 + 1, 0.5) + F.dropout(y * 0 + 2, 0.5))
    cell, args = rnncells.DropoutWrapper(own, 0.3, 0.3), (torch.randn(4, 5, 4),)
    y, _ = cell.to(device).unroll(args[0].to(device))
    assert y.unique().tolist() == [0, 2, 4, 6]
    assert not any(itertools.starmap(torch.equal, itertools.combinations(y, 2)))
    if device.type == "cpu":  # elsewhere a step's own draws are not the plain loop's
        with on_target("reference"):
            expected = evaluate(cell, args, call=unroll)
        assert_close(evaluate(cell, args, call=unroll), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("kind", ["lstm", "gru", "relu"])
def test_nan_and_infinity_spread_as_in_torch(device, kind):
    ours, theirs = twins(kind, 4, 6)
    x = torch.randn(3, 4, 4)
    x[1, 0, 2], x[1, 1, 0], x[2, 2, 3] = torch.nan, torch.inf, -torch.inf
    actual, expected = evaluate(ours, (x,), device), evaluate(theirs, (x,))
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)


def test_tanh_keeps_its_relative_accuracy_near_zero(device):
    layer = rnncells.RNN(1, 1, bias=False, device=device)
    layer.weight_ih_l0.data.fill_(1)
    x = torch.logspace(-30, 0, 31).view(1, -1, 1)
    torch.testing.assert_close(layer(x.to(device))[0].cpu(), x.tanh(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_types_keep_the_state_and_the_sums_in_float32(device, dtype):
    """From ``big`` upward the type holds only even numbers, so adding 1 in it would be lost."""
    if setting.name == "reference":
        pytest.skip("it is PyTorch's own arithmetic")
    big, options = 2 / torch.finfo(dtype).eps, {"device": device, "dtype": dtype}
    gain, x = torch.ones(1, **options, requires_grad=True), torch.ones(10, 2, 1, **options)
    x[[0, -1]] = big
    _, h = rnncells.scan(lambda x, h: ((), h + gain * x), x, torch.zeros(2, 1, **options))
    assert h.flatten().tolist() == [2 * big + 8] * 2
    assert torch.autograd.grad(h.sum(), gain)[0].item() == 4 * big + 16


@pytest.mark.parametrize("flush", [False, True])
def test_the_callers_treatment_of_denormals_is_left_as_it_was(device, flush):
    layer, tiny = rnncells.GRU(4, 6, device=device), torch.tensor(1e-39)
    if not torch.set_flush_denormal(flush):
        pytest.skip("this processor has no such flag")
    try:
        layer(torch.randn(3, 2, 4, device=device))[0].sum().backward()
        doubled = tiny * 2
    finally:
        torch.set_flush_denormal(False)
    assert (doubled.item() == 0) == flush


@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_results_are_contiguous_and_share_memory_with_nothing(device, steps, training):
    x, h = torch.randn(2, steps, 4, device=device), torch.randn(1, 2, 4, device=device)
    layer, cell = rnncells.GRU(4, 4, batch_first=True, device=device), rnncells.GRUCell(4, 4)
    with torch.set_grad_enabled(training):
        results = [layer(x, h), cell.to(device).unroll(x, h[0], batch_first=True)]
        results.append(rnncells.scan(lambda x, h: (x, h), x, h[0], batch_first=True))
    used = [y for y in tree_leaves((x, h, results)) if y.numel()]
    assert len({y.untyped_storage().data_ptr() for y in used}) == len(used)
    for y in tree_leaves(results):
        y.view(-1).mul_(2)


def test_grad_mode_alone_decides_what_is_saved(device):
    ours, theirs = (layer.eval() for layer in twins("gru", 4, 6, 2, dropout=0.5))
    args, saved = (torch.randn(3, 2, 4),), []
    check(ours, args, evaluate(theirs, args), device)
    with torch.no_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        y, _ = ours.train().to(device)(args[0].to(device))
    assert not (saved or y.requires_grad)
    assert not torch.allclose(y.cpu(), theirs(*args)[0], atol=1e-3)  # dropout is on


def test_nothing_is_planned_for_a_new_length_or_batch(device):
    layer, misses = rnncells.GRU(4, 6, device=device), []
    for leading in ((2, 1), (3, 17)):
        layer(torch.randn(*leading, 4, device=device))[0].sum().backward()
        with torch.no_grad():
            layer(torch.randn(*leading, 4, device=device))
        misses.append([planner.cache_info().misses for planner in (plan.inference, plan.training)])
    assert misses[0] == misses[1]


@pytest.mark.parametrize(("kind", "hidden"), [("gru", 20), ("lstm", 40), ("tanh", 1150)])
def test_sizes_that_are_no_multiple_of_the_vector_width(device, kind, hidden):
    if hidden > 1000 and setting.name == "triton" and device.type == "cpu":
        pytest.skip("too slow in Triton's interpreter")
    if hidden > 1000 and setting.name in EMULATED_TARGETS and not IS_FULL:
        pytest.skip("slow in the emulator; make ptx-check runs it")
    ours, theirs = twins(kind, 3, hidden)
    args = (torch.randn(2, 2, 3),)
    check(ours, args, evaluate(theirs, args), device)
