"""A case: the calls that share a verdict, described so that another process can make one up."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from rnncells.backends.gpu.regimes import precision_of
from rnncells.backends.walk import Walk
from rnncells.compat import flags
from rnncells.compiler.ir import stored
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import Tensors, trace
from rnncells.runtime.floor.stock import EQUATIONS

if TYPE_CHECKING:
    from rnncells.runtime.fused import Loop

FULL, PACKED = "full rows", "packed"
HOST_LENGTHS, DEVICE_LENGTHS = "lengths on the host", "lengths on the device"
_MOST_ROWS = 4096  # larger batches share one bucket


class Case(NamedTuple):
    graph: str
    dtypes: tuple[torch.dtype, ...]  # of the operands
    input_widths: tuple[int, ...]  # twice the graph's where each direction has its own columns
    reverse: tuple[bool, ...]
    batch_first: bool
    ends: str  # FULL, PACKED, HOST_LENGTHS or DEVICE_LENGTHS
    flags: flags.Flags
    wanted: tuple[bool, ...] | None  # as for plan.training; None in inference
    live: tuple[bool, ...] | None  # the same
    steps: int  # the sizes that stand for the bucket
    batch: int
    # The fields with defaults concern only the race.
    is_timed: bool = False
    mode: str | None = None  # torch's name for the step; with None, the floor is the plain loop
    levels: int = 1  # that the floor runs in one call
    narrows_state: bool = False  # the floor may keep the state in 16 bits

    def kernels(self) -> Case:
        """What the cases that run the same kernels have in common."""
        is_one_step = self.steps == 1 and self.wanted is None  # which has a program of its own
        return self._replace(steps=int(is_one_step), batch=0, **self._field_defaults)

    def above(self) -> Case:
        """The case of a layer's further levels, given that of its first."""
        assert self.mode is not None
        below = stored.loads(self.graph)
        width = len(self.reverse) * below.states[0]
        params = ((below.params[0][0], width), *below.params[1:])
        states = tuple((n,) for n in below.states)
        graph = trace(EQUATIONS[self.mode, len(params)], ((width,),), states, params).graph
        graph = plan.with_resets(graph, True) if len(below.inputs) > 1 else graph
        graph = dataclasses.replace(graph, is_layer=True, float_outputs=below.float_outputs)
        return self._replace(
            graph=stored.dumps(graph),
            input_widths=(width, *self.input_widths[1:]),
            wanted=self.wanted and (True, *self.wanted[1:]),
        )

    def __str__(self) -> str:
        graph, dtype = stored.loads(self.graph), self.dtypes[0]
        is_tf32 = self.flags.rnn_tf32 if graph.is_layer else self.flags.matmul_tf32
        sizes = ["+".join(map(str, widths)) for widths in (graph.inputs, graph.states)]
        parts = [
            f"{self.mode or 'step'} {sizes[0]} -> {sizes[1]}",
            f"{self.levels} levels" * (self.levels > 1),
            "two directions" * (len(self.reverse) > 1),
            self.ends * (self.ends != FULL),
            "TF32" if dtype == torch.float32 and is_tf32 else str(dtype).removeprefix("torch."),
            "inference" if self.wanted is None else "training",
            f"T={self.steps}, B={self.batch}" * (self.batch > 0),
        ]
        return ", ".join(filter(None, parts))


def shape_of(walk: Walk) -> tuple[tuple[bool, ...], bool, str, int, int]:
    """A walk's directions, layout and ends, then the T and B that stand for its bucket."""
    steps, batch, reverse, batch_first, lengths, batch_sizes = walk
    if lengths is None:
        ends = FULL if batch_sizes is None else PACKED
    else:
        ends = HOST_LENGTHS if lengths.is_cpu else DEVICE_LENGTHS
    steps = 1 if steps == 1 else 8 if steps <= 16 else 64 if steps <= 128 else 256
    batch = 8 if batch <= 8 else min(1 << (batch - 1).bit_length(), _MOST_ROWS)
    return reverse, batch_first, ends, steps, batch


def case_of(
    loop: Loop, operands: Tensors, dtypes: tuple[torch.dtype, ...], live: Any = None
) -> Case:
    """The untimed case of a loop whose operands will have these dtypes."""
    widths = tuple(x.shape[-1] for x in loop.split(operands)[0])
    reverse, batch_first, ends, steps, batch = shape_of(loop.walk)
    layout = (widths, reverse, batch_first, ends, flags.read())
    return Case(stored.dumps(loop.graph), dtypes, *layout, loop.wanted, live, steps, batch)


def precision(case: Case) -> str:
    """Under the flags that are now in force."""
    return precision_of(case.dtypes[0], stored.loads(case.graph).is_layer)
