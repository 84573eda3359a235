"""``explain``: which back end runs each time loop, why, and what it runs."""

from __future__ import annotations

import collections
import copy
import textwrap
from typing import Any, TypeVar

import torch
from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.cells.base import Cell
from rnncells.compiler.ir import stored
from rnncells.compiler.planning import plan
from rnncells.runtime.routing import Route, Traced
from rnncells.runtime.setting import logging_routes

Module = TypeVar("Module", bound=torch.nn.Module)


class Report(str):
    """Text that the interpreter shows as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def explain(module: Any, *inputs: Any, **kwargs: Any) -> Report:
    """Describes each time loop in ``module(*inputs, **kwargs)``; a ``Cell`` is unrolled.

    The call runs on a copy of the module, and the random number generators are put back, so
    nothing changes. Any other callable is called as it is.
    """
    if isinstance(module, torch.nn.Module):
        module = copy_of(module)
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with logging_routes() as log, torch.random.fork_rng(devices):
        (module.unroll if isinstance(module, Cell) else module)(*inputs, **kwargs)
    counts = collections.Counter(_describe(route, walk) for route, walk in log)
    parts = [
        f"Loop {number}{f' ({count} times)' if count > 1 else ''}: {text}"
        for number, (text, count) in enumerate(counts.items(), 1)
    ]
    return Report("\n\n".join(parts) or "No time loop of rnncells ran.")


def copy_of(module: Module) -> Module:
    """``deepcopy``, which by itself refuses a computed attribute such as a pruned weight."""
    attributes = [x for part in module.modules() for x in vars(part).values()]
    computed = {id(x): x.detach() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(module, computed)


def _describe(route: Route, walk: Walk) -> str:
    directions = " and ".join("backward" if reverse else "forward" for reverse in walk.reverse)
    lines = [
        f"{walk.steps} steps of {walk.batch} rows, {directions}",
        f"  back end: {route.name}, because {route.why}",
    ]
    if isinstance(route.step, Traced):
        program = plan.inference(stored.loads(route.step.graph))
        shapes = ", ".join(f"param{i} {list(shape)}" for i, shape in enumerate(program.params))
        lines += [f"  parameters: {shapes or 'none'}", textwrap.indent(str(program), "  ")]
    return "\n".join(lines)
