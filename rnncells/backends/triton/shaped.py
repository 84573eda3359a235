"""Runs a shaped program's recurrence in one launch, with a block for each part of each row."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from rnncells.backends.gpu import regimes, shaped
from rnncells.backends.gpu.call import aligned
from rnncells.backends.gpu.shaped import Operands, Recurrence
from rnncells.backends.precision import precise
from rnncells.backends.triton.nest_printer import Unfit
from rnncells.backends.triton.nest_source import RowSource, for_recurrence
from rnncells.backends.walk import Walk
from rnncells.compiler.ir.graph import CACHE_SIZE, Graph, Node
from rnncells.compiler.ir.program import REPLAYED_STEPS, Program
from rnncells.compiler.planning import plan


@functools.lru_cache(CACHE_SIZE)
def refusal(graph: Graph, dtype: torch.dtype) -> str | None:
    """Prints the kernels, and compiles none."""
    if reason := shaped.refusal(graph):
        return reason
    try:
        for program in _programs(graph) if graph.states else ():
            source_for(shaped.recurrence_of(program), precise(dtype))
    except Unfit as reason:
        return str(reason)
    return None


def _programs(graph: Graph) -> Iterator[Program]:
    """Training is planned only if inference fits."""
    yield plan.inference(graph, True)
    yield from plan.training(graph, (True,) * (len(graph.inputs) + len(graph.params)), None)


source_for = functools.lru_cache(CACHE_SIZE)(for_recurrence)


def run(program: Program, walk: Walk, arrays: list[Tensor], params: list[Tensor]) -> None:
    shaped.run(_through_time, program, walk, arrays, params)


def _through_time(
    recurrence: Recurrence, operands: Operands
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    from rnncells.backends.triton.launch import Kernel  # which imports Triton

    regimes.report_use(regimes.PER_ROW)
    like = next(iter(operands.states.values()))
    row = source_for(recurrence, like.dtype)
    tensors = {key: _tensor(*key, operands, row) for key in row.tensors}
    grid, sizes = (len(like) * row.parts.number, 1, 1), (len(like), int(operands.reverse))
    Kernel(row.source, like.device).start(grid, [*tensors.values(), operands.lengths], sizes)
    if ("copies", None) in tensors and not recurrence.outside.is_backward:
        operands.copies.copy_(tensors["copies", None])  # does nothing if they were aligned
    kept = [tensors["kept", x] for x in recurrence.kept]
    return (
        [y.sum(2) if y.dim() == 4 else y for y in kept],
        [tensors["final", x] for x in recurrence.updates],
        [tensors["sum", x] for x in recurrence.totals],
    )


def _tensor(kind: str, x: Node | None, operands: Operands, row: RowSource) -> Tensor:
    """One of the kernel's arguments."""
    if x is None:
        return aligned(operands.copies)
    if kind in ("given", "initial"):
        return aligned((operands.given if kind == "given" else operands.states)[x])
    like = next(iter(operands.states.values()))
    shares = [row.parts.number] * (x in row.parts.partial)
    shapes = {
        "kept": (operands.steps, len(like), *shares, x.width),
        "history": (len(like), REPLAYED_STEPS, x.width),
        "final": (len(like), x.width),
    }
    return like.new_empty((len(like), x.args[0].width) if kind == "sum" else shapes[kind])
