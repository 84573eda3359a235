"""Tracks which graph column each element of a traced tensor is.

Each traced tensor has a twin: an integer tensor of the same shape and strides. Each element holds
the address of its column, and a tag: its batch row counted from 1, or 0 if it is the same for all
rows. Any view, split or join is simply run on the addresses, so however a step arranges its gates,
the graph gets slices and cats.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rnncells.compiler.ir.graph import Block, Node, Unfusable, cat, columns, const, node, spread
from rnncells.compiler.ir.split import MAX_PIECES
from rnncells.compiler.tracing.strided import Strider

_LEAST_STRIDED = 4
_TAG = 40  # the bit at which the tag starts


class DiffersByRow(Unfusable):
    """A parameter has its own values for each batch row, so it has to come as an input."""

    def __init__(self, param: int) -> None:
        super().__init__("it treats the rows of the batch differently")
        self.param = param


def tags_of(addresses: Tensor) -> Tensor:
    return addresses >> _TAG


class Rows:
    """How the elements of a tensor of some shape divide among the batch rows."""

    def __init__(self, tags: Tensor, batch: int) -> None:
        self.shape, self._order = tags.shape, None
        self.count = batch if tags.any() else 0  # 0: all rows share the tensor
        self._tags = torch.arange(1, batch + 1)[:, None] if self.count else torch.zeros(1, 1).long()
        if self.count and not (tags.shape[:1] == (batch,) and self.holds(tags)):
            self._order = tags.flatten().argsort(stable=True)
            if tags.numel() % batch or not (self.matrix(tags) == self._tags).all():
                raise Unfusable("it treats the rows of the batch differently")

    @classmethod
    def batch_first(cls, shape: Sequence[int], batch: int) -> Rows:
        if tuple(shape[:1]) != (batch,) or 0 in shape:
            raise Unfusable(f"a tensor of shape {tuple(shape)} is empty or lacks the batch axis")
        return cls(torch.arange(1, batch + 1).view(-1, *[1] * len(shape[1:])).expand(*shape), batch)

    @property
    def width(self) -> int:
        return math.prod(self.shape) // len(self._tags)

    def matrix(self, tensor: Tensor) -> Tensor:
        """The tensor, broadcast to this shape, with one row for each batch row."""
        flat = tensor.expand(self.shape).reshape(-1)
        return (flat if self._order is None else flat[self._order]).view(len(self._tags), -1)

    def holds(self, tags: Tensor) -> bool:
        """Whether each element is shared by all rows, or belongs to the row that it is in."""
        matrix = self.matrix(tags)
        return bool(((matrix == self._tags) | (matrix == 0)).all())

    def addresses(self, start: int) -> Tensor:
        """A tensor of this shape in which each row holds the addresses from ``start`` on."""
        flat = (torch.arange(start, start + self.width) + (self._tags << _TAG)).view(-1)
        return (flat if self._order is None else flat[self._order.argsort()]).view(self.shape)


class AddressSpace:
    """Gives each parameter and each node a range of addresses, and turns addresses into nodes."""

    def __init__(self, params: Sequence[tuple[int, ...]], strider: Strider | None) -> None:
        self._params, self._strider = params, strider
        self._nodes: list[Node] = []
        self._starts = [0]
        for shape in params:
            self._starts.append(self._starts[-1] + math.prod(shape))
        self._all_params = torch.arange(self._starts[-1])

    def param(self, index: int) -> Tensor:
        return self._all_params[self._starts[index] : self._starts[index + 1]]

    def place(self, x: Node, rows: Rows) -> Tensor:
        """Addresses for a tensor whose elements in each batch row are ``x``."""
        assert x.width == rows.width
        self._nodes.append(x)
        self._starts.append(self._starts[-1] + x.width)
        return rows.addresses(self._starts[-2])

    def constant(self, value: float) -> Tensor:
        return self.place(const(value, 1), Rows(torch.zeros((), dtype=torch.int64), 0))

    def read(self, addresses: Tensor, rows: Rows) -> Node:
        """The node for a tensor that is broadcast against ``rows``."""
        if not rows.holds(tags_of(addresses)):
            raise Unfusable("it mixes different rows of the batch")
        matrix = rows.matrix(addresses) & (2**_TAG - 1)
        differing = matrix[matrix != matrix[0]]
        if len(differing):
            owner = self._owner(int(differing[0]))
            if owner < len(self._params):
                raise DiffersByRow(owner)
            raise Unfusable("it treats the rows of the batch differently")
        return self._gather(matrix[0].tolist())

    def block(self, weight: Tensor) -> Block:
        """The block for a product with ``weight``, whose shape is (operands, results)."""
        array = self._owner(first := int(weight[0, 0]))
        if array < len(self._params):
            shape = (1, *self._params[array])[-2:]
            row, column = divmod(first - self._starts[array], shape[1])
            corner = self.param(array).view(shape)[row:, column:]
            for transposed, view in ((False, weight.t()), (True, weight)):
                if torch.equal(view, corner[: view.shape[0], : view.shape[1]]):
                    return Block(array, column, row, transposed)
        raise Unfusable("neither side of the product is a fixed weight")

    def _owner(self, address: int) -> int:
        return bisect.bisect(self._starts, address) - 1

    def _gather(self, addresses: list[int]) -> Node:
        parts, position = [], 0
        while position < len(addresses):
            parts.append(self._run(addresses, position))
            position += parts[-1].width
            if len(parts) > MAX_PIECES:
                raise Unfusable(f"slicing cuts a value into more than {MAX_PIECES} pieces")
        return cat(parts)

    def _run(self, addresses: list[int], position: int) -> Node:
        """The columns from ``position`` on that are evenly spaced in one node."""
        first, most = addresses[position], len(addresses) - position
        rest, count = self._rest(first), 1
        step = addresses[position + 1] - first if most > 1 else 1
        most = min(most, -(-rest.width // step)) if step else most
        while count < most and addresses[position + count] == first + step * count:
            count += 1
        if step > 1 and count >= _LEAST_STRIDED and self._strider:
            return self._strider.columns(rest, 0, step, count) or columns(rest, 0, 1)
        if step == 0:
            return spread(columns(rest, 0, 1), count)
        return columns(rest, 0, count if step == 1 else 1)

    def _rest(self, address: int) -> Node:
        """The columns from this address to the end of its node, or of its parameter's row."""
        owner = self._owner(address)
        offset = address - self._starts[owner]
        if owner >= len(self._params):
            x = self._nodes[owner - len(self._params)]
            return columns(x, offset, x.width)
        row, column = divmod(offset, self._params[owner][-1])
        return node("vector", self._params[owner][-1] - column, blocks=[Block(owner, column, row)])
