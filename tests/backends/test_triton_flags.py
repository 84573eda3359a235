"""Which of torch's precision flags a step follows, and the products that cuBLAS cannot do then."""

import dataclasses
import os
from unittest import mock

import pytest
import torch

import rnncells
from helpers.gpu_checks import forced, loop_results
from helpers.graphs import Step, chained, narrow, stock
from helpers.isolated import isolated, linux_only
from helpers.support import assert_close, on_target, tf32
from rnncells.backends.gpu import regimes
from rnncells.backends.gpu.call import GpuCall
from rnncells.backends.walk import Walk
from rnncells.compat import flags
from rnncells.runtime import fused
from rnncells.testing import check_cell

pytest.importorskip("triton")

MATMUL = torch.backends.cuda.matmul

# A user's statements, and whether layers and other steps then use TF32.
SETTINGS = {
    "pass": (True, False),
    "backends.cuda.matmul.allow_tf32 = True": (True, True),
    "backends.cudnn.allow_tf32 = False": (False, False),
    "torch.set_float32_matmul_precision('high')": (True, True),
    "torch.set_float32_matmul_precision('medium')": (True, True),
    "backends.fp32_precision = 'tf32'": (True, True),
    "backends.cudnn.fp32_precision = 'tf32'": (True, True),
    "backends.cudnn.conv.fp32_precision = 'ieee'": (True, False),
    "backends.cuda.matmul.fp32_precision = 'tf32'": (True, True),
    "backends.fp32_precision = 'tf32'; backends.cuda.matmul.allow_tf32 = False": (True, False),
    "backends.cudnn.allow_tf32 = False; backends.cuda.matmul.fp32_precision = 'tf32'": (
        False,
        True,
    ),
    "os.environ['NVIDIA_TF32_OVERRIDE'] = '0'": (False, False),
}


def tf32_after(statements):
    exec(statements, {"torch": torch, "backends": torch.backends, "os": os})
    found = [regimes.precision_of(torch.float32, is_layer) == "tf32" for is_layer in (True, False)]
    return tuple(found)


@linux_only
@pytest.mark.parametrize("statements", SETTINGS)
def test_every_way_to_set_a_flag_is_followed(statements):
    assert isolated(tf32_after, statements) == SETTINGS[statements]


@pytest.mark.parametrize("allowed", [False, True])
def test_public_names_serve_without_torchs_getter(monkeypatch, allowed):
    monkeypatch.setattr(flags, "_fp32_precision", None)
    with tf32(allowed):
        assert flags.allows_tf32("rnn") == flags.allows_tf32("matmul") == allowed
        with monkeypatch.context() as patch:
            patch.delattr(torch._C, "_get_fp32_precision_getter")
            assert flags.allows_tf32("rnn") == flags.allows_tf32("matmul") == allowed


@pytest.fixture
def device():
    accumulates_in_fp16 = MATMUL.allow_fp16_accumulation
    with on_target("triton") as device:
        yield device
    MATMUL.allow_fp16_accumulation = accumulates_in_fp16


def set_flags(monkeypatch, rnn, matmul):
    """From then on, no flag can be set. The ``device`` fixture puts them back."""
    torch.backends.cudnn.allow_tf32, MATMUL.allow_tf32 = rnn, matmul
    for name in ("_set_fp32_precision_setter", "_set_cublas_allow_tf32"):
        monkeypatch.setattr(torch._C, name, lambda *args: pytest.fail("a flag was set"))


def test_check_cell_runs_with_the_newer_flags_set(device):
    MATMUL.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "tf32"
    with pytest.raises(RuntimeError, match="legacy"):
        _ = torch.backends.cudnn.allow_tf32
    with regimes.collect_used() as found:
        check_cell(rnncells.RNNCell(3, 4), torch.randn(3, 2, 3))
    assert found


@pytest.mark.parametrize("is_layer", [False, True])
@pytest.mark.parametrize("rnn", [False, True])
@pytest.mark.parametrize("matmul", [False, True])
def test_a_step_follows_its_own_flag_and_sets_none(device, is_layer, rnn, matmul):
    step = Step((16,), (16,))
    x, h = step.leaves
    graph = step.graph((step.linear(x, 16),), (step.linear(h, 16),))
    loop = forced(dataclasses.replace(graph, is_layer=is_layer), Walk(2, 1))
    nearly_one = 1 - 2**-13  # TF32 has 1 for it
    operands = [torch.ones(2, 1, 16), torch.ones(1, 1, 16), torch.eye(16), torch.eye(16)]
    operands = [(nearly_one * x).to(device).requires_grad_() for x in operands]
    with pytest.MonkeyPatch.context() as patch, mock.patch("torch.mm", wraps=torch.mm) as mm:
        set_flags(patch, rnn, matmul)
        output, final = fused.run(loop, operands)
        gradients = torch.autograd.grad(output, operands[:3:2], torch.full_like(output, nearly_one))
    is_tf32 = rnn if is_layer else matmul
    assert bool((final == 1).all()) == is_tf32
    assert mm.called == (is_tf32 == matmul)
    if not mm.called:
        found = [output, gradients[0], gradients[1] / 2]
        assert [bool((y == 1).all()) for y in found] == [is_tf32] * 3


WALKS = {
    "lengths": Walk(4, 3, (False, True), True, torch.tensor([2, 0, 4])),
    "packed": Walk(3, 3, batch_sizes=torch.tensor([3, 2, 1])),
    "two shares": Walk(3, 90, (False, True)),
}


@pytest.mark.parametrize(
    ("graph", "walk", "kind"),
    [
        (lambda: stock("LSTM", 37), "two shares", "fp32"),  # a weight has two tiles
        (lambda: stock("GRU", 70), "packed", "fp32"),  # and here two each way
        (lambda: chained(19), "lengths", "fp32"),
        (lambda: narrow(19), "lengths", "fp32"),
        (lambda: stock("LSTM", 9, 5), "lengths", "tf32"),
        (lambda: stock("GRU", 9), "lengths", "fp16"),
    ],
)
def test_products_that_cublas_would_do_in_another_precision(device, monkeypatch, graph, walk, kind):
    graph, walk = dataclasses.replace(graph(), is_layer=True), WALKS[walk]
    expected = loop_results(graph, walk, "cpu", torch.float64, fused.plainly)
    dtype = torch.float16 if kind == "fp16" else torch.float32
    MATMUL.allow_fp16_accumulation = True
    monkeypatch.setattr(GpuCall, "_product", lambda *args: pytest.fail("cuBLAS was called"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "addmm_", lambda *args: pytest.fail("cuBLAS was called"))
        set_flags(patch, rnn=kind == "tf32", matmul=kind != "tf32")
        found = loop_results(graph, walk, device, dtype, fused.run)
    assert_close(found, expected, torch.float32 if kind == "fp32" else torch.float16)
