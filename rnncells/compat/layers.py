"""The private tables in which torch's modules keep their parameters, children and weights."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from rnncells.compat.probes import optional

# Keys in a module's __dict__. Without the first, the shortcut is closed. Without the second, a
# layer's weights are taken to have their usual names, which a few libraries change.
PARAMETERS, WEIGHT_NAMES = "_parameters", "_flat_weights_names"

# torch's layer reads a list of its weights, and ``list_weights`` builds it anew.
WEIGHT_LIST = "_flat_weights"
list_weights = optional("torch.nn:RNNBase._init_flat_weights", lambda layer: None)


def rebind_load_hooks(module: torch.nn.Module) -> None:
    """Makes the hooks that a module took over from another pass this one to their functions."""
    for hook in getattr(module, "_load_state_dict_pre_hooks", {}).values():
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(module)


def registered(own: dict[str, Any], names: Sequence[str]) -> list[Any] | None:
    """The weights from a module's ``__dict__``, if all are its parameters and none is computed."""
    found = own.get(PARAMETERS, ())
    weights = [found[name] for name in names if name in found and name not in own]
    return weights if len(weights) == len(names) else None


def children(module: torch.nn.Module) -> Mapping[str, Any]:
    """By name, in order, and with repeats, which ``named_children`` leaves out."""
    if (found := getattr(module, "_modules", None)) is not None:
        return found
    named = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in named if name and "." not in name}


def descendants(root: torch.nn.Module) -> Iterable[torch.nn.Module]:
    """``root.modules()`` in some order, and in a third of the time."""
    if torch.compiler.is_dynamo_compiling():
        return root.modules()
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in children(module).values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found
