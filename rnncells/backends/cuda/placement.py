"""Places a step on a card: its barriers (meetings), its threads, and where its weights stay.

``csrc/cuda/tiles.cuh`` explains teams, tiles and groups, and ``team.cuh`` boards and chunks.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rnncells.backends.gpu.call import Variant
from rnncells.backends.gpu.memory import divide_up
from rnncells.backends.gpu.printing import StepParts, Term
from rnncells.compiler.ir.graph import Node
from rnncells.compiler.ir.operations import has, whole_row_args

TILE = 16  # units
GROUP = 4  # rows
CHUNK_BYTES = 64
COUNTER_BYTES = 128
COOPERATIVE_WARPS = 8  # the most that can each have 255 registers
_MOST_WARPS = 16
_FRAGMENT_REGISTERS = 8


class Card(NamedTuple):
    architecture: int  # 90 for sm_90
    processors: int
    shared_memory: int  # the most bytes for one block


class Meeting(NamedTuple):
    """The products and row sums whose operands a team exchanges at one point of a step."""

    dots: list[Node]
    sums: list[Node]

    @property
    def factors(self) -> list[Node]:
        return list(dict.fromkeys(factor for x in self.dots for factor in x.factors))


class WeightSlot(NamedTuple):
    """Where a thread keeps its share of a term's weights."""

    in_registers: int  # chunks
    offset: int  # of the others, in shared memory


class Placement(NamedTuple):
    cooperative: bool
    tiles: int
    warps: int
    groups: int
    meetings: list[Meeting]
    levels: dict[Node, int]  # how many meetings each node has to wait for
    board: dict[tuple[str, Node], int]  # the offset of each "factor" and each "sum"
    board_bytes: int
    weight_slots: dict[Term, WeightSlot]
    shared_bytes: int


def place(parts: StepParts, variant: Variant, card: Card, cooperative: bool) -> Placement | None:
    """None if the card has too few processors or too little memory on chip."""
    for groups in (COOPERATIVE_WARPS, 4, 2) if cooperative else (1,):
        placement = _place(parts, variant, cooperative, groups)
        most_tiles = card.processors if cooperative else _MOST_WARPS
        if placement.shared_bytes <= card.shared_memory and placement.tiles <= most_tiles:
            return placement
    return None


def _place(parts: StepParts, variant: Variant, cooperative: bool, groups: int) -> Placement:
    tiles = divide_up(max(x.width for x in parts.nodes), TILE)
    warps = COOPERATIVE_WARPS if cooperative else tiles
    meetings, levels = _meetings(parts.nodes)
    board, board_bytes = {}, 0
    for key, row_bytes in dict(_postings(meetings, variant, tiles)).items():
        board[key] = board_bytes
        board_bytes += GROUP * groups * row_bytes
    if cooperative:  # each warp's sums for each group
        slots = max((len(meeting.dots) for meeting in meetings), default=0)
        used = slots * warps * groups * GROUP * TILE * variant.precise.itemsize
    else:
        used = 2 * board_bytes
    spare = _spare_registers(parts, variant, warps, meetings) // _FRAGMENT_REGISTERS
    weight_slots = {}
    for dot, term in parts.terms:
        chunks = divide_up(_chunks(dot.args[term], variant), warps if cooperative else 1)
        weight_slots[dot, term] = slot = WeightSlot(min(chunks, spare), used)
        spare -= slot.in_registers
        used += (chunks - slot.in_registers) * 32 * warps * 4 * _FRAGMENT_REGISTERS
    return Placement(
        cooperative, tiles, warps, groups, meetings, levels, board, board_bytes, weight_slots, used
    )


def _meetings(nodes: list[Node]) -> tuple[list[Meeting], dict[Node, int]]:
    """Each product and sum goes to the first meeting after its operands are known."""
    meetings: list[Meeting] = []
    levels: dict[Node, int] = {}
    for x in nodes:
        levels[x] = max((levels[arg] for arg in x.args), default=0)
        if has(x, "whole_row"):
            index = max(levels[arg] for arg in whole_row_args(x))
            if index == len(meetings):
                meetings.append(Meeting([], []))
            (meetings[index].dots if x.op == "dot" else meetings[index].sums).append(x)
            levels[x] = max(levels[x], index + 1)
    return meetings, levels


def _chunks(factor: Node, variant: Variant) -> int:
    return divide_up(factor.width * variant.dtype.itemsize, CHUNK_BYTES)


def _postings(
    meetings: list[Meeting], variant: Variant, tiles: int
) -> Iterator[tuple[tuple[str, Node], int]]:
    """What goes on the board, and its bytes for each row."""
    for meeting in meetings:
        for x in meeting.factors:
            yield ("factor", x), _chunks(x, variant) * CHUNK_BYTES
        for x in meeting.sums:
            yield ("sum", x), tiles * variant.precise.itemsize


def _spare_registers(
    parts: StepParts, variant: Variant, warps: int, meetings: list[Meeting]
) -> int:
    """A thread's registers that are left for weights; an estimate fitted to ptxas's reports."""
    available = min(255, 512 // divide_up(warps, 4) // 8 * 8)  # a quarter of an SM has 512 a lane
    pair = variant.precise.itemsize // 2
    exact = variant.precision in ("single", "double")
    terms = max((sum(len(x.blocks) for x in meeting.dots) for meeting in meetings), default=0)
    held = sum(x.op != "const" for x in parts.fixed) + len(parts.nexts)
    inputs = 2 * len(parts.loads) + min(len(parts.loads), 6)  # this step's, the next, addresses
    products = 32 + 4 * pair * terms if exact else 4 * terms
    return max(0, available - 72 - pair * (held + inputs) - products)
