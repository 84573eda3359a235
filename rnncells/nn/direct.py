"""A layer's use of the short way to the CPU engine, ``backends/stacked.py``."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from rnncells.backends import choice, stacked
from rnncells.backends.scan import graph_of
from rnncells.compiler import plan
from rnncells.nn.config import Config

# Of a layer's __dict__, which is three times as quick to read as its attributes.
_options = operator.itemgetter(*Config._fields, "batch_first", "training", "dropout")


def run(layer: torch.nn.RNNBase, x: Any, hx: Any) -> tuple[Any, Any] | None:
    """The result of a call with no mask, whose arguments are unchecked; None if it is refused."""
    if not choice.is_plain_cpu_call():
        return None
    own = layer.__dict__
    try:
        found = _route_for(_options(own))
    except (KeyError, TypeError):  # a subclass computes an option
        return None
    return stacked.run(found, x, hx, own, own["_flat_weights_names"]) if found else None


@functools.lru_cache(plan.CACHE_SIZE)
def _route_for(options: tuple[Any, ...]) -> stacked.Route | None:
    *fields, batch_first, training, dropout = options
    config = Config(*fields)
    if training and dropout and config.num_layers > 1:
        return None
    return route(config, bool(batch_first), False)


@functools.lru_cache(plan.CACHE_SIZE)
def route(config: Config, batch_first: bool, has_resets: bool) -> stacked.Route:
    states = tuple((width,) for width in config.state_widths())
    graphs = [
        graph_of(config.equations(), ((shapes[0][1:],), states, shapes), has_resets or None, True)
        for shapes in map(config.weight_shapes, range(config.num_layers))
    ]
    return stacked.Route(graphs, "layer", config.reverse(), batch_first)
