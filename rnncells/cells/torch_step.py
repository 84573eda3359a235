"""One step of a dense cell by torch's own cell, which is quicker to train than our equations.

It serves the calls that the shortcut does not take. Each function gives None for a call that
torch's cell does not compute exactly as ours does, or that has to be refused.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rnncells.backends.precision import HALVES
from rnncells.cells import equations
from rnncells.cells.gated import GatedCell
from rnncells.compat.layers import registered
from rnncells.compat.modes import is_any_autocast_enabled, is_eager
from rnncells.runtime import routing
from rnncells.runtime.floor.stock import GATES
from rnncells.runtime.setting import setting

_FUNCTIONS = {
    equations.stock(mode, bias): getattr(torch, f"{mode.lower()}_cell")
    for mode in GATES
    for bias in (True, False)
}


def takes(cell: GatedCell) -> bool:
    return cell._equations() in _FUNCTIONS


def step(cell: GatedCell, x: Tensor, state: Any) -> Any:
    """The new state."""
    if not is_eager() or is_any_autocast_enabled():
        return None
    states, params = state if cell.gates == 4 else (state,), registered(cell.__dict__, cell._names)
    if params is None or cell.input_size is None:
        return None
    try:
        function = _FUNCTIONS[cell._equations()]
        if not isinstance(states, tuple | list) or x.dim() != 2:
            return None
        for h in states:  # torch checks the sizes, but would broadcast or promote these
            if h.dim() != 2 or h.dtype != x.dtype:
                return None
        return function(x, state, *params)
    except (AttributeError, KeyError, RuntimeError, TypeError):
        return None


def unroll(cell: GatedCell, inputs: Any, state: Any, time: int) -> tuple[Any, Any] | None:
    """An unroll of one step that is routed to the floor, without the general entrance's cost."""
    if type(inputs) is not Tensor or inputs.dtype in HALVES or setting.log is not None:
        return None
    if setting.name != "auto" or routing.decide([inputs], lambda: cell).name != routing.TORCH:
        return None
    x = inputs.select(time, 0)
    if state is None:
        zeros = x.new_zeros(x.shape[0], cell.hidden_size)
        state = (zeros, zeros) if cell.gates == 4 else zeros
    elif torch.is_grad_enabled():  # torch would save the state itself; see runtime/derivatives.py
        return None
    if (new := step(cell, x, state)) is None:
        return None
    if cell.gates == 4:
        return torch.stack(new[:1], time), new
    # An Elman step saves its result, which the caller may change in place.
    return torch.stack([new], time), new.clone() if cell.gates == 1 and new.requires_grad else new
