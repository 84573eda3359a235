"""Gives traced tensors their values, for constants, conversions and elementwise operations.

A graph computes in one floating-point type. An integer is a number of that type, and is checked,
wherever it may have grown, to be exact there and to lie within its own dtype.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compat.trees import tree_leaves, tree_map_only
from rnncells.compiler.ir.checks import ERRORS, BadArgument, LargeInteger
from rnncells.compiler.ir.graph import Node, Unfusable, apply, const, node
from rnncells.compiler.ir.operations import trunc
from rnncells.compiler.tracing.elementwise import ELEMENTWISE_RULES, INTEGER_RULES, truth
from rnncells.compiler.tracing.memory import Memory, order_of, without_repeats

# On integers, these can give a result that is larger than their arguments.
_GROWING = (
    *("add", "sub", "rsub", "mul", "pow", "addcmul", "bitwise_not", "bitwise_left_shift"),
    *("__lshift__", "sum", "mm", "bmm", "deposit", "convolve", "convolve_back"),
)
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def checked(x: Node, ok: Node, error: type) -> Node:
    return node("check", x.width, [x, ok], value=ERRORS.index(error))


class Values:
    """For real tensors. ``dtype`` is that of the graph."""

    def __init__(self, memory: Memory, dtype: torch.dtype) -> None:
        self._memory, self._dtype = memory, dtype
        precise = torch.promote_types(dtype, torch.float32)
        self.largest_integer = 2 / torch.finfo(precise).eps - 1

    def exact(self, x: Node, dtype: torch.dtype) -> Node:
        """An integer, checked to lie within its dtype and to be exact in the graph's."""
        low = max(torch.iinfo(dtype).min, -self.largest_integer)
        high = min(torch.iinfo(dtype).max, self.largest_integer)
        if x.op == "const" and low <= x.value <= high:
            return x
        if low == -high:
            return checked(x, apply("le", apply("abs", x), high), LargeInteger)
        return checked(x, apply("le", low, x) * apply("le", x, high), LargeInteger)

    def fitted(self, name: str, result: Tensor, args: Sequence[Any] = ()) -> Tensor:
        """The result of this operation, if the graph's one type can stand for its dtype."""
        dtype = result.dtype
        if dtype == torch.float64 != self._dtype and result.dim():
            raise Unfusable(f"it gives {dtype} from {self._dtype} inputs")
        if is_integer(dtype) and self._may_grow(name, dtype, args):
            value = self._memory.read(result, order_of(result))
            self._memory.hold(result, self.exact(value, dtype))
        return result

    def _may_grow(self, name: str, dtype: torch.dtype, args: Sequence[Any]) -> bool:
        is_narrow = dtype.itemsize < 4  # so even a change of sign can leave its range
        is_large = any(type(n) is int and abs(n) > self.largest_integer for n in args)
        return name in _GROWING or is_large or (is_narrow and name in ("neg", "abs", *_DIVISIONS))

    def constant(self, number: float, like: Tensor) -> Tensor:
        value = const(_as_element(number, like.dtype), like.numel())
        if is_integer(like.dtype):
            value = self.exact(value, like.dtype)
        result = self._memory.new(value, like.shape, like.dtype, order_of(like))
        return self.fitted("full", result)

    def converted(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy in this dtype. No float is rounded, so one of 16 bits must be the graph's."""
        order = order_of(x)
        value = self._memory.read(x, order)
        if x.dtype in (dtype, torch.bool):
            pass
        elif dtype == torch.bool:
            value = truth(value)
        elif is_integer(dtype):
            whole = trunc(value) + 0 if x.is_floating_point() else value  # the sum makes -0 into 0
            value = self.exact(whole, dtype)
        elif dtype not in (self._dtype, torch.float32):
            raise Unfusable(f"it converts to {dtype}")
        return self._memory.new(value, x.shape, dtype, order)

    def elementwise(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Computes each distinct element once, and repeats it where all operands repeat."""
        dtype = _result_dtype(func, args, kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        spread = torch.broadcast_tensors(*tensors)
        order = order_of(max(spread, key=lambda x: without_repeats(x, x).numel()))
        nodes = {}
        for x, operand in zip(tensors, spread, strict=True):
            distinct = self._memory.like(x, without_repeats(operand, *spread))
            nodes[x] = self._memory.read(distinct, order)
        value = _by_rule(name, dtype, *tree_map_only(Tensor, nodes.__getitem__, (args, kwargs)))
        result = self._memory.new(value, distinct.shape, dtype, order)
        if distinct.shape != (shape := spread[0].shape):
            value = self._memory.read(result.expand(shape), order)
            result = self._memory.new(value, shape, dtype, order)
        return self.fitted(name, result, tree_leaves((args, kwargs)))


def is_elementwise(name: str) -> bool:
    return name in ELEMENTWISE_RULES or name in INTEGER_RULES


def _as_element(number: Any, dtype: torch.dtype) -> Any:
    """The number as a tensor of this dtype would hold it, but for rounding."""
    if dtype.is_floating_point or isinstance(number, Node):
        return number
    return torch.full((), number, dtype=dtype).item()


def _result_dtype(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.dtype:
    """Found by running the operation on one element, which also lets torch check its arguments."""
    args, kwargs = tree_map_only(Tensor, lambda x: x.new_ones([1] * x.dim()), (args, kwargs))
    return tree_leaves(func(*args, **kwargs))[0].dtype


def _by_rule(name: str, dtype: torch.dtype, args: Any, kwargs: dict[str, Any]) -> Node:
    """An elementwise result of this dtype, from arguments that have nodes for tensors."""
    if name == "nan_to_num" and dtype.is_floating_point:  # its defaults depend on the dtype
        defaults, given = (
            (0, torch.finfo(dtype).max, torch.finfo(dtype).min),
            [*args[1:], *[None] * 3],
        )
        args = [args[0], *(a if b is None else b for a, b in zip(defaults, given, strict=False))]
    if name == "masked_fill":
        args = [*args[:2], _as_element(args[2], dtype)]
    if not is_integer(dtype):
        value = ELEMENTWISE_RULES[name](*args, **kwargs)
        return truth(value) if dtype == torch.bool and name == "add" else value
    value = (INTEGER_RULES.get(name) or ELEMENTWISE_RULES[name])(*args, **kwargs)
    if name in _DIVISIONS and isinstance(args[1], Node):  # torch raises if that is zero
        return checked(value, apply("lt", apply("abs", value), math.inf), BadArgument)
    return value
