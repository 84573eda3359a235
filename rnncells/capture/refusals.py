"""Remembers that a step does not fuse, so that most of its calls skip the attempt.

An attempt takes a few hundred microseconds, which a short plain loop would feel. The plain loop is
always right, so a record that is out of date costs only speed, and for at most 64 calls.
"""

from __future__ import annotations

import functools
import weakref
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor

from rnncells.compat import checkpoints
from rnncells.compat.modes import is_observed
from rnncells.compat.trees import tree_leaves
from rnncells.compiler.ir.graph import CACHE_SIZE
from rnncells.runtime.setting import setting

Outcome = TypeVar("Outcome")

_LEAST_REFUSALS, _MOST_SPARED = 4, 64


class Record:
    """What has been found of one step. With no key, nothing is kept."""

    def __init__(self, key: Any = None) -> None:
        self._key, self._reason = key, ""
        self._refusals, self._spared, self._has_fused = 0, 0, False

    def recall(self) -> str | None:
        """The last refusal, unless it is time to look again."""
        if self._spared <= 0:
            return None
        self._spared -= 1
        return self._reason

    def note(self, outcome: Outcome) -> Outcome:
        """Takes a step, or the reason why there is none, and gives it back."""
        if self._key is None:
            return outcome
        if not isinstance(outcome, str):
            self._has_fused = True  # the key misses what decides, so no refusal may be reused
            return outcome
        self._reason, self._refusals = outcome, self._refusals + 1
        if self._refusals >= _LEAST_REFUSALS and not self._has_fused:
            self._spared = min(8 * (self._refusals + 1 - _LEAST_REFUSALS), _MOST_SPARED)
        if self._key not in _records and len(_records) >= CACHE_SIZE:
            _records.clear()
        _records[self._key] = self
        return outcome


_records: dict[Any, Record] = {}


def on(function: Any, x: Any) -> Record:
    """The record on this step for inputs like ``x``.

    ``explain`` and a named back end always get a new one. So does a checkpoint, which has to
    recompute as its forward pass ran.
    """
    if is_observed() or setting.name != "auto" or setting.log is not None:
        return Record()
    if checkpoints.innermost() is not None:
        return Record()
    like = x if isinstance(x, Tensor) else tree_leaves(x)[0]
    key = (_identity(function, 2), like.dtype, like.dim(), like.device, torch.is_grad_enabled())
    return _records.get(key) or Record(key)


def _identity(value: Any, depth: int) -> Any:
    """Tells apart the modules, functions and flags that a step holds directly."""
    kind = type(value)
    if isinstance(value, torch.nn.Module):
        return (kind if kind.__hash__ is None else weakref.ref(value)), value.training
    if kind is FunctionType and depth:
        space, code = value.__globals__, value.__code__
        held = [_contents(cell) for cell in value.__closure__ or ()]
        held += [*(value.__defaults__ or ()), *[space[x] for x in code.co_names if x in space]]
        return code, *[_identity(part, depth - 1) for part in held]
    if kind is MethodType:
        return _identity(value.__func__, 0), _identity(value.__self__, depth)
    if kind is functools.partial:
        parts = (value.func, *value.args, *value.keywords.values())
        return tuple([_identity(part, depth) for part in parts])
    return value.__code__ if kind is FunctionType else value if kind in (bool, str) else kind


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None
