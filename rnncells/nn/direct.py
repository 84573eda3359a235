"""A layer's short ways for a call with no resets: to the CPU engine, and to torch's own operation.

Small calls take less time than the general route spends on checks. Whatever does not look right
here goes on to that route, which repairs it or says what is wrong.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnncells.backends.precision import HALVES, is_autocast
from rnncells.backends.walk import Walk
from rnncells.compat.modes import is_observed
from rnncells.compiler.ir.graph import CACHE_SIZE
from rnncells.compiler.tracing.trace import Shapes, Tensors
from rnncells.nn import checks, cudnn
from rnncells.nn.config import Config
from rnncells.runtime import floor, report, routing, shortcut
from rnncells.runtime.entrance import graph_of
from rnncells.runtime.floor import masks
from rnncells.runtime.floor.stock import Call
from rnncells.runtime.masks import as_lengths

# Of a layer's __dict__, which is three times as quick to read as its attributes.
_options = operator.itemgetter(*Config._fields, "batch_first", "training", "dropout")


def run(layer: torch.nn.RNNBase, x: Any, hx: Any) -> tuple[Any, Any] | None:
    """The result from the engine, for unchecked arguments; None if they are refused."""
    if not routing.is_plain_cpu_call():
        return None
    own = layer.__dict__
    try:
        found = _route_for(_options(own))
    except (KeyError, TypeError):  # a subclass computes an option
        return None
    return shortcut.run(found, x, hx, own, own["_flat_weights_names"]) if found else None


def by_torch(layer: torch.nn.RNNBase, input: Any, hx: Any, lengths: Any) -> tuple[Any, Any] | None:
    """As ``run``, from torch's operation, if the call is for that and needs no cast."""
    if is_observed() or report.log.entries is not None:
        return None
    is_packed = type(input) is PackedSequence and lengths is None
    x = input.data if is_packed else input
    if type(x) is not Tensor or x.dim() != 3 - is_packed:
        return None
    if not ((not x.is_cpu and cudnn.route(layer, x, lengths).taken) or floor.reason(x)):
        return None
    if is_autocast(x) or (x.dtype in HALVES and x.is_cpu) or routing.transform_in_use():
        return None
    try:
        form = _form_for(_options(layer.__dict__))
    except (KeyError, TypeError):
        return None
    if not (form and x.numel() and (weights := _weights(form, layer.__dict__, x))):
        return None
    walk = _packed_walk(form, input) if is_packed else _padded_walk(form, x, lengths)
    if (states := _states(form, x, hx, walk.batch)) is None:
        return None
    routing.keep_for_recomputation()
    if is_packed and hx is not None:
        states = reorder(states, input.sorted_indices)
    y, *finals = masks.run(Call(form.mode, walk), [x, *states, *weights])
    if is_packed:
        y, finals = input._replace(data=y), [*reorder(finals, input.unsorted_indices)]
    return y, tuple(finals) if form.mode == "LSTM" else finals[0]


def reorder(states: Tensors, order: Tensor | None) -> Tensors:
    """Between the rows of a packed batch and the user's."""
    return states if order is None else [h.index_select(1, order) for h in states]


class _Form(NamedTuple):
    """What ``by_torch`` needs of a layer's options."""

    mode: str
    reverse: tuple[bool, ...]
    batch_first: bool
    entries: int  # of each state
    widths: tuple[int, ...]  # of the states
    weights: Shapes


def _padded_walk(form: _Form, x: Tensor, lengths: Any) -> Walk:
    steps, batch = x.shape[form.batch_first], x.shape[not form.batch_first]
    lengths = None if lengths is None else as_lengths(lengths, steps, batch)
    return Walk(steps, batch, form.reverse, form.batch_first, lengths)


def _packed_walk(form: _Form, input: PackedSequence) -> Walk:
    sizes = checks.checked_batch_sizes(input)
    return Walk(len(sizes), sizes[0], form.reverse, False, None, input.batch_sizes)


def _weights(form: _Form, own: dict[str, Any], x: Tensor) -> Tensors | None:
    weights, dtype = shortcut.registered(own, own["_flat_weights_names"]), x.dtype
    if weights is None or x.shape[-1] != form.weights[0][1]:
        return None
    for weight, shape in zip(weights, form.weights, strict=True):
        if type(weight) is not torch.nn.Parameter or weight.shape != shape or weight.dtype != dtype:
            return None
    return weights


def _states(form: _Form, x: Tensor, hx: Any, batch: int) -> Tensors | None:
    if hx is None:
        return [x.new_zeros((form.entries, batch, width)) for width in form.widths]
    states = hx if form.mode == "LSTM" else (hx,)
    if type(states) is not tuple or len(states) != len(form.widths):
        return None
    for h, width in zip(states, form.widths, strict=True):
        if type(h) is not Tensor or h.shape != (form.entries, batch, width) or h.dtype != x.dtype:
            return None
    return states


def _without_dropout(options: tuple[Any, ...]) -> tuple[Config, bool] | None:
    """The layer's config and ``batch_first``; None if it has masks to draw."""
    *fields, batch_first, training, dropout = options
    config = Config(*fields)
    return None if training and dropout and config.num_layers > 1 else (config, bool(batch_first))


@functools.lru_cache(CACHE_SIZE)
def _form_for(options: tuple[Any, ...]) -> _Form | None:
    if not (found := _without_dropout(options)):
        return None
    config, batch_first = found
    entries, widths = config.num_layers * len(config.reverse()), config.state_widths()
    return _Form(config.mode, config.reverse(), batch_first, entries, widths, config.all_shapes())


@functools.lru_cache(CACHE_SIZE)
def _route_for(options: tuple[Any, ...]) -> shortcut.Route | None:
    found = _without_dropout(options)
    return route(*found, False) if found else None


@functools.lru_cache(CACHE_SIZE)
def route(config: Config, batch_first: bool, has_resets: bool) -> shortcut.Route:
    states = tuple((width,) for width in config.state_widths())
    graphs = [
        graph_of(config.equations(), ((shapes[0][1:],), states, shapes), has_resets or None, True)
        for shapes in map(config.weight_shapes, range(config.num_layers))
    ]
    return shortcut.Route(graphs, "layer", config.reverse(), batch_first)
