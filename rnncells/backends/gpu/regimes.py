"""The one table that says which kind of kernel takes a time loop."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import torch

from rnncells.compat import flags
from rnncells.compiler.ir.graph import Node, ancestors
from rnncells.compiler.ir.operations import has

# How products are computed: from 16-bit operands, as TF32, in full float32, or in float64.
Precision = Literal["half", "tf32", "single", "double"]

MIN_TILE = 16  # the least depth of a product on tensor cores


def precision_of(dtype: torch.dtype, is_layer: bool = True) -> Precision:
    """In float32 a stock layer follows cuDNN's flag, and any other step that of ``Linear``."""
    if dtype == torch.float32:
        return "tf32" if flags.allows_tf32("rnn" if is_layer else "matmul") else "single"
    return "double" if dtype == torch.float64 else "half"


def is_cublas_precision(dtype: torch.dtype, precision: Precision) -> bool:
    """Whether ``torch.mm`` multiplies like this now, with sums in at least float32."""
    if dtype == torch.float16:
        return not flags.sums_in_float16()
    return precision == precision_of(dtype, is_layer=False)


def tile_width(width: int) -> int:
    """The columns of a tile that holds a whole row."""
    return max(MIN_TILE, 1 << (width - 1).bit_length())


class Footprint(NamedTuple):
    """What one thread block must hold on chip to run a loop alone, padded to whole tiles."""

    width: int  # of the widest value; 0 if no column depends on another
    weights: int  # elements


def footprint(widths: Iterable[int], blocks: Iterable[tuple[int, int]]) -> Footprint:
    """For values of these widths, and products with blocks of these shapes."""
    weights = sum(tile_width(rows) * tile_width(columns) for rows, columns in blocks)
    return Footprint(tile_width(max(widths)), weights)


def footprint_of(effects: Sequence[Node]) -> Footprint:
    nodes = ancestors(effects)
    if not any(has(x, "whole_row") for x in nodes):
        return Footprint(0, 0)
    blocks = [(x.width, factor.width) for x in nodes if x.op == "dot" for factor in x.factors]
    return footprint((x.width for x in nodes), blocks)


class Regime(NamedTuple):
    backend: str
    name: str
    limits: Mapping[Precision, tuple[float, float]]  # the largest footprint that it takes


def _always(width: float, weights: float) -> dict[Precision, tuple[float, float]]:
    return dict.fromkeys(("half", "tf32", "single", "double"), (width, weights))


# Best first. The limits come from compiling the built-in cells for sm_90, not from timings. On a
# card with too little memory on chip for a kernel, the next regime takes the loop.
REGIMES = (
    Regime(
        "cuda",
        "single-block",
        {
            "half": (256, 8 * 128 * 128),
            "tf32": (128, 5 * 128 * 128),
            "single": (128, 5 * 128 * 128),
            "double": (64, 5 * 64 * 64),
        },
    ),
    Regime("cuda", "cluster", dict.fromkeys(("half", "tf32", "single"), (512, 4 * 512 * 512))),
    Regime("cuda", "cooperative", _always(2048, 5 * 2048 * 2048)),
    Regime("triton", "weightless", _always(4096, 0)),
    Regime(
        "triton",
        "resident",
        {
            "half": (128, 4 * 128 * 128),
            "tf32": (128, 3 * 128 * 128),
            "single": (64, 4 * 64 * 64),
            "double": (32, 4 * 32 * 32),
        },
    ),
    Regime("triton", "stepped", _always(math.inf, math.inf)),
)


# A shaped program's loop. The first has its limits in ``triton/nest_source.py``.
PER_ROW = Regime("triton", "per-row", {})
REPLAYED = Regime("cuda", "graph", {})


def fitting(need: Footprint, precision: Precision, backend: str | None = None) -> list[Regime]:
    """The regimes that can take the loop, best first: those of one back end, or of all."""
    return [
        regime
        for regime in REGIMES
        if backend in (None, regime.backend)
        and precision in regime.limits
        and all(a <= b for a, b in zip(need, regime.limits[precision], strict=True))
    ]


_collectors: list[list[Regime]] = []


def report_use(regime: Regime) -> None:
    for used in _collectors:
        used.append(regime)


@contextlib.contextmanager
def collect_used() -> Iterator[list[Regime]]:
    """Collects the regime of each loop that runs, in any thread, since autograd has its own."""
    used: list[Regime] = []
    _collectors.append(used)
    try:
        yield used
    finally:
        _collectors[:] = [other for other in _collectors if other is not used]
