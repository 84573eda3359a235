"""A cell's step on flat lists of tensors, which is what back ends run and wrappers compose."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.capture import noise
from rnncells.compat.trees import arranged_like, tree_leaves
from rnncells.compiler.tracing.trace import Equations, Tensors
from rnncells.runtime import entrance, plain, routing
from rnncells.runtime.dtypes import Dtypes
from rnncells.runtime.plain import StepCallable
from rnncells.runtime.setting import keep_for_recomputation
from rnncells.runtime.states import FlatCall

# The refusal of a step that would fuse but for a convolution; ``cells/stepwise.py`` runs those.
CONVOLUTION = "it holds a convolution"


def only(outputs: Tensors) -> Tensor:
    return outputs[0]


class Step(NamedTuple):
    """The equations' inputs are the leaves of ``x``, then one step of each of ``extras``."""

    equations: Equations
    params: Tensors
    extras: noise.Extras = ()  # sequences laid out like the inputs, such as masks drawn in advance
    assemble: Callable[[Tensors], Any] = only  # the output from its leaves, once the step has run
    refusal: str | None = None  # why the equations can be called but not traced
    dtypes: Dtypes | None = None  # given under autocast, unless there is a refusal

    def sequences(self, inputs: Any, walk: Walk) -> list[Tensor]:
        """The equations' inputs for a whole walk. Pending random numbers are drawn now."""
        return [*tree_leaves(inputs), *noise.settle(self.extras, walk, self.refusal is None)]

    def run(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        """The outputs and the final state; resets go to ``fresh``, or to zero if that is None."""
        if self.refusal and isinstance(self.equations[0], FlatCall):  # nothing is composed with it
            function = self.equations[0].function
            return run_plainly(function, inputs, state, walk, resets, fresh, self.refusal)
        call = entrance.Call(
            self.equations,
            self.params,
            self.sequences(inputs, walk),
            [h.unsqueeze(0) for h in tree_leaves(state)],
            walk,
            resets,
            None if fresh is None else tree_leaves(fresh),
            self.refusal,
            self.dtypes,
        )
        outputs, finals = entrance.run(call)
        return self.assemble(outputs), arranged_like(state, [h.squeeze(0) for h in finals])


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
