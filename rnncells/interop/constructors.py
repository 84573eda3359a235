"""Writes the constructor call of the module that fits some cells of a file."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from rnncells.interop.activations import STOCK, named
from rnncells.interop.saved import KINDS, SavedCell

Level = tuple[SavedCell, ...]  # one cell, or the two halves of a bidirectional layer


def constructor(cells: Sequence[SavedCell]) -> str:
    """Python code; empty if the cells are neither a stack nor two stacks side by side."""
    forward = [cell for cell in cells if not cell.is_backward]
    backward = [cell for cell in cells if cell.is_backward]
    if code := _stack(_levels(cells)):
        return code
    sides = [_stack([(cell,) for cell in side], allow_layer=False) for side in (forward, backward)]
    return _call("BidirectionalCell", sides) if all(sides) else ""


def _levels(cells: Sequence[SavedCell]) -> list[Level]:
    levels: list[Level] = []
    for cell in cells:
        last = levels[-1] if levels else ()
        if len(last) == 1 and cell.is_backward and not last[0].is_backward:
            levels[-1] = (last[0], cell)
        else:
            levels.append((cell,))
    return levels


def _stack(levels: list[Level], allow_layer: bool = True) -> str:
    for lower, upper in itertools.pairwise(levels):
        width = sum(cell.weights["h2h_weight"].shape[1] for cell in lower)
        if any(_input_size(cell) != width for cell in upper):
            return ""
    if len({level[0].is_backward or level[0].runs_in_reverse for level in levels}) != 1:
        return ""
    if allow_layer and (code := _layer(levels)):
        return code
    sides = [[_cell(cell) for cell in level] for level in levels]
    members = [_call("BidirectionalCell", x) if len(x) == 2 else x[0] for x in sides]
    return _call("SequentialRNNCell", members) if len(members) > 1 else members[0]


def _layer(levels: list[Level]) -> str:
    """Empty if no fused layer amounts to the levels."""
    first, kinds = levels[0][0], set()
    for level in levels:
        kinds |= {(len(level), x.weights["h2h_weight"].shape, str(_options(x))) for x in level}
    options = _options(first)
    if first.gates() == 1 and options.get("activation") == named("relu"):
        options["nonlinearity"] = options.pop("activation")
    is_stock = options.keys() <= {"bias", "nonlinearity"} and first.weights["h2h_weight"].dim() == 2
    if len(kinds) > 1 or not is_stock or first.runs_in_reverse:
        return ""
    options |= {"num_layers": len(levels)} if len(levels) > 1 else {}
    options |= {"bidirectional": True} if len(levels[0]) == 2 else {}
    options |= (
        {"proj_size": len(first.weights["h2r_weight"])} if "h2r_weight" in first.weights else {}
    )
    return _call(KINDS[first.gates()], [_input_size(first), first.hidden_size()], options)


def _cell(cell: SavedCell) -> str:
    kind, sizes = KINDS[cell.gates()], list[Any]((_input_size(cell), cell.hidden_size()))
    kernels = [tuple(cell.weights[key].shape[2:]) for key in ("i2h_weight", "h2h_weight")]
    if kernels[0]:
        kind, sizes = f"Conv{len(kernels[0])}D{kind}", sizes + kernels
    elif "h2r_weight" in cell.weights:
        kind, sizes = "LSTMP", [*sizes, len(cell.weights["h2r_weight"])]
    return _call(f"{kind}Cell", sizes, _options(cell))


def _options(cell: SavedCell) -> dict[str, Any]:
    """The arguments that do not have their default."""
    rank = cell.weights["h2h_weight"].dim() - 2
    defaults: dict[str, Any] = {**STOCK, "reset_after": True, "bias": True, "peepholes": False}
    defaults |= {"i2h_pad": (0,) * rank, "i2h_dilate": (1,) * rank, "h2h_dilate": (1,) * rank}
    options = {**cell.defaults, **cell.options}
    options |= {"bias": "i2h_bias" in cell.weights, "peepholes": "peephole_weight" in cell.weights}
    return {key: value for key, value in options.items() if value != defaults[key]}


def _input_size(cell: SavedCell) -> int:
    return cell.weights["i2h_weight"].shape[1]


def _call(name: str, arguments: Sequence[Any], options: dict[str, Any] | None = None) -> str:
    keywords = [f"{key}={value!r}" for key, value in (options or {}).items()]
    return f"rnncells.{name}({', '.join([*map(str, arguments), *keywords])})"
