"""Builds one step from several, so that a tree of cells runs as a single loop.

Composed equations are nested tuples of module-level functions and constants. So they are hashable,
which is what traces are cached on, and Dynamo takes them for constants.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rnncells.capture.step import Step
from rnncells.cells.equations import Results, Tensors
from rnncells.compat.trees import tree_flatten, tree_unflatten
from rnncells.compiler.tracing.trace import Equations
from rnncells.runtime.dtypes import Dtypes

# The refusal of a step that would have none but for a convolution; ``stepwise.run`` takes it.
CONVOLUTION = "it holds a convolution"


def call(equations: Equations, params: Tensors, inputs: Tensors, states: Tensors) -> Results:
    return equations[0](*equations[1:], params, inputs, states)


def identity(params: Tensors, inputs: Tensors, states: Tensors) -> Results:
    return inputs, states


def split_off(inputs: Tensors, count: int) -> tuple[Tensors, Tensors]:
    """All but the last ``count``, and those."""
    return inputs[: len(inputs) - count], inputs[len(inputs) - count :]


def assembler(like: Any) -> Callable[[Tensors], Any]:
    """Arranges leaves as those of ``like`` are."""
    return functools.partial(_assemble, tree_flatten(like)[1])


def _assemble(spec: Any, leaves: Tensors) -> Any:
    return tree_unflatten(list(leaves), spec)


def chain(links: Sequence[tuple[Step, int]]) -> Step:
    """Each step feeds the next; beside it stands the number of leaves in its state."""
    if len(links) == 1:
        return links[0][0]
    steps = [step for step, _ in links]
    parts = tuple((s.equations, len(s.params), len(s.extras), count) for s, count in links)
    refusals = [step.refusal for step in steps if step.refusal not in (None, CONVOLUTION)]
    refusals += [step.refusal for step in steps if step.refusal == CONVOLUTION]
    return Step(
        (_chain, parts),
        [param for step in steps for param in step.params],
        [extra for step in steps for extra in step.extras],
        steps[-1].assemble,
        refusals[0] if refusals else None,
        _chained([step.dtypes for step in steps]),
    )


def _chained(links: Sequence[Any]) -> Dtypes | None:
    if any([link is None for link in links]):  # noqa: C419  Dynamo follows lists best
        return None
    narrow = [link.products for link in links if link.products != torch.float32]
    states = tuple([dtype for link in links for dtype in link.states])
    return Dtypes(narrow[0] if narrow else torch.float32, links[-1].outputs, states)


def _chain(parts: tuple[Any, ...], params: Tensors, inputs: Tensors, states: Tensors) -> Results:
    xs, extras = split_off(inputs, sum(part[2] for part in parts))
    updates: list[Any] = []
    for equations, p, e, s in parts:
        xs, new = call(equations, params[:p], [*xs, *extras[:e]], states[:s])
        params, extras, states = params[p:], extras[e:], states[s:]
        updates += new
    return xs, updates


def wrap(step: Step, function: Any, *options: Any, extras: Tensors = ()) -> Step:
    """The step ``function(step.equations, *options, ...)``, with ``extras`` after its own."""
    equations = (function, step.equations, *options)
    return step._replace(equations=equations, extras=[*step.extras, *extras])
