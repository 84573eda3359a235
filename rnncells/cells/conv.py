"""The convolutional cells (Shi et al. 2015): dense cells with convolutions for products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from rnncells.backends.precision import is_autocast
from rnncells.cells import equations
from rnncells.cells.equations import Activation, Names, Results, Tensors
from rnncells.cells.gated import GatedCell, Shape
from rnncells.cells.options import check_size, fixed
from rnncells.compiler.tracing.trace import Equations

Sizes = int | Sequence[int]


def _per_axis(name: str, value: Any, rank: int, least: int = 1) -> Shape:
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * rank
    if len(values) != rank:
        raise ValueError(f"{name} must be an int or {rank} of them, got {value!r}")
    return tuple(check_size(name, size, least) for size in values)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, pad: Any, dilate: Shape) -> Tensor:
    """Under autocast only the convolution is 16-bit, and not the gates' arithmetic."""
    convolution = (F.conv1d, F.conv2d, F.conv3d)[len(dilate) - 1]
    y = convolution(x, weight, bias, 1, pad, dilate)
    return y.float() if is_autocast(x) else y


def _convolutional(
    names: Names,
    gates: int,
    activations: tuple[Any, ...],
    reset_after: bool,
    geometry: tuple[Any, Shape, Shape],
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
) -> Results:
    """The equations of all nine cells. ``geometry`` is ``(i2h_pad, i2h_dilate, h2h_dilate)``."""
    p, h = dict(zip(names, params, strict=True)), states[0]
    i2h_pad, i2h_dilate, h2h_dilate = geometry

    def from_x(rows: slice | None = None) -> Tensor:
        weight, bias, _ = equations.side_of(p, "i2h", rows)
        return _convolve(inputs[0], weight, bias, i2h_pad, i2h_dilate)

    def from_h(x: Tensor, rows: slice | None = None) -> Tensor:
        weight, bias, _ = equations.side_of(p, "h2h", rows)
        pad = tuple(d * (k // 2) for d, k in zip(h2h_dilate, weight.shape[2:], strict=True))
        return _convolve(x, weight, bias, pad, h2h_dilate)

    if gates == 1:
        new = equations.rnn_gates(activations[0], from_x(), from_h(h))
    elif gates == 4:
        new = equations.lstm_gates(activations[0], activations[1], from_x(), from_h(h), states[1])
    elif reset_after:
        new = equations.gru_gates(activations[0], activations[1], from_x(), from_h(h), h)
    else:
        rz, n = slice(0, 2 * h.shape[1]), slice(2 * h.shape[1], None)
        gated, z = equations.gru_reset_gates(activations[1], from_x(rz), from_h(h, rz), h)
        new = equations.gru_update_gates(activations[0], from_x(n), from_h(gated, n), z, h)
    return equations.results(new)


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

    def _equations(self) -> Equations:
        pad = self.i2h_pad if isinstance(self.i2h_pad, str) else tuple(map(fixed, self.i2h_pad))
        geometry = pad, tuple(map(fixed, self.i2h_dilate)), tuple(map(fixed, self.h2h_dilate))
        gates = fixed(self.gates)
        return _convolutional, self._names, gates, self._activations(), self.reset_after, geometry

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
