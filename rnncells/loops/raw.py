"""``raw_rnn``: a loop whose next input, and end, depend on the output."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnncells import capture
from rnncells.backends.walk import Walk, select
from rnncells.cells.base import Cell, as_cell
from rnncells.cells.masks import with_new_masks
from rnncells.compat.trees import map_leaves, tree_leaves, tree_map
from rnncells.compiler.ir.graph import Unfusable
from rnncells.loops.raw_blocks import Blocks, Progress
from rnncells.runtime.plain import stacked
from rnncells.runtime.rows import Resting, repeated, sources_for
from rnncells.runtime.states import conform, describe, settled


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
    return with_new_masks(as_cell("cell", cell), _run, cell, loop_fn)


def _run(cell: Cell, loop_fn: Callable[..., Any]) -> tuple[Any, Any, Any]:
    finished, x, state, template, loop_state = _checked(loop_fn(0, None, None, None))
    batch = len(tree_leaves(x)[0])
    at = Progress(0, _as_flags(finished, batch), x, cell._filled(x, state), loop_state)
    if at.finished.all():
        return _no_emits(cell, x, at.state, template), settled(at.state), loop_state
    # The first step is a plain one, since it may fill in a state, draw masks or size lazy modules.
    blocks = Blocks(cell, loop_fn, at)
    emits, at = _plainly(cell, loop_fn, at, 1 if blocks.may_fuse else None)
    if at.finished.all():
        return emits, at.state, at.loop_state
    parts, at = blocks.run(at._replace(x=repeated(at.x, sources_for(at.finished))), emits)
    if not at.finished.all():
        rest, at = _plainly(cell, loop_fn, at, None)
        parts.append(rest)
    return tree_map(lambda *ys: torch.cat(ys), emits, *parts), at.state, at.loop_state


def _plainly(
    cell: Cell, loop_fn: Callable[..., Any], at: Progress, most: int | None
) -> tuple[Any, Progress]:
    """The emits of at least one step and at ``most`` so many, and where the loop then stands."""
    time, finished, x, state, loop_state = at
    batch = len(finished)
    emits: list[Any] = []
    resting, ended, masks = Resting(), 0, []  # the masks of the last steps, once a row has ended
    while len(emits) != most and (count := int(finished.count_nonzero())) < batch:
        if count != ended:
            ended, running, sources = count, ~finished.unsqueeze(1), sources_for(finished)
            state = resting.change(state, running, sources)
        elif ended and torch.is_grad_enabled():  # or the copies might diverge, to infinity
            state = repeated(state, sources)
        output, stepped = cell(repeated(x, sources) if ended else x, state)
        time += 1
        done, x, state, emit, new = _checked(loop_fn(time, output, stepped, loop_state))
        if state is not stepped:
            state = stepped if state is None else conform(state, stepped, "next_state")
            state = repeated(state, sources) if ended else state
        loop_state = loop_state if new is None else new
        emits.append(output if emit is None else emit)
        masks += [running] if ended else []
        finished = finished | _as_flags(done, batch, finished.device)
    outputs = stacked(emits)
    if masks:
        whole = [torch.ones_like(masks[0])] * (len(emits) - len(masks))
        valid = torch.stack(whole + masks).squeeze(2)
        outputs = map_leaves(lambda y: select(valid, y, None), outputs)
    return outputs, Progress(time, finished, x, resting.true_state(state), loop_state)


def _checked(result: Any) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise TypeError(
            "loop_fn must return (finished, next_input, next_state, emit, next_loop_state), "
            f"got {describe(result)}"
        )
    return result


def _as_flags(finished: Any, batch: int, device: torch.device | None = None) -> Tensor:
    finished = torch.as_tensor(finished, dtype=torch.bool, device=device)
    if finished.shape != (batch,):
        raise ValueError(f"finished must have shape ({batch},), got {tuple(finished.shape)}")
    return finished


def _no_emits(cell: Cell, x: Any, state: Any, template: Any) -> Any:
    batch = len(tree_leaves(x)[0])
    if template is not None:
        return tree_map(lambda y: y.new_zeros(0, batch, *y.shape), template)
    try:
        output = cell._output_like(x, state)
    except Unfusable:
        output = capture.for_walk(cell, x, state, Walk(0, batch))(x, state)[0]
    return tree_map(lambda y: y[None][:0], output)
