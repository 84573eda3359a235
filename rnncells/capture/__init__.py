"""Turns a step that a user wrote into a prologue for PyTorch and a graph for the kernels.

Such a step can change in any way between calls, so it is looked at once per unroll, through Dynamo:
its guards say whether the last graph still holds, and the graph's arguments are the tensors that
the step reads now. Dynamo runs none of the user's code. Whatever cannot be captured or traced runs
as a plain loop, with one warning.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.precision import is_autocast, precise
from rnncells.backends.walk import Walk
from rnncells.capture import graphs, noise, reasons, refusals
from rnncells.capture.carrying import Carrier
from rnncells.capture.choice import BEST, SHAPES, WHOLE
from rnncells.capture.coding import Coding, encoded
from rnncells.capture.edges import Around
from rnncells.capture.export import Resumed
from rnncells.capture.looking import despite_effects, look
from rnncells.capture.probe import Recipe, Seen
from rnncells.capture.step import ROWS_MEET, Step, arguments_of, plain_step
from rnncells.compat import dynamo
from rnncells.compat.modes import is_observed, transform_in_use
from rnncells.compat.probes import constant, lacking
from rnncells.compat.trees import replaced, tree_flatten, tree_leaves, tree_unflatten
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.graph import Unfusable, ancestors
from rnncells.compiler.tracing.trace import stored_step
from rnncells.runtime import recording, routing
from rnncells.runtime.admission import card
from rnncells.runtime.dtypes import Dtypes, first_float
from rnncells.runtime.plain import StepCallable
from rnncells.runtime.routing import warn_of_slow_loop
from rnncells.runtime.setting import setting
from rnncells.runtime.states import has_gaps

# By cell, or by a function's code.
_warnings: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def capture(function: StepCallable, x: Any, state: Any, walk: Walk) -> Step:
    """``function(x, state)`` as a step for this walk; warns if it has to be a plain one."""
    record = refusals.on(function, x)
    step = record.recall() or record.note(attempt(function, x, state, walk))
    return unfused(step, function, x, state, walk) if isinstance(step, str) else step


def _whole(function: StepCallable, x: Any, state: Any, walk: Walk) -> Step:
    step = attempt(function, x, state, walk, WHOLE)
    return plain_step(function, x, state, warn(function, step)) if isinstance(step, str) else step


def unfused(reason: str, function: StepCallable, x: Any, state: Any, walk: Walk) -> Step:
    """The plain step. One that may yet fuse, once it has taken a few steps, warns only if not."""
    if not may_carry(reason, walk):
        return plain_step(for_walk(function, x, state, walk), x, state, warn(function, reason))
    carrier = Carrier(function, walk, reason, attempt, warn)
    return replaced(plain_step(function, x, state, reason), outer=carrier)


def may_carry(reason: str, walk: Walk) -> bool:
    """Whether the step's fault may be only that it keeps tensors on its modules."""
    is_eager = (
        dynamo.may_break_graph() if torch.compiler.is_dynamo_compiling() else not is_observed()
    )
    return reasons.is_for_change(reason) and is_eager and walk.steps > 0 and walk.batch > 0


def attempt(function: StepCallable, x: Any, state: Any, walk: Walk, aim: str = BEST) -> Step | str:
    """The step, or what in the function keeps it from being fused."""
    xs, hs = tree_leaves(x), tree_leaves(state)
    if not all(isinstance(leaf, Tensor) and leaf.dim() for leaf in xs + hs):
        raise TypeError("inputs and states must be tensors with a batch axis")
    if reason := _outside_reason(xs[0]) or _no_kernel(xs[0]):  # no fault of the step: no warning
        return plain_step(for_walk(function, x, state, walk), x, state, reason)
    if reason := reasons.for_tensors(x, state):
        return reason
    like = first_float(xs + hs)
    try:
        seen = look(function, x, state, aim)
        if isinstance(seen, str):
            return seen
        dtypes = _dtypes(function, x, state, seen.recipe, walk, aim) if is_autocast(like) else None
    except graphs.NotReady as delay:
        return plain_step(for_walk(function, x, state, walk), x, state, str(delay))
    except recording.SideEffects as effects:
        return plain_step(Resumed(function, effects), x, state, warn(function, str(effects)))
    if reason := _no_kernel_for(seen.recipe, like):
        return reason
    if seen.recipe.is_one_row and (walk.lengths is not None or walk.batch_sizes is not None):
        return ROWS_MEET
    if seen.recipe.is_one_row and (walk.batch == 0 or any([h.numel() == 0 for h in hs])):  # noqa: C419
        return "a tensor is empty"
    if isinstance(dtypes, str):
        return dtypes
    step = _assemble(function, seen, like, walk, dtypes)
    return step if seen.edges is None else _with_edges(step, seen, x, state, walk)


def _with_edges(step: Step, seen: Seen, x: Any, state: Any, walk: Walk) -> Step:
    function: Any = step.function
    if walk.steps == 0 or walk.batch == 0:  # the edges have nothing to map over
        return plain_step(for_walk(function, x, state, walk), x, state, "it has no tokens")
    fixed = [seen.values[i] for i in seen.edges.fixed]
    whole = functools.partial(_whole, function, x, state, walk)
    return replaced(step, outer=Around(seen.edges, fixed, walk, whole))


def output_like(function: StepCallable, x: Any, state: Any) -> Any:
    """Zeros like the output of ``function(x, state)``, with no call. Raises ``Unfusable``."""
    seen = _peek(function, x, state, SHAPES)
    if isinstance(seen, str):
        raise Unfusable(seen)
    return _zeros(seen, x)


def initial_like(cell: Any, x: Any) -> Any:
    """Zeros like the cell's initial state, without calling it. Raises ``Unfusable``."""
    return output_like(functools.partial(_starting, cell), x, ())


def ignores_values(cell: Any, x: Any) -> bool:
    """Whether the cell's initial state is known not to be random, nor to read the values of x."""
    seen = _peek(functools.partial(_starting, cell), x, (), WHOLE)
    return not isinstance(seen, str) and _reads_only(
        seen.recipe.graph, len(tree_leaves(x)), len(seen.recipe.per_row) * seen.recipe.is_flat
    )


def _starting(cell: Any, x: Any, state: Any) -> tuple[Any, Any]:
    return cell.initial_state(x), state


@constant
def _reads_only(text: str, first: int, count: int) -> bool:
    """Whether the graph reads no input but the ``count`` from ``first`` on."""
    loads = [x for x in ancestors(stored.loads(text).outputs) if x.op == "load"]
    return all(first <= x.blocks[0].array < first + count for x in loads)


def for_walk(function: StepCallable, x: Any, state: Any, walk: Walk) -> StepCallable:
    """What a plain loop is to call. A loop of no steps gets a stand-in with the same output shape,
    since the user's own loop would not call the function.
    """
    if walk.steps != 0:
        return function
    seen = _peek(function, x, state, SHAPES)
    if isinstance(seen, str) and not (is_observed() or _obstacle(x, state)):
        seen = despite_effects(function, x, state) or seen
    if isinstance(seen, str):  # the shape cannot be found; guess that of the first state
        tensors = [h for h in tree_leaves((state, x)) if isinstance(h, Tensor) and h.dim()]
        y = tensors[0].new_zeros(walk.batch, *tensors[0].shape[1:])
    else:
        y = _zeros(seen, x)
    return lambda x, state: (y, state)


def warn(function: StepCallable, reason: str) -> str:
    """Says, once for each cell and reason, that the step is slow. Returns the reason."""
    if torch.compiler.is_dynamo_compiling():
        warn_of_slow_loop(reason, setting.name)
    elif setting.name == "auto" and not (transform_in_use() or lacking()):
        given = _warnings.setdefault(graphs.owner_of(function), set())
        if reason not in given:
            given.add(reason)
            warn_of_slow_loop(reasons.located(reason, function), "auto")
    return reason


def _outside_reason(x: Tensor) -> str | None:
    """Why no step at all can be captured now."""
    if reason := lacking() or transform_in_use():
        return reason
    if torch.compiler.is_dynamo_compiling() or recording.is_exported(x) or not is_observed():
        return None
    return "a tracer other than Dynamo is recording"


def _no_kernel(x: Tensor) -> str | None:
    """Why capturing the step would gain nothing."""
    if _needs_graph(x):
        return None
    if setting.name == "reference":
        return None if torch.compiler.is_dynamo_compiling() else "it was asked for"
    is_free = setting.name == "auto" and not x.is_meta
    return routing.absence_for_step(x.device) if is_free else None


def _no_kernel_for(recipe: Recipe, x: Tensor) -> str | None:
    """Why no back end on a card takes this step."""
    if recipe.is_flat or setting.name != "auto" or not card.holds(x) or _needs_graph(x):
        return None
    return routing.refusal_on_card(recipe.graph, x.device, precise(recipe.coded_as or x.dtype))


def _needs_graph(x: Tensor) -> bool:
    """An exported program, or one compiled with ``fullgraph=True``, needs the graph in any case."""
    is_compiled = torch.compiler.is_dynamo_compiling()
    return recording.is_exported(x) or (is_compiled and not dynamo.may_break_graph())


def _obstacle(x: Any, state: Any) -> str | None:
    leaves = tree_leaves((x, state))
    if has_gaps(state):
        return "a part of its initial state is known only in its first step"
    if not all(isinstance(leaf, Tensor) and leaf.dim() for leaf in leaves):
        return "a part of its state is not a tensor with a batch axis"
    return _outside_reason(leaves[0])


def _peek(function: StepCallable, x: Any, state: Any, aim: str) -> Seen | str:
    """``look`` even if no kernel will run, for the shapes that a wrapper needs in advance."""
    try:
        return _obstacle(x, state) or look(function, x, state, aim)
    except graphs.NotReady as reason:
        return str(reason)
    except recording.SideEffects as effects:
        raise effects.error() from None


def _zeros(seen: Seen, x: Any) -> Any:
    batch, leaves = tree_leaves(x)[0].shape[0], []
    for shape, dtype, device in seen.outputs:
        sizes = [batch if size is None else size for size in shape]
        leaves.append(torch.zeros(sizes, dtype=dtype, device=device))
    return tree_unflatten(leaves, seen.spec)


def _dtypes(
    function: StepCallable, x: Any, state: Any, first: Recipe, walk: Walk, aim: str
) -> Dtypes | str:
    """The dtypes of the plain loop under autocast.

    Its first steps may change a state's dtype, so the step is followed until they settle.
    """
    leaves, spec = tree_flatten(state)
    given, recipe, outputs = tuple([h.dtype for h in leaves]), first, first.output_dtypes
    for step in range(1, len(leaves) + 3):
        if recipe.state_dtypes == given or walk.steps <= step:
            narrow = torch.get_autocast_dtype(tree_leaves(x)[0].device.type)
            products = narrow if first.rounds_products else torch.float32
            return Dtypes(products, outputs, given if walk.steps == 0 else recipe.state_dtypes)
        given = recipe.state_dtypes
        recast = [h.to(dtype) for h, dtype in zip(leaves, given, strict=True)]
        seen = look(function, x, tree_unflatten(recast, spec), aim)
        if isinstance(seen, str):
            return seen
        recipe = seen.recipe
        if recipe.graph != first.graph:
            break
        pairs = zip(outputs, recipe.output_dtypes, strict=True)
        outputs = tuple([a if a == b else torch.float32 for a, b in pairs])
    return "what it does depends on the dtype of its state, which autocast changes"


def _assemble(
    function: StepCallable, seen: Seen, x: Tensor, walk: Walk, dtypes: Dtypes | None
) -> Step:
    recipe, values, coding = seen.recipe, seen.values, None
    if recipe.coded_as is not None:
        results = dtypes[1:] if dtypes else (recipe.output_dtypes, recipe.state_dtypes)
        coding = Coding(precise(recipe.coded_as), results[0], results[1], recipe.is_one_row)
        x, walk = x.new_empty(0, dtype=coding.dtype), coding.walk(walk)
        if dtypes is not None:
            dtypes = Dtypes(x.dtype, (x.dtype,) * len(results[0]), (x.dtype,) * len(results[1]))

    def fit(value: Tensor) -> Tensor:
        value = encoded(value, x.dtype) if coding else value
        if dtypes is not None and not is_autocast(value):
            return value.to(x.device, torch.float32)
        fits = dtypes is not None or value.dtype == x.dtype
        return value if fits and value.device == x.device else value.to(x)

    params, per_row = arguments_of(recipe, values, walk, fit)
    return Step(
        (stored_step, recipe.graph, recipe.output_shapes),
        params,
        [*per_row, *noise.reserve(recipe.draws, x, walk)],
        functools.partial(tree_unflatten, treespec=seen.spec),
        None,
        dtypes,
        coding,
        function,
        None,
        seen.origin and seen,
    )
