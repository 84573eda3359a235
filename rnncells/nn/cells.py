"""``RNNCell``, ``GRUCell`` and ``LSTMCell`` as torch spells them: state in, state out.

Inference on the CPU runs on the engine. One step is too short to repay a fused backward pass, so
everything else is torch's own. Under autocast that runs in float32, as it would round the state.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from rnncells.backends import choice, stacked
from rnncells.backends.dtypes import is_autocast, widened, without_autocast
from rnncells.compiler import plan
from rnncells.nn import direct
from rnncells.nn.config import Config

_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_RNN_MODES = {"tanh": "RNN_TANH", "relu": "RNN_RELU"}


def _fused(cell: torch.nn.RNNCellBase, mode: str | None, x: Any, state: Any) -> Any:
    """The new state, or None if the call is torch's to run or to refuse."""
    if mode is None:
        return None
    if choice.is_plain_cpu_call():
        own = cell.__dict__
        found = own["_parameters"]
        bias = not (found.get("bias_ih", cell) is found.get("bias_hh", cell) is None)
        route = _route(mode, cell.input_size, cell.hidden_size, bias)
        new = route and stacked.run(route, x, state, own, _NAMES if bias else _NAMES[:2])
        if new is not None:
            return new
    return _in_float32(cell, mode, x, state)


def _in_float32(cell: Any, mode: str, x: Any, state: Any) -> Any:
    """The new state under autocast; None without it, or if the call is torch's to refuse."""
    if not (isinstance(x, Tensor) and is_autocast(x) and x.dim() in (1, 2)):
        return None
    shape, count = (*x.shape[:-1], cell.hidden_size), 2 if mode == "LSTM" else 1
    if state is None:
        states = [x.new_zeros(shape)] * count
    else:
        states = list(state) if mode == "LSTM" else [state]
    if len(states) != count or any(h.shape != shape for h in states):
        return None
    rows = widened([torch.atleast_2d(t) for t in (x, *states)])
    weights: list[Any] = [
        w if w is None else widened([w])[0] for w in (getattr(cell, n) for n in _NAMES)
    ]
    with without_autocast(x):
        if mode != "LSTM":
            return getattr(torch, f"{mode.lower()}_cell")(*rows, *weights).view(shape)
        h, c = torch.lstm_cell(rows[0], rows[1:], *weights)
    return h.view(shape), c.view(shape)


@functools.lru_cache(plan.CACHE_SIZE)
def _route(mode: str, input_size: int, hidden_size: int, bias: bool) -> stacked.Route | None:
    if not (input_size and hidden_size):
        return None
    config = Config(mode, input_size, hidden_size, 1, bias, False, 0)
    return stacked.Route(direct.route(config, False, False).graphs, "step")


class RNNCell(torch.nn.RNNCell):
    """``torch.nn.RNNCell``, faster in inference on the CPU."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        new = _fused(self, _RNN_MODES.get(self.nonlinearity), input, hx)
        return super().forward(input, hx) if new is None else new


class GRUCell(torch.nn.GRUCell):
    """``torch.nn.GRUCell``, faster in inference on the CPU."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        new = _fused(self, "GRU", input, hx)
        return super().forward(input, hx) if new is None else new


class LSTMCell(torch.nn.LSTMCell):
    """``torch.nn.LSTMCell``, faster in inference on the CPU."""

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        return _fused(self, "LSTM", input, hx) or super().forward(input, hx)
