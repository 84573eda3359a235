"""``Stateful``: a layer that goes on from where its last call stopped."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn.utils.rnn import PackedSequence

from rnncells.backends.walk import Walk, moved, select
from rnncells.cells.base import Recurrent, first_step
from rnncells.cells.containers import BidirectionalCell
from rnncells.compat import dynamo
from rnncells.compat.layers import children
from rnncells.compat.modes import has_values, is_observed
from rnncells.compat.trees import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
from rnncells.runtime.compaction import Compaction, late_resets, real_steps
from rnncells.runtime.masks import as_flags, as_lengths
from rnncells.runtime.plain import stacked
from rnncells.runtime.states import has_gaps


@dataclasses.dataclass
class _Kept:
    """Holds the state: setting a module's attribute would take a fifth of a streaming step."""

    state: Any = None
    restarted: Tensor | None = None  # rows to set to the cell's initial state at the next call
    postponed: Tensor | None = None  # rows with a reset that still waits for a real step


class Stateful(torch.nn.Module):
    """Keeps a layer's or a ``Recurrent``'s state between calls, so chunks give what the whole does.

    The kept state is detached: gradients stop at the start of each chunk. It is not part of the
    ``state_dict``. A call takes the module's ``lengths``, ``resets`` and ``mask``, and returns
    ``(output, state)``.
    """

    def __init__(self, module: torch.nn.RNNBase | Recurrent) -> None:
        super().__init__()
        if not isinstance(module, torch.nn.RNNBase | Recurrent):
            raise TypeError(f"module must be a layer or a Recurrent, got {type(module).__name__}")
        for part in module.modules():
            if isinstance(part, BidirectionalCell) or getattr(part, "bidirectional", False):
                raise ValueError("module must run one way; a backward direction cannot be streamed")
        self.module = module
        self._kept = _Kept()

    @property
    def state(self) -> Any:
        """What the next call starts from; None for the initial state. It may be assigned."""
        return self._kept.state

    @state.setter
    def state(self, state: Any) -> None:
        self._kept = _Kept(tree_map_only(Tensor, Tensor.detach, state))

    def reset(self, rows: Any = None) -> None:
        """Starts afresh: all rows, or those given by index or by a mask.

        A mask has one value per row: bools, ``uint8``, floats, or integers that are all 0 or 1 and
        repeat. So ``[0, 1]`` for two rows is indices; pass bools for a mask there.
        A cell's initial state needs an input, so its rows hold zeros until the next call.
        """
        if rows is None or (batch := self._state_batch()) is None:
            self.state = None
            return
        self._reset_rows(_row_mask(rows, batch))

    def _reset_rows(self, chosen: Tensor) -> None:
        kept = self._kept
        if isinstance(self.module, Recurrent):
            kept.restarted = chosen if kept.restarted is None else _either(chosen, kept.restarted)
        kept.state = self._with_rows(chosen, tree_map(torch.zeros_like, kept.state), kept.state)

    def forward(self, inputs: Any, **masks: Any) -> tuple[Any, Any]:
        module, kept = children(self)["module"], self._kept  # self.module would take 1 µs
        if is_observed() and dynamo.is_exporting():
            raise RuntimeError("an exported program keeps no state; export .module and pass it")
        if isinstance(inputs, list) and not inputs:  # no step, and no batch size to check
            return module(inputs, kept.state, **masks)
        if kept.postponed is not None:
            self._reset_postponed(inputs, masks, kept.postponed)
        state, waiting = kept.state, None
        if kept.restarted is not None:
            state, waiting = self._restart(inputs, kept.restarted, masks)
        try:
            output, state = module(inputs, state, **masks) if masks else module(inputs, state)
        except (RuntimeError, ValueError):
            self._check_batch(inputs)
            raise
        if masks and kept.state is None:
            waiting = self._unstarted(inputs, masks)
        kept.state = tree_map_only(Tensor, Tensor.detach, state) if is_grad_enabled() else state
        kept.restarted = waiting
        if masks and masks.get("mask") is not None and masks.get("resets") is not None:
            self._postpone(inputs, masks)
        return output, state

    def _unstarted(self, inputs: Any, masks: dict[str, Any]) -> Tensor | None:
        """The rows with no real step in a first call, if the initial state may need their input."""
        if not isinstance(self.module, Recurrent) or self.module.cell._starts_at_zero():
            return None
        return _if_any(~self._real_steps(inputs, masks).any(0))

    def _postpone(self, inputs: Any, masks: dict[str, Any]) -> None:
        """A reset after a row's last real step acts at its next one, which a later call has."""
        kept, (walk, batched) = self._kept, self._walk(inputs, masks)
        mask, resets = (as_flags(name, masks[name], walk, batched) for name in ("mask", "resets"))
        rows = late_resets(walk, mask, resets)
        kept.postponed = _if_any(rows if kept.postponed is None else _either(rows, kept.postponed))

    def _reset_postponed(self, inputs: Any, masks: dict[str, Any], rows: Tensor) -> None:
        self._check_batch(inputs)
        idle = torch.zeros_like(rows)
        if not isinstance(inputs, PackedSequence):
            idle = moved(~self._real_steps(inputs, masks).any(0), rows.device)
        if self._state_batch() is not None:
            self._reset_rows(rows & ~idle)
        self._kept.postponed = _if_any(rows & idle)

    def _restart(
        self, inputs: Any, rows: Tensor, masks: dict[str, Any]
    ) -> tuple[Any, Tensor | None]:
        """The state with these rows started afresh, and those of them that have no input yet."""
        assert isinstance(self.module, Recurrent)
        self._check_batch(inputs)
        if isinstance(inputs, list):
            inputs = stacked(inputs, int(self.module.batch_first))
        walk, _ = self._walk(inputs, masks)
        if masks.get("mask") is not None:
            moves = Compaction(walk, as_flags("mask", masks["mask"], walk, True), None)
            inputs, walk = moves.compact(inputs), moves.walk
        state = self.module.cell._filled(first_step(inputs, walk), self.state, True, rows)
        if walk.steps == 0:
            return self.state if has_gaps(state) else state, rows
        if walk.lengths is None:
            return state, None
        return state, _if_any(rows & (walk.lengths == 0).to(rows.device))

    def _walk(self, inputs: Any, masks: dict[str, Any]) -> tuple[Walk, bool]:
        """The walk of a call that is not packed, and whether its input has a batch axis."""
        x, lengths, first = tree_leaves(inputs)[0], masks.get("lengths"), self.module.batch_first
        batched = isinstance(self.module, Recurrent) or x.dim() == 3
        if isinstance(inputs, list):
            steps, batch = len(inputs), x.shape[0]
        elif batched:
            steps, batch = x.shape[int(first)], x.shape[int(not first)]
        else:
            steps, batch = x.shape[0], 1
        if lengths is not None:
            lengths = as_lengths(lengths, steps, batch if batched else None)
        return Walk(steps, batch, batch_first=batched and first, lengths=lengths), batched

    def _real_steps(self, inputs: Any, masks: dict[str, Any]) -> Tensor:
        walk, batched = self._walk(inputs, masks)
        if masks.get("mask") is None:
            return real_steps(walk, torch.ones(walk.steps, walk.batch, dtype=torch.bool))
        return real_steps(walk, as_flags("mask", masks["mask"], walk, batched))

    def _batch_axes(self) -> list[int]:
        if isinstance(self.module, Recurrent):
            return self.module.cell._batch_axes(self.state)
        return [1] * len(tree_leaves(self.state))

    def _with_rows(self, rows: Tensor, new: Any, state: Any) -> Any:
        leaves, spec = tree_flatten(state)
        triples = zip(tree_leaves(new), leaves, self._batch_axes(), strict=True)
        return tree_unflatten(
            [select(rows[None] if axis else rows, a, b) for a, b, axis in triples], spec
        )

    def _state_batch(self) -> int | None:
        leaves = tree_leaves(self.state)
        if not leaves or not all(isinstance(h, Tensor) for h in leaves):
            return None
        axis = self._batch_axes()[0]
        return 1 if axis and leaves[0].dim() == 2 else leaves[0].shape[axis]  # or unbatched

    def _check_batch(self, inputs: Any) -> None:
        """Raises the error that says what to do, if the batch size has changed."""
        kept, x = self._state_batch(), tree_leaves(inputs)[0]
        if kept is None or not isinstance(x, Tensor):
            return
        if isinstance(inputs, PackedSequence):
            batch = int(inputs.batch_sizes[0])
        elif x.dim() < (2 if isinstance(self.module, Recurrent) else 3):
            batch = 1
        else:
            batch = x.shape[0 if isinstance(inputs, list) or self.module.batch_first else 1]
        if batch != kept:
            raise ValueError(
                f"the kept state has {kept} rows but the input has {batch}; "
                "call reset() before changing the batch size"
            ) from None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Stateful:
        self._kept.state = tree_map_only(Tensor, fn, self._kept.state)
        return super()._apply(fn, recurse)


def _either(rows: Tensor, others: Tensor) -> Tensor:
    return rows | moved(others, rows.device)


def _if_any(rows: Tensor) -> Tensor | None:
    """None if no row is marked, and seeing that takes no wait for a device."""
    return None if rows.is_cpu and has_values(rows) and not rows.any() else rows


def _row_mask(given: Any, batch: int) -> Tensor:
    is_array = hasattr(given, "__array__")
    rows = torch.as_tensor(given.copy() if is_array and not isinstance(given, Tensor) else given)
    values = rows.flatten().tolist()
    may_be_mask = rows.dim() > 0 and len(values) == batch and set(values) <= {0, 1}
    if rows.dtype in (torch.bool, torch.uint8) or (values and rows.is_floating_point()):
        if not may_be_mask:
            raise ValueError(
                f"rows must be one truth value for each of {batch} rows, or indices, got {rows}"
            )
        return rows.flatten() != 0
    if may_be_mask and len(set(values)) < batch:
        return rows.flatten() != 0
    if rows.is_complex() or any(not -batch <= row < batch for row in values):
        raise ValueError(f"rows must be bools, or indices below {batch}, got {rows}")
    if may_be_mask and is_array:
        message = f"reset reads {values} as the indices of rows; if it is a mask, pass bools"
        warnings.warn(message, stacklevel=3)
    return rows.new_zeros(batch, dtype=torch.bool).index_fill(0, rows.long().flatten(), True)
