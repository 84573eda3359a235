"""Acts on a module when the user's program imports it, so that rnncells never has to."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls ``action`` on the module: now if it is loaded, and otherwise once it is."""
    hook = _AfterImport(name, action)
    if name in sys.modules:
        hook.act(sys.modules[name])
    else:
        sys.meta_path.insert(0, hook)


class _AfterImport:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def act(self, module: ModuleType) -> None:
        with contextlib.suppress(Exception):  # no import must fail over a module that has changed
            self._action(module)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            self.act(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
