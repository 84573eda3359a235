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
SINGLE_BLOCK, CLUSTER, COOPERATIVE = "single-block", "cluster", "cooperative"  # the regimes
_SPLIT = {SINGLE_BLOCK: 1, CLUSTER: 4, COOPERATIVE: 8}  # the warps that share a tile's products
_TEAM_WARPS = (
    8  # for a block that has others in its team: the most that can each have 255 registers
)
_MOST_WARPS = 16
_MOST_IN_CLUSTER = 16  # blocks
_MBARRIER_BYTES = 16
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
    regime: str
    tiles: int
    blocks: int  # of a team
    split: int  # the warps of a tile
    warps: int  # of a block
    groups: int
    meetings: list[Meeting]
    levels: dict[Node, int]  # how many meetings each node has to wait for
    board: dict[tuple[str, Node], int]  # the offset of each "factor" and each "sum"
    board_bytes: int
    weight_slots: dict[Term, WeightSlot]
    shared_bytes: int


def place(parts: StepParts, variant: Variant, card: Card, regime: str) -> Placement | None:
    """None if the card has no clusters, too few processors or too little memory on chip."""
    in_cluster = _MOST_IN_CLUSTER if card.architecture >= 90 else 0
    most_blocks = in_cluster if regime == CLUSTER else card.processors
    for groups in {SINGLE_BLOCK: (1,), CLUSTER: (4, 2), COOPERATIVE: (8, 4, 2)}[regime]:
        found = _place(parts, variant, regime, groups)
        has_threads = found.blocks <= most_blocks and found.warps <= _MOST_WARPS
        if has_threads and found.shared_bytes <= card.shared_memory:
            return found
    return None


def _place(parts: StepParts, variant: Variant, regime: str, groups: int) -> Placement:
    tiles, split = divide_up(max(x.width for x in parts.nodes), TILE), _SPLIT[regime]
    block_tiles = tiles if regime == SINGLE_BLOCK else _TEAM_WARPS // split
    blocks = max(divide_up(tiles, block_tiles), 2 if regime == CLUSTER else 1)
    tiles, warps = blocks * block_tiles, split * block_tiles
    meetings, levels = _meetings(parts.nodes)
    board, board_bytes = {}, 0
    for key, row_bytes in dict(_postings(meetings, variant, tiles, regime)).items():
        board[key] = board_bytes
        board_bytes += GROUP * groups * row_bytes
    used = (regime != COOPERATIVE) * 2 * board_bytes + (regime == CLUSTER) * _MBARRIER_BYTES
    if split > 1:  # each warp's sums for each group
        slots = max((len(meeting.dots) for meeting in meetings), default=0)
        used += slots * warps * groups * GROUP * TILE * variant.precise.itemsize
    spare = _spare_registers(parts, variant, warps, meetings) // _FRAGMENT_REGISTERS
    weight_slots = {}
    for dot, term in parts.terms:
        chunks = divide_up(_chunks(dot.args[term].width, variant), split)
        weight_slots[dot, term] = slot = WeightSlot(min(chunks, spare), used)
        spare -= slot.in_registers
        used += (chunks - slot.in_registers) * 32 * warps * 4 * _FRAGMENT_REGISTERS
    shape = tiles, blocks, split, warps, groups
    return Placement(regime, *shape, meetings, levels, board, board_bytes, weight_slots, used)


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


def _chunks(width: int, variant: Variant) -> int:
    return divide_up(width * variant.dtype.itemsize, CHUNK_BYTES)


def _postings(
    meetings: list[Meeting], variant: Variant, tiles: int, regime: str
) -> Iterator[tuple[tuple[str, Node], int]]:
    """What goes on the board, and its bytes for each row."""
    for meeting in meetings:
        for x in meeting.factors:
            width = TILE * tiles if regime == CLUSTER else x.width
            yield ("factor", x), _chunks(width, variant) * CHUNK_BYTES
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
