"""How a wrapper's one description of its step is carried out.

A wrapper's ``_connect(run, x, state)`` says how its parts, masks and arithmetic are connected. It
does all of that through ``run``, which decides what the tensors stand for:

- ``ByHand``: one step, computed at once. This is the wrapper's ``forward``.
- ``ByParts``: whole sequences, so that each part gets a loop of its own.
- ``composing.Composer``: nothing yet. It builds one step of all parts, for a single loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.cells.base import first_step, zero_padding
from rnncells.compat.trees import arranged_like, map_leaves, replaced, tree_leaves, tree_map_only
from rnncells.runtime.states import describe

Draw = Callable[[Sequence[int], float, Tensor], Tensor]  # (shape, rate, like), as in masks.py
Function = tuple[Any, ...]  # a function of lists of tensors that gives a list, then its options


class ByHand:
    """Only here may a state have gaps, and a mask be kept from call to call."""

    is_by_hand = True
    leading = 1  # the axes of a tensor before its features

    def cell(self, cell: Any, x: Any, state: Any) -> tuple[Any, Any]:
        """A part's output and new state."""
        return cell(x, state)

    def cell_on(self, device: torch.device, cell: Any, x: Any, state: Any) -> tuple[Any, Any]:
        """As ``cell``, for a part on another device."""
        return self.cell(cell, *moved((x, state), device))

    def split(self, state: Any, count: int, what: str) -> list[tuple[ByHand, Any]]:
        """For each of several parts, what is to run it and its entry of the state."""
        return [(self, own) for own in entries(state, count, what)]

    def apply(self, function: Function, *trees: Any) -> Any:
        """``function[0](*function[1:], *leaves of each tree)``, arranged like the first tree."""
        return arranged_like(trees[0], function[0](*function[1:], *map(tree_leaves, trees)))

    def like(self, tree: Any) -> Any:
        """Tensors with the shapes and dtypes that the tree has in one step."""
        return tree

    def mask(self, draw: Draw, rate: float, like: Tensor) -> Any:
        """A mask that is drawn afresh for each step."""
        return draw(like.shape, rate, like)

    def repeated(self, mask: Tensor) -> Any:
        """One step's mask, for every step."""
        return mask

    def without_padding(self, tree: Any) -> Any:
        """For an input that reaches the output through no part, which would clear its padding."""
        return tree


BY_HAND = ByHand()


class OverWalk(ByHand):
    """Draws the masks of all steps before any loop starts, so every back end gets the same ones."""

    is_by_hand = False

    def __init__(self, walk: Walk) -> None:
        self.walk = walk

    def mask(self, draw: Draw, rate: float, like: Tensor) -> Any:
        return self._as_input(draw((self.walk.steps, *like.shape), rate, like))

    def repeated(self, mask: Tensor) -> Any:
        return self._as_input(mask.expand(self.walk.steps, self.walk.batch, *mask.shape[1:]))

    def _as_input(self, masks: Tensor) -> Any:
        return self.walk.time_major(masks)  # it only swaps two axes, so it is its own inverse


class ByParts(OverWalk):
    """Inputs and outputs are sequences. ``resets`` and ``fresh`` are as for ``Cell._unroll``."""

    leading = 2

    def __init__(self, walk: Walk, resets: Tensor | None, fresh: Any) -> None:
        super().__init__(walk)
        self.resets, self.fresh = resets, fresh

    def cell(self, cell: Any, x: Any, state: Any) -> tuple[Any, Any]:
        return cell._unroll(x, state, self.walk, self.resets, self.fresh)

    def cell_on(self, device: torch.device, cell: Any, x: Any, state: Any) -> tuple[Any, Any]:
        (x, state, resets, fresh), walk = (
            moved((x, state, self.resets, self.fresh), device),
            self.walk,
        )
        if walk.lengths is not None and not walk.lengths.is_cpu:
            walk = replaced(walk, lengths=walk.lengths.to(device))
        return cell._unroll(x, state, walk, resets, fresh)

    def split(self, state: Any, count: int, what: str) -> list[tuple[ByHand, Any]]:
        pairs = zip(entries(self.fresh, count, what), entries(state, count, what), strict=True)
        return [(ByParts(self.walk, self.resets, fresh), own) for fresh, own in pairs]

    def like(self, tree: Any) -> Any:
        return first_step(tree, self.walk)

    def without_padding(self, tree: Any) -> Any:
        return map_leaves(lambda x: zero_padding(x, self.walk), tree)


def moved(tree: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device), tree)


def entries(state: Any, count: int, what: str) -> list[Any]:
    """The parts of a state that is a tuple; each cell checks its own, and fills in a None."""
    if state is None:
        return [None] * count
    if not isinstance(state, tuple | list) or len(state) != count:
        raise TypeError(f"state must be a tuple of {count}, {what}, got {describe(state)}")
    return list(state)
