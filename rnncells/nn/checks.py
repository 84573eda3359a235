"""Checks a layer's arguments. Where torch rejects a mistake, the exception has torch's type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnncells.backends.precision import is_autocast
from rnncells.compat.modes import is_observed
from rnncells.nn.config import Config


def check_packed(input: PackedSequence, lengths: Any, resets: Any) -> None:
    for name, value in (("lengths", lengths), ("resets", resets)):
        if value is not None:
            raise ValueError(f"{name} cannot be given with a PackedSequence; pass a padded tensor")
    if input.data.dim() != 2:
        raise RuntimeError(f"packed input must have 2 dimensions, got {input.data.dim()}")
    if not is_observed():
        checked_batch_sizes(input)


def checked_batch_sizes(input: PackedSequence) -> list[int]:
    sizes, rows = input.batch_sizes.tolist(), input.data.shape[0]
    if sum(sizes) != rows or sizes != sorted(sizes, reverse=True) or 0 in sizes:
        raise ValueError(
            "packed input must have positive batch_sizes that never rise and that add up to "
            f"its {rows} rows, got {input.batch_sizes}"
        )
    return sizes


def check_padded(input: Any) -> None:
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor or a PackedSequence, got {type(input).__name__}")
    if input.dim() not in (2, 3):
        raise ValueError(f"input must be 2D (unbatched) or 3D, got {input.dim()}D")


def check_weights(
    config: Config, names: Sequence[str], weights: Sequence[Tensor], x: Tensor
) -> None:
    if x.shape[-1] != config.input_size:
        raise RuntimeError(
            "input.size(-1) must be equal to input_size. "
            f"Expected {config.input_size}, got {x.shape[-1]}"
        )
    for name, weight, shape in zip(names, weights, config.all_shapes(), strict=True):
        if not isinstance(weight, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(weight).__name__}")
        if weight.shape != shape:
            raise RuntimeError(f"{name} must have shape {shape}, got {tuple(weight.shape)}")
        check_like_input(name, weight, x, ValueError)


def check_states(config: Config, hx: Any, x: Tensor, leading: tuple[int, ...]) -> None:
    """``leading`` is each state's shape without its last axis."""
    names, states = ["hx"], [hx]
    if config.mode == "LSTM":
        if not isinstance(hx, tuple | list | Tensor) or len(hx) != 2:
            count = f" of {len(hx)}" if isinstance(hx, tuple | list | Tensor) else ""
            raise RuntimeError(f"hx must be a pair (h, c), got a {type(hx).__name__}{count}")
        names, states = ["hx[0]", "hx[1]"], list(hx)
    for name, state, width in zip(names, states, config.state_widths(), strict=True):
        if not isinstance(state, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(state).__name__}")
        if state.shape != (*leading, width):
            raise RuntimeError(
                f"Expected hidden size {(*leading, width)} for {name}, got {list(state.shape)}"
            )
        check_like_input(name, state, x, RuntimeError)


def check_like_input(name: str, tensor: Tensor, x: Tensor, dtype_error: type[Exception]) -> None:
    if tensor.device != x.device:
        raise RuntimeError(
            f"input is on {x.device} but {name} is on {tensor.device}; expected one device"
        )
    if tensor.dtype != x.dtype and not (is_autocast(x) and is_autocast(tensor)):
        raise dtype_error(
            f"input is {x.dtype} but {name} is {tensor.dtype}; expected one dtype, so convert "
            "one of them with .to()"
        )
