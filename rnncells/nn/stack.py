"""A layer's forward pass: one time loop per level of the stack, both directions at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnncells.backends import cpu
from rnncells.backends.walk import Walk
from rnncells.compat.modes import is_observed
from rnncells.compiler.tracing.trace import Tensors
from rnncells.nn import checks, cudnn, direct
from rnncells.nn.config import Config, config_of
from rnncells.runtime import floor, routing, shortcut
from rnncells.runtime.dtypes import as_promised
from rnncells.runtime.entrance import reset_flags, scan
from rnncells.runtime.floor.stock import Call
from rnncells.runtime.masks import as_lengths, as_resets

Level = Callable[[Config, Tensor, Tensors, Tensors], tuple[Tensor, Tensors]]  # x, states, weights


def run(layer: torch.nn.RNNBase, input: Any, hx: Any, lengths: Any, resets: Any) -> tuple[Any, Any]:
    names = layer._flat_weights_names
    weights = None if is_observed() else shortcut.registered(layer.__dict__, names)
    weights = weights or [getattr(layer, name) for name in names]
    if isinstance(input, PackedSequence):
        checks.check_packed(input, lengths, resets)
        output, states = _Stack(layer, weights, input.data, hx).run_packed(input, hx)
    else:
        checks.check_padded(input)
        output, states = _Stack(layer, weights, input, hx).run_padded(input, hx, lengths, resets)
    return output, tuple(states) if layer.mode == "LSTM" else states[0]


class _Stack:
    """One call of a layer, with its weights read and checked against the input ``x``."""

    def __init__(self, layer: torch.nn.RNNBase, weights: list[Tensor], x: Tensor, hx: Any) -> None:
        self.layer, self.config, self.weights = layer, config_of(layer), weights
        self.batch_first, self.has_state = layer.batch_first, hx is not None
        self.dropout = layer.dropout if layer.training and layer.num_layers > 1 else 0
        checks.check_weights(self.config, layer._flat_weights_names, weights, x)

    def run_padded(self, x: Tensor, hx: Any, lengths: Any, resets: Any) -> tuple[Any, Tensors]:
        batched = x.dim() == 3
        batch_first = self.batch_first and batched
        x = x if batched else x.unsqueeze(1)
        steps, batch = (x.shape[1], x.shape[0]) if batch_first else (x.shape[0], x.shape[1])
        states = self._initial_states(hx, x, (batch,) if batched else ())
        if lengths is not None:
            lengths = as_lengths(lengths, steps, batch if batched else None)
        walk = Walk(steps, batch, self.config.reverse(), batch_first, lengths)
        if resets is not None:
            resets = as_resets(resets, walk, batched, x.device)
        if batched:
            return self._run(x, states, walk, resets)
        y, states = self._run(x, [h.unsqueeze(1) for h in states], walk, resets)
        return y.squeeze(1), [h.squeeze(1) for h in states]

    def run_packed(self, input: PackedSequence, hx: Any) -> tuple[Any, Tensors]:
        x, batch_sizes, order, inverse = input
        batch = int(batch_sizes[0]) if order is None else order.shape[0]
        states = self._initial_states(hx, x, (batch,))
        walk = Walk(batch_sizes.shape[0], batch, self.config.reverse(), batch_sizes=batch_sizes)
        y, states = self._run(x, states if hx is None else direct.reorder(states, order), walk)
        return PackedSequence(y, batch_sizes, order, inverse), direct.reorder(states, inverse)

    def _initial_states(self, hx: Any, x: Tensor, batch: tuple[int, ...]) -> Tensors:
        leading = (self.config.num_layers * len(self.config.reverse()), *batch)
        if hx is None:
            return [x.new_zeros(*leading, width) for width in self.config.state_widths()]
        checks.check_states(self.config, hx, x, leading)
        return list(hx) if self.config.mode == "LSTM" else [hx]

    def _run(
        self, x: Tensor, states: Tensors, walk: Walk, resets: Tensor | None = None
    ) -> tuple[Tensor, Tensors]:
        whole = functools.partial(self._without_dropout, walk, resets)
        if self.dropout:  # cuDNN's own masks come from a state that checkpointing cannot put back
            return self._by_levels(whole, walk, self.config, x, states, self.weights)
        return whole(self.config, x, states, self.weights)

    def _without_dropout(
        self,
        walk: Walk,
        resets: Tensor | None,
        config: Config,
        x: Tensor,
        states: Tensors,
        weights: Tensors,
    ) -> tuple[Tensor, Tensors]:
        if x.is_cpu and routing.is_plain_cpu_call() and cpu.engine():
            route = direct.route(config, walk.batch_first, resets is not None)
            flags = None if resets is None else reset_flags(resets, walk).to(x.dtype)
            state = tuple(states) if config.mode == "LSTM" else states[0]
            masks = (walk.lengths, walk.batch_sizes, flags)
            if found := shortcut.run(route, x, state, list(weights), None, masks):
                return found[0], found[1] if config.mode == "LSTM" else found[1:]
        routing.keep_for_recomputation()
        call, operands, results = Call(config.mode, walk, resets), [x, *states, *weights], None
        if cudnn.route(self.layer, x, walk.lengths, resets).taken:
            results = floor.attempt(call, operands, cudnn.UNBEATEN, "cuDNN", self.has_state)
        elif why := floor.reason(x):
            results = floor.attempt(call, operands, why, has_state=self.has_state)
        if results:
            (y,), finals = as_promised((results[:1], results[1:]), x, None)
            return y, finals
        level = functools.partial(_scan_level, walk, resets)
        return self._by_levels(level, walk, config, x, states, weights)

    def _by_levels(
        self,
        run_level: Level,
        walk: Walk,
        config: Config,
        x: Tensor,
        states: Tensors,
        weights: Tensors,
    ) -> tuple[Tensor, Tensors]:
        levels = config.num_layers
        count = len(weights) // levels
        sizes = [len(walk.reverse)] * levels  # `chunk` becomes an invalid ONNX node at opset 17
        initial = [h.split(sizes) if levels > 1 else (h,) for h in states]
        finals = []
        for level in range(levels):
            if level and self.dropout:
                x = _dropout(x, self.dropout, walk.batch_first)
            params = weights[level * count : (level + 1) * count]
            x, last = run_level(config.level(level), x, [h[level] for h in initial], params)
            finals.append(last)
        return x, [torch.cat(h) if levels > 1 else h[0] for h in zip(*finals, strict=True)]


def _scan_level(
    walk: Walk, resets: Tensor | None, config: Config, x: Tensor, states: Tensors, params: Tensors
) -> tuple[Tensor, Tensors]:
    (y,), finals = scan(config.equations(), params, [x], states, walk, resets, is_layer=True)
    return y, finals


def _dropout(x: Tensor, rate: float, batch_first: bool) -> Tensor:
    """The mask is drawn time-major, so under one seed it is the mask that torch draws on a CPU."""
    if batch_first:
        return _dropout(x.transpose(0, 1), rate, False).transpose(0, 1)
    return torch.nn.functional.dropout(x.contiguous(), rate)
