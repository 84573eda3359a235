"""The plain PyTorch loop. It fixes the meaning of lengths and resets, and runs any step.

Without masks it does per step what a user's own loop does, and nothing more.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.walk import Walk, select
from rnncells.compat import dynamo
from rnncells.compat.trees import map_leaves, tree_flatten, tree_leaves, tree_map, tree_unflatten
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime import recording, rolled
from rnncells.runtime.masks import directed_resets
from rnncells.runtime.rows import Repeats, Resting, ZeroGradients, advanced, repeated
from rnncells.runtime.states import checked, has_gaps, map_pairs, settled

MOST_UNROLLED = 32  # steps; Inductor compiles each anew

# (this direction's parameters, inputs, states) -> (outputs, new states)
StepFunction = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
StepCallable = Callable[[Any, Any], tuple[Any, Any]]  # (x, state) -> (output, state), as trees


def over_lists(
    step: StepFunction,
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
    walk: Walk,
    resets: Tensor | None = None,
    fresh: Tensors | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Runs ``step`` in each direction; the arguments are as in ``entrance.Call``."""
    count, outputs, finals = len(params) // len(walk.reverse), [], []
    for d, reverse in enumerate(walk.reverse):
        own = functools.partial(_on_lists, step, params[d * count : (d + 1) * count])
        first, way = [h[d] for h in states], walk._replace(reverse=(reverse,))
        ys, last = over_trees(own, list(inputs), first, way, resets, fresh)
        outputs.append(ys)
        finals.append(last)
    axis = 2 if walk.batch_sizes is None else 1
    joined = [ys[0] if len(ys) == 1 else torch.cat(ys, axis) for ys in zip(*outputs, strict=True)]
    return joined, [torch.stack(h) for h in zip(*finals, strict=True)]


def _on_lists(step: StepFunction, params: Tensors, xs: Tensors, hs: Tensors) -> tuple[Any, Any]:
    ys, new = step(params, xs, hs)
    return list(ys), list(new)


def over_trees(
    step: StepCallable,
    inputs: Any,
    state: Any,
    walk: Walk,
    resets: Tensor | None = None,
    fresh: Any = None,
) -> tuple[Any, Any]:
    """Runs ``step`` in one direction, on trees of tensors. The first state may have gaps."""
    is_long = torch.compiler.is_dynamo_compiling() and not _is_short(walk.steps)
    run = _eagerly if is_long and dynamo.may_break_graph() else _loop
    return run(step, inputs, state, walk, resets, fresh)


def _is_short(steps: int) -> bool:
    """Whether a loop is worth compiling step by step, which holds for one T only."""
    return torch.fx.experimental.symbolic_shapes.has_static_value(steps) and steps <= MOST_UNROLLED


def _loop(
    step: StepCallable, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
) -> tuple[Any, Any]:
    like = inputs if isinstance(inputs, Tensor) else tree_leaves(inputs)[0]
    valid = walk.valid(like.device)
    if walk.batch_first or walk.batch_sizes is not None:
        inputs = map_leaves(walk.time_major, inputs)
    if walk.steps == 0:  # the step is then a stand-in, called only for its output's shape
        y, _ = step(map_leaves(lambda x: x.new_zeros(x.shape[1:]), inputs), state)
        return map_leaves(lambda y: walk.restore(y[None][:0]), y), _copied(state, settled(state))
    if resets is not None:
        step, inputs = with_resets(step, inputs, walk, resets, fresh, valid)
    if valid is None or not valid.numel():
        return _run(step, inputs, state, walk, like)
    outputs, final = _with_lengths(step, inputs, state, walk, valid, like)
    return map_leaves(lambda y: walk.restore(select(valid, y, None)), outputs), final


def _run(step: StepCallable, inputs: Any, state: Any, walk: Walk, like: Tensor) -> tuple[Any, Any]:
    """The loop over time-major inputs. The outputs are batch-first if the walk is."""
    if recording.is_exported(like) and (found := rolled.run(step, inputs, state, walk.reverse[0])):
        return map_leaves(walk.restore, found[0]), found[1]
    order = -1 if walk.reverse[0] else 1
    first, *rest = list(steps_of(inputs, walk.steps))[::order]
    result = step(first, state)
    checked(result, state)
    y, h = result
    outputs = [y]
    for x in rest:
        y, h = step(x, h)
        outputs.append(y)
    return stacked(outputs[::order], int(walk.batch_first)), _copied(state, h)


_eagerly = dynamo.untraced(_loop)


def _copied(first: Any, final: Any) -> Any:
    """A copy of the final state, so that it shares no memory with an input or an output."""
    like = final if has_gaps(first) else first
    return map_pairs(lambda _, h: h.clone() if isinstance(h, Tensor) else h, like, final)


def steps_of(sequences: Any, steps: int) -> Iterable[Any]:
    """A tree of sequences as one tree for each step."""
    if isinstance(sequences, Tensor):
        return sequences.unbind()
    if type(sequences) in (tuple, list) and len(sequences):
        rows = zip(*[steps_of(part, steps) for part in sequences], strict=True)
        return rows if type(sequences) is tuple else [list(row) for row in rows]
    if type(sequences) is dict and len(sequences):
        rows = zip(*[steps_of(part, steps) for part in sequences.values()], strict=True)
        return [dict(zip(sequences, row, strict=True)) for row in rows]
    leaves, spec = tree_flatten(sequences)
    columns = [x.unbind() for x in leaves]
    return [tree_unflatten([x[t] for x in columns], spec) for t in range(steps)]


def stacked(steps: Sequence[Any], axis: int = 0) -> Any:
    """One tree for each step as a tree of sequences."""
    first = steps[0]
    if isinstance(first, Tensor):
        return torch.stack(list(steps), axis)
    if type(first) in (tuple, list):
        return type(first)([stacked(part, axis) for part in zip(*steps, strict=True)])
    if type(first) is dict:
        return {key: stacked([step[key] for step in steps], axis) for key in first}
    return tree_map(lambda *parts: torch.stack(parts, axis), *steps)


def with_resets(
    step: StepCallable, inputs: Any, walk: Walk, resets: Tensor, fresh: Any, valid: Tensor | None
) -> tuple[StepCallable, Any]:
    """The step that does the resets itself, and its time-major inputs."""
    resets = directed_resets(resets, walk)[0]
    rows = (resets if valid is None else resets & valid).unsqueeze(2)
    return functools.partial(_restarted, step, fresh), (inputs, rows)


def _restarted(step: StepCallable, fresh: Any, pair: tuple[Any, Tensor], state: Any) -> Any:
    x, rows = pair
    if fresh is None:
        return step(x, map_pairs(lambda h, _: select(rows, h.new_zeros(h.shape), h), state, state))
    return step(x, map_pairs(lambda h, new: select(rows, new, h), state, fresh))


def _with_lengths(
    step: StepCallable, inputs: Any, state: Any, walk: Walk, valid: Tensor, like: Tensor
) -> tuple[Any, Any]:
    """Time-major outputs whose padding is not cleared yet, and the final state; see ``rows.py``."""
    repeats = Repeats(walk, valid.device)
    sources, known = repeats.sources, repeats.known
    inputs, running = map_leaves(repeats.without_padding, inputs), valid.unsqueeze(2)
    plain = Walk(walk.steps, walk.batch, walk.reverse)
    if known is None:
        return _run(functools.partial(masked, step), (inputs, running, sources), state, plain, like)
    if not known[0]:
        step = functools.partial(_for_no_row, step)
    resting, last = Resting(), walk.batch
    order = iter(list(enumerate(known))[:: -1 if walk.reverse[0] else 1])

    def masked_at_changes(x: Any, state: Any) -> Any:
        nonlocal last
        t, count = next(order)
        if count != last:
            state, last = resting.change(state, running[t], sources[t]), count
        elif (
            count < walk.batch and torch.is_grad_enabled()
        ):  # or the copies might diverge, to infinity
            state = repeated(state, resting.sources)  # type: ignore[arg-type]
        if count or has_gaps(state):
            return step(x, state)
        y = checked(step(x, state), state)[0]  # if no row ever runs, it gives the zero gradients
        return map_leaves(Tensor.detach, y) if known[0] else y, state

    outputs, final = _run(masked_at_changes, inputs, state, plain, like)
    return outputs, resting.true_state(final)


def _for_no_row(step: StepCallable, x: Any, state: Any) -> Any:
    with ZeroGradients():
        return step(x, state)


def masked(step: StepCallable, given: tuple[Any, Tensor, Tensor], state: Any) -> tuple[Any, Any]:
    """A step for lengths that cannot be read, because they are traced or on a device."""
    x, running, sources = given
    result = step(x, repeated(state, sources))
    if not isinstance(result, tuple | list) or len(result) != 2:
        checked(result, state)
    return result[0], advanced(running, state, result[1])
