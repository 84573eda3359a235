"""A layer's forward pass: its arguments in any of torch's forms become one call of a time loop."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnncells.backends import cpu
from rnncells.backends.int8 import Int8Weight
from rnncells.backends.walk import Walk
from rnncells.capture.probe import is_in_step
from rnncells.compat.layers import WEIGHT_NAMES, registered
from rnncells.compat.modes import is_observed
from rnncells.compat.trees import tree_leaves
from rnncells.compiler.tracing.trace import Results, Tensors
from rnncells.nn import checks, compiled
from rnncells.nn.config import Config, Sizes, config_of, sizes_of
from rnncells.nn.levels import levels_for
from rnncells.runtime import entrance, floor, routing, shortcut
from rnncells.runtime.admission import card
from rnncells.runtime.compaction import Compaction, real_steps
from rnncells.runtime.entrance import Call
from rnncells.runtime.floor import repeats
from rnncells.runtime.floor.stock import Stock
from rnncells.runtime.masks import as_flags, as_lengths, as_resets, reset_flags

options = operator.itemgetter(*Config._fields, "batch_first", "training", "dropout")


def levels_of(layer: torch.nn.RNNBase) -> shortcut.Levels | None:
    """For the shortcut of a call with no resets; None if there is dropout between the levels."""
    return (
        None
        if _dropout_of(layer)
        else _described(layer, config_of(layer), layer.batch_first, False)
    )


def with_mask(layer: torch.nn.RNNBase, x: Any, hx: Any, mask: Any) -> Any:
    """The shortcut's results, or None. The engine skips steps where they lie, and moves nothing."""
    if type(mask) is not Tensor or mask.dtype != torch.bool:
        return None
    return shortcut.run(layer, options, levels_of, (), x, hx, (mask, None, None))


def _described(layer: Any, config: Config, batch_first: bool, has_resets: bool) -> shortcut.Levels:
    return levels_for(config, batch_first, has_resets)


def _no_options(own: dict[str, Any]) -> None:
    """For levels that the arguments of ``_described`` describe in full."""


def _dropout_of(layer: torch.nn.RNNBase) -> float:
    return layer.dropout if layer.num_layers > 1 and layer.training else 0


def run(
    layer: torch.nn.RNNBase, input: Any, hx: Any, lengths: Any, resets: Any, mask: Any
) -> tuple[Any, Any]:
    """``Layer.forward`` for any call. It checks the arguments, and says what is wrong."""
    output: Any
    if isinstance(input, PackedSequence):
        output, states = _packed(layer, input, hx, lengths, resets, mask)
    else:
        output, states = _padded(layer, input, hx, lengths, resets, mask)
    return output, tuple(states) if len(states) == 2 else states[0]


def _padded(
    layer: torch.nn.RNNBase, x: Any, hx: Any, lengths: Any, resets: Any, mask: Any
) -> tuple[Tensor, Tensors]:
    checks.check_padded(x)
    sizes, shape = sizes_of(layer), x.shape
    weights, batched = _weights(layer, sizes, x), len(shape) == 3
    batch_first = batched and bool(layer.batch_first)
    steps, batch = shape[int(batch_first)], shape[int(not batch_first)] if batched else 1
    states = _states(sizes, hx, x, (sizes.entries, batch) if batched else (sizes.entries,))
    if lengths is not None:
        lengths = as_lengths(lengths, steps, batch if batched else None)
    walk = Walk(steps, batch, sizes.reverse, batch_first, lengths)
    if resets is not None:
        resets = as_resets(resets, walk, batched, x.device)
    if mask is not None:
        mask = real_steps(walk, as_flags("mask", mask, walk, batched))
        if batched and resets is None and (found := with_mask(layer, x, hx, walk.time_major(mask))):
            return found[0], tree_leaves(found[1])
    if not batched:
        x, states = x.unsqueeze(1), [h.unsqueeze(1) for h in states]
    if mask is not None:
        moves = Compaction(walk._replace(lengths=None), mask, resets)
        x, walk, resets = moves.compact(x), moves.walk, moves.resets
    y, states = _loop(layer, sizes, weights, x, states, hx is not None, walk, resets)
    y = y if mask is None else moves.spread(y)
    return (y, states) if batched else (y.squeeze(1), [h.squeeze(1) for h in states])


def _packed(
    layer: torch.nn.RNNBase, input: PackedSequence, hx: Any, lengths: Any, resets: Any, mask: Any
) -> tuple[PackedSequence, Tensors]:
    (x, batch_sizes, order, inverse), sizes = input, sizes_of(layer)
    batch = checks.check_packed(input, lengths, resets, mask)
    weights, states = _weights(layer, sizes, x), _states(sizes, hx, x, (sizes.entries, batch))
    walk = Walk(batch_sizes.shape[0], batch, sizes.reverse, False, None, batch_sizes)
    states = states if hx is None else _reordered(states, order)
    y, states = _loop(layer, sizes, weights, x, states, hx is not None, walk, None)
    return PackedSequence(y, batch_sizes, order, inverse), _reordered(states, inverse)


def _reordered(states: Tensors, order: Tensor | None) -> Tensors:
    """Between the user's order of rows and that of a packed batch, which is longest first."""
    return states if order is None else [h.index_select(1, order) for h in states]


def _weights(layer: torch.nn.RNNBase, sizes: Sizes, x: Tensor) -> list[Tensor]:
    names = getattr(layer, WEIGHT_NAMES, sizes.names)
    weights = None if is_observed() else registered(layer.__dict__, names)
    weights = weights or [getattr(layer, name) for name in names]
    checks.check_weights(sizes, weights, x)
    return weights


def _states(sizes: Sizes, hx: Any, x: Tensor, leading: tuple[int, ...]) -> Tensors:
    if hx is None:
        h, width = x.new_zeros((*leading, sizes.widths[0])), sizes.widths[-1]
        return (
            [h] * len(sizes.widths)
            if width == sizes.widths[0]
            else [h, h.new_zeros((*leading, width))]
        )
    return checks.checked_states(sizes.widths, hx, x, leading)


def _loop(
    layer: torch.nn.RNNBase,
    sizes: Sizes,
    weights: Tensors,
    x: Tensor,
    states: Tensors,
    has_state: bool,
    walk: Walk,
    resets: Tensor | None,
) -> tuple[Tensor, Tensors]:
    config, rate = sizes.config, _dropout_of(layer)
    if is_observed() and is_in_step() and _is_one_plain_step(walk, resets, weights):
        return _for_capture(config, weights, x, states, walk, rate)
    is_whole = torch.compiler.is_dynamo_compiling() and resets is None and not rate
    if is_whole and (whole := compiled.run(config, weights, x, states, has_state, walk)):
        return whole[0], whole[1:]
    by_levels = rate and not (card.holds(x) and floor.draws_masks(walk, resets))
    kind = (config, walk.batch_first, resets is None, has_state and states[0].dtype)
    key = None if by_levels else repeats.key_of(kind, x, weights[0], walk)
    if key is not None and key in repeats.known:
        stock = Stock(config.mode, walk, resets, rate)
        if found := floor.run(stock, [x, *states, *weights], None, has_state):
            return found[0], found[1:]
    loop = (sizes.equations, weights, [x], states, walk, resets)
    call = Call(*loop, mode=config.mode, has_state=has_state, dropout=rate)
    if by_levels:
        (y,), finals = entrance.by_levels(call, functools.partial(_levels, layer, config))
    else:
        (y,), finals = _levels(layer, config, call, key)
    return y, finals


def _is_one_plain_step(walk: Walk, resets: Tensor | None, weights: Tensors) -> bool:
    masks = (walk.lengths, walk.batch_sizes, resets)
    is_plain = all(x is None for x in masks) and all(type(w) is not Int8Weight for w in weights)
    return is_plain and walk.steps == 1


def _for_capture(
    config: Config, weights: Tensors, x: Tensor, states: Tensors, walk: Walk, rate: float
) -> tuple[Tensor, Tensors]:
    """Inside a user's step the layer shows itself as torch's own, which capture can take apart."""
    operation, hx = getattr(torch, config.mode.lower()), states if len(states) == 2 else states[0]
    settings = (config.bias, config.num_layers, rate, True, config.bidirectional, walk.batch_first)
    y, *finals = operation(x, hx, weights, *settings)
    return y, finals


def _levels(layer: torch.nn.RNNBase, config: Config, call: Call, key: Any = None) -> Results:
    """Runs all levels, or one. The shortcut may take the call now that it is in a plain form."""
    (x,), walk, resets = call.inputs, call.walk, call.resets
    if x.is_cpu and routing.is_plain_cpu_call() and cpu.engine():
        if call.states[0].shape[0] != config.num_layers * len(walk.reverse):
            config = config._replace(input_size=x.shape[-1], num_layers=1)
        masks = (walk.lengths, walk.batch_sizes, resets)
        if resets is not None:
            masks = (*masks[:2], reset_flags(resets, walk).to(x.dtype))
        state = tuple(call.states) if len(call.states) == 2 else call.states[0]
        form = (config, walk.batch_first, resets is not None)
        if found := shortcut.run(
            layer, _no_options, _described, form, x, state, masks, list(call.params)
        ):
            return found[:1], found[1] if len(call.states) == 2 else found[1:]
    return entrance.run(call, key)
