"""Zoneout (Krueger et al. 2017)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rnncells.cells import masks
from rnncells.cells.base import Cell
from rnncells.cells.composite import Wrapper
from rnncells.cells.equations import Tensors
from rnncells.cells.options import check_rate, fixed
from rnncells.cells.runners import ByHand, entries
from rnncells.compat.trees import map_leaves, tree_leaves
from rnncells.compiler.ir.graph import Unfusable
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


def _in_dtypes_of(outputs: Tensors, blended: Tensors) -> list[Tensor]:
    return [h.to(y.dtype) for h, y in zip(blended, outputs, strict=True)]


def _no_output(y: Any) -> Any:
    """The previous output before the first step. As a state, it is not rounded by autocast."""
    return map_leaves(lambda y: torch.zeros_like(y, dtype=state_dtype(y)), y)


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

    def _connect(self, run: ByHand, x: Any, state: Any) -> tuple[Any, Any]:
        own, previous = self._split(state)
        own = self.base_cell._filled(None, own) if has_gaps(own) else own
        y, new = run.cell(self.base_cell, x, own)
        old = conform(settled(own), new)
        if self.zoneout_outputs > 0:
            if run.is_by_hand:  # an unroll has checked it, and filled it in, beforehand
                previous = resolved(previous, None, _no_output(y), "the previous output")
            old, new = (old, previous), (new, y)
        rules, keep = self._rules(run, run.like(old))
        state = run.apply((_blend, rules), old, new, keep)
        return run.apply((_in_dtypes_of,), y, state[1]) if self.zoneout_outputs > 0 else y, state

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
        if y is not None:
            later = resolved(later, None, _no_output(y), "the previous output")
        return own, later

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        return self.base_cell._output_like(x, self._split(state)[0])

    def _hidden(self, state: Any) -> list[bool]:
        own, previous = self._split(state)
        return self.base_cell._hidden(own) + [False] * len(tree_leaves(previous))

    def _rules(self, run: ByHand, state: Any) -> tuple[Rules, Tensors]:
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
                keep.append(run.mask(masks.draw, rate, h))
        return tuple(rules), keep
