"""``load_tf1``, from a checkpoint or from a mapping of TensorFlow 1's variables."""

from __future__ import annotations

import functools
from typing import Any

import torch

from rnncells.cells.options import check_number
from rnncells.interop import checkpoints, files, sources, tf1_cells
from rnncells.interop.filling import fill
from rnncells.interop.keras_cells import Variable
from rnncells.interop.kernels import plain_places, their_shape
from rnncells.interop.matching import Shapes, Unknown, match, shapes_of
from rnncells.interop.saved import Names, as_names
from rnncells.interop.tf1_cells import PEEPHOLES, ROLES
from rnncells.interop.tree import Place, places, require_form
from rnncells.weights.slots import Slot, as_tensor, assign


def load_tf1(
    module: torch.nn.Module, source: Any, forget_bias: float = 1.0, *, name: Names = None
) -> None:
    """Fills a layer or a tree of cells with TF1's weights, or raises and changes nothing.

    Args:
        source: the path of a checkpoint (its prefix, its folder or any of its files) or of a
            SavedModel; a mapping of variable names to arrays; or an ``.npz`` file of those.
        forget_bias: what the LSTM cells were built with. TF1 adds it at every step and does not
            store it; here it becomes part of ``i2h_bias``.
        name: the scope to take from a whole model, or a list of them. By default all recurrent
            cells are taken, by their ``fw``, ``bw`` and ``cell_N``.
    """
    forget_bias, found = check_number("forget_bias", forget_bias), places(module)
    wishes = tf1_cells.Wishes(
        forget_bias, [] if name is None else as_names(name), any(x.slot.gates == 4 for x in found)
    )
    own_cells = functools.partial(tf1_cells.cells_among, wishes=wishes)
    if prefix := checkpoints.prefix_of(source):
        contents = checkpoints.read(prefix, own_cells)
    else:
        arrays = files.read(source, "the path of a checkpoint")
        arrays = {key: x for key, x in arrays.items() if not checkpoints.is_optimizer_state(key)}
        if name is None:
            return _load_all(module, arrays, forget_bias)
        named = [Variable(key, functools.partial(as_tensor, key, x)) for key, x in arrays.items()]
        contents = checkpoints.of_tf1(sources.label_of(source), named, own_cells)
    fill(found, contents, contents.pick(name), name)


def _load_all(module: torch.nn.Module, arrays: dict[str, Any], forget_bias: float) -> None:
    """Every array must be for the module."""
    found = plain_places(module, "TF1", ("norm_",))
    for place in found:
        require_form(place, False, "TF1's")
        _check_tf1(place, forget_bias)
    labels, tensors = _by_tf1_scopes(arrays), files.tensors(arrays)
    values = match(
        {key: tensors[label] for key, label in labels.items()},
        [_tf1_shapes(place.slot) for place in found],
        _namings(found),
        labels,
    )
    added = tf1_cells.added_bias(next(iter(arrays)), forget_bias)
    pairs = zip(found, values, strict=True)
    assign([(x.slot, tf1_cells.from_tf1(own, x.slot.gates, added)) for x, own in pairs])


def _check_tf1(place: Place, forget_bias: float) -> None:
    shapes = place.slot.shapes
    if place.slot.gates == 4 and forget_bias and "i2h_bias" not in shapes:
        raise ValueError(f"forget_bias={forget_bias} needs a bias, but {place.label()} has none")
    if shapes["i2h_weight"][2:] != shapes["h2h_weight"][2:]:
        raise ValueError(f"TF1 has one kernel size, but {place.label()} has two")


def _namings(found: list[Place]) -> list[list[str]]:
    """The direction may stand before or after ``cell_N``: shapes tell the two designs apart."""
    nested = [place.scopes for place in found]
    choices = [[place.short_scopes for place in found], nested]
    for last in (True, False):
        choices.append(
            [tuple(sorted(r, key=lambda s: (s in ("fw", "bw")) == last)) for r in nested]
        )
    distinct = [choice for choice in choices if len(set(choice)) == len(choice)]
    return [["".join(f"{scope}/" for scope in scopes) for scopes in choice] for choice in distinct]


def _by_tf1_scopes(arrays: dict[str, Any]) -> dict[str, str]:
    """Each name, under what is left of it without the scopes that do not matter."""
    labels: dict[str, str] = {}
    for label in arrays:
        scope, role = tf1_cells.scope_and_role(label)
        scopes = filter(tf1_cells.POSITION.fullmatch, tf1_cells.modern_scopes(scope))
        key = "/".join([*scopes, role]) if role in ROLES else label
        if labels.setdefault(key, label) != label:
            raise ValueError(f"{labels[key]} or {label} is extra: both are for the same weight")
    return labels


def _tf1_shapes(slot: Slot) -> Shapes:
    ours = shapes_of(slot)
    (rows, inputs, *kernel), width = ours["i2h_weight"], ours["h2h_weight"][1]
    joined = inputs._replace(plus=width) if isinstance(inputs, Unknown) else inputs + width
    parts = {"gates/": rows // 3 * 2, "candidate/": rows // 3} if slot.gates == 3 else {"": rows}
    shapes: Shapes = {f"{scope}kernel": (*kernel, joined, size) for scope, size in parts.items()}
    if "i2h_bias" in ours:
        shapes |= {f"{scope}bias": (size,) for scope, size in parts.items()}
    if "peephole_weight" in ours:
        shapes |= dict.fromkeys(PEEPHOLES, ours["peephole_weight"][1:])
    if "h2r_weight" in ours:
        shapes["projection/kernel"] = their_shape(ours["h2r_weight"])
    return shapes
