"""Counts what one step of a ``cuda`` kernel costs a warp, from its machine code. It needs no card.

    python -m tools.sass                       # some sizes of each regime, for an H100
    python -m tools.sass LSTM-256-bf16 --regime cooperative --listing

Each instruction holds the cycles that its warp must stall before the next. Their sum is a floor: it
leaves out all waiting for memory, barriers and other warps. An inner loop is counted once. The path
leaves out what a warp does between signalling to other blocks and waiting for them. The slack is
the fewest stall cycles from a load of the next step's inputs to an instruction that waits for it.
"""

from __future__ import annotations

import argparse
import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton

from rnncells.backends.cuda import kernel, nvrtc
from rnncells.backends.cuda.placement import Card
from rnncells.backends.cuda.source import Printer
from rnncells.backends.gpu import call, regimes
from rnncells.backends.gpu.printing import parts_of
from rnncells.backends.gpu.tasks import LoopTask
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import trace
from rnncells.nn.config import Config

H100 = Card(90, 132, 227 * 1024)
DTYPES = {
    "fp16": (torch.float16, "half"),
    "bf16": (torch.bfloat16, "half"),
    "tf32": (torch.float32, "tf32"),
    "fp32": (torch.float32, "single"),
}
ENDS = {"full": call.FULL, "lengths": call.LENGTHS, "packed": call.PACKED}
SIZES = ("LSTM-40", "LSTM-128", "GRU-128", "LSTM-256", "GRU-384", "LSTM-768", "LSTM-1024")
COLUMNS = ("kernel", "pass", "regime", "instructions", "mma", "barriers", "stalls", "path", "slack")

_INSTRUCTION = re.compile(r"/\*(\w{4,})\*/\s+(.*?) ?;\s+/\* 0x\w+ \*/\s+/\* (0x\w+) \*/")
_INPUT = re.compile(r"\bLDG\.(?!.*STRONG)")
_BARRIER = re.compile(r"\bBAR\.")
_SIGNAL = re.compile(r"\b(REDG?\.|STAS)")
_POLL = re.compile(r"\b(LDG\.E\.STRONG|SYNCS\.PHASECHK)")


class Instruction(NamedTuple):
    address: int
    text: str
    control: int  # the bits from 105 on

    @property
    def stall(self) -> int:
        return self.control & 15

    def waits_for(self, other: Instruction) -> bool:
        """Whether its mask has the scoreboard on which the other's result is counted."""
        return bool((self.control >> 11 & 63) >> (other.control >> 5 & 7) & 1)


def kernels(name: str, ends: int) -> Iterator[tuple[str, str, bytes]]:
    """The pass, regime and binary of each loop of a layer such as ``GRU-384-bf16``."""
    mode, hidden, dtype = (int(x) if x.isdigit() else x for x in name.split("-"))
    config = Config(mode, hidden, hidden, 1, True, False, 0)
    states = tuple((width,) for width in config.state_widths())
    graph = trace(config.equations(), ((hidden,),), states, config.weight_shapes(0)).graph
    programs = plan.training(graph, (True,) * (len(graph.inputs) + len(graph.params)))
    stages = ("inference", "forward", "backward")
    for stage, program in zip(stages, (plan.inference(graph), *programs), strict=True):
        shared = (False,) * len(program.arrays)
        variant = call.Variant(torch.device("cuda"), *DTYPES[dtype], 1, ends, shared)
        if variant.precision == "half":
            saved = (i for i, array in enumerate(program.arrays) if array.kind == "saved")
            variant = variant._replace(precise_arrays=frozenset(saved))
        buffers, tasks = variant.list_tasks(program)
        (loop,) = [task for task in tasks if isinstance(task, LoopTask)]
        regime, placement = kernel.choose(loop, variant, H100)
        printer = Printer(parts_of(loop.effects), placement, variant, buffers, program.params)
        yield stage, regime.name, nvrtc.cubin(printer.source().text, H100.architecture)


def disassemble(cubin: bytes) -> list[Instruction]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [
        Instruction(int(address, 16), text, int(word, 16) >> 41)
        for address, text, word in _INSTRUCTION.findall(listing)
    ]


def time_loop(code: list[Instruction]) -> list[Instruction]:
    """The longest loop that has a barrier, and that does not hold the kernel's end."""
    jumps = [(x, re.search(r"\bBRA\b.*(0x\w+)$", x.text)) for x in code]
    loops = [
        [y for y in code if int(target[1], 16) <= y.address <= x.address]
        for x, target in jumps
        if target
    ]
    loops = [loop for loop in loops if all(x.text != "EXIT" for x in loop)]
    return max((loop for loop in loops if any(_BARRIER.search(x.text) for x in loop)), key=len)


def counts(step: list[Instruction]) -> tuple[int, ...]:
    """The numbers of ``COLUMNS``."""
    idle, since_signal = 0, None
    for x in step:
        if _SIGNAL.search(x.text):
            since_signal = 0
        elif since_signal is not None and _POLL.search(x.text):
            idle, since_signal = idle + since_signal, None
        elif since_signal is not None:
            since_signal += x.stall
    stalls = sum(x.stall for x in step)
    barriers = sum(bool(_BARRIER.search(x.text)) for x in step)
    mmas = sum("HMMA" in x.text for x in step)
    return len(step), mmas, barriers, stalls, stalls - idle, min(slacks(step), default=stalls)


def slacks(step: list[Instruction]) -> Iterator[int]:
    for i, load in enumerate(step):
        if _INPUT.search(load.text):
            after = step[i + 1 :] + step[:i]
            until = itertools.takewhile(lambda x, load=load: not x.waits_for(load), after)
            yield load.stall + sum(x.stall for x in until)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    usual = [f"{size}-{dtype}" for size in SIZES for dtype in ("bf16", "tf32")]
    parser.add_argument("kernels", nargs="*", default=usual)
    parser.add_argument("--ends", choices=ENDS, default="full")
    parser.add_argument("--regime", help="the only one to consider")
    parser.add_argument("--listing", action="store_true", help="print the step's instructions")
    options = parser.parse_args()
    regimes.REGIMES = tuple(x for x in regimes.REGIMES if options.regime in (None, x.name))
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for name in options.kernels:
        for stage, regime, cubin in kernels(name, ENDS[options.ends]):
            step = time_loop(disassemble(cubin))
            print("|", " | ".join(map(str, (name, stage, regime, *counts(step)))), "|", flush=True)
            if options.listing:
                print("\n".join(f"{x.address:5x} {x.stall:2} {x.text}" for x in step))


if __name__ == "__main__":
    main()
