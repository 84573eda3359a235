"""The Triton back end: the loops of ``templates.py`` around a step printed by ``printer.py``."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from rnncells.backends.gpu import call, timeouts
from rnncells.backends.gpu.tasks import GradientTask, ProductTask, Task, TaskList
from rnncells.backends.triton import shaped
from rnncells.backends.walk import Walk
from rnncells.compiler.ir.graph import Graph
from rnncells.compiler.ir.program import Program


def refusal(graph: Graph, device: torch.device, dtype: torch.dtype) -> str | None:
    if reason := timeouts.REASON if timeouts.has_timed_out(device) else obstacle(device):
        return reason
    return shaped.refusal(graph, dtype) if graph.is_shaped else None


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why kernels cannot run on this device."""
    try:
        import triton
    except ImportError as error:
        return f"Triton is not installed ({error})"
    except Exception as error:
        return f"Triton cannot be imported: {error}"
    try:
        from rnncells.backends.triton import kernels, launch  # noqa: F401

        return launch.obstacle(device)
    except Exception as error:  # such as no cuda-bindings, or an internal name gone
        return f"Triton {getattr(triton, '__version__', '')} cannot start: {error}"


def run(program: Program, walk: Walk, arrays: list[Tensor], params: list[Tensor]) -> None:
    if program.is_shaped:
        shaped.run(program, walk, arrays, params)
    else:
        call.run(for_task, program, walk, arrays, params)


def for_task(
    task: Task, program: Program, variant: call.Variant, work: TaskList
) -> Callable[[call.GpuCall], None] | None:
    """Imports Triton only for a task that needs a kernel."""
    is_sum = isinstance(task, GradientTask) and task.right is None
    if is_sum or (variant.by_cublas and isinstance(task, ProductTask | GradientTask)):
        return None
    from rnncells.backends.triton import kernels

    return kernels.for_task(task, program, variant, work)
