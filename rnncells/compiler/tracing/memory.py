"""Which node each traced tensor's memory holds.

The step runs on tensors whose memory is never touched, so a weight of any size costs nothing.
torch's own view operations give each tensor its strides. Reading one is then a view of its
storage's node, and a change in place gives the storage a new node.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compat.dispatch import memory_of
from rnncells.compiler.ir import nests, shaped
from rnncells.compiler.ir.graph import Node, Unfusable, apply, const, node
from rnncells.compiler.ir.nests import Nest, dense
from rnncells.compiler.ir.operations import where

_MOST_LITERALS = 256  # numbers in a tensor that the step makes from a list

Order = Sequence[int]  # a tensor's axes, outermost first


def order_of(x: Tensor) -> Order:
    """As its axes lie in memory. Those that take no room there keep their places."""
    real = [axis for axis in range(x.dim()) if x.shape[axis] > 1 and x.stride(axis)]
    by_stride = iter(sorted(real, key=lambda axis: -x.stride()[axis]))
    return [next(by_stride) if axis in real else axis for axis in range(x.dim())]


def strides_for(shape: Sequence[int], order: Order) -> list[int]:
    strides = dict(zip(order, dense([shape[axis] for axis in order]), strict=True))
    return [strides[axis] for axis in range(len(shape))]


def as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def _nest_of(x: Tensor) -> Nest:
    return Nest.reading(x.shape, x.stride(), int(x.storage_offset()))


def redirected(value: Node, surrogate: Node) -> Node:
    """``value``, whose gradient goes to ``surrogate``. A user's custom nodes count from 1."""
    return node("custom", value.width, [value, surrogate, node("incoming", value.width)])


class Memory:
    def __init__(self) -> None:
        # Each storage is kept along with its node, so that no other can get its key.
        self._held: dict[int, tuple[Any, Node]] = {}
        self._unwritten: set[int] = set()
        self._read_only: set[int] = set()
        self._without_gradient: set[int] = set()
        self.detached: set[Tensor] = set()  # views through which no gradient passes

    def hold(self, x: Tensor, value: Node, is_read_only: bool = False) -> Tensor:
        """Makes ``value`` the contents of all of the tensor's storage."""
        self._held[memory_of(x)] = x.untyped_storage(), value
        if is_read_only:
            self.protect(x)
        return x

    def protect(self, x: Tensor) -> None:
        self._read_only.add(memory_of(x))

    def mark_unwritten(self, x: Tensor) -> None:
        """Refuses a read before a write: a kernel may have filled it, unseen by the trace."""
        self._unwritten.add(memory_of(x))

    def may_change(self, x: Tensor) -> bool:
        """A change through a detached view would also reach the values that autograd has saved."""
        is_free = not torch.is_grad_enabled() and memory_of(x) in self._without_gradient
        return (x not in self.detached or is_free) and memory_of(x) not in self._read_only

    def new(
        self, value: Node, shape: Sequence[int], dtype: torch.dtype, order: Order | None = None
    ) -> Tensor:
        """A tensor whose numbers are ``value``, in this order of its axes."""
        strides = strides_for(shape, order or range(len(shape)))
        x = torch.empty_strided(shape, strides, dtype=dtype)
        if torch.is_grad_enabled():
            return self.hold(x, value)
        self._without_gradient.add(memory_of(x))
        return self.hold(x, value if value.op == "const" else apply("copy", value))

    def read(self, x: Tensor, order: Order | None = None) -> Node:
        """The tensor's numbers, in this order of its axes or else in the usual one."""
        y = as_real(x.permute(*order) if order else x)
        if not y.numel():
            raise Unfusable("a tensor is empty")
        if memory_of(x) in self._unwritten:
            raise Unfusable("it reads a tensor that nothing has filled")
        value = shaped.view(self._whole(y), _nest_of(y))
        return apply("copy", value) if x in self.detached and value.op != "const" else value

    def like(self, x: Tensor, view: Tensor) -> Tensor:
        """A view of ``x`` that the step itself did not take, detached if ``x`` is."""
        if x in self.detached:
            self.detached.add(view)
        return view

    def compact(self, x: Tensor) -> tuple[Node, list[int]]:
        """The tensor's numbers without its repeats, and the stride of each axis among them."""
        y = self.like(x, without_repeats(x, x))
        strides = strides_for(y.shape, order := order_of(y))
        return self.read(y, order), [s * (n > 1) for n, s in zip(y.shape, strides, strict=True)]

    def write(self, x: Tensor, source: Tensor) -> None:
        """``x.copy_(source)``, for tensors of one shape and dtype."""
        order = order_of(x)
        nest = _nest_of(as_real(x.permute(list(order)))).places(1, 0).merged()
        if nest.repeats(0) or any(nest.overlaps(0)):
            raise Unfusable("it writes to one place twice")
        old, key = self._whole(x), memory_of(x)
        new = _overwritten(old, self.read(source, order), nest)
        if torch.is_grad_enabled():
            self._without_gradient.discard(key)
        elif key not in self._without_gradient:  # autograd does not see the change
            new = redirected(new, old)
        self._unwritten.discard(key)
        self.hold(x, new)

    def segments(self, x: Tensor, axis: int) -> list[int]:
        """The sizes of the tensors that were joined along this axis to make ``x``."""
        size, unit, whole = x.shape[axis], x.stride(axis), self._whole(x)
        if whole.op != "scatter" or whole.width != x.numel() or not x.is_contiguous() or size == 1:
            return [size]
        edges = sorted({0, size, *(nest.offsets[0] // unit % size for nest in whole.nests)})
        return [b - a for a, b in itertools.pairwise(edges)]

    def _whole(self, x: Tensor) -> Node:
        if memory_of(x) not in self._held:  # torch made it from numbers
            values = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
            if values.numel() > _MOST_LITERALS:
                raise Unfusable("it uses a tensor that the step was not given")
            numbers = as_real(values).flatten().tolist()
            parts = [(const(n, 1), Nest((i, 0), ())) for i, n in enumerate(numbers)]
            self.hold(x, shaped.scatter(len(numbers), parts))
        return self._held[memory_of(x)][1]


def _overwritten(old: Node, value: Node, nest: Nest) -> Node:
    """``old``, with ``value`` where the nest writes."""
    if box := nests.as_box(nest, 0, old.width):
        rest = [(old, part) for part in nests.around(box)]
        return shaped.scatter(old.width, [(value, nest), *rest])
    is_written = shaped.scatter(old.width, [(const(1, value.width), nest)])
    return where(is_written, shaped.scatter(old.width, [(value, nest)]), old)


def without_repeats(x: Tensor, *others: Tensor) -> Tensor:
    """``x`` with one index on each axis along which none of the others changes."""
    sizes = [n if any(y.stride(i) for y in others) else min(n, 1) for i, n in enumerate(x.shape)]
    return x if list(x.shape) == sizes else x.as_strided(sizes, x.stride(), x.storage_offset())
