"""What a layer's constructor arguments imply: its step, directions and shapes."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import torch

from rnncells.cells import equations
from rnncells.compiler.ir.graph import CACHE_SIZE
from rnncells.compiler.tracing.trace import Equations, Shapes


class Config(NamedTuple):
    """A layer's options, under the names of its attributes."""

    mode: str
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    bidirectional: bool
    proj_size: int

    def equations(self) -> Equations:
        return equations.stock(self.mode, self.bias, self.proj_size > 0)

    def names(self) -> tuple[str, ...]:
        """What a cell calls the weights of one direction of one level."""
        return self.equations()[1]

    def attributes(self) -> list[list[str]]:
        """What the layer calls the weights of each level and direction."""
        kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * bool(self.bias)]
        kinds += ["weight_hr"] if self.proj_size else []
        return [
            [f"{kind}_l{level}{'_reverse' if reverse else ''}" for kind in kinds]
            for level in range(self.num_layers)
            for reverse in self.reverse()
        ]

    def all_names(self) -> tuple[str, ...]:
        """Of all weights, in torch's order."""
        return tuple([name for names in self.attributes() for name in names])

    def reverse(self) -> tuple[bool, ...]:
        """Whether each direction runs backward."""
        return (False, True) if self.bidirectional else (False,)

    def state_widths(self) -> tuple[int, ...]:
        if self.mode == "LSTM":
            return self.proj_size or self.hidden_size, self.hidden_size
        return (self.hidden_size,)

    def weight_shapes(self, level: int) -> Shapes:
        """Of one direction of one level of the stack."""
        gates = {"LSTM": 4, "GRU": 3}.get(self.mode, 1) * self.hidden_size
        width = self.state_widths()[0]
        inputs = width * len(self.reverse()) if level else self.input_size
        biases = ((gates,), (gates,)) if self.bias else ()
        projection = ((width, self.hidden_size),) if self.proj_size else ()
        return (gates, inputs), (gates, width), *biases, *projection

    def all_shapes(self) -> Shapes:
        """Of all weights, in torch's order."""
        levels = [self.weight_shapes(i) * len(self.reverse()) for i in range(self.num_layers)]
        return tuple([shape for level in levels for shape in level])


def config_of(layer: torch.nn.RNNBase) -> Config:
    return Config(*[getattr(layer, name) for name in Config._fields])


class Sizes(NamedTuple):
    """What each call needs of a ``Config``, worked out once."""

    config: Config
    equations: Equations
    reverse: tuple[bool, ...]
    entries: int  # along the first axis of each state
    widths: tuple[int, ...]  # of the states
    names: tuple[str, ...]  # of the weights
    shapes: Shapes  # of the weights


def sizes_of(layer: torch.nn.RNNBase) -> Sizes:
    if torch.compiler.is_dynamo_compiling():  # it would warn of the cache
        return _sizes(*config_of(layer))
    return _cached_sizes(*_fields(layer))


def _sizes(*fields: Any) -> Sizes:
    config = Config(*fields)
    reverse, weights = config.reverse(), (config.all_names(), config.all_shapes())
    entries = config.num_layers * len(reverse)
    return Sizes(config, config.equations(), reverse, entries, config.state_widths(), *weights)


_fields = operator.attrgetter(*Config._fields)
_cached_sizes = functools.lru_cache(CACHE_SIZE)(_sizes)
