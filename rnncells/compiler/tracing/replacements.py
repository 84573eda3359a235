"""torch's functions that the tracer replaces before they reach the dispatcher.

Each reads or writes its tensors' memory itself, or acts where a dispatch mode cannot see it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from rnncells.compiler.tracing.decompositions.lookups import one_hot
from rnncells.compiler.tracing.tracer import UnknownOperation


def _max_pool1d(*args: Any, return_indices: bool = False, **options: Any) -> Tensor:
    """Without indices, torch has a kernel of its own for tensors that need no gradient."""
    options["stride"] = options.get("stride") or ()
    if len(args) > 2:
        args = (*args[:2], args[2] or (), *args[3:6])
        del options["stride"]
    return torch.max_pool1d_with_indices(*args, **options)[0]


def _multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.matmul, tensors)


def _detach_in_place(x: Tensor) -> Tensor:
    raise NotImplementedError("changes how gradients pass through a tensor; call detach instead")


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    F.one_hot: one_hot,
    F.max_pool1d: _max_pool1d,
    torch.max_pool1d: _max_pool1d,
    torch.linalg.multi_dot: _multi_dot,
    torch.detach_: _detach_in_place,
    Tensor.detach_: _detach_in_place,
}


class Replacing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _REPLACEMENTS:
            return func(*args, **(kwargs or {}))
        try:
            return _REPLACEMENTS[func](*args, **(kwargs or {}))
        except NotImplementedError as reason:
            raise UnknownOperation(f"it calls {func.__name__}, and {reason}") from None
