"""A short way to the CPU engine for a step that went there last time with tensors like these.

Deciding the route anew takes longer than a narrow loop does. The guards are still checked, so a
step that has changed takes the long way again.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from rnncells.backends import cpu
from rnncells.backends.walk import Walk
from rnncells.capture import graphs
from rnncells.capture.looking import look_again, sampled
from rnncells.capture.step import Step
from rnncells.compat import checkpoints, hooks
from rnncells.compat.modes import is_any_autocast_enabled
from rnncells.compat.trees import arranged_like, outline, tree_leaves, tree_unflatten
from rnncells.compiler.ir.checks import CheckFailed
from rnncells.compiler.ir.graph import CACHE_SIZE, Unfusable
from rnncells.compiler.tracing.trace import as_matrix, feature_rows
from rnncells.runtime import entrance, routing
from rnncells.runtime.plain import StepCallable

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# What ``sampled`` gave; or None, once the short way has been found closed.
_known: dict[Hashable, tuple[Any, Any] | None] = {}


def key_of(function: StepCallable, inputs: Any, state: Any, walk: Walk) -> Hashable:
    """All about a call with no masks that decides its route; None if more may decide."""
    if not routing.is_plain_cpu_call() or is_any_autocast_enabled() or checkpoints.innermost():
        return None
    xs, hs = tree_leaves(inputs), tree_leaves(state)
    if not (
        walk.steps and walk.batch and all(type(x) in _PLAIN_TYPES and x.is_cpu for x in xs + hs)
    ):
        return None
    likes = [(x.shape[2:], x.dtype) for x in xs] + [(h.shape, h.dtype) for h in hs]
    owner = id(graphs.owner_of(function))  # if another object takes its place, the guards tell
    return owner, walk.batch, outline((inputs, state)), *likes


def remember(key: Hashable, step: Step, x: Any, state: Any) -> None:
    """Notes a step that has been captured for one step's ``x`` and ``state``, if it is simple."""
    dtype = tree_leaves(x)[0].dtype
    is_simple = not (step.refusal or step.extras or step.coding or step.outer)
    if key not in _known and is_simple and dtype in (torch.float32, torch.float64):
        if len(_known) >= CACHE_SIZE:
            _known.clear()
        _known[key] = sampled(x, state)


def run(key: Hashable, function: StepCallable, inputs: Any, state: Any, walk: Walk) -> Any:
    """The outputs and the final state, or None if the call has to take the long way."""
    if key is None or (samples := _known.get(key)) is None:
        return None
    if hooks.has_global_hooks() or cpu.engine() is None:
        return None
    try:
        if (seen := look_again(function, *samples)) is None:  # it has changed
            _known.pop(key, None)
            return None
        if found := _on_engine(seen, inputs, state, walk):
            return found
    except (Unfusable, CheckFailed):
        pass
    _known[key] = None
    return None


def _on_engine(seen: Any, inputs: Any, state: Any, walk: Walk) -> Any:
    recipe, xs, hs = seen.recipe, tree_leaves(inputs), tree_leaves(state)
    params, dtype = [seen.values[i] for i in recipe.params], xs[0].dtype
    if seen.edges or recipe.coded_as or recipe.per_row or recipe.draws or recipe.parts:
        return None
    if not all(type(p) in _PLAIN_TYPES and p.dtype == dtype and p.is_cpu for p in params):
        return None
    operands = [feature_rows(x if x.dtype == dtype else x.to(dtype), 2) for x in xs]
    operands += [*[h.reshape(1, walk.batch, -1) for h in hs], *map(as_matrix, params)]
    results = entrance.on_back_end(recipe.graph, walk, "cpu", operands)
    outputs = [
        y if len(shape) == 1 else y.view(*y.shape[:2], *shape)
        for y, shape in zip(results, recipe.output_shapes, strict=False)
    ]
    finals = [y.view(h.shape) for y, h in zip(results[len(outputs) :], hs, strict=True)]
    return tree_unflatten(outputs, seen.spec), arranged_like(state, finals)
