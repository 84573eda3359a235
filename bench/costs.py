"""A call's cost apart from its arithmetic: streaming, masks, short, compiled and first calls."""

import argparse
import functools
import itertools
import statistics
import subprocess
import sys

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import rnncells
from bench import runtimes, workloads
from bench.contest import Contest, verify
from bench.report import machine
from bench.short import short_calls
from bench.timing import race
from examples.gallery import DreamerGRU

FIRST_CALL = """
import time, torch
x, start = torch.ones(10, 2, 128), time.perf_counter()
import rnncells
with torch.set_grad_enabled({}):
    rnncells.LSTM(128, 128)(x)
print(time.perf_counter() - start)
"""


def show(title: str, calls: dict, seconds: float, against: str) -> None:
    times = {name: timing.median for name, timing in race(calls, seconds).items()}
    print(f"\n| {title} | µs | speed against {against} |\n|---|--:|--:|")
    for name, time in times.items():
        print(f"| {name} | {time * 1e3:.4g} | {times[against] / time:.2f}x |")


@torch.no_grad()
def streaming(seconds: float) -> None:
    contest = Contest(workloads.CPU[0])
    layer, x, state = contest.module, contest.x, contest.state
    cell, torch_style = layer.unfuse()[0], rnncells.nn.LSTMCell(128, 128)
    torch_style.load_state_dict(
        dict(zip(torch_style.state_dict(), layer.parameters(), strict=True))
    )
    stream, row, pair = rnncells.Stateful(layer), x[0], tuple(h[0] for h in state)
    stream.state = state
    calls = {
        "rnncells.LSTM": contest.ours(),
        "rnncells.LSTMCell": functools.partial(cell, row, pair),
        "rnncells.nn.LSTMCell": functools.partial(torch_style, row, pair),
        "Stateful(LSTM)": functools.partial(stream, x),
        "compiled LSTM": functools.partial(torch.compile(layer, fullgraph=True), x, state),
        "torch.nn.LSTM": contest.theirs(),
        "torch.nn.LSTMCell": functools.partial(torch.nn.LSTMCell.forward, torch_style, row, pair),
    }
    expected = contest.theirs()()[0].flatten()
    for call in calls.values():
        verify(call()[0].flatten(), expected)
    calls |= runtimes.peers(contest)
    against = "onnxruntime" if "onnxruntime" in calls else "torch.nn.LSTMCell"
    show("One step of LSTM 128→128", calls, seconds, against)

    def steps(autocast: bool) -> None:
        with torch.autocast("cpu", enabled=autocast):
            for _ in range(100):
                layer(x, state)

    modes = {"float32": False, "autocast": True}
    calls = {name: functools.partial(steps, autocast) for name, autocast in modes.items()}
    show("100 such steps", calls, seconds, "float32")


@torch.no_grad()
def masks_and_sizes(seconds: float) -> None:
    """Each call's time is divided by its share of real tokens, so that 1x is proportional."""
    layer, x = rnncells.LSTM(128, 128), torch.randn(100, 32, 128)
    lengths, resets = torch.randint(20, 101, (32,)), torch.rand(100, 32) < 0.03
    share = lengths.sum().item() / (100 * 32)
    cases = {
        "plain": (1, (x,), {}),
        "lengths": (share, (x,), {"lengths": lengths}),
        "packed": (share, (pack_padded_sequence(x, lengths, enforce_sorted=False),), {}),
        "resets": (1, (x,), {"resets": resets}),
        "10 times T": (10, (x.repeat(10, 1, 1),), {}),
        "10 times B": (10, (x.repeat(1, 10, 1),), {}),
    }
    calls = {name: functools.partial(layer, *args, **kw) for name, (_, args, kw) in cases.items()}
    times = {name: t.median / cases[name][0] for name, t in race(calls, seconds).items()}
    print("\n| LSTM 128→128, T=100, B=32 | time per real token |\n|---|--:|")
    for name, time in times.items():
        print(f"| {name} | {time / times['plain']:.2f} |")


def skipped_steps(seconds: float) -> None:
    """A mask that skips nothing is the worst case, since a skipped step saves its work."""
    print("\n| Time with `mask`, against a plain call | All steps real | 80% real |\n|---|--:|--:|")
    cases = {
        "LSTM 128, T=100, B=32": (rnncells.LSTM(128, 128), (100, 32, 128)),
        "GRU 32, T=50, B=1": (rnncells.GRU(32, 32), (50, 1, 32)),
        "LSTMCell 64, T=100, B=16": (rnncells.Recurrent(rnncells.LSTMCell(64, 64)), (100, 16, 64)),
        "a user's GRU 128, T=100, B=32": (rnncells.Recurrent(DreamerGRU(128, 128)), (100, 32, 128)),
    }
    for (name, (module, shape)), training in itertools.product(cases.items(), (False, True)):
        x, draws = torch.randn(shape), torch.rand(shape[:2])

        def call(mask, module=module, x=x, training=training):
            y = module(x, mask=mask)[0]
            return torch.autograd.grad(y, list(module.parameters()), x) if training else y

        masks = (None, draws < 1, draws < 0.8)
        with torch.set_grad_enabled(training):
            times = race({i: functools.partial(call, m) for i, m in enumerate(masks)}, seconds)
        ratios = " | ".join(f"{times[i].median / times[0].median:.2f}" for i in (1, 2))
        print(f"| {name}, {'training' if training else 'inference'} | {ratios} |")


class Empty(torch.nn.Module):
    """Compiled, it costs what torch's own wrapper does, which no compiled layer can beat."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:]


def compiling(seconds: float) -> None:
    """Tiny layers, so that a call's time is nearly all overhead."""
    print("\n| 8→8, T=2, B=1 | Eager, µs | Compiled, µs | torch's eager, µs |\n|---|--:|--:|--:|")
    x, modes = torch.randn(2, 1, 8), (False, True)
    for kind, levels, training in itertools.product(("LSTM", "GRU", "RNN"), (1, 2), modes):
        torch.compiler.reset()
        ours, theirs = (getattr(package, kind)(8, 8, levels) for package in (rnncells, torch.nn))
        theirs.load_state_dict(ours.state_dict())
        layers = (ours, torch.compile(ours, fullgraph=True), theirs)

        def call(layer, training=training):
            y = layer(x)[0]
            return torch.autograd.grad(y.sum(), list(layer.parameters())) if training else y

        with torch.set_grad_enabled(training):
            verify(call(layers[1]), call(theirs))
            times = race({i: functools.partial(call, m) for i, m in enumerate(layers)}, seconds)
        name = f"{kind} x{levels}, {'training' if training else 'inference'}"
        print(f"| {name} |", " | ".join(f"{1e3 * t.median:.0f}" for t in times.values()), "|")
    with torch.no_grad():
        time = race({"empty": functools.partial(torch.compile(Empty()), x)}, seconds)["empty"]
    print(f"| A module that does nothing | | {1e3 * time.median:.0f} | |")


def first_call(seconds: float) -> None:
    print()
    for training in (False, True):
        command = [sys.executable, "-c", FIRST_CALL.format(training)]
        time = statistics.median(float(subprocess.check_output(command)) for _ in range(5))
        print(f"Import and first call, {'with' if training else 'without'} gradients: {time:.2f} s")


def main() -> None:
    parts = (streaming, masks_and_sizes, skipped_steps, short_calls, compiling, first_call)
    tables = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="per contender")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    options = parser.parse_args()
    print(machine())
    for name in options.tables:
        tables[name](options.seconds)


if __name__ == "__main__":
    main()
