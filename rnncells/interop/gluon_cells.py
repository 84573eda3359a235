"""Finds the recurrent cells among the parameters of a whole MXNet model."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rnncells.interop.saved import (
    Contents,
    Names,
    SavedCell,
    Weights,
    converted,
    in_model_order,
    with_extras,
)
from rnncells.interop.tree import Place
from rnncells.nn.config import Config
from rnncells.weights.flat import flat_length, piece_prefix, split_for
from rnncells.weights.slots import as_tensor

# The symbol API saves a fused cell gate by gate, as in lstm_l0_i2h_f_weight.
_NAME = re.compile(
    r"(?:arg:)?(.*?)((?:i2h|h2h|h2r)(?:_[ifcorz])?_(?:weight|bias)|rnn_param|parameters)"
)
_GATES = {"i": "ifco", "r": "rzo"}  # by the first gate
_BACKWARD = re.compile(r"(^|[./_])(r\d*$|r_cell([./_]|$))")
_BETWEEN_SCOPES = re.compile(r"[./]|_(?=[lr]\d+$)")  # the second stands before a fused level


def contents(label: str, arrays: Mapping[str, Any]) -> Contents:
    groups: dict[str, Weights] = {}
    for key, values in arrays.items():
        if found := _NAME.fullmatch(key):
            group = groups.setdefault(found[1].rstrip("./_"), {})
            if found[2] in group:
                raise ValueError(f"{label} has {key} twice")
            group[found[2]] = as_tensor(key, values)
    others = [key for key in arrays if not _NAME.fullmatch(key)]
    cells = [cell for name, group in groups.items() for cell in _cells(name, group, others)]
    paths = [tuple(_BETWEEN_SCOPES.split(cell.name)) for cell in cells]
    cells = [x._replace(aliases=(".".join(path),)) for x, path in zip(cells, paths, strict=True)]
    return Contents(label, in_model_order(cells, paths), separators=("/.", "/._"))


def _cells(name: str, arrays: Weights, others: Sequence[str]) -> list[SavedCell]:
    """A cell, a flat vector, or nothing if the name only looks like a vector's."""
    vectors = {key: arrays.pop(key) for key in ("rnn_param", "parameters") if key in arrays}
    cells = [SavedCell(name or key, {"flat": x}) for key, x in vectors.items() if x.dim() == 1]
    extras = [key for key in others if not name or key.startswith(f"{name}.")]
    if arrays and extras:
        cells.append(with_extras(name or "cell", extras))
    elif arrays:
        cell = converted(name or "cell", arrays, lambda: _with_gates_joined(arrays))
        options = {"reset_after": True} if not cell.obstacle and cell.gates() == 3 else {}
        cells.append(cell._replace(options=options, is_backward=bool(_BACKWARD.search(name))))
    return cells


def _with_gates_joined(arrays: Weights) -> Weights:
    gates = next((gates for first, gates in _GATES.items() if f"i2h_{first}_weight" in arrays), "")
    if not gates:
        return arrays
    return {
        f"{side}_{kind}": torch.cat([arrays[f"{side}_{gate}_{kind}"] for gate in gates])
        for kind in ("weight", "bias")
        for side in ("i2h", "h2h")
    }


def with_vectors_split(found: Contents, name: Names, places: Sequence[Place]) -> list[SavedCell]:
    """The cells that ``name`` picks. A flat vector records no sizes, so the module's cut it."""
    picked, cells = found.pick(name), list[SavedCell]()
    for index, cell in reversed(list(enumerate(picked))):  # the first input size may be unknown
        free = places[: max(0, len(places) - len(cells))]
        if "flat" not in cell.weights:
            cells.insert(0, cell)
            continue
        starts = range(len(free)) if index else range(len(free))[:1]
        configs = [_config(free[start:]) for start in starts]
        size = cell.weights["flat"].numel()
        fitting = [x for x in configs if not index or (x.input_size and flat_length(x) == size)]
        if not fitting:
            raise found.refusal(f"no part of the module has the {size} values of {cell.name}.")
        try:
            cells[:0] = _pieces(cell, fitting[0])
        except ValueError as error:
            raise found.refusal(f"the weights do not fit the module: {error}.") from None
    return cells


def _config(places: Sequence[Place]) -> Config:
    """Of the fused layer that the places would be, to judge by the first of them."""
    slot, directions = places[0].slot, 1 + places[-1].is_backward()
    (rows, inputs, *_), shapes = slot.shapes["i2h_weight"], slot.shapes
    return Config(
        mode={1: "RNN_TANH", 3: "GRU", 4: "LSTM"}[slot.gates],
        input_size=inputs,
        hidden_size=rows // slot.gates,
        num_layers=max(1, len(places) // directions),
        bias="i2h_bias" in shapes,
        bidirectional=directions == 2,
        proj_size=shapes["h2r_weight"][0] if "h2r_weight" in shapes else 0,
    )


def _pieces(vector: SavedCell, config: Config) -> list[SavedCell]:
    pieces, cells = split_for(vector.name, vector.weights["flat"], config), []
    options = {"reset_after": True} if config.mode == "GRU" else {}
    for index in range(len(config.attributes())):
        prefix = piece_prefix(config, index)
        weights = {key: pieces[prefix + key] for key in config.names()}
        cells.append(SavedCell(f"{vector.name}.{prefix[:-1]}", weights, options, prefix[0] == "r"))
    return cells
