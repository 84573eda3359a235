"""Checks a layer's arguments. Where torch rejects a mistake, the exception has torch's type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnncells.backends.precision import is_autocast
from rnncells.compat.modes import is_observed
from rnncells.nn.config import Sizes


def check_packed(input: PackedSequence, lengths: Any, resets: Any, mask: Any) -> int:
    """Gives the batch size."""
    x, batch_sizes, order, _ = input
    for name, given in (("lengths", lengths), ("resets", resets), ("mask", mask)):
        if given is not None:
            raise ValueError(f"{name} cannot be given with a PackedSequence; pass a padded tensor")
    if x.dim() != 2:
        raise RuntimeError(f"packed input must have 2 dimensions, got {x.dim()}")
    if is_observed():
        return int(batch_sizes[0]) if order is None else order.shape[0]
    sizes, rows = batch_sizes.tolist(), x.shape[0]
    if sum(sizes) != rows or sizes != sorted(sizes, reverse=True) or 0 in sizes:
        raise ValueError(
            "packed input must have positive batch_sizes that never rise and that add up to "
            f"its {rows} rows, got {batch_sizes}"
        )
    return sizes[0] if order is None else order.shape[0]


def check_padded(input: Any) -> None:
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor or a PackedSequence, got {type(input).__name__}")
    if input.dim() not in (2, 3):
        raise ValueError(f"input must be 2D (unbatched) or 3D, got {input.dim()}D")


def check_weights(sizes: Sizes, weights: Sequence[Tensor], x: Tensor) -> None:
    if x.shape[-1] != sizes.config.input_size:
        raise RuntimeError(
            "input.size(-1) must be equal to input_size. "
            f"Expected {sizes.config.input_size}, got {x.shape[-1]}"
        )
    dtype, device = x.dtype, x.device
    for name, weight, shape in zip(sizes.names, weights, sizes.shapes, strict=True):
        if not isinstance(weight, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(weight).__name__}")
        if weight.shape != shape:
            raise RuntimeError(f"{name} must have shape {shape}, got {tuple(weight.shape)}")
        if weight.dtype != dtype or weight.device != device:
            check_weight(name, weight, x)


def checked_states(
    widths: tuple[int, ...], hx: Any, x: Tensor, leading: tuple[int, ...]
) -> list[Tensor]:
    """``hx`` as a list. ``leading`` is each state's shape without its last axis."""
    names, states = ["hx"], [hx]
    if len(widths) == 2:
        if not isinstance(hx, tuple | list | Tensor) or len(hx) != 2:
            count = f" of {len(hx)}" if isinstance(hx, tuple | list | Tensor) else ""
            raise RuntimeError(f"hx must be a pair (h, c), got a {type(hx).__name__}{count}")
        names, states = ["hx[0]", "hx[1]"], list(hx)
    for name, state, width in zip(names, states, widths, strict=True):
        if not isinstance(state, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(state).__name__}")
        if state.shape != (*leading, width):
            raise RuntimeError(
                f"Expected hidden size {(*leading, width)} for {name}, got {list(state.shape)}"
            )
        if not _is_like_input(name, state, x):
            raise RuntimeError(
                f"input is {x.dtype} but {name} is {state.dtype}; expected one dtype, so convert "
                "one of them with .to()"
            )
    return states


def check_weight(name: str, weight: Tensor, x: Tensor) -> None:
    """The message has torch's words, since tests that were written for torch match them."""
    if not _is_like_input(name, weight, x):
        raise ValueError(
            f"RNN input dtype ({x.dtype}) does not match weight dtype ({weight.dtype}) of {name}. "
            f"Convert input: input.to({weight.dtype}), or convert model: model.to({x.dtype})"
        )


def _is_like_input(name: str, tensor: Tensor, x: Tensor) -> bool:
    """Whether the dtypes go together. Raises if the devices differ."""
    if tensor.device != x.device:
        raise RuntimeError(
            f"input is on {x.device} but {name} is on {tensor.device}; expected one device"
        )
    return tensor.dtype == x.dtype or (is_autocast(x) and is_autocast(tensor))
