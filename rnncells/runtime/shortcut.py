"""The short entrance to the CPU engine, for built-in layers and cells: all levels in one call.

A streaming step is over in a few microseconds, less than the general entrance spends on checks and
views. Here the engine does the checking (``csrc/cpu/stack.h``). Whatever it refuses goes on to the
general entrance, which repairs it or says what is wrong.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, Literal, get_args

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from rnncells.backends import cpu
from rnncells.backends.int8 import Int8Weight
from rnncells.backends.precision import HALVES
from rnncells.backends.walk import Walk
from rnncells.compat import autograd, checkpoints
from rnncells.compat.layers import WEIGHT_NAMES, registered
from rnncells.compat.modes import is_any_autocast_enabled
from rnncells.compiler.ir.graph import CACHE_SIZE, Graph
from rnncells.compiler.planning import plan, single
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime import deferral, derivatives, fused, matrix_units, routing, stepping
from rnncells.runtime.prepared import of_rows, wanted_at
from rnncells.runtime.profiling import FORWARD, labelled
from rnncells.runtime.setting import setting

Form = Literal["layer", "unroll", "step"]  # a cell's states are (B, H), and its step has no T
Masks = tuple[Tensor | None, Tensor | None, Tensor | None]  # lengths or mask, batch sizes, resets
State = Any  # None for zeros, a tensor, or a tuple of two

_READABLE = (Tensor, torch.nn.Parameter)  # the classes that the engine reads

# Measured: from these sizes on, a step is all products, and torch's cell trains as fast or faster.
_MANY_WEIGHTS, _MANY_ROWS = 2**17, 256

# For so few, rounding float32 weights costs more than 16-bit products save. It is measured for one.
_FEW_TOKENS = 1


class _Programs(dict[int, tuple[object, ...]]):
    """The levels' programs, planned when the engine first asks for them.

    It asks by a number whose first bit means several steps, and whose second means int8 weights.
    """

    def __init__(self, graphs: Sequence[Graph], wanted: tuple[bool, ...] | None) -> None:
        self.graphs, self.wanted = graphs, wanted

    def __missing__(self, bits: int) -> tuple[object, ...]:
        programs = [
            plan.inference(graph, bool(bits & 1), bool(bits & 2))
            if self.wanted is None
            else plan.training(graph, wanted_at(level, self.wanted), None).forward
            for level, graph in enumerate(self.graphs)
        ]
        return self.setdefault(bits, tuple(map(cpu.lowered, programs)))


class Levels:
    """A module's levels, the names of its weights and its layout, as the engine reads them."""

    def __init__(
        self,
        graphs: Sequence[Graph],
        names: tuple[str, ...],
        form: Form,
        reverse: tuple[bool, ...] = (False,),
        batch_first: bool = False,
        takes_autocast: bool = True,
        has_torch_cell: bool = False,
    ) -> None:
        if form == "step":  # the output is the first state, so it need not be stored again
            graphs = [dataclasses.replace(graph, outputs=()) for graph in graphs]
        self.lowest, self.above = graphs[0], tuple(graphs[1:])
        self.form, self.reverse, self.batch_first = form, reverse, batch_first
        self.names, self.takes_autocast = names, takes_autocast
        layout, number_of = (len(graphs), reverse, batch_first), get_args(Form).index
        others = (False,) * (len(self.lowest.inputs) - 1) + (True,) * len(self.lowest.params)
        self.inference = (_Programs(graphs, None), *layout, number_of(form))
        self.training = [
            (_Programs(graphs, (wants_x, *others)), *layout, number_of("layer"))
            for wants_x in (False, True)
        ]
        is_wide = self.lowest.states[0] >= matrix_units.LEAST_WIDTH
        self.has_rival = is_wide and matrix_units.dtype() is not None
        self.prepared = of_rows(graphs, len(reverse))
        self.few_tokens = _FEW_TOKENS * self.lowest.inputs[0]  # as x.numel()
        self.step = functools.cache(self._step)
        is_large = has_torch_cell and sum(map(math.prod, self.lowest.params)) >= _MANY_WEIGHTS
        # A step that fills a pile alone gains nothing by deferring. A layer runs it as a sequence.
        rows = _MANY_ROWS if is_large else math.inf if form == "step" else deferral.MOST_ROWS
        self.step_limit = rows * self.lowest.inputs[0]  # as x.numel()

    def _step(self) -> stepping.Step:
        """One step of all levels: from x and the states, to any output, the new ones and a tape."""
        graphs = (self.lowest, *self.above)
        states = (len(graphs) if self.form == "layer" else stepping.MATRIX,) * len(graphs[0].states)
        if self.form == "step":
            return stepping.Step(single.stacked(graphs), (stepping.MATRIX, *states), states).taped()
        layouts = (stepping.BATCH_FIRST if self.batch_first else 1, *states)
        return stepping.Step(single.stacked(graphs), layouts, layouts).taped()


_known: dict[Any, Levels] = {}


def run(
    module: Any,
    options: Callable[[dict[str, Any]], Any],
    describe: Callable[..., Levels | None],
    call: tuple[Any, ...],
    x: Any,
    state: State,
    masks: Masks | None = None,
    weights: Any = None,
) -> Any:
    """The output and the final state, or just the state of a step; None if the call is refused.

    ``describe(module, *call)`` gives the module's ``Levels``, or None. That is kept for
    as long as ``options`` reads the same from the module's ``__dict__``, which is three times as
    quick to read as its attributes. Unless ``weights`` are given, they are the module's parameters.
    """
    if not (
        getattr(x, "is_cpu", False) and routing.is_plain_cpu_call() and (engine := cpu.engine())
    ):
        return None
    own = module.__dict__
    try:
        key = options(own), call
        levels = _known.get(key) or _described(key, describe, module)
    except (KeyError, TypeError):  # an option is a module, is computed, or has no hash
        return None
    if levels is None or (levels.has_rival and _may_be_torchs(module, levels, x)):
        return None
    if may_mix := is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
        if not levels.takes_autocast:
            return None
        is_narrow = cpu.multiplies_in(dtype := torch.get_autocast_dtype("cpu"))
        if not (is_grad_enabled() or (is_narrow and x.numel() > levels.few_tokens)):
            names = None if weights else own.get(WEIGHT_NAMES, levels.names)
            found = _in_float32(levels, dtype, x, state, weights or own, names, masks)
            if found is not None:
                return found
        if not is_narrow:
            return None
        if type(x) in _READABLE and x.dtype == torch.float32:
            x = x.bfloat16()  # only products read it; the state stays as it is
    if is_grad_enabled():
        if not (weights := weights or registered(own, own.get(WEIGHT_NAMES, levels.names))):
            return None
        states = () if state is None else state if isinstance(state, tuple) else (state,)
        if not (fused.is_inference((*weights, x, *states)) or torch.is_inference_mode_enabled()):
            return _train(levels, x, state, states, weights, masks, may_mix)
    names = None if weights else own.get(WEIGHT_NAMES, levels.names)
    return labelled(FORWARD, engine.run_stack)(
        levels.inference, x, state, weights or own, names, masks, may_mix, get_num_threads()
    )


def _may_be_torchs(module: Any, levels: Levels, x: Tensor) -> bool:
    """Whether the call may be one for torch's matrix units, which ``routing.decide`` settles.

    A packed input's tokens stand in for its rows, of which there are no more.
    """
    if setting.name != "auto" or x.dim() < 2:
        return False
    rows = x.shape[x.dim() == 3 and not levels.batch_first]
    is_large = matrix_units.may_win(x, rows, levels.lowest.states[0])
    return is_large and Int8Weight not in map(type, module.parameters(False))


def _in_float32(levels: Levels, dtype: torch.dtype, x: Any, *rest: Any) -> Any:
    """Inference under autocast with float32 products; ``rest`` is the engine's to read."""
    if type(x) not in _READABLE or not (x.dtype == torch.float32 or x.dtype in HALVES):
        return None
    run_stack = labelled(FORWARD, cpu.engine().run_stack)  # type: ignore[union-attr]
    x = x if x.dtype == torch.float32 else x.float()
    found = run_stack(levels.inference, x, *rest, dtype, get_num_threads())
    if found is None or levels.form == "step" or found[0].dtype is dtype:
        return found
    return found[0].to(dtype), found[1]


def _described(key: Any, describe: Callable[..., Levels | None], module: Any) -> Levels | None:
    """None is not kept: its key may hold a user's function, and so keep their model alive."""
    if len(_known) >= CACHE_SIZE:
        _known.clear()
    levels = describe(module, *key[1])
    return levels and _known.setdefault(key, levels)


def _train(
    levels: Levels,
    x: Any,
    state: State,
    states: Sequence[Any],
    weights: list[Any],
    masks: Masks | None,
    may_mix: bool,
) -> Any:
    """For single steps, and for batched sequences with no frozen weight.

    The general entrance spares a frozen weight's work.
    """
    # A checkpoint must save the same tensors when it recomputes, and a dispatch mode may close this
    # entrance for just one of its two passes. So both take the general one.
    if type(x) not in _READABLE or checkpoints.innermost() is not None:
        return None
    if not may_mix and (found := _one_step(levels, x, state, states, weights, masks)) is not None:
        return found
    is_packed = masks is not None and masks[1] is not None
    if levels.form == "step" or x.dim() != 3 - is_packed:
        return None
    for weight in weights:
        if not getattr(weight, "requires_grad", False):
            return None
    if is_cell := levels.form == "unroll":  # autograd's node takes states as a layer has them
        if not all(type(h) in _READABLE for h in states):
            return None
        states = tuple([h[None] for h in states])
        state = states if isinstance(state, tuple) else states[0] if states else None
    arguments = (levels.training[x.requires_grad], x, state, weights, None, masks, may_mix)
    inputs = (x,) if masks is None or masks[2] is None else (x, masks[2])
    operands = derivatives.steady((*inputs, *states, *weights))
    if (found := fused.record(_start, (levels, arguments), *operands)) is None:
        return None
    # A view would refuse the user's ``detach_()``.
    finals = tuple([torch.squeeze_copy(h, 0) for h in found[1:]]) if is_cell else found[1:]
    return found[0], finals if len(finals) == 2 else finals[0]


def _one_step(
    levels: Levels,
    x: Tensor,
    state: State,
    states: Sequence[Any],
    weights: list[Any],
    masks: Masks | None,
) -> Any:
    """A call of one step, as in a user's own loop; None for any other."""
    is_step = levels.form == "step" or _has_one_step(levels, x, masks)
    if not (is_step and autograd.CAN_TELL_PASSES) or x.numel() >= levels.step_limit:
        return None
    count = len(levels.lowest.states)
    if state is None:
        states = (None,) * count
    elif isinstance(state, tuple) != (count > 1) or NoneType in map(type, states):
        return None  # the engine would take a missing part for zeros
    if (found := stepping.run(levels.step(), (x, *states), weights)) is None:
        return None
    state = found[-2] if count == 1 else found[-1 - count : -1]
    return state if levels.form == "step" else (found[0], state)


def _has_one_step(levels: Levels, x: Tensor, masks: Masks | None) -> bool:
    """In one direction, and with no mask."""
    if x.dim() != 3 or x.shape[levels.batch_first] != 1 or len(levels.reverse) != 1:
        return False
    return masks is None or all(mask is None for mask in masks)


def _start(
    call: tuple[Levels, Any], operands: Tensors
) -> tuple[fused.Loop, Tensors, Tensors] | None:
    levels, arguments = call
    found = labelled(FORWARD, cpu.engine().run_stack)(*arguments, get_num_threads())  # type: ignore[union-attr]
    if found is None:
        return None
    y, state, kept = found
    finals = state if type(state) is tuple else (state,)
    lengths, batch_sizes, _ = arguments[5] or (None, None, None)
    steps = (kept[0] if batch_sizes is None else batch_sizes).shape[0]
    walk = Walk(steps, finals[0].shape[1], levels.reverse, levels.batch_first, lengths, batch_sizes)
    walk, wanted = walk.kept(), arguments[0][0].wanted
    prepared = levels.prepared if batch_sizes is None and y.dtype not in HALVES else None
    loop = fused.Loop(levels.lowest, walk, setting.name, "cpu", wanted, levels.above, prepared)
    return loop, (y, *finals), kept
