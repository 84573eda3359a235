"""Keras's file formats: ``.keras``, ``.weights.h5``, and the older HDF5 layout of ``.h5``."""

from __future__ import annotations

import functools
import io
import itertools
import json
import re
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from rnncells.interop import checkpoints, files, hdf5, keras_config, sources
from rnncells.interop.keras_cells import (
    CELL_SCOPE,
    ROLES,
    Variable,
    cells_among,
    hard_by_default,
    keras_cell,
)
from rnncells.interop.saved import Contents, SavedCell, in_model_order, stem

_WEIGHTS = "model.weights.h5"
_LISTS = ("layers", "_layer_checkpoint_dependencies", "cells")  # groups that stand for a list
_BUILT_IN = (*_LISTS, "cell", "layer", "forward_layer", "backward_layer")  # Keras's attributes
_UNNAMED_GATES = {3: [""], 9: ["_z", "_r", "_h"], 12: ["_i", "_c", "_f", "_o"]}  # by array count

# Keras 2.3 changed the gates' default. "2.2.4-tf" is left out: TensorFlow 1 and 2 both wrote it.
_HARD_BY_DEFAULT = re.compile(r"1\..*|2\.[01]\..*|2\.2\.\d+")


def read(source: Any) -> Contents | dict[str, Any]:
    """A model's cells, or the arrays of a source that is in no format of Keras's."""
    label = sources.label_of(source)
    if sources.is_path(source) and Path(source, _WEIGHTS).is_file():  # saved with zipped=False
        with sources.reading(label):
            return Contents(label, _in_archive(lambda name: Path(source, name).read_bytes()))
    if prefix := checkpoints.prefix_of(source):
        return checkpoints.read(prefix)
    if not sources.is_file(source):
        return files.read(source, "a Keras file")
    with sources.opened(source) as file:
        with sources.reading(label):
            cells = _in_file(file)
        file.seek(0)
        return files.read(file, "a Keras file", label) if cells is None else Contents(label, cells)


def _in_file(file: BinaryIO) -> list[SavedCell] | None:
    start = sources.start_of(file)
    if start.startswith(hdf5.MAGIC):
        with hdf5.File(file) as h5:
            is_old = {"layer_names", "layer_names0", "nb_layers"} & {*h5.root.attrs}
            is_old_model = "model_weights" in h5.items and "model_weights/vars" not in h5.items
            return _in_old_layout(h5) if is_old or is_old_model else _in_new_layout(h5, [], "")
    if not start.startswith(b"PK"):
        return None
    budget = sources.Budget(sources.size_of(file))
    with zipfile.ZipFile(file) as archive:

        def member(name: str) -> bytes:
            budget.claim(name, [archive.getinfo(name).file_size])
            with archive.open(name) as stream:
                return stream.read(archive.getinfo(name).file_size + 1)

        return _in_archive(member) if _WEIGHTS in archive.namelist() else None


def _in_archive(member: Callable[[str], bytes]) -> list[SavedCell]:
    found = keras_config.entries(json.loads(member("config.json")))
    version = json.loads(member("metadata.json"))["keras_version"]
    with hdf5.File(io.BytesIO(member(_WEIGHTS))) as h5:
        return _in_new_layout(h5, found, version)


def _in_new_layout(h5: hdf5.File, found: list[keras_config.Entry], version: str) -> list[SavedCell]:
    """Since Keras 2.13 an object's weights are ``vars/0``, ... under the attributes that hold it.

    In a list, an object goes by its class and a count. The order of the classes is not recorded,
    but Keras writes one layer after the other, so their addresses give it.
    """
    ends: dict[str, int] = {}
    for path in h5.datasets:
        if (owner := re.fullmatch(r"(.*)/vars/\d+", path)) and _is_cell(h5, owner[1]):
            ends[owner[1]] = max(ends.get(owner[1], 0), h5.address(path))
    # Some versions write the backward half first.
    twins = {x: ends.get(x.replace("backward_layer", "forward_layer"), ends[x]) for x in ends}
    written = sorted(ends, key=lambda x: (twins[x], "backward_layer" in x))
    owners = in_model_order(written, [*map(_scopes, written)])
    cells = [(_classes(_scopes(owner)), _new_cell(h5, owner)) for owner in owners]
    return keras_config.with_entries(cells, [(_classes(x.classes), x) for x in found], version)


def _scopes(path: str) -> list[str]:
    """On Windows, Keras 2 joined them with backslashes."""
    return re.split(r"[/\\]", path)


def _is_cell(h5: hdf5.File, owner: str) -> bool:
    last = _scopes(owner)[-1]
    is_called_so = re.search("cell|cu_?dnn", last + h5.text(f"{owner}/vars", "name"))
    return bool(is_called_so) and getattr(h5.items.get(f"{owner}/vars/1"), "ndim", 0) > 1


def _classes(path: Sequence[str]) -> tuple[str, ...]:
    """What a group's path and an entry of the configuration have in common."""
    return tuple(stem(x).replace("_", "").lower() for x in path if x not in (*_LISTS, "cell"))


def _new_cell(h5: hdf5.File, owner: str) -> SavedCell:
    path, roles = _scopes(owner), {f"{owner}/vars/{i}": role for i, role in enumerate(ROLES)}
    inside = [x for x in h5.datasets if x.startswith(f"{owner}/")]
    weights = [x for x in inside if h5.datasets[x].dtype.kind not in "iu"]  # not a random state
    # Later versions of Keras 3 record the names that the author gave.
    ends = itertools.accumulate(len(scope) + 1 for scope in path)
    given = [h5.text(f"{owner[: end - 1]}/vars", "name") for end in ends]
    # The attributes of the author's own classes are written by the alphabet, and serve as names.
    own = [
        x not in _BUILT_IN and outer not in _LISTS
        for outer, x in zip(["", *path], path, strict=False)
    ]
    names = [x if is_own else name or x for x, name, is_own in zip(path, given, own, strict=True)]
    names = [x for x in names if x not in (*_LISTS, "cell") and not CELL_SCOPE.fullmatch(x)]
    cell = keras_cell("/".join(names or path), {roles.get(x, x): h5.tensor(x) for x in weights})
    aliases = ("/".join(filter(None, given)), "/".join(path))
    return cell._replace(
        is_backward="backward_layer" in path, is_in_order=not any(own), aliases=aliases
    )


def _in_old_layout(h5: hdf5.File) -> list[SavedCell]:
    """A group for each layer of the outermost model, with a list of its weights' names."""
    root = "model_weights" if "model_weights" in h5.items else ""
    version = h5.text(root, "keras_version") or h5.text("", "keras_version")
    version = version or ("2" if any("recurrent_kernel" in x for x in h5.datasets) else "1.0")
    layers = h5.names(root, "layer_names")
    if "nb_layers" in h5.root.attrs:  # before Keras 1
        layers = in_model_order([*h5.root], [[name] for name in h5.root])
    cells = [
        (layer, _as_written_by(cell, version, h5.text(root, "backend") or h5.text("", "backend")))
        for layer in layers
        for cell in _in_layer(h5, f"{root}/{layer}".lstrip("/"), layer, version.startswith("1."))
    ]
    found = keras_config.entries(json.loads(h5.text("", "model_config") or "{}"))
    keyed = [(next((x for x in entry.names if x in layers), None), entry) for entry in found]
    return keras_config.with_entries(cells, keyed, version, frozen_last=True)


def _in_layer(h5: hdf5.File, group: str, layer: str, is_keras1: bool) -> list[SavedCell]:
    if group not in h5.items:
        raise ValueError(f"the layer {layer} is missing")
    names = h5.names(group, "weight_names")
    if "nb_params" in h5.items[group].attrs:  # before Keras 1
        names = [f"param_{i}" for i in range(len(h5.items[group]))]
    paths = [f"{group}/{name.strip('/')}" for name in names]
    if all(x.startswith("param_") for x in names) and (gates := _unnamed_gates(h5, paths)):
        is_keras1, names = True, [f"{layer}_{role}{gate}" for gate in gates for role in "WUb"]
    pairs = zip(names, paths, strict=True)
    variables = [Variable(f"{layer}/{x}", functools.partial(h5.tensor, path)) for x, path in pairs]
    cells = cells_among(variables, is_keras1)
    if layer.startswith("bidirectional") and len(cells) == 2:  # the halves may share one scope
        cells[1] = cells[1]._replace(is_backward=True)
    return cells


def _unnamed_gates(h5: hdf5.File, paths: list[str]) -> list[str]:
    """Of a layer whose weights have only numbers; empty if their ranks are not a cell's."""
    ranks = [getattr(h5.items.get(path), "ndim", 0) for path in paths]
    gates = _UNNAMED_GATES.get(len(paths), [])
    return gates if ranks == [2, 2, 1] * len(gates) else []


def _as_written_by(cell: SavedCell, version: str, backend: str) -> SavedCell:
    if cell.obstacle:
        return cell
    if backend == "theano":  # its convolution flips the kernel
        weights = {key: x.flip(list(range(2, x.dim()))) for key, x in cell.weights.items()}
        cell = cell._replace(weights=weights)
    return hard_by_default(cell) if _HARD_BY_DEFAULT.fullmatch(version) else cell
