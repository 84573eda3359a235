"""Products over all tokens, for calls in which torch's flags would give cuBLAS another precision.

``torch.mm`` has no argument for its precision, and the flags belong to the whole process.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from rnncells.backends.gpu.call import GpuCall, Variant
from rnncells.backends.gpu.memory import Buffer, divide_up
from rnncells.backends.gpu.regimes import Precision, tile_width
from rnncells.backends.gpu.tasks import GradientTask, ProductTask, TaskList
from rnncells.backends.triton import source
from rnncells.backends.triton.launch import Kernel
from rnncells.backends.triton.printer import Scope, Tile
from rnncells.compiler.ir.graph import Block, Node, node, store

# Three of each fit in 99 KB of shared memory. They come from compiling, not from timings.
_TILES: dict[Precision, Tile] = {
    "half": Tile(128, 128, 8, 32, 1),
    "tf32": Tile(128, 128, 8, 32, 1),
    "single": Tile(128, 64, 8, 16, 1),
}

# A weight has too few tiles to fill a card, so the tokens are divided too, into about this many
# blocks: two per processor of a large card. A constant keeps the order of sums the same on all.
_BLOCKS = 256
_LEAST_SHARE = 256  # tokens


def as_effects(task: ProductTask, precision: Precision) -> tuple[list[Node], Tile]:
    """The product as a pass over all tokens."""
    factors = [node("load", span.width, blocks=[span.start]) for span, _ in task.terms]
    dot = node("dot", task.result.width, factors, [block for _, block in task.terms])
    tile = _TILES[precision]
    return [store(dot, task.result.start)], _narrowed(tile, tile.rows, dot.width)


def _narrowed(tile: Tile, rows: int, columns: int) -> Tile:
    """No larger than a result of this shape needs."""
    assert tile.columns is not None
    return tile._replace(
        rows=min(tile.rows, tile_width(rows)), columns=min(tile.columns, tile_width(columns))
    )


def for_gradient(task: GradientTask, variant: Variant, work: TaskList) -> Callable[[GpuCall], None]:
    assert task.right is not None
    shape = task.left.width, task.right.width
    parts = Buffer("parts", shape[0] * shape[1], precise=True)
    scope = Scope(variant, (*work.buffers, parts), (), _narrowed(_TILES[variant.precision], *shape))
    kernel = Kernel(source.for_gradient(scope, task.left, task.right), variant.device)
    return functools.partial(_add_gradient, kernel, task.block, shape, parts)


def _add_gradient(
    kernel: Kernel, block: Block, shape: tuple[int, int], parts: Buffer, call: GpuCall
) -> None:
    """Each block of the kernel sums a share of the tokens, and torch adds the shares."""
    tile, directions = kernel.source.tile, call.variant.directions
    ((_, tiles),) = kernel.source.tilings
    wanted = divide_up(_BLOCKS, tiles * directions)
    share = max(_LEAST_SHARE, tile.depth * divide_up(call.tokens, wanted * tile.depth))
    shares = divide_up(call.tokens, share)
    sums = call.allocate(shares, parts)
    kernel.launch(call, shares * tile.rows, share, [sums])
    for own, total in zip(call.params, sums.sum(0).view(directions, *shape), strict=True):
        block.matrix(own, *shape).add_(total)
