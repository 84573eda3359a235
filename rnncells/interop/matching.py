"""Matches the arrays in a source with those that a module needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rnncells.weights.slots import Slot

Shapes = dict[str, tuple[Any, ...]]  # of ints and Unknowns


class Unknown(NamedTuple):
    """An axis whose size is an input size that is yet to be inferred, plus a number."""

    owner: Any
    plus: int = 0

    def __repr__(self) -> str:
        return f"input_size + {self.plus}" if self.plus else "input_size"


def shapes_of(slot: Slot) -> Shapes:
    return {
        name: tuple(Unknown(slot.owner) if size is None else size for size in shape)
        for name, shape in slot.shapes.items()
    }


def match(
    arrays: Mapping[str, Tensor],
    wanted: Sequence[Shapes],
    namings: Sequence[Sequence[str]],
    labels: Mapping[str, str] | None = None,
) -> list[dict[str, Tensor]]:
    """The arrays for each entry of ``wanted``; raises with all that is wrong.

    A naming has a prefix for each entry. The one that fits best is taken, under whatever outer
    scope the arrays share. ``labels`` has the user's names for the arrays, if they differ.
    """
    prefixes = _best_naming(arrays, wanted, namings)
    expected = {
        prefix + name: shape
        for prefix, shapes in zip(prefixes, wanted, strict=True)
        for name, shape in shapes.items()
    }
    labels = labels or {}
    inferred: dict[Any, int] = {}
    problems = [f"{key} is missing" for key in expected if key not in arrays]
    for key, array in arrays.items():
        label, shape = labels.get(key, key), tuple(array.shape)
        if key not in expected:
            problems.append(f"{label} is extra")
        elif (resolved := resolve(expected[key], shape, inferred)) != shape:
            problems.append(f"{label} must have shape {resolved}, got {shape}")
    if problems:
        raise ValueError("the weights do not fit the module: " + "; ".join(problems))
    pairs = zip(prefixes, wanted, strict=True)
    return [{name: arrays[prefix + name] for name in shapes} for prefix, shapes in pairs]


def _best_naming(
    arrays: Mapping[str, Tensor], wanted: Sequence[Shapes], namings: Sequence[Sequence[str]]
) -> Sequence[str]:
    best, most = namings[0], (0, 0)
    for naming in namings:
        names = [p + name for p, shapes in zip(naming, wanted, strict=True) for name in shapes]
        scopes = {key.removesuffix(name) for key in arrays for name in names if key.endswith(name)}
        for scope in sorted(scopes):
            score = sum(scope + name in arrays for name in names), -len(scope)
            if score > most:
                best, most = [scope + prefix for prefix in naming], score
    return best


def resolve(expected: tuple[Any, ...], shape: tuple[int, ...], inferred: dict[Any, int]) -> Any:
    """``expected`` with its Unknown filled in; the first array to give an owner's size fixes it."""
    sizes = list(expected)
    for axis, size in enumerate(expected):
        if isinstance(size, Unknown) and len(shape) == len(expected) and shape[axis] > size.plus:
            sizes[axis] = inferred.setdefault(size.owner, shape[axis] - size.plus) + size.plus
    return tuple(sizes)
