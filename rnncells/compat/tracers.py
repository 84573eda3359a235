"""What our modules need to know of ``torch.fx``, ``torch.jit.trace`` and the old ONNX exporter."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from rnncells.compat.probes import optional

# A quick test, before the search for a Proxy among a call's arguments and weights.
may_be_fx_tracing = optional("torch.fx._symbolic_trace:is_fx_symbolic_tracing", lambda: True)

# What a module's call runs in place of ``forward`` under ``torch.jit.trace``.
_traced_forward = optional("torch.nn:Module._slow_forward")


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
