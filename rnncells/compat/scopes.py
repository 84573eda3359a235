"""Makes Dynamo read a function's globals from the function.

Dynamo reads them from the module that it first imported under their ``__name__``. That is another
module, or none, for a script that runs twice in one process or a file that was loaded by its path.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from rnncells.compat.probes import optional


@functools.cache
def read_own_globals(applies: Callable[[], bool]) -> None:
    """Corrects Dynamo whenever ``applies()``. If Dynamo is not as expected it is left alone."""
    needed = [
        optional("torch._dynamo.symbolic_convert:InliningInstructionTranslator"),
        optional("torch._dynamo.symbolic_convert:_import_module"),
        optional("torch._dynamo.source:GlobalSource"),
        optional("torch._dynamo.source:DictGetItemSource"),
        optional("torch._dynamo.variables.builder:VariableBuilder"),
    ]
    translator, import_module, global_source, item_source, builder = needed
    by_module = getattr(translator, "get_globals_source_and_value", None)
    if by_module is None or None in needed:
        return

    def is_module(space: dict[str, Any]) -> bool:
        name = space.get("__name__")
        return name in sys.modules and getattr(import_module(name), "__dict__", None) is space

    def find_global(frame: Any, name: str) -> tuple[Any, Any, Any]:
        """The namespace, Dynamo's variable for it, and where a guard finds the name."""
        space = frame.f_globals
        if not applies() or is_module(space):
            return by_module(frame, name)
        source = global_source(frame.output.install_global_by_id("___own_globals", space))
        return space, builder(frame, source)(space), item_source(source, name)

    translator.get_globals_source_and_value = find_global
