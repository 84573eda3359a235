"""The kernels for a list of tasks: their tiles, and the order of their launches."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

import triton
from torch import Tensor

from rnncells.backends.gpu import regimes
from rnncells.backends.gpu.call import GpuCall, Variant
from rnncells.backends.gpu.regimes import Precision, tile_width
from rnncells.backends.gpu.tasks import GradientTask, PassTask, ProductTask, Task, TaskList
from rnncells.backends.triton import phases, products, source
from rnncells.backends.triton.functions import INTERPRETED
from rnncells.backends.triton.launch import Kernel
from rnncells.backends.triton.printer import Scope, Tile
from rnncells.backends.triton.templates import SLOTS
from rnncells.compiler.ir.graph import Block, Node, ancestors
from rnncells.compiler.ir.operations import has
from rnncells.compiler.ir.program import Program

# The operand columns read at a time: four products, three tiles each, fit 99 KB of shared memory.
_DEPTH: dict[Precision, int] = {"half": 64, "tf32": 32, "single": 16, "double": 16}

_VERSION = tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))
# Triton 3.9's LLVM aborts the process on the resident loop in full float32 for sm_90.
_ABORTS_ON_EXACT_DOTS = not INTERPRETED and _VERSION >= (3, 9)


def for_task(
    task: Task, program: Program, variant: Variant, work: TaskList
) -> Callable[[GpuCall], None]:
    scope = functools.partial(Scope, variant, work.buffers, program.params)
    if isinstance(task, GradientTask):
        return products.for_gradient(task, variant, work)
    if isinstance(task, ProductTask):
        effects, tile = products.as_effects(task, variant.precision)
        return _over_tokens(scope(tile), effects)
    if isinstance(task, PassTask):
        return _over_tokens(scope(_plain_tile(task.effects, variant.precision)), task.effects)
    need = regimes.footprint_of(task.effects)
    for regime in regimes.fitting(need, variant.precision, "triton"):
        if regime.name == "stepped":
            break
        if regime.name == "resident" and variant.precision == "single" and _ABORTS_ON_EXACT_DOTS:
            continue
        tile = _loop_tile(task.effects, regime.name, need.width, variant.precision)
        kernel = Kernel(source.for_loop(scope(tile), task.effects), variant.device)
        if kernel.fits():
            return functools.partial(_run_whole, kernel, regime)
    step = phases.cut_step(task.effects, work.buffers, variant.precision == "half")
    return _Stepped(step, regime, program, variant)


def _over_tokens(scope: Scope, effects: Sequence[Node]) -> Callable[[GpuCall], None]:
    kernel = Kernel(source.for_pass(scope, effects), scope.variant.device)
    return lambda call: kernel.launch(call, call.tokens)


def _run_whole(kernel: Kernel, regime: regimes.Regime, call: GpuCall) -> None:
    regimes.report_use(regime)
    kernel.launch(call, call.walk.batch)


def _holds(effects: Sequence[Node], op: str) -> bool:
    return any(x.op == op for x in ancestors(effects))


def _loop_tile(effects: Sequence[Node], regime: str, width: int, precision: Precision) -> Tile:
    if regime == "weightless":
        return _plain_tile(effects, precision) if width else Tile(4, 64, 4)
    # The 16 rows of a tensor-core instruction. Eight warps can use all of an SM's registers.
    return Tile(16, None, 8 if width > 32 else 4)


def _plain_tile(effects: Sequence[Node], precision: Precision) -> Tile:
    """The tile for a kernel with no product: 16 bytes per thread, or more if a row needs it."""
    elements = 128 * {"half": 8, "double": 2}.get(precision, 4)
    width = tile_width(max(x.width for x in ancestors(effects)))
    if _holds(effects, "sum"):
        return Tile(max(1, elements // width), None, min(16, 4 * max(1, width // elements)))
    columns = min(width, 128)
    return Tile(elements // columns, columns, 4)


def _phase_tile(parts: Sequence[Sequence[Node]], precision: Precision) -> Tile:
    """Narrow for products: a small batch spreads over many SMs, and 32 columns would spill."""
    effects = [x for part in parts for x in part]
    if _holds(effects, "dot"):
        return Tile(32, 16, 4, _DEPTH[precision])
    return _plain_tile(effects, precision)


class _Stepped:
    """A loop as a few launches for each step; the stream keeps them in order."""

    def __init__(
        self, step: phases.Phases, regime: regimes.Regime, program: Program, variant: Variant
    ) -> None:
        self.step, self.regime = step, regime
        launches = [[effects] for effects in step.effects]
        # To save a launch, an elementwise first phase runs with the previous step's last phase.
        needs_whole_rows = any(has(x, "whole_row") for x in ancestors(step.effects[0]))
        self.overlaps = len(launches) > 1 and not needs_whole_rows
        if self.overlaps:
            launches[0].insert(0, launches.pop()[0])
        self.kernels = []
        for parts in launches:
            scope = Scope(
                variant, step.buffers, program.params, _phase_tile(parts, variant.precision)
            )
            self.kernels.append(Kernel(source.for_phases(scope, parts), variant.device))

    def __call__(self, call: GpuCall) -> None:
        regimes.report_use(self.regime)
        steps, batch = call.walk.steps, call.walk.batch
        rings = [
            call.allocate(SLOTS.value * batch, b) for b in self.step.buffers[len(call.buffers) :]
        ]
        buffers = call.buffers + rings

        def in_state(block: Block, width: int) -> Tensor:
            return buffers[block.array].narrow(2, block.column, width)

        def in_ring(block: Block, width: int, i: int) -> Tensor:
            slots = buffers[block.array].view(SLOTS.value, batch, call.variant.directions, -1)
            return slots[i % SLOTS.value].transpose(0, 1).narrow(2, block.column, width)

        for width, initial, ring, _ in self.step.carried:
            in_ring(ring, width, 0).copy_(in_state(initial, width))
        for i in range(steps):
            for kernel in self.kernels:
                kernel.launch(call, batch, i, rings)
        if self.overlaps:
            self.kernels[0].launch(call, batch, steps, rings)
        for width, _, ring, final in self.step.carried:
            if final is not None:
                in_state(final, width).copy_(in_ring(ring, width, steps))
