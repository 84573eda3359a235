"""Runs a step that was cut in three: PyTorch's work before the loop, the loop, and that after it.

In a plain loop a row that has ended repeats a running one, so that no padding reaches a gradient.
The edges get the same repeats, which also gives them that loop's statistics over the batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.walk import Walk, select
from rnncells.capture.choice import Edges
from rnncells.capture.step import Step
from rnncells.compat.modes import has_values
from rnncells.compat.trees import replaced, tree_leaves
from rnncells.compiler.tracing.trace import Equations, Results, Tensors, call
from rnncells.runtime.rows import Repeats, guarded


class Around:
    """The ``Step.outer`` of a loop with edges. ``whole`` gives the step with nothing cut off."""

    def __init__(
        self, edges: Edges, fixed: Sequence[Any], walk: Walk, whole: Callable[[], Step]
    ) -> None:
        self._edges, self._fixed, self._walk, self._whole = edges, fixed, walk, whole

    def run(
        self, step: Step, inputs: Any, state: Any, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        given, assemble = self._begin(step, inputs)
        if not (tree_leaves(state) or step.equations[2]):  # nothing is left for the loop to give
            return assemble([]), state
        step = replaced(step, assemble=assemble, function=None, outer=None)
        return step.run(given, state, self._walk, resets, fresh)

    def as_part(self, step: Step, inputs: Any, is_read: bool) -> Step:
        edges = self._edges
        needs_inputs = edges.shared or not edges.keeps_inputs
        if (is_read and not edges.keeps_outputs) or (needs_inputs and inputs is None):
            return self._whole()
        if inputs is None:
            after = functools.partial(self._after, step.assemble, [])
            return replaced(step, assemble=after, outer=None)
        given, assemble = self._begin(step, inputs)
        equations = (_past_inputs, len(tree_leaves(inputs)), step.equations)
        extras = [*given, *step.extras]
        return replaced(step, equations=equations, extras=extras, assemble=assemble, outer=None)

    def _begin(self, step: Step, inputs: Any) -> tuple[Tensors, Callable[[Tensors], Any]]:
        """The loop's inputs, and the function that makes the step's output from the loop's."""
        xs, edges = tree_leaves(inputs), self._edges
        if edges.keeps_inputs and not edges.shared:
            return xs, functools.partial(self._after, step.assemble, [])
        found = edges.before(*self._safe_fixed(xs[0]), *self._without_padding(xs))
        count = len(found) - edges.shared
        given = [self._walk.time_major(x) for x in found[:count]]
        return given, functools.partial(self._after, step.assemble, found[count:])

    def _after(self, assemble: Callable[[Tensors], Any], shared: Tensors, ys: Tensors) -> Any:
        if self._edges.keeps_outputs:
            return assemble(ys)
        walk, sequences = self._walk, [*shared, *self._without_padding(ys)]
        if not sequences:
            return assemble([])
        outputs = self._edges.after(*self._safe_fixed(sequences[0]), *sequences)
        if (valid := walk.valid(sequences[0].device)) is not None:
            return assemble([walk.restore(select(valid, y, None)) for y in outputs])
        # Copies, since the caller may change an output that the edge has saved or was given.
        layout = torch.contiguous_format
        return assemble([walk.time_major(y).clone(memory_format=layout) for y in outputs])

    def _without_padding(self, sequences: Tensors) -> Tensors:
        """Time-major, with a running row in the place of each that has ended."""
        sequences = [self._walk.time_major(x) for x in sequences]
        if self._walk.lengths is None or not sequences:
            return sequences
        repeats = Repeats(self._walk, sequences[0].device)
        return [repeats.without_padding(x) for x in sequences]

    def _safe_fixed(self, like: Tensor) -> Sequence[Any]:
        """If no row runs, the edges get zeros, and any NaN that they make must reach no weight."""
        lengths = self._walk.lengths
        if lengths is None or not torch.is_grad_enabled():
            return self._fixed
        if lengths.is_cpu and has_values(lengths) and lengths.any():
            return self._fixed
        runs = (lengths > 0).any().to(like.device)
        return [
            guarded(x, runs) if isinstance(x, Tensor) and x.requires_grad else x
            for x in self._fixed
        ]


def _past_inputs(
    count: int, equations: Equations, params: Tensors, inputs: Tensors, states: Tensors
) -> Results:
    """The loop's equations among a wrapper's, which hand it the step's own inputs first."""
    return call(equations, params, inputs[count:], states)
