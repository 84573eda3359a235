"""Traces an ``autograd.Function``, which Dynamo shows as a forward and a backward graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rnncells.compat import dispatch
from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing import inserts


def is_function_call(x: fx.Node) -> bool:
    return getattr(x.target, "__name__", "") == "autograd_function_apply"


def bodies_of(call: fx.Node) -> list[fx.GraphModule]:
    """Its forward and its backward pass."""
    return [getattr(call.graph.owning_module, str(x.target)) for x in call.all_input_nodes[:2]]


def allow_second_derivatives(call: fx.Node) -> None:
    """Dynamo turns gradients off in the backward pass, where ``create_graph=True`` needs them."""
    backward = bodies_of(call)[1]
    for switch in backward.graph.find_nodes(op="call_function", target=dispatch.set_grad_enabled):
        backward.graph.erase_node(switch)
    backward.recompile()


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

    def with_rule(saved: Sequence[Any]) -> list[Any]:
        def gradients(incoming: Sequence[Tensor]) -> Any:
            given = dict(zip(live, incoming, strict=True))
            zeros = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in outputs]
            grads = [given.get(i, zero) for i, zero in enumerate(zeros)]
            return backward(*grads, *saved)

        found = inserts.custom(args, [outputs[i] for i in live], gradients) if live else []
        new = dict(zip(live, found, strict=True))
        return [new.get(i, y) for i, y in enumerate(outputs)]

    results = with_rule(saved)
    # A second derivative passes through a saved result by the function's own rule.
    own = {id(outputs[i]): results[i] for i in live if not any(outputs[i] is x for x in args)}
    if any(id(x) in own for x in saved):
        results = with_rule([own.get(id(x), x) for x in saved])
    return results[0] if isinstance(result, Tensor) else tuple(results)
