"""Dropout in a stack, and around a cell with fresh or fixed masks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.capture.step import Step, passing
from rnncells.cells import masks
from rnncells.cells.base import Cell, first_step, zero_padding
from rnncells.cells.compose import assembler, call, chain, split_off, wrap
from rnncells.cells.composite import Composite, Wrapper, entries
from rnncells.cells.equations import Results, Tensors
from rnncells.cells.options import check_rate
from rnncells.compat.trees import tree_leaves, tree_map
from rnncells.compiler.tracing.trace import Equations
from rnncells.runtime.states import Deferred, has_gaps, with_paths

Marks = tuple[bool, ...]  # which leaves of a tree are masked


def _marks(tree: Any, rate: float, chosen: Sequence[bool] | None = None) -> Marks:
    leaves = tree_leaves(tree)
    chosen = [True] * len(leaves) if chosen is None else chosen
    pairs = zip(leaves, chosen, strict=True)
    return tuple(mark and _is_float(x) if rate > 0 else False for x, mark in pairs)


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _marked(tree: Any, marks: Marks) -> list[Tensor]:
    return [x for x, mark in zip(tree_leaves(tree), marks, strict=True) if mark]


def _multiply(leaves: Tensors, marks: Marks, factors: Tensors) -> list[Tensor]:
    rest = iter(factors)
    return [x * next(rest) if mark else x for x, mark in zip(leaves, marks, strict=True)]


def _drop(marks: Marks, params: Tensors, inputs: Tensors, states: Tensors) -> Results:
    xs, factors = split_off(inputs, sum(marks))
    return _multiply(xs, marks, factors), states


def _drop_state(
    base: Equations, marks: Marks, before: bool, params: Tensors, inputs: Tensors, states: Tensors
) -> Results:
    xs, factors = split_off(inputs, sum(marks))
    ys, new = call(base, params, xs, _multiply(states, marks, factors) if before else states)
    return ys, new if before else _multiply(new, marks, factors)


def _factors(leaves: Tensors, rate: float, walk: Walk, extent: tuple[int, int]) -> list[Tensor]:
    """A sequence of masks for each of one step's leaves, drawn for ``extent`` steps and rows."""
    return [masks.laid_out(masks.scaled((*extent, *x.shape[1:]), rate, x), walk) for x in leaves]


def _drop_step(x: Any, rate: float, walk: Walk, extent: tuple[int, int]) -> Step:
    marks = _marks(x, rate)
    factors = _factors(_marked(x, marks), rate, walk, extent)
    return Step((_drop, marks), (), factors, assembler(x), None, passing(x))


def _all_steps(step: Step, sequence: Any, walk: Walk) -> Any:
    """A ``_drop_step`` applied to a whole sequence."""
    return step.assemble(call(step.equations, (), step.sequences(sequence, walk), ())[0])


class DropoutCell(Composite):
    """Dropout as a member of a stack. The state is ``()``.

    In an unrolled stack it draws the masks that a fused layer draws between its levels.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = check_rate("p", p)

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        entries(state, 0, "as dropout has no state")
        return tree_map(self._dropout, x), ()

    def extra_repr(self) -> str:
        return f"p={self.p}"

    def _dropout(self, x: Tensor) -> Tensor:
        if not (self.training and self.p > 0 and x.is_floating_point()):
            return x
        return torch.nn.functional.dropout(x.contiguous(), self.p)

    def _parts(self) -> list[Cell]:
        return []

    def _is_one_loop(self) -> bool:
        return False

    def _fill_parts(self, x: Any, state: Any, is_real: bool, rows: Tensor | None) -> Any:
        return tuple(entries(state, 0, "as dropout has no state"))

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        return x

    def _compose(self, x: Any, state: Any, walk: Walk, inputs: Any) -> Step:
        return _drop_step(x, self.p if self.training else 0, walk, (walk.steps, walk.batch))

    def _by_parts(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        def drop(x: Tensor) -> Tensor:
            return walk.restore(self._dropout(walk.time_major(zero_padding(x, walk))))

        entries(state, 0, "as dropout has no state")
        return tree_map(drop, inputs), ()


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

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        if not self.training:
            return self.base_cell(x, state)
        x = self._by_hand("inputs", x, self.drop_inputs)
        if self.drop_states > 0 and self._masks_old_state:
            state = self._masked_old("states", self.base_cell, self.base_cell._filled(None, state))
        y, state = self.base_cell(x, state)
        if self.drop_states > 0 and not self._masks_old_state:
            state = self._by_hand("states", state, self.drop_states, self._state_marks(state))
        return self._by_hand("outputs", y, self.drop_outputs), state

    def extra_repr(self) -> str:
        names = ("drop_inputs", "drop_states", "drop_outputs")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _default_state(self, x: Any) -> Any:
        """As in an unroll of one loop, it is made from the input before any of that is dropped."""
        is_dropped = self.training and self.drop_inputs > 0 and self._is_one_loop()
        return self.initial_state(x) if is_dropped else super()._default_state(x)

    def _masked_old(self, path: str, cell: Cell, state: Any) -> Any:
        """The cell's state with its ``h`` masked. A deferred part is masked once it is made."""
        state = self._by_hand(path, state, self.drop_states, cell._hidden(state))
        if not has_gaps(state):
            return state
        parts: list[Any] = [
            Deferred(h, None, functools.partial(self._masked_old, own)) if has_gaps(h) else h
            for own, h in with_paths(state, path)
        ]
        return assembler(state)(parts)

    def _extent(self, walk: Walk) -> tuple[int, int]:
        """How many steps and rows get masks of their own."""
        return walk.steps, walk.batch

    def _state_marks(self, state: Any) -> Sequence[bool]:
        return self._hidden(state)

    def _mask_by_hand(self, key: str, x: Tensor, rate: float) -> Tensor:
        return masks.scaled(x.shape, rate, x)

    def _by_hand(self, role: str, tree: Any, rate: float, chosen: Any = None) -> Any:
        if rate == 0:
            return tree
        marks = _marks(tree, rate, chosen)
        leaves = zip(with_paths(tree, role), marks, strict=True)
        factors = [self._mask_by_hand(path, x, rate) for (path, x), mark in leaves if mark]
        return assembler(tree)(_multiply(tree_leaves(tree), marks, factors))

    def _is_one_loop(self) -> bool:
        if self.training and self.drop_states > 0:  # Dynamo can branch on a symbolic rate
            return True
        return super()._is_one_loop()

    def _compose(self, x: Any, state: Any, walk: Walk, inputs: Any) -> Step:
        if not self.training:
            return self.base_cell._step(x, state, walk, inputs)
        y = self.base_cell._output_like(x, state) if self.drop_outputs > 0 else None
        extent, links = self._extent(walk), []
        if self.drop_inputs > 0:
            links.append((_drop_step(x, self.drop_inputs, walk, extent), 0))
            can_use = inputs is not None and not self.base_cell._is_one_loop()
            inputs = _all_steps(links[0][0], inputs, walk) if can_use else None
        # Masks come first: a base that draws its own may do so now or in the loop.
        marks = _marks(
            state, self.drop_states, self._state_marks(state) if self.drop_states > 0 else None
        )
        factors = _factors(_marked(state, marks), self.drop_states, walk, extent)
        after = [] if y is None else [(_drop_step(y, self.drop_outputs, walk, extent), 0)]
        step = self.base_cell._step(x, state, walk, inputs)
        if self.drop_states > 0:
            step = wrap(step, _drop_state, marks, self._masks_old_state, extras=factors)
        return chain([*links, (step, len(tree_leaves(state))), *after])

    def _by_parts(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        inputs = self._at_once(inputs, self.drop_inputs, walk)
        outputs, state = self.base_cell._unroll(inputs, state, walk, resets, fresh)
        return self._at_once(outputs, self.drop_outputs, walk), state

    def _at_once(self, sequence: Any, rate: float, walk: Walk) -> Any:
        if not (self.training and rate > 0):
            return sequence
        step = _drop_step(first_step(sequence, walk), rate, walk, self._extent(walk))
        return _all_steps(step, sequence, walk)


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

    def _extent(self, walk: Walk) -> tuple[int, int]:
        return 1, walk.batch if self.per_row else 1

    def _mask_by_hand(self, key: str, x: Tensor, rate: float) -> Tensor:
        shape = (x.shape[0] if self.per_row else 1, *x.shape[1:])
        if key not in self._masks:
            self._masks[key] = masks.scaled(shape, rate, x)
        if self._masks[key].shape != shape:
            raise ValueError(
                f"the mask kept for the {key} has shape {tuple(self._masks[key].shape)}, but "
                f"they now have shape {tuple(x.shape)}; call reset() between sequences"
            )
        return self._masks[key].to(x)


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
