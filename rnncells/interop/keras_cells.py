"""Finds the recurrent cells among a Keras model's weights, and brings them into our layout."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnncells.interop.activations import STOCK, named
from rnncells.interop.kernels import our_kernel, reordered
from rnncells.interop.saved import SavedCell, Weights, converted, stem, with_extras

ROLES = ("kernel", "recurrent_kernel", "bias")
_PEEPHOLES = tuple(f"{gate}_gate_peephole_weights" for gate in ("input", "forget", "output"))
_ORDER = {1: [0], 3: [1, 0, 2], 4: [0, 1, 2, 3]}  # where each of our gates stands among theirs

# Keras 1 calls the roles W, U and b, and most of its layers have those three for each gate.
_KERAS1_NAME = re.compile(r"(.*)_([WUb])(?:_([ifcozrh]))?(?:_\d+)?")
_KERAS1_GATES = {"U_i": "ifco", "U_z": "zrh"}
CELL_SCOPE = re.compile(r"(stacked_rnn_cells|(conv_lstm|lstm|gru|simple_rnn)_cell)(_\d+)?")


class Variable(NamedTuple):
    """A weight that is read only if it belongs to a recurrent cell."""

    name: str
    read: Callable[[], Tensor]
    location: str = ""  # the way to it through the model's attributes


def cells_among(variables: Sequence[Variable], is_keras1: bool = False) -> list[SavedCell]:
    """The cells in the order of their first weights, each called by its scope."""
    groups: list[tuple[str, dict[str, Variable]]] = []
    latest: dict[tuple[str, str], dict[str, Variable]] = {}
    for variable in variables:
        scope, role, suffix = _parts(variable.name.removesuffix(":0"), is_keras1)
        if (scope, suffix) not in latest or role in latest[scope, suffix]:  # names may repeat
            latest[scope, suffix] = {}
            groups.append((scope, latest[scope, suffix]))
        latest[scope, suffix][role] = variable
    cells = []
    for scope, group in groups:
        if "recurrent_kernel" in group or (is_keras1 and {"U", *_KERAS1_GATES} & group.keys()):
            is_cell = "cell" in scope.rpartition("/")[2]  # whose own layers would lie below it
            inner = {x.name: x for x in variables if is_cell and x.name.startswith(f"{scope}/")}
            inner = {name: x for name, x in inner.items() if "/" in name[len(scope) + 1 :]}
            cells.append(_named_cell(scope, group | inner))
    return cells


def _parts(name: str, is_keras1: bool) -> tuple[str, str, str]:
    """The scope, the role, and the number that tells cells of one scope apart."""
    if is_keras1 and (old := _KERAS1_NAME.fullmatch(name)):
        return old[1], "_".join(filter(None, old.groups()[1:])), ""
    scope, _, last = name.rpartition("/")
    role = re.sub(r"_\d+$", "", last)
    return scope, role, last.removeprefix(role)


def _named_cell(scope: str, group: dict[str, Variable]) -> SavedCell:
    outermost, *inner = scope.split("/")
    inner = inner[inner.index(outermost) + 1 :] if outermost in inner else inner
    name = "/".join([outermost, *(x for x in inner if not CELL_SCOPE.fullmatch(x))])
    location = next(iter(group.values())).location
    cell = keras_cell(name or location, {role: variable.read() for role, variable in group.items()})
    is_backward = any(x.startswith("backward_") for x in inner) or "backward_layer" in location
    part = stem(location.partition("/")[0])  # tf.train.Checkpoint sorts its keywords
    return cell._replace(is_backward=is_backward, part=part, aliases=(scope, location))


def keras_cell(name: str, arrays: Weights) -> SavedCell:
    """From one cell's arrays by role, with the options that their shapes give away."""
    extras = [x for x in arrays if x not in (*ROLES, *_PEEPHOLES) and not _is_keras1_role(x)]
    if extras:
        return with_extras(name, extras)
    cell = converted(name, arrays, lambda: from_keras(_with_gates_joined(arrays)))
    if cell.obstacle:
        return cell
    options = dict(STOCK) if _is_cudnn(arrays) else {}
    if cell.gates() == 3 and "i2h_bias" in cell.weights:
        has_two = "bias" in arrays and arrays["bias"].numel() > len(cell.weights["i2h_bias"])
        return cell._replace(options={**options, "reset_after": has_two})
    return cell._replace(options=options)


def hard_by_default(cell: SavedCell) -> SavedCell:
    """The cell from a Keras whose gates were hard sigmoids, unless the author chose others."""
    if cell.obstacle or cell.gates() == 1 or "recurrent_activation" in cell.options:
        return cell
    return cell._replace(defaults={"recurrent_activation": named("hard_sigmoid_keras2")})


def _is_keras1_role(role: str) -> bool:
    return _KERAS1_NAME.fullmatch(f"_{role}") is not None


def _with_gates_joined(arrays: Weights) -> Weights:
    """Keras 1's arrays as those of Keras 2."""
    if not any(map(_is_keras1_role, arrays)):
        return arrays
    gates = next((gates for key, gates in _KERAS1_GATES.items() if key in arrays), None)
    suffixes = [f"_{gate}" for gate in gates] if gates else [""]
    return {
        role: torch.cat([arrays[old + suffix] for suffix in suffixes], -1)
        for role, old in zip(ROLES, "WUb", strict=True)
    }


def _is_cudnn(arrays: Weights) -> bool:
    """``CuDNNLSTM`` and ``CuDNNGRU`` have both biases in one vector."""
    return "bias" in arrays and arrays["bias"].shape == (2 * arrays["kernel"].shape[-1],)


def from_keras(arrays: Weights) -> Weights:
    kernel, recurrent = arrays["kernel"], arrays["recurrent_kernel"]
    hidden = recurrent.shape[-2]
    gates = recurrent.shape[-1] // hidden
    if gates not in _ORDER:
        raise ValueError(f"a cell has 1, 3 or 4 gates, got {gates}")
    if _is_cudnn(arrays):  # the values of each gate's block already lie in our order
        blocks = [x.unflatten(1, (gates, hidden)).transpose(0, 1) for x in (kernel, recurrent)]
        kernel, recurrent = (x.reshape(gates * hidden, -1).T for x in blocks)
    ours = {"i2h_weight": our_kernel(kernel), "h2h_weight": our_kernel(recurrent)}
    if "bias" in arrays:
        first, *second = arrays["bias"].reshape(-1, gates * hidden)
        (second_bias,) = second or [torch.zeros_like(first)]
        ours |= {"i2h_bias": first, "h2h_bias": second_bias}
    ours = reordered(ours, _ORDER[gates])
    if not arrays.keys().isdisjoint(_PEEPHOLES):
        ours["peephole_weight"] = torch.stack([arrays[name] for name in _PEEPHOLES])
    return ours
