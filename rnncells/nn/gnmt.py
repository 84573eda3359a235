"""The encoder of Google's neural machine translation system."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.cells.base import Cell, as_cell
from rnncells.cells.containers import BidirectionalCell
from rnncells.cells.dense import GRUCell, LSTMCell, RNNCell
from rnncells.cells.options import check_size
from rnncells.runtime.states import describe

_CELLS: dict[str, Callable[[int | None, int], Cell]] = {
    "lstm": LSTMCell,
    "gru": GRUCell,
    "relu_rnn": functools.partial(RNNCell, activation="relu"),
    "tanh_rnn": RNNCell,
}


class GNMTEncoder(torch.nn.Module):
    """Bidirectional layers, then one-way layers with residual connections (Wu et al. 2016).

    Dropout follows every layer. With ``use_residual``, each layer after the first one-way layer
    then adds its input.

    Args:
        cell_type: ``"lstm"``, ``"gru"``, ``"relu_rnn"``, ``"tanh_rnn"``, or a function from
            ``(input_size, hidden_size)`` to a cell whose output is ``hidden_size`` wide.
    """

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 2,
        num_bi_layers: int = 1,
        cell_type: str | Callable[[int | None, int], Cell] = "lstm",
        dropout: float = 0.0,
        use_residual: bool = True,
    ) -> None:
        super().__init__()
        if not 0 <= num_bi_layers <= check_size("num_layers", num_layers):
            raise ValueError(f"num_bi_layers must be from 0 to {num_layers}, got {num_bi_layers}")
        make = _CELLS.get(cell_type) if isinstance(cell_type, str) else cell_type
        if not callable(make):
            raise ValueError(
                f"cell_type must be one of {', '.join(_CELLS)} or a function, got {cell_type!r}"
            )
        self.num_bi_layers, self.use_residual = num_bi_layers, use_residual
        self.dropout = torch.nn.Dropout(dropout)
        self.rnn_cells = torch.nn.ModuleList()
        for level in range(num_layers):
            directions = 2 if level < num_bi_layers else 1
            cells = [
                as_cell("cell_type's result", make(input_size, hidden_size))
                for _ in range(directions)
            ]
            self.rnn_cells.append(BidirectionalCell(*cells) if directions == 2 else cells[0])
            input_size = directions * hidden_size

    def forward(
        self, inputs: Tensor, states: Sequence[Any] | None = None, *, lengths: Any = None
    ) -> tuple[Tensor, list[Any]]:
        """Encodes ``(B, T, features)``; gives the outputs and one cell state per layer.

        A bidirectional layer takes a pair of initial states, and gives its backward cell's.
        """
        count = len(self.rnn_cells)
        states = [None] * count if states is None else states
        if not isinstance(states, tuple | list) or len(states) != count:
            raise ValueError(
                f"states must have one entry for each of {count} layers, got {describe(states)}"
            )
        finals = []
        for level, (cell, state) in enumerate(zip(self.rnn_cells, states, strict=True)):
            assert isinstance(cell, Cell)
            outputs, state = cell.unroll(inputs, state, lengths=lengths, batch_first=True)
            finals.append(state[1] if level < self.num_bi_layers else state)
            outputs = self.dropout(outputs)
            inputs = (
                outputs + inputs if self.use_residual and level > self.num_bi_layers else outputs
            )
        return inputs, finals
