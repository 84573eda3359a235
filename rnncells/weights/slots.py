"""One view of the weights of cells and of layers, and writing them all or not at all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnncells.cells.gated import GatedCell
from rnncells.nn.config import Config, config_of
from rnncells.nn.unfusing import parameter
from rnncells.weights import fusing


class Slot(NamedTuple):
    """The weights of one cell, or of one direction of one level of a layer."""

    owner: Any
    attributes: dict[str, str]  # the owner's name for each of a cell's
    shapes: dict[str, tuple[Any, ...]]  # None stands for an input size that is not yet known
    gates: int
    reset_after: bool

    def read(self, name: str) -> Tensor:
        return getattr(self.owner, self.attributes[name])


def cell_slot(cell: GatedCell) -> Slot:
    shapes = {"i2h_weight": cell._input_weight_shape(cell.input_size), **cell._shapes}
    reset_after = getattr(cell, "reset_after", True)
    return Slot(cell, {name: name for name in shapes}, shapes, cell.gates, reset_after)


def fused_slots(module: Any) -> tuple[Config, list[Slot]]:
    """The slots, by level and direction, of a layer or of a stack that amounts to one."""
    if not isinstance(module, torch.nn.RNNBase):
        config, cells = fusing.match(module)
        return config, [cell_slot(cell) for _, cell in cells]
    config, slots = config_of(module), []
    for index, attributes in enumerate(config.attributes()):
        shapes = config.weight_shapes(index // len(config.reverse()))
        own: list[Any] = [dict(zip(config.names(), x, strict=True)) for x in (attributes, shapes)]
        slots.append(Slot(module, own[0], own[1], shapes[0][0] // config.hidden_size, True))
    return config, slots


def as_tensor(label: str, values: Any) -> Tensor:
    """A tensor, an array in any byte order or strides, or nested lists, as a tensor."""
    if hasattr(values, "asnumpy"):  # MXNet's arrays
        values = values.asnumpy()
    elif hasattr(values, "__array__") and not isinstance(values, Tensor):
        values = values.__array__()
    if hasattr(values, "__array_interface__") and values.dtype.name in ("bfloat16", "void16"):
        # NumPy has no bfloat16, so files hold it as two raw bytes: the upper half of a float32.
        values = (values.view("<u2").astype("uint32") << 16).view("float32")
    if hasattr(values, "__array_interface__") and values.dtype.kind in "fiu":
        values = values.astype("float64", order="C")
    try:
        tensor = torch.as_tensor(values, dtype=torch.float64 if type(values) is list else None)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{label} must be an array of real numbers: {error}") from None
    if tensor.is_complex() or tensor.dtype == torch.bool or tensor.is_meta:
        raise TypeError(f"{label} must hold real numbers, got {tensor.dtype} on {tensor.device}")
    return tensor.detach()


def assign(updates: Sequence[tuple[Slot, dict[str, Tensor]]]) -> None:
    """Writes values of the right shapes into each slot. Whatever can fail comes first."""
    writes = []
    for slot, values in updates:
        for name, attribute in slot.attributes.items():
            param = parameter(slot.owner, attribute, attribute)
            if param.is_meta:
                raise ValueError(f"{attribute} is on the meta device; call to_empty() first")
            writes.append((param, values[name].to(param.device, param.dtype, copy=True)))
    for slot, values in updates:
        if slot.owner.input_size is None:
            slot.owner._infer(values["i2h_weight"].shape[1])
    with torch.no_grad():
        for param, value in writes:
            param.copy_(value)
