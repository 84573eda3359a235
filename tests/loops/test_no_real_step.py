"""If no row has any step, gradients are zero, even where the step's derivative is infinite."""

import pytest
import torch
from torch import nn

import rnncells


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.abs().sqrt()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * x.sign() / (2 * x.abs().sqrt())


def root(x):
    return x.abs().sqrt()


def in_place(m, x, h):
    y = x @ m.scaled
    y += 0 * h
    return root(y)


def with_a_force(m, x, h):
    h = h * 1
    (force,) = torch.autograd.grad((h @ m.weight).square().sum(), h, create_graph=True)
    return force * root(x @ m.weight)


STEPS = {
    "weight": lambda m, x, h: root(x @ m.weight),
    "computed weight": lambda m, x, h: root(x @ m.scaled),
    "state": lambda m, x, h: root(x * h),
    "complex": lambda m, x, h: (x * m.turn).sqrt().real,
    "own derivative": lambda m, x, h: Root.apply(x @ m.weight),
    "sparse gradient": lambda m, x, h: root(x * m.table(x[:, 0].long())),
    "torch's cell": lambda m, x, h: root(x * m.stock(x, h)),
    "our cell": lambda m, x, h: root(x * m.ours(x, h)),
    "our layer": lambda m, x, h: root(x * m.layer(x[None], h[None])[0][0]),
    "in place": in_place,
    "derivative inside": with_a_force,
}
MASKS = {"lengths": [0, 0], "mask": torch.zeros(4, 2, dtype=torch.bool)}


def model():
    m = nn.Module()
    m.weight, m.turn = nn.Parameter(torch.randn(3, 3)), nn.Parameter(torch.randn(3) * 1j)
    m.scaled, m.table = 2 * m.weight, nn.Embedding(2, 3, sparse=True)
    m.stock, m.ours, m.layer = nn.GRUCell(3, 3), rnncells.nn.GRUCell(3, 3), rnncells.GRU(3, 3)
    return m


@pytest.mark.filterwarnings("ignore:this step runs in a slow")
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("option", MASKS)
@pytest.mark.parametrize("name", STEPS)
def test_gradients_are_zero(name, option, create_graph, backend):
    m, x, h = model(), torch.randn(4, 2, 3).requires_grad_(), torch.randn(2, 3).requires_grad_()

    def step(x, h):
        h = (STEPS[name](m, x, h) + h @ m.weight).tanh()
        return h, h

    with rnncells.use_backend(backend):
        y, final = rnncells.scan(step, x, h, **{option: MASKS[option]})
        for_state, *others = torch.autograd.grad(
            y.sum() + final.sum(),
            [h, m.weight, x, m.scaled, *m.parameters()],
            create_graph=create_graph,
            allow_unused=True,
        )
    assert not y.any()
    assert torch.equal(final, h)
    assert torch.equal(for_state, torch.ones_like(h))
    assert others[0] is not None
    assert not any(g.to_dense().any() for g in others if g is not None)


def test_second_derivatives_are_zero():
    weight, x = torch.randn(3, 3, requires_grad=True), torch.randn(4, 2, 3)

    def step(x, h):
        h = root((x + h) @ weight)
        return h, h

    y, _ = rnncells.scan(step, x, torch.zeros(2, 3), lengths=[0, 0])
    (first,) = torch.autograd.grad(y.sum(), weight, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), weight)
    assert not second.any()


def test_gradients_by_torch_func_are_zero():
    def loss(weight):
        y, _ = rnncells.scan(
            lambda x, h: (root(x @ weight), h), torch.randn(4, 2, 3), torch.zeros(2), lengths=[0, 0]
        )
        return y.sum()

    assert not torch.func.grad(loss)(torch.randn(3, 3)).any()
