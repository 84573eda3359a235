"""Dropout in a stack, and around a cell with fresh or fixed masks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.cells import masks
from rnncells.cells.base import Cell
from rnncells.cells.composite import Composite, Wrapper
from rnncells.cells.equations import Tensors
from rnncells.cells.options import check_rate
from rnncells.cells.runners import ByHand, ByParts, entries
from rnncells.compat.trees import arranged_like, map_leaves, tree_leaves
from rnncells.runtime.states import Deferred, has_gaps, with_paths

Marks = tuple[bool, ...]  # which leaves of a tree are masked

_NO_STATE = "as dropout has no state"


def _multiply(marks: Marks, leaves: Tensors, factors: Tensors) -> list[Tensor]:
    rest = iter(factors)
    return [x * next(rest).to(x) if mark else x for x, mark in zip(leaves, marks, strict=True)]


def _dropped(
    run: ByHand, tree: Any, mask_for: Callable[[str, Tensor], Any], role: str, chosen: Any = None
) -> Any:
    """The tree with each floating-point leaf, or each ``chosen`` one, times a mask of its own."""
    leaves = with_paths(run.like(tree), role)
    pairs = zip(leaves, [True] * len(leaves) if chosen is None else chosen, strict=True)
    marks = tuple(
        [mark and isinstance(x, Tensor) and x.is_floating_point() for (_, x), mark in pairs]
    )
    factors = [mask_for(path, x) for (path, x), mark in zip(leaves, marks, strict=True) if mark]
    return run.apply((_multiply, marks), tree, factors)


class DropoutCell(Composite):
    """Dropout as a member of a stack. The state is ``()``.

    In an unrolled stack it draws the masks that a fused layer draws between its levels.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = check_rate("p", p)

    def extra_repr(self) -> str:
        return f"p={self.p}"

    def _connect(self, run: ByHand, x: Any, state: Any) -> tuple[Any, Any]:
        entries(state, 0, _NO_STATE)
        if run.is_by_hand:
            return map_leaves(self._as_torch_does, x), ()
        if self.training and self.p > 0:
            x = _dropped(run, x, lambda _, like: run.mask(masks.scaled, self.p, like), "inputs")
        return x, ()

    def _as_torch_does(self, x: Tensor) -> Tensor:
        """Under one seed this draws the masks of ``nn.Dropout``, and of a layer's levels."""
        is_dropped = self.training and self.p > 0 and x.is_floating_point()
        return torch.nn.functional.dropout(x.contiguous(), self.p) if is_dropped else x

    def _parts(self) -> list[Cell]:
        return []

    def _is_one_loop(self) -> bool:
        return False

    def _fill_parts(self, x: Any, state: Any, is_real: bool, rows: Tensor | None) -> Any:
        return tuple(entries(state, 0, _NO_STATE))

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        return x

    def _by_parts(self, run: ByParts, inputs: Any, state: Any) -> tuple[Any, Any]:
        def drop(x: Tensor) -> Tensor:
            return run.walk.restore(self._as_torch_does(run.walk.time_major(x)))

        entries(state, 0, _NO_STATE)
        return map_leaves(drop, run.without_padding(inputs)), ()


class _DropoutAround(Wrapper):
    """Masks a cell's input, state and output. Kept values are scaled by ``1 / (1 - rate)``."""

    _masks_old_state: bool

    def __init__(
        self, base_cell: Cell, drop_inputs: float, drop_states: float, drop_outputs: float
    ) -> None:
        super().__init__(base_cell)
        self.drop_inputs = check_rate("drop_inputs", drop_inputs)
        self.drop_states = check_rate("drop_states", drop_states)
        self.drop_outputs = check_rate("drop_outputs", drop_outputs)
        if self.drop_states:
            self._require_step("drop_states")

    def _connect(self, run: ByHand, x: Any, state: Any) -> tuple[Any, Any]:
        base = self.base_cell
        if not self.training:
            return run.cell(base, x, state)
        x = self._masked(run, "inputs", x, self.drop_inputs)
        if self.drop_states > 0 and self._masks_old_state:
            state = self._masked_old(run, "states", base, base._filled(None, state))
        y, state = run.cell(base, x, state)
        if self.drop_states > 0 and not self._masks_old_state:
            marks = self._state_marks(run.like(state))
            state = self._masked(run, "states", state, self.drop_states, marks)
        return self._masked(run, "outputs", y, self.drop_outputs), state

    def extra_repr(self) -> str:
        names = ("drop_inputs", "drop_states", "drop_outputs")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _default_state(self, x: Any) -> Any:
        """As in an unroll of one loop, it is made from the input before any of that is dropped."""
        is_dropped = self.training and self.drop_inputs > 0 and self._is_one_loop()
        return self.initial_state(x) if is_dropped else super()._default_state(x)

    def _masked_old(self, run: ByHand, path: str, cell: Cell, state: Any) -> Any:
        """The cell's state with its ``h`` masked. A deferred part is masked once it is made."""
        state = self._masked(run, path, state, self.drop_states, cell._hidden(run.like(state)))
        if not has_gaps(state):
            return state
        parts: list[Any] = [
            Deferred(h, None, functools.partial(self._masked_old, run, own)) if has_gaps(h) else h
            for own, h in with_paths(state, path)
        ]
        return arranged_like(state, parts)

    def _state_marks(self, state: Any) -> Sequence[bool]:
        return self._hidden(state)

    def _masked(self, run: ByHand, role: str, tree: Any, rate: float, chosen: Any = None) -> Any:
        if rate == 0:
            return tree
        return _dropped(run, tree, functools.partial(self._mask, run, rate), role, chosen)

    def _mask(self, run: ByHand, rate: float, path: str, x: Tensor) -> Any:
        return run.mask(masks.scaled, rate, x)

    def _is_one_loop(self) -> bool:
        if self.training and self.drop_states > 0:  # Dynamo can branch on a symbolic rate
            return True
        return super()._is_one_loop()


class VariationalDropoutCell(_DropoutAround, masks.MaskKeeper):
    """Dropout whose masks are fixed for a whole unroll (Gal and Ghahramani 2016).

    Each unroll draws new masks. Stepped by hand, the cell keeps them until ``reset()``.

    Args:
        drop_states: masks each ``h`` on its way into the step; never ``c``, or the state returned.
        per_row: gives each row its own masks; if false, the batch shares them, as in TF1.
    """

    _masks_old_state = True

    def __init__(
        self,
        base_cell: Cell,
        drop_inputs: float = 0,
        drop_states: float = 0,
        drop_outputs: float = 0,
        per_row: bool = True,
    ) -> None:
        super().__init__(base_cell, drop_inputs, drop_states, drop_outputs)
        self.per_row = bool(per_row)
        self._masks = {}

    def _mask(self, run: ByHand, rate: float, path: str, x: Tensor) -> Any:
        shape = (x.shape[0] if self.per_row else 1, *x.shape[1:])
        if not run.is_by_hand:
            return run.repeated(masks.scaled(shape, rate, x))
        if path not in self._masks:
            self._masks[path] = masks.scaled(shape, rate, x)
        if self._masks[path].shape != shape:
            raise ValueError(
                f"the mask kept for the {path} has shape {tuple(self._masks[path].shape)}, but "
                f"they now have shape {tuple(x.shape)}; call reset() between sequences"
            )
        return self._masks[path]


class DropoutWrapper(_DropoutAround):
    """Dropout with fresh masks at every step. The rates are those of dropping, unlike TF1's.

    Args:
        drop_states: masks each new ``h``, so also in the state returned; never ``c``.
        state_filter: takes the state and gives a tree of bools, which marks what to mask instead.
            One bool may stand for a whole branch.
    """

    _masks_old_state = False

    def __init__(
        self,
        base_cell: Cell,
        drop_inputs: float = 0,
        drop_states: float = 0,
        drop_outputs: float = 0,
        state_filter: Callable[[Any], Any] | None = None,
    ) -> None:
        if state_filter is not None and not callable(state_filter):
            raise TypeError(f"state_filter must be a callable or None, got {state_filter!r}")
        super().__init__(base_cell, drop_inputs, drop_states, drop_outputs)
        self.state_filter = state_filter

    def _state_marks(self, state: Any) -> Sequence[bool]:
        if self.state_filter is None:
            return self._hidden(state)
        return _spread(self.state_filter(state), state)


def _spread(marks: Any, state: Any) -> list[bool]:
    """A mark for each leaf of the state."""
    if isinstance(marks, bool):
        return [marks] * len(tree_leaves(state))
    if isinstance(state, dict) and isinstance(marks, dict) and marks.keys() == state.keys():
        return [mark for key in state for mark in _spread(marks[key], state[key])]
    if all(isinstance(x, tuple | list) for x in (marks, state)) and len(marks) == len(state):
        return [mark for pair in zip(marks, state, strict=True) for mark in _spread(*pair)]
    raise TypeError(f"state_filter must give bools arranged like the state, got {marks!r}")
