"""Looks at one call of a user's step without running it, eagerly or under ``torch.compile``.

In an eager call the step has graphs and guards of its own. Under ``torch.compile`` it is traced
inside the model's graph, so that the model's guards watch over it, and is then taken out again.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from rnncells.backends.precision import is_autocast
from rnncells.capture import graphs, reasons
from rnncells.capture.export import exported
from rnncells.capture.probe import Probed, Recipe, Seen, probe
from rnncells.compat import dynamo, guarded, hooks
from rnncells.compat.probes import constant
from rnncells.compat.trees import tree_flatten, tree_leaves, tree_structure, tree_unflatten
from rnncells.compiler.ir.graph import Unfusable
from rnncells.runtime import recording
from rnncells.runtime.plain import StepCallable
from rnncells.runtime.routing import is_for_engine


def look(function: StepCallable, x: Any, state: Any, to_fuse: bool) -> Seen | str:
    """The step's recipe if ``to_fuse``, else its outputs' shapes; or why Dynamo cannot tell."""
    if hooks.has_global_hooks():
        return reasons.for_global_hooks()
    if torch.compiler.is_dynamo_compiling():
        return dynamo.obstacle() or _in_graph(function, x, state, to_fuse)
    return _outside_graph(function, x, state, to_fuse)


@dynamo.untraced  # after a graph break, Dynamo would compile its helpers one by one
def _outside_graph(function: StepCallable, x: Any, state: Any, to_fuse: bool) -> Seen | str:
    try:
        is_exported = recording.is_exported(tree_leaves(x)[0])
        return (exported if is_exported else _eagerly)(function, x, state, to_fuse)
    except (graphs.NotReady, recording.SideEffects):
        raise
    except Unfusable as refusal:
        return str(refusal)


def _sampled(x: Any, state: Any) -> tuple[Any, Any]:
    """A key for the input and state, and fresh tensors like them to trace with.

    Dynamo would make a new graph for the real ones whenever their strides or aliases changed.
    """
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


def _eagerly(function: StepCallable, x: Any, state: Any, to_fuse: bool) -> Seen:
    if reason := dynamo.obstacle():
        raise Unfusable(reason)
    signature, samples = _sampled(x, state)
    if not to_fuse:
        return _shapes_of(graphs.find(function, signature, samples))
    traced = functools.partial(_traced, samples)
    return traced(graphs.find(function, signature, samples, traced))


def despite_effects(function: StepCallable, x: Any, state: Any) -> Seen | None:
    found = (
        None if dynamo.obstacle() else graphs.find_despite_effects(function, *_sampled(x, state))
    )
    try:
        return found and _shapes_of(found)
    except Unfusable:
        return None


def _shapes_of(found: tuple[graphs.Captured, Any]) -> Seen:
    call, output = found
    return Seen(tree_structure(output), call.probed.outputs(call.probed.sizes_for(call.args)))


def _traced(samples: Any, found: tuple[graphs.Captured, Any]) -> Seen:
    call, output = found
    if call.probed.refusal:
        raise Unfusable(call.probed.refusal)
    values, xs = call.values, tree_leaves(samples[0])
    found_values = [(v.shape, v.dtype) if hasattr(v, "dtype") else repr(v) for v in values]
    leaves = tree_leaves(samples)
    key = (
        is_for_engine(xs[0]),
        *[x.shape[0] for x in leaves],
        *found_values,
    )  # the graph's guards cover all else
    if key not in call.known:
        recipe = call.probed.recipe(values, xs, tree_leaves(samples[1]))
        call.known[key] = tree_structure(output), recipe
    spec, recipe = call.known[key]
    return Seen(spec, (), recipe, values)


def _in_graph(function: StepCallable, x: Any, state: Any, to_fuse: bool) -> Seen | str:
    seen = dynamo.rehearse(lambda: probe(function, x, state))
    if seen is None:  # the graph broke, so this runs eagerly
        return _outside_graph(function, x, state, to_fuse)
    spec = tree_structure(seen[1])
    del seen
    found = _replace_rehearsal(to_fuse)
    if isinstance(found, str):
        return found
    return Seen(spec, (), Recipe(*found), dynamo.receive()) if to_fuse else Seen(spec, found)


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
    dynamo.append_graph(probed.prologue, args, recipe.params)
    params = tuple(range(len(recipe.params)))
    draws, parts = (tuple(map(tuple, x)) for x in (recipe.draws, recipe.parts))
    return tuple(recipe._replace(params=params, draws=draws, parts=parts))  # type: ignore[arg-type]
