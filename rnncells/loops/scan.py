"""``scan``: any function as the step of a time loop."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.walk import Walk, as_lengths, as_resets, as_tensor
from rnncells.cells import capture
from rnncells.cells.base import first_step
from rnncells.cells.state import describe
from rnncells.cells.step import Step, StepCallable, plain
from rnncells.compat.trees import tree_leaves, tree_map


def scan(
    step: StepCallable,
    inputs: Any,
    state: Any,
    *,
    steps: int | None = None,
    lengths: Any = None,
    resets: Any = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Any, Any]:
    """Runs ``step(x, state) -> (output, state)`` over axis 0 of every tensor in ``inputs``.

    Returns the stacked outputs and the final state. Tensors and modules that ``step`` closes over
    get gradients, and may change from call to call at no cost. Tensors need no batch axis unless
    ``lengths`` or ``resets`` has one. The output or the state may be ``()``.

    Args:
        inputs: a tensor, or tuples, lists and dicts of tensors that are scanned side by side.
            With None, ``step`` is called ``steps`` times with None for ``x``.
        resets: as for ``Cell.unroll``; it restores the ``state`` given here.
        lengths, reverse, batch_first: as for ``Cell.unroll``.
    """
    if not callable(step):
        raise TypeError(f"step must be callable, got {describe(step)}")
    axis = int(batch_first)
    xs = [] if inputs is None else tree_leaves(inputs)
    steps = _count_steps(xs, steps, axis)
    like = next((x for x in (*xs, *tree_leaves(state)) if isinstance(x, Tensor)), torch.empty(0))
    state = tree_map(lambda h: _state_leaf(h, like), state)
    lengths = None if lengths is None else as_tensor("lengths", lengths)
    resets = None if resets is None else as_tensor("resets", resets)
    shapes = [x.shape[:axis] + x.shape[axis + 1 :] for x in xs]
    shapes += [h.shape for h in tree_leaves(state)]

    def attempt(batched: bool) -> _Attempt:
        batch = shapes[0][0] if batched else 1
        given = None if lengths is None else as_lengths(lengths, steps, batch if batched else None)
        walk = Walk(steps, batch, (bool(reverse),), batch_first and batched, given)
        cuts = None if resets is None else as_resets(resets, walk, batched, like.device)
        return _Attempt(step, inputs, state, like, walk, cuts, batched)

    has_batch = len(shapes) > 0 and all(len(shape) and shape[0] == shapes[0][0] for shape in shapes)
    if (
        batch_first
        or (lengths is not None and lengths.dim())
        or (resets is not None and resets.dim() > 1)
    ):
        if not has_batch:
            found = ", ".join(str(tuple(shape)) for shape in shapes)
            raise ValueError(f"a step's inputs and states must share a batch axis, got {found}")
        return attempt(True).run()
    # Nothing says whether the first axis is a batch. If the rows turn out not to mix, it is one.
    reason = None
    if has_batch and lengths is None and resets is None:
        batched = attempt(True)
        found_step = batched.capture()
        if isinstance(found_step, Step):
            return batched.run(found_step)
        reason = found_step if all(len(shape) > 1 for shape in shapes) else None
    return attempt(False).run(reason)


def _count_steps(xs: list[Any], steps: int | None, axis: int) -> int:
    for x in xs:
        if not isinstance(x, Tensor):
            raise TypeError(f"inputs must be tensors, got {describe(x)}")
        if x.dim() <= axis:
            raise ValueError(f"inputs must have a time axis, got shape {tuple(x.shape)}")
    if steps is not None and (steps if isinstance(steps, int) else operator.index(steps)) < 0:
        raise ValueError(f"steps must be at least 0, got {steps}")
    counts = [x.shape[axis] for x in xs] + ([] if steps is None else [steps])
    if not counts:
        raise ValueError("steps must be given when there are no inputs")
    if any(count != counts[0] for count in counts):
        raise ValueError(f"inputs and steps must agree in the number of steps, got {counts}")
    return counts[0]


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
        batched: bool,
    ) -> None:
        self.walk, self.resets, self.batched = walk, resets, batched
        has_inputs = inputs is not None and len(tree_leaves(inputs)) > 0
        self.function = _Adapted(step, batched, has_inputs, None if has_inputs else inputs)
        self.state = state if batched else tree_map(lambda h: h.unsqueeze(0), state)
        if has_inputs:
            self.inputs = inputs if batched else tree_map(lambda x: x.unsqueeze(1), inputs)
        else:  # a loop needs a sequence to walk along
            self.inputs = walk.time_major(like.new_zeros(()).expand(walk.steps, walk.batch, 1))

    def capture(self) -> Step | str:
        x = first_step(self.inputs, self.walk)
        return capture.attempt(self.function, x, self.state, self.walk)

    def run(self, step: Step | str | None = None) -> tuple[Any, Any]:
        step = self.capture() if step is None else step
        if isinstance(step, str):
            x = first_step(self.inputs, self.walk)
            step = plain(self.function, x, self.state, capture.warn(self.function, step))
        outputs, state = step.run(self.inputs, self.state, self.walk, self.resets, self.state)
        if self.batched:
            return outputs, state
        return tree_map(lambda y: y.squeeze(1), outputs), tree_map(lambda h: h.squeeze(0), state)


class _Adapted:
    """The user's step, without the batch axis or the input that the loop made up."""

    def __init__(
        self, func: Callable[..., Any], batched: bool, has_inputs: bool, nothing: Any
    ) -> None:
        self.func, self.batched, self.has_inputs, self.nothing = func, batched, has_inputs, nothing

    def __call__(self, x: Any, state: Any) -> Any:
        if not self.batched:
            x, state = tree_map(lambda leaf: leaf.squeeze(0), (x, state))
        result = self.func(x if self.has_inputs else self.nothing, state)
        if self.batched:
            return result
        return tree_map(lambda y: y.unsqueeze(0) if isinstance(y, Tensor) else y, result)
