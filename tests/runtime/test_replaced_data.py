"""``tensor.data = new`` between the two passes changes no gradient."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

import rnncells
from helpers.support import GPU_TARGETS, assert_close, on_target, random_state, tensors, twins
from rnncells.backends import cpu
from rnncells.runtime import routing
from rnncells.runtime.floor import operation

ROUTES = ["short", "general", "reference", "no engine", "no engine, as cuDNN", "exported"]
COMPILED = ["aot_eager", "inductor", "aot_eager, no engine"]


@contextlib.contextmanager
def routed(route):
    with contextlib.ExitStack() as stack:
        if route == "general":
            stack.enter_context(mock.patch.object(routing, "is_plain_cpu_call", lambda: False))
        if "no engine" in route:
            stack.enter_context(mock.patch.object(cpu, "engine", lambda: None))
        if "cuDNN" in route:
            stack.enter_context(mock.patch.object(operation, "DERIVED_TWICE", ()))
        yield stack.enter_context(
            on_target(route if route in (*GPU_TARGETS, "reference") else "auto")
        )


def gradients(route, kind, replaces, order=1, computed=False, packed=None):
    torch.manual_seed(0), torch.compiler.reset()
    with routed(route) as device:
        layer = twins(kind, 4, 4, 2, device=device)[0]
        leaves = [
            t.to(device).requires_grad_()
            for t in (torch.randn(3, 2, 4), *tensors(random_state(layer, 2)))
        ]
        leaves[0] = leaves[0].detach().flatten(0, 1).requires_grad_() if packed else leaves[0]
        x, *states = given = [t * 1 for t in leaves] if computed else leaves
        x = PackedSequence(x, torch.tensor(packed)) if packed else x
        args, call = (x, tuple(states) if kind == "lstm" else states[0]), layer
        if route == "exported":
            call = torch.export.export(layer, args).module()
        if route in COMPILED:
            call = torch.compile(layer, fullgraph=True, backend=route.partition(",")[0])
        loss = sum(y.sin().sum() for y in tensors(call(*args)))
        sources = [*leaves, *call.parameters()]
        for tensor in (*given, *call.parameters()) if replaces else ():
            tensor.data = torch.full_like(tensor, torch.nan)
        found = torch.autograd.grad(loss, sources, create_graph=order == 2)
        return (
            found if order == 1 else torch.autograd.grad([g.square().sum() for g in found], sources)
        )


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("route", ROUTES)
def test_gradients_are_unchanged_on_every_route(route, kind, order, computed):
    expected = gradients("reference", kind, False, order)
    assert_close(gradients(route, kind, True, order, computed), expected)


@pytest.mark.parametrize("route", [*COMPILED, *GPU_TARGETS])
def test_compiled_and_on_a_gpu(route):
    assert_close(gradients(route, "gru", True), gradients("reference", "gru", False))


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize("route", ["short", "no engine"])
@pytest.mark.parametrize("sizes", [[2, 2, 1, 1], [2, 2, 2]], ids=str)
def test_packed_input(route, kind, sizes):
    expected = gradients("reference", kind, False, packed=sizes)
    assert_close(gradients(route, kind, True, packed=sizes), expected)


@pytest.mark.parametrize("route", ["short", "general", "no engine"])
def test_a_weight_changed_in_place_still_raises(route):
    layer = rnncells.LSTM(4, 4)
    with routed(route):
        y, _ = layer(torch.randn(3, 2, 4))
    layer.weight_hh_l0.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_cell_with_vectors(backend):
    cell, x = rnncells.LSTMCell(4, 4, peepholes=True, layer_norm=True), torch.randn(3, 2, 4)
    with rnncells.use_backend(backend):
        loss = cell.unroll(x)[0].sin().sum()
    expected = torch.autograd.grad(loss, cell.parameters(), retain_graph=True)
    for tensor in (x, *cell.parameters()):
        tensor.data = torch.full_like(tensor, torch.nan)
    assert_close(torch.autograd.grad(loss, cell.parameters()), expected)
