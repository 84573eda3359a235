"""``RNN``, ``GRU`` and ``LSTM``: torch's layers with a fused forward pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence

from rnncells.backends.int8 import Int8Weight
from rnncells.cells.containers import SequentialRNNCell
from rnncells.cells.dense import set_forget_bias
from rnncells.cells.lazy import LazyInput
from rnncells.cells.options import check_forget_bias
from rnncells.compat import dynamo
from rnncells.compat.modes import is_jit_tracing, is_observed
from rnncells.compat.tracers import may_be_fx_tracing
from rnncells.nn import checks, symbolic
from rnncells.nn.config import config_of
from rnncells.nn.dropin import DropIn
from rnncells.nn.forward import levels_of, options, run, with_mask
from rnncells.nn.unfusing import unfuse
from rnncells.runtime import routing, shortcut


class _TrueInDeepCopy:
    """Tells ``__setstate__`` how it was reached: a deep copy makes it True, and a pickle False."""

    def __deepcopy__(self, memo: Any) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()


class Layer(DropIn, LazyInput, torch.nn.RNNBase):
    """What the three layers add to torch's.

    ``input_size=None`` is inferred at the first call or ``load_state_dict``.
    """

    def __init__(self, input_size: int | None, *args: Any, **kwargs: Any) -> None:
        sizes: Any = (1 if input_size is None else input_size, *args)
        super().__init__(*sizes, **kwargs)
        if input_size is None:
            self.input_size, like = None, self._hidden_weight()
            factory: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
            for name in self._input_weights():
                setattr(self, name, torch.nn.UninitializedParameter(**factory))

    def forward(
        self,
        input: Any,
        hx: Any = None,
        *,
        lengths: Any = None,
        resets: Any = None,
        mask: Any = None,
    ) -> tuple[Any, Any]:
        """Runs the layer; ``input``, ``hx`` and the results are as in torch.

        Args:
            lengths: the number of steps in each row, from 0 to T. Outputs past it are zero and
                the state stops there. A backward direction starts at the row's own last step.
            resets: ``(T, B)``, or ``(B, T)`` if batch-first. Where it is true, the row's state
                goes back to zero before that step, in every layer.
            mask: shaped like ``resets``, and true at the real steps. Any other step gives zeros
                and leaves the state alone.
        """
        if may_be_fx_tracing():
            masks = {"lengths": lengths, "resets": resets, "mask": mask}
            if (node := symbolic.node_for(self, Layer.forward, input, hx, **masks)) is not None:
                return node
        if self.input_size is None:
            self._infer_from_input(input)
        if lengths is None and resets is None:
            if mask is None:
                found = shortcut.run(self, options, levels_of, (), input, hx)
            else:
                found = with_mask(self, input, hx, mask)
            if found:
                return found
            if mask is None and not is_dynamo_compiling() and is_jit_tracing():
                return super().forward(input, hx)  # so that the traced file needs only torch
        if is_dynamo_compiling() and _is_left_out(input):
            return _eagerly(self, input, hx, lengths, resets, mask)
        return run(self, input, hx, lengths, resets, mask)

    def flatten_parameters(self) -> None:
        """Makes the weights the one block that cuDNN reads, as in torch.

        It leaves lazy and int8 weights alone, and does nothing while it is compiled or traced.
        """
        if is_observed():
            return
        if not any(is_lazy(w) or type(w) is Int8Weight for w in self.parameters(recurse=False)):
            super().flatten_parameters()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"is_deep_copy": _TrueInDeepCopy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy has cloned each weight by itself, so cuDNN would join them at every call.

        Weights that were unpickled stay where they are, since another process may share them.
        """
        is_deep_copy = state.pop("is_deep_copy", None) is True
        super().__setstate__(state)
        if is_deep_copy:
            self.flatten_parameters()

    def reset_parameters(self) -> None:
        for param in self.parameters():
            self._draw(param)

    def unfuse(self) -> SequentialRNNCell:
        """A stack of cells with the same function, which shares the layer's Parameters.

        Levels are ``BidirectionalCell`` objects if the layer is bidirectional, and ``DropoutCell``
        objects stand between them if it has dropout. ``rnncells.fuse`` is the way back.
        """
        return unfuse(self)

    def _infer_from_input(self, input: Any) -> None:
        x = input.data if isinstance(input, PackedSequence) else input
        checks.check_padded(x)
        checks.check_weight("weight_hh_l0", self._hidden_weight(), x)
        self._infer(x.shape[-1])

    def _after_inference(self) -> None:
        self.flatten_parameters()

    def _input_weights(self) -> Sequence[str]:
        return ("weight_ih_l0", "weight_ih_l0_reverse")[: 1 + bool(self.bidirectional)]

    def _input_weight_shape(self, size: int) -> tuple[int, ...]:
        return config_of(self)._replace(input_size=size).weight_shapes(0)[0]

    def _hidden_weight(self) -> Tensor:
        return self.weight_hh_l0  # type: ignore[return-value]

    def _bound(self) -> float:
        return 1 / math.sqrt(self.hidden_size)


def _is_left_out(input: Any) -> bool:
    x = input.data if isinstance(input, PackedSequence) else input
    return isinstance(x, Tensor) and routing.breaks_graph(x.device)


@dynamo.untraced
def _eagerly(
    layer: Layer, input: Any, hx: Any, lengths: Any, resets: Any, mask: Any
) -> tuple[Any, Any]:
    return Layer.forward(layer, input, hx, lengths=lengths, resets=resets, mask=mask)


class RNN(Layer, torch.nn.RNN):
    """``torch.nn.RNN``, fused, with ``lengths``, ``resets`` and ``mask``."""


class GRU(Layer, torch.nn.GRU):
    """``torch.nn.GRU``, fused, with ``lengths``, ``resets`` and ``mask``."""


class LSTM(Layer, torch.nn.LSTM):
    """``torch.nn.LSTM``, fused, with ``lengths``, ``resets`` and ``mask``.

    Args:
        forget_bias: if given, the initial value of the forget gate's part of each ``bias_ih``;
            its part of ``bias_hh`` then starts at zero.
    """

    forget_bias: float | None = None

    def __init__(self, *args: Any, forget_bias: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.forget_bias = check_forget_bias(forget_bias, self.bias)
        self._set_forget_bias()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._set_forget_bias()

    def _set_forget_bias(self) -> None:
        if self.forget_bias is not None:
            for names in config_of(self).attributes():
                set_forget_bias(getattr(self, names[2]), getattr(self, names[3]), self.forget_bias)


dynamo.allow_layers(Layer)
