"""Runs a case of `loops.py` through a loop, and compares what two loops give."""

import dataclasses
import math

import torch
from torch.utils._pytree import tree_leaves, tree_map


def plain_loop(step, inputs, state, *, steps=None):
    """What a person writes, with `scan`'s signature. It unbinds, which is the fast way to index."""
    if inputs is None:
        xs = [None] * steps
    elif torch.is_tensor(inputs):
        xs = inputs.unbind()
    else:
        xs = zip(*(x.unbind() for x in inputs), strict=True)
    outputs = []
    for x in xs:
        y, state = step(x, state)
        outputs.append(y)
    return tree_map(lambda *ys: torch.stack(ys), *outputs), state


def on_device(c, device):
    """The case with its tensors there. It moves the module, which the step closes over."""
    c.module.to(device)
    inputs, state = tree_map(lambda x: x if x is None else x.to(device), (c.inputs, c.state))
    return dataclasses.replace(c, inputs=inputs, state=state)


def is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def run(loop, c, train, *, probe=False):
    """One pass: (values, gradients). `probe` weights the loss unevenly and covers the state too."""
    torch.default_generator.manual_seed(1)

    def leaf(x):
        return x.detach().requires_grad_() if train and is_inexact(x) else x

    # The projections that feed a matrix state or a CRF are trained; other inputs are data.
    learned = probe or c.family in ("matrix", "semiring")
    inputs = tree_map(leaf, c.inputs) if learned and c.inputs is not None else c.inputs
    state = tree_map(leaf, c.state) if probe else c.state
    with torch.set_grad_enabled(train):
        values = tree_leaves(loop(c.step, inputs, state, steps=c.steps))
    if not train:
        return values, []
    loss = 0
    for y in (y for y in values if y.requires_grad):
        y = torch.view_as_real(y) if y.is_complex() else y
        if probe:
            y = y * torch.arange(y.numel(), dtype=torch.float64).cos().view(y.shape).to(y)
        loss = loss + y.sum()
    wanted = [*c.module.parameters(), *tree_leaves((inputs, state))]
    wanted = [x for x in wanted if x is not None and x.requires_grad]
    return values, torch.autograd.grad(loss, wanted, materialize_grads=True)


def error(found, expected):
    """The largest error of any tensor, relative to that tensor's largest entry."""
    worst = 0.0
    for a, b in zip(found, expected, strict=True):
        if a.shape != b.shape:
            return math.inf
        a, b = (x.detach().to(torch.complex128) for x in (a, b))
        gap = ((a - b).abs().max() / b.abs().max().clamp(min=1e-3)).item()
        worst = math.inf if math.isnan(gap) else max(worst, gap)
    return worst
