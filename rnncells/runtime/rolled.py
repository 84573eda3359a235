"""The reference loop as torch's ``scan`` operator, so that an exported model takes any T.

ONNX export turns that operator into a Scan node.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compat import dispatch
from rnncells.compat.trees import tree_leaves, tree_unflatten
from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime import recording
from rnncells.runtime.states import FlatCall, has_gaps


def run(step: Any, inputs: Any, state: Any, reverse: bool) -> tuple[Any, Any] | None:
    """The stacked outputs and the final state, or None if the loop is to be unrolled."""
    xs, states = tree_leaves(inputs), tree_leaves(state)
    steps, count, call = xs[0].shape[0], len(states), FlatCall(step, inputs, state)
    if has_gaps(state) or (isinstance(steps, int) and (steps < 2 or not recording.is_onnx())):
        return None

    def flat_step(*args: Tensor) -> list[Tensor]:
        outputs, new = call((), args[count:], args[:count])
        return [_copy(y) for y in (*new, *outputs)]

    with dispatch.unseen():
        examples = [*map(_copy, states), *(x.new_empty(x.shape[1:]) for x in xs)]
    try:
        module, args, results = recording.record(flat_step, *examples, roots=[step])
    except recording.SideEffects as effects:
        raise effects.error() from None
    except Unfusable:
        return None
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(states, results, strict=False)):
        return None
    sequences = [x.flip(0) if reverse else x for x in xs]
    results = _operator(module.forward, states, sequences, args[len(examples) :])
    outputs = [y.flip(0) if reverse else y for y in results[count:]]
    return call.assemble(outputs), tree_unflatten(results[:count], call.state_spec)


def _operator(step: Any, states: Tensors, inputs: Tensors, fixed: Sequence[Any]) -> Tensors:
    """The step finds sizes on its tensors. Inductor needs a free B passed in, to allocate."""

    def body(*args: Tensor) -> Any:
        count = len(states) + len(inputs)
        given = iter(args[count:])
        # The operator traces a size that is an expression only if it is read from an argument.
        own = {str(size): size for x in args[:count] for size in x.shape}
        rest = [next(given) if isinstance(x, Tensor) else own.get(str(x), x) for x in fixed]
        return step(*args[:count], *rest)

    tensors = [x for x in fixed if isinstance(x, Tensor)]
    groups = [states, inputs, tensors]
    sizes = []
    if recording.is_onnx():  # it would derive the backward pass, which fails on symbolic sizes
        groups = [[x.detach() for x in group] for group in groups]
    else:
        groups[0] = _tied(states, [*states, *inputs, *tensors])
        sizes = [size for size in inputs[0].shape[1:] if isinstance(size, torch.SymInt)]
    first, sequences, others = ([_copy(x) for x in group] for group in groups)
    return torch.ops.higher_order.scan(body, first, sequences, others + sizes)


def _tied(states: Tensors, sources: Tensors) -> Tensors:
    """The states, made to need a gradient whenever a source does.

    In torch 2.11, no gradient crosses steps through a state whose first value needs none.
    """
    zeros = [x[None][:0].sum() for x in sources if x.is_floating_point()]
    return [h + sum(zeros[1:], zeros[0]).to(h) if h.is_floating_point() else h for h in states]


def _copy(x: Tensor) -> Tensor:
    """The operator allows no aliases among its arguments and results."""
    return x.clone(memory_format=torch.contiguous_format)
