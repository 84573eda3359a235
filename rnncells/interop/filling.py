"""Fills a module with cells from a file, once they are known to be what the module computes."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rnncells.cells.equations import as_activation
from rnncells.interop.activations import Recorded
from rnncells.interop.constructors import constructor
from rnncells.interop.matching import resolve, shapes_of
from rnncells.interop.saved import KINDS, Contents, Names, SavedCell
from rnncells.interop.tree import Place
from rnncells.weights.slots import Slot, assign

Pairs = list[tuple[Place, SavedCell]]


def fill(found: Sequence[Place], contents: Contents, cells: list[SavedCell], name: Names) -> None:
    """Loads ``cells``, which ``name`` picked from ``contents``, or raises and changes nothing."""
    for cell in cells:
        if cell.obstacle:
            raise contents.refusal(f"{cell.name} cannot be loaded, as {cell.obstacle}.")
    pairs = _paired(found, cells, is_listed=isinstance(name, list | tuple) and len(name) > 1)
    inferred: dict[Any, int] = {}
    problems = [problem for pair in pairs for problem in _problems(*pair, inferred)]
    if not pairs:
        ours = _count([place.is_backward() for place in found])
        theirs = _count([cell.is_backward or cell.runs_in_reverse for cell in cells])
        holder = "the file has" if name is None else "name= picks"
        problems = [f"it has {ours}, but {holder} {theirs}"]
    if problems:
        reason = f"the weights do not fit the module: {'; '.join(problems)}."
        code = constructor(cells)
        raise contents.refusal(reason, f"This module fits: {code}" if code else "")
    texts = [text for pair in pairs for text in _warnings(*pair)] + _stack_warnings(cells)
    for warning in dict.fromkeys(texts):
        warnings.warn(warning, stacklevel=3)
    assign([(place.slot, cell.weights) for place, cell in pairs])


def _count(backward: list[bool]) -> str:
    return f"{backward.count(False)} forward and {backward.count(True)} backward cells"


def _paired(found: Sequence[Place], cells: list[SavedCell], is_listed: bool) -> Pairs:
    """Each direction's cells in their order; empty if the counts differ.

    A model may reverse a sequence by itself, so a list of names can put any cell in either half.
    """
    if len(found) != len(cells):
        return []
    ours = [place.is_backward() for place in found]
    theirs = [cell.is_backward or cell.runs_in_reverse for cell in cells]
    if sum(ours) == sum(theirs):
        queues = {
            side: iter([cell for cell, own in zip(cells, theirs, strict=True) if own == side])
            for side in (False, True)
        }
        return [(place, next(queues[side])) for place, side in zip(found, ours, strict=True)]
    is_one_half = all(theirs) and not any(ours)
    goes_by_position = is_one_half or (is_listed and not any(theirs))
    return list(zip(found, cells, strict=True)) if goes_by_position else []


def _problems(place: Place, cell: SavedCell, inferred: dict[Any, int]) -> list[str]:
    slot, label = place.slot, place.label()
    if slot.gates != cell.gates():
        return [f"{cell.name} must be of the kind {KINDS[slot.gates]}, got {KINDS[cell.gates()]}"]
    is_layer = isinstance(slot.owner, torch.nn.RNNBase)
    if cell.runs_in_reverse and is_layer and not place.is_backward():
        return [f"{cell.name} runs backward, which needs a cell and unroll(..., reverse=True)"]
    problems = [
        f"{label} has {key}={_option(slot, key)!r}, but {cell.name} has {key}={cell.options[key]!r}"
        for key in _differences(slot, cell.options)
    ]
    for key, shape in shapes_of(slot).items():
        given = tuple(cell.weights[key].shape) if key in cell.weights else None
        if given is None:
            problems.append(f"{key} is missing from {cell.name}")
        elif (resolved := resolve(shape, given, inferred)) != given:
            problems.append(f"{key} of {cell.name} must have shape {resolved}, got {given}")
            break  # the other shapes follow from it
    for key in [key for key in cell.weights if key not in slot.shapes]:
        if key == "h2r_weight" or cell.weights[key].any():  # exporters write zeros for "none"
            problems.append(f"{key} of {cell.name} is extra")
    return problems


def _warnings(place: Place, cell: SavedCell) -> list[str]:
    found = [f"{cell.name} {cell.warning}"] if cell.warning else []
    for key in _differences(place.slot, cell.defaults):
        found.append(
            f"the file does not record {key}. The version that wrote it used {cell.defaults[key]} "
            f"by default, but the module has {_option(place.slot, key)!r}; check the model's code"
        )
    return found


def _stack_warnings(cells: Sequence[SavedCell]) -> list[str]:
    return [
        f"{lower.name} has go_backwards=True, so Keras hands its output to {upper.name} last step "
        "first; unless the model turns it around, unroll them one by one and flip each output"
        for lower, upper in itertools.pairwise(cell for cell in cells if cell.reversed_output)
        if lower.name != upper.name  # the cells of one layer run in one loop
    ]


def _differences(slot: Slot, options: Mapping[str, Any]) -> list[str]:
    """The names of the options that the module has, with another value."""

    def is_same(ours: Any, theirs: Any) -> bool:
        if isinstance(theirs, Recorded):
            return theirs.matches(ours)
        return _padding(slot, ours) == _padding(slot, theirs)

    given = [(key, _option(slot, key), theirs) for key, theirs in options.items()]
    return [key for key, ours, theirs in given if ours is not None and not is_same(ours, theirs)]


def _padding(slot: Slot, value: Any) -> Any:
    """``"same"`` as the sizes that it stands for; any other value as it is."""
    if value != "same":
        return value
    axes = zip(slot.owner.i2h_kernel, slot.owner.i2h_dilate, strict=True)
    return tuple(dilate * (size - 1) / 2 for size, dilate in axes)


def _option(slot: Slot, key: str) -> Any:
    """The module's value of a cell's argument; None if cells of its kind have no such argument."""
    if key == "reset_after":
        return slot.reset_after if slot.gates == 3 else None
    if isinstance(slot.owner, torch.nn.RNNBase):
        stock = {"activation": "relu" if slot.owner.mode == "RNN_RELU" else "tanh"}
        return (stock | ({"recurrent_activation": "sigmoid"} if slot.gates > 1 else {})).get(key)
    value = getattr(slot.owner, key, None)
    return as_activation(key, value) if key.endswith("activation") and value is not None else value
