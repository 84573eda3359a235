"""The base classes of cells that are made of other cells."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.capture.step import Step
from rnncells.cells.base import Cell, Unroll, as_cell, first_step
from rnncells.cells.composing import compose
from rnncells.cells.masks import renew_masks
from rnncells.cells.runners import BY_HAND, ByHand, ByParts
from rnncells.runtime.states import Deferred, settled


class Composite(Cell):
    """A cell that is unrolled as one composed step, or part by part over whole sequences.

    Both, and ``forward``, follow from ``_connect``. With hooks or an overridden ``forward`` the
    cell is called at each step, as any user's cell is.
    """

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        return self._connect(BY_HAND, x, state)

    def initial_state(self, x: Any) -> Any:
        """That of its parts. A part that cannot be known before the first step is None."""
        return settled(self._fill_parts(x, None, True, None))

    def reset(self) -> None:
        """Makes every variational cell in this one draw new masks at its next step."""
        renew_masks(self)

    def _parts(self) -> list[Cell]:
        raise NotImplementedError

    def _connect(self, run: ByHand, x: Any, state: Any) -> tuple[Any, Any]:
        """The output and the new state, from the parts; see ``runners.py``."""
        raise NotImplementedError

    def _by_parts(self, run: ByParts, inputs: Any, state: Any) -> tuple[Any, Any]:
        """``_unroll`` for a cell that is not one loop."""
        return self._connect(run, inputs, state)

    def _fill_parts(self, x: Any, state: Any, is_real: bool, rows: Tensor | None) -> Any:
        """``_filled``, from the parts' states."""
        raise NotImplementedError

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        """``_output_like``, from the parts' outputs."""
        raise NotImplementedError

    def _why_no_step(self) -> str | None:
        reasons = [part._why_no_step() for part in self._parts()]
        return next(iter([reason for reason in reasons if reason is not None]), None)

    def _starts_at_zero(self) -> bool:
        is_ours = self._inherits("initial_state", self._owner)
        return is_ours and all(part._starts_at_zero() for part in self._parts())

    def _filled(self, x: Any, state: Any, is_real: bool = True, rows: Tensor | None = None) -> Any:
        # If a user's hook or method will see the state, it must be whole when this cell is called.
        is_ours = self._inherits("initial_state", self._owner)
        if isinstance(state, Deferred) or not (
            is_ours and (x is not None or self._is_as_written())
        ):
            return super()._filled(x, state, is_real, rows)
        return self._fill_parts(x, state, is_real, rows)

    def _fitted(self, x: Any, state: Any) -> Any:
        if self._inherits("forward", self._owner):
            return self._fill_parts(x, state, True, None)
        return super()._fitted(x, state)

    def _output_like(self, x: Any, state: Any) -> Any:
        if self._is_as_written() or (
            self._why_no_step() and self._inherits("forward", self._owner)
        ):
            return self._output_of_parts(x, None if isinstance(state, Deferred) else state)
        return super()._output_like(x, state)

    def _input_like(self, batch: int) -> Any:
        parts = self._parts()
        return parts[0]._input_like(batch) if parts and self._is_as_written() else None

    def _default_state(self, x: Any) -> Any:
        """None if the parts can get None too, so that each starts from its own input."""
        is_ours = self._inherits("initial_state", self._owner) and self._is_as_written()
        return None if is_ours else self.initial_state(x)

    def _step(self, x: Any, state: Any, walk: Walk, inputs: Any = None) -> Step:
        if reason := self._why_no_step():
            raise TypeError(f"this {type(self).__name__} cannot run step by step: {reason}")
        if self._is_as_written():
            return compose(self, x, state, walk, inputs)
        return super()._step(x, state, walk)

    def _unroll(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        must_be_called = not self._is_as_written() and (
            self._why_no_step() is None or not self._inherits("forward", self._owner)
        )
        if must_be_called or self._is_one_loop():
            return super()._unroll(inputs, state, walk, resets, fresh)
        if isinstance(state, Deferred) or not self._inherits("initial_state", self._owner):
            x = first_step(inputs, walk)
            state = self._filled(x, state)
            if resets is not None and fresh is None:
                fresh = self._filled(x, None, False)
            if isinstance(fresh, Deferred):  # each reset needs a call of initial_state
                return Unroll(self, None, state, fresh, walk).run(inputs, resets)
        return self._by_parts(ByParts(walk, resets, fresh), inputs, state)


class Wrapper(Composite):
    """A cell around one other, whose state and output it has unless it says otherwise."""

    def __init__(self, base_cell: Cell) -> None:
        super().__init__()
        self.base_cell = self._check_base(base_cell)

    def _check_base(self, base_cell: Any) -> Cell:
        return as_cell("base_cell", base_cell)

    def _base(self) -> Cell:
        return self.base_cell

    def _parts(self) -> list[Cell]:
        return [self._base()]

    def _is_one_loop(self) -> bool:
        return self._base()._is_one_loop()

    def _fill_parts(self, x: Any, state: Any, is_real: bool, rows: Tensor | None) -> Any:
        return self._base()._filled(x, state, is_real, rows)

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        return self._base()._output_like(x, state)

    def _hidden(self, state: Any) -> list[bool]:
        return self._base()._hidden(state)

    def _batch_axes(self, state: Any) -> list[int]:
        return (
            self._base()._batch_axes(state) if self._why_no_step() else super()._batch_axes(state)
        )

    def _require_step(self, what: str) -> None:
        if reason := self._base()._why_no_step():
            raise ValueError(f"{what} needs a base_cell that runs step by step, but {reason}")
