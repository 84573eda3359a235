"""Looks at one call of a user's step without running it, eagerly or under ``torch.compile``.

In an eager call the step has graphs and guards of its own. Under ``torch.compile`` it is traced
inside the model's graph, so that the model's guards watch over it, and is then taken out again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.precision import is_autocast
from rnncells.capture import choice, graphs, reasons
from rnncells.capture.choice import Edges
from rnncells.capture.export import exported
from rnncells.capture.probe import Probed, Recipe, Seen, probe
from rnncells.compat import dynamo, guarded, hooks
from rnncells.compat.probes import constant
from rnncells.compat.trees import (
    arranged_like,
    outline,
    tree_leaves,
    tree_structure,
)
from rnncells.compiler.ir.graph import Unfusable
from rnncells.runtime import recording
from rnncells.runtime.plain import StepCallable
from rnncells.runtime.routing import is_for_engine


def look(function: StepCallable, x: Any, state: Any, aim: str) -> Seen | str:
    """What the ``aim``, one of those in choice.py, asks for; or why Dynamo cannot tell."""
    if hooks.has_global_hooks():
        return reasons.for_global_hooks()
    if torch.compiler.is_dynamo_compiling():
        return dynamo.obstacle() or _in_graph(function, x, state, aim)
    return _outside_graph(function, x, state, aim)


@dynamo.untraced  # after a graph break, Dynamo would compile its helpers one by one
def _outside_graph(function: StepCallable, x: Any, state: Any, aim: str) -> Seen | str:
    try:
        is_exported = recording.is_exported(tree_leaves(x)[0])
        return (exported if is_exported else _eagerly)(function, x, state, aim)
    except (graphs.NotReady, recording.SideEffects):
        raise
    except Unfusable as refusal:
        return str(refusal)


def sampled(x: Any, state: Any) -> tuple[Any, Any]:
    """A key for the input and state, and fresh tensors like them to trace with.

    Dynamo would make a new graph for the real ones whenever their strides or aliases changed.
    """
    leaves: list[Tensor] = []
    structure = outline((x, state), leaves)
    examples = tuple([(h.shape[1:], h.dtype, h.device) for h in leaves])
    signature = (structure, examples, is_autocast(leaves[0]))
    batches = tuple([h.shape[0] or (0 if leaves[0].shape[0] else 2) for h in leaves])
    return signature, arranged_like((x, state), _samples(examples, batches))


@functools.lru_cache(32)
def _samples(examples: Any, batches: tuple[int, ...]) -> list[Tensor]:
    with torch.inference_mode(False):
        leaves = [
            torch.empty(batch, *shape, dtype=dtype, device=device)
            for batch, (shape, dtype, device) in zip(batches, examples, strict=True)
        ]
    for leaf in leaves:
        guarded.may_vary(leaf, 0)
    return leaves


def _eagerly(function: StepCallable, x: Any, state: Any, aim: str) -> Seen:
    if reason := dynamo.obstacle():
        raise Unfusable(reason)
    signature, samples = sampled(x, state)
    if aim == choice.SHAPES:
        return _shapes_of(graphs.find(function, signature, samples))
    traced = functools.partial(_traced, samples, aim)
    return traced(graphs.find(function, signature, samples, traced))


def despite_effects(function: StepCallable, x: Any, state: Any) -> Seen | None:
    found = None if dynamo.obstacle() else graphs.find_despite_effects(function, *sampled(x, state))
    try:
        return found and _shapes_of(found)
    except Unfusable:
        return None


def tensors_read(function: StepCallable, x: Any, state: Any) -> list[Tensor]:
    """All that a step reads besides its input and state, once an eager call has captured it."""
    args = graphs.find(function, *sampled(x, state))[0].args
    return [arg for arg in args if isinstance(arg, Tensor)]


def _shapes_of(found: tuple[graphs.Captured, Any]) -> Seen:
    call, output = found
    return Seen(tree_structure(output), call.probed.outputs(call.probed.sizes_for(call.args)))


def _traced(samples: Any, aim: str, found: tuple[graphs.Captured, Any]) -> Seen:
    call, output = found
    if call.probed.refusal and aim == choice.WHOLE:
        raise Unfusable(call.probed.refusal)
    values, (xs, hs) = call.values, map(tree_leaves, samples)
    found_values = [(v.shape, v.dtype) if hasattr(v, "dtype") else repr(v) for v in values]
    batches = [x.shape[0] for x in (*xs, *hs)]
    key = (aim, is_for_engine(xs[0]), *batches, *found_values)  # the graph's guards cover all else

    def trace(probed: Probed, reads: Sequence[int]) -> Recipe:
        size = call.probed.sizes_for(call.args)
        inputs = xs if probed is call.probed else [_real(x, size) for x in probed.examples()[1]]
        return probed.recipe([values[i] for i in reads], inputs, hs)

    if key not in call.known:
        try:
            with guarded.while_nothing_compiles():
                recipe, edges = choice.choose(call.probed, trace, aim, True)
            call.known[key] = tree_structure(output), recipe, edges
        except Unfusable as reason:
            call.known[key] = str(reason)
    if isinstance(call.known[key], str):
        raise Unfusable(call.known[key])
    spec, recipe, edges = call.known[key]
    return Seen(spec, (), recipe, values, edges, (call, samples))


def _real(example: Tensor, size: Callable[[Any], int]) -> Tensor:
    shape = [n if isinstance(n, int) else size(n) for n in example.shape]
    return torch.empty(shape, dtype=example.dtype, device=example.device)


def _in_graph(function: StepCallable, x: Any, state: Any, aim: str) -> Seen | str:
    seen = dynamo.rehearse(lambda: probe(function, x, state))
    if seen is None:  # the graph broke, so this runs eagerly
        return _outside_graph(function, x, state, aim)
    spec = tree_structure(seen[1])
    del seen
    found = _replace_rehearsal(aim)
    if isinstance(found, str):
        return found
    if aim == choice.SHAPES:
        return Seen(spec, found)
    (recipe, edges), values = found, dynamo.receive()
    return Seen(spec, (), Recipe(*recipe), values, edges and Edges(values[-2], values[-1], *edges))


@constant
def _replace_rehearsal(aim: str) -> Any:
    """Takes the step out of Dynamo's graph; with a recipe, puts its prologue there instead."""
    module, args = dynamo.take_rehearsal()
    probed = Probed(module)
    try:
        if aim == choice.SHAPES:
            return probed.outputs(int)
        recipe, edges = choice.choose(probed, lambda p, _: p.recipe(*p.examples()), aim, False)
    except Unfusable as reason:
        return str(reason)
    used = recipe.params + (edges.fixed if edges else ())
    dynamo.append_graph(probed.prologue, args, used, edges[:2] if edges else ())
    numbers, count = tuple(range(len(used))), len(recipe.params)
    draws, parts = (tuple(map(tuple, x)) for x in (recipe.draws, recipe.parts))
    recipe = recipe._replace(params=numbers[:count], draws=draws, parts=parts)  # type: ignore[arg-type]
    return tuple(recipe), edges and (numbers[count:], *edges[3:])
