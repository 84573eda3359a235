"""Guards on the code that a step calls, much of which Dynamo assumes will never change.

It misses a method that is replaced on a base class, on a module's class or on the class of an
object made in the step, new code or defaults in a method, and a name that comes to hide another.
It also takes two functions with the same code to have the same globals.
"""

from __future__ import annotations

import builtins
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

from rnncells.compat import dynamo
from rnncells.compat.probes import constant
from rnncells.runtime.places import is_users

_IMMUTABLE = 1 << 8  # in a type's flags
_SCALARS = (bool, int, float, str, type(None))

_Attribute = tuple[Any, str]
_Name = tuple[Mapping[str, Any], str]


@constant
def guard_code(start: int) -> bool:
    """Guards on the definitions that Dynamo has followed since its ``mark`` was ``start``."""
    theirs = {code for code in dynamo.code_since(start) if is_users(code.co_filename)}
    dynamo.add_guard(functools.partial(_build, theirs))
    return True


def _build(theirs: set[CodeType], builder: Any, guard: Any) -> None:
    """Runs once the trace is complete."""
    asking = [code for code in theirs if {"getattr", "hasattr"} & {*code.co_names}]
    spelled = {x for code in asking for x in code.co_consts if isinstance(x, str)}
    names = spelled.union(*(code.co_names for code in theirs))
    guarded = dynamo.guarded(builder)
    values = [value for _, value in guarded]
    kinds = {x if isinstance(x, type) else type(x) for x in values}
    kinds = {kind for kind in kinds if not kind.__flags__ & _IMMUTABLE}
    members = [member for kind in kinds for member in _members(kind, names, theirs)]
    functions = {x for x in (*values, *(x for _, x in members)) if _is_among(x, theirs)}

    attributes = [attribute for attribute, _ in members]
    attributes += itertools.product(functions, ("__code__", "__defaults__"))
    absent = [(f.__globals__, x) for f in functions for x in _builtins_of(f.__code__)]
    absent += itertools.product([vars(x) for x in values if type(x) is ModuleType], spelled)
    for kind in filter(_has_fallback, kinds):
        absent += itertools.product(map(vars, kind.__mro__[:-1]), names)
    for own, value in guarded:
        if _is_among(value, theirs):
            check = functools.partial(_has_globals, value.__globals__)
            dynamo.add_check(builder, own, check, "a function has other globals")
        if not (_has_fallback(type(value)) and hasattr(value, "__dict__")):
            continue
        if isinstance(value, dict):  # Dynamo takes no check of ours on a dict
            absent += itertools.product([vars(value)], names)
        else:
            check = functools.partial(_lacks, names - vars(value).keys())
            dynamo.add_check(builder, own, check, "an attribute is new")
    dynamo.add_check(builder, None, _Unchanged(attributes, absent), "a definition has changed")


def _members(
    kind: type, names: set[str], theirs: set[CodeType]
) -> Iterator[tuple[_Attribute, Any]]:
    """The methods and constants of the class that the trace may have used, and what each holds."""
    entries = {name: x for base in kind.__mro__[::-1] for name, x in vars(base).items()}
    for name, entry in entries.items():
        function = entry.fget if isinstance(entry, property) else entry
        function = entry.__func__ if isinstance(entry, staticmethod | classmethod) else function
        is_named = name in names or name in ("__call__", "forward")
        is_fixed = isinstance(function, (FunctionType, MethodDescriptorType, *_SCALARS))
        if _is_among(function, theirs) or (is_named and is_fixed):
            yield (kind, name), function


def _is_among(value: Any, codes: set[CodeType]) -> bool:
    return type(value) is FunctionType and value.__code__ in codes


def _builtins_of(code: CodeType) -> set[str]:
    return vars(builtins).keys() & code.co_names


def _has_fallback(kind: type) -> bool:
    """Whether a user's ``__getattr__`` answers for names that are not set."""
    code = getattr(getattr(kind, "__getattr__", None), "__code__", None)
    return code is not None and is_users(code.co_filename)


def _has_globals(space: dict[str, Any], function: Any) -> bool:
    return getattr(function, "__globals__", None) is space


def _lacks(names: set[str], value: Any) -> bool:
    return names.isdisjoint(vars(value))


class _Unchanged:
    """Whether the attributes are what they were and the names still absent."""

    def __init__(self, attributes: list[_Attribute], names: list[_Name]) -> None:
        self._attributes = [pair for pair in attributes if hasattr(*pair)]
        self._values = list(itertools.starmap(getattr, self._attributes))
        self._absent = [(space, name) for space, name in names if name not in space]

    def __call__(self, frame: Any) -> bool:
        try:
            values = list(itertools.starmap(getattr, self._attributes))
        except AttributeError:
            return False
        is_hidden = any(itertools.starmap(operator.contains, self._absent))
        return values == self._values and not is_hidden
