"""The host's share of a call on the GPU back ends, against a driver that runs nothing.

The tensors are tiny and on the CPU, so torch's own operations (cuBLAS's products, on a card) run
here, and add a few microseconds of arithmetic. The counts do not depend on the machine's load.
"""

import argparse
import contextlib
import ctypes
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch

import rnncells
from bench import stub_driver
from bench.report import machine
from bench.timing import race
from rnncells.backends.gpu import regimes

Call = Callable[[], object]
Row = Callable[[], contextlib.AbstractContextManager[torch.nn.Module]]

WIDTH, BATCH = 16, 2
SEQUENCES = {  # the steps, and each row's length
    "T=1": (1, None),
    "T=2": (2, None),  # inference of one step has a program of its own
    "T=100": (100, None),
    "T=100, lengths 3": (100, [3, 2]),
}


class Decay(rnncells.Cell):
    """A step with no recurrent product."""

    def __init__(self) -> None:
        super().__init__()
        self.rate = torch.nn.Parameter(torch.zeros(WIDTH))

    def initial_state(self, x: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(x)

    def forward(self, x: torch.Tensor, h: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        h = self.rate.sigmoid() * h + x
        return h, h


@contextlib.contextmanager
def in_regime(regime: regimes.Regime) -> Iterator[torch.nn.Module]:
    """A layer that runs in this regime. Programs keep their kernels, so each has its own width."""
    if regime.name == "weightless":
        layer = rnncells.Recurrent(Decay())
    else:
        layer = rnncells.LSTM(WIDTH, WIDTH + 2 * regimes.REGIMES.index(regime))
    with mock.patch.object(regimes, "REGIMES", (regime,)), rnncells.use_backend(regime.backend):
        yield layer


# Each row gives a layer, inside whatever settings send its calls down that row's route. A route
# that launches nothing of ours, such as cuDNN's with the operation mocked, is one more entry.
ROWS: dict[str, Row] = {
    f"{regime.backend} {regime.name}": functools.partial(in_regime, regime)
    for regime in regimes.REGIMES
}


def call_of(layer: torch.nn.Module, steps: int, lengths: list[int] | None, training: bool) -> Call:
    x = torch.randn(steps, BATCH, WIDTH, requires_grad=training)
    masks = {} if lengths is None else {"lengths": torch.tensor(lengths)}
    leaves, seed = [x, *layer.parameters()], torch.ones_like(layer(x, **masks)[0])

    def call() -> object:
        with torch.set_grad_enabled(training):
            output = layer(x, **masks)[0]
        return torch.autograd.grad(output, leaves, seed) if training else output

    call(), call()  # the first compiles, and fills caches
    return call


def count_functions(call: Call) -> int:
    """Calls of Python's functions, and of native ones from Python."""
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        call()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def count_operations(call: Call) -> int:
    """The outermost of torch's operations: launches, allocations and views."""
    with torch.autograd.profiler.profile() as profile:
        call()
    found = [x for x in profile.function_events if x.name.startswith("aten::")]
    return sum(not (x.cpu_parent and x.cpu_parent.name.startswith("aten::")) for x in found)


def count(call: Call, launches: ctypes.c_long) -> tuple[int, int, int]:
    """Launches of rnncells' kernels, torch's operations, and function calls."""
    launches.value = 0
    functions = count_functions(call)
    return launches.value, count_operations(call), functions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="per figure; 0 only counts")
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=list(ROWS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        launches = stub_driver.install(stub_driver.build(Path(folder)))
    os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler prints two lines for each figure
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True  # for cuBLAS
    print(machine())
    print("\n| Route | Call | µs | Kernels | torch operations | Function calls |")
    print("|---|---|--:|--:|--:|--:|")
    for row in options.rows:
        with ROWS[row]() as layer:
            calls = {
                f"{mode}, {name}": call_of(layer, *sequence, mode == "training")
                for mode in ("inference", "training")
                for name, sequence in SEQUENCES.items()
            }
            times = race(calls, options.seconds) if options.seconds else {}
            for name, call in calls.items():
                time = f"{times[name].median * 1e3:.0f}" if times else ""
                print("|", " | ".join(map(str, (row, name, time, *count(call, launches)))), "|")


if __name__ == "__main__":
    main()
