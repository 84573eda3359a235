"""A short way to the CPU engine for a step that went there before with tensors like these.

Deciding the route anew takes longer than a short loop does. So a repeated call checks Dynamo's
guards on the graph that it had, runs the prologue, and leaves its tensors to the engine to check.
If either objects, it takes the long way again.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from rnncells.backends import cpu
from rnncells.backends.walk import Walk
from rnncells.capture import graphs, noise
from rnncells.capture.probe import Seen
from rnncells.capture.step import Step, arguments_of
from rnncells.compat import checkpoints, hooks
from rnncells.compat.modes import is_any_autocast_enabled
from rnncells.compat.trees import arranger, outline, tree_leaves, tree_unflatten
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.checks import CheckFailed
from rnncells.compiler.ir.graph import CACHE_SIZE
from rnncells.runtime import fused, heads, routing
from rnncells.runtime.plain import StepCallable
from rnncells.runtime.prepared import Prepared

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MOST_ALIKE = 8  # repeats that a call may have to try, as for layers whose steps share their code

# The latest first. Each repeat belongs to its graph, and ends with it.
_known: dict[Hashable, list[weakref.ref[_Repeat]]] = {}


def run(function: StepCallable, inputs: Any, state: Any, walk: Walk, caller: str) -> Any:
    """The outputs and the final state of a loop with no resets; None if it takes the long way.

    Each ``caller`` has repeats of its own, since they skip its checks of the state.
    """
    if not (_is_open() and _known):
        return None
    leaves: list[Any] = []
    for known in _known.get(_key_of(function, inputs, state, walk, caller, leaves), ()):
        if (repeat := known()) and (found := repeat.run(function, leaves, walk)):
            return found
    return None


def remember(step: Step, inputs: Any, state: Any, walk: Walk, caller: str) -> None:
    """Notes a call whose step has just been captured, if it needs nothing but the engine."""
    if step.seen is None or step.coding or step.outer or not _is_open():
        return
    leaves: list[Any] = []
    if (key := _key_of(step.function, inputs, state, walk, caller, leaves)) is None:
        return
    call, samples = step.seen.origin
    kinds = tuple([(x.shape, x.dtype) for x in tree_leaves(samples)])
    if (entry := (outline(samples, []), kinds, _outline_of(call.values))) not in call.known:
        call.known[entry] = _repeat_of(step.function, step.seen)
    if call.known[entry] is not None:
        if len(_known) >= CACHE_SIZE:
            _known.clear()
        new = weakref.ref(call.known[entry])
        others = [old for old in _known.get(key, ()) if old() and old != new]
        _known[key] = [new, *others][:_MOST_ALIKE]


def _is_open() -> bool:
    """Whether nothing but the step and its tensors decides the route."""
    return routing.is_plain_cpu_call() and not (
        is_any_autocast_enabled()
        or checkpoints.innermost()
        or hooks.has_global_hooks()
        or cpu.engine() is None
    )


def _key_of(
    function: Any, inputs: Any, state: Any, walk: Walk, caller: str, leaves: list[Any]
) -> Hashable:
    """Adds the inputs' and the state's leaves to ``leaves``. None if there can be no repeat."""
    given, initial = outline(inputs, leaves), outline(state, leaves)
    for leaf in leaves:  # an outline misses a None in a dict, which the engine would take for zeros
        if type(leaf) not in _PLAIN_TYPES:
            return None
    if not ((x := leaves[0]).is_cpu and walk.steps and walk.batch):
        return None
    # If another object takes the owner's place, the guards tell.
    owner = id(function.__code__ if type(function) is FunctionType else graphs.owner_of(function))
    return caller, owner, given, initial, walk.batch, x.dtype, torch.is_grad_enabled()


def _outline_of(values: Sequence[Any]) -> tuple[Any, ...]:
    """What a trace reads of a prologue's results, but the guards may leave free."""
    return tuple([x.shape if type(x) in _PLAIN_TYPES else _spelled(x) for x in values])


def _spelled(value: Any) -> Any:
    return type(value) if isinstance(value, Tensor) else repr(value)


def _repeat_of(function: Any, seen: Seen) -> _Repeat | None:
    call, samples = seen.origin
    leaves, params = tree_leaves(samples), [seen.values[i] for i in seen.recipe.params]
    dtype, count = leaves[0].dtype, len(tree_leaves(samples[0]))
    numbers = [x for x in leaves[1:count] if x.dtype != torch.bool] + leaves[count:] + params
    is_alike = all(type(x) in _PLAIN_TYPES and x.is_cpu and x.dtype == dtype for x in numbers)
    if not (is_alike and dtype in (torch.float32, torch.float64)):
        return None
    read = call.reader(function, samples)
    return read and _Repeat(read, seen)


class _Repeat:
    """One graph of a step, for tensors of one batch size, with one set of shapes and dtypes."""

    def __init__(self, read: Any, seen: Seen) -> None:
        recipe, (x, state) = seen.recipe, seen.origin[1]
        graph, xs, hs = stored.loads(recipe.graph), tree_leaves(x), tree_leaves(state)
        self._read, self._recipe, self._outline = read, recipe, _outline_of(seen.values)
        self._inputs = len(xs)
        self._truths = [i for i, x in enumerate(xs) if x.dtype == torch.bool]
        params, per_row = arguments_of(recipe, seen.values, Walk(1, len(xs[0])))
        is_whole = all(p is seen.values[i] for p, i in zip(params, recipe.params, strict=False))
        self._takes_values = is_whole and not (per_row or recipe.parts or recipe.draws)
        inputs = [*(x.shape[1:] for x in xs), *(x.shape[2:] for x in per_row)]
        inputs += [draw.shape for draw in recipe.draws]
        shapes = inputs, [h.shape[1:] for h in hs], recipe.output_shapes
        self._prepared = Prepared([graph], [tuple(map(tuple, group)) for group in shapes])
        outputs = tree_unflatten([xs[0]] * len(graph.outputs), seen.spec)
        self._arrange = arranger((outputs, state))

    def run(self, function: Any, leaves: list[Any], walk: Walk) -> Any:
        """None if the step or the tensors have changed, or if a check in the step fails."""
        graph, recipe = self._prepared.graph, self._recipe
        if graph.is_shaped and (walk.lengths is not None or heads.pay(graph, walk)):
            return None
        if recipe.draws and walk.has_mask():  # they are drawn for compacted rows
            return None
        if (values := self._read(function)) is None or _outline_of(values) != self._outline:
            return None
        seed = torch.get_rng_state() if recipe.draws else None
        if self._takes_values and not self._truths:
            operands = leaves + [values[i] for i in recipe.params]
        else:
            operands = self._operands(leaves, values, walk)
        try:
            if (results := fused.run_prepared(self._prepared, walk, operands)) is not None:
                return self._arrange(results)
        except CheckFailed:
            pass
        if seed is not None:
            torch.set_rng_state(seed)
        return None

    def _operands(self, leaves: list[Any], values: Sequence[Any], walk: Walk) -> list[Any]:
        like, inputs = leaves[0], leaves[: self._inputs]
        for i in self._truths:  # with any other dtype the step may mean something else
            is_truth = type(inputs[i]) is Tensor and inputs[i].dtype == torch.bool
            inputs[i] = inputs[i].to(like.dtype) if is_truth else ()
        params, per_row = arguments_of(self._recipe, values, walk)
        drawn = noise.settle(noise.reserve(self._recipe.draws, like, walk), walk, True)
        return [*inputs, *per_row, *drawn, *leaves[self._inputs :], *params]
