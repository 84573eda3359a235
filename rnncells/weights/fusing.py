"""``fuse``: the layer that a stack of cells amounts to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from rnncells.backends.int8 import store_as_plain_tensors
from rnncells.cells.base import Cell, Recurrent
from rnncells.cells.containers import BidirectionalCell, SequentialRNNCell
from rnncells.cells.dense import DenseCell
from rnncells.cells.dropout import DropoutCell
from rnncells.nn.config import Config
from rnncells.nn.layers import GRU, LSTM, RNN, Layer
from rnncells.nn.unfusing import parameter

Named = tuple[str, Any]  # a cell with its path in the stack
_MODES = ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")


def fuse(stack: torch.nn.Module, *, batch_first: bool = False) -> Layer:
    """The layer with the function of a stack of cells, which shares the stack's Parameters.

    Raises ``ValueError``, naming the cell, if the stack is not one that ``unfuse`` could give.
    """
    config, cells = match(stack)
    _check_unchanged(stack)
    if any(cell.input_size is None for _, cell in cells):
        raise ValueError("an input size is not known yet; call the stack or load its weights")
    options: dict[str, Any] = {"dropout": _dropout_of(stack), "batch_first": batch_first}
    options |= {"bias": config.bias, "bidirectional": config.bidirectional, "device": "meta"}
    sizes = (config.input_size, config.hidden_size, config.num_layers)
    layer: Layer
    if config.mode == "LSTM":
        layer = LSTM(*sizes, proj_size=config.proj_size, **options)
    elif config.mode == "GRU":
        layer = GRU(*sizes, **options)
    else:
        layer = RNN(*sizes, nonlinearity=config.mode.removeprefix("RNN_").lower(), **options)
    _share(cells, layer, config)
    layer.flatten_parameters()
    return layer.train(stack.training)


def _share(cells: Sequence[Named], layer: torch.nn.RNNBase, config: Config) -> None:
    """Gives the layer the Parameters of the cells from ``match``."""
    for (path, cell), names in zip(cells, config.attributes(), strict=True):
        for theirs, ours in zip(config.names(), names, strict=True):
            setattr(layer, ours, parameter(cell, theirs, f"{theirs} of {path}"))
    store_as_plain_tensors(layer)


def _members(stack: Any) -> list[Named]:
    stack = stack.cell if isinstance(stack, Recurrent) else stack
    if not isinstance(stack, Cell):
        raise TypeError(f"expected a stack of cells, got {type(stack).__name__}")
    if not isinstance(stack, SequentialRNNCell):
        return [("the cell", stack)]
    return [(f"cell {i}", cell) for i, cell in enumerate(stack)]


def _sides(path: str, level: Any) -> list[Named]:
    if isinstance(level, BidirectionalCell):
        return [(f"{path}.l_cell", level.l_cell), (f"{path}.r_cell", level.r_cell)]
    return [(path, level)]


def match(stack: Any) -> tuple[Config, list[Named]]:
    """The layer that the stack's cells amount to, and the cells by level and direction."""
    levels = [_sides(*member) for member in _members(stack) if type(member[1]) is not DropoutCell]
    if not levels:
        raise ValueError("the stack has no recurrent cell")
    first = _config_of_cell(*levels[0][0], len(levels[0]))
    config = first._replace(num_layers=len(levels))
    for level, sides in enumerate(levels):
        expected = first._replace(input_size=config.weight_shapes(level)[0][1])
        for path, cell in sides:
            found = _config_of_cell(path, cell, len(sides))
            for field, ours, theirs in zip(Config._fields, found, expected, strict=True):
                if ours != theirs and ours is not None:
                    raise ValueError(f"{path} does not fit: its {field} is {ours}, not {theirs}")
    return config, [side for sides in levels for side in sides]


def _config_of_cell(path: str, cell: Any, directions: int) -> Config:
    if isinstance(cell, DenseCell):
        sizes = (cell.input_size, cell.hidden_size, 1)
        for mode in _MODES:
            config = Config(mode, *sizes, cell.bias, directions == 2, cell.projection_size or 0)
            if config.equations() == cell._equations():
                return config
    found = f"{type(cell).__name__}({cell.extra_repr()})"
    raise ValueError(f"{path} does not fit: no fused layer has the equations of {found}")


def _check_unchanged(stack: torch.nn.Module) -> None:
    """Raises if a cell does more than its class says, since a layer would not."""
    for path, cell in reversed(list(stack.named_modules())):  # members before their containers
        if isinstance(cell, Cell) and not (cell._is_as_written() and cell._starts_at_zero()):
            name = f"cell {path}" if path else "the stack"
            raise ValueError(f"{name} does not fit: it has hooks or overridden methods")


def _dropout_of(stack: Any) -> float:
    """The rate between the stack's levels."""
    gaps: list[list[Named]] = [[]]
    for path, cell in _members(stack):
        if type(cell) is not DropoutCell:
            gaps.append([])
        elif cell.p:
            gaps[-1].append((path, cell.p))
    rates = [[rate for _, rate in gap] for gap in gaps]
    for i, gap in enumerate(gaps):
        is_between = 0 < i < len(gaps) - 1
        if gap and not (is_between and all(other == [gap[0][1]] for other in rates[1:-1])):
            raise ValueError(
                f"{gap[0][0]} does not fit: a layer has dropout between all its levels at one "
                "rate, and nowhere else"
            )
    return max((rate for gap in rates for rate in gap), default=0.0)
