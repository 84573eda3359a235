"""``Cell``, its ``unroll``, and ``Recurrent``."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnncells import capture
from rnncells.backends.walk import Walk, select
from rnncells.capture import repeats
from rnncells.capture.step import Step, run_plainly
from rnncells.cells.masks import with_new_masks
from rnncells.compat.hooks import has_hooks
from rnncells.compat.modes import is_eager, is_observed
from rnncells.compat.trees import (
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_structure,
)
from rnncells.compiler.ir.graph import CACHE_SIZE, Unfusable
from rnncells.runtime import recording
from rnncells.runtime.compaction import Compaction, in_place
from rnncells.runtime.masks import as_flags, as_lengths, as_resets, directed_resets
from rnncells.runtime.plain import stacked, steps_of
from rnncells.runtime.states import Deferred, conform, describe, has_gaps, has_none

# For each cell, the shapes and dtypes of state that have passed its check, which takes a capture.
_fitting: weakref.WeakKeyDictionary[Cell, set[Any]] = weakref.WeakKeyDictionary()


class Cell(torch.nn.Module):
    """One step of a recurrence. A subclass defines two methods, in plain PyTorch::

        class Leaky(rnncells.Cell):
            def initial_state(self, x):
                return torch.zeros_like(x)

            def forward(self, x, h):
                h = 0.9 * h + 0.1 * x
                return h, h

    Inputs, outputs and states are tensors with the batch first, or tuples, lists and dicts of
    them. ``cell(x)`` and ``cell(x, None)`` start from the initial state.
    """

    _owner: type[Cell]  # the built-in class, whose methods a user's subclass may override
    _written: dict[str, Any]  # its methods, which a user may also replace on the class itself

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("rnncells."):
            cls._owner = cls
            cls._written = {name: getattr(cls, name) for name in ("forward", "initial_state")}

    def initial_state(self, x: Any) -> Any:
        """The state before the first step; ``x``, one step's input, gives its batch and dtype."""
        raise NotImplementedError(f"{type(self).__name__} must define initial_state(self, x)")

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        """The output and the new state."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x, state)")

    def __call__(self, x: Any, state: Any = None, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if state is None:
            state = self._default_state(x)
        elif type(state) is Deferred:
            state = state.make(self, self.initial_state(x))
        return super().__call__(x, state, *args, **kwargs)

    def unroll(
        self,
        inputs: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        resets: Any = None,
        mask: Any = None,
        reverse: bool = False,
        batch_first: bool = False,
    ) -> tuple[Any, Any]:
        """The outputs and the final state that a Python loop over the cell gives.

        Args:
            inputs: ``(T, B, ...)``, or tuples and dicts of such tensors. A list is a list of
                steps, and gives a list of steps.
            state: the state to start from; by default ``initial_state``.
            lengths: the number of steps in each row, from 0 to T. Outputs past it are zero and
                the state stops there.
            resets: ``(T, B)``, or ``(B, T)`` if batch-first. Where it is true, the row's state
                goes back to ``initial_state`` between that step and the one before.
            mask: shaped like ``resets``, and true at the real steps. Any other step gives zeros
                and leaves the state alone.
            reverse: runs from each row's last step to its first; outputs stay in input order.
            batch_first: inputs and outputs are ``(B, T, ...)``.
        """
        axis, is_list = int(batch_first), isinstance(inputs, list)
        if is_list:
            if not inputs:
                return [], state
            inputs = stacked(inputs, axis)
        steps, batch, first = _extent(inputs, axis)
        lengths = None if lengths is None else as_lengths(lengths, steps, batch)
        walk = Walk(steps, batch, (bool(reverse),), bool(batch_first), lengths)
        resets = None if resets is None else as_resets(resets, walk, True, first.device)
        unroll: Any = self._unroll
        if mask is not None:
            unroll = functools.partial(self._unroll_masked, as_flags("mask", mask, walk, True))
        loop = recording.watching_len(unroll, first)
        outputs, state = with_new_masks(self, loop, inputs, state, walk, resets, None)
        if is_list:
            outputs = list(steps_of(tree_map(walk.time_major, outputs), steps))
        return outputs, state

    def _default_state(self, x: Any) -> Any:
        """What ``forward`` gets in a call with no state."""
        return self.initial_state(x)

    def _unroll(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        """``unroll`` with all but the state checked, and ``resets`` time-major.

        They go to ``fresh``, or to the cell's own initial state if that is None.
        """
        if resets is not None:
            return self._planned(inputs, state, walk, resets, fresh).run(inputs, resets)
        if state is not None and (found := repeats.run(self, inputs, state, walk, "unroll")):
            return found
        x = first_step(inputs, walk)
        filled = self._filled(x, state)
        if state is None and (found := repeats.run(self, inputs, filled, walk, "unroll")):
            return found
        planned = self._with_step(x, inputs, filled, walk, fresh)
        if planned.step is not None and planned.step.function is self:
            repeats.remember(planned.step, inputs, filled, walk, "unroll")
        return planned.run(inputs, None)

    def _unroll_masked(
        self, mask: Tensor, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        """``_unroll`` over the real steps of a time-major mask."""
        may_repeat = resets is None and type(self)._unroll is Cell._unroll and is_eager()
        if may_repeat and mask.is_cpu and tree_leaves(inputs)[0].is_cpu:
            skipping = in_place(walk, mask)
            state = self._filled(first_step(inputs, skipping), None) if state is None else state
            if found := repeats.run(self, inputs, state, skipping, "unroll"):
                return found
        moves = Compaction(walk, mask, resets)
        outputs, state = self._unroll(moves.compact(inputs), state, moves.walk, moves.resets, fresh)
        return moves.spread(outputs), state

    def _planned(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> Unroll:
        """Fills in the state and finds the step. The arguments are those of ``_unroll``."""
        x = first_step(inputs, walk)
        state = self._filled(x, state)
        if resets is not None and fresh is None and not self._starts_at_zero():
            fresh = self._filled(x, None, False)
        return self._with_step(x, inputs, state, walk, fresh)

    def _with_step(self, x: Any, inputs: Any, state: Any, walk: Walk, fresh: Any) -> Unroll:
        if has_gaps(state) or (fresh is not None and has_gaps(fresh)):
            return Unroll(self, None, state, fresh, walk)
        try:
            return Unroll(self, self._step(x, state, walk, inputs), state, fresh, walk)
        except Unfusable:  # a wrapper needs the shape of an output that cannot be found in advance
            return Unroll(self, None, state, fresh, walk)

    def _filled(self, x: Any, state: Any, is_real: bool = True, rows: Tensor | None = None) -> Any:
        """The state, with the initial one wherever it is None and in the marked ``rows``.

        ``initial_state`` may read the values of its input. Unless ``is_real``, ``x`` has only the
        input's shape, or is None. A part that needs more than that becomes ``Deferred``, and the
        cell makes it in its first step. A state with nothing to fill in is only checked.
        """
        if rows is None and not has_gaps(state):
            return state if x is None else self._fitted(x, state)
        if rows is None and not isinstance(state, Deferred) and not has_none(state):
            return state  # its gaps are for the cells inside this one to fill
        later = Deferred(state, rows)
        if x is None or not (is_real or self._starts_at_zero() or capture.ignores_values(self, x)):
            return later
        initial = self.initial_state(x)
        if not (
            self._starts_at_zero() or is_observed() or self in _fitting
        ):  # saves a capture later
            _note_fitting(self, _kind_of(x, initial))
        is_whole = state is None and rows is None and not has_gaps(initial)
        return initial if is_whole else later.make(self, initial)

    def _fitted(self, x: Any, state: Any) -> Any:
        """A given state, checked against the initial one's structure without running user code."""
        if is_observed() or self._has_no_initial_state():
            return state
        if (kind := _kind_of(x, state)) in _fitting.get(self, ()):
            return state
        try:
            fitted = conform(state, capture.initial_like(self, x))
        except Unfusable:
            fitted = state
        if tree_structure(fitted) == tree_structure(state):
            _note_fitting(self, kind)
        return fitted

    def _step(self, x: Any, state: Any, walk: Walk, inputs: Any = None) -> Step:
        """The step that calling the cell amounts to, for one unroll that starts with ``x``.

        ``inputs`` is the whole sequence, if known. Raises ``Unfusable`` as ``_output_like`` does.
        """
        return capture.capture(self, x, state, walk)

    def _starts_at_zero(self) -> bool:
        """Whether ``initial_state`` is known to be all zeros, which makes resets cheaper."""
        return False

    def _is_one_loop(self) -> bool:
        """Whether the cell runs best as a single loop of its ``_step``, and not part by part."""
        return True

    def _why_no_step(self) -> str | None:
        """Why the cell has no ``_step`` that a wrapper could build on."""
        return None

    def _output_like(self, x: Any, state: Any) -> Any:
        """Zeros like the output. Raises ``Unfusable`` if only a call would tell its shape."""
        return capture.output_like(self, x, state)

    def _input_like(self, batch: int) -> Any:
        """Zeros like any input that the cell takes, or None if it does not fix their shape."""
        return None

    def _hidden(self, state: Any) -> list[bool]:
        """Marks the leaves of the state that are an ``h``: the one so named, or else the first."""
        parts = state._asdict() if hasattr(state, "_fields") else state
        if isinstance(parts, dict) and "h" in parts:
            return [key == "h" for key, part in parts.items() for _ in tree_leaves(part)]
        floating = [isinstance(h, Tensor) and h.is_floating_point() for h in tree_leaves(state)]
        return [is_float and not any(floating[:i]) for i, is_float in enumerate(floating)]

    def _batch_axes(self, state: Any) -> list[int]:
        """For each leaf of the state; it is 0 but in the state of a fused layer."""
        return [0] * len(tree_leaves(state))

    def _inherits(self, method: str, owner: type[Cell]) -> bool:
        return getattr(type(self), method) is owner._written[method] and method not in self.__dict__

    def _has_no_initial_state(self) -> bool:
        is_inherited = type(self).initial_state is Cell.initial_state
        return is_inherited and "initial_state" not in self.__dict__

    def _is_as_written(self, allowed_hooks: tuple[type, ...] = ()) -> bool:
        """Whether a call would run just the built-in ``forward``, with no override or hook."""
        return (
            self._inherits("forward", self._owner)
            and type(self).__call__ is Cell.__call__
            and not has_hooks(self, allowed_hooks)
        )


class Unroll(NamedTuple):
    """How one cell is about to be unrolled."""

    cell: Cell
    step: Step | None  # None if the cell has to be called at each step
    state: Any
    fresh: Any  # what resets go to; None for zeros
    walk: Walk

    def run(self, inputs: Any, resets: Tensor | None) -> tuple[Any, Any]:
        cell, step, state, fresh, walk = self
        if step is not None:
            return step.run(inputs, state, walk, resets, fresh)
        function: Any = cell
        if resets is not None and (has_gaps(state) if fresh is None else has_gaps(fresh)):
            inputs = (inputs, walk.time_major(directed_resets(resets, walk)[0]))
            function, resets, fresh = functools.partial(_restarting, cell), None, None
        x = first_step(inputs, walk)
        if function is not cell and not has_gaps(state):
            return capture.capture(function, x, state, walk).run(inputs, state, walk, None, None)
        reason = capture.warn(cell, self._why_it_is_called(x if function is cell else x[0]))
        function = capture.for_walk(function, x, state, walk)
        if walk.lengths is None or not (walk.reverse[0] and has_gaps(state)):
            return run_plainly(function, inputs, state, walk, resets, fresh, reason)

        def flipped(sequence: Tensor) -> Tensor:  # the gaps are filled from each row's first input
            return walk.restore(walk.flipped(walk.time_major(sequence)))

        inputs, way = tree_map(flipped, inputs), walk.turned()
        outputs, state = run_plainly(function, inputs, state, way, None, None, reason)
        return tree_map(flipped, outputs), state

    def _why_it_is_called(self, x: Any) -> str:
        try:
            self.cell._output_like(x, self.state)
        except Unfusable as reason:
            return str(reason.args[0])
        return "a part of its initial state is known only in its first step"


def _kind_of(x: Any, state: Any) -> tuple[Any, ...]:
    """The structure, shapes and dtypes of the input and the state, without the batch size."""
    batch = tree_leaves(x)[0].shape[:1]

    def kind(tree: Any) -> Any:
        if isinstance(tree, Tensor):
            return tree.shape[:1] == batch, tree.shape[1:], tree.dtype, tree.device
        if isinstance(tree, tuple | list):
            return type(tree), *map(kind, tree)
        leaves, spec = tree_flatten(tree)
        return spec, *[kind(leaf) for leaf in leaves if leaf is not tree]

    return kind(x), kind(state)


def _note_fitting(cell: Cell, kind: tuple[Any, ...]) -> None:
    kinds = _fitting.get(cell)
    if kinds is None or len(kinds) >= CACHE_SIZE:
        kinds = _fitting[cell] = set()
    kinds.add(kind)


def _restarting(cell: Cell, pair: tuple[Any, Tensor], state: Any) -> tuple[Any, Any]:
    """A step from ``where(rows, cell.initial_state(x), state)``."""
    x, rows = pair
    return cell(x, cell._filled(None, state, False, rows))


class Recurrent(torch.nn.Module):
    """A cell's ``unroll`` as a module: ``layer(inputs, state, lengths=, resets=, mask=)``."""

    def __init__(self, cell: Cell, batch_first: bool = False) -> None:
        super().__init__()
        self.cell = as_cell("cell", cell)
        self.batch_first = batch_first

    def forward(
        self,
        inputs: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        resets: Any = None,
        mask: Any = None,
    ) -> tuple[Any, Any]:
        """The outputs and the final state; see ``Cell.unroll``."""
        return self.cell.unroll(
            inputs, state, lengths=lengths, resets=resets, mask=mask, batch_first=self.batch_first
        )

    def extra_repr(self) -> str:
        return "batch_first=True" if self.batch_first else ""


def as_cell(name: str, cell: Any) -> Cell:
    if not isinstance(cell, Cell):
        raise TypeError(f"{name} must be an rnncells.Cell, got {type(cell).__name__}")
    return cell


def zero_padding(x: Tensor, walk: Walk) -> Tensor:
    """The sequence with zeros past each row's length."""
    valid = walk.valid(x.device)
    return x if valid is None else select(walk.time_major(valid), x, None)


def first_step(inputs: Any, walk: Walk) -> Any:
    """The input that each row starts with; zeros if there is none. It is never padding."""

    def pick(x: Tensor) -> Tensor:
        if walk.steps == 0:
            return x.new_zeros((walk.batch, *x.shape[2:]))
        if walk.lengths is None:
            return x.select(int(walk.batch_first), -1 if walk.reverse[0] else 0)
        if walk.has_mask():
            has_one, step = walk.time_major(walk.lengths).flip([0] * walk.reverse[0]).max(0)
            step = -1 - step if walk.reverse[0] else step
            rows = torch.arange(walk.batch, device=x.device)
            return select(has_one, walk.time_major(x)[step, rows], None)
        return (
            walk.last(x)
            if walk.reverse[0]
            else select(walk.ends(x.device) > 0, walk.time_major(x)[0], None)
        )

    return pick(inputs) if isinstance(inputs, Tensor) else tree_map(pick, inputs)


def _extent(inputs: Any, axis: int) -> tuple[int, int, Tensor]:
    """The steps, batch size and first tensor of a sequence whose time axis is ``axis``."""
    if type(inputs) is Tensor and len(shape := inputs.shape) > 1:
        return shape[axis], shape[1 - axis], inputs
    leaves = tree_leaves(inputs)
    for x in leaves or [inputs]:
        if not isinstance(x, Tensor):
            raise TypeError(f"inputs must be tensors, got {describe(x)}")
        if x.dim() < 2:
            raise ValueError(f"inputs must have a time and a batch axis, got {tuple(x.shape)}")
        if x.shape[:2] != leaves[0].shape[:2]:
            raise ValueError(
                "inputs must agree in steps and batch size, "
                f"got {tuple(leaves[0].shape)} and {tuple(x.shape)}"
            )
    return leaves[0].shape[axis], leaves[0].shape[1 - axis], leaves[0]
