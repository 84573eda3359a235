"""The step of a cell that a user wrote.

Such a step can change in any way between calls, so it is looked at once per unroll, through Dynamo:
its guards say whether the last graph still holds, and the graph's arguments are the tensors that
the step reads now. Whatever cannot be captured or traced runs as a plain loop, with one warning.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.parameter import is_lazy

from rnncells.backends import choice, recording
from rnncells.backends.scan import feature_rows, is_autocast, obstacle, warn_of_slow_loop
from rnncells.backends.walk import Walk, is_observed
from rnncells.cells import noise
from rnncells.cells.probe import Probed, Recipe, marked_call, probe
from rnncells.cells.reading import unwatched
from rnncells.cells.step import Step, StepCallable, Tensors, plain
from rnncells.compat import dynamo
from rnncells.compat.probes import constant
from rnncells.compat.trees import tree_flatten, tree_leaves, tree_structure, tree_unflatten
from rnncells.compiler import evaluate, stored
from rnncells.compiler.graph import Unfusable
from rnncells.compiler.plan import CACHE_SIZE
from rnncells.compiler.strided import part_of
from rnncells.compiler.trace import Shapes
from rnncells.compiler.tracer import Draw, as_matrix

# By cell, or by a function's code: Dynamo's refusals, its own graphs, and the warnings given.
_refusals: weakref.WeakKeyDictionary[Any, dict[Any, str]] = weakref.WeakKeyDictionary()
_own: weakref.WeakKeyDictionary[Any, dict[Any, dynamo.Guarded]] = weakref.WeakKeyDictionary()
_warnings: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
_fused: weakref.WeakSet[Any] = weakref.WeakSet()  # the cells for which a trace has been made


def capture(function: StepCallable, x: Any, state: Any, walk: Walk) -> Step:
    """``function(x, state)`` as a step for this walk; warns if it has to be a plain one."""
    step = attempt(function, x, state, walk)
    return plain(function, x, state, warn(function, step)) if isinstance(step, str) else step


def attempt(function: StepCallable, x: Any, state: Any, walk: Walk) -> Step | str:
    """The step, or what in the function keeps it from being fused."""
    xs, hs = tree_leaves(x), tree_leaves(state)
    leaves = xs + hs
    if not all(isinstance(leaf, Tensor) and leaf.dim() for leaf in leaves):
        raise TypeError("inputs and states must be tensors with a batch axis")
    in_graph, exported = torch.compiler.is_dynamo_compiling(), recording.is_exported(leaves[0])
    if reason := choice.transform_in_use() or (None if in_graph or exported else _outside_reason()):
        return plain(function, x, state, reason)
    if reason := obstacle(xs, hs):
        return reason
    if dynamo.has_global_hooks():
        return "a hook is registered for all modules"
    if in_graph:
        return _in_graph(function, x, state, walk)
    try:
        return (_exported if exported else _eagerly)(function, x, state, walk)
    except Unfusable as refusal:
        return str(refusal)


def known_output(cell: torch.nn.Module, x: Any, state: Any) -> Any:
    """Zeros like the output of a cell that has been fused and still is, without a call; or None."""
    if torch.compiler.is_dynamo_compiling() or is_observed() or cell not in _fused:
        return None
    like = tree_leaves(x)[0]
    with unwatched():
        step = "" if is_autocast(like) else attempt(cell, x, state, Walk(0, like.shape[0]))
    if isinstance(step, str) or step.refusal:
        _fused.discard(cell)
        return None
    return step.assemble([like.new_zeros(like.shape[0], *shape) for shape in step.equations[2]])


def _outside_reason() -> str | None:
    """Why this call takes the plain loop, through no fault of the step's."""
    if choice.setting.name == "reference":
        return "the reference back end was asked for"
    if is_observed():
        return "a tracer other than Dynamo is recording"
    return None


def warn(function: StepCallable, reason: str) -> str:
    """Says, once for each cell and reason, that the step is slow. Returns the reason."""
    if torch.compiler.is_dynamo_compiling():
        warn_of_slow_loop(reason, choice.setting.name)
    elif choice.setting.name == "auto":
        given = _warnings.setdefault(_owner(function), set())
        if reason not in given:
            given.add(reason)
            warn_of_slow_loop(reason, "auto")
    return reason


def _owner(function: Any) -> Any:
    """What stays the same from call to call, though a closure is made anew each time."""
    while not isinstance(function, torch.nn.Module) and hasattr(function, "func"):  # a partial
        function = function.func
    if isinstance(function, torch.nn.Module):
        return function
    return getattr(function, "__code__", type(function))


@dataclasses.dataclass
class _Live:
    """What each result of a probe's graph is, in place of a tensor."""

    probed: Probed
    values: Sequence[Any]  # of its prologue
    known: dict[Any, tuple[Recipe, Any]]  # with the output's structure; a quick look-up


def _backend(module: fx.GraphModule, examples: Any) -> Callable[..., Any]:
    probed = Probed(module)
    prologue = fx.GraphModule(module, probed.prologue).forward
    count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    known: dict[Any, tuple[Recipe, Any]] = {}
    return lambda *args: [_Live(probed, prologue(*args), known)] * count


@functools.lru_cache(CACHE_SIZE)
def _guarded(kind: Any, signature: Any) -> dynamo.Guarded:
    return dynamo.Guarded(probe, _backend)


@functools.lru_cache(32)
def _samples(signature: Any, batch: int) -> Any:
    """Stand-ins for the input and state, so that strides and aliasing cause no new graph."""
    spec, device, examples = signature
    with torch.inference_mode(False):
        leaves = [
            torch.empty(batch, *shape, dtype=dtype, device=device) for shape, dtype in examples
        ]
    for leaf in leaves:
        torch._dynamo.maybe_mark_dynamic(leaf, 0)
    return tree_unflatten(leaves, spec)


@dynamo.untraced  # after a graph break, Dynamo would compile its helpers one by one
def _eagerly(function: StepCallable, x: Any, state: Any, walk: Walk) -> Step:
    leaves, spec = tree_flatten((x, state))
    _check_batch(leaves, walk)
    signature = (spec, leaves[0].device, tuple([(h.shape[1:], h.dtype) for h in leaves]))
    owner = _owner(function)
    kind: Any = type(owner) if isinstance(owner, torch.nn.Module) else owner
    guarded = _guarded(kind, signature)
    args = (function, *_samples(signature, walk.batch or 2))
    found = guarded.cached(*args)
    if not found and guarded.is_full and kind is not owner:  # other instances have used it up
        guarded = _own.setdefault(owner, {}).get(signature) or dynamo.Guarded(probe, _backend)
        _own[owner][signature], found = guarded, guarded.cached(*args)
    if not found and isinstance(owner, torch.nn.Module) and any(map(is_lazy, owner.parameters())):
        return plain(function, x, state, "its lazy modules get their sizes from this first call")
    token, output = found or _compile(guarded, owner, signature, args)
    probed, values = token.probed, token.values
    found_values = [(v.shape, v.dtype) if hasattr(v, "dtype") else repr(v) for v in values]
    key = (walk.batch, *found_values)  # the graph's guards cover all else
    if key not in token.known:
        count, samples = len(tree_leaves(x)), tree_leaves(args[1:])
        recipe = probed.recipe(values, samples[:count], samples[count:])
        token.known[key] = recipe, tree_structure(output)
    recipe, output_spec = token.known[key]
    _fused.add(owner)
    return _assemble(recipe, values, leaves[0], output_spec, walk)


def _check_batch(leaves: Tensors, walk: Walk) -> None:
    if any(leaf.shape[0] != walk.batch for leaf in leaves):
        raise Unfusable("a state does not have the batch as its first axis")


def _exported(function: StepCallable, x: Any, state: Any, walk: Walk) -> Step:
    """Under non-strict ``torch.export``. Only the step's prologue enters the exported graph."""
    leaves = tree_leaves((x, state))
    _check_batch(leaves, walk)
    module, args, (_, output) = recording.record(lambda: marked_call(function, x, state))
    with recording.unseen():
        probed = Probed(module)
        recipe = probed.general_recipe()
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # the prologue may switch it
        values = fx.GraphModule(module, probed.prologue).forward(*args)
    return _assemble(recipe, values, leaves[0], tree_structure(output), walk)


def _compile(guarded: dynamo.Guarded, owner: Any, signature: Any, args: Any) -> Any:
    """A refusal takes 0.1 s, so it is remembered until the modules, modes or hooks change."""
    modules = owner.modules() if isinstance(owner, torch.nn.Module) else ()
    key = (signature, *((type(m), m.training, dynamo.has_hooks(m)) for m in modules))
    refused = _refusals.setdefault(owner, {})
    if key in refused and choice.setting.name == "auto":
        raise Unfusable(refused[key])
    try:
        return guarded.compile(*args)
    except dynamo.CannotCapture as reason:
        refused[key] = str(reason)
        raise Unfusable(reason) from None


def _in_graph(function: StepCallable, x: Any, state: Any, walk: Walk) -> Step | str:
    """Under ``torch.compile``, where the model's own guards watch over the step."""
    from torch._dynamo.comptime import comptime

    seen = dynamo.rehearse(lambda: probe(function, x, state))
    if seen is None:  # the graph broke
        return "Dynamo cannot capture it"
    spec = tree_structure(seen[1])
    values: list[Tensor] = []  # the callback fills it
    del seen
    comptime(_replace_rehearsal)
    recipe = _take_recipe()
    if isinstance(recipe, str):
        return recipe
    return _assemble(Recipe(*recipe), values, tree_leaves(x)[0], spec, walk)


_recipes: list[Any] = []  # from the callback to the call after it; Dynamo traces under a lock


def _replace_rehearsal(context: Any) -> None:
    """Puts the step's prologue in Dynamo's graph, in place of the step."""
    module, args = dynamo.take_rehearsal()
    probed = Probed(module)
    try:
        recipe = probed.recipe(*probed.examples())
    except Unfusable as reason:
        _recipes.append(str(reason))
        return
    nodes = dynamo.append_graph(probed.prologue, args)
    used = recipe.params + recipe.per_row
    dynamo.hand_over(context, "values", [nodes[i] for i in used])
    numbers = tuple(range(len(used)))
    params, per_row = numbers[: len(recipe.params)], numbers[len(recipe.params) :]
    _recipes.append((*recipe[:2], params, per_row, *(tuple(map(tuple, x)) for x in recipe[4:])))


@constant
def _take_recipe() -> Any:
    return _recipes.pop()


def _assemble(recipe: Recipe, values: Sequence[Any], x: Tensor, spec: Any, walk: Walk) -> Step:
    mixed = is_autocast(x)

    def fit(value: Tensor) -> Tensor:
        fits = value.dtype == x.dtype or (mixed and is_autocast(value))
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
        functools.partial(tree_unflatten, treespec=spec),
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
