"""TensorFlow 1's weights: one kernel over the input and ``h``, and one bias."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

from rnncells.cells.options import check_number
from rnncells.interop import files
from rnncells.interop.kernels import our_kernel, plain_places, reordered, their_shape
from rnncells.interop.matching import Shapes, Unknown, match, shapes_of
from rnncells.interop.tree import Place, require_form
from rnncells.weights.slots import Slot, assign

# Where each of our gates stands among theirs, by the number of gates.
_ORDER = {1: [0], 3: [0, 1, 2], 4: [0, 2, 1, 3]}

_SCOPE = re.compile(r"fw|bw|cell_\d+|gates|candidate|projection")
_OLD_NAMES = {"weights": "kernel", "biases": "bias"}  # before TensorFlow 1.2
_PEEPHOLES = ("w_i_diag", "w_f_diag", "w_o_diag")


def load_tf1(module: torch.nn.Module, source: Any, forget_bias: float = 1.0) -> None:
    """Fills a layer or a tree of cells with TF1's weights, or raises and changes nothing.

    Args:
        source: a mapping of variable names to arrays, or the path of an ``.npz`` file. Of the
            scopes in a name, only ``fw``, ``bw`` and ``cell_N`` are matched.
        forget_bias: what the LSTM cells were built with. TF1 adds it at every step and does not
            store it; here it becomes part of ``i2h_bias``.
    """
    forget_bias = check_number("forget_bias", forget_bias)
    found = plain_places(module, "TF1", ("norm_",))
    for place in found:
        require_form(place, False, "TF1's")
        _check_tf1(place, forget_bias)
    arrays = files.read(source)
    labels = _by_tf1_scopes(arrays)
    values = match(
        {key: arrays[label] for key, label in labels.items()},
        [_tf1_shapes(place.slot) for place in found],
        _namings(found),
        labels,
    )
    pairs = zip(found, values, strict=True)
    assign([(place.slot, _from_tf1(place.slot, own, forget_bias)) for place, own in pairs])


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


def _by_tf1_scopes(arrays: dict[str, Tensor]) -> dict[str, str]:
    """Each name, under what is left of it without the scopes that do not matter."""
    labels: dict[str, str] = {}
    for label in arrays:
        *scopes, last = label.split("/")
        if last not in ("kernel", "bias", *_OLD_NAMES, *_PEEPHOLES):
            key = label
        else:
            key = "/".join([*filter(_SCOPE.fullmatch, scopes), _OLD_NAMES.get(last, last)])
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
        shapes |= dict.fromkeys(_PEEPHOLES, ours["peephole_weight"][1:])
    if "h2r_weight" in ours:
        shapes["projection/kernel"] = their_shape(ours["h2r_weight"])
    return shapes


def _from_tf1(slot: Slot, theirs: dict[str, Tensor], forget_bias: float) -> dict[str, Tensor]:
    def joined(name: str) -> Tensor:
        scopes = ("gates/", "candidate/") if slot.gates == 3 else ("",)
        return torch.cat([theirs[scope + name] for scope in scopes], -1)

    kernel, width = our_kernel(joined("kernel")), slot.shapes["h2h_weight"][1]
    ours = {"i2h_weight": kernel[:, :-width], "h2h_weight": kernel[:, -width:]}
    if "i2h_bias" in slot.shapes:
        bias = joined("bias").cpu().double()
        if slot.gates == 4:
            bias.view(4, -1)[2] += forget_bias
        ours |= {"i2h_bias": bias, "h2h_bias": torch.zeros_like(bias)}
    ours = reordered(ours, _ORDER[slot.gates])
    if "peephole_weight" in slot.shapes:
        ours["peephole_weight"] = torch.stack([theirs[name] for name in _PEEPHOLES])
    if "h2r_weight" in slot.shapes:
        ours["h2r_weight"] = our_kernel(theirs["projection/kernel"])
    return ours
