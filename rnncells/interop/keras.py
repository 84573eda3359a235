"""Keras's weights: a list with a kernel, a recurrent kernel and a bias for each cell."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

from rnncells.interop import files
from rnncells.interop.kernels import our_kernel, plain_places, reordered, their_shape
from rnncells.interop.matching import Shapes, match, shapes_of
from rnncells.interop.tree import require_form
from rnncells.weights.slots import Slot, assign

# Where each of our gates stands among theirs, by the number of gates.
_ORDER = {1: [0], 3: [1, 0, 2], 4: [0, 1, 2, 3]}


def load_keras(module: torch.nn.Module, source: Any) -> None:
    """Fills a layer or a tree of cells with Keras's weights, or raises and changes nothing.

    Args:
        source: the list from ``get_weights()``, or the path of ``numpy.savez(path, *weights)``.
            The lists of stacked layers are joined, lowest first.
    """
    found = plain_places(module, "Keras", ("norm_", "h2r_", "peephole_"))
    arrays = files.read(dict(enumerate(source)) if isinstance(source, list | tuple) else source)
    by_role = [_shapes(place.slot) for place in found]
    roles = [role for shapes in by_role for role in shapes]
    names = [f"weight {i} ({role})" for i, role in enumerate(roles)]
    names += [f"weight {i}" for i in range(len(roles), len(arrays))]
    given, rest = dict(zip(names, _in_order(arrays, roles), strict=False)), iter(names)
    wanted = [{next(rest): shape for shape in shapes.values()} for shapes in by_role]
    for place, shapes in zip(found, wanted, strict=True):
        name, shape = list(shapes.items())[-1]
        if len(shapes) == 3 and name in given and given[name].shape in (shape[-1:], (2, shape[-1])):
            require_form(place, given[name].dim() == 2, f"by the shape of {name} this")
    values = match(given, wanted, [[""] * len(found)])
    pairs = zip(found, values, strict=True)
    assign([(place.slot, _from_keras(place.slot, *own.values())) for place, own in pairs])


def _shapes(slot: Slot) -> Shapes:
    ours = shapes_of(slot)
    shapes = {
        "kernel": their_shape(ours["i2h_weight"]),
        "recurrent_kernel": their_shape(ours["h2h_weight"]),
    }
    if "i2h_bias" in ours:
        has_two = slot.gates == 3 and slot.reset_after
        shapes["bias"] = (2, *ours["i2h_bias"]) if has_two else ours["i2h_bias"]
    return shapes


def _in_order(arrays: dict[str, Tensor], roles: list[str]) -> list[Tensor]:
    """Numbered arrays, such as ``arr_10``, are sorted. Named ones must already be in order."""
    numbers = {int(m[1]): key for key in arrays if (m := re.search(r"(\d+)$", key))}
    if sorted(numbers) == list(range(len(arrays))):
        return [arrays[numbers[i]] for i in range(len(arrays))]
    for i, (key, role) in enumerate(zip(arrays, roles, strict=False)):
        if key.rpartition("/")[2] != role:
            raise ValueError(
                "source must be numbered from 0, or named in the order of get_weights(); "
                f"expected {role} as weight {i}, got {key}"
            )
    sides = [side for key in arrays for side in re.findall("(forward|backward)_", key)[:1]]
    if sides[:1] == ["backward"]:
        raise ValueError(f"source must list the forward direction first, got {next(iter(arrays))}")
    return list(arrays.values())


def _from_keras(
    slot: Slot, kernel: Tensor, recurrent: Tensor, bias: Tensor | None = None
) -> dict[str, Tensor]:
    ours = {"i2h_weight": our_kernel(kernel), "h2h_weight": our_kernel(recurrent)}
    if bias is not None:
        both = bias if bias.dim() == 2 else (bias, torch.zeros_like(bias))
        ours |= {"i2h_bias": both[0], "h2h_bias": both[1]}
    return reordered(ours, _ORDER[slot.gates])
