"""Looks up private names, so that one that a release of torch has dropped breaks nothing.

Paths are written as for ``pkgutil.resolve_name``: ``"torch._C:_is_tracing"``.
"""

from __future__ import annotations

import functools
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

missing: list[str] = []  # while it has an entry, no kernel of rnncells runs


def optional(path: str, substitute: Any = None) -> Any:
    """The object at ``path``, or else a substitute that does the same job more slowly."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return substitute


def required(path: str, stand_in: Any = None) -> Any:
    """The object at ``path``. Without it, every loop runs as plain PyTorch.

    ``stand_in`` then has to serve only for that.
    """
    found = optional(path)
    if found is None:
        missing.append(path)
    return stand_in if found is None else found


def constant(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, which would import Dynamo (1.4 s).

    Dynamo runs such a function while it traces, on constants. It would trace one that has a cache
    all the same, so that is wrapped in a plain function.
    """
    if hasattr(cached := function, "cache_info"):
        function = functools.update_wrapper(lambda *args: cached(*args), cached, updated=())  # type: ignore[assignment]
        del function.__wrapped__  # type: ignore[attr-defined]
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def lacks(path: str) -> str:
    """A missing name as the reason for a slow loop."""
    return f"torch {torch.__version__} has no {path.replace(':', '.')}"


@constant
def lacking() -> str | None:
    """Why no kernel can run with this torch, if so. The first such answer comes with a warning."""
    return _warned(missing[0]) if missing else None


@functools.cache
def _warned(path: str) -> str:
    message = f"{lacks(path)}, so rnncells runs at the speed of plain PyTorch; upgrade rnncells"
    warnings.warn(message, stacklevel=2)
    return lacks(path)
