"""Gives a loop's tensors the form that a graph takes, and its results the form that the user gave.

A graph has one type of number, and rows that never meet. So integers and truth values become
numbers of that type, a complex number becomes two, and a batch whose rows do meet becomes one row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnncells.backends.walk import Walk


def encoded(x: Tensor, dtype: torch.dtype) -> Tensor:
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x if x.dtype == dtype else x.to(dtype)


def _decoded(y: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(y.contiguous())
    return y if y.dtype == dtype else y.to(dtype)


class Coding(NamedTuple):
    dtype: torch.dtype  # the graph's
    outputs: tuple[torch.dtype, ...]  # as the plain loop gives them
    states: tuple[torch.dtype, ...]
    is_one_row: bool

    def walk(self, walk: Walk) -> Walk:
        return Walk(walk.steps, 1, walk.reverse) if self.is_one_row else walk

    def sequence(self, x: Tensor, walk: Walk) -> Tensor:
        return encoded(walk.time_major(x).unsqueeze(1) if self.is_one_row else x, self.dtype)

    def state(self, h: Tensor) -> Tensor:
        return encoded(h.unsqueeze(0) if self.is_one_row else h, self.dtype)

    def results(
        self, outputs: Sequence[Tensor], finals: Sequence[Tensor], walk: Walk
    ) -> tuple[list[Tensor], list[Tensor]]:
        if self.is_one_row:
            outputs = [walk.restore(y.squeeze(1)) for y in outputs]
            finals = [h.squeeze(0) for h in finals]
        return (
            [_decoded(y, dtype) for y, dtype in zip(outputs, self.outputs, strict=True)],
            [_decoded(h, dtype) for h, dtype in zip(finals, self.states, strict=True)],
        )
