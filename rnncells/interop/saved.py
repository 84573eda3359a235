"""The recurrent cells that a file holds, in any format, and picking some of them by name."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

Item = TypeVar("Item")
Weights = dict[str, Tensor]
Names = str | Sequence[str] | None

KINDS = {1: "RNN", 3: "GRU", 4: "LSTM"}  # by the number of gates
_NUMBER = re.compile(r"[_-]?\d+")


class SavedCell(NamedTuple):
    """One direction of one level of a recurrent layer in a file."""

    name: str
    weights: Weights  # under a cell's names, in its layout; empty if there is an obstacle
    options: Mapping[str, Any] = {}  # the arguments of a cell that the file records
    is_backward: bool = False  # it is the second half of a bidirectional layer
    runs_in_reverse: bool = False  # it is a whole layer that starts at the last step
    reversed_output: bool = False  # and it gives its outputs in that order, as Keras does
    part: str = ""  # of the file; nothing tells the order of its parts
    is_in_order: bool = True  # if not, only a number in its name tells its place in the model
    aliases: tuple[str, ...] = ()  # other names that pick it
    obstacle: str = ""  # why no module can take it
    warning: str = ""  # what the user has to do beyond loading it
    defaults: Mapping[str, Any] = {}  # unrecorded options, as the writer had them by default

    def hidden_size(self) -> int:
        return self.weights.get("h2r_weight", self.weights["h2h_weight"]).shape[1]

    def gates(self) -> int:
        return len(self.weights["h2h_weight"]) // self.hidden_size()

    def summary(self) -> str:
        if self.obstacle:
            return f"{self.name}: cannot be loaded, as {self.obstacle}"
        if "flat" in self.weights:
            return f"{self.name}: a flat vector of {self.weights['flat'].numel()} values"
        _, inputs, *kernel = self.weights["i2h_weight"].shape
        kind = f"Conv{len(kernel)}D" * bool(kernel) + KINDS[self.gates()]
        direction = ", backward" * (self.is_backward or self.runs_in_reverse)
        return f"{self.name}: {kind} {inputs} -> {self.hidden_size()}{direction}"


def converted(name: str, arrays: Weights, convert: Callable[[], Weights]) -> SavedCell:
    """The cell with these arrays. Ones that make no cell must not keep the others from loading."""
    try:
        cell = SavedCell(name, convert())
        rows, inputs, *_ = cell.weights["i2h_weight"].shape
        if cell.gates() in KINDS and rows == cell.gates() * cell.hidden_size() and inputs:
            return cell
    except KeyError as error:
        return SavedCell(name, {}, obstacle=f"{error.args[0]} is missing")
    except (ValueError, RuntimeError, IndexError, ZeroDivisionError):
        pass
    shapes = ", ".join(f"{key} {tuple(x.shape)}" for key, x in arrays.items())
    return SavedCell(name, {}, obstacle=f"no cell has weights of the shapes {shapes}")


def with_extras(name: str, extras: Sequence[str]) -> SavedCell:
    """A cell of some other kind, which would compute something else without these weights."""
    return SavedCell(name, {}, obstacle=f"{', '.join(extras)} is extra: no built-in cell has it")


class Contents(NamedTuple):
    """A file's cells, in the model's order."""

    label: str
    cells: Sequence[SavedCell]
    separators: Sequence[str] = ("/.",)  # between the scopes of a name; tried in turn

    def refusal(self, reason: str, advice: str = "") -> ValueError:
        if not self.cells:
            return ValueError(f"{self.label} holds no recurrent layer")
        listing = [f"  {cell.summary()}" for cell in self.cells]
        lines = [reason, f"The recurrent layers in {self.label}, which name= picks from:", *listing]
        return ValueError("\n".join([*lines, advice]).strip())

    def pick(self, name: Names) -> list[SavedCell]:
        """The cells under each name, in the order of the names; all cells for None."""
        groups = [list(self.cells)] if name is None else [*map(self._under, as_names(name))]
        if not self.cells:
            raise self.refusal("")
        for group in groups:
            if pair := _unordered(group):
                raise self.refusal(
                    f"the file does not record whether {pair[0]} or {pair[1]} comes first; pass "
                    "name= with the one that you want, or with a list of them, lowest first."
                )
        return [cell for group in groups for cell in group]

    def _under(self, name: str) -> list[SavedCell]:
        """Names go before aliases, and outermost scopes before inner ones."""
        for separators in self.separators:
            for names_of in (lambda cell: [cell.name], lambda cell: cell.aliases):
                found = _by_outer_scope(self.cells, names_of, name, separators)
                if "" in found or len(found) == 1:
                    return found.get("") or next(iter(found.values()))
                if found:
                    choices = " or ".join(outer + name for outer in found)
                    raise self.refusal(f"name={name!r} could mean {choices}.")
        raise self.refusal(f"no recurrent layer is called {name!r}.")


def as_names(name: Any) -> list[str]:
    names = [name] if isinstance(name, str) else name
    if not isinstance(names, list | tuple) or not all(isinstance(x, str) for x in names):
        raise TypeError(f"name must be a string or a list of strings, got {name!r}")
    if not (names and all(names)):
        raise ValueError(f"name must not be empty, got {name!r}")
    return list(names)


def _by_outer_scope(
    cells: Sequence[SavedCell], names_of: Callable[[SavedCell], Any], name: str, separators: str
) -> dict[str, list[SavedCell]]:
    """The cells that have ``name`` among their scopes, by what stands before it."""
    edge = f"[{separators}]"
    pattern = re.compile(f"(|.*?{edge}){re.escape(name.strip(separators))}({edge}|$)")
    found: dict[str, list[SavedCell]] = {}
    for cell in cells:
        matches = (pattern.match(own.lstrip(separators)) for own in names_of(cell))
        if first := next(filter(None, matches), None):
            found.setdefault(first[1], []).append(cell)
    return found


def _unordered(cells: Sequence[SavedCell]) -> tuple[str, str] | None:
    """Two cells of one direction, of which nothing tells which one is the lower."""
    for is_backward in (False, True):
        for a, b in itertools.pairwise(x for x in cells if x.is_backward == is_backward):
            scopes = zip(a.name.split("/"), b.name.split("/"), strict=False)
            first, second = next(((x, y) for x, y in scopes if x != y), ("", ""))
            is_known = (a.is_in_order and b.is_in_order) or stem(first) == stem(second)
            if a.part != b.part or not is_known:
                return a.name, b.name
    return None


def stem(name: str) -> str:
    return _NUMBER.sub("", name)


def in_model_order(items: Sequence[Item], paths: Sequence[Sequence[str]]) -> list[Item]:
    """Keeps the given order, but scopes that differ only in numbers trade places to count up."""
    pairs = list(zip(items, paths, strict=True))
    below: dict[str, list[tuple[Item, Sequence[str]]]] = {}
    for item, path in pairs:
        if path:
            below.setdefault(path[0], []).append((item, path[1:]))
    queues: dict[str, list[str]] = {}
    for scope in sorted(below, key=lambda x: [int(n) for n in re.findall(r"\d+", x)]):
        queues.setdefault(stem(scope), []).append(scope)
    ordered = [item for item, path in pairs if not path]
    for scope in below:
        members = below[queues[stem(scope)].pop(0)]
        ordered += in_model_order([item for item, _ in members], [path for _, path in members])
    return ordered
