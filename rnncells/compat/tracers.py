"""Makes ``torch.fx`` and the TorchScript-based ONNX exporter take our modules as torch's own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from rnncells.compat.probes import optional

# What a module's call runs in place of ``forward`` under ``torch.jit.trace``.
_traced_forward = optional("torch.nn:Module._slow_forward")


def keep_whole_in_fx(base: type) -> None:
    """Makes subclasses of ``base`` leaves. fx has no table of those: it goes by module names."""
    is_leaf = fx.Tracer.is_leaf_module

    @functools.wraps(is_leaf)
    def is_leaf_or_ours(self: Any, m: torch.nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, base) or is_leaf(self, m, module_qualified_name)

    fx.Tracer.is_leaf_module = is_leaf_or_ours  # type: ignore[method-assign]


def prepare_for_jit_trace(base: type, check: Callable[[torch.nn.Module], None]) -> None:
    """Has a traced call ``check`` its module, and take keyword-only arguments by position.

    That is how the old ONNX exporter passes all arguments of the outermost ``forward``.
    """

    def traced_forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        check(self)
        params = inspect.signature(self.forward).parameters.values()
        names = [p.name for p in params if p.kind is p.KEYWORD_ONLY]
        if names and len(args) == len(params) and torch.onnx.is_in_onnx_export():
            args, kwargs = args[: -len(names)], dict(zip(names, args[-len(names) :], strict=True))
        return _traced_forward(self, *args, **kwargs)

    if _traced_forward is not None:
        base._slow_forward = traced_forward  # type: ignore[attr-defined]
