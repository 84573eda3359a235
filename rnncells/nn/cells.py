"""``RNNCell``, ``GRUCell`` and ``LSTMCell`` as torch spells them: state in, state out.

On the CPU they run on the engine, and everything else is torch's own. Under autocast that would
round the state, so it runs in float32, or gives way to our equations where 16-bit products repay
their further operations.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rnncells.backends.precision import is_autocast, widened, without_autocast
from rnncells.cells import equations
from rnncells.compat.layers import PARAMETERS
from rnncells.compat.tracers import may_be_fx_tracing
from rnncells.compiler.tracing.trace import Tensors
from rnncells.nn import symbolic
from rnncells.nn.config import Config
from rnncells.nn.dropin import DropIn
from rnncells.nn.levels import graphs_of
from rnncells.runtime import routing, shortcut

_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_RNN_MODES = {"tanh": "RNN_TANH", "relu": "RNN_RELU"}

# The multiply-adds in a step from which 16-bit products pay. The CPU's is measured, in bfloat16.
# The other is an estimate: there torch's cell is three launches, and the equations are some twenty.
_LEAST_ON_CPU, _LEAST_ELSEWHERE = 2**20, 2**30


def _fused(cell: torch.nn.RNNCellBase, mode: str | None, x: Any, state: Any) -> Any:
    """The new state, or None if the call is torch's to run or to refuse."""
    if mode is None:
        return None
    if may_be_fx_tracing():
        forward = {"LSTM": LSTMCell, "GRU": GRUCell}.get(mode, RNNCell).forward
        if (node := symbolic.node_for(cell, forward, x, state)) is not None:
            return node
    new = shortcut.run(cell, _options, _levels_of, (mode,), x, state)
    if new is None and _is_vector(x) and x.is_cpu and routing.is_plain_cpu_call():
        new = _unbatched(cell, mode, x, state)
    return _under_autocast(cell, mode, x, state) if new is None else new


def _is_vector(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 1


def _unbatched(cell: torch.nn.RNNCellBase, mode: str, x: Tensor, state: Any) -> Any:
    if _is_vector(state):
        state = state.unsqueeze(0)
    elif isinstance(state, tuple) and all(map(_is_vector, state)):
        state = tuple([h.unsqueeze(0) for h in state])
    elif state is not None:
        return None
    new = shortcut.run(cell, _options, _levels_of, (mode,), x.unsqueeze(0), state)
    if new is None:
        return None
    return tuple([h.squeeze(0) for h in new]) if mode == "LSTM" else new.squeeze(0)


def _options(own: dict[str, Any]) -> tuple[int, int, bool]:
    """The sizes, and whether there is a bias: one may be assigned to a cell made without."""
    found = own[PARAMETERS]
    has_none = found.get("bias_ih", own) is found.get("bias_hh", own) is None
    return own["input_size"], own["hidden_size"], not has_none


def _levels_of(cell: torch.nn.RNNCellBase, mode: str) -> shortcut.Levels | None:
    input_size, hidden_size, bias = _options(vars(cell))
    if not (input_size and hidden_size):
        return None
    graphs = graphs_of(Config(mode, input_size, hidden_size, 1, bias, False, 0), False)
    return shortcut.Levels(graphs, _NAMES if bias else _NAMES[:2], "step", has_torch_cell=True)


def _under_autocast(cell: Any, mode: str, x: Any, state: Any) -> Any:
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
    x, *states = (t if t.dim() == 2 else t[None] for t in (x, *states))
    weights = [w for name in _NAMES if (w := getattr(cell, name)) is not None]
    if len(weights) == 3:
        weights.insert(2 if cell.bias_ih is None else 3, torch.zeros_like(weights[2]))
    if _products_dominate(x, weights):
        function, *options = equations.stock(mode, len(weights) == 4)
        new = function(*options, weights, [x], widened(states))[1]
    else:
        new = _in_float32(mode, x, states, weights)
    new = new if len(shape) == 2 else [h[0] for h in new]
    return tuple(new) if mode == "LSTM" else new[0]


def _products_dominate(x: Tensor, weights: Tensors) -> bool:
    """Always while compiling: the gates are then fused, and the batch size may be left open."""
    rows = x.shape[0]
    if torch.compiler.is_dynamo_compiling() or not isinstance(rows, int):
        return True
    least = _LEAST_ON_CPU if x.is_cpu else _LEAST_ELSEWHERE
    return rows * (weights[0].numel() + weights[1].numel()) >= least


def _in_float32(mode: str, x: Tensor, states: Tensors, weights: Tensors) -> Tensors:
    function, (x, *states) = getattr(torch, f"{mode.lower()}_cell"), widened([x, *states])
    with without_autocast(x):
        new = function(x, states if mode == "LSTM" else states[0], *widened(weights))
    return new if mode == "LSTM" else [new]


class RNNCell(DropIn, torch.nn.RNNCell):
    """``torch.nn.RNNCell``, faster on the CPU."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        new = _fused(self, _RNN_MODES.get(self.nonlinearity), input, hx)
        return super().forward(input, hx) if new is None else new


class GRUCell(DropIn, torch.nn.GRUCell):
    """``torch.nn.GRUCell``, faster on the CPU."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        new = _fused(self, "GRU", input, hx)
        return super().forward(input, hx) if new is None else new


class LSTMCell(DropIn, torch.nn.LSTMCell):
    """``torch.nn.LSTMCell``, faster on the CPU."""

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        new = _fused(self, "LSTM", input, hx)
        return super().forward(input, hx) if new is None else new
