"""One call of torch's own operation, which takes no mask, with what rnncells promises on top.

Results are contiguous and may be changed in place, ``p.data = new`` does not reach the backward
pass, and there is a second derivative on every device.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.precision import precise
from rnncells.compat import probes
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime import derivatives
from rnncells.runtime.dtypes import cast
from rnncells.runtime.floor.stock import Stock, by_reference

DERIVED_TWICE = ("cpu",)  # the devices on which torch's operation has a second derivative

# Weights that are not one block are copied, as in torch. The warning's cure does not apply here.
warnings.filterwarnings("ignore", "RNN module weights are not part of single", module=__name__)


def run(call: Stock, operands: Tensors) -> list[Tensor]:
    """The results of a call with no lengths or resets, whose first direction is forward."""
    x, states, weights = call.split(operands)
    if call.walk.steps == 1 and x.is_cpu and (found := _one_step(call, x, states, weights)):
        return found
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in operands)):
        y, *finals = _operation(call, x, states, weights, call.dropout > 0)
        return [y.contiguous(), *finals]
    if x.device.type not in DERIVED_TWICE:
        x, states = x[...], [h[...] for h in states]
        # Views keep `p.data = new` from the backward pass. cuDNN saves its own view of the weights.
        if not _is_for_cudnn(x):
            weights = [w[...] for w in weights]
        results = _operation(call, x, states, weights, True)
        return list(_Results.apply(call, len(results), *results, x, *states, *weights))
    if call.mode != "LSTM":  # torch itself takes views of the rest, and saves no result
        y, final = _operation(call, x[...], states, weights, True)
        return [y.contiguous(), final]
    y, *finals = _operation(call, x[...], states, [w[...] for w in weights], True)
    return [y.clone(memory_format=torch.contiguous_format), *finals]


def _is_for_cudnn(x: Tensor) -> bool:
    return x.is_cuda and torch.backends.cudnn.is_acceptable(x)


def _operation(call: Stock, x: Tensor, states: Tensors, weights: Tensors, trains: bool) -> Tensors:
    """``trains`` turns on the dropout, and has cuDNN keep what its backward pass needs."""
    mode, walk, _, dropout = call
    entries, both = states[0].shape[0], len(walk.reverse) == 2
    hx = [h.contiguous() for h in states] if mode == "LSTM" else states[0].contiguous()
    options = (weights, len(weights) >= 4 * entries, entries // (1 + both), dropout, trains, both)
    operation = getattr(torch, mode.lower())
    if walk.batch_sizes is None:
        return operation(x, hx, *options, walk.batch_first)
    return operation(x, walk.batch_sizes, hx, *options)


def _one_step(call: Stock, x: Tensor, states: Tensors, weights: Tensors) -> list[Tensor] | None:
    """By torch's cell, which starts much sooner than its layer; None if that cannot do it."""
    mode, walk, _, dropout = call
    levels = states[0].shape[0]
    count = len(weights) // levels
    if len(walk.reverse) == 2 or count % 2 or dropout:
        return None
    time, cell, finals = int(walk.batch_first), getattr(torch, f"{mode.lower()}_cell"), []
    y = x.select(time, 0) if walk.batch_sizes is None else x[...]
    for i in range(levels):
        own = weights[i * count : (i + 1) * count]
        if mode == "LSTM":
            finals.append(cell(y, (states[0][i], states[1][i]), *own))
        else:
            finals.append((cell(y, states[0][i], *own),))
        y = finals[-1][0]
    y = torch.stack([y], time) if walk.batch_sizes is None else y.clone()
    if levels == 1 and not y.requires_grad:  # with autograd, a user could change a saved tensor
        return [y, *[h.unsqueeze(0) for h in finals[0]]]
    return [y, *map(torch.stack, zip(*finals, strict=True))]


class _Results(torch.autograd.Function):
    """Copies cuDNN's output, which its backward pass reads, and gives the second derivative."""

    @staticmethod
    def forward(ctx: Any, call: Stock, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        derivatives.save(ctx, tensors[count:])
        y, *finals = tensors[:count]
        return y.clone(memory_format=torch.contiguous_format), *[h.detach() for h in finals]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # With a private name missing, it cannot be told whether a transform is active.
        needs_loop = (
            torch.is_grad_enabled() if probes.missing else derivatives.needs_plain_loop(grads)
        )
        if not needs_loop or ctx.call.dropout:  # only cuDNN knows its masks
            return None, None, *grads, *[None] * len(ctx.leaves)
        again = functools.partial(_precisely, ctx.call)
        found = derivatives.plain_gradients(again, ctx.saved_tensors, ctx.leaves, grads)
        return *[None] * (2 + len(grads)), *found


def _precisely(call: Stock, operands: Tensors) -> Tensors:
    dtype = operands[0].dtype
    return cast(by_reference(call, cast(operands, precise(dtype))), dtype)
