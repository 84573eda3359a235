"""The host's share of a layer's call on the cuDNN route, beside that of torch's own layer.

It needs no card. CPU tensors pass for CUDA ones, and on both sides the operation is replaced by one
that does no work. So a ratio here is higher than on a card, where both also pay for cuDNN's call.
"""

import argparse
import contextlib
import os
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import rnncells
from bench.report import machine
from bench.timing import race
from rnncells.runtime import routing
from rnncells.runtime.admission import card
from rnncells.runtime.floor import operation

WIDTH = 16
LAYERS = {"1 level": {}, "2 levels with dropout": {"num_layers": 2, "dropout": 0.5}}


class Idle(torch.autograd.Function):
    """An LSTM that only allocates its results and gradients."""

    @staticmethod
    def forward(ctx: Any, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(*operands)
        return tuple(map(torch.empty_like, operands[:3]))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def idle_lstm(x: torch.Tensor, states: Any, weights: Any, *options: Any) -> Any:
    if torch.is_grad_enabled():
        return Idle.apply(x, *states, *weights)
    return tuple(map(torch.empty_like, (x, *states)))


@contextlib.contextmanager
def as_on_a_card() -> Iterator[None]:
    with (
        mock.patch.dict(os.environ, RNNCELLS_RACE="0"),
        mock.patch.multiple(card, holds=lambda x: True, is_capturing=lambda: False),
        mock.patch.multiple(operation, DERIVED_TWICE=(), _is_for_cudnn=lambda x: True),
        mock.patch.object(routing, "is_plain_cpu_call", lambda: False),
        mock.patch.object(torch, "lstm", idle_lstm),
        mock.patch("torch.nn.modules.rnn._VF", types.SimpleNamespace(lstm=idle_lstm)),
    ):
        yield


def call_of(layer: torch.nn.Module, training: bool) -> Callable[[], object]:
    x = torch.randn(4, 2, WIDTH, requires_grad=training)
    leaves, seed = [x, *layer.parameters()], torch.ones_like(x)
    if training:
        return lambda: torch.autograd.grad(layer(x)[0], leaves, seed)
    return lambda: layer(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="per contender and row")
    seconds = parser.parse_args().seconds
    print(f"{machine()}\n\n| LSTM | Call | µs | torch's µs | Ratio |\n|---|---|--:|--:|--:|")
    for name, options in LAYERS.items():
        layers = [package.LSTM(WIDTH, WIDTH, **options) for package in (rnncells, torch.nn)]
        for mode in ("inference", "training"):
            calls = {str(i): call_of(layer, mode == "training") for i, layer in enumerate(layers)}
            with as_on_a_card(), torch.set_grad_enabled(mode == "training"):
                ours, theirs = (1e3 * timing.median for timing in race(calls, seconds).values())
            print(f"| {name} | {mode} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
