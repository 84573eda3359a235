"""Registers with a library when the user's program imports it, so that rnncells never has to."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls ``action`` on the module: now if it is loaded, and otherwise once it is."""
    if name in sys.modules:
        _act(action, sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


def _act(action: Callable[[ModuleType], None], module: ModuleType) -> None:
    with contextlib.suppress(Exception):  # no import must fail over a module that has changed
        action(module)


class _Finder:
    """It stays in place, since a search for a module need not be followed by its import."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._action)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, action: Callable[[ModuleType], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _act(self._action, module)
