"""Undoes what a call that was only a trial did to Python's objects."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import operator
import os
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rnncells.compat import dynamo

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")
_CONTAINERS = (dict, list, set, collections.deque)
_LEAVES = (int, float, str, type(None), Tensor, ModuleType)
_METHODS = (MethodType, BuiltinMethodType, classmethod, staticmethod, property)
_MOST_ITEMS = 256  # the items of a longer container are taken for data, and not looked into
# What torch keeps in every module, less the parts that lead to a user's objects.
_UNUSED = vars(torch.nn.Module()).keys() - {"_modules", "_forward_hooks", "_forward_pre_hooks"}
_turn = threading.RLock()  # else one trial would put back what another had put in place


def _open_in_child() -> None:
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_in_child)


class _Variable(NamedTuple):
    """An entry of a dict of globals or of attributes, or an attribute of a class."""

    owner: Any
    name: str


@contextlib.contextmanager
def undone(*roots: Any) -> Iterator[list[Any]]:
    """Restores the modules, containers, variables and user's objects that the roots can reach.

    The list that it gives then holds those that had changed.
    """
    before = [(place, _contents(place)) for place in _places(list(roots), {})]
    changed: list[Any] = []
    try:
        yield changed
    finally:
        changed += _put_back(before)


@contextlib.contextmanager
def undone_among_threads(cell: torch.nn.Module, *roots: Any) -> Iterator[None]:
    """``undone`` for a trial on real tensors; the cell's plain tensors are copies meanwhile.

    While another thread runs a user's code, a change may be that thread's. Then only the cell's
    attributes that its own code assigns to are restored.
    """
    with _turn:
        seen: dict[int, Any] = {}
        was_alone = _is_alone()
        before = [(place, _contents(place)) for place in _places([cell, *roots], seen)]
        codes = [x.__code__ for x in seen.values() if type(x) is FunctionType]
        assigned = frozenset().union(*map(_assigned, codes))
        spaces = [vars(module) for module in cell.modules() if not _is_lazy(module)]
        own = [_Variable(space, name) for space in spaces for name in assigned]
        own_before = [(place, _contents(place)) for place in own]
        copies = [
            (space, name, x, x.clone())
            for space in spaces
            for name, x in space.copy().items()
            if type(x) is Tensor and (was_alone or name in assigned)
        ]
        for space, name, _, copy in copies:
            space[name] = copy
        try:
            yield
        finally:
            for space, name, x, copy in copies:
                if space.get(name) is copy:
                    space[name] = x
            _put_back(before if was_alone and _is_alone() else own_before)


def _is_alone() -> bool:
    """Whether no other thread is in a user's code. A notebook's own threads are not."""
    tops = [top for key, top in sys._current_frames().items() if key != threading.get_ident()]
    return not any(
        _is_own(x.f_code.co_filename) for top in tops for x, _ in traceback.walk_stack(top)
    )


def _put_back(before: list[tuple[Any, list[Any]]]) -> list[Any]:
    """Gives the places that had changed."""
    changed = []
    for place, contents in before:
        now = _contents(place)
        if len(now) != len(contents) or any(map(operator.is_not, now, contents)):
            changed.append(place)
            _restore(place, contents)
    return changed


def _places(pending: list[Any], seen: dict[int, Any]) -> Iterator[Any]:
    """A member of a class or of a plain object is followed only if the code spells its name."""
    spelled = {"forward", "__call__"}
    members: list[_Variable] = []
    while pending:
        value = pending.pop()
        if not (
            type(value) in weakref.ProxyTypes or isinstance(value, _LEAVES) or id(value) in seen
        ):
            seen[id(value)] = value
            if isinstance(value, (*_CONTAINERS, CellType, _Variable)):
                yield value
                parts = _contents(value)
                pending += parts if len(parts) <= _MOST_ITEMS else ()
            elif isinstance(value, torch.nn.Module):
                if not _is_lazy(value):
                    spaces = (vars(value), value._parameters, value._buffers)
                    yield from (x for x in spaces if isinstance(x, dict))  # TorchScript's are not
                    pending += [x for name, x in vars(value).copy().items() if name not in _UNUSED]
                pending += [type(value), value._modules]
            elif isinstance(value, type):
                bases = filter(_is_own_class, value.__mro__)
                members += [_Variable(base, name) for base in bases for name in list(vars(base))]
            elif isinstance(value, SimpleNamespace) or _is_own_class(value.__class__):
                space = _attributes(value)
                yield space
                members += [_Variable(space, name) for name in list(space)]
                pending.append(type(value))
            else:
                spelled.update(_spelled(value.__code__) if type(value) is FunctionType else ())
                pending += _links(value)
        if not pending:
            pending += [x for x in members if x.name in spelled and id(x) not in seen]


def _is_lazy(module: torch.nn.Module) -> bool:
    """Such a module keeps what it learns."""
    return any(map(is_lazy, module._parameters.values()))  # type: ignore[arg-type]


def _links(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return list(value[:_MOST_ITEMS])
    if isinstance(value, FunctionType):
        space, code = value.__globals__, value.__code__
        names = space.keys() & _spelled(code) if _is_own(code.co_filename) else ()
        return [value.__closure__, value.__defaults__, *(_Variable(space, x) for x in names)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, _METHODS):
        return [getattr(value, link, None) for link in ("__self__", "__func__", "fget")]
    return [_attributes(value).get(link) for link in ("func", "function") if callable(value)]


def _attributes(value: Any) -> dict[str, Any]:
    """Asks no ``__getattr__``, which may raise anything or, as a mock's does, never run out."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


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


@functools.lru_cache(1024)
def _assigned(code: CodeType) -> frozenset[str]:
    """The attributes that a user's code assigns to."""
    steps = dis.get_instructions(code) if _is_own(code.co_filename) else ()
    return frozenset(x.argval for x in steps if x.opname == "STORE_ATTR")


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
