"""A layer's whole forward pass as one operator, for compiled inference on the CPU engine.

The general route has an operator for each level, with zeros, splits and joins around them, and each
costs more than a streaming step does. This one reaches no exported program, so it may change.
"""

from __future__ import annotations

import functools
import json
import operator
from typing import Any

import torch
from torch import Tensor, get_num_threads

from rnncells.backends import cpu
from rnncells.backends.precision import is_autocast
from rnncells.backends.walk import Walk
from rnncells.capture.probe import is_in_step
from rnncells.compat import dynamo
from rnncells.compat.imports import after_import
from rnncells.compat.modes import transform_in_use
from rnncells.compat.probes import constant, lacking
from rnncells.compiler.ir.graph import CACHE_SIZE
from rnncells.compiler.tracing.trace import Tensors
from rnncells.nn.config import Config
from rnncells.nn.levels import levels_for
from rnncells.runtime import fused, matrix_units, profiling, shortcut
from rnncells.runtime.setting import setting

_library = torch.library.Library("rnncells", "FRAGMENT")
_library.define("layer(Tensor x, Tensor[] states, Tensor[] weights, str options) -> Tensor[]")


def run(
    config: Config, weights: Tensors, x: Tensor, states: Tensors, has_state: bool, walk: Walk
) -> Tensors | None:
    """The output and the final states while Dynamo compiles; None if the call needs more.

    The tensors have been checked against each other. Unless ``has_state``, the states are zeros.
    """
    tensors = [x, *states, *weights]
    if walk.lengths is not None or walk.batch_sizes is not None or not fused.is_inference(tensors):
        return None
    if not x.is_cpu or x.dtype not in (torch.float32, torch.float64) or is_autocast(x):
        return None
    if setting.name not in ("auto", "cpu") or transform_in_use() or not _has_engine():
        return None
    if not all([type(each) in (Tensor, torch.nn.Parameter) for each in tensors]):  # noqa: C419
        return None
    if is_in_step() or matrix_units.are_in_question(tensors):
        return None
    options = _spelled(config.mode, *map(operator.index, config[1:]), int(walk.batch_first))
    return torch.ops.rnncells.layer(x, list(states) if has_state else [], list(weights), options)


@constant
def _has_engine() -> bool:
    """An exported program may run where there is none."""
    return not (dynamo.is_exporting() or lacking()) and cpu.engine() is not None


@constant
def _spelled(*options: Any) -> str:
    return json.dumps(options)


@functools.lru_cache(CACHE_SIZE)
def _parsed(options: str) -> tuple[Config, shortcut.Levels]:
    *fields, batch_first = json.loads(options)
    return (config := Config(*fields)), levels_for(config, batch_first, False)


def _layer(x: Tensor, states: list[Tensor], weights: list[Tensor], options: str) -> Tensors:
    route = _parsed(options)[1].inference
    if found := _on_engine(route, x, states, weights):
        return found
    if not x.numel():  # with no step, the states end as they start
        y, *finals = _like(x, states, weights, options)
        return [y, *([h.clone().contiguous() for h in states] or [h.zero_() for h in finals])]
    if found := _on_engine(
        route, cpu.readable([x])[0], cpu.readable(states), cpu.readable(weights)
    ):
        return found
    raise cpu.misfit([x, *states, *weights])


def _on_engine(route: Any, x: Tensor, states: Tensors, weights: Tensors) -> Tensors | None:
    state = states[0] if len(states) == 1 else tuple(states) or None
    run_stack = profiling.labelled(profiling.FORWARD, cpu.engine().run_stack)  # type: ignore[union-attr]
    if (found := run_stack(route, x, state, weights, None, None, False, get_num_threads())) is None:
        return None
    return [found[0], *found[1]] if type(found[1]) is tuple else list(found)


def _like(x: Tensor, states: Tensors, weights: Tensors, options: str) -> Tensors:
    config, levels = _parsed(options)
    widths, directions = config.state_widths(), len(levels.reverse)
    leading = config.num_layers * directions, x.shape[1 - levels.batch_first]
    y = x.new_empty(*x.shape[:2], directions * widths[0])
    return [y, *(x.new_empty(*leading, width) for width in widths)]


def _flops(x: Tensor, states: Tensors, weights: Tensors, options: str, out_val: Any = None) -> int:
    levels = _parsed(options)[1]
    each = sum(map(profiling.forward_flops, (levels.lowest, *levels.above)))
    return x.shape[0] * x.shape[1] * len(levels.reverse) * each


def _register_flops(counter: Any) -> None:
    counter.register_flop_formula(torch.ops.rnncells.layer, get_raw=True)(_flops)


after_import("torch.utils.flop_counter", _register_flops)
_library.impl("layer", _layer, "CPU")
torch.library.register_fake("rnncells::layer", _like, lib=_library)
