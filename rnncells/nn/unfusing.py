"""A layer as a stack of cells that shares its Parameters. ``weights/fusing.py`` is the way back."""

from __future__ import annotations

from typing import Any

import torch

from rnncells.backends.int8 import store_as_plain_tensors
from rnncells.cells.containers import BidirectionalCell, SequentialRNNCell
from rnncells.cells.dense import DenseCell, GRUCell, LSTMCell, LSTMPCell, RNNCell
from rnncells.cells.dropout import DropoutCell
from rnncells.nn.config import Config, config_of


def unfuse(layer: torch.nn.RNNBase) -> SequentialRNNCell:
    config, stack = config_of(layer), SequentialRNNCell()
    if config.input_size is None:
        raise ValueError("the input size is not known yet; call the layer or load its weights")
    directions = iter(config.attributes())
    for level in range(config.num_layers):
        if level and layer.dropout:
            stack.append(DropoutCell(layer.dropout))
        cells = [_empty_cell(config, level) for _ in config.reverse()]
        for cell in cells:
            for theirs, ours in zip(config.names(), next(directions), strict=True):
                setattr(cell, theirs, parameter(layer, ours, ours))
            store_as_plain_tensors(cell)
        stack.append(BidirectionalCell(*cells) if config.bidirectional else cells[0])
    return stack.train(layer.training)


def _empty_cell(config: Config, level: int) -> DenseCell:
    sizes = config.weight_shapes(level)[0][1], config.hidden_size
    options: dict[str, Any] = {"bias": config.bias, "device": "meta"}
    if config.proj_size:
        return LSTMPCell(*sizes, config.proj_size, **options)
    if config.mode in ("LSTM", "GRU"):
        return (LSTMCell if config.mode == "LSTM" else GRUCell)(*sizes, **options)
    return RNNCell(*sizes, activation=config.mode.removeprefix("RNN_").lower(), **options)


def parameter(module: torch.nn.Module, name: str, label: str) -> torch.nn.Parameter:
    """A weight that can be shared or written to."""
    weight = getattr(module, name)
    if not isinstance(weight, torch.nn.Parameter):
        raise ValueError(
            f"{label} must be a Parameter, got a {type(weight).__name__}; "
            "remove its pruning or parametrization first"
        )
    return weight
