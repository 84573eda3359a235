"""Zoneout (Krueger et al. 2017)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.capture.step import Step
from rnncells.cells import masks
from rnncells.cells.base import Cell
from rnncells.cells.compose import assembler, call, split_off, wrap
from rnncells.cells.composite import Wrapper, entries
from rnncells.cells.equations import Results, Tensors
from rnncells.cells.options import check_rate, fixed
from rnncells.compat.trees import tree_leaves, tree_map
from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing.trace import Equations
from rnncells.runtime.dtypes import state_dtype
from rnncells.runtime.states import Deferred, conform, has_gaps, resolved, settled

# For each leaf: None takes the new value, a float is the old value's share in a mean, and an int
# is the index of the mask that keeps old values.
Rules = tuple[int | float | None, ...]


def _blend(rules: Rules, old: Tensors, new: Tensors, keep: Tensors) -> list[Tensor]:
    blended = list(new)
    for i, rule in enumerate(rules):
        if isinstance(rule, float):
            blended[i] = rule * old[i] + (1 - rule) * new[i]
        elif rule is not None:
            blended[i] = torch.where(keep[rule] > 0, old[i], new[i])
    return blended


def _zoneout(
    base: Equations,
    rules: Rules,
    counts: tuple[int, int],
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
) -> Results:
    """``counts`` are those of the masks and of the leaves in the base's state."""
    (xs, keep), own = split_off(inputs, counts[0]), counts[1]
    ys, new = call(base, params, xs, states[:own])
    if len(states) == own:
        return ys, _blend(rules, states, new, keep)
    blended = _blend(rules, states, [*new, *ys], keep)
    return [h.to(y.dtype) for h, y in zip(blended[own:], ys, strict=True)], blended


def _no_output(y: Any) -> Any:
    """The previous output before the first step. As a state, it is not rounded by autocast."""
    return tree_map(lambda y: torch.zeros_like(y, dtype=state_dtype(y)), y)


class ZoneoutCell(Wrapper):
    """Each unit keeps its old value with some probability, with fresh masks at every step.

    The state is the base's. With ``zoneout_outputs`` it is ``(the base's, previous output)``, and
    the previous output starts at zero. At equal rates one mask serves ``h`` and the output.

    Args:
        zoneout_states: the rate for every floating-point part of the state, ``c`` too.
        expectation: in eval mode, gives ``rate * old + (1 - rate) * new``, as the paper does. If
            false, it gives what the base gives, as Gluon does.
    """

    def __init__(
        self,
        base_cell: Cell,
        zoneout_outputs: float = 0,
        zoneout_states: float = 0,
        expectation: bool = True,
    ) -> None:
        super().__init__(base_cell)
        self.zoneout_outputs = check_rate("zoneout_outputs", zoneout_outputs)
        self.zoneout_states = check_rate("zoneout_states", zoneout_states)
        self.expectation = bool(expectation)
        self._require_step("ZoneoutCell")

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        own, previous = self._split(state)
        own = self.base_cell._filled(None, own) if has_gaps(own) else own
        y, new = self.base_cell(x, own)
        old = conform(settled(own), new)
        if self.zoneout_outputs > 0:
            old, new = (
                (old, resolved(previous, self, _no_output(y), "the previous output")),
                (new, y),
            )
        rules, keep = self._rules(old, lambda h, rate: masks.draw(h.shape, rate, h))
        state = assembler(new)(_blend(rules, tree_leaves(old), tree_leaves(new), keep))
        if self.zoneout_outputs == 0:
            return y, state
        return tree_map(lambda h, y: h.to(y.dtype), state[1], y), state

    def extra_repr(self) -> str:
        names = ("zoneout_outputs", "zoneout_states", "expectation")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _split(self, state: Any) -> list[Any]:
        if self.zoneout_outputs == 0:
            return [state, ()]
        return entries(state, 2, "the base's state and the previous output")

    def _is_one_loop(self) -> bool:
        return True

    def _fill_parts(self, x: Any, state: Any, is_real: bool, rows: Tensor | None) -> Any:
        own, previous = self._split(state)
        own = self.base_cell._filled(x, own, is_real, rows)
        if self.zoneout_outputs == 0:
            return own
        later = Deferred(previous, rows) if rows is not None or has_gaps(previous) else previous
        try:
            y = None if x is None else self.base_cell._output_like(x, own)
        except Unfusable:
            y = None
        return own, later if y is None else resolved(
            later, self, _no_output(y), "the previous output"
        )

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        return self.base_cell._output_like(x, self._split(state)[0])

    def _hidden(self, state: Any) -> list[bool]:
        own, previous = self._split(state)
        return self.base_cell._hidden(own) + [False] * len(tree_leaves(previous))

    def _rules(self, state: Any, draw: Callable[[Tensor, float], Tensor]) -> tuple[Rules, Tensors]:
        """A rule for each leaf of the state, and the masks that they name."""
        leaves, own = tree_leaves(state), len(tree_leaves(self._split(state)[0]))
        top = [i for i, is_h in enumerate(self._hidden(state)) if is_h][-1:]
        may_share = bool(top) and self.zoneout_outputs == self.zoneout_states
        rules: list[int | float | None] = []
        keep: list[Tensor] = []
        for i, h in enumerate(leaves):
            rate = self.zoneout_states if i < own else self.zoneout_outputs
            if rate == 0 or not h.is_floating_point() or not (self.training or self.expectation):
                rules.append(None)
            elif not self.training:
                rules.append(float(fixed(rate)))
            elif i == own and may_share and h.shape == leaves[top[0]].shape:
                rules.append(rules[top[0]])
            else:
                rules.append(len(keep))
                keep.append(draw(h, rate))
        return tuple(rules), keep

    def _compose(self, x: Any, state: Any, walk: Walk, inputs: Any) -> Step:
        def draw(h: Tensor, rate: float) -> Tensor:
            return masks.laid_out(masks.draw((walk.steps, *h.shape), rate, h), walk)

        own = self._split(state)[0]
        rules, keep = self._rules(state, draw)  # first: a base may draw now or in the loop
        step = self.base_cell._step(x, own, walk, inputs)
        if step.dtypes is not None:  # a blend of two dtypes is float32
            new = step.dtypes.states + (step.dtypes.outputs if self.zoneout_outputs > 0 else ())
            triples = zip(rules, tree_leaves(state), new, strict=True)
            states = [
                t if rule is None or h.dtype == t else torch.float32 for rule, h, t in triples
            ]
            step = step._replace(dtypes=step.dtypes._replace(states=tuple(states)))
        return wrap(step, _zoneout, rules, (len(keep), len(tree_leaves(own))), extras=keep)
