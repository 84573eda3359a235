"""``raw_rnn``: a loop whose next input, and end, depend on the output."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.reference import filled, select
from rnncells.cells.base import Cell, check_cell, trial
from rnncells.cells.masks import put_masks_back, set_masks_aside
from rnncells.cells.state import conform, describe
from rnncells.compat.trees import tree_leaves, tree_map


def raw_rnn(cell: Cell, loop_fn: Callable[..., Any]) -> tuple[Any, Any, Any]:
    """Steps the cell until every row has finished, as in decoding.

    ``loop_fn(time, output, state, loop_state)`` returns ``(finished, next_input, next_state, emit,
    next_loop_state)``, where ``finished`` has one truth value per row. The first call is
    ``loop_fn(0, None, None, None)``: its state is the initial one (None for the cell's), and its
    ``emit`` is not stored but shows one row's shape, or is None if that is the output's. Each later
    call follows a step. A row emits zeros and keeps its state after the step that finished it.
    A ``next_loop_state`` of None keeps the last one.

    Returns:
        The emits stacked along a new first axis, the final state, and the final loop state.
    """
    kept = set_masks_aside(check_cell("cell", cell))  # a variational cell draws once per run
    try:
        return _run(cell, loop_fn)
    finally:
        put_masks_back(kept)


def _run(cell: Cell, loop_fn: Callable[..., Any]) -> tuple[Any, Any, Any]:
    finished, x, state, template, loop_state = _call(loop_fn, 0, None, None, None)
    _check_finished(finished, len(tree_leaves(x)[0]))
    if state is None or not cell._has_no_initial_state():
        state = conform(state, cell.initial_state(x))
    emits: list[Any] = []
    while not finished.all():
        running = ~finished
        output, stepped = cell(
            *(_without_finished(running, (x, state)) if finished.any() else (x, state))
        )
        done, x, new, emit, next_loop_state = _call(
            loop_fn, len(emits) + 1, output, stepped, loop_state
        )
        _check_finished(done, len(finished))
        emits.append(_where(running, output if emit is None else emit, None))
        state = _where(
            running, conform(stepped if new is None else new, state, "next_state"), state
        )
        loop_state = loop_state if next_loop_state is None else next_loop_state
        finished = finished | done.to(finished.device)
    if emits:
        return tree_map(lambda *steps: torch.stack(steps), *emits), state, loop_state
    if template is None:
        return tree_map(lambda y: y[None][:0], trial(cell, cell, x, state)[0]), state, loop_state
    return tree_map(lambda y: y.new_zeros(0, len(finished), *y.shape), template), state, loop_state


def _call(loop_fn: Callable[..., Any], *args: Any) -> tuple[Tensor, Any, Any, Any, Any]:
    result = loop_fn(*args)
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise TypeError(
            "loop_fn must return (finished, next_input, next_state, emit, next_loop_state), "
            f"got {describe(result)}"
        )
    return torch.as_tensor(result[0]).bool(), result[1], result[2], result[3], result[4]


def _check_finished(finished: Tensor, batch: int) -> None:
    if finished.shape != (batch,):
        raise ValueError(f"finished must have shape ({batch},), got {tuple(finished.shape)}")


def _without_finished(running: Tensor, tree: Any) -> Any:
    return tree_map(lambda x: filled(running, x, running.int().argmax()[None]), tree)


def _where(rows: Tensor, new: Any, old: Any) -> Any:
    if old is None:
        return tree_map(lambda a: select(rows, a, None), new)
    return tree_map(lambda a, b: select(rows, a, b), new, old)
