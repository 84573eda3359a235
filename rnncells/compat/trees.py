"""Nested tuples, lists and dicts of tensors, taken apart by torch's ``pytree``.

That knows the classes that users have registered, and Dynamo follows it. The substitutes know
Python's own containers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from rnncells.compat.probes import optional

_Record = TypeVar("_Record", bound=NamedTuple)


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    if not isinstance(tree, tuple | list | dict):
        return [tree], None
    keys = tuple(tree) if isinstance(tree, dict) else None
    parts = [_flatten(part) for part in (tree.values() if isinstance(tree, dict) else tree)]
    leaves = [leaf for own, _ in parts for leaf in own]
    return leaves, (type(tree), keys, tuple(spec for _, spec in parts))


def _build(rest: Iterator[Any], spec: Any) -> Any:
    if spec is None:
        return next(rest)
    kind, keys, specs = spec
    parts = [_build(rest, part) for part in specs]
    if keys is not None:
        return kind(zip(keys, parts, strict=True))
    return kind(*parts) if hasattr(kind, "_fields") else kind(parts)


def _unflatten(leaves: Iterable[Any], treespec: Any) -> Any:
    return _build(iter(leaves), treespec)


def _map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    leaves, spec = tree_flatten(tree)
    rows = zip(leaves, *map(tree_leaves, others), strict=True)
    return tree_unflatten([function(*row) for row in rows], spec)


def _map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(lambda x: function(x) if isinstance(x, kind) else x, tree)


_PYTREE = "torch.utils._pytree"

# These two have to agree on what a structure is.
tree_flatten, tree_unflatten = (optional(f"{_PYTREE}:tree_{x}") for x in ("flatten", "unflatten"))
if not (tree_flatten and tree_unflatten):
    tree_flatten, tree_unflatten = _flatten, _unflatten

_leaves = optional(f"{_PYTREE}:tree_leaves", lambda tree: tree_flatten(tree)[0])
tree_map = optional(f"{_PYTREE}:tree_map", _map)
tree_map_only = optional(f"{_PYTREE}:tree_map_only", _map_only)

# Without it, saving an exported program that holds the class raises an error that names it.
register_namedtuple = optional(f"{_PYTREE}:_register_namedtuple", lambda kind, **options: None)


class Leaf:
    """A base for our stand-ins for tensors, which the quick functions then need not look up."""


_LEAVES = (Leaf, Tensor)


def tree_leaves(tree: Any) -> list[Any]:
    """Several times as quick as torch's for tensors, and for tuples and lists of them."""
    if type(tree) is Tensor:
        return [tree]
    if not _is_sequence(tree):
        return [tree] if isinstance(tree, _LEAVES) else _leaves(tree)
    leaves: list[Any] = []
    for part in tree:
        leaves += [part] if type(part) is Tensor else tree_leaves(part)
    return leaves


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """``tree_map`` of one tree, as quick as ``tree_leaves``."""
    if type(tree) is Tensor:
        return function(tree)
    if _is_sequence(tree):
        return rebuilt(tree, [map_leaves(function, part) for part in tree])
    return function(tree) if isinstance(tree, _LEAVES) else tree_map(function, tree)


def arranged_like(tree: Any, leaves: Iterable[Any]) -> Any:
    """The leaves in the containers of ``tree``."""
    rest = iter(leaves)
    return map_leaves(lambda _: next(rest), tree)


def rebuilt(sequence: Any, items: list[Any]) -> Any:
    """The items in a tuple or list of the same class as ``sequence``."""
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def _is_sequence(tree: Any) -> bool:
    """A tuple, a list or a named tuple. To ``pytree``, their other subclasses are leaves."""
    kind = type(tree)
    return kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(tree, "_fields"))


def outline(tree: Any, leaves: list[Any]) -> Any:
    """Equal for trees of one structure, and several times as quick to make and to hash as that.

    The tree's leaves are added to ``leaves``.
    """
    if isinstance(tree, _LEAVES):
        leaves.append(tree)
        return None
    if _is_sequence(tree):
        found = [type(tree)]
        for part in tree:
            found.append(outline(part, leaves))
        return tuple(found)
    own, spec = tree_flatten(tree)
    leaves += own
    return spec


def arranger(tree: Any, first: int = 0) -> Callable[[Sequence[Any]], Any]:
    """``arranged_like`` for many calls with one structure, whose leaves start at ``first``."""
    if isinstance(tree, _LEAVES):
        return operator.itemgetter(first)
    if not _is_sequence(tree):
        own, spec = tree_flatten(tree)
        end = first + len(own)
        return lambda leaves: tree_unflatten(leaves[first:end], spec)
    if type(tree) is tuple and len(tree) > 1 and all(isinstance(x, _LEAVES) for x in tree):
        return operator.itemgetter(*range(first, first + len(tree)))
    parts, make = [], getattr(type(tree), "_make", type(tree))
    for part in tree:
        parts.append(arranger(part, first))
        first += len(tree_leaves(part))
    return lambda leaves: make([part(leaves) for part in parts])


def tree_structure(tree: Any) -> Any:
    return tree_flatten(tree)[1]


def replaced(record: _Record, **changes: Any) -> _Record:
    """A named tuple's ``_replace``, whose result torch 2.11 cannot carry over a graph break."""
    kind: Any = type(record)
    return kind(**{**record._asdict(), **changes})
