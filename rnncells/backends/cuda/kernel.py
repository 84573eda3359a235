"""The kernel for a loop: its regime, and how a call's rows are dealt to teams and launches."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from rnncells.backends.cuda import driver
from rnncells.backends.cuda.placement import (
    CLUSTER,
    COOPERATIVE,
    COUNTER_BYTES,
    GROUP,
    Card,
    Placement,
    place,
)
from rnncells.backends.cuda.source import Printer
from rnncells.backends.gpu import regimes, timeouts
from rnncells.backends.gpu.call import GpuCall, Variant
from rnncells.backends.gpu.memory import divide_up
from rnncells.backends.gpu.printing import parts_of
from rnncells.backends.gpu.tasks import LoopTask, TaskList
from rnncells.compiler.ir.graph import CACHE_SIZE
from rnncells.compiler.ir.program import Program


class TooLarge(RuntimeError):
    """No regime keeps this loop's weights on the card's chip."""


def choose(
    loop: LoopTask, variant: Variant, card: Card, without: str | None = None
) -> tuple[regimes.Regime, Placement]:
    parts = parts_of(loop.effects)
    for regime in regimes.fitting(regimes.footprint_of(loop.effects), variant.precision, "cuda"):
        if regime.name != without and (placement := place(parts, variant, card, regime.name)):
            return regime, placement
    weights = sum(dot.width * dot.args[term].width for dot, term in parts.terms)
    raise TooLarge(
        f"a step {max(x.width for x in parts.nodes)} wide with "
        f"{weights * variant.dtype.itemsize / 2**20:.1f} MiB of recurrent weights does not fit "
        "on this card's chip; the triton back end takes any size"
    )


class Kernel:
    def __init__(self, loop: LoopTask, program: Program, variant: Variant, work: TaskList) -> None:
        parts, device = parts_of(loop.effects), variant.device
        for without in (None, CLUSTER):  # only a loaded kernel tells whether its cluster can run
            self.regime, placement = choose(loop, variant, driver.card(device), without)
            self.source = Printer(parts, placement, variant, work.buffers, program.params).source()
            threads, blocks = 32 * placement.warps, placement.blocks
            self.function = driver.load(self.source.text, device, threads, placement.shared_bytes)
            if placement.regime == CLUSTER:
                self.at_once = self.function.resident_clusters(blocks)
            else:
                self.at_once = self.function.resident_blocks // blocks
            if self.at_once:
                break
        self.placement, self.timed_out = placement, timeouts.flag_address(device)

    def __call__(self, call: GpuCall) -> None:
        regimes.report_use(self.regime)
        if call.tokens >= 2**31:
            raise ValueError(f"the cuda back end takes fewer than 2^31 tokens, got {call.tokens}")
        placement, batch, directions = self.placement, call.walk.batch, call.variant.directions
        cooperative = placement.regime == COOPERATIVE
        least = 2 * GROUP if cooperative else GROUP  # a cooperative block reads 8 rows in any case
        rows = team_rows(batch, directions, self.at_once, least, GROUP * placement.groups)
        teams = directions * divide_up(batch, rows)
        workspace, in_launch = None, teams
        if cooperative:
            size = (teams, COUNTER_BYTES + 2 * placement.board_bytes)
            workspace = torch.zeros(size, dtype=torch.uint8, device=call.variant.device)
            in_launch = self.at_once
        arguments = self._arguments(call, workspace)
        for first in range(0, teams, in_launch):
            blocks = min(in_launch, teams - first) * placement.blocks
            self.function.launch((blocks, 1, 1), [first, rows, *arguments], cooperative)

    def _arguments(self, call: GpuCall, workspace: torch.Tensor | None) -> list[int]:
        """The fields of ``Arguments`` in ``loop.cuh``, from ``steps`` on."""
        tensors = [call.bounds, workspace, *call.tensors(self.source.arrays, self.source.params)]
        return [*call.clock, self.timed_out, *addresses(tensors)]


def addresses(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


@functools.lru_cache(CACHE_SIZE)
def team_rows(batch: int, directions: int, at_once: int, least: int, most: int) -> int:
    """Rows per team: the fewest that give the fewest rounds of ``at_once`` teams."""
    options = range(least, most + 1, least)
    return min(options, key=lambda rows: divide_up(directions * divide_up(batch, rows), at_once))
