"""Finds the weights in a layer or a tree of cells, with the names that frameworks give them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from rnncells.cells.base import Recurrent
from rnncells.cells.composite import Wrapper
from rnncells.cells.containers import BidirectionalCell, SequentialRNNCell
from rnncells.cells.gated import GatedCell
from rnncells.weights.slots import Slot, cell_slot, fused_slots

Scopes = tuple[str, ...]


class Place(NamedTuple):
    """A slot and the way to it."""

    slot: Slot
    path: str  # of its owner in the module, as a state dict's prefix
    scopes: Scopes  # TF1's scopes: fw, bw and cell_N
    short_scopes: Scopes  # without cell_0 where a stack has one cell, as TF1 then needs no stack

    def label(self) -> str:
        return f"{type(self.slot.owner).__name__} {self.path.rstrip('.')}".strip()

    def is_backward(self) -> bool:
        return "bw" in self.scopes

    def under(self, child: str, scope: str | None = None, is_alone: bool = False) -> Place:
        scopes = () if scope is None else (scope,)
        short = self.short_scopes if is_alone else scopes + self.short_scopes
        return Place(self.slot, child + self.path, scopes + self.scopes, short)


def places(module: Any) -> list[Place]:
    """Every slot, lower cells first and forward before backward."""
    found = _places(module.cell if isinstance(module, Recurrent) else module)
    if not found:
        raise ValueError(f"{type(module).__name__} has no weights to load")
    return found


def _places(module: Any) -> list[Place]:
    if isinstance(module, GatedCell):
        return [Place(cell_slot(module), "", (), ())]
    if isinstance(module, torch.nn.RNNBase):
        return _in_layer(module)
    if isinstance(module, Wrapper):
        return [place.under("base_cell.") for place in _places(module.base_cell)]
    if isinstance(module, BidirectionalCell):
        sides = (("l_cell.", "fw", module.l_cell), ("r_cell.", "bw", module.r_cell))
        return [p.under(child, scope) for child, scope, cell in sides for p in _places(cell)]
    if isinstance(module, SequentialRNNCell):
        members = [(i, found) for i, found in enumerate(map(_places, module)) if found]
        return [
            place.under(f"{i}.", f"cell_{level}", len(members) == 1)
            for level, (i, found) in enumerate(members)
            for place in found
        ]
    if isinstance(module, torch.nn.Module) and not list(module.parameters()):
        return []
    raise TypeError(f"expected a layer or a tree of built-in cells, got {type(module).__name__}")


def _in_layer(layer: torch.nn.RNNBase) -> list[Place]:
    config, slots = fused_slots(layer)
    found = []
    for index, slot in enumerate(slots):
        level, direction = divmod(index, len(config.reverse()))
        side = (("fw", "bw")[direction],) if config.bidirectional else ()
        found.append(Place(slot, "", side, side).under("", f"cell_{level}", layer.num_layers == 1))
    return found


def require_form(place: Place, reset_after: bool, framework: str) -> None:
    """The two forms of GRU have weights of the same shapes, but neither converts to the other."""
    if place.slot.gates == 3 and place.slot.reset_after != reset_after:
        raise ValueError(
            f"{place.label()} has reset_after={not reset_after}, but {framework} GRU has "
            f"reset_after={reset_after}; load it into a cell with that option"
        )
