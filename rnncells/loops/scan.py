"""``scan``: any function as the step of a time loop."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from rnncells import capture
from rnncells.backends.walk import Walk
from rnncells.capture import refusals, repeats
from rnncells.capture.step import Step, plain_step, run_plainly
from rnncells.cells.base import Cell, first_step
from rnncells.compat.modes import is_eager
from rnncells.compat.trees import map_leaves, tree_leaves, tree_map
from rnncells.runtime import recording
from rnncells.runtime.compaction import Compaction
from rnncells.runtime.masks import as_flags, as_lengths, as_resets, as_tensor
from rnncells.runtime.plain import StepCallable
from rnncells.runtime.states import describe, detachable, has_none


def scan(
    step: StepCallable,
    inputs: Any,
    state: Any,
    *,
    steps: int | None = None,
    lengths: Any = None,
    resets: Any = None,
    mask: Any = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Any, Any]:
    """Runs ``step(x, state) -> (output, state)`` over axis 0 of every tensor in ``inputs``.

    Returns the stacked outputs and the final state. Tensors and modules that ``step`` closes over
    get gradients, and may change from call to call at no cost. Tensors need no batch axis unless
    ``lengths``, ``resets`` or ``mask`` has one. The output or the state may be ``()``.

    Args:
        inputs: a tensor, or tuples, lists and dicts of tensors that are scanned side by side.
            With None, ``step`` is called ``steps`` times with None for ``x``.
        resets: as for ``Cell.unroll``; it restores the ``state`` given here.
        lengths, mask, reverse, batch_first: as for ``Cell.unroll``.
    """
    if not callable(step):
        raise TypeError(f"step must be callable, got {describe(step)}")
    axis = int(batch_first)
    xs = [] if inputs is None else tree_leaves(inputs)
    steps = _count_steps(xs, steps, axis)
    is_masked = lengths is not None or resets is not None or mask is not None
    is_flags = type(mask) is Tensor and mask.dtype == torch.bool and mask.dim() == 2
    may_repeat = xs and lengths is None and resets is None and (mask is None or is_flags)
    if may_repeat and is_eager() and (batch := _common_batch(xs, axis)):
        walk = Walk(steps, batch, (bool(reverse),), bool(batch_first), mask)
        if results := repeats.run(step, inputs, state, walk, "scan"):
            return results
    if isinstance(step, Cell) and state is not None and resets is None and has_none(state):
        inputs = tuple(inputs) if isinstance(inputs, list) else inputs  # a list would be of steps
        return step.unroll(
            inputs, state, lengths=lengths, mask=mask, reverse=reverse, batch_first=batch_first
        )
    tensors = xs or [h for h in tree_leaves(state) if isinstance(h, Tensor)]
    like = tensors[0] if tensors else torch.empty(0)
    state = map_leaves(lambda h: _state_leaf(h, like), state)
    lengths = None if lengths is None else as_tensor("lengths", lengths)
    resets = None if resets is None else as_tensor("resets", resets)
    mask = None if mask is None else as_tensor("mask", mask)
    shapes = [x.shape[:axis] + x.shape[axis + 1 :] for x in xs]
    shapes += [h.shape for h in tree_leaves(state)]

    def attempt(batched: bool) -> _Attempt:
        batch = shapes[0][0] if batched else 1
        given = None if lengths is None else as_lengths(lengths, steps, batch if batched else None)
        walk = Walk(steps, batch, (bool(reverse),), batch_first and batched, given)
        cuts = None if resets is None else as_resets(resets, walk, batched, like.device)
        real = None if mask is None else as_flags("mask", mask, walk, batched)
        return _Attempt(step, inputs, state, like, walk, cuts, real, batched)

    has_batch = len(shapes) > 0 and all(len(shape) and shape[0] == shapes[0][0] for shape in shapes)
    needs_batch = batch_first or (lengths is not None and lengths.dim() > 0)
    needs_batch = needs_batch or any(x is not None and x.dim() > 1 for x in (resets, mask))
    if needs_batch and not has_batch:
        found = ", ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"a step's inputs and states must share a batch axis, got {found}")

    def run() -> tuple[Any, Any]:
        # If nothing says whether the first axis is a batch, it is one unless the rows mix.
        chosen = attempt(needs_batch or (has_batch and not is_masked))
        if results := chosen.repeat():
            return results
        record = refusals.on(step, like)
        if reason := record.recall():
            return chosen.run(reason)
        found = chosen.capture()
        may_be_features = chosen.batched and not needs_batch and min(map(len, shapes)) == 1
        if isinstance(found, str) and may_be_features:
            chosen = attempt(False)
            found = chosen.capture()
        return chosen.run(record.note(found))

    return recording.watching_len(run, like)()


def _count_steps(xs: list[Any], steps: int | None, axis: int) -> int:
    counts = []
    for x in xs:
        if not isinstance(x, Tensor):
            raise TypeError(f"inputs must be tensors, got {describe(x)}")
        if len(shape := x.shape) <= axis:
            raise ValueError(f"inputs must have a time axis, got shape {tuple(shape)}")
        counts.append(shape[axis])
    if steps is not None:
        if (steps if isinstance(steps, int) else operator.index(steps)) < 0:
            raise ValueError(f"steps must be at least 0, got {steps}")
        counts.append(steps)
    if not counts:
        raise ValueError("steps must be given when there are no inputs")
    for count in counts[1:]:
        if count != counts[0]:
            raise ValueError(f"inputs and steps must agree in the number of steps, got {counts}")
    return counts[0]


def _common_batch(xs: list[Tensor], axis: int) -> int:
    """The size of the inputs' other leading axis, if all have the same; else 0."""
    sizes = {x.shape[1 - axis] if x.dim() > 1 else 0 for x in xs}
    return sizes.pop() if len(sizes) == 1 else 0


def _state_leaf(h: Any, like: Tensor) -> Tensor:
    if isinstance(h, Tensor):
        return h
    if not isinstance(h, bool | int | float):
        raise TypeError(f"state must hold tensors or numbers, or be (), got {describe(h)}")
    dtype = like.dtype if isinstance(h, float) and like.is_floating_point() else None
    return torch.tensor(h, dtype=dtype, device=like.device)


class _Attempt:
    """The scan as a loop over a batch: its own, or one row that holds everything."""

    def __init__(
        self,
        step: StepCallable,
        inputs: Any,
        state: Any,
        like: Tensor,
        walk: Walk,
        resets: Tensor | None,
        mask: Tensor | None,
        batched: bool,
    ) -> None:
        self.moves = None if mask is None else Compaction(walk, mask, resets)
        if self.moves is not None:
            walk, resets = self.moves.walk, self.moves.resets
        self.walk, self.resets, self.batched = walk, resets, batched
        if inputs is None or not tree_leaves(inputs):  # a loop needs a sequence to walk along
            step = functools.partial(_without_input, step, inputs)
            leading = (walk.steps, walk.batch) if batched else (walk.steps,)
            inputs = walk.time_major(like.new_zeros(()).expand(*leading, 1))
        self.given = step, inputs, state
        if not batched:
            inputs = map_leaves(lambda x: x.unsqueeze(1), inputs)
            state = map_leaves(lambda h: h.unsqueeze(0), state)
            step = functools.partial(_in_one_row, step)
        self.loop = step, inputs if self.moves is None else self.moves.compact(inputs), state

    def capture(self) -> Step | str:
        function, inputs, state = self.loop
        step = capture.attempt(function, first_step(inputs, self.walk), state, self.walk)
        if not isinstance(step, str) and self.resets is None:
            repeats.remember(step, inputs, state, self.walk, "scan")
        return step

    def repeat(self) -> tuple[Any, Any] | None:
        found = None if self.resets is not None else repeats.run(*self.loop, self.walk, "scan")
        return found and self._as_given(*found)

    def run(self, step: Step | str) -> tuple[Any, Any]:
        (function, inputs, state), walk = self.loop, self.walk
        if isinstance(step, str) and capture.may_carry(step, walk):
            step = capture.unfused(step, function, first_step(inputs, walk), state, walk)
        if isinstance(step, str):
            reason = capture.warn(function, step)
            if walk.steps != 0 and walk.lengths is None and self.resets is None:
                return run_plainly(*self.given, walk, None, None, reason)
            x = first_step(inputs, walk)
            step = plain_step(capture.for_walk(function, x, state, walk), x, state, reason)
        return self._as_given(*step.run(inputs, state, walk, self.resets, state))

    def _as_given(self, outputs: Any, state: Any) -> tuple[Any, Any]:
        outputs = outputs if self.moves is None else self.moves.spread(outputs)
        if self.batched:
            return outputs, state
        state = detachable(map_leaves(lambda h: h.squeeze(0), state))
        return map_leaves(lambda y: y.squeeze(1), outputs), state


def _without_input(step: StepCallable, nothing: Any, x: Tensor, state: Any) -> Any:
    return step(nothing, state)


def _in_one_row(step: StepCallable, x: Any, state: Any) -> Any:
    result = step(*tree_map(lambda leaf: leaf.squeeze(0), (x, state)))
    return tree_map(lambda y: y.unsqueeze(0) if isinstance(y, Tensor) else y, result)
