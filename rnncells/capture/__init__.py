"""The step of a cell that a user wrote.

Such a step can change in any way between calls, so it is looked at once per unroll, through Dynamo:
its guards say whether the last graph still holds, and the graph's arguments are the tensors that
the step reads now. Dynamo runs none of the user's code. Whatever cannot be captured or traced runs
as a plain loop, with one warning.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from rnncells.backends.precision import is_autocast
from rnncells.backends.walk import Walk
from rnncells.capture import graphs, noise, reasons, verdicts
from rnncells.capture.probe import Like, Probed, Recipe, marked_call, probe
from rnncells.capture.step import Step, plain
from rnncells.compat import dispatch, dynamo, guarded, hooks
from rnncells.compat.modes import is_observed
from rnncells.compat.probes import constant, lacking
from rnncells.compat.trees import tree_flatten, tree_leaves, tree_structure, tree_unflatten
from rnncells.compiler.ir import evaluate, stored
from rnncells.compiler.ir.graph import Unfusable, ancestors
from rnncells.compiler.tracing.strided import part_of
from rnncells.compiler.tracing.trace import Shapes, Tensors
from rnncells.compiler.tracing.tracer import Draw, as_matrix
from rnncells.runtime import recording, routing
from rnncells.runtime.dtypes import Dtypes
from rnncells.runtime.entrance import feature_rows, obstacle, warn_of_slow_loop
from rnncells.runtime.reference import StepCallable
from rnncells.runtime.states import has_gaps

# By cell, or by a function's code.
_warnings: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


class _Seen(NamedTuple):
    """What a look at one call of a step has shown."""

    spec: Any  # of the output
    outputs: Sequence[Like] = ()  # if no recipe was asked for
    recipe: Any = None
    values: Sequence[Any] = ()  # the results of the prologue


def capture(function: StepCallable, x: Any, state: Any, walk: Walk) -> Step:
    """``function(x, state)`` as a step for this walk; warns if it has to be a plain one."""
    verdict = verdicts.on(function, x)
    step = verdict.recall() or verdict.note(attempt(function, x, state, walk))
    if not isinstance(step, str):
        return step
    return plain(for_walk(function, x, state, walk), x, state, warn(function, step))


def attempt(function: StepCallable, x: Any, state: Any, walk: Walk) -> Step | str:
    """The step, or what in the function keeps it from being fused."""
    xs, hs = tree_leaves(x), tree_leaves(state)
    if not all(isinstance(leaf, Tensor) and leaf.dim() for leaf in xs + hs):
        raise TypeError("inputs and states must be tensors with a batch axis")
    if reason := _outside_reason(xs[0]) or _no_kernel(xs[0]):  # no fault of the step: no warning
        return plain(for_walk(function, x, state, walk), x, state, reason)
    if reason := obstacle(xs, hs):
        return reasons.for_tensors(x, state, reason)
    if any(leaf.shape[0] != walk.batch for leaf in hs):
        return "a state does not have the batch as its first axis"
    try:
        seen = _look(function, x, state, True)
        if isinstance(seen, str):
            return seen
        dtypes = _dtypes(function, x, state, seen.recipe, walk) if is_autocast(xs[0]) else None
    except graphs.NotReady as reason:
        return plain(for_walk(function, x, state, walk), x, state, str(reason))
    except recording.SideEffects as effects:
        return plain(_Resumed(function, effects), x, state, warn(function, str(effects)))
    return dtypes if isinstance(dtypes, str) else _assemble(seen, xs[0], walk, dtypes)


def output_like(function: StepCallable, x: Any, state: Any) -> Any:
    """Zeros like the output of ``function(x, state)``, with no call. Raises ``Unfusable``."""
    seen = _peek(function, x, state, False)
    if isinstance(seen, str):
        raise Unfusable(seen)
    return _zeros(seen, x)


def initial_like(cell: Any, x: Any) -> Any:
    """``output_like`` for the cell's initial state."""
    return output_like(functools.partial(_starting, cell), x, ())


def ignores_values(cell: Any, x: Any) -> bool:
    """Whether the cell's initial state is known to depend on neither chance nor the values of x."""
    seen = _peek(functools.partial(_starting, cell), x, (), True)
    return not isinstance(seen, str) and _reads_only(
        seen.recipe.graph, len(tree_leaves(x)), len(seen.recipe.per_row)
    )


def _starting(cell: Any, x: Any, state: Any) -> tuple[Any, Any]:
    return cell.initial_state(x), state


@constant
def _reads_only(text: str, first: int, count: int) -> bool:
    """Whether the graph reads no input but the ``count`` from ``first`` on."""
    loads = [x for x in ancestors(stored.loads(text).outputs) if x.op == "load"]
    return all(first <= x.blocks[0].array < first + count for x in loads)


def for_walk(function: StepCallable, x: Any, state: Any, walk: Walk) -> StepCallable:
    """What a plain loop calls. With no steps that is a stand-in, which shows the output's shape."""
    if walk.steps != 0:
        return function
    seen = _peek(function, x, state, False)
    if isinstance(seen, str) and not (is_observed() or _obstacle(x, state)):
        seen = _despite_effects(function, x, state) or seen
    if isinstance(seen, str):  # only a call would tell, and most cells put out their first state
        tensors = [h for h in tree_leaves((state, x)) if isinstance(h, Tensor) and h.dim()]
        y = tensors[0].new_zeros(walk.batch, *tensors[0].shape[1:])
    else:
        y = _zeros(seen, x)
    return lambda x, state: (y, state)


def warn(function: StepCallable, reason: str) -> str:
    """Says, once for each cell and reason, that the step is slow. Returns the reason."""
    if torch.compiler.is_dynamo_compiling():
        warn_of_slow_loop(reason, routing.setting.name)
    elif routing.setting.name == "auto" and not (routing.transform_in_use() or lacking()):
        given = _warnings.setdefault(graphs.owner_of(function), set())
        if reason not in given:
            given.add(reason)
            warn_of_slow_loop(reasons.located(reason, function), "auto")
    return reason


def _outside_reason(x: Tensor) -> str | None:
    """Why no step at all can be captured now."""
    if reason := lacking() or routing.transform_in_use():
        return reason
    if torch.compiler.is_dynamo_compiling() or recording.is_exported(x) or not is_observed():
        return None
    return "a tracer other than Dynamo is recording"


def _no_kernel(x: Tensor) -> str | None:
    """Why a graph of the step would gain nothing. An unbroken or exported program needs one."""
    is_compiled = torch.compiler.is_dynamo_compiling()
    if recording.is_exported(x) or (is_compiled and not dynamo.may_break_graph()):
        return None
    if routing.setting.name == "reference":
        return None if is_compiled else "it was asked for"
    is_free = routing.setting.name == "auto" and not x.is_meta
    return routing.absence_for_step(x.device) if is_free else None


def _obstacle(x: Any, state: Any) -> str | None:
    leaves = tree_leaves((x, state))
    if has_gaps(state):
        return "a part of its initial state is known only in its first step"
    if not all(isinstance(leaf, Tensor) and leaf.dim() for leaf in leaves):
        return "a part of its state is not a tensor with a batch axis"
    return _outside_reason(leaves[0])


def _peek(function: StepCallable, x: Any, state: Any, to_fuse: bool) -> _Seen | str:
    """``_look`` on any back end, for what a wrapper has to know before the first step."""
    try:
        return _obstacle(x, state) or _look(function, x, state, to_fuse)
    except graphs.NotReady as reason:
        return str(reason)
    except recording.SideEffects as effects:
        raise effects.error() from None


def _look(function: StepCallable, x: Any, state: Any, to_fuse: bool) -> _Seen | str:
    """The recipe if ``to_fuse``, or else the outputs' shapes; or why they cannot be had."""
    if hooks.has_global_hooks():
        return reasons.for_global_hooks()
    if torch.compiler.is_dynamo_compiling():
        return dynamo.obstacle() or _in_graph(function, x, state, to_fuse)
    return _outside_graph(function, x, state, to_fuse)


@dynamo.untraced  # after a graph break, Dynamo would compile its helpers one by one
def _outside_graph(function: StepCallable, x: Any, state: Any, to_fuse: bool) -> _Seen | str:
    try:
        is_exported = recording.is_exported(tree_leaves(x)[0])
        return (_exported if is_exported else _eagerly)(function, x, state, to_fuse)
    except (graphs.NotReady, recording.SideEffects):
        raise
    except Unfusable as refusal:
        return str(refusal)


def _zeros(seen: _Seen, x: Any) -> Any:
    batch, leaves = tree_leaves(x)[0].shape[0], []
    for shape, dtype, device in seen.outputs:
        sizes = [batch if size is None else size for size in shape]
        leaves.append(torch.zeros(sizes, dtype=dtype, device=device))
    return tree_unflatten(leaves, seen.spec)


# Eager calls.


def _sampled(x: Any, state: Any) -> tuple[Any, Any]:
    """A signature, and stand-ins for the input and state: strides and aliases make no new graph."""
    leaves, spec = tree_flatten((x, state))
    batch = leaves[0].shape[0]
    examples = tuple([(h.shape[1:], h.dtype, h.device) for h in leaves])
    signature = (spec, examples, is_autocast(leaves[0]))
    return signature, _samples(
        signature, tuple([h.shape[0] or (0 if batch else 2) for h in leaves])
    )


@functools.lru_cache(32)
def _samples(signature: Any, batches: tuple[int, ...]) -> Any:
    spec, examples, _ = signature
    with torch.inference_mode(False):
        leaves = [
            torch.empty(batch, *shape, dtype=dtype, device=device)
            for batch, (shape, dtype, device) in zip(batches, examples, strict=True)
        ]
    for leaf in leaves:
        guarded.may_vary(leaf, 0)
    return tree_unflatten(leaves, spec)


def _eagerly(function: StepCallable, x: Any, state: Any, to_fuse: bool) -> _Seen:
    if reason := dynamo.obstacle():
        raise Unfusable(reason)
    signature, samples = _sampled(x, state)
    if not to_fuse:
        return _shapes_of(graphs.find(function, signature, samples))
    traced = functools.partial(_traced, samples)
    return traced(graphs.find(function, signature, samples, traced))


def _despite_effects(function: StepCallable, x: Any, state: Any) -> _Seen | None:
    found = (
        None if dynamo.obstacle() else graphs.find_despite_effects(function, *_sampled(x, state))
    )
    try:
        return found and _shapes_of(found)
    except Unfusable:
        return None


def _shapes_of(found: tuple[graphs.Call, Any]) -> _Seen:
    call, output = found
    return _Seen(tree_structure(output), call.probed.outputs(call.probed.sizes_for(call.args)))


def _traced(samples: Any, found: tuple[graphs.Call, Any]) -> _Seen:
    call, output = found
    if call.probed.refusal:
        raise Unfusable(call.probed.refusal)
    values, xs = call.values, tree_leaves(samples[0])
    found_values = [(v.shape, v.dtype) if hasattr(v, "dtype") else repr(v) for v in values]
    key = (xs[0].shape[0], *found_values)  # the graph's guards cover all else
    if key not in call.known:
        recipe = call.probed.recipe(values, xs, tree_leaves(samples[1]))
        call.known[key] = tree_structure(output), recipe
    spec, recipe = call.known[key]
    return _Seen(spec, (), recipe, values)


# Non-strict ``torch.export``. Only the step's prologue enters the exported graph.


def _exported(function: StepCallable, x: Any, state: Any, to_fuse: bool) -> _Seen:
    call = functools.partial(marked_call, function, x, state)
    module, args, (_, output) = recording.record(call, roots=[function])
    with dispatch.unseen():
        probed = Probed(module)
        if not to_fuse:
            return _Seen(tree_structure(output), probed.outputs(lambda size: size))
        recipe = probed.general_recipe()
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # the prologue may switch it
        values = fx.GraphModule(module, probed.prologue).forward(*args)
    return _Seen(tree_structure(output), (), recipe, values)


class _Resumed:
    """A step whose recorded call had side effects. That call is made the first of the loop."""

    def __init__(self, function: StepCallable, effects: recording.SideEffects) -> None:
        if effects.recording is None:
            raise effects.error() from None
        self.func, self._first = function, [effects.recording]

    def __call__(self, x: Any, state: Any) -> tuple[Any, Any]:
        if recording.thread.is_recording:
            raise Unfusable("it has side effects")
        if not self._first:
            return self.func(x, state)
        module, args, (_, output) = self._first.pop()
        with dispatch.unseen():
            probed = Probed(module)
        with torch.set_grad_enabled(torch.is_grad_enabled()):  # the graph may switch it
            ys, new = probed.replay(args, tree_leaves((x, state)))
        return tree_unflatten(ys, tree_structure(output)), tree_unflatten(
            new, tree_structure(state)
        )


# Under ``torch.compile``, where the model's own guards watch over the step.


def _in_graph(function: StepCallable, x: Any, state: Any, to_fuse: bool) -> _Seen | str:
    seen = dynamo.rehearse(lambda: probe(function, x, state))
    if seen is None:  # the graph broke, so this runs eagerly
        return _outside_graph(function, x, state, to_fuse)
    spec = tree_structure(seen[1])
    del seen
    found = _replace_rehearsal(to_fuse)
    if isinstance(found, str):
        return found
    return _Seen(spec, (), Recipe(*found), dynamo.receive()) if to_fuse else _Seen(spec, found)


@constant
def _replace_rehearsal(to_fuse: bool) -> Any:
    """Takes the step out of Dynamo's graph; if ``to_fuse``, puts its prologue there instead."""
    module, args = dynamo.take_rehearsal()
    probed = Probed(module)
    try:
        if not to_fuse:
            return probed.outputs(int)
        recipe = probed.recipe(*probed.examples())
    except Unfusable as reason:
        return str(reason)
    used = recipe.params + recipe.per_row
    dynamo.append_graph(probed.prologue, args, used)
    numbers = tuple(range(len(used)))
    params, per_row = numbers[: len(recipe.params)], numbers[len(recipe.params) :]
    draws, parts = (tuple(map(tuple, x)) for x in (recipe.draws, recipe.parts))
    return tuple(recipe._replace(params=params, per_row=per_row, draws=draws, parts=parts))  # type: ignore[arg-type]


def _dtypes(function: StepCallable, x: Any, state: Any, first: Recipe, walk: Walk) -> Dtypes | str:
    """Those of the plain loop under autocast, where the first steps may change a state's dtype."""
    leaves, spec = tree_flatten(state)
    given, recipe, outputs = tuple([h.dtype for h in leaves]), first, first.output_dtypes
    for step in range(1, len(leaves) + 3):
        if recipe.state_dtypes == given or walk.steps <= step:
            narrow = torch.get_autocast_dtype(tree_leaves(x)[0].device.type)
            products = narrow if first.rounds_products else torch.float32
            return Dtypes(products, outputs, given if walk.steps == 0 else recipe.state_dtypes)
        given = recipe.state_dtypes
        recast = [h.to(dtype) for h, dtype in zip(leaves, given, strict=True)]
        seen = _look(function, x, tree_unflatten(recast, spec), True)
        if isinstance(seen, str):
            return seen
        recipe = seen.recipe
        if recipe.graph != first.graph:
            break
        pairs = zip(outputs, recipe.output_dtypes, strict=True)
        outputs = tuple([a if a == b else torch.float32 for a, b in pairs])
    return "what it does depends on the dtype of its state, which autocast changes"


def _assemble(seen: _Seen, x: Tensor, walk: Walk, dtypes: Dtypes | None) -> Step:
    recipe, values = seen.recipe, seen.values

    def fit(value: Tensor) -> Tensor:
        if dtypes is not None and not is_autocast(value):
            return value.to(x.device, torch.float32)
        fits = dtypes is not None or value.dtype == x.dtype
        return value if fits and value.device == x.device else value.to(x)

    params = [fit(values[i]) for i in recipe.params]
    params = [as_matrix(p) for p in params]
    for param, *where in recipe.parts:  # a part may be of an earlier part
        params.append(part_of(params[param], *where))
    per_row = [fit(values[i]).expand(walk.steps, *values[i].shape) for i in recipe.per_row]
    per_row = [walk.time_major(extra) for extra in per_row]  # a transpose is its own inverse
    return Step(
        (_replay, recipe.graph, recipe.output_shapes, recipe.draws),
        params,
        [*per_row, *noise.reserve(recipe.draws, x, walk)],
        functools.partial(tree_unflatten, treespec=seen.spec),
        dtypes=dtypes,
    )


def _replay(
    graph: str,
    output_shapes: Shapes,
    draws: Sequence[Draw],
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
) -> tuple[Tensors, Tensors]:
    """The equations of a captured step, so that wrappers can compose it like a built-in one."""
    inputs = noise.on_time(draws, inputs)
    xs, hs = ([feature_rows(x, 1) for x in tensors] for tensors in (inputs, states))
    xs = [x.to(xs[0].dtype) if x.dtype == torch.bool else x for x in xs]
    outputs, updates = evaluate.step(stored.loads(graph), params, xs, hs)
    return (
        [y.reshape(y.shape[0], *shape) for y, shape in zip(outputs, output_shapes, strict=True)],
        [new.reshape(old.shape) for new, old in zip(updates, states, strict=True)],
    )
