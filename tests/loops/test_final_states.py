"""A loop's final state is a tensor of its own, as that of a Python loop is."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import rnncells


def dense(weight, x, h):
    h = (x + h @ weight).tanh()
    return h, h


def rotating(weight, x, h):
    h = 0.5j * h + x @ weight
    return h.real, h


def with_work_after(weight, x, h):
    y, h = dense(weight, x, h)
    return y.exp().lgamma(), h


def scanned(step, state, row=slice(None)):
    weight = torch.randn(3, 3, requires_grad=True)
    return lambda x, **masks: rnncells.scan(
        lambda x, h: step(weight, x, h), x[:, row], state, **masks
    )


def with_a_frozen_weight():
    cell = rnncells.LSTMCell(3, 3)
    next(cell.parameters()).requires_grad_(False)
    return cell.unroll


LOOPS = {
    "cell": lambda: rnncells.GRUCell(3, 3).unroll,
    "frozen weight": with_a_frozen_weight,
    "wrapper": lambda: rnncells.ZoneoutCell(rnncells.LSTMCell(3, 3), 0.1, 0.1).unroll,
    "scan": lambda: scanned(dense, torch.zeros(2, 3)),
    "complex": lambda: scanned(rotating, torch.zeros(2, 3, dtype=torch.complex64)),
    "work after the loop": lambda: scanned(with_work_after, torch.zeros(2, 3)),
    "no batch": lambda: scanned(dense, torch.zeros(3), row=0),
}


@pytest.mark.parametrize("option", [None, "mask", "resets"])
@pytest.mark.parametrize("name", LOOPS)
def test_the_final_state_detaches_in_place(name, option):
    loop, x = LOOPS[name](), torch.randn(5, 2, 3)
    flags = x[:, 0, 0] > 0 if name == "no batch" else x[:, :, 0] > 0
    for _ in range(3):  # a repeated call takes another way
        _, state = loop(x, **({option: flags} if option else {}))
        for h in tree_leaves(state):
            values = h.detach().clone()
            assert h.requires_grad
            assert not h.detach_().requires_grad
            assert torch.equal(h, values)
