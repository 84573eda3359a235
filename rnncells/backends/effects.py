"""Undoes what a call that was only a trial did to Python's objects."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import sys
import sysconfig
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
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
    """An entry of a dict of globals or of attributes, or an attribute of a class."""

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
    """A member of a class or of a plain object is followed only if the code spells its name."""
    seen: dict[int, Any] = {}
    spelled = {"forward", "__call__"}
    members: list[_Variable] = []
    while pending:
        value = pending.pop()
        if not (isinstance(value, _LEAVES) or id(value) in seen):
            seen[id(value)] = value
            if isinstance(value, (*_CONTAINERS, CellType, _Variable)):
                yield value
                parts = _contents(value)
                pending += parts if len(parts) <= _MOST_ITEMS else ()
            elif isinstance(value, torch.nn.Module):
                # A lazy module keeps what it learns.
                if not any(map(is_lazy, value._parameters.values())):  # type: ignore[arg-type]
                    yield from (vars(value), value._parameters, value._buffers)
                    pending += [x for name, x in vars(value).items() if name not in _UNUSED]
                pending += [type(value), value._modules]
            elif isinstance(value, type):
                bases = filter(_is_own_class, value.__mro__)
                members += [_Variable(base, name) for base in bases for name in vars(base)]
            elif isinstance(value, SimpleNamespace) or _is_own_class(value.__class__):
                space = getattr(value, "__dict__", {})
                yield space
                members += [_Variable(space, name) for name in space]
                pending.append(type(value))
            else:
                spelled.update(_spelled(value.__code__) if type(value) is FunctionType else ())
                pending += _links(value)
        if not pending:
            pending += [x for x in members if x.name in spelled and id(x) not in seen]


def _links(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return list(value[:_MOST_ITEMS])
    if isinstance(value, FunctionType):
        space, code = value.__globals__, value.__code__
        names = space.keys() & _spelled(code) if _is_own(code.co_filename) else ()
        return [value.__closure__, value.__defaults__, *(_Variable(space, x) for x in names)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    links = ("__self__", "__func__", "fget", "func", "function")
    is_code = callable(value) or isinstance(value, classmethod | property)
    return [getattr(value, link, None) for link in links] if is_code else []


@functools.lru_cache(1024)
def _is_own(file: str) -> bool:
    """A library's objects are left alone: they may hold caches, locks or a thread's queue."""
    return dynamo.is_users(file) and not file.startswith(_LIBRARIES)


@functools.lru_cache(1024)
def _is_own_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _is_own(file) if file else kind.__module__ == "__main__"


@functools.lru_cache(1024)
def _spelled(code: CodeType) -> frozenset[str]:
    """The names and strings in the code, and in the functions inside it."""
    inner = [_spelled(x) for x in code.co_consts if isinstance(x, CodeType)]
    return frozenset(code.co_names).union([x for x in code.co_consts if isinstance(x, str)], *inner)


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
        else:
            place.owner[place.name] = contents[0]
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
