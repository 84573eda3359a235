"""A cell's step on flat lists of tensors, which is what back ends run and wrappers compose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.capture import noise
from rnncells.capture.coding import Coding
from rnncells.capture.probe import Recipe, Seen
from rnncells.compat.modes import is_observed
from rnncells.compat.trees import arranged_like, tree_leaves
from rnncells.compiler.ir.checks import CheckFailed
from rnncells.compiler.tracing.strided import part_of
from rnncells.compiler.tracing.trace import Equations, Tensors, as_matrix
from rnncells.runtime import entrance, plain, routing
from rnncells.runtime.dtypes import Dtypes
from rnncells.runtime.plain import StepCallable
from rnncells.runtime.setting import keep_for_recomputation, setting
from rnncells.runtime.states import FlatCall, detachable

ROWS_MEET = "it mixes different rows of the batch, which fuses only with no lengths, resets or mask"


def only(outputs: Tensors) -> Tensor:
    return outputs[0]


class Outer(Protocol):
    """Work that stands outside the loop over a step's equations."""

    def run(
        self, step: Step, inputs: Any, state: Any, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        """As ``Step.run``, but a failed check raises."""

    def as_part(self, step: Step, inputs: Any, is_read: bool) -> Step:
        """The step with no ``outer``, for a wrapper to compose with others.

        ``inputs`` is its whole sequence, or None if the loop makes that. ``is_read`` says whether
        the wrapper's own arithmetic needs its output.
        """


class Step(NamedTuple):
    """The equations' inputs are the leaves of ``x``, then one step of each of ``extras``."""

    equations: Equations
    params: Tensors
    extras: noise.Extras = ()  # sequences laid out like the inputs, such as masks drawn in advance
    assemble: Callable[[Tensors], Any] = only  # the output from its leaves, once the step has run
    refusal: str | None = None  # why the equations can be called but not traced
    dtypes: Dtypes | None = None  # given under autocast, unless there is a refusal
    coding: Coding | None = None  # if the equations do not take the user's tensors as they are
    function: StepCallable | None = None  # that was traced; its own loop decides if a check fails
    outer: Outer | None = None
    seen: Seen | None = None  # of ``function``, if an eager call captured it

    def sequences(self, inputs: Any, walk: Walk) -> list[Tensor]:
        """The equations' inputs for a whole walk. Pending random numbers are drawn now."""
        return [*tree_leaves(inputs), *noise.settle(self.extras, walk, self.refusal is None)]

    def run(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        """The outputs and the final state; resets go to ``fresh``, or to zero if that is None."""
        if self.refusal and self.outer is None and isinstance(self.equations[0], FlatCall):
            function = self.equations[0].function  # nothing is composed with it
            return run_plainly(function, inputs, state, walk, resets, fresh, self.refusal)
        arguments = inputs, state, walk, resets, fresh
        if self.coding and self.coding.is_one_row and self.function and resets is not None:
            routing.warn_of_slow_loop(ROWS_MEET, setting.name)
            return run_plainly(self.function, *arguments, ROWS_MEET)
        if self.function is None or is_observed():
            return self._fused(*arguments)
        seed = torch.get_rng_state() if self.extras else None
        try:
            return self._fused(*arguments)
        except (CheckFailed, entrance.Declined) as failure:
            reason = str(failure)
            if setting.name not in ("auto", "reference"):
                raise
        if seed is not None:
            torch.set_rng_state(seed)
        return run_plainly(self.function, *arguments, reason)

    def _fused(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        if self.outer is not None:
            return self.outer.run(self, inputs, state, resets, fresh)
        xs, hs, coding = tree_leaves(inputs), tree_leaves(state), self.coding
        restarts = None if fresh is None or resets is None else tree_leaves(fresh)
        if coding:
            xs, hs = [coding.sequence(x, walk) for x in xs], [coding.state(h) for h in hs]
            restarts = restarts and [coding.state(h) for h in restarts]
        own = coding.walk(walk) if coding else walk
        xs, hs = self.sequences(xs, own), [h.unsqueeze(0) for h in hs]
        outputs, finals = entrance.run(
            entrance.Call(
                self.equations,
                self.params,
                xs,
                hs,
                own,
                resets,
                restarts,
                self.refusal,
                self.dtypes,
            )
        )
        finals = [h.squeeze(0) for h in finals]
        if coding:
            outputs, finals = coding.results(outputs, finals, walk)
        return self.assemble(outputs), arranged_like(state, detachable(finals))


def arguments_of(
    recipe: Recipe, values: Sequence[Any], walk: Walk, fit: Callable[[Tensor], Tensor] | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """A graph's parameters and its inputs that are fixed for each row, from a prologue's results.

    ``fit`` gives each of those the graph's dtype and device.
    """
    params, per_row, outers = [], [], dict(recipe.per_row)
    for number, i in enumerate(recipe.params):
        value = values[i] if fit is None else fit(values[i])
        if number not in outers:
            params.append(as_matrix(value))
        elif recipe.is_flat:
            rows = _by_row(value, outers[number], walk.batch)
            per_row.append(walk.time_major(rows.expand(walk.steps, -1, -1)))
        else:
            params.append(_by_row(value, outers[number], walk.batch))
    for param, *where in recipe.parts:  # a part may be of an earlier part
        params.append(part_of(params[param], *where))
    return params, per_row


def _by_row(value: Tensor, outer: int, batch: int) -> Tensor:
    """A value that is an array ``(outer, B, inner)``, as ``(B, outer * inner)``."""
    if batch == 0:  # an empty batch is captured with two rows, so the prologue has made two
        return _by_row(value, outer, 2)[:0]
    return (value if outer == 1 else value.reshape(outer, batch, -1).transpose(0, 1)).reshape(
        batch, -1
    )


def plain_step(function: StepCallable, x: Any, state: Any, refusal: str) -> Step:
    """The step that calls ``function(x, state)`` every time, on the reference loop."""
    caller = FlatCall(function, x, state)
    return Step((caller,), (), (), caller.assemble, refusal)


def run_plainly(
    function: StepCallable,
    inputs: Any,
    state: Any,
    walk: Walk,
    resets: Tensor | None,
    fresh: Any,
    refusal: str,
) -> tuple[Any, Any]:
    """Calls ``function(x, state)`` at each step, as the user's own loop would."""
    keep_for_recomputation()
    routing.note(routing.decide((), refusal=refusal), walk)
    return plain.over_trees(function, inputs, state, walk, resets, fresh)
