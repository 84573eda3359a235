"""A fused layer where a ``ResidualCell`` expects a cell."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rnncells.backends.walk import Walk, select
from rnncells.cells.gated import LSTMState
from rnncells.compat.trees import replaced, tree_leaves, tree_map
from rnncells.runtime.dtypes import result_dtype, state_dtype
from rnncells.runtime.masks import directed_resets
from rnncells.runtime.states import conform


def is_fused_layer(module: Any) -> bool:
    return isinstance(module, torch.nn.RNNBase) and hasattr(module, "unfuse")


class FusedBase:
    """The methods of ``Cell`` that a wrapper uses. States are the layer's, ``(L * D, B, H)``."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.directions = 2 if layer.bidirectional else 1
        self.width = layer.proj_size or layer.hidden_size

    def initial_state(self, x: Tensor) -> Any:
        leading = (self.layer.num_layers * self.directions, x.shape[0])
        h = x.new_zeros((*leading, self.width), dtype=state_dtype(x))
        if self.layer.mode != "LSTM":
            return h
        return LSTMState(h, h.new_zeros((*leading, self.layer.hidden_size)))

    def __call__(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        if self.directions == 2:
            raise TypeError("a bidirectional layer needs the whole sequence; call unroll")
        y, state = self._unroll(x.unsqueeze(0), state, Walk(1, x.shape[0]), None, None)
        return y.squeeze(0), state

    def _why_no_step(self) -> str:
        return "a fused layer runs whole sequences; layer.unfuse() gives its cells"

    def _is_one_loop(self) -> bool:
        return False

    def _batch_axes(self, state: Any) -> list[int]:
        return [1] * len(tree_leaves(state))

    def _starts_at_zero(self) -> bool:
        return True

    def _filled(self, x: Any, state: Any, is_real: bool = True, rows: Tensor | None = None) -> Any:
        state = state if x is None else conform(state, self.initial_state(x))
        return state if rows is None else tree_map(lambda h: select(~rows[None], h, None), state)

    def _output_like(self, x: Tensor, state: Any) -> Tensor:
        return x.new_zeros((x.shape[0], self.directions * self.width), dtype=result_dtype(x))

    def _unroll(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        if not isinstance(inputs, Tensor) or inputs.dim() != 3:
            raise ValueError("a fused layer needs one tensor of inputs, with one feature axis")
        if fresh is not None:
            raise ValueError("a fused layer resets to zeros, not to an overridden initial_state")
        x, own = walk.time_major(inputs), replaced(walk, batch_first=self.layer.batch_first)
        if walk.reverse[0]:
            x = walk.flipped(x)
            resets = None if resets is None else walk.flipped(directed_resets(resets, walk)[0])
        resets = None if resets is None else own.time_major(resets)
        y, state = self.layer(own.time_major(x), state, lengths=walk.lengths, resets=resets)
        y = own.time_major(y)
        y = walk.restore(walk.flipped(y) if walk.reverse[0] else y).contiguous()
        return y, LSTMState(*state) if self.layer.mode == "LSTM" else state
