"""What a layer's constructor arguments imply: its step, directions and shapes."""

from __future__ import annotations

from typing import NamedTuple

import torch

from rnncells.cells import equations
from rnncells.compiler.tracing.trace import Equations, Shapes


class Config(NamedTuple):
    """The fields are attributes of the layer."""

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

    def level(self, index: int) -> Config:
        """One level of the stack, as a layer."""
        return self._replace(input_size=self.weight_shapes(index)[0][1], num_layers=1)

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
    return Config(
        layer.mode,
        layer.input_size,
        layer.hidden_size,
        layer.num_layers,
        layer.bias,
        layer.bidirectional,
        layer.proj_size,
    )
