"""All of a layer's weights as one vector, in the order of MXNet and cuDNN."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rnncells.cells.options import check_size
from rnncells.nn.config import Config
from rnncells.weights.slots import Slot, as_tensor, assign, fused_slots

_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")


def split_rnn_params(
    flat: Any,
    mode: str,
    num_layers: int,
    input_size: int,
    hidden_size: int,
    bidirectional: bool = False,
    projection_size: int | None = None,
) -> dict[str, Any]:
    """Views of a flat vector, or of its gradient, named ``l0_i2h_weight``, ``r0_h2h_bias``, ...

    The vector holds all weights and then all biases, each by layer and then by direction.

    Args:
        flat: a 1-D tensor or NumPy array.
        mode: ``rnn_relu``, ``rnn_tanh``, ``lstm`` or ``gru``.
    """
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, got {mode!r}")
    if projection_size is not None and mode != "lstm":
        raise ValueError(f"projection_size needs mode='lstm', got {mode!r}")
    if not hasattr(flat, "reshape"):
        raise TypeError(f"flat must be a tensor or an array, got {type(flat).__name__}")
    config = Config(
        mode.upper(),
        check_size("input_size", input_size),
        check_size("hidden_size", hidden_size),
        check_size("num_layers", num_layers),
        True,
        bool(bidirectional),
        0 if projection_size is None else check_size("projection_size", projection_size),
    )
    return split("flat", flat, config)


def flatten_rnn_params(module: torch.nn.Module) -> Tensor:
    """The weights of a layer, or of a stack of matching cells, as one new vector.

    Gradients flow through it. A module without biases gives zeros in their place.
    """
    config, slots = fused_slots(module)
    if any(slot.owner.input_size is None for slot in slots):
        raise ValueError("the input size is not known yet; call the module or load its weights")
    like, pieces = slots[0].read("h2h_weight"), []
    for index, name, shape in _layout(config):
        has_it = name in slots[index].attributes
        pieces.append(slots[index].read(name).flatten() if has_it else like.new_zeros(shape))
    return torch.cat(pieces)


def load_rnn_params(module: torch.nn.Module, flat: Any) -> None:
    """Fills a layer, or a stack of matching cells, from a flat tensor or array."""
    config, slots = fused_slots(module)
    pieces = split_for("flat", as_tensor("flat", flat), config)
    assign([(slot, _own(slot, pieces, piece_prefix(config, i))) for i, slot in enumerate(slots)])


def _own(slot: Slot, pieces: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name: pieces[prefix + name] for name in slot.attributes}


def piece_prefix(config: Config, index: int) -> str:
    """``l0_``, ``r0_``, ``l1_``, ... for an index that runs over levels and directions."""
    level, direction = divmod(index, len(config.reverse()))
    return f"{'lr'[direction]}{level}_"


def _layout(config: Config) -> Iterator[tuple[int, str, tuple[int, ...]]]:
    """Each piece's index among the levels and directions, name in a cell, and shape."""
    config, directions = config._replace(bias=True), len(config.reverse())
    for kind in ("weight", "bias"):
        for index in range(config.num_layers * directions):
            pieces = zip(config.names(), config.weight_shapes(index // directions), strict=True)
            yield from ((index, name, shape) for name, shape in pieces if name.endswith(kind))


def flat_length(config: Config) -> int:
    return sum(math.prod(shape) for _, _, shape in _layout(config))


def split(label: str, flat: Any, config: Config) -> dict[str, Any]:
    if tuple(flat.shape) != (flat_length(config),):
        expected = f"a vector of {flat_length(config)} values"
        raise ValueError(f"{label} must be {expected}, got shape {tuple(flat.shape)}")
    pieces, start = {}, 0
    for index, name, shape in _layout(config):
        stop = start + math.prod(shape)
        pieces[piece_prefix(config, index) + name], start = flat[start:stop].reshape(shape), stop
    return pieces


def split_for(label: str, flat: Tensor, config: Config) -> dict[str, Tensor]:
    """The pieces that a module has, whose input size the vector's length may have to tell."""
    if config.input_size is None:
        rest, one = (flat_length(config._replace(input_size=size)) for size in (0, 1))
        config = config._replace(input_size=max(1, (flat.numel() - rest) // (one - rest)))
    pieces = split(label, flat, config)
    for key in [key for key in pieces if key.endswith("bias") and not config.bias]:
        if pieces.pop(key).any():
            raise ValueError(f"the module has bias=False, but {key} in {label} is not zero")
    return pieces
