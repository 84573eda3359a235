"""Rows of ``bench.costs`` for calls so short that Python is most of their time."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

import rnncells
from bench import floor_loops
from bench.contest import verify
from bench.timing import race

Row = tuple[str, Callable[[], Any], Callable[[], Any]]  # a name, our call and plain PyTorch's


def _gradients(call: Callable[[], Any], sources: list[Any], **options: Any) -> Any:
    y = call()
    return torch.autograd.grad(y, sources, torch.ones_like(y), **options)


def _inference(call: Callable[[], Any]) -> Any:
    with torch.no_grad():
        return call()


def _both_modes(name: str, module: torch.nn.Module, *pair: Callable[[], Any]) -> Iterator[Any]:
    weights = list(module.parameters())
    yield f"{name}, inference", *(functools.partial(_inference, call) for call in pair)
    yield f"{name}, training", *(functools.partial(_gradients, call, weights) for call in pair)


def own_steps() -> Iterator[Row]:
    """A user's gated cell of 32 units, on 4 rows."""
    cell = floor_loops.Gated(32)
    for steps in (1, 4):
        xs = torch.randn(steps, 4, 32)
        state = cell.initial_state(xs[0])
        ways = {
            "`unroll`": (lambda xs=xs, h=state: cell.unroll(xs, h)[0], state),
            "`unroll` with no state": (lambda xs=xs: cell.unroll(xs)[0], None),
            "`scan`": (lambda xs=xs, h=state: rnncells.scan(cell, xs, h)[0], state),
        }
        for name, (ours, first) in ways.items():
            loop = functools.partial(floor_loops.loop, cell, xs, first)
            yield from _both_modes(f"{name}, T={steps}", cell, ours, loop)


def unfused() -> Iterator[Row]:
    for name, module, pair in floor_loops.pairs(5, 4, 32):
        if name in ("unroll", "raw_rnn"):
            yield from _both_modes(f"`{name}` that does not fuse, T=5", module, *pair)


def stock() -> Iterator[Row]:
    def pair_of(kind: str, size: int, call: Callable[..., Any]) -> list[Any]:
        ours, theirs = (getattr(package, kind)(size, size) for package in (rnncells.nn, torch.nn))
        theirs.load_state_dict(ours.state_dict())
        return [functools.partial(call, m, list(m.parameters())) for m in (ours, theirs)]

    xs, short = torch.randn(20, 4, 48), torch.randn(2, 1, 8)
    given, seeds = torch.randn(8, 4, 32, requires_grad=True), torch.randn(3, 4, 48)

    def train(layer: Any, weights: list[Any]) -> Any:
        return _gradients(lambda: layer(short)[0], weights)

    def lone(cell: Any, weights: list[Any]) -> Any:
        return _gradients(lambda: cell(xs[0], xs[1]), weights)

    def second(layer: Any, weights: list[Any]) -> Any:
        slope = _gradients(lambda: layer(given)[0], [given], create_graph=True)[0]
        return torch.autograd.grad(slope.square().sum(), weights)

    def batched(cell: Any, weights: list[Any]) -> Any:
        h = functools.reduce(lambda h, x: cell(x, h), xs, None)
        return torch.autograd.grad(h, weights, seeds, is_grads_batched=True)

    yield "LSTM 8→8, T=2, B=1, training", *pair_of("LSTM", 8, train)
    yield "One step of `RNNCell` 48, training", *pair_of("RNNCell", 48, lone)
    yield "Second derivative of GRU 32, T=8", *pair_of("GRU", 32, second)
    yield "Batched gradients of 20 `GRUCell` steps", *pair_of("GRUCell", 48, batched)


def short_calls(seconds: float) -> None:
    print("\n| Short call | µs | Plain PyTorch, µs | Speed |\n|---|--:|--:|--:|")
    for name, ours, theirs in itertools.chain(own_steps(), unfused(), stock()):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "this step runs in a slow")
            verify(ours(), theirs())
        times = [t.median * 1e3 for t in race({"ours": ours, "theirs": theirs}, seconds).values()]
        print(f"| {name} | {times[0]:.0f} | {times[1]:.0f} | {times[1] / times[0]:.2f}x |")
