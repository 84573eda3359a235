"""States that are trees of tensors: fitting one to another's structure, and parts not yet made."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from rnncells.backends.precision import go_together
from rnncells.backends.walk import select
from rnncells.compat.modes import is_eager
from rnncells.compat.tensors import is_view
from rnncells.compat.trees import (
    Leaf,
    map_leaves,
    rebuilt,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_structure,
    tree_unflatten,
)

_HABIT = (
    "A cell returns (output, state); for torch's `h, c = cell(x, state)` use the cells in "
    "rnncells.nn"
)


class Deferred(Leaf):
    """A state that cannot be made until its cell has a real input to give to ``initial_state``.

    It will be ``old``, with the initial state wherever ``old`` is None and in the marked ``rows``,
    and then passed through ``edit(cell, state)`` if that is given. ``made`` keeps the result.
    """

    def __init__(self, old: Any = None, rows: Tensor | None = None, edit: Any = None) -> None:
        self.old, self.rows, self.edit = old, rows, edit
        self.made: Any = None

    def make(self, cell: Any, initial: Any) -> Any:
        """``cell`` is None for a part that is no cell's own state, which is never edited."""
        state = map_pairs(self._part, initial, resolved(self.old, cell, initial))
        self.made = state if self.edit is None or cell is None else self.edit(cell, state)
        return self.made

    def _part(self, initial: Any, old: Any) -> Any:
        if initial is None:  # a stack inside the cell could not make this part yet
            return Deferred(old, self.rows) if old is None or self.rows is not None else old
        return old if self.rows is None else select(self.rows, initial, old)


def resolved(state: Any, cell: Any, initial: Any, name: str = "state") -> Any:
    """As ``conform``, for a state that may be deferred."""
    return (
        state.make(cell, initial) if isinstance(state, Deferred) else conform(state, initial, name)
    )


def detachable(state: Any) -> Any:
    """A final state with copies for its views, which would refuse the user's ``detach_()``."""
    if not is_eager():
        return state
    return map_leaves(lambda h: h.clone() if isinstance(h, Tensor) and is_view(h) else h, state)


def has_gaps(state: Any) -> bool:
    """Whether any part of the state is None or deferred."""
    if state is None or isinstance(state, Tensor):
        return state is None
    return True in [x is None or isinstance(x, Deferred) for x in tree_leaves(state)]


def has_none(state: Any) -> bool:
    return state is None or True in [x is None for x in tree_leaves(state)]


def settled(state: Any) -> Any:
    """After a step: the state with what was made for each deferred part, or else None."""
    if not has_gaps(state):
        return state
    return tree_map(lambda h: settled(h.made) if isinstance(h, Deferred) else h, state)


def map_pairs(function: Callable[[Any, Any], Any], tree: Any, other: Any) -> Any:
    """As ``map_leaves`` for two trees. ``other`` may have a list for a tuple."""
    if isinstance(tree, Tensor | Deferred) or tree is None:
        return function(tree, other)
    if isinstance(tree, tuple | list):
        parts = [map_pairs(function, a, b) for a, b in zip(tree, other, strict=True)]
        return rebuilt(tree, parts)
    if type(tree) is dict:
        return {key: map_pairs(function, tree[key], other[key]) for key in tree}
    leaves, spec = tree_flatten(tree)
    pairs = zip(leaves, tree_leaves(conform(other, tree)), strict=True)
    return tree_unflatten([function(a, b) for a, b in pairs], spec)


def with_paths(tree: Any, path: str = "") -> list[tuple[str, Any]]:
    """Each leaf, with the indices that lead to it after ``path``."""
    if isinstance(tree, tuple | list | dict):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return [pair for key, part in items for pair in with_paths(part, f"{path}[{key!r}]")]
    leaves = tree_leaves(tree)
    return [(path if x is tree else f"{path}[{i}]", x) for i, x in enumerate(leaves)]


def conform(state: Any, initial: Any, name: str = "state") -> Any:
    """``state`` in the containers of ``initial``, whose parts stand in for any None."""
    if state is None:
        return initial
    if isinstance(initial, Tensor):
        _check_leaf(state, initial, name)
        return state
    if isinstance(initial, Mapping):
        if not isinstance(state, Mapping) or state.keys() != initial.keys():
            raise TypeError(f"{name} must be a dict of {list(initial)}, got {describe(state)}")
        parts = {key: conform(state[key], initial[key], f"{name}[{key!r}]") for key in initial}
        return type(initial)(parts)  # type: ignore[call-arg]
    if not isinstance(initial, tuple | list):
        return state
    if not isinstance(state, tuple | list) or len(state) != len(initial):
        raise TypeError(f"{name} must be {describe(initial)}, got {describe(state)}. {_HABIT}")
    items = [conform(state[i], initial[i], f"{name}[{i}]") for i in range(len(initial))]
    return rebuilt(initial, items)


def checked(result: Any, state: Any) -> tuple[Any, Any]:
    """What a step returned for ``state``: its output, and its new state in the same containers."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"a step must return (output, state), got {describe(result)}")
    y, new = result
    if _are_alike(y, y) and _are_alike(new, state):
        return y, new
    if not has_gaps(state) and tree_structure(new) != tree_structure(state):
        new = conform(new, state, "the state that the step returns")
    for leaf in tree_leaves((y, new)):
        if not isinstance(leaf, Tensor):
            raise TypeError(f"a step must return tensors, got {describe(leaf)}; use () for none")
    return y, new


def _are_alike(tree: Any, other: Any) -> bool:
    """A quick test that both are tensors, in the same tuples and lists."""
    if isinstance(tree, Tensor):
        return isinstance(other, Tensor)
    if not (
        isinstance(tree, tuple | list) and type(tree) is type(other) and len(tree) == len(other)
    ):
        return False
    return all([_are_alike(a, b) for a, b in zip(tree, other, strict=True)])  # noqa: C419


class FlatCall:
    """Calls a step of nested tensors on their leaves."""

    def __init__(self, function: Callable[[Any, Any], Any], x: Any, state: Any) -> None:
        self.function, self.x, self.state = function, x, state
        self.input_spec: Any = None  # these are found when they are needed
        self.state_spec: Any = None
        self.output_spec: Any = None

    def __call__(self, params: Any, xs: Any, hs: Any) -> tuple[list[Tensor], list[Tensor]]:
        if self.output_spec is None:
            self.input_spec, self.state_spec = tree_structure(self.x), tree_structure(self.state)
        state = tree_unflatten(hs, self.state_spec)
        y, new = checked(self.function(tree_unflatten(xs, self.input_spec), state), state)
        ys, self.output_spec = tree_flatten(y)
        return ys, tree_leaves(new)

    def assemble(self, outputs: Any) -> Any:
        return tree_unflatten(outputs, self.output_spec)


def describe(x: Any) -> str:
    if isinstance(x, Mapping):
        return f"a dict of {list(x)}"
    return f"a {type(x).__name__}" + (f" of {len(x)}" if isinstance(x, tuple | list) else "")


def _check_leaf(state: Any, initial: Tensor, name: str) -> None:
    if not isinstance(state, Tensor):
        raise TypeError(f"{name} must be a tensor, got {describe(state)}. {_HABIT}")
    # An axis that starts empty is one that grows, such as a cache of past steps.
    if state.dim() != initial.dim() or any(
        given != size and (axis == 0 or size != 0)
        for axis, (given, size) in enumerate(zip(state.shape, initial.shape, strict=True))
    ):
        raise ValueError(f"{name} must have shape {tuple(initial.shape)}, got {tuple(state.shape)}")
    if not go_together(state, initial):
        raise ValueError(
            f"{name} must be {initial.dtype} on {initial.device}, "
            f"got {state.dtype} on {state.device}"
        )
