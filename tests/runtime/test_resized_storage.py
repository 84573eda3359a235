"""A tensor whose storage was freed or resized, as FSDP and offloading do, raises an error."""

import pytest
import torch

import rnncells
from helpers.support import CPU_TARGETS, GPU_TARGETS, assert_close, evaluate, on_target
from helpers.user_cells import Changeable

TARGETS = [CPU_TARGETS[0], *GPU_TARGETS]


def freed(x):
    x.untyped_storage().resize_(0)


def shortened(x):
    x.untyped_storage().resize_(x.untyped_storage().nbytes() - 1)


def freed_as_a_part(x):
    """Its address is then its offset, which is not null."""
    x.data = torch.cat([x.flatten(), x.flatten()])[x.numel() :].view_as(x)
    freed(x)


def freed_when_strided(x):
    x.data = torch.stack([x, x], -1)[..., 1]
    freed(x)


def cut(x):
    x.data = x[..., 1:].clone()


def retyped(x):
    x.data = x.half()


CHANGES = [freed, shortened, freed_as_a_part, freed_when_strided, cut, retyped]


def assert_raises_while_changed(tensor, change, call):
    before = tensor.data
    tensor.data = before.clone()
    change(tensor)
    try:
        with pytest.raises((ValueError, RuntimeError), match=r"storage|not fit|must have|dtype"):
            call()
    finally:
        tensor.data = before


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", TARGETS)
def test_a_weight_changed_before_the_forward_pass(name, change):
    layer, x = rnncells.GRU(4, 6, bidirectional=True), torch.randn(2, 3, 4)
    with on_target("reference"):
        expected = evaluate(layer, (x,))
    with on_target(name) as device:
        layer, x = layer.to(device), x.to(device).requires_grad_()
        for weight in (layer.weight_hh_l0_reverse, layer.bias_ih_l0):
            assert_raises_while_changed(weight, change, lambda: layer(x))
            assert_raises_while_changed(weight, change, torch.no_grad()(lambda: layer(x)))
        assert_close(evaluate(layer, (x,), device, torch.float32), expected, torch.float32)


@pytest.mark.parametrize("change", [freed, shortened])
@pytest.mark.parametrize("name", TARGETS)
def test_a_storage_changed_before_the_backward_pass(name, change):
    with on_target(name) as device:
        layer = rnncells.GRU(4, 6, bidirectional=True, device=device)
        x = torch.randn(2, 3, 4, device=device, requires_grad=True)
        y = layer(x)[0].sum()
        expected = torch.autograd.grad(y, x, retain_graph=True)
        for saved in (layer.weight_hh_l0_reverse, x):
            values = saved.untyped_storage().clone()
            change(saved)
            with pytest.raises(ValueError, match="storage"):
                y.backward(retain_graph=True)
            saved.untyped_storage().resize_(values.nbytes()).copy_(values)
        assert_close(torch.autograd.grad(y, x), expected)


@pytest.mark.parametrize("change", [freed, shortened, freed_as_a_part])
@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        (lambda: rnncells.LSTMCell(4, 6), (3, 4), torch.float32),
        (lambda: rnncells.nn.GRUCell(4, 6), (3, 4), torch.float32),
        (lambda: rnncells.Recurrent(rnncells.GRUCell(4, 6)), (2, 3, 4), torch.float32),
        (lambda: rnncells.Recurrent(Changeable()), (2, 3, 4), torch.float32),
        (lambda: rnncells.LSTM(4, 6), (2, 3, 4), torch.float16),
        (lambda: rnncells.LSTM(4, 6), (2, 3, 4), torch.bfloat16),
    ],
)
@torch.no_grad()
def test_a_changed_weight_raises_on_every_route_to_the_engine(make, shape, dtype, change):
    module, x = make().to(dtype), torch.randn(shape, dtype=dtype)
    expected = module(x)
    weight = next(p for p in module.parameters() if p.dim() == 2)
    assert_raises_while_changed(weight, change, lambda: module(x))
    assert_close(module(x), expected)
