"""The kernel for a loop: its regime, and how a call's rows are dealt to teams and launches."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from rnncells.backends.cuda import driver
from rnncells.backends.cuda.placement import COUNTER_BYTES, GROUP, Card, Placement, place
from rnncells.backends.cuda.source import Printer
from rnncells.backends.gpu import regimes, timeouts
from rnncells.backends.gpu.call import GpuCall, Variant
from rnncells.backends.gpu.memory import divide_up
from rnncells.backends.gpu.printing import parts_of
from rnncells.backends.gpu.tasks import LoopTask, TaskList
from rnncells.compiler.ir.program import Program


class TooLarge(RuntimeError):
    """No regime keeps this loop's weights on the card's chip."""


def choose(loop: LoopTask, variant: Variant, card: Card) -> tuple[regimes.Regime, Placement]:
    parts = parts_of(loop.effects)
    for regime in regimes.fitting(regimes.footprint_of(loop.effects), variant.precision, "cuda"):
        if placement := place(parts, variant, card, regime.name == "cooperative"):
            return regime, placement
    weights = sum(dot.width * dot.args[term].width for dot, term in parts.terms)
    raise TooLarge(
        f"a step {max(x.width for x in parts.nodes)} wide with "
        f"{weights * variant.dtype.itemsize / 2**20:.1f} MiB of recurrent weights does not fit "
        "on this card's chip; the triton back end takes any size"
    )


class Kernel:
    def __init__(self, loop: LoopTask, program: Program, variant: Variant, work: TaskList) -> None:
        self.regime, placement = choose(loop, variant, driver.card(variant.device))
        printer = Printer(parts_of(loop.effects), placement, variant, work.buffers, program.params)
        self.placement, self.source = placement, printer.source()
        self.timed_out = timeouts.flag_address(variant.device)
        threads = 32 * placement.warps
        self.function = driver.load(
            self.source.text, variant.device, threads, placement.shared_bytes
        )

    def __call__(self, call: GpuCall) -> None:
        regimes.report_use(self.regime)
        placement, batch, directions = self.placement, call.walk.batch, call.variant.directions
        if not placement.cooperative:
            teams = directions * divide_up(batch, GROUP)
            self.function.launch((teams, 1, 1), [0, GROUP, *self._arguments(call, None)], False)
            return
        at_once = self.function.resident_blocks // placement.tiles
        rows = team_rows(batch, directions, at_once, GROUP * placement.groups)
        teams = directions * divide_up(batch, rows)
        size = (teams, COUNTER_BYTES + 2 * placement.board_bytes)
        workspace = torch.zeros(size, dtype=torch.uint8, device=call.variant.device)
        arguments = self._arguments(call, workspace)
        for first in range(0, teams, at_once):
            blocks = min(at_once, teams - first) * placement.tiles
            self.function.launch((blocks, 1, 1), [first, rows, *arguments], True)

    def _arguments(self, call: GpuCall, workspace: torch.Tensor | None) -> list[int]:
        """The fields of ``Arguments`` in ``loop.cuh``, from ``steps`` on."""
        tensors = [call.bounds, workspace, *call.tensors(self.source.arrays, self.source.params)]
        return [*call.clock, self.timed_out, *addresses(tensors)]


def addresses(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


def team_rows(batch: int, directions: int, at_once: int, most: int) -> int:
    """Rows per team: the fewest that give the fewest launches, as each launch runs all steps."""
    options = range(8, most + 1, 8)
    return min(options, key=lambda rows: divide_up(directions * divide_up(batch, rows), at_once))
