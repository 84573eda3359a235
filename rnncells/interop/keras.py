"""``load_keras``, from a file of Keras's or from the list that ``get_weights()`` gives."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor

from rnncells.interop import files, keras_files, sources
from rnncells.interop.filling import fill
from rnncells.interop.keras_cells import Variable, cells_among, from_keras
from rnncells.interop.kernels import plain_places, their_shape
from rnncells.interop.matching import Shapes, match, shapes_of
from rnncells.interop.saved import Contents, Names
from rnncells.interop.tree import Place, places, require_form
from rnncells.weights.slots import Slot, as_tensor, assign


def load_keras(module: torch.nn.Module, source: Any, *, name: Names = None) -> None:
    """Fills a layer or a tree of cells with Keras's weights, or raises and changes nothing.

    Args:
        source: a ``.keras``, ``.weights.h5``, ``.h5`` or ``.hdf5`` file, by its path or open; the
            path of a SavedModel or a checkpoint; or the list from ``get_weights()``, also as
            ``numpy.savez(path, *weights)`` saves it. Join the lists of a stack, lowest first.
        name: the layer or nested model to take from a whole model, or a list of them. By default
            all recurrent layers are taken, in the model's order.
    """
    found = places(module)
    if isinstance(source, list | tuple):
        if name is not None:
            raise ValueError(f"name={name!r} needs a file: a list of weights has no names")
        source = dict(enumerate(source))
    contents = keras_files.read(source)
    if isinstance(contents, dict) and name is None:
        return _load_list(module, files.tensors(contents))
    if isinstance(contents, dict):
        named = [Variable(key, functools.partial(as_tensor, key, x)) for key, x in contents.items()]
        contents = Contents(sources.label_of(source), cells_among(named))
    fill(found, contents, contents.pick(name), name)


def _load_list(module: torch.nn.Module, arrays: dict[str, Tensor]) -> None:
    """Every array must be for the module."""
    found = plain_places(module, "Keras", ("norm_", "h2r_", "peephole_"))
    by_role = [_shapes(place.slot) for place in found]
    roles = [role for shapes in by_role for role in shapes]
    names = [f"weight {i} ({role})" for i, role in enumerate(roles)]
    names += [f"weight {i}" for i in range(len(roles), len(arrays))]
    given, rest = dict(zip(names, _in_order(arrays, roles), strict=False)), iter(names)
    wanted = [{next(rest): shape for shape in shapes.values()} for shapes in by_role]
    for place, shapes in zip(found, wanted, strict=True):
        if len(shapes) == 3 and (bias := list(shapes)[-1]) in given:
            shapes[bias] = _bias_shape(place, bias, shapes[bias], tuple(given[bias].shape))
    values = match(given, wanted, [[""] * len(found)])
    weights = [
        dict(zip(r, own.values(), strict=True)) for r, own in zip(by_role, values, strict=True)
    ]
    assign([(place.slot, from_keras(own)) for place, own in zip(found, weights, strict=True)])


def _bias_shape(place: Place, name: str, expected: Any, given: Any) -> Any:
    """The shape to ask of a bias. Its shape also tells the form of a GRU, and a CuDNN layer."""
    rows, is_dense = expected[-1], len(place.slot.shapes["h2h_weight"]) == 2
    is_cudnn = given == (2 * rows,) and place.slot.gates > 1 and is_dense
    if is_cudnn or given in ((rows,), (2, rows)):
        require_form(place, given != (rows,), f"by the shape of {name} this")
    return given if is_cudnn else expected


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
