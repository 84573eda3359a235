"""All that rnncells knows of the private parts of ``torch.utils.checkpoint``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from rnncells.compat.probes import optional

# Without it, hooks are taken to be in force always, and a recomputation cannot be wrapped.
_top_hooks = optional("torch._C:_autograd._top_saved_tensors_default_hooks", lambda _: ("unknown",))


def innermost() -> Any:
    """Stands for the non-reentrant checkpoint, or other saved-tensor hooks, now in force."""
    if torch.compiler.is_dynamo_compiling():
        return None
    hooks = _top_hooks(False)
    return hooks and hooks[0]


def is_checkpoint(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


def wrap_recomputation(hook: Any, decorator: Callable[[Any], Any]) -> None:
    """If ``hook`` is a checkpoint's, decorates its recomputation, unless that is done already."""
    if is_checkpoint(hook):
        frame: Any = inspect.getclosurevars(hook).nonlocals.get("frame")
        if hasattr(frame, "recompute_fn") and not hasattr(frame, "_rnncells"):
            frame.recompute_fn, frame._rnncells = decorator(frame.recompute_fn), True
