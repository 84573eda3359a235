"""Cells stepped by a Python loop, in training, against torch's: ``python -m bench.stepped``."""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rnncells
from bench.contest import verify
from bench.timing import race

KINDS = ("LSTMCell", "GRUCell", "RNNCell", "LSTM")  # the layer is called with T = 1
HIDDEN, BATCHES = (48, 128, 256, 1024), (1, 8, 64)


def training(module: torch.nn.Module, xs: Tensor, upstream: Tensor) -> Any:
    """Forward and backward, to the inputs and all weights."""
    state, outputs = None, []
    if isinstance(module, torch.nn.RNNBase):
        for x in xs.split(1):
            output, state = module(x, state)
            outputs.append(output)
        result = torch.cat(outputs)
    else:
        for x in xs.unbind():
            state = module(x, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        result = torch.stack(outputs)
    return result, torch.autograd.grad(result, [xs, *module.parameters()], upstream)


def speed(kind: str, hidden: int, batch: int, steps: int, seconds: float) -> float:
    """Torch's time over ours. The input is as wide as the state."""
    torch.manual_seed(0)
    xs = torch.randn(steps, batch, hidden, requires_grad=True)
    upstream = torch.randn_like(xs)
    ours, theirs = (getattr(library, kind)(hidden, hidden) for library in (rnncells.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    calls: dict[str, Callable[[], Any]] = {
        "ours": functools.partial(training, ours, xs, upstream),
        "theirs": functools.partial(training, theirs, xs, upstream),
    }
    verify(calls["ours"](), calls["theirs"]())
    times = race(calls, seconds)
    return times["theirs"].median / times["ours"].median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--hidden", nargs="+", type=int, default=HIDDEN)
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=0.15, help="for each contender and size")
    options = parser.parse_args()
    print("| Module | B |", *(f"H={hidden} |" for hidden in options.hidden))
    print("|---|--:|" + "--:|" * len(options.hidden))
    ratios = []
    for kind, batch in itertools.product(options.kinds, options.batches):
        row = [speed(kind, n, batch, options.steps, options.seconds) for n in options.hidden]
        print(f"| {kind} | {batch} |", *(f"{ratio:.1f}x |" for ratio in row), flush=True)
        ratios += row
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
