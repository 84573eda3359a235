"""Undoes what a call that was only a trial did to Python's objects."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import operator
import sys
import sysconfig
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rnncells.backends import dynamo

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")
_CONTAINERS = (dict, list, set, collections.deque)
_LEAVES = (int, float, str, type(None), Tensor, ModuleType)
_MOST_ITEMS = 256  # the items of a longer container are taken for data, and not looked into
# What torch keeps in every module, less the parts that lead to a user's objects.
_UNUSED = vars(torch.nn.Module()).keys() - {"_modules", "_forward_hooks", "_forward_pre_hooks"}


class _Variable(NamedTuple):
    """A global one, or an attribute of a class."""

    owner: Any
    name: str


@contextlib.contextmanager
def undone(*roots: Any) -> Iterator[list[Any]]:
    """Restores the modules, containers, variables and user's objects that the roots can reach.

    The list that it gives then holds those that had changed.
    """
    before = [(place, _contents(place)) for place in _places(list(roots))]
    changed: list[Any] = []
    try:
        yield changed
    finally:
        for place, contents in before:
            now = _contents(place)
            if len(now) != len(contents) or any(map(operator.is_not, now, contents)):
                changed.append(place)
                _restore(place, contents)


def _places(pending: list[Any]) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if isinstance(value, _LEAVES) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, (*_CONTAINERS, CellType, _Variable)):
            yield value
            parts = _contents(value)
            pending += parts if len(parts) <= _MOST_ITEMS else ()
        elif isinstance(value, torch.nn.Module):
            if not any(map(is_lazy, value.parameters(False))):  # else it keeps what it learns
                yield from (vars(value), value._parameters, value._buffers)
                pending += [x for name, x in vars(value).items() if name not in _UNUSED]
            pending += [type(value), value._modules]
        else:
            pending += _links(value)


def _links(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return list(value[:_MOST_ITEMS])
    if isinstance(value, FunctionType):
        space, is_own = value.__globals__, _is_own(value.__code__.co_filename)
        names = _names(value.__code__) if is_own else ()
        return [value.__closure__, value.__defaults__, *(_Variable(space, x) for x in names)]
    if isinstance(value, type):
        bases = [base for base in value.__mro__ if _is_own_class(base)]
        own = [(base, name) for base in bases for name in vars(base)]
        return [_Variable(*pair) for pair in own if pair[1][:2] != "__" or pair[1] == "__call__"]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType | staticmethod | classmethod | type([].append)):
        return [getattr(value, link, None) for link in ("__self__", "__func__")]
    if isinstance(value, SimpleNamespace) or _is_own_class(type(value)):
        return [getattr(value, "__dict__", None), type(value)]
    return [getattr(value, link, None) for link in ("func", "function")] if callable(value) else []


@functools.lru_cache(1024)
def _is_own(file: str) -> bool:
    """A library's objects are left alone: they may hold caches, locks or a thread's queue."""
    return dynamo.is_users(file) and not file.startswith(_LIBRARIES)


def _is_own_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _is_own(file) if file else kind.__module__ == "__main__"


@functools.lru_cache(1024)
def _names(code: CodeType) -> tuple[str, ...]:
    """The global variables that the code, or a function inside it, may use."""
    own = [x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")]
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _names(x)]
    return tuple({*own, *inner})


def _contents(place: Any) -> list[Any]:
    if isinstance(place, _Variable):
        space = place.owner if isinstance(place.owner, dict) else vars(place.owner)
        return [space[place.name]] if place.name in space else []
    if isinstance(place, CellType):
        try:
            return [place.cell_contents]
        except ValueError:  # it is empty
            return []
    return [*place, *place.values()] if isinstance(place, dict) else list(place)


def _restore(place: Any, contents: list[Any]) -> None:
    if isinstance(place, _Variable):
        if not isinstance(place.owner, dict):
            setattr(place.owner, place.name, *contents)
        elif contents:
            place.owner[place.name] = contents[0]
        else:
            del place.owner[place.name]
    elif isinstance(place, CellType):
        if contents:
            place.cell_contents = contents[0]
    elif isinstance(place, dict):  # never emptied, since another thread may be reading it
        old = dict(zip(contents, contents[len(contents) // 2 :], strict=False))
        for key in place.keys() - old.keys():
            del place[key]
        for key, value in old.items():
            place[key] = value
    else:
        place.clear()
        (place.update if isinstance(place, set) else place.extend)(contents)
