"""What dense and convolutional cells share: parameters, their checks, and the step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter, UninitializedParameter
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from rnncells.backends.precision import go_together, is_autocast
from rnncells.backends.walk import Walk
from rnncells.capture.step import Step
from rnncells.cells.base import Cell
from rnncells.cells.equations import Activation, as_activation
from rnncells.cells.lazy import LazyInput
from rnncells.compat.hooks import forward_pre_hooks
from rnncells.compat.trees import register_namedtuple
from rnncells.compiler.tracing.trace import Equations
from rnncells.runtime.dtypes import Dtypes, result_dtype, state_dtype
from rnncells.runtime.states import conform, describe

Shape = tuple[int, ...]

_WEIGHT_HOOKS = (BasePruningMethod, WeightNorm)  # these only compute a weight

_DEFAULTS = {
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "reset_after": True,
    "peepholes": False,
    "cell_clip": None,
    "proj_clip": None,
    "bias": True,
    "layer_norm": False,
}


class LSTMState(NamedTuple):
    """The hidden state, which is also the output, and the cell state."""

    h: Tensor
    c: Tensor


register_namedtuple(LSTMState, serialized_type_name="rnncells.LSTMState")  # for torch.export.save
torch.serialization.add_safe_globals([LSTMState])


class GatedCell(LazyInput, Cell):
    """A cell whose gates are sums of a product with the input and a product with ``h``."""

    gates: int  # 1 for an Elman cell, 3 for a GRU, 4 for an LSTM
    _options: Any  # of a dense cell: reads from its __dict__ what its equations and sizes depend on
    activation: Activation
    recurrent_activation: Activation
    h2h_weight: Tensor
    i2h_bias: Tensor
    h2h_bias: Tensor

    def __init__(
        self, input_size: int | None, hidden_size: int, bias: bool, **activations: Any
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bool(bias)
        for name, activation in activations.items():
            as_activation(name, activation)
            setattr(self, name, activation)

    def _create(self, i2h: Shape, h2h: Shape, others: dict[str, Shape], **factory: Any) -> None:
        """``i2h`` is the weight's shape after its input axis, and ``h2h`` after its gate axis."""
        rows = self.gates * self.hidden_size
        biases = {"i2h_bias": (rows,), "h2h_bias": (rows,)} if self.bias else {}
        self._i2h_kernel = i2h
        self._shapes = {"h2h_weight": (rows, *h2h), **biases, **others}
        self._names = ("i2h_weight", *self._shapes)
        if self.input_size is None:
            self.i2h_weight: Tensor = UninitializedParameter(**factory)
        else:
            shape = self._input_weight_shape(self.input_size)
            self.i2h_weight = Parameter(torch.empty(shape, **factory))
        for name, shape in self._shapes.items():
            self.register_parameter(name, Parameter(torch.empty(shape, **factory)))
        if not self.bias:
            self.register_parameter("i2h_bias", None)
            self.register_parameter("h2h_bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws from U(-1/√H, 1/√H), as torch does; a kernel's size multiplies H.

        Norms start with a gain of one and no shift.
        """
        for name, param in self.named_parameters(recurse=False):
            if "norm_" in name:
                torch.nn.init.constant_(param, "norm_weight" in name)
            else:
                self._draw(param)

    def initial_state(self, x: Tensor) -> Any:
        self._check_input(x)
        dtype = state_dtype(x)
        return self._as_state([x.new_zeros(shape, dtype=dtype) for shape in self._state_shapes(x)])

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        self._check_input(x)
        if not self._fits(x, state):
            state = conform(state, GatedCell.initial_state(self, x))
        function, *options = self._equations()
        states = state if self.gates == 4 else (state,)
        (y,), new = function(*options, self._params(x), (x,), states)
        return y, self._as_state(new)

    def _changed_options(self) -> list[str]:
        """``name=value`` for each option that does not have its default."""
        values = {name: getattr(self, name, default) for name, default in _DEFAULTS.items()}
        return [f"{name}={value!r}" for name, value in values.items() if value != _DEFAULTS[name]]

    def _as_state(self, leaves: Sequence[Tensor]) -> Any:
        return LSTMState(*leaves) if self.gates == 4 else leaves[0]

    def _equations(self) -> Equations:
        raise NotImplementedError

    def _state_shapes(self, x: Tensor) -> list[Shape]:
        """Of ``h``, which is also the output, and of an LSTM's ``c``."""
        raise NotImplementedError

    def _fits(self, x: Tensor, state: Any) -> bool:
        """Whether the state is right. Comparing it with new zeros would fix B in a capture."""
        shapes, leaves = self._state_shapes(x), state if self.gates == 4 else (state,)
        if not isinstance(leaves, tuple | list) or len(leaves) != len(shapes):
            return False
        pairs = zip(leaves, shapes, strict=True)
        return all(isinstance(h, Tensor) and h.shape == n and go_together(h, x) for h, n in pairs)

    def _fitted(self, x: Any, state: Any) -> Any:
        if self._starts_at_zero() or self._inherits("forward", self._owner):
            return conform(state, GatedCell.initial_state(self, x))
        return super()._fitted(x, state)

    def _output_like(self, x: Any, state: Any) -> Any:
        if not self._is_as_written(_WEIGHT_HOOKS):
            return super()._output_like(x, state)
        self._check_input(x)
        return x.new_zeros(self._state_shapes(x)[0], dtype=result_dtype(x))

    def _dtypes(self, x: Tensor) -> Dtypes | None:
        if not is_autocast(x):
            return None
        narrow = result_dtype(x)
        return Dtypes(narrow, (narrow,), (torch.float32,) * len(self._state_shapes(x)))

    def _step(self, x: Any, state: Any, walk: Walk, inputs: Any = None) -> Step:
        if self._is_plain_with_fresh_weights():
            params = self._params(x)
            if self._has_named_activations():
                return Step(self._equations(), params, dtypes=self._dtypes(x))
        return super()._step(x, state, walk)

    def _activations(self) -> tuple[Activation, ...]:
        first = as_activation("activation", self.activation)
        if self.gates == 1:
            return (first,)
        return first, as_activation("recurrent_activation", self.recurrent_activation)

    def _has_named_activations(self) -> bool:
        return all(isinstance(activation, str) for activation in self._activations())

    def _is_plain_with_fresh_weights(self) -> bool:
        """``_is_as_written``, but hooks that only compute a weight are run, once for an unroll."""
        if not self._is_as_written(_WEIGHT_HOOKS):
            return False
        for hook in forward_pre_hooks(self):
            hook(self, ())
        return True

    def _starts_at_zero(self) -> bool:
        return self._inherits("initial_state", GatedCell)

    def _input_weights(self) -> Sequence[str]:
        return ("i2h_weight",)

    def _input_weight_shape(self, size: int) -> Shape:
        return self.gates * self.hidden_size, size, *self._i2h_kernel

    def _hidden_weight(self) -> Tensor:
        return self.h2h_weight

    def _bound(self) -> float:
        return 1 / math.sqrt(self.hidden_size * math.prod(self._shapes["h2h_weight"][2:]))

    def _check_input(self, x: Any) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"the input must be a tensor, got {describe(x)}")
        size, rank = self.input_size, len(self._i2h_kernel)
        if x.dim() != 2 + rank or (size is not None and x.shape[1] != size):
            axes = ["batch", str(size or "features"), *["depth", "height", "width"][3 - rank :]]
            raise ValueError(
                f"one step's input must have shape ({', '.join(axes)}), got {tuple(x.shape)}"
            )

    def _params(self, x: Tensor) -> list[Tensor]:
        """Reads each parameter once, and checks it against the input."""
        self._check_input(x)
        params = [self._checked(name, shape, x) for name, shape in self._shapes.items()]
        if self.input_size is None:
            self._infer(x.shape[1])
        return [self._checked("i2h_weight", self._input_weight_shape(self.input_size), x), *params]

    def _checked(self, name: str, shape: Shape, x: Tensor) -> Tensor:
        param = getattr(self, name)
        if not isinstance(param, Tensor):
            raise TypeError(f"{name} must be a tensor, got {describe(param)}")
        if param.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(param.shape)}")
        if not go_together(param, x):
            raise ValueError(
                f"the input must be {param.dtype} on {param.device} like {name}, "
                f"got {x.dtype} on {x.device}"
            )
        return param
