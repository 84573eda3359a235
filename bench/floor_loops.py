"""Rows of ``bench.floor`` for steps that do not fuse, beside their user's own loop."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

import rnncells
from rnncells.backends import cpu

SIZES = {"short": (30, 4, 32), "long": (200, 16, 128)}  # steps, rows and units
Pair = tuple[Callable[[], Any], Callable[[], Any]]  # ours and theirs, each giving the outputs


class Unfused(rnncells.Cell):
    """Its Bessel function has no rule, so it does not fuse."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.units, self.mix = units, nn.Linear(2 * units, 2 * units)

    def initial_state(self, x: torch.Tensor) -> Any:
        return x.new_zeros(x.shape[0], self.units), x.new_zeros(x.shape[0], self.units)

    def forward(self, x: torch.Tensor, state: Any) -> tuple[Any, Any]:
        h, c = state
        gate, new = self.mix(torch.cat([x, h], 1)).chunk(2, 1)
        c = c * torch.special.i0e(gate) + new
        h = c.tanh()
        return h, (h, c)


class Gated(Unfused):
    """It fuses, so it is slow only with no engine and in a second derivative."""

    def forward(self, x: torch.Tensor, state: Any) -> tuple[Any, Any]:
        h, c = state
        gate, new = self.mix(torch.cat([x, h], 1)).chunk(2, 1)
        c = c * gate.sigmoid() + new
        h = c.tanh()
        return h, (h, c)


class Noting(Unfused):
    """It has a side effect, so it cannot even be captured."""

    calls = 0

    def forward(self, x: torch.Tensor, state: Any) -> tuple[Any, Any]:
        self.calls += 1
        return super().forward(x, state)


def loop(step: Any, xs: torch.Tensor, state: Any) -> torch.Tensor:
    outputs = []
    for x in xs:
        y, state = step(x, state)
        outputs.append(y)
    return torch.stack(outputs)


def masked_loop(cell: Any, xs: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    state, outputs = cell.initial_state(xs[0]), []
    for x, valid in zip(xs, (torch.arange(len(xs))[:, None] < lengths)[..., None], strict=True):
        y, new = cell(x, state)
        state = tuple(torch.where(valid, a, b) for a, b in zip(new, state, strict=True))
        outputs.append(torch.where(valid, y, 0))
    return torch.stack(outputs)


def decoding_loop(cell: Any, loop_fn: Any) -> torch.Tensor:
    finished, x, *_ = loop_fn(0, None, None, None)
    state, emits = cell.initial_state(x), []
    while not finished.all():
        y, new = cell(x, state)
        done, x, *_ = loop_fn(len(emits) + 1, y, new, None)
        kept = finished[:, None]
        state = tuple(torch.where(kept, a, b) for a, b in zip(state, new, strict=True))
        emits.append(torch.where(kept, 0, y))
        finished = finished | done
    return torch.stack(emits)


def pairs(steps: int, batch: int, units: int) -> Iterator[tuple[str, nn.Module, Pair]]:
    cell, noting, xs = Unfused(units), Noting(units), torch.randn(steps, batch, units)
    lengths, first = torch.linspace(steps, steps // 5, batch).long(), cell.initial_state(xs[0])
    lstm, embed = rnncells.LSTMCell(units, units), nn.Embedding(units, units)

    def step(x: torch.Tensor, state: Any) -> Any:
        return cell(x, state)

    def loop_fn(time: int, output: Any, state: Any, _: Any) -> Any:
        return (
            time >= lengths,
            # The branch on time keeps it from fusing.
            xs[0] if output is None or time > 10**6 else embed(output.argmax(1)),
            state,
            None,
            None,
        )

    def unrolled(cell: Any, **masks: Any) -> torch.Tensor:
        return cell.unroll(xs, **masks)[0]

    own = functools.partial
    yield "unroll", cell, (own(unrolled, cell), own(loop, cell, xs, None))
    yield "unroll, side effects", noting, (own(unrolled, noting), own(loop, noting, xs, None))
    yield (
        "unroll, lengths",
        cell,
        (own(unrolled, cell, lengths=lengths), own(masked_loop, cell, xs, lengths)),
    )
    yield "scan", cell, (lambda: rnncells.scan(step, xs, first)[0], own(loop, step, xs, first))
    yield (
        "raw_rnn",
        lstm,
        (lambda: rnncells.raw_rnn(lstm, loop_fn)[0], own(decoding_loop, lstm, loop_fn)),
    )


def calls() -> Iterator[tuple[str, Any, Any, Any]]:
    """A name, the two calls, and the setting in which they run."""
    for size, sizes in SIZES.items():
        for name, module, pair in pairs(*sizes):
            weights = list(module.parameters())
            yield f"{name}, {size}, inference", *pair, torch.no_grad
            training = (functools.partial(_gradients, call, weights) for call in pair)
            yield f"{name}, {size}, training", *training, contextlib.nullcontext
        cell, xs = Gated(sizes[2]), torch.randn(sizes, requires_grad=True)
        weights = list(cell.parameters())
        pair = (lambda c=cell, xs=xs: c.unroll(xs)[0]), functools.partial(loop, cell, xs, None)
        training = (functools.partial(_gradients, call, weights) for call in pair)
        yield f"unroll, no engine, {size}, training", *training, no_engine
        slopes = (functools.partial(_slope, call, xs) for call in pair)
        second = (functools.partial(_gradients, slope, weights) for slope in slopes)
        yield f"unroll, {size}, second derivative", *second, contextlib.nullcontext


def no_engine() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(cpu, "engine", lambda: None)


def _slope(call: Callable[[], Any], xs: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(call().sum(), xs, create_graph=True)[0]


def _gradients(call: Callable[[], Any], weights: list[Any]) -> Any:
    return torch.autograd.grad(call().square().sum(), weights)
