"""Gluon's weights have our layout and gate order, under several sets of names."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import torch
from torch import Tensor

from rnncells.interop import files, gluon_cells, sources
from rnncells.interop.filling import fill
from rnncells.interop.matching import match, shapes_of
from rnncells.interop.saved import Names
from rnncells.interop.tree import Place, places, require_form
from rnncells.nn.config import Config, config_of
from rnncells.weights.flat import piece_prefix, split_for
from rnncells.weights.slots import assign, fused_slots


def load_gluon(module: torch.nn.Module, source: Any, *, name: Names = None) -> None:
    """Fills a layer or a tree of cells with Gluon's weights, or raises and changes nothing.

    Args:
        source: a ``.params`` or ``.npz`` file, by its path or open, or a mapping of names to
            arrays. The names are those of a tree of cells (``0.l_cell.i2h_weight``) or of a fused
            layer (``rnn_param``, ``l0_i2h_weight``, ``_unfused.0.i2h_weight``), under any prefix.
        name: the block or prefix to take from a whole model, or a list of them. By default all
            recurrent layers are taken, in the model's order.
    """
    found, arrays = places(module), files.read(source, "an MXNet .params file", allow_params=True)
    if name is None and not sources.is_file(source):
        return _load_all(module, found, files.tensors(arrays))
    if name is None and len(arrays) <= sum(len(place.slot.shapes) for place in found):
        with contextlib.suppress(ValueError, TypeError):  # if it is not the module alone, search it
            return _load_all(module, found, files.tensors(arrays))
    contents = gluon_cells.contents(sources.label_of(source), arrays)
    fill(found, contents, gluon_cells.with_vectors_split(contents, name, found), name)


def _load_all(module: torch.nn.Module, found: list[Place], arrays: dict[str, Tensor]) -> None:
    """Every array must be for the module."""
    for place in found:
        require_form(place, True, "Gluon's")
    groups = _fused_groups(module, found)
    arrays = _with_vectors_split(arrays, groups)
    wanted = [shapes_of(place.slot) for place in found]
    values = match(arrays, wanted, _namings(found, groups))
    assign([(place.slot, own) for place, own in zip(found, values, strict=True)])


Groups = dict[str, tuple[Config, list[int]]]  # by path, with the indices of their places


def _fused_groups(module: torch.nn.Module, found: list[Place]) -> Groups:
    """The parts of the module that a fused layer's weights could fill."""
    try:
        return {"": (fused_slots(module)[0], list(range(len(found))))}
    except ValueError:
        groups: Groups = {}
    for index, place in enumerate(found):
        if isinstance(place.slot.owner, torch.nn.RNNBase):
            groups.setdefault(place.path, (config_of(place.slot.owner), []))[1].append(index)
    return groups


def _with_vectors_split(arrays: dict[str, Tensor], groups: Groups) -> dict[str, Tensor]:
    result = dict(arrays)
    for key, flat in arrays.items():
        vector = re.fullmatch(r"(.*)(rnn_param|parameters)", key)
        paths = [path for path in groups if vector and vector[1].endswith(path)]
        if vector and paths:
            pieces = split_for(key, flat, groups[max(paths, key=len)][0])
            named = {vector[1] + name: piece for name, piece in pieces.items()}
            if arrays.keys().isdisjoint(named):  # or else the vector is reported as extra
                del result[key]
                result |= named
    return result


def _namings(found: list[Place], groups: Groups) -> list[list[str]]:
    cells, levels, unfused, pieces = ([place.path for place in found] for _ in range(4))
    for path, (config, indices) in groups.items():
        for i, index in enumerate(indices):
            level = f"{i // 2}.{'lr'[i % 2]}_cell." if config.bidirectional else f"{i}."
            levels[index], unfused[index] = path + level, f"{path}_unfused.{level}"
            pieces[index] = path + piece_prefix(config, i)
    has_layer = any(isinstance(place.slot.owner, torch.nn.RNNBase) for place in found)
    return [pieces, unfused, levels] if has_layer else [cells, pieces, levels]
