"""Shows the loops to torch's profiler and FLOP counter, which cannot see inside a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rnncells.compat.modes import is_profiling
from rnncells.compiler.ir.graph import Graph, Node, ancestors, descendants
from rnncells.compiler.ir.operations import has

FORWARD, BACKWARD = "rnncells::forward_loop", "rnncells::backward_loop"


def labelled(name: str, launch: Callable[..., Any]) -> Callable[..., Any]:
    """``launch``, which a running profiler shows under this name."""
    return torch.profiler.record_function(name)(launch) if is_profiling() else launch


def forward_flops(graph: Graph) -> int:
    """For one row at one step."""
    return sum(map(_flops, ancestors(graph.outputs + graph.updates)))


def backward_flops(graph: Graph, wanted: Sequence[bool]) -> int:
    """A product counts once for each factor that needs a gradient; ``wanted`` is the plan's."""
    inputs, nodes = len(graph.inputs), ancestors(graph.outputs + graph.updates)

    def reads_wanted(x: Node) -> bool:
        if has(x, "param"):
            return wanted[inputs + x.blocks[0].array]
        return has(x, "array") and (x.blocks[0].array >= inputs or wanted[x.blocks[0].array])

    needing = descendants(nodes, reads_wanted)
    return sum(_flops(x) * (reads_wanted(x) + sum(a in needing for a in x.args)) for x in nodes)


def _flops(x: Node) -> int:
    """As in torch, only products count, and a multiply-add is two."""
    if x.op == "dot":
        return 2 * x.width * x.args[0].width
    return 2 * x.nests[0].count if x.op == "contract" else 0
