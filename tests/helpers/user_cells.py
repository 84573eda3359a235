"""Cells as a user would write them, with steps that fuse (``FUSED``) or do not (``PLAIN``)."""

import random
import types

import torch
import torch.nn.functional as F
from torch import nn

import rnncells
from helpers.support import assert_close
from helpers.tracing import gradients, python_loop

GAIN = 1.0


class Custom(rnncells.Cell):
    """Its new state is ``rule(cell, tanh(W x + U h), h)``."""

    def __init__(self, rule):
        super().__init__()
        self.i2h, self.h2h, self.rule = nn.Linear(4, 6), nn.Linear(6, 6), rule

    def initial_state(self, x):
        return x.new_zeros(x.shape[0], 6)

    def forward(self, x, h):
        h = self.rule(self, torch.tanh(self.i2h(x) + self.h2h(h)), h)
        return h, h


class Changeable(Custom):
    def __init__(self):
        super().__init__(None)
        self.alpha, self.count, self.mode, self.act = 0.5, 1, "plain", torch.tanh
        self.options, self.items, self.box = {"a": 1.0}, [1.0], types.SimpleNamespace(a=1.0)
        self.plain, self.extra, self.inner = torch.ones(6), None, nn.LeakyReLU(0.1)
        self.register_buffer("buffer", torch.ones(6))
        scale = [1.0]
        self.closure, self.scale = (lambda y: y * scale[0]), scale

    def forward(self, x, h):
        y = self.act(self.i2h(x) + self.h2h(h)) * self.alpha * GAIN * self.plain * self.buffer
        for _ in range(self.count):
            y = self.closure(self.inner(y)) * self.options["a"] * self.items[-1] * self.box.a
        y = y if self.mode == "plain" else -y
        y = y if self.extra is None else self.extra(y)
        y = self.finish(y) if self.training else y + 1
        return y, y

    def finish(self, y):
        return y


def compare(layer, call, batch=3):
    x = torch.randn(4, batch, 4, requires_grad=True)
    sources = [x, *layer.parameters()]
    torch.manual_seed(4)
    actual = gradients(call(x), sources)
    torch.manual_seed(4)
    assert_close(actual, gradients(python_loop(layer.cell, x), sources))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return (y > 0).float()

    @staticmethod
    def backward(ctx, g):
        return g * 0.3


def without_gradient(cell, y, h):
    with torch.no_grad():
        gate = (h + cell.h2h.bias * 2).sigmoid()
    return y * gate


def assigned(cell, y, h):
    new = torch.zeros(y.shape[0], 6)
    new[:, :2], new[:, 3:] = y[:, 4:], h[:, :3] + y[:, :3]
    new[:, 2] = 1
    return new


FUSED = {
    "divides by B": lambda cell, y, h: y / y.shape[0],
    "branches on B": lambda cell, y, h: y if len(y) > 3 else -y,
    "counts rows": lambda cell, y, h: y + torch.arange(len(y))[:, None],
    "views by B": lambda cell, y, h: y.view(y.size(0), 2, 3).flip(1).reshape(y.shape),
    "dropout": lambda cell, y, h: F.dropout(y, 0.3) + F.dropout(h, 0.5),
    "noise": lambda cell, y, h: y + torch.randn_like(y) * torch.rand(y.shape),
    "zoneout": lambda cell, y, h: h.where(torch.full_like(h, 0.3).bernoulli().bool(), y),
    "no_grad": without_gradient,
    "slice assignment": assigned,
    "in-place weights": lambda cell, y, h: y * (cell.h2h.bias * 2).neg_(),
    "keeps its state": lambda cell, y, h: h + 0 * y,
    "softmax": lambda cell, y, h: y.softmax(1),
    "batch mean": lambda cell, y, h: y - y.mean(0),
    "custom backward": lambda cell, y, h: y + Spike.apply(h),
    "weight dropout": lambda cell, y, h: y @ F.dropout(cell.h2h.weight, 0.5),
}


def counting(cell, y, h):
    cell.calls += 1
    return y * cell.calls


def logging(cell, y, h):
    cell.log.append(1)
    return y * len(cell.log)


def gradient_hook(cell, y, h):
    y.register_hook(lambda g: g * 2)
    return y


def replacing(cell, y, h):
    cell.total.data = cell.total + 1
    return y * cell.total.clone()


def inferring(cell, y, h):
    with torch.inference_mode():
        gate = h.softmax(1)
    return y * gate.clone()


PLAIN = {
    "Python's random": lambda cell, y, h: y * random.uniform(0, 1),
    "batch norm of weights": lambda cell, y, h: y + cell.norm(cell.h2h.weight)[0],
    "replaced data": replacing,
    "inference mode": inferring,
    "vmap": lambda cell, y, h: torch.vmap(lambda row: row.softmax(0))(y),
    "i0e": lambda cell, y, h: torch.special.i0e(y),
    "branch on data": lambda cell, y, h: y if y.sum() > 0 else -y,
    "item": lambda cell, y, h: y * y.max().item(),
    "batch norm": lambda cell, y, h: cell.norm(y),
    "counter": counting,
    "list": logging,
    "gradient hook": gradient_hook,
}


def stateful_cell(name):
    torch.manual_seed(0)
    random.seed(0)
    cell = Custom(PLAIN[name])
    cell.calls, cell.log, cell.norm = 0, [], nn.BatchNorm1d(6)
    cell.register_buffer("total", torch.zeros(()))
    return cell
