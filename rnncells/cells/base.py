"""``Cell``, its ``unroll``, and ``Recurrent``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnncells.backends import effects, recording
from rnncells.backends.reference import select
from rnncells.backends.walk import Walk, as_lengths, as_resets, is_observed
from rnncells.cells import stepwise
from rnncells.cells.capture import capture, known_output
from rnncells.cells.masks import put_masks_back, set_masks_aside
from rnncells.cells.reading import blind, unwatched
from rnncells.cells.state import conform, describe
from rnncells.cells.step import Step
from rnncells.compat import dynamo
from rnncells.compat.trees import tree_flatten, tree_leaves, tree_map, tree_unflatten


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
        state = self._default_state(x) if state is None else state
        return super().__call__(x, state, *args, **kwargs)

    def unroll(
        self,
        inputs: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        resets: Any = None,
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
            reverse: runs from each row's last step to its first; outputs stay in input order.
            batch_first: inputs and outputs are ``(B, T, ...)``.
        """
        axis, is_list = int(batch_first), isinstance(inputs, list)
        if is_list:
            if not inputs:
                return [], state
            inputs = tree_map(lambda *steps: torch.stack(steps, axis), *inputs)
        steps, batch, first = _extent(inputs, axis)
        lengths = None if lengths is None else as_lengths(lengths, steps, batch)
        walk = Walk(steps, batch, (bool(reverse),), bool(batch_first), lengths)
        resets = None if resets is None else as_resets(resets, walk, True, first.device)
        kept = set_masks_aside(self)
        try:
            if recording.is_exported(first):
                with recording.free_len():
                    outputs, state = self._unroll(inputs, state, walk, resets, None)
            else:
                outputs, state = self._unroll(inputs, state, walk, resets, None)
        finally:
            put_masks_back(kept)
        if is_list:
            leaves, spec = tree_flatten(outputs)
            columns = [y.unbind(axis) for y in leaves]
            outputs = [tree_unflatten([y[t] for y in columns], spec) for t in range(steps)]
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
        x = first_step(inputs, walk)
        state, fresh = self._start(x, state, resets, fresh)
        step = self._step(x, state, walk, inputs)
        return stepwise.run(step, inputs, state, walk, resets, fresh)

    def _start(self, x: Any, state: Any, resets: Tensor | None, fresh: Any) -> tuple[Any, Any]:
        """The checked state, and the one that resets go to: None for zeros."""
        if state is not None and resets is None and self._has_no_initial_state():
            return state, None
        initial = self.initial_state(x) if resets is None else blind(self, x, "with resets")
        if fresh is None and resets is not None and not self._starts_at_zero():
            fresh = initial
        return conform(state, initial), None if resets is None else fresh

    def _step(self, x: Any, state: Any, walk: Walk, inputs: Any = None) -> Step:
        """The step that calling the cell amounts to, for one unroll that starts with ``x``.

        ``inputs`` is the whole sequence, unless it depends on the loop.
        """
        return capture(self, x, state, walk)

    def _starts_at_zero(self) -> bool:
        """Whether ``initial_state`` is known to be all zeros, which makes resets cheaper."""
        return False

    def _is_one_loop(self) -> bool:
        """Whether nothing is lost by unrolling the cell as its ``_step``."""
        return True

    def _why_no_step(self) -> str | None:
        """Why the cell has no ``_step`` that a wrapper could build on."""
        return None

    def _output_like(self, x: Any) -> Any:
        """Tensors like the output for the input ``x``, whatever their values."""
        state = self.initial_state(x)
        found = known_output(self, x, state)
        return trial(self, self.forward, x, state)[0] if found is None else found

    def _hidden(self, state: Any) -> list[bool]:
        """Marks the leaves of the state that are an ``h``: the one so named, or else the first."""
        parts = state._asdict() if hasattr(state, "_fields") else state
        if isinstance(parts, dict) and "h" in parts:
            return [key == "h" for key, part in parts.items() for _ in tree_leaves(part)]
        floating = [leaf.is_floating_point() for leaf in tree_leaves(state)]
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
        """Whether a call runs a built-in cell's ``forward``, and no hook of another type."""
        return (
            self._inherits("forward", self._owner)
            and type(self).__call__ is Cell.__call__
            and not (dynamo.has_hooks(self, allowed_hooks) or dynamo.has_global_hooks())
        )


class Recurrent(torch.nn.Module):
    """A cell's ``unroll`` as a module: ``layer(inputs, state, lengths=..., resets=...)``."""

    def __init__(self, cell: Cell, batch_first: bool = False) -> None:
        super().__init__()
        self.cell = check_cell("cell", cell)
        self.batch_first = batch_first

    def forward(
        self, inputs: Any, state: Any = None, *, lengths: Any = None, resets: Any = None
    ) -> tuple[Any, Any]:
        """The outputs and the final state; see ``Cell.unroll``."""
        return self.cell.unroll(
            inputs, state, lengths=lengths, resets=resets, batch_first=self.batch_first
        )

    def extra_repr(self) -> str:
        return "batch_first=True" if self.batch_first else ""


def check_cell(name: str, cell: Any) -> Cell:
    if not isinstance(cell, Cell):
        raise TypeError(f"{name} must be an rnncells.Cell, got {type(cell).__name__}")
    return cell


def zero_padding(x: Tensor, walk: Walk) -> Tensor:
    """The sequence with zeros past each row's length."""
    valid = walk.valid(x.device)
    return x if valid is None else select(walk.time_major(valid), x, None)


def trial(cell: Cell, function: Callable[..., Any], *args: Any) -> Any:
    """Calls a part of a cell just to see shapes, and leaves no trace of that."""
    if torch.compiler.is_dynamo_compiling():  # a side effect breaks the graph
        call = functools.partial(_detached_if_traced, function, *args)
        found = (
            _sparing(cell, call) if dynamo.is_exporting() else _sparing(cell, dynamo.rehearse, call)
        )
        if found is not None:
            return found
    return _eager_trial(cell, function, *args)


def _detached_if_traced(function: Callable[..., Any], *args: Any) -> Any:
    is_traced = torch.compiler.is_dynamo_compiling()
    return tree_map(Tensor.detach, function(*args)) if is_traced else None


@dynamo.untraced
def _eager_trial(cell: Cell, function: Callable[..., Any], *args: Any) -> Any:
    device = tree_leaves(args)[0].device
    roots = (function, *dynamo.global_hooks())
    if is_observed() and torch.compiler.is_exporting():
        with unwatched(), effects.undone(cell, *roots):
            return tree_map(Tensor.detach, _sparing(cell, function, *args))
    rng = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with unwatched(), effects.undone_among_threads(cell, *roots), torch.no_grad(), rng:
        return _sparing(cell, function, *args)


def _sparing(cell: Cell, function: Callable[..., Any], *args: Any) -> Any:
    """Calls the function with the cell's buffers and masks set aside."""
    buffers = [(m, dict(m._buffers)) for m in cell.modules() if m._buffers]
    for module, own in buffers:
        for name, buffer in own.items():
            setattr(module, name, None if buffer is None else buffer.clone())
    kept = set_masks_aside(cell)
    try:
        return function(*args)
    finally:
        put_masks_back(kept)
        for module, own in buffers:
            for name, buffer in own.items():
                setattr(module, name, buffer)


def first_step(inputs: Any, walk: Walk) -> Any:
    """The input that each row starts with; zeros if there is none. It is never padding."""

    def pick(x: Tensor) -> Tensor:
        if walk.steps == 0:
            return x.new_zeros((walk.batch, *x.shape[2:]))
        if walk.lengths is None:
            return x.select(int(walk.batch_first), -1 if walk.reverse[0] else 0)
        return (
            walk.last(x)
            if walk.reverse[0]
            else select(walk.ends(x.device) > 0, walk.time_major(x)[0], None)
        )

    return tree_map(pick, inputs)


def _extent(inputs: Any, axis: int) -> tuple[int, int, Tensor]:
    """The steps, batch size and first tensor of a sequence whose time axis is ``axis``."""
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
