"""The convolutional cells (Shi et al. 2015): dense cells with convolutions for products.

An unroll convolves all inputs at once. Each step then convolves ``h`` in torch and runs the gate
arithmetic as one fused call. Channels lie last in memory, so each position is a row of that call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rnncells.backends.precision import is_autocast, widened, without_autocast
from rnncells.backends.walk import Walk
from rnncells.capture.step import CONVOLUTION, Step
from rnncells.cells import equations
from rnncells.cells.base import zero_padding
from rnncells.cells.equations import Activation, Results, Tensors
from rnncells.cells.gated import GatedCell, Shape
from rnncells.cells.options import check_size, fixed
from rnncells.cells.stepwise import channels_last
from rnncells.compiler.tracing.trace import Equations
from rnncells.runtime import entrance
from rnncells.runtime.entrance import Call

Sizes = int | Sequence[int]


def _per_axis(name: str, value: Any, rank: int, least: int = 1) -> Shape:
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * rank
    if len(values) != rank:
        raise ValueError(f"{name} must be an int or {rank} of them, got {value!r}")
    return tuple(check_size(name, size, least) for size in values)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, pad: Any, dilate: Shape) -> Tensor:
    if len(dilate) == 1:  # conv1d would move the channels back to the front
        pad = pad if pad == "same" else (0, *pad)
        return _convolve(x.unsqueeze(2), weight.unsqueeze(2), bias, pad, (1, *dilate)).squeeze(2)
    return (F.conv2d if len(dilate) == 2 else F.conv3d)(x, weight, bias, 1, pad, dilate)


def _plainly(gates: Equations, *tensors: Tensor) -> Tensors:
    """Under autocast only the convolutions are 16-bit."""
    return gates[0](*gates[1:], *(widened(tensors) if is_autocast(tensors[0]) else tensors))


def _stateless(gates: Equations, params: Tensors, inputs: Tensors, states: Tensors) -> Results:
    return _plainly(gates, *inputs), ()


def _fused(gates: Equations, *tensors: Tensor) -> Tensors:
    """``_plainly`` as a loop of one step, whose rows are all positions in the batch."""
    rows = [x.movedim(1, -1).flatten(0, -2).unsqueeze(0) for x in tensors]
    rows = widened(rows) if is_autocast(rows[0]) else rows
    with without_autocast(rows[0]):
        results, _ = entrance.run(
            Call((_stateless, gates), (), rows, (), Walk(1, rows[0].shape[1]))
        )
    batch, _, *size = tensors[0].shape
    return [y.view(batch, *size, y.shape[-1]).movedim(-1, 1) for y in results]


def _recur(
    run: Callable[..., Tensors],
    options: tuple[Any, ...],
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
) -> Results:
    """A step whose input has been convolved already; the result of that is its last input."""
    names, gates, activations, reset_after, dilate = options
    p, from_x, h = dict(zip(names, params, strict=True)), inputs[-1], states[0]

    def from_h(x: Tensor, rows: slice | None = None) -> Tensor:
        weight, bias, _ = equations.side_of(p, "h2h", rows)
        pad = tuple(d * (k // 2) for d, k in zip(dilate, weight.shape[2:], strict=True))
        return _convolve(x, weight, bias, pad, dilate)

    if gates == 1:
        new = run((equations.rnn_gates, *activations), from_x, from_h(h))
    elif gates == 4:
        new = run((equations.lstm_gates, *activations), from_x, from_h(h), states[1])
    elif reset_after:
        new = run((equations.gru_gates, *activations), from_x, from_h(h), h)
    else:
        edge = 2 * h.shape[1]
        (x_rz, x_n), h_rz = from_x.split(edge, 1), from_h(h, slice(0, edge))
        gated, z = run((equations.gru_reset_gates, activations[1]), x_rz, h_rz, h)
        h_n = from_h(gated, slice(edge, None))
        new = run((equations.gru_update_gates, activations[0]), x_n, h_n, z, h)
    return equations.results(new)


def _from_input(geometry: tuple[Any, Shape], names: Any, params: Tensors, x: Tensor) -> Tensor:
    weight, bias, _ = equations.side_of(dict(zip(names, params, strict=True)), "i2h", None)
    return _convolve(x, weight, bias, *geometry)


def _whole_step(
    run: Callable[..., Tensors],
    geometry: tuple[Any, Shape],
    options: tuple[Any, ...],
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
) -> Results:
    from_x = _from_input(geometry, options[0], params, inputs[0])
    return _recur(run, options, params, [from_x], states)


class ConvCell(GatedCell):
    """A cell on inputs of shape ``(B, in_channels, *size)``; all convolutions have stride 1.

    Args:
        in_channels: None infers it at the first call or ``load_state_dict``.
        i2h_kernel, i2h_pad, i2h_dilate: the input convolution; an int, or one per axis. It sets
            the state's size, which ``i2h_pad="same"`` keeps equal to the input's.
        h2h_kernel, h2h_dilate: the convolution of ``h``. Its kernel is odd and it keeps the size.
    """

    rank: int
    reset_after = True

    def __init__(
        self,
        in_channels: int | None,
        hidden_channels: int,
        i2h_kernel: Sizes,
        h2h_kernel: Sizes,
        *,
        i2h_pad: Sizes | str = 0,
        i2h_dilate: Sizes = 1,
        h2h_dilate: Sizes = 1,
        activation: Activation = "tanh",
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        inputs = None if in_channels is None else check_size("in_channels", in_channels)
        hidden = check_size("hidden_channels", hidden_channels)
        super().__init__(inputs, hidden, bias, activation=activation)
        self.i2h_kernel = _per_axis("i2h_kernel", i2h_kernel, self.rank)
        self.h2h_kernel = _per_axis("h2h_kernel", h2h_kernel, self.rank)
        if not all(size % 2 for size in self.h2h_kernel):
            raise ValueError(f"h2h_kernel must be odd on every axis, got {h2h_kernel!r}")
        if isinstance(i2h_pad, str) and i2h_pad != "same":
            raise ValueError(f'i2h_pad must be "same" or sizes, got {i2h_pad!r}')
        self.i2h_pad = i2h_pad if i2h_pad == "same" else _per_axis("i2h_pad", i2h_pad, self.rank, 0)
        self.i2h_dilate = _per_axis("i2h_dilate", i2h_dilate, self.rank)
        self.h2h_dilate = _per_axis("h2h_dilate", h2h_dilate, self.rank)
        self._create(self.i2h_kernel, (hidden, *self.h2h_kernel), {}, device=device, dtype=dtype)

    @property
    def in_channels(self) -> int | None:
        return self.input_size

    @property
    def hidden_channels(self) -> int:
        return self.hidden_size

    def extra_repr(self) -> str:
        sizes = (self.in_channels, self.hidden_channels, self.i2h_kernel, self.h2h_kernel)
        named = [f"{name}={getattr(self, name)!r}" for name in ("i2h_pad", "i2h_dilate")]
        named.append(f"h2h_dilate={self.h2h_dilate}")
        return ", ".join([*map(str, sizes), *named, *self._changed_options()])

    def _options(self) -> tuple[Any, ...]:
        dilate = tuple(map(fixed, self.h2h_dilate))
        return self._names, fixed(self.gates), self._activations(), self.reset_after, dilate

    def _equations(self, run: Callable[..., Tensors] = _plainly) -> Equations:
        return _whole_step, run, self._geometry(), self._options()

    def _geometry(self) -> tuple[Any, Shape]:
        pad = self.i2h_pad if isinstance(self.i2h_pad, str) else tuple(map(fixed, self.i2h_pad))
        return pad, tuple(map(fixed, self.i2h_dilate))

    def _state_shapes(self, x: Tensor) -> list[Shape]:
        size: Any = x.shape[2:]
        if not isinstance(self.i2h_pad, str):
            axes = zip(size, self.i2h_pad, self.i2h_dilate, self.i2h_kernel, strict=True)
            size = [length + 2 * pad - dilate * (k - 1) for length, pad, dilate, k in axes]
        if any(length < 1 for length in size):
            raise ValueError(
                f"the input's size {tuple(x.shape[2:])} is too small for i2h_kernel="
                f"{self.i2h_kernel} with i2h_pad={self.i2h_pad} and i2h_dilate={self.i2h_dilate}"
            )
        return [(x.shape[0], self.hidden_size, *size)] * (2 if self.gates == 4 else 1)

    def _is_one_loop(self) -> bool:
        return False

    def _step(self, x: Any, state: Any, walk: Walk, inputs: Any = None) -> Step:
        if not self._is_plain_with_fresh_weights():
            return super()._step(x, state, walk)
        params = self._params(x)
        run, refusal = _fused, CONVOLUTION
        if not self._has_named_activations():
            run, refusal = _plainly, "it holds a convolution, and an activation that has no name"
        # Inductor (torch 2.13) fails on views around a convolution whose sizes are symbolic.
        if inputs is None or torch.compiler.is_dynamo_compiling():
            return Step(self._equations(run), params, refusal=refusal)
        frames, *weights = map(channels_last, [zero_padding(inputs, walk).flatten(0, 1), *params])
        from_x = _from_input(self._geometry(), self._names, weights, frames)
        extras = [from_x.unflatten(0, inputs.shape[:2])]
        return Step((_recur, run, self._options()), params, extras, refusal=refusal)


class _TwoActivations(ConvCell):
    def __init__(
        self, *args: Any, recurrent_activation: Activation = "sigmoid", **options: Any
    ) -> None:
        equations.as_activation("recurrent_activation", recurrent_activation)
        super().__init__(*args, **options)
        self.recurrent_activation = recurrent_activation


class _ConvGRUCell(_TwoActivations):
    gates = 3

    def __init__(self, *args: Any, reset_after: bool = True, **options: Any) -> None:
        super().__init__(*args, **options)
        self.reset_after = bool(reset_after)


class Conv1DRNNCell(ConvCell):
    """``RNNCell`` on ``(B, C, width)``; ``ConvCell`` has the arguments."""

    rank, gates = 1, 1


class Conv2DRNNCell(ConvCell):
    """``RNNCell`` on ``(B, C, height, width)``; ``ConvCell`` has the arguments."""

    rank, gates = 2, 1


class Conv3DRNNCell(ConvCell):
    """``RNNCell`` on ``(B, C, depth, height, width)``; ``ConvCell`` has the arguments."""

    rank, gates = 3, 1


class Conv1DLSTMCell(_TwoActivations):
    """``LSTMCell`` on ``(B, C, width)``; ``ConvCell`` has the arguments."""

    rank, gates = 1, 4


class Conv2DLSTMCell(_TwoActivations):
    """``LSTMCell`` on ``(B, C, height, width)``; ``ConvCell`` has the arguments."""

    rank, gates = 2, 4


class Conv3DLSTMCell(_TwoActivations):
    """``LSTMCell`` on ``(B, C, depth, height, width)``; ``ConvCell`` has the arguments."""

    rank, gates = 3, 4


class Conv1DGRUCell(_ConvGRUCell):
    """``GRUCell`` on ``(B, C, width)``; ``ConvCell`` has the arguments."""

    rank = 1


class Conv2DGRUCell(_ConvGRUCell):
    """``GRUCell`` on ``(B, C, height, width)``; ``ConvCell`` has the arguments."""

    rank = 2


class Conv3DGRUCell(_ConvGRUCell):
    """``GRUCell`` on ``(B, C, depth, height, width)``; ``ConvCell`` has the arguments."""

    rank = 3
