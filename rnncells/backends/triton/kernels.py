"""The kernels for a list of tasks: their regimes and their tiles."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

import triton

from rnncells.backends.gpu import regimes, timeouts
from rnncells.backends.gpu.call import GpuCall, Variant
from rnncells.backends.gpu.memory import Buffer
from rnncells.backends.gpu.regimes import Precision, tile_width
from rnncells.backends.gpu.tasks import GradientTask, PassTask, ProductTask, Task, TaskList
from rnncells.backends.triton import phases, products, source
from rnncells.backends.triton.functions import INTERPRETED
from rnncells.backends.triton.launch import Kernel
from rnncells.backends.triton.printer import Scope, Tile
from rnncells.backends.triton.templates import SLOTS
from rnncells.compiler.ir.graph import Node, ancestors
from rnncells.compiler.ir.operations import has
from rnncells.compiler.ir.program import Program

# The operand columns read at a time: four products, three tiles each, fit 99 KB of shared memory.
_DEPTH: dict[Precision, int] = {"half": 64, "tf32": 32, "single": 16, "double": 16}
_SUMMED_PER_WARP = 256  # columns of a whole row; more would spill registers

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
    kernel = Kernel(_stepped_source(step, program, variant), variant.device)
    return functools.partial(_run_stepped, kernel, regime, step.buffers[len(work.buffers) :])


def _over_tokens(scope: Scope, effects: Sequence[Node]) -> Callable[[GpuCall], None]:
    kernel = Kernel(source.for_pass(scope, effects), scope.variant.device)
    return lambda call: kernel.launch(call, call.tokens)


def _run_whole(kernel: Kernel, regime: regimes.Regime, call: GpuCall) -> None:
    regimes.report_use(regime)
    kernel.launch(call, call.walk.batch)


def _run_stepped(
    kernel: Kernel, regime: regimes.Regime, rings: Sequence[Buffer], call: GpuCall
) -> None:
    regimes.report_use(regime)
    own = call.allocate_each(SLOTS.value * call.walk.batch, rings)
    kernel.launch(call, call.walk.batch, timeouts.flag_address(call.variant.device), own)


def _holds(effects: Sequence[Node], op: str) -> bool:
    return any(x.op == op for x in ancestors(effects))


def _loop_tile(effects: Sequence[Node], regime: str, width: int, precision: Precision) -> Tile:
    if regime == "weightless":
        return _plain_tile(effects, precision) if width else Tile(4, 64, 4)
    # The 16 rows of a tensor-core instruction. Eight warps can use all of an SM's registers.
    return Tile(16, None, 8 if width > 32 else 4, pairs=True)


def _plain_tile(effects: Sequence[Node], precision: Precision) -> Tile:
    """The tile for a kernel with no product: 16 bytes per thread, or more if a row needs it."""
    elements = 128 * {"half": 8, "double": 2}.get(precision, 4)
    width = tile_width(max(x.width for x in ancestors(effects)))
    if _holds(effects, "sum"):
        return Tile(max(1, elements // width), None, min(16, 4 * max(1, width // elements)))
    columns = min(width, 128)
    return Tile(elements // columns, columns, 4)


def _stepped_source(step: phases.Phases, program: Program, variant: Variant) -> source.Source:
    stages = [[effects] for effects in step.effects]
    # To save a meeting, an elementwise first phase runs with the previous step's last phase.
    if len(stages) > 1 and not any(has(x, "whole_row") for x in ancestors(step.effects[0])):
        stages[0].insert(0, stages.pop()[0])
    nodes = ancestors([x for effects in step.effects for x in effects])
    summed = max((x.args[0].width for x in nodes if x.op == "sum"), default=1)
    warps = min(16, max(4, tile_width(summed) // _SUMMED_PER_WARP))
    # Triton lays the warps along the longer side, so each gets its own 16 by 8 results.
    for_products = Tile(16, 8 * warps, warps, _DEPTH[variant.precision], 16 // warps, True)

    def tiled(*parts: Sequence[Node]) -> source.Stage:
        effects = [x for part in parts for x in part]
        if _holds(effects, "dot"):
            return source.Stage(parts, for_products)
        return source.Stage(parts, _plain_tile(effects, variant.precision))

    scope = Scope(variant, step.buffers, program.params, for_products)
    each_step = [tiled(*parts) for parts in stages]
    return source.for_stages(scope, tiled(step.start), each_step, tiled(step.finish))
