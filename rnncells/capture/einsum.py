"""Gives the weight of an ``einsum`` the layout of a matrix, once per unroll.

Left to itself ``einsum`` would copy a weight such as that of ``"bi,igh->bgh"`` into that layout in
every step, and the compiler could not tell the copy for a fixed weight.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor, fx

from rnncells.compat import dynamo


def lay_out_einsum_weights(graph: fx.Graph, fixed: Collection[fx.Node]) -> bool:
    """Rewrites each ``einsum`` of one fixed and one varying tensor; true if there was any."""
    found = False
    for x in graph.find_nodes(op="call_function", target=torch.einsum):
        equation, *operands = x.args
        sides = [i for i, operand in enumerate(operands) if operand in fixed]
        if len(operands) != 2 or len(sides) != 1 or "->" not in equation or "laid_out" in x.meta:
            continue
        given, output = equation.replace(" ", "").split("->")
        labels, side = given.split(","), sides[0]
        own, other = labels[side], labels[1 - side]
        if len(own) < 3 or "." in own or len(set(own)) < len(own):
            continue
        # As einsum orders them: the axes of both sides, the weight's own, then the summed ones.
        order = sorted(
            own, key=lambda a: (a not in output, a in output and a not in other, output.find(a), a)
        )
        axes = [own.index(axis) for axis in order]
        with graph.inserting_before(x):
            weight = graph.call_function(_laid_out, (operands[side], axes))
        with torch.no_grad():
            weight.meta["example_value"] = _laid_out(dynamo.example(operands[side]), axes)
        x.meta["laid_out"] = True  # a part that is cut from this graph is divided again
        labels[side], operands[side] = "".join(order), weight
        x.args, found = (f"{','.join(labels)}->{output}", *operands), True
    return found


def _laid_out(weight: Tensor, axes: list[int]) -> Tensor:
    return weight.permute(axes).contiguous()
