"""An input size that is inferred at the first call or ``load_state_dict``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rnncells.cells.options import check_size
from rnncells.compat.forks import delaying_forks, new_lock
from rnncells.compat.modes import is_observed

_first_call = new_lock()  # threads that share a module may all find its size unknown


class LazyInput(torch.nn.Module):
    """While ``input_size`` is None, the input weights are ``UninitializedParameter`` objects.

    They are filled in place, so an optimizer that already holds them goes on working.
    """

    input_size: Any

    def _input_weights(self) -> Sequence[str]:
        """The names of the weights whose second axis is the input size."""
        raise NotImplementedError

    def _input_weight_shape(self, size: int) -> tuple[int, ...]:
        raise NotImplementedError

    def _hidden_weight(self) -> Tensor:
        """It gives the input weights their dtype and device."""
        raise NotImplementedError

    def _bound(self) -> float:
        """Initial values are uniform between minus and plus this."""
        raise NotImplementedError

    def _after_inference(self) -> None:
        """Runs once, when the input size has become known."""

    def _draw(self, param: Tensor) -> None:
        if not is_lazy(param):
            torch.nn.init.uniform_(param, -self._bound(), self._bound())

    def _infer(self, size: int) -> None:
        if torch.compiler.is_dynamo_compiling() or (
            is_observed() and torch.compiler.is_exporting()
        ):
            raise RuntimeError(
                "the input size is not known yet; call the module once, or load its weights, "
                "before compiling or exporting it"
            )
        check_size("the input size", size)
        shape, like = self._input_weight_shape(size), self._hidden_weight()
        with delaying_forks(), _first_call, torch.inference_mode(False):
            if self.input_size is not None:
                return
            for name in self._input_weights():
                weight = getattr(self, name)
                if is_lazy(weight):
                    weight.materialize(shape, like.device, like.dtype)
                    self._draw(weight)
            self.input_size = size
            self._after_inference()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.input_size is not None:
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        super()._save_to_state_dict(destination, prefix, True)  # a lazy weight cannot be detached
        for key, value in list(destination.items()):
            if key.startswith(prefix) and not (keep_vars or is_lazy(value)):
                destination[key] = value.detach() if isinstance(value, Tensor) else value

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if self.input_size is None:
            for name in self._input_weights():
                given = state_dict.get(prefix + name)
                if isinstance(given, Tensor) and not is_lazy(given):
                    self._infer_from_weight(prefix + name, given)
                    break
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _infer_from_weight(self, key: str, weight: Tensor) -> None:
        expected = self._input_weight_shape(weight.shape[1] if weight.dim() > 1 else 1)
        if weight.shape != expected:
            raise RuntimeError(
                f"size mismatch for {key}: expected {expected} with any size on its second axis, "
                f"got {tuple(weight.shape)}"
            )
        self._infer(weight.shape[1])
