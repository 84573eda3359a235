"""A cell's step on flat lists of tensors, which is what back ends run and wrappers compose."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from rnncells.backends.scan import scan
from rnncells.backends.walk import Walk
from rnncells.cells import noise
from rnncells.cells.state import conform, describe
from rnncells.compat.trees import tree_flatten, tree_leaves, tree_unflatten
from rnncells.compiler.trace import Equations, Tensors

StepCallable = Callable[[Any, Any], tuple[Any, Any]]


def only(outputs: Tensors) -> Tensor:
    return outputs[0]


class Step(NamedTuple):
    """The equations' inputs are the leaves of ``x``, then one step of each of ``extras``."""

    equations: Equations
    params: Tensors
    extras: noise.Extras = ()  # sequences laid out like the inputs, such as masks drawn in advance
    assemble: Callable[[Tensors], Any] = only  # the output from its leaves, once the step has run
    refusal: str | None = None  # why the equations can be called but not traced

    def sequences(self, inputs: Any, walk: Walk) -> list[Tensor]:
        """The equations' inputs for a whole walk. Each call draws the step's own noise anew."""
        return [*tree_leaves(inputs), *noise.settle(self.extras, walk, self.refusal is None)]

    def run(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        """The outputs and the final state; resets go to ``fresh``, or to zero if that is None."""
        states, spec = tree_flatten(state)
        outputs, finals = scan(
            self.equations,
            self.params,
            self.sequences(inputs, walk),
            [h.unsqueeze(0) for h in states],
            walk,
            resets,
            None if fresh is None else tree_leaves(fresh),
            self.refusal,
        )
        return self.assemble(outputs), tree_unflatten([h.squeeze(0) for h in finals], spec)


def plain(function: StepCallable, x: Any, state: Any, refusal: str) -> Step:
    """The step that calls ``function(x, state)`` every time, on the reference loop."""
    caller = FlatCall(function, x, state)
    return Step((caller,), (), (), caller.assemble, refusal)


class FlatCall:
    """Calls a function of nested tensors on their leaves."""

    def __init__(self, function: StepCallable, x: Any, state: Any) -> None:
        self.function = function
        self.input_spec, self.state_spec = tree_flatten(x)[1], tree_flatten(state)[1]
        self.output_spec: Any = None

    def __call__(self, params: Tensors, xs: Tensors, hs: Tensors) -> tuple[Tensors, Tensors]:
        state = tree_unflatten(hs, self.state_spec)
        result = self.function(tree_unflatten(xs, self.input_spec), state)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"a step must return (output, state), got {describe(result)}")
        ys, self.output_spec = tree_flatten(result[0])
        new, spec = tree_flatten(result[1])
        if spec != self.state_spec:
            new = tree_leaves(conform(result[1], state, "the state that the step returns"))
        for leaf in (*ys, *new):
            if not isinstance(leaf, Tensor):
                raise TypeError(
                    f"a step must return tensors, got {describe(leaf)}; use () for none"
                )
        return ys, new

    def assemble(self, outputs: Tensors) -> Any:
        return tree_unflatten(outputs, self.output_spec)
