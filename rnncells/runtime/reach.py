"""The Python objects that a step can reach, found without running any of its code."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import hashlib
import io
import itertools
import pickle
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from rnncells.compat.hooks import members_of, own_hooks
from rnncells.runtime.places import code_of, is_own_project, is_users

Named = tuple[str, Any]  # a value, with the name of the variable or attribute that leads to it

SCALARS = frozenset((bool, int, float, str, type(None), torch.dtype, torch.device))
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_ENDS = SCALARS | {*weakref.ProxyTypes}
_RECORDS = (types.SimpleNamespace, argparse.Namespace, Tensor, torch.nn.Parameter)


class Reach:
    """``found`` lists the objects that ``roots`` lead to, through ``most`` items per container.

    To keep it short, an attribute of a user's object, or a further entry of a dict, is followed
    only if its name occurs in some function found on the way. ``others`` has those not followed.
    """

    def __init__(self, roots: Iterable[Any], most: int) -> None:
        self.found: list[Named] = [("", root) for root in roots]
        self.others: list[Named] = []
        self._most, self._spelled = most, {"forward", "__call__", "initial_state"}
        seen: set[int] = set()
        for position, (name, value) in enumerate(self.found, 1):  # it grows on the way
            if type(value) not in _ENDS and id(value) not in seen:
                seen.add(id(value))
                self.found += self._parts(name, value)
            if position == len(self.found) and self.others:
                self.found += [x for x in self.others if x[0] in self._spelled]
                self.others = [x for x in self.others if x[0] not in self._spelled]

    def _parts(self, name: str, value: Any) -> Iterable[Named]:
        kind = type(value)
        if kind is FunctionType:
            return self._variables(value)
        if issubclass(kind, torch.nn.Module):
            members = sorted(members_of(value).items())
            hooks = [("hook", hook) for hook in own_hooks(value)]
            return hooks + (self._when_spelled(kind, members) if _is_users(kind) else members)
        if issubclass(kind, CONTAINERS):
            return self._when_spelled(kind, _attributes(value).items()) + self._items(name, value)
        if kind is types.ModuleType:
            is_own = is_own_project(vars(value).get("__file__") or "<frozen")
            return self._when_spelled(kind, vars(value).items() if is_own else ())
        if kind is functools.partial:
            return [(name, value.func), (name, value.args), (name, value.keywords)]
        if kind is types.MethodType:
            return [(name, value.__func__), (name, value.__self__)]
        if kind in (staticmethod, classmethod, property):
            return [(name, value.fget if kind is property else value.__func__)]
        if issubclass(kind, type):
            return self._when_spelled(value, ())
        if callable(value) and kind.__module__.startswith("rnncells."):  # it wraps a user's step
            return [(name, part) for part in _attributes(value).values() if callable(part)]
        if kind in _RECORDS or _is_users(kind):
            return self._when_spelled(kind, _attributes(value).items())
        is_bound = kind in (types.BuiltinMethodType, types.MethodWrapperType)  # log.append
        return [(name, value.__self__)] if is_bound else []

    def _items(self, name: str, container: Any) -> list[Named]:
        if not isinstance(container, dict):
            return [(name, item) for item in list(container)[: self._most]]
        entries = list(container.items())
        self.others += [(key, item) for key, item in entries[self._most :] if type(key) is str]
        first = entries[: self._most]
        return [(f"{name}[{key!r}]" if type(key) is str else name, item) for key, item in first]

    def _when_spelled(self, kind: type, attributes: Iterable[Named]) -> list[Named]:
        self.others += attributes
        for base in _users_bases(kind):
            self.others += vars(base).items()
        return []

    def _variables(self, function: FunctionType) -> list[Named]:
        code, found = function.__code__, []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                found.append((name, cell.cell_contents))
        found += [("default", value) for value in function.__defaults__ or ()]
        found += (function.__kwdefaults__ or {}).items()
        if is_users(code.co_filename):
            self.others += vars(function).items()
            names, space = _spelled(code), function.__globals__
            self._spelled.update(names)
            found += [(name, space[name]) for name in names if name in space]
        return found


def _attributes(value: Any) -> dict[str, Any]:
    """Asks no ``__getattr__``, which may raise anything or, as a mock's does, never run out."""
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    for base in _users_bases(type(value)):
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # it is empty
                    found[name] = slot.__get__(value)
    return found


@functools.lru_cache(1024)
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return is_users(file) if file else name not in sys.builtin_module_names


def _is_users(kind: type) -> bool:
    return _is_users_module(kind.__module__)


def _users_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if _is_users_module(base.__module__)]


@functools.lru_cache(1024)
def _spelled(code: CodeType) -> tuple[str, ...]:
    """The names and strings in the code, and in the functions inside it."""
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _spelled(x)]
    strings = [x for x in code.co_consts if isinstance(x, str) and x.isidentifier()]
    return tuple(dict.fromkeys([*code.co_names, *strings, *inner]))


def users_code(function: Any) -> CodeType | None:
    """The first code of the user's that a call of the function may run."""
    codes = (code_of(value) for _, value in Reach([function], 4).found if callable(value))
    return next((code for code in codes if code and is_users(code.co_filename)), None)


class Snapshot:
    """Tells whether anything that ``roots`` lead to has changed since it was made."""

    _MOST = 256  # the later items of a container are compared, but not followed

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._before = self._take()

    def first_change(self) -> str | None:
        """The name of something that has changed. An iterator always may have."""
        for old, new in itertools.zip_longest(self._before, self._take()):
            if old is None or new is None or old[0] != new[0]:  # something is new, or gone
                names = collections.Counter(x[0] for x in self._take())
                names.subtract(x[0] for x in self._before)
                return next((name for name, count in names.items() if count), "an object")
            if old[1] is not new[1] or old[2] != new[2]:
                return str(old[0])
        return None

    def _take(self) -> list[tuple[str, Any, Any]]:
        reach = Reach(self._roots, self._MOST)
        found = [(name, value, _contents(value)) for name, value in reach.found]
        return found + [(name, value, None) for name, value in reach.others if name[:2] != "__"]


def _contents(value: Any) -> Any:
    """Stands for what an object holds that ``Reach`` does not list."""
    kind = type(value)
    if issubclass(kind, CONTAINERS):
        items = [*value, *value.values()] if isinstance(value, dict) else list(value)
        return list(map(id, items)), items  # an id stands for an item only while that is alive
    if kind in _ENDS or issubclass(kind, Tensor | types.ModuleType) or callable(value):
        return None
    if issubclass(kind, io.IOBase):
        with contextlib.suppress(OSError, ValueError):  # a terminal, or it is closed
            return value.tell()
        return None
    if issubclass(kind, Iterator):
        return object()  # its position cannot be read, so this differs from any other
    try:  # an array, a generator of random numbers, or some other object of a library
        return hashlib.sha256(pickle.dumps(value)).digest()
    except Exception:  # one that holds a lock, such as a queue
        parts = () if _is_users(kind) else _attributes(value).values()
        return [_contents(part if isinstance(part, CONTAINERS) else [part]) for part in parts]
