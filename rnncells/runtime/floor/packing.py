"""Lays out a padded batch as a packed one, with a sequence for each stretch between resets.

It works in NumPy, whose small operations take a fraction of the time of torch's.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy
from numpy import ndarray
from torch import Tensor

from rnncells.backends.walk import Walk


class Packing(NamedTuple):
    """``sources`` and ``ends`` have one entry for all directions, or one for each."""

    tokens: ndarray  # where each packed step lies among the padded ones
    batch_sizes: ndarray
    sources: list[ndarray]  # the row whose state each stretch starts from; B stands for zeros
    ends: list[ndarray]  # the stretch that gives each row's final state
    has_empty_rows: bool  # for these, ``ends`` counts on past the stretches into the initial states


def of(walk: Walk, resets: Tensor | None) -> Packing | None:
    """None if no row has a step. A lone backward direction gets each stretch reversed."""
    lengths = (
        numpy.full(walk.batch, walk.steps) if walk.lengths is None else walk.lengths.cpu().numpy()
    )
    starts: ndarray | int
    if resets is None:
        rows = (-lengths).argsort(kind="stable")[: numpy.count_nonzero(lengths)]
        starts, sizes = 0, lengths[rows]
    else:
        cuts, lengths = resets.cpu().numpy(), lengths.clip(0, walk.steps)
        rows, starts, sizes = _stretches(cuts, lengths)
    if not len(rows):
        return None
    has_empty_rows = not lengths.all()
    tokens, batch_sizes = _tokens(walk, rows, starts, sizes)
    if resets is None:
        return Packing(
            tokens, batch_sizes, [rows], [_ends(walk, rows, slice(None))], has_empty_rows
        )
    is_first, is_last = numpy.equal(starts, 0), starts + sizes == lengths[rows]
    continues = [is_last if reverse else is_first & ~cuts[0, rows] for reverse in walk.reverse]
    sources = [numpy.where(marked, rows, walk.batch) for marked in continues]
    ends = [_ends(walk, rows, is_first if reverse else is_last) for reverse in walk.reverse]
    return Packing(tokens, batch_sizes, sources, ends, has_empty_rows)


def _stretches(cuts: ndarray, lengths: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Each one's row, first step and number of steps, longest first."""
    steps = numpy.arange(len(cuts))
    rows, starts = ((cuts.T | (steps == 0)) & (steps < lengths[:, None])).nonzero()
    following = numpy.roll(starts, -1)  # 0 where the next stretch begins another row
    sizes = numpy.where(following > 0, following, lengths[rows]) - starts
    order = (-sizes).argsort(kind="stable")
    return rows[order], starts[order], sizes[order]


def _tokens(
    walk: Walk, rows: ndarray, starts: ndarray | int, sizes: ndarray
) -> tuple[ndarray, ndarray]:
    time_stride, row_stride = (1, walk.steps) if walk.batch_first else (walk.batch, 1)
    starts, direction = (starts + sizes - 1, -1) if walk.reverse[0] else (starts, 1)
    firsts, steps = rows * row_stride + starts * time_stride, numpy.arange(sizes[0])
    batch_sizes = (-sizes).searchsorted(-steps)
    offsets = steps.repeat(batch_sizes)
    stretches = numpy.arange(len(offsets)) - offsets.searchsorted(offsets)
    return firsts[stretches] + offsets * (direction * time_stride), batch_sizes


def _ends(walk: Walk, rows: ndarray, closing: ndarray | slice) -> ndarray:
    ends = numpy.arange(len(rows), len(rows) + walk.batch)
    ends[rows[closing]] = numpy.arange(len(rows))[closing]
    return ends
