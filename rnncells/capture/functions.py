"""Traces an ``autograd.Function``, which Dynamo shows as a forward and a backward graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing import inserts


def is_function_call(x: fx.Node) -> bool:
    return getattr(x.target, "__name__", "") == "autograd_function_apply"


def traced_call(
    forward: fx.GraphModule,
    backward: fx.GraphModule,
    *args: Any,
    non_differentiable_idx: Sequence[int] = (),
    dirty_idx: Sequence[int] = (),
    **_: Any,
) -> Any:
    if dirty_idx:
        raise Unfusable("it calls an autograd.Function that changes its argument")
    with torch.no_grad():
        result, saved = forward(*args)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    live = [
        i
        for i, y in enumerate(outputs)
        if isinstance(y, Tensor)
        and (y.is_floating_point() or y.is_complex())
        and i not in non_differentiable_idx
    ]

    def gradients(incoming: Sequence[Tensor]) -> Any:
        given = dict(zip(live, incoming, strict=True))
        with torch.no_grad():
            zeros = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in outputs]
            return backward(*(given.get(i, zero) for i, zero in enumerate(zeros)), *saved)

    found = inserts.custom(args, [outputs[i] for i in live], gradients) if live else []
    new = dict(zip(live, found, strict=True))
    outputs = [new.get(i, y) for i, y in enumerate(outputs)]
    return outputs[0] if isinstance(result, Tensor) else tuple(outputs)
