"""The steps of the built-in cells. Every layer, cell and back end runs these and no copy of them.

``rnn``, ``gru`` and ``lstm`` are the dense steps. Each takes the names of its parameters, its
options, and then three sequences: parameters, inputs and states. The ``*_gates`` functions are
their elementwise parts, with the gates side by side on axis 1; convolutional cells share them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rnncells.backends.precision import is_autocast
from rnncells.compiler.tracing.trace import Equations, Results, Tensors
from rnncells.runtime.dtypes import result_dtype
from rnncells.runtime.floor.stock import EQUATIONS, GATES

Names = tuple[str, ...]
Activation = str | Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "softsign": F.softsign,
    "softplus": F.softplus,
    "elu": F.elu,
    "selu": F.selu,
    "leaky_relu": F.leaky_relu,
    "swish": F.silu,
    "gelu": F.gelu,
    # Keras changed the slope between versions, so no entry is called just "hard_sigmoid".
    "hard_sigmoid_keras2": lambda x: (0.2 * x + 0.5).clamp(0, 1),
    "hard_sigmoid_keras3": lambda x: (x / 6 + 0.5).clamp(0, 1),
}
_KNOWN = (*ACTIVATIONS.items(), ("tanh", F.tanh), ("relu", F.relu), ("sigmoid", F.sigmoid))


def as_activation(argument: str, activation: Any) -> Activation:
    """The activation's name if it has one. Only names are traced: a callable may change."""
    if isinstance(activation, str):
        if activation not in ACTIVATIONS:
            names = ", ".join(ACTIVATIONS)
            raise ValueError(f"{argument} must be a callable or one of {names}, got {activation!r}")
        return activation
    if not callable(activation) or isinstance(activation, type):
        raise TypeError(f"{argument} must be a name or a function of a tensor, got {activation!r}")
    for name, function in _KNOWN:
        if activation is function:
            return name
    return activation


def stock(mode: str, bias: bool, project: bool = False) -> Equations:
    """The equations of torch's layer with this ``mode``, with parameters in torch's order."""
    names: Names = ("i2h_weight", "h2h_weight")
    names += ("i2h_bias", "h2h_bias") if bias else ()
    names += ("h2r_weight",) if project else ()
    if mode == "LSTM":
        return lstm, names, "tanh", "sigmoid", None, None
    if mode == "GRU":
        return gru, names, "tanh", "sigmoid", True
    return rnn, names, "relu" if mode == "RNN_RELU" else "tanh"


def _apply(activation: Activation, x: Tensor) -> Tensor:
    """A user's activation gets a copy, since it may work in place."""
    return ACTIVATIONS[activation](x) if isinstance(activation, str) else activation(x.clone())


def results(states: Tensors) -> Results:
    """The output, which is the first state in the dtype of autocast, and the states."""
    h = states[0]
    return (h.to(result_dtype(h)) if is_autocast(h) else h,), states


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Under autocast only the product is 16-bit: a forget gate of 0.999 would be 1 in bfloat16."""
    if not is_autocast(x):
        return F.linear(x, weight, bias)
    product = F.linear(x, weight).float()
    return product if bias is None else product + bias


def _gates(x: Tensor, count: int) -> Tensors:
    """As ``chunk``, for which torch's ONNX exporter writes an invalid node at opset 17."""
    return x.split([x.shape[1] // count] * count, 1)


def _clip(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else x.clamp(-limit, limit)


def _norm(x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    return x if gain is None else F.layer_norm(x, gain.shape, gain, bias)


def side_of(p: Mapping[str, Tensor], side: str, rows: slice | None) -> list[Any]:
    """These rows of the weight, bias and norm gain of ``i2h`` or ``h2h``; None if it has none."""
    found = [p.get(f"{side}_{part}") for part in ("weight", "bias", "norm_weight")]
    return [x if x is None or rows is None else x[rows] for x in found]


def _affine(p: Mapping[str, Tensor], side: str, x: Tensor, rows: slice | None = None) -> Tensor:
    """With a layer norm (Ba et al. 2016), the bias is added after it."""
    weight, bias, gain = side_of(p, side, rows)
    return _linear(x, weight, bias) if gain is None else _norm(_linear(x, weight), gain, bias)


def rnn_gates(activation: Activation, from_x: Tensor, from_h: Tensor) -> Tensors:
    return (_apply(activation, from_x + from_h),)


def rnn(
    names: Names, activation: Activation, params: Tensors, inputs: Tensors, states: Tensors
) -> Results:
    """Elman (1990): ``h' = act(W x + U h)``. A layer norm covers the sum."""
    p, (x,), (h,) = dict(zip(names, params, strict=True)), inputs, states
    if "norm_weight" not in p:
        new = rnn_gates(activation, _affine(p, "i2h", x), _affine(p, "h2h", h))
        return results(new)
    total = _linear(x, p["i2h_weight"]) + _linear(h, p["h2h_weight"])
    total = _norm(total, p["norm_weight"], p.get("i2h_bias"))
    h = _apply(activation, total + p["h2h_bias"] if "h2h_bias" in p else total)
    return results((h,))


def gru_reset_gates(recurrent: Activation, x_rz: Tensor, h_rz: Tensor, gated: Tensor) -> Tensors:
    """``r * gated`` and ``z``."""
    r, z = _gates(x_rz + h_rz, 2)
    return _apply(recurrent, r) * gated, _apply(recurrent, z)


def gru_update_gates(
    activation: Activation, x_n: Tensor, h_n: Tensor, z: Tensor, h: Tensor
) -> Tensors:
    n = _apply(activation, x_n + h_n)
    return (n + z * (h - n),)


def gru_gates(
    activation: Activation, recurrent: Activation, from_x: Tensor, from_h: Tensor, h: Tensor
) -> Tensors:
    """Both halves at once, which is possible if the reset comes after the hidden product."""
    (x_rz, x_n), (h_rz, h_n) = from_x.split(2 * h.shape[1], 1), from_h.split(2 * h.shape[1], 1)
    h_n, z = gru_reset_gates(recurrent, x_rz, h_rz, h_n)
    return gru_update_gates(activation, x_n, h_n, z, h)


def gru(
    names: Names,
    activation: Activation,
    recurrent: Activation,
    reset_after: bool,
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
) -> Results:
    """Cho et al. (2014). A layer norm covers r and z together, and n by itself."""
    p, (x,), (h,) = dict(zip(names, params, strict=True)), inputs, states
    if reset_after and "h2h_norm_weight" not in p:
        new = gru_gates(activation, recurrent, _affine(p, "i2h", x), _affine(p, "h2h", h), h)
        return results(new)
    rz, n = slice(0, 2 * h.shape[1]), slice(2 * h.shape[1], None)
    gated = _affine(p, "h2h", h, n) if reset_after else h
    gated, z = gru_reset_gates(recurrent, _affine(p, "i2h", x, rz), _affine(p, "h2h", h, rz), gated)
    h_n = gated if reset_after else _affine(p, "h2h", gated, n)
    new = gru_update_gates(activation, _affine(p, "i2h", x, n), h_n, z, h)
    return results(new)


def lstm_gates(
    activation: Activation,
    recurrent: Activation,
    from_x: Tensor,
    from_h: Tensor,
    c: Tensor,
    p: Mapping[str, Tensor] | None = None,
    cell_clip: float | None = None,
) -> Tensors:
    """The new ``h`` and ``c``; ``p`` may hold peepholes and a norm for ``c``."""
    p = p or {}
    peepholes = p.get("peephole_weight")
    i, f, g, o = _gates(from_x + from_h, 4)
    if peepholes is not None:
        i, f = i + peepholes[0] * c, f + peepholes[1] * c
    c = _clip(_apply(recurrent, f) * c + _apply(recurrent, i) * _apply(activation, g), cell_clip)
    if peepholes is not None:
        o = o + peepholes[2] * c
    shown = _norm(c, p.get("c_norm_weight"), p.get("c_norm_bias"))
    return _apply(recurrent, o) * _apply(activation, shown), c


def lstm(
    names: Names,
    activation: Activation,
    recurrent: Activation,
    cell_clip: float | None,
    proj_clip: float | None,
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
) -> Results:
    """Hochreiter and Schmidhuber (1997); the projection is from Sak et al. (2014)."""
    p, (x,), (h, c) = dict(zip(names, params, strict=True)), inputs, states
    from_x, from_h = _affine(p, "i2h", x), _affine(p, "h2h", h)
    h, c = lstm_gates(activation, recurrent, from_x, from_h, c, p, cell_clip)
    if "h2r_weight" in p:
        h = _clip(_linear(h, p["h2r_weight"]), proj_clip)
    return results((h, c))


# Tells the floor which of these equations torch has an operation for.
for _mode, _bias in itertools.product(GATES, (True, False)):
    for _projects in (False, True) if _mode == "LSTM" else (False,):
        _equations = stock(_mode, _bias, _projects)
        EQUATIONS[_mode, len(_equations[1])] = _equations
