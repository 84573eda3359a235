"""The dtypes of results under autocast, and what must not be rounded on the way to them."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import rnncells
from helpers.engine_calls import operand_types
from helpers.sampling import one_in
from helpers.support import (
    CPU_TARGETS,
    GPU_TARGETS,
    MASKS,
    assert_close,
    evaluate,
    on_target,
    run_step,
    tensors,
)
from rnncells.backends import cpu
from rnncells.backends.walk import Walk
from rnncells.compiler.ir import stored
from rnncells.runtime import routing
from rnncells.runtime.dtypes import Dtypes
from rnncells.runtime.setting import logging_routes

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
ROUTES = ["short", "general", "reference", "no engine", "compiled", "compiled, no engine"]


@contextlib.contextmanager
def routed(route):
    """Gives a function that prepares a callable for the route."""
    torch.compiler.reset()
    with contextlib.ExitStack() as stack:
        if route == "general":
            stack.enter_context(mock.patch.object(routing, "is_plain_cpu_call", lambda: False))
        if route == "reference":
            stack.enter_context(rnncells.use_backend("reference"))
        if "no engine" in route:
            stack.enter_context(mock.patch.object(cpu, "engine", lambda: None))
        if "compiled" in route:
            yield lambda call: torch.compile(call, fullgraph=True, backend="aot_eager")
        else:
            yield lambda call: call


def slow_lstm():
    """Its c grows by less per step than 16 bits can add to it."""
    layer = rnncells.LSTM(2, 3, forget_bias=8.0)
    with torch.no_grad():
        layer.weight_hh_l0.mul_(0.01), layer.weight_ih_l0.mul_(0.01)
        layer.bias_ih_l0[:3], layer.bias_ih_l0[6:9] = -5.0, 1.0
    return layer


@one_in(2)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("route", ROUTES)
@torch.no_grad()
def test_a_streamed_lstm_matches_its_whole_run(route, dtype):
    layer, x = slow_lstm(), torch.ones(800, 2, 2)
    expected, state = layer(x)[1], None
    with routed(route) as prepared, torch.autocast("cpu", dtype):
        call = prepared(layer)
        y, whole = call(x)
        for step in x.split(1):
            state = call(step, state)[1]
    assert (y.dtype, whole[0].dtype, whole[1].dtype) == (dtype, F32, F32)
    torch.testing.assert_close(state, whole, rtol=1e-4, atol=0)
    torch.testing.assert_close(state, expected, rtol=1e-3, atol=0)


@one_in(2)
@pytest.mark.parametrize("masks", [{}, {"lengths": MASKS["lengths"]}, MASKS], ids=len)
@pytest.mark.parametrize("given", [F32, BF16], ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_training_matches_float64_and_keeps_the_state_in_float32(route, given, masks):
    layer = rnncells.LSTM(4, 5, 2, bidirectional=True)
    args = (torch.randn(4, 3, 4), torch.randn(4, 3, 5), torch.randn(4, 3, 5))
    masks = {name: torch.tensor(mask) for name, mask in masks.items()}

    def call(layer, x, h, c):
        with torch.autocast("cpu"):
            y, state = prepared(layer)(x.to(given), (h.to(given), c), **masks)
        assert [t.dtype for t in (y, *state)] == [BF16, F32, F32]
        assert not masks or torch.equal(state[1][:, 1], c[:, 1])  # the row with no step
        return y, state

    expected = evaluate(layer, args, call=lambda layer, x, *state: layer(x, state, **masks))
    with routed(route) as prepared:
        assert_close(evaluate(layer, args, dtype=F32, call=call), expected, BF16)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program(strict):
    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = slow_lstm()

        def forward(self, x, state):
            with torch.autocast("cpu"):
                return self.layer(x, state)

    model, args = Mixed(), (torch.ones(3, 2, 2), (torch.rand(1, 2, 3), torch.rand(1, 2, 3) + 300))
    y, state = torch.export.export(model, args, strict=strict).module()(*args)
    assert y.dtype == BF16
    torch.testing.assert_close(state, model.layer(*args)[1])


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("route", ["short", "general", "no engine"])
def test_a_built_in_cells_unroll(route, grad):
    cell, x = slow_lstm().unfuse()[0], torch.ones(3, 2, 2)
    state = rnncells.LSTMState(torch.rand(2, 3), torch.rand(2, 3) + 300)
    with routed(route), torch.autocast("cpu"), torch.set_grad_enabled(grad):
        y, found = cell.unroll(x, state)
    assert y.dtype == BF16
    torch.testing.assert_close(found, cell.unroll(x, state)[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("least", [0, 2**20], ids=["16-bit products", "float32"])
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
def test_torchs_cells_keep_their_state_in_float32(monkeypatch, name, grad, batch, least):
    monkeypatch.setattr(rnncells.nn.cells, "_LEAST_ON_CPU", least)
    cell, x = getattr(rnncells.nn, name)(2, 3), torch.randn(*batch, 2)
    for module in (cell, copy.deepcopy(cell).bfloat16()):
        with torch.autocast("cpu"), torch.set_grad_enabled(grad):
            state = module(x.bfloat16(), module(x))
        assert {h.dtype for h in tensors(state)} == {F32}
        assert not any(torch.equal(h, h.bfloat16().float()) for h in tensors(state))
        assert_close(state, cell(x, cell(x)), BF16)
    with torch.autocast("cpu"), pytest.raises((RuntimeError, ValueError)):
        cell(torch.randn(5, 2), state)


@pytest.mark.parametrize("bias", ["both", "none", "one"])
@pytest.mark.parametrize(("rows", "products"), [(2, F32), (128, BF16)])
def test_torchs_cells_multiply_in_16_bits_when_they_are_large(rows, products, bias):
    cell, x = rnncells.nn.LSTMCell(32, 32, bias != "none"), torch.randn(rows, 32)
    cell.bias_ih = None if bias == "one" else cell.bias_ih
    state, seen = (torch.rand(rows, 32), torch.rand(rows, 32) + 300), set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if "mm" in function.__name__:
                seen.add(result.dtype)
            return result

    with torch.no_grad():  # the forget gate is 1, which shows whether c is rounded
        x[:, 0], cell.weight_ih[32:64, 0] = 1, 30
    with torch.autocast("cpu"), Products():
        found = cell(x, state)
    assert seen == {products}
    torch.testing.assert_close(found, cell(x, state), rtol=0, atol=0.02)


def two_tracks(params, inputs, states):
    """Only a product reads ``x``. None reads the reward, the total or the discount."""
    (weight, discount), (x, reward), (h, total) = params, inputs, states
    h, total = torch.tanh(F.linear(torch.cat([x, h], 1), weight)), reward + discount * total
    return (h, total), (h, total)


def run_two_tracks(operands, dtypes, walk):
    outputs, finals = run_step(
        (two_tracks,), operands[:2], operands[2:4], operands[4:], walk, dtypes=dtypes
    )
    return [*outputs, *finals]


@pytest.mark.parametrize("products", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("name", [CPU_TARGETS[0], "compiled", "reference", *GPU_TARGETS[:1]])
def test_what_no_product_reads_is_never_rounded(name, products):
    shapes = [(3, 5), (3,), (4, 3, 2), (4, 3, 3), (1, 3, 3), (1, 3, 3)]
    walk = Walk(4, 3, lengths=torch.tensor(MASKS["lengths"]))
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def with_gradients(results):
        return results, torch.autograd.grad([y.float().sin().sum() for y in results], operands)

    def untouched(results, gradients):
        return results[1::2], gradients[1::2]

    expected = with_gradients(run_two_tracks(operands, None, walk))
    dtypes = Dtypes(products, (F16, F32), (BF16, F32))
    with routed(name) as prepared, on_target(name.replace("compiled", "auto")) as device:
        with torch.autocast(device.type, F16):
            results = prepared(run_two_tracks)([x.to(device) for x in operands], dtypes, walk)
        found = with_gradients(results)
    assert [y.dtype for y in results] == [F16, F32, BF16, F32]
    assert_close(found, expected, BF16)
    assert_close(untouched(*found), untouched(*expected), F32)


@pytest.mark.skipif(not cpu.multiplies_in(BF16), reason="no bfloat16 products")
def test_products_stay_in_bfloat16_beside_float32_arrays():
    operands = [torch.randn(s) for s in [(3, 5), (3,), (4, 3, 2), (4, 3, 3), (1, 3, 3), (1, 3, 3)]]
    with operand_types() as seen, torch.autocast("cpu"):
        for products in (BF16, F32):
            run_two_tracks(operands, Dtypes(products, (F32, F32), (F32, F32)), Walk(4, 3))
    assert seen == [(BF16, F32), (F32, F32)]


def test_nothing_is_cast_for_a_step_that_is_not_traced():
    def step(params, inputs, states):
        return inputs, [states[0] + inputs[0]]

    x, h = torch.ones(2, 3, 4), torch.zeros(1, 3, 4, dtype=torch.float64)
    with torch.autocast("cpu"):
        (y,), (h,) = run_step((step,), [], [x], [h], Walk(2, 3), refusal="it is plain Python")
    assert (y.dtype, h.dtype) == (F32, torch.float64)


def test_only_a_layers_graph_is_marked_as_one():
    layer, x = rnncells.GRU(4, 5), torch.randn(3, 2, 4)
    with logging_routes() as entries:
        layer(x), layer.unfuse()[0].unroll(x)
    assert [stored.loads(route.step.graph).is_layer for route, _ in entries] == [True, False]
    assert '"is_layer":true' in str(torch.export.export(layer, (x,)).graph)
