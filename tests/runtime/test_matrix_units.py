"""Large stock calls go to torch where it has matrix units. The processor's answer is faked."""

import contextlib
from unittest import mock

import pytest
import torch

import rnncells
from helpers.support import assert_close, check, evaluate, float32_as_bfloat16, threads, twins
from rnncells.compat.probes import constant
from rnncells.runtime import matrix_units, shortcut
from rnncells.runtime.floor import operation, repeats

BF16 = torch.bfloat16
AMX, APPLE = {"amx_bf16": True}, {"neon": True}


@contextlib.contextmanager
def units(dtype):
    """One thread, for which 16 rows of 256 are enough."""
    with (
        mock.patch.object(matrix_units, "dtype", constant(lambda: dtype)),
        mock.patch.object(shortcut, "_known", {}),
        mock.patch.object(repeats, "known", set()),
        threads(1),
    ):
        yield


def torchs_dtypes(function, *args, **kwargs):
    """Those in which torch's operation ran."""
    with mock.patch.object(operation, "_operation", wraps=operation._operation) as spy:
        function(*args, **kwargs)
    return {call.args[1].dtype for call in spy.call_args_list}


@pytest.mark.parametrize(
    ("capabilities", "blas", "expected"),
    [
        (AMX, "mkl", BF16),
        (APPLE, "accelerate", torch.float32),
        (APPLE, "open", None),
        ({}, "", None),
    ],
)
def test_the_units_come_from_the_processor_and_torchs_build(
    monkeypatch, capabilities, blas, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.__config__, "show", lambda: f"settings: BLAS_INFO={blas}, ")
    assert matrix_units.find_dtype() == expected


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    ("width", "rows", "count", "is_torchs"),
    [(256, 16, 1, True), (255, 64, 1, False), (512, 15, 1, False), (256, 16, 3, False)],
)
def test_only_a_large_call_is_torchs(width, rows, count, is_torchs, batch_first):
    layer = rnncells.RNN(2, width, batch_first=batch_first)
    x = torch.randn((rows, 2, 2) if batch_first else (2, rows, 2))
    with units(torch.float32), threads(count):
        assert bool(torchs_dtypes(layer, x)) == is_torchs
        assert (matrix_units.WHY in rnncells.explain(layer, x)) == is_torchs


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_results_hold_in_the_units_dtype(kind, dtype):
    layer, theirs = twins(kind, 2, 256)
    args = (torch.randn(2, 16, 2),)
    expected = evaluate(theirs, args)
    with units(dtype):
        assert torchs_dtypes(check, layer, args, expected, "cpu", dtype) == {dtype}


def test_other_calls_stay_on_the_engine():
    layer, x = rnncells.RNN(2, 256), torch.randn(2, 16, 2)
    with units(torch.float32):
        with rnncells.use_backend("cpu"):
            assert not torchs_dtypes(layer, x)
            assert "back end: cpu" in rnncells.explain(layer, x)
        assert not torchs_dtypes(rnncells.quantize(rnncells.RNN(2, 256)), x)
        assert not torchs_dtypes(rnncells.LSTMCell(2, 256, layer_norm=True).unroll, x)
        assert not torchs_dtypes(layer.double(), x.double())
    with units(BF16):
        assert not torchs_dtypes(layer.float(), x)


def test_under_autocast_a_given_state_is_not_rounded():
    layer, x = rnncells.RNN(2, 256), torch.randn(2, 16, 2)
    with units(BF16), torch.autocast("cpu"):
        assert torchs_dtypes(layer, x) == {BF16}
        y, state = layer(x)
        assert (y.dtype, state.dtype) == (BF16, torch.float32)
        assert not torchs_dtypes(layer, x, state)


def test_float32_goes_to_amx_where_torch_would_round_it():
    x = torch.randn(2, 16, 2)
    with units(BF16), float32_as_bfloat16("matmul"):
        assert torchs_dtypes(rnncells.GRU(2, 256), x) == {torch.float32}
        assert not torchs_dtypes(rnncells.LSTM(2, 256), x)


def test_a_large_step_is_torchs_cell():
    cell, x = rnncells.nn.RNNCell(2, 256), torch.randn(16, 2)
    with units(torch.float32), mock.patch.object(torch.nn.RNNCell, "forward") as theirs:
        cell(x[:15])
        with rnncells.use_backend("cpu"):
            cell(x)
        assert not theirs.called
        assert cell(x) is theirs.return_value


def test_a_large_int8_step_stays_on_the_engine():
    cell, x, h = (
        rnncells.quantize(rnncells.RNNCell(2, 256)),
        torch.randn(16, 2),
        torch.randn(16, 256),
    )
    expected = cell(x, h)
    with units(torch.float32):
        torch.testing.assert_close(cell(x, h), expected, rtol=0, atol=0)


def test_a_compiled_layer_decides_at_each_call():
    torch.compiler.reset()
    layer, theirs = twins("tanh", 2, 256)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with units(torch.float32), torch.no_grad():
        for rows, expected in ((16, {torch.float32}), (3, set())):
            x = torch.randn(2, rows, 2)
            torch._dynamo.mark_dynamic(x, 1)
            with torch.compiler.set_stance("default" if expected else "fail_on_recompile"):
                assert torchs_dtypes(compiled, x) == expected
                assert_close(compiled(x), theirs(x))
