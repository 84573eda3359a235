"""The hooks that a module's call runs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from rnncells.compat import dynamo
from rnncells.compat.probes import required

Hooks = list[Callable[..., Any]]

# Without one of these every module counts as hooked, and so is called at each step.
_GLOBAL = (
    required("torch.nn.modules.module:_global_forward_hooks"),
    required("torch.nn.modules.module:_global_forward_pre_hooks"),
    required("torch.nn.modules.module:_global_backward_hooks"),
    required("torch.nn.modules.module:_global_backward_pre_hooks"),
)
_ARE_KNOWN = all(table is not None for table in _GLOBAL)
_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_own_tables = operator.itemgetter(*_TABLES)


def has_hooks(module: torch.nn.Module, ignored: tuple[type, ...] = ()) -> bool:
    """Whether a call runs any hook, other than forward pre-hooks of the ``ignored`` types."""
    if torch.compiler.is_dynamo_compiling():
        if not dynamo.guard_lengths(module, _TABLES):
            return True
    elif _ARE_KNOWN and not (any(_GLOBAL) or any(_own_tables(module.__dict__))):
        return False  # the usual case, in a quarter of the time
    before = [hook for hook in module._forward_pre_hooks.values() if not isinstance(hook, ignored)]
    count = len(module._forward_hooks) + len(before) + len(backward_hooks(module))
    return count > 0 or has_global_hooks()


def forward_pre_hooks(module: torch.nn.Module) -> Hooks:
    return list(module._forward_pre_hooks.values())


def backward_hooks(module: torch.nn.Module) -> Hooks:
    return [*module._backward_hooks.values(), *module._backward_pre_hooks.values()]


def own_hooks(module: torch.nn.Module) -> Hooks:
    return [hook for table in _own_tables(module.__dict__) for hook in table.values()]


def has_global_hooks() -> bool:
    if _ARE_KNOWN and not torch.compiler.is_dynamo_compiling():
        return any(_GLOBAL)
    return not _ARE_KNOWN or sum([len(table) for table in _GLOBAL]) > 0


def global_hooks() -> Hooks:
    return [hook for table in _GLOBAL if table for hook in table.values()]


def members_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's attributes, parameters, buffers and children, less torch's bookkeeping."""
    own = module.__dict__
    found = {name: own[name] for name in own.keys() - _BOOKKEEPING}
    for table in ("_parameters", "_buffers", "_modules"):
        found.update(own[table].items())
    return found


_BOOKKEEPING = {name for name in vars(torch.nn.Module()) if name.startswith("_")}


def has_state_dict_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> bool:
    """False also if that cannot be told."""
    return hook in getattr(module, "_state_dict_hooks", {}).values()
