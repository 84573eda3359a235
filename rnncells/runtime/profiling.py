"""Shows the loops to torch's profiler and FLOP counter, which cannot see inside a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from rnncells.compat.modes import is_profiling
from rnncells.compiler.ir.graph import Node
from rnncells.compiler.ir.program import Program

FORWARD, BACKWARD = "rnncells::forward_loop", "rnncells::backward_loop"


def labelled(name: str, launch: Callable[..., Any]) -> Callable[..., Any]:
    """``launch``, which a running profiler shows under this name."""
    return torch.profiler.record_function(name)(launch) if is_profiling() else launch


def flops(program: Program) -> int:
    """For one row at one step. As in torch, only products count, and a multiply-add is two."""
    stages = (*program.replay, *program.before, *program.loop, *program.after)
    return 2 * sum(_multiply_adds(x) for stage in stages for x in stage.nodes)


def _multiply_adds(x: Node) -> int:
    if x.op == "dot":
        return x.width * sum(factor.width for factor in x.factors)
    if x.op in ("contract", "contract_total"):
        return x.nests[0].count
    return math.prod(arg.width for arg in x.args) if x.op == "outer" else 0
