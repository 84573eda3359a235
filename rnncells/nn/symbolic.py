"""A module's call as one node of a ``torch.fx`` graph.

fx keeps only the modules of ``torch.nn`` whole. It traces into ours, so ``forward`` adds the node.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Proxy
from torch.fx.proxy import TraceError
from torch.nn import Module

from rnncells.compat.hooks import has_hooks
from rnncells.compat.trees import tree_leaves


def node_for(module: Module, forward: Callable[..., Any], *args: Any, **masks: Any) -> Any:
    """The Proxy of a call that has reached our ``forward``; None if fx is not tracing it."""
    if (tracer := _tracer_of(module, (args, masks))) is None:
        return None
    masks = {name: mask for name, mask in masks.items() if mask is not None}  # torch's take none
    path = tracer.path_of_module(module)
    if not path or getattr(module.forward, "__func__", None) is not forward:
        raise TraceError(
            f"torch.fx cannot trace into {type(module).__name__}.forward. Trace a model that holds "
            "the module; if it has a forward of its own, make it a leaf with Tracer.is_leaf_module"
        )
    if not has_hooks(module):
        return tracer.create_proxy("call_module", path, args, masks)
    computed = {name: x for name, x in vars(module).items() if isinstance(x, Proxy)}
    return tracer.create_proxy("call_function", without_hooks, (module, computed, *args), masks)


def without_hooks(module: Module, computed: dict[str, Any], *args: Any, **masks: Any) -> Any:
    """fx has traced the hooks already. ``computed`` is what they assigned, as pruning does."""
    for name, value in computed.items():
        setattr(module, name, value)
    return module.forward(*args, **masks)


def _tracer_of(module: Module, arguments: Any) -> Any:
    """With constant arguments, only a parameter that is read as an attribute shows the tracer."""
    if torch.compiler.is_dynamo_compiling():
        return None
    for x in tree_leaves(arguments):
        if isinstance(x, Proxy):
            return x.tracer
    for name, _ in module.named_parameters(recurse=False):
        if isinstance(x := getattr(module, name), Proxy):
            return x.tracer
    return None
