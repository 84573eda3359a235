"""Finds TensorFlow 1's cells among a model's variables, and brings them into our layout.

Such a cell has one kernel over the input and ``h``, as a dense layer has over its input, so only
its scope tells that it is a cell.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnncells.interop.keras_cells import Variable
from rnncells.interop.kernels import our_kernel, reordered
from rnncells.interop.saved import SavedCell, Weights, converted, with_extras

PEEPHOLES = ("w_i_diag", "w_f_diag", "w_o_diag")
_PARTS = ("gates/", "candidate/", "candidate/input_projection/", "candidate/hidden_projection/")
ROLES = {part + x for part in ("", *_PARTS) for x in ("kernel", "bias")}
ROLES |= {"projection/kernel", *PEEPHOLES}
POSITION = re.compile(r"fw|bw|cell_\d+")

# Where each of our gates stands among theirs, by the number of gates.
_ORDER = {1: [0], 3: [0, 1, 2], 4: [0, 2, 1, 3]}

_OTHER_ROLES = {"weights": "kernel", "biases": "bias"}  # before TensorFlow 1.2; then before 1.0:
_OTHER_ROLES |= {"matrix": "kernel", "w_0": "kernel", "b": "bias", "w_p_0": "projection/kernel"}
_OTHER_ROLES |= {"w_ru": "gates/kernel", "b_ru": "gates/bias"}  # GRUBlockCell
_OTHER_ROLES |= {"w_c": "candidate/kernel", "b_c": "candidate/bias"}
_NAME = re.compile(
    r"(.*?)(?:^|/)((?:gates/|candidate/(?:(?:input|hidden)_projection/)?|projection/)?)"
    r"(?:linear/)?([^/]*)",
    re.IGNORECASE,
)
_BUILT_IN = re.compile(r".*(lstm|gru|basic_?rnn).*cell(_?v\d)?(_\d+)?", re.IGNORECASE)
_NO_CELL = re.compile(r".*(dense|wrapper|attention|projection|multi_?rnn_?cell).*", re.I)


class Wishes(NamedTuple):
    """What the user said, which settles what the variables leave open."""

    forget_bias: float
    names: Sequence[str]  # such a scope is a cell, whatever it is called
    wants_lstm: bool  # a kernel whose scope says nothing is an LSTM's, and else an Elman cell's


def scope_and_role(name: str) -> tuple[str, str]:
    """The scope of the cell that the variable would belong to, and its role by today's names."""
    found = _NAME.fullmatch(name)
    assert found is not None
    return found[1], found[2].lower() + _OTHER_ROLES.get(found[3].lower(), found[3].lower())


def modern_scopes(scope: str) -> list[str]:
    """Before TensorFlow 1.0 they were ``Cell0``, ``FW`` or ``BiRNN_FW``."""
    scopes = [re.sub(r"^Cell(?=\d+$)", "cell_", x) for x in scope.split("/")]
    return [x[-2:].lower() if re.fullmatch(r"(.*_)?[FB]W", x) else x for x in scopes]


def added_bias(scope: str, forget_bias: float) -> float:
    """The cell that ``CudnnLSTM`` saves its weights for has no such argument."""
    return 0.0 if "cudnn_compatible_lstm_cell" in scope else forget_bias


def cells_among(variables: Sequence[Variable], wishes: Wishes) -> list[SavedCell]:
    groups: dict[str, dict[str, Variable]] = {}
    for variable in variables:
        scope, role = scope_and_role(variable.name)
        groups.setdefault(scope, {})[role] = variable
    groups = {scope: group for scope, group in groups.items() if _could_be_cell(group)}
    scopes = [scope for scope, group in groups.items() if _is_surely_cell(scope, group)]
    if not scopes and not any("recurrent_kernel" in variable.name for variable in variables):
        scopes = [scope for scope in groups if _is_likely_cell(scope)]
    scopes = [x for x in scopes if not any(other.startswith(f"{x}/") for other in scopes)]
    scopes += [scope for scope in groups if scope in wishes.names and scope not in scopes]
    cells = []
    for scope in scopes:
        known = [variable for role, variable in groups[scope].items() if role in ROLES]
        inside = [x for x in variables if x.name.startswith(f"{scope}/") and x not in known]
        extras = [variable.name.removeprefix(f"{scope}/") for variable in inside]
        cell = with_extras(scope, extras) if extras else _cell(scope, groups[scope], wishes)
        is_backward = any(re.fullmatch(r"(.*_)?bw(_\d+)?", x) for x in modern_scopes(scope))
        cells.append(cell._replace(is_backward=is_backward))
    return cells


def _could_be_cell(group: dict[str, Variable]) -> bool:
    return "recurrent_kernel" not in group and not ROLES.isdisjoint(group)


def _is_surely_cell(scope: str, group: dict[str, Variable]) -> bool:
    *outer, last = modern_scopes(scope)
    if "gates/kernel" in group or _BUILT_IN.fullmatch(last):
        return True
    has_position = any(POSITION.fullmatch(x) for x in [*outer[-1:], last])
    return has_position and "kernel" in group and not _NO_CELL.fullmatch(last)


def _is_likely_cell(scope: str) -> bool:
    *outer, last = scope.lower().split("/")
    is_in_loop = re.fullmatch(r"rnn(_\d+)?", outer[-1] if outer else "")
    return bool(is_in_loop or re.search("lstm|rnn|cell", last)) and not _NO_CELL.fullmatch(last)


def _cell(scope: str, group: dict[str, Variable], wishes: Wishes) -> SavedCell:
    arrays = {role: variable.read() for role, variable in group.items()}
    last = scope.rpartition("/")[2].lower()
    if "coupled_input_forget" in last:  # its three gates could pass for four of another size
        return SavedCell(scope, {}, obstacle="it couples the input and forget gates")
    if any(role.startswith(_PARTS) for role in arrays):
        gates = 3
    elif "lstm" in last or re.match("basic_?rnn", last):
        gates = 4 if "lstm" in last else 1
    else:
        gates = 4 if wishes.wants_lstm else 1
    forget_bias = added_bias(scope, wishes.forget_bias)
    cell = converted(scope, arrays, lambda: from_tf1(arrays, gates, forget_bias))
    options = {"reset_after": "candidate/kernel" not in arrays} if gates == 3 else {}
    return cell._replace(options=options)


def from_tf1(theirs: Weights, gates: int, forget_bias: float) -> Weights:
    if "candidate/input_projection/kernel" in theirs:
        theirs = _with_projections_joined(theirs)

    def joined(name: str) -> Tensor:
        return torch.cat([theirs[part + name] for part in (_PARTS[:2] if gates == 3 else [""])], -1)

    kernel, projection = our_kernel(joined("kernel")), theirs.get("projection/kernel")
    width = len(kernel) // gates if projection is None else projection.shape[1]
    ours = {"i2h_weight": kernel[:, :-width], "h2h_weight": kernel[:, -width:]}
    if any(role.endswith("bias") for role in theirs) or (gates == 4 and forget_bias):
        bias = joined("bias").cpu().double()
        if gates == 4:
            bias.view(4, -1)[2] += forget_bias
        ours |= {"i2h_bias": bias, "h2h_bias": torch.zeros_like(bias)}
    if (inner := theirs.get("candidate/hidden_projection/bias")) is not None:
        ours["h2h_bias"][-width:] = inner
    ours = reordered(ours, _ORDER[gates])
    if not theirs.keys().isdisjoint(PEEPHOLES):
        ours["peephole_weight"] = torch.stack([theirs[name] for name in PEEPHOLES])
    return ours if projection is None else ours | {"h2r_weight": our_kernel(projection)}


def _with_projections_joined(theirs: Weights) -> Weights:
    """``CudnnCompatibleGRUCell`` resets after the hidden product, so it keeps the two apart."""
    from_x, from_h = _PARTS[2:]
    kernel = torch.cat([theirs[f"{from_x}kernel"], theirs[f"{from_h}kernel"]])
    return theirs | {"candidate/kernel": kernel, "candidate/bias": theirs[f"{from_x}bias"]}
