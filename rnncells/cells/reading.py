"""Tells whether an ``initial_state`` takes more from ``x`` than its sizes, dtype and device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from rnncells.compat.trees import tree_leaves

# These read no value of their first argument, and those of the second kind of no other.
_LIKE = (
    *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("randint_like", "zero_", "fill_", "normal_", "uniform_", "copy_"),
)
_AS = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_PRODUCTS = ("mul", "mul_", "__mul__", "__rmul__", "__imul__")


def blind(cell: Any, x: Any, where: str) -> Any:
    """``cell.initial_state(x)`` in a place where ``x`` only stands in for the true input."""
    if cell._starts_at_zero():
        return cell.initial_state(x)
    watch = _Watch(tree_leaves(x))
    with watch:
        state = cell.initial_state(x)
    if watch.is_read or watch.depends(state):
        raise ValueError(
            f"{type(cell).__name__}.initial_state reads the values of x, but {where} it may take "
            "only sizes, dtype and device from x. Read them in forward instead, with a part of the "
            "state that starts at zero to tell the first step"
        )
    return state


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For work that gives only sizes, whatever it reads. Dynamo would also guard on a watch."""
    with contextlib.ExitStack() as stack:
        while isinstance(_get_current_function_mode(), _Watch):
            stack.enter_context(_pop_mode_temporarily())
        yield


class _Watch(TorchFunctionMode):
    def __init__(self, sources: list[Tensor]) -> None:
        super().__init__()
        self.derived, self.is_read = list(sources), False

    def depends(self, tree: Any) -> bool:
        leaves = [x for x in tree_leaves(tree) if isinstance(x, Tensor)]
        return any(x is y for x in leaves for y in self.derived)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in ("item", "tolist", "numpy", "__bool__", "__int__", "__float__"):
            self.is_read = self.is_read or self.depends(args)
            return result
        written = args[0] if name == "__setitem__" else result
        if not isinstance(written, Tensor | tuple | list) or isinstance(written, torch.Size):
            return result
        if name == "broadcast_tensors":
            self.derived += [y for x, y in zip(args, result, strict=True) if self.depends(x)]
            return result
        is_zero = name in _PRODUCTS and any(type(x) in (int, float) and x == 0 for x in args)
        is_zero = is_zero or (isinstance(written, Tensor) and 0 in written.shape[1:])
        read = args[:1] if name in _AS else args[1:] if name in _LIKE else (args, kwargs)
        if not is_zero and self.depends(read):
            self.derived += tree_leaves(written)
        elif is_zero or name in _LIKE:
            self.derived = [x for x in self.derived if x is not written]
        return result
