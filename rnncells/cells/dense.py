"""The dense cells: Elman, GRU, LSTM, and LSTM with a projection."""

from __future__ import annotations

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.cells import equations, torch_step
from rnncells.cells.equations import Activation
from rnncells.cells.gated import GatedCell, LSTMState, Shape
from rnncells.cells.options import check_clip, check_forget_bias, check_size, fixed
from rnncells.compat.modes import is_observed
from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing.trace import Equations, trace
from rnncells.runtime import shortcut
from rnncells.runtime.compaction import in_place

_OPTIONS = ("_names", "input_size", "hidden_size", "activation")


@torch.no_grad()
def set_forget_bias(i2h_bias: Tensor, h2h_bias: Tensor, value: float) -> None:
    i2h_bias.view(4, -1)[1] = value
    h2h_bias.view(4, -1)[1] = 0


class DenseCell(GatedCell):
    """A cell on inputs of shape ``(B, input_size)``."""

    projection_size: int | None = None

    def __init__(
        self, input_size: int | None, hidden_size: int, bias: bool, layer_norm: bool, **named: Any
    ) -> None:
        input_size = None if input_size is None else check_size("input_size", input_size)
        super().__init__(input_size, check_size("hidden_size", hidden_size), bias, **named)
        self.layer_norm = bool(layer_norm)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        new = None
        if state is not None:
            new = shortcut.run(self, self._options, _levels_of, ("step",), x, state)
        if new is None and (new := torch_step.step(self, x, state)) is None:
            return super().forward(x, state)
        return (new[0], tuple.__new__(LSTMState, new)) if type(new) is tuple else (new, new)

    def _unroll(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        found = None
        if resets is None and self._may_take_shortcut():
            found = self._by_shortcut(inputs, state, walk)
            if found is None and walk.steps == 1 and walk.lengths is None:
                found = torch_step.unroll(self, inputs, state, int(walk.batch_first))
        if found is None:
            return super()._unroll(inputs, state, walk, resets, fresh)
        return self._named(*found)

    def _unroll_masked(
        self, mask: Tensor, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        may_skip = resets is None and self._may_take_shortcut()
        if may_skip and (found := self._by_shortcut(inputs, state, in_place(walk, mask))):
            return self._named(*found)
        return super()._unroll_masked(mask, inputs, state, walk, resets, fresh)

    def _may_take_shortcut(self) -> bool:
        return not is_observed() and self._starts_at_zero() and self._is_as_written()

    def _by_shortcut(self, inputs: Any, state: Any, walk: Walk) -> Any:
        """The results, or None."""
        form, masks = ("unroll", walk.reverse, walk.batch_first), (walk.lengths, None, None)
        return shortcut.run(self, self._options, _levels_of, form, inputs, state, masks)

    def _named(self, outputs: Tensor, state: Any) -> tuple[Tensor, Any]:
        return outputs, LSTMState(*state) if self.gates == 4 else state

    def _input_like(self, batch: int) -> Tensor | None:
        if self.input_size is None or not (self._is_as_written() and self._starts_at_zero()):
            return None
        weight = self._hidden_weight()
        return torch.zeros(batch, self.input_size, dtype=weight.dtype, device=weight.device)

    def extra_repr(self) -> str:
        sizes = [self.input_size, self.hidden_size, *filter(None, [self.projection_size])]
        return ", ".join([*map(str, sizes), *self._changed_options()])

    def _create_dense(self, others: dict[str, Shape], **factory: Any) -> None:
        self._create((), (self.projection_size or self.hidden_size,), others, **factory)

    def _norm_shapes(self) -> dict[str, Shape]:
        names = ("i2h_norm_weight", "h2h_norm_weight") if self.gates > 1 else ("norm_weight",)
        return dict.fromkeys(names if self.layer_norm else (), (self.gates * self.hidden_size,))

    def _state_shapes(self, x: Tensor) -> list[Shape]:
        h = (x.shape[0], self.projection_size or self.hidden_size)
        return [h, (x.shape[0], self.hidden_size)] if self.gates == 4 else [h]


def _levels_of(cell: DenseCell, form: shortcut.Form, *layout: Any) -> shortcut.Levels | None:
    """The cell as the shortcut takes it; None if it has to be captured like a user's cell."""
    if cell.input_size is None or not cell._has_named_activations():
        return None
    params = (cell._input_weight_shape(cell.input_size), *cell._shapes.values())
    states = tuple(shape[1:] for shape in cell._state_shapes(torch.empty(0, device="meta")))
    try:
        graph = trace(cell._equations(), ((cell.input_size,),), states, params).graph
    except (RuntimeError, Unfusable):
        return None
    # Under autocast a step's output is its state rounded, and the engine gives only the state.
    is_step = form == "step"
    traits = {"takes_autocast": not is_step, "has_torch_cell": is_step and torch_step.takes(cell)}
    return shortcut.Levels([graph], cell._names, form, *layout, **traits)  # type: ignore[arg-type]


class RNNCell(DenseCell):
    """An Elman cell, ``h' = act(W x + U h)``. The state and the output are ``h``.

    Args:
        input_size: None infers it at the first call or ``load_state_dict``.
        activation: a callable, or one of ``tanh``, ``relu``, ``sigmoid``, ``softsign``,
            ``softplus``, ``elu``, ``selu``, ``leaky_relu``, ``swish``, ``gelu``,
            ``hard_sigmoid_keras2`` and ``hard_sigmoid_keras3``.
        layer_norm: normalizes the products before the biases are added (Ba et al. 2016).
    """

    gates = 1
    _options = itemgetter(*_OPTIONS)

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        *,
        activation: Activation = "tanh",
        bias: bool = True,
        layer_norm: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, layer_norm, activation=activation)
        self._create_dense(self._norm_shapes(), device=device, dtype=dtype)

    def _equations(self) -> Equations:
        return equations.rnn, self._names, *self._activations()


class GRUCell(DenseCell):
    """A gated recurrent unit with gates r, z, n. The state and the output are ``h``.

    It takes the options of ``RNNCell``, and:

    Args:
        recurrent_activation: the activation of r and z.
        reset_after: r multiplies ``U h``, as in torch; if false it multiplies ``h``, as in TF1.
    """

    gates = 3
    _options = itemgetter(*_OPTIONS, "recurrent_activation", "reset_after")

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        *,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        reset_after: bool = True,
        bias: bool = True,
        layer_norm: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        named = {"activation": activation, "recurrent_activation": recurrent_activation}
        super().__init__(input_size, hidden_size, bias, layer_norm, **named)
        self.reset_after = bool(reset_after)
        self._create_dense(self._norm_shapes(), device=device, dtype=dtype)

    def _equations(self) -> Equations:
        return equations.gru, self._names, *self._activations(), self.reset_after


class LSTMCell(DenseCell):
    """An LSTM with gates i, f, g, o. The state is ``LSTMState(h, c)`` and the output is ``h``.

    It takes the options of ``RNNCell``, and:

    Args:
        recurrent_activation: the activation of i, f and o.
        forget_bias: if given, the initial value of the forget gate's part of ``i2h_bias``; its
            part of ``h2h_bias`` then starts at zero.
        peepholes: i and f see the old ``c``, and o the new one, through ``peephole_weight``.
        cell_clip: keeps ``c`` between minus and plus this.
    """

    gates = 4
    _options = itemgetter(
        *_OPTIONS, "recurrent_activation", "cell_clip", "projection_size", "proj_clip"
    )
    proj_clip: float | None = None

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        *,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        forget_bias: float | None = None,
        peepholes: bool = False,
        cell_clip: float | None = None,
        bias: bool = True,
        layer_norm: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        named = {"activation": activation, "recurrent_activation": recurrent_activation}
        super().__init__(input_size, hidden_size, bias, layer_norm, **named)
        self.forget_bias = check_forget_bias(forget_bias, bias)
        self.peepholes, self.cell_clip = bool(peepholes), check_clip("cell_clip", cell_clip)
        self.projection_size, self.proj_clip = self.projection_size, self.proj_clip  # for _options
        size = self.hidden_size
        others: dict[str, Shape] = {
            **({"h2r_weight": (self.projection_size, size)} if self.projection_size else {}),
            **({"peephole_weight": (3, size)} if peepholes else {}),
            **self._norm_shapes(),
            **({"c_norm_weight": (size,)} if layer_norm else {}),
            **({"c_norm_bias": (size,)} if layer_norm and bias else {}),
        }
        self._create_dense(others, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.forget_bias is not None:
            set_forget_bias(self.i2h_bias, self.h2h_bias, self.forget_bias)

    def _equations(self) -> Equations:
        clips = fixed(self.cell_clip), fixed(self.proj_clip)
        return equations.lstm, self._names, *self._activations(), *clips


class LSTMPCell(LSTMCell):
    """An LSTM whose ``h`` is projected to ``projection_size`` by ``h2r_weight``.

    It takes the options of ``LSTMCell``, and:

    Args:
        proj_clip: keeps the projected ``h`` between minus and plus this.
    """

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        projection_size: int,
        *,
        proj_clip: float | None = None,
        **options: Any,
    ) -> None:
        self.projection_size = check_size("projection_size", projection_size)
        self.proj_clip = check_clip("proj_clip", proj_clip)
        super().__init__(input_size, hidden_size, **options)
