"""A dense cell's short ways: to the CPU engine in inference, and else to torch's own cell."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.precision import HALVES
from rnncells.backends.walk import Walk
from rnncells.cells import equations
from rnncells.cells.gated import GatedCell, LSTMState
from rnncells.compat.modes import is_any_autocast_enabled, is_observed
from rnncells.compiler.ir.graph import CACHE_SIZE, Unfusable
from rnncells.compiler.tracing.trace import Equations, trace
from rnncells.runtime import floor, routing, shortcut
from rnncells.runtime.floor import stock

# One step is too short to repay a fused backward pass, so torch's own cells train it if they can.
_TORCH_STEPS: dict[Equations, Any] = {
    equations.stock(mode, bias): function
    for bias in (True, False)
    for mode, function in (
        ("RNN_TANH", torch.rnn_tanh_cell),
        ("RNN_RELU", torch.rnn_relu_cell),
        ("GRU", torch.gru_cell),
        ("LSTM", torch.lstm_cell),
    )
}

for _mode, _bias, _project in itertools.product(stock.GATES, (True, False), (True, False)):
    if _mode == "LSTM" or not _project:
        _equations = equations.stock(_mode, _bias, _project)
        stock.EQUATIONS[_mode, len(_equations[1])] = _equations

_routes: dict[Any, shortcut.Route] = {}


def step(cell: GatedCell, x: Any, state: Any) -> Any:
    """The new state, or None if the call is for the general route to run or to refuse."""
    if state is not None and routing.is_plain_cpu_call():
        own = cell.__dict__
        if route := _route(cell, own, ("step",)):
            new = shortcut.run(route, x, state, own, own["_names"])
            if new is not None:
                return new
    return None if is_observed() or routing.transform_in_use() else _torchs_step(cell, x, state)


def unroll(cell: GatedCell, inputs: Any, state: Any, walk: Walk) -> tuple[Any, Any] | None:
    """As ``step``, for a sequence with no resets."""
    if not (routing.is_plain_cpu_call() and cell._starts_at_zero() and cell._is_as_written()):
        return None
    own, masks = cell.__dict__, (walk.lengths, None, None)
    route = _route(cell, own, ("unroll", walk.reverse, walk.batch_first))
    found = shortcut.run(route, inputs, state, own, own["_names"], masks) if route else None
    if found is None and route and walk.steps == 1 and walk.lengths is None:
        found = _torchs_unroll(cell, inputs, state, int(walk.batch_first))
    return (found[0], LSTMState(*found[1])) if found and cell.gates == 4 else found


def _route(cell: GatedCell, own: dict[str, Any], call: tuple[Any, ...]) -> shortcut.Route | None:
    """``call`` has the arguments of ``Route`` after the graphs."""
    try:
        key = type(cell)._options(own), call
        return _routes.get(key) or _add_route(cell, key, call)
    except (KeyError, TypeError):  # an option is a module, is computed, or has no hash
        return None


def _add_route(cell: GatedCell, key: Any, call: tuple[Any, ...]) -> shortcut.Route | None:
    if cell.input_size is None or not cell._has_named_activations():
        return None
    params = (cell._input_weight_shape(cell.input_size), *cell._shapes.values())
    states = tuple(shape[1:] for shape in cell._state_shapes(torch.empty(0, device="meta")))
    try:
        graph = trace(cell._equations(), ((cell.input_size,),), states, params).graph
    except (RuntimeError, Unfusable):
        return None
    if len(_routes) >= CACHE_SIZE:
        _routes.clear()
    # Under autocast a step's output is not its state, which is all that the engine gives.
    route = shortcut.Route([graph], *call, takes_autocast=call[0] != "step")  # type: ignore[misc]
    return _routes.setdefault(key, route)


def _torchs_unroll(cell: GatedCell, inputs: Any, state: Any, time: int) -> tuple[Any, Any] | None:
    """One step where no kernel runs, which is over before the general route has checked it."""
    if type(inputs) is not Tensor or inputs.dtype in HALVES or not floor.reason(inputs):
        return None
    x = inputs.select(time, 0)
    if state is None:
        zeros = x.new_zeros(x.shape[0], cell.hidden_size)
        state = (zeros, zeros) if cell.gates == 4 else zeros
    elif torch.is_grad_enabled():  # the general route keeps it from ``state.data = new``
        return None
    if (new := _torchs_step(cell, x, state)) is None:
        return None
    if cell.gates == 4:
        return torch.stack(new[:1], time), new
    # An Elman step saves its result, which the caller may change in place.
    return torch.stack([new], time), new.clone() if cell.gates == 1 and new.requires_grad else new


def _torchs_step(cell: GatedCell, x: Tensor, state: Any) -> Any:
    states = state if cell.gates == 4 else (state,)
    params = shortcut.registered(cell.__dict__, cell._names)
    if params is None or cell.input_size is None or is_any_autocast_enabled():
        return None
    try:
        function = _TORCH_STEPS[cell._equations()]
        if not isinstance(states, tuple | list) or x.dim() != 2:
            return None
        for h in states:  # torch checks the sizes, but would broadcast or promote these
            if h.dim() != 2 or h.dtype != x.dtype:
                return None
        return function(x, state, *params)
    except (AttributeError, KeyError, RuntimeError, TypeError):
        return None
