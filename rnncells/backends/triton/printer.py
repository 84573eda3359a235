"""Prints nodes as Triton statements. Only numbers and the tables here ever become code.

A value is a tile ``[rows, columns]``, or broadcasts to one; a width-1 value has one column. The
columns past a value's width hold anything, so sums and products select zero there.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from rnncells.backends.gpu import printing
from rnncells.backends.gpu.call import Variant
from rnncells.backends.gpu.memory import Buffer
from rnncells.backends.gpu.printing import Names, Shapes, plus
from rnncells.backends.gpu.regimes import MIN_TILE, tile_width
from rnncells.compiler.ir.graph import Block, Node, ancestors
from rnncells.compiler.ir.operations import has

SPELLINGS = printing.SPELLINGS | {
    "neg": "{0} * -1",  # Triton's minus is 0 - x, which loses the sign of zero
    "div": "divide({0}, {1})",
    "abs": "tl.abs({0})",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "lt": "({0} < {1}).to({real})",
    "le": "({0} <= {1}).to({real})",
    "eq": "({0} == {1}).to({real})",
    "where": "tl.where({0} != 0, {1}, {2})",
    "floor": "tl.floor({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "libdevice.exp({0})",
    "expm1": "libdevice.expm1({0})",
    "log": "tl.log({0})",
    "log1p": "libdevice.log1p({0})",
    "pow": "libdevice.pow({0}, {1})",
    "fmod": "libdevice.fmod({0}, {1})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "atan": "libdevice.atan({0})",
    "erf": "libdevice.erf({0})",
}


class Tile(NamedTuple):
    """What one block computes."""

    rows: int
    columns: int | None  # None: whole rows
    warps: int
    depth: int = 0  # of a product's operands, read at a time; 0 if they are on chip
    # The most products in one loop over the depth; each keeps several tiles in shared memory.
    products: int = 4
    pairs: bool = False  # whether to use ``load_pairs`` and ``store_pairs`` where they apply


class Scope(Names):
    """What the functions of one kernel share: its names and its tile."""

    def __init__(self, variant: Variant, buffers: Sequence[Buffer], shapes: Shapes, tile: Tile):
        super().__init__(variant, buffers, shapes)
        self.tile = tile
        self.real = "tl.float64" if variant.dtype == torch.float64 else "tl.float32"
        self.precision = '"tf32"' if variant.precision == "tf32" else '"ieee"'  # for tl.dot

    def array(self, block: Block) -> str:
        return plus(self.array_name(block.array), block.column)


def _range(size: int) -> str:
    return f"tl.arange(0, {size})"


def filled(shape: tuple[int, ...], value: float, real: str) -> str:
    """A tile of one number."""
    if str(value) == "-0.0":  # some releases' tl.full drops the sign
        return f"tl.full({shape}, -1, {real}) * 0"
    literal = repr(value) if math.isfinite(value) else f'float("{value}")'
    return f"tl.full({shape}, {literal}, {real})"


class Body:
    """The statements of one generated function."""

    def __init__(self, scope: Scope, known: Iterable[Node] = (), tile: Tile | None = None) -> None:
        self.scope, self.name, self.tile = scope, scope.name, tile or scope.tile
        self.known = set(known)  # values that need no statement
        self.lines: list[str] = []
        self._indices: dict[str, str] = {}
        self._factors: set[Node] = set()

    def statements(self) -> list[str]:
        return [f"{name} = {value}" for name, value in self._indices.items()] + self.lines

    def compute(self, roots: Sequence[Node]) -> None:
        """Prints the roots and what they need. Loads go first, so that they travel together."""
        nodes, needed = ancestors(roots), set(roots)
        for x in reversed(nodes):
            if x in needed and x not in self.known:
                is_streamed = x.op == "dot" and self.tile.depth
                needed.update(x.args[len(x.blocks) :] if is_streamed else x.args)
        nodes = [x for x in nodes if x in needed and x not in self.known]
        self.known.update(nodes)
        for x in nodes:
            if not x.args:
                self.assign(x, self._leaf(x))
        if self.tile.depth:
            self._streamed_products([x for x in nodes if x.op == "dot"])
        for x in nodes:
            if has(x, "effect"):
                self._effect(x)
            elif x.args:
                self.assign(x, self._value(x))

    def assign(self, x: Node, value: str) -> None:
        self.lines.append(f"{self.name(x)} = {value}")

    def load(self, block: Block, width: int, columns: str | None = None) -> str:
        """In the buffer's own dtype; zero where there is nothing valid to read."""
        row, mask = ("slot", "inside") if self._is_ring(block) else ("token", "valid")
        address, mask = self._access(block, width, row, mask, columns)
        if self._has_pairs(block, width) and not (columns or self._is_ring(block)):
            return f"load_pairs({address}, {mask})"
        return f"tl.load({address}, {mask}, 0.0)"

    def store(self, block: Block, width: int, value: str, ring_row: str = "slot") -> None:
        """Every block of columns stores a width-1 value, which is safe since they all agree."""
        row, mask = (ring_row, "inside") if self._is_ring(block) else ("token", "exists")
        address, mask = self._access(block, width, row, mask)
        if self._has_pairs(block, width):
            self.lines.append(f"store_pairs({address}, {value}, {mask})")
        else:
            self.lines.append(f"tl.store({address}, {value}, {mask})")

    def _has_pairs(self, block: Block, width: int) -> bool:
        buffer = self.scope.buffers[block.array]
        is_even = (width | block.column | buffer.width) % 2 == 0
        return self.tile.pairs and is_even and self.scope.variant.precision != "double"

    def weights(self, dot: Node, term: int, operands: str | None = None) -> str:
        block, depth = dot.blocks[term], dot.args[term].width
        stride = self.scope.shapes[block.array][-1]
        down, across = (stride, 1) if block.transposed else (1, stride)
        operands = operands or f"{_range(tile_width(depth))}[:, None]"
        results = self._columns(dot.width)
        return self._operand(
            f"weights({self.scope.param(block)}, {operands}, {depth}, {down}, "
            f"{results}, {dot.width}, {across})"
        )

    def _operand(self, tile: str) -> str:
        return f"to_tf32({tile})" if self.scope.variant.precision == "tf32" else tile

    def _is_ring(self, block: Block) -> bool:
        return self.scope.buffers[block.array].kind == "ring"

    def _span(self, width: int) -> int:
        """The columns of a tile for this width, as a product gives it."""
        return MIN_TILE if width == 1 else self.tile.columns or tile_width(width)

    def _columns(self, width: int) -> str:
        size = self._span(width)
        name, value = f"first{size}", f"{_range(size)}[None, :]"
        if width > 1 and self.tile.columns:
            name, value = "columns", f"column_block * {size} + {value}"
        self._indices[name] = value
        return name

    def _access(
        self, block: Block, width: int, row: str, mask: str, columns: str | None = None
    ) -> tuple[str, str]:
        stride = self.scope.buffers[block.array].stride(self.scope.variant.directions)
        address = f"{self.scope.array(block)} + {row} * {stride}"
        if width == 1 and columns is None:
            return address, mask
        columns = columns or self._columns(width)
        return f"{address} + {columns}", f"{mask} & ({columns} < {width})"

    def _leaf(self, x: Node) -> str:
        real = self.scope.real
        if x.op == "const":
            return filled((1, 1), x.value, real)
        if x.op != "vector":
            return f"{self.load(x.blocks[0], x.width)}.to({real})"
        columns = self._columns(x.width) if x.width > 1 else f"{_range(1)}[None, :]"
        address = f"{self.scope.param(x.blocks[0])} + {columns}"
        return f"tl.load({address}, {columns} < {x.width}, 0.0).to({real})"

    def _effect(self, x: Node) -> None:
        old = self.name(x.args[1]) if x.op == "next" else "blank"
        value = f"tl.where(valid, {self.name(x.args[0])}, {old})"
        self.store(x.blocks[0], x.width, value, "next_slot" if x.op == "next" else "slot")

    def _value(self, x: Node) -> str:
        if x.op == "sum":
            return self._row_sum(self.name(x.args[0]), x.args[0].width)
        if x.op != "dot":
            return SPELLINGS[x.op].format(*map(self.name, x.args), real=self.scope.real)
        if not self.tile.depth:
            self._clear(x)
            weights = [self.name((x, term), "w") for term in range(len(x.factors))]
            # Factors that are ready together go through shared memory between the same barriers.
            factors = [self._factor(factor, weights[0]) for factor in x.factors]
            self.lines += [self._product(x, *pair) for pair in zip(factors, weights, strict=True)]
        value = self._row_sum(self.name(x), 1) if x.width == 1 else self.name(x)
        return value if x.addend is None else f"{value} + {self.name(x.addend)}"

    def _factor(self, x: Node, weights: str) -> str:
        name = self.name(x, "a")
        if x not in self._factors:
            self._factors.add(x)
            value = self._operand(self._only(self.name(x), x.width))
            self.lines.append(f"{name} = {value}.to({weights}.dtype)")
        return name

    def _only(self, value: str, width: int) -> str:
        """A full tile, with zero past the width."""
        return f"tl.where(valid & ({self._columns(width)} < {width}), {value}, 0.0)"

    def _row_sum(self, value: str, width: int) -> str:
        return f"tl.sum({self._only(value, width)}, 1)[:, None]"

    def _clear(self, dot: Node) -> None:
        shape = (self.tile.rows, self._span(dot.width))
        self.assign(dot, f"tl.full({shape}, 0.0, {self.scope.real})")

    def _product(self, dot: Node, factor: str, weights: str) -> str:
        total = self.name(dot)
        return f"{total} = product({factor}, {weights}, {total}, {self.scope.precision})"

    def _streamed_products(self, dots: Sequence[Node]) -> None:
        """Products of one depth share a loop, and in it the tiles of their factors."""
        by_depth: dict[int, list[tuple[Node, int]]] = defaultdict(list)
        for dot in dots:
            self._clear(dot)
            for term, factor in enumerate(dot.factors):
                by_depth[factor.width].append((dot, term))
        for depth, terms in by_depth.items():
            for i in range(0, len(terms), self.tile.products):
                self._depth_loop(depth, terms[i : i + self.tile.products])

    def _depth_loop(self, depth: int, terms: Sequence[tuple[Node, int]]) -> None:
        size = self.tile.depth
        lines = [f"k = done + {_range(size)}"]
        for factor in dict.fromkeys(dot.args[term] for dot, term in terms):
            tile = self.load(factor.blocks[0], depth, "k[None, :]")
            lines.append(f"{self.name(factor, 'a')} = {self._operand(tile)}")
        for dot, term in terms:
            weights = self.weights(dot, term, "k[:, None]")
            lines.append(self._product(dot, self.name(dot.args[term], "a"), weights))
        self.lines += [f"for done in range(0, {depth}, {size}):", *("    " + s for s in lines)]
