"""The CUDA back end: one persistent kernel for the time loop, from ``csrc/cuda``.

What runs before and after the loop is the Triton back end's. A shaped program has no such kernel,
and ``graphs.py`` replays its step instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from rnncells.backends import triton
from rnncells.backends.cuda import graphs
from rnncells.backends.gpu import call, regimes, shaped, timeouts
from rnncells.backends.gpu.tasks import LoopTask, Task, TaskList
from rnncells.backends.walk import Walk
from rnncells.compiler.ir.graph import CACHE_SIZE, Graph
from rnncells.compiler.ir.program import Program
from rnncells.compiler.planning import plan

has_timed_out = timeouts.has_timed_out


def refusal(graph: Graph, device: torch.device, dtype: torch.dtype) -> str | None:
    if has_timed_out(device):
        return timeouts.REASON
    if graph.is_shaped:
        return _obstacle(device) or shaped.refusal(graph)
    precision = regimes.precision_of(dtype, graph.is_layer)
    found = _obstacle(device) or _regimes(graph, device, dtype, precision)
    return found if isinstance(found, str) else None


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it takes CUDA tensors, got {device}"
    if reason := triton.obstacle(device):
        return reason
    try:
        from rnncells.backends.cuda import driver, nvrtc

        if (architecture := driver.card(device).architecture) not in nvrtc.architectures():
            return f"the installed NVRTC does not know sm_{architecture}"
    except (ImportError, RuntimeError) as error:
        return f"it needs cuda-bindings and NVRTC, as torch's CUDA wheels bring them ({error})"
    return None


@functools.lru_cache(CACHE_SIZE)
def _regimes(
    graph: Graph, device: torch.device, dtype: torch.dtype, precision: regimes.Precision
) -> list[regimes.Regime] | str:
    """The regimes for the graph's two training loops, or why none fits. Nothing is compiled."""
    from rnncells.backends.cuda import driver, kernel

    found = []
    for program in plan.training(graph, (True,) * (len(graph.inputs) + len(graph.params))):
        shared = (False,) * len(program.arrays)
        variant = call.Variant(device, dtype, precision, 1, call.FULL, shared)
        loops = [task for task in variant.list_tasks(program).tasks if isinstance(task, LoopTask)]
        try:
            found += [kernel.choose(loop, variant, driver.card(device))[0] for loop in loops]
        except kernel.TooLarge as error:
            return str(error)
    return found


def run(program: Program, walk: Walk, arrays: list[Tensor], params: list[Tensor]) -> None:
    if program.is_shaped:
        shaped.run(graphs.through_time, program, walk, arrays, params)
    else:
        call.run(_for_task, program, walk, arrays, params)


def _for_task(
    task: Task, program: Program, variant: call.Variant, work: TaskList
) -> Callable[[call.GpuCall], None] | None:
    from rnncells.backends.cuda.kernel import Kernel

    make = Kernel if isinstance(task, LoopTask) else triton.for_task
    return make(task, program, variant, work)  # type: ignore[arg-type]
