"""What the nodes with nests mean, in PyTorch. A value's numbers lie along its last axis.

Axes before that are for steps and rows. They broadcast, and a value that all rows share has none.
"""

from __future__ import annotations

import string
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from rnncells.compiler.ir.graph import Node, narrow
from rnncells.compiler.ir.nests import Nest, as_box


def _sizes(nest: Nest, place: int) -> list[int]:
    return [size if strides[place] else 1 for size, strides in nest.axes]


def _addresses(nest: Nest, place: int, like: Tensor) -> Tensor:
    found = torch.full((), nest.offsets[place], dtype=torch.int64, device=like.device)
    for size, stride in zip(_sizes(nest, place), nest.strides(place), strict=True):
        found = found[..., None] + torch.arange(size, device=like.device) * stride
    return found


def read(x: Tensor, nest: Nest, place: int) -> Tensor:
    """The numbers at a place, with an axis for each of the nest's; of size 1 if it repeats."""
    leading, box = x.shape[:-1], as_box(nest, place, x.shape[-1])
    if box is None:
        x = x.index_select(-1, _addresses(nest, place, x).flatten())
    else:
        x, first = x.reshape((*leading, *box.shape)), len(leading)
        for c, (start, size) in enumerate(zip(box.start, box.sizes, strict=True)):
            x = narrow(x, first + c, start, size)
        order = sorted(range(len(box.axes)), key=lambda c: box.axes[c] or 0)
        x = x.permute((*range(first), *(first + c for c in order)))
    return x.reshape((*leading, *_sizes(nest, place)))


def _write(y: Tensor, nest: Nest, width: int) -> Tensor:
    """The opposite of ``read``, for place 0. Numbers that are not reached are zero."""
    first = y.dim() - len(nest.axes)
    leading, box = y.shape[:first], as_box(nest, 0, width)
    if box is None:
        flat, at = y.reshape(*leading, nest.written()), _addresses(nest, 0, y).flatten()
        return _added(flat, at.expand(flat.shape), width, any(nest.overlaps(0)))
    order = sorted(range(len(nest.axes)), key=lambda i: -nest.axes[i].strides[0])
    y = y.permute((*range(first), *(first + i for i in order))).reshape((*leading, *box.sizes))
    edges = zip(box.shape[::-1], box.start[::-1], box.sizes[::-1], strict=True)
    padding = [n for whole, start, size in edges for n in (start, whole - start - size)]
    return (F.pad(y, padding) if any(padding) else y).reshape(*leading, width)


def _added(values: Tensor, at: Tensor, width: int, may_meet: bool) -> Tensor:
    """Zeros, with each value added at its address along the last axis."""
    if may_meet and values.is_cuda:  # where ``scatter_add`` sums in no fixed order
        return added_in_order(values, at, width)
    return values.new_zeros(*values.shape[:-1], width).scatter_add(-1, at, values)


def added_in_order(values: Tensor, at: Tensor, width: int) -> Tensor:
    """``_added``, by an operation that on a card sorts the addresses and uses no atomics."""
    leading = values.shape[:-1]
    starts = torch.arange(leading.numel(), device=at.device).view(*leading, 1) * width
    zeros = values.new_zeros(leading.numel() * width)
    return zeros.index_put(((starts + at).flatten(),), values.flatten(), True).view(*leading, width)


def _repeated_axes(nest: Nest) -> list[int]:
    return [i - len(nest.axes) for i, stride in enumerate(nest.strides(0)) if not stride]


def view(x: Node, args: Sequence[Tensor]) -> Tensor:
    leading, nest = args[0].shape[:-1], x.nests[0]
    return read(args[0], nest, 1).expand((*leading, *nest.sizes)).reshape(*leading, x.width)


def scatter(x: Node, args: Sequence[Tensor]) -> Tensor:
    terms = []
    for arg, nest in zip(args, x.nests, strict=True):
        y, summed = read(arg, nest, 1), _repeated_axes(nest)
        terms.append(_write(y.sum(summed, keepdim=True) if summed else y, nest, x.width))
    return sum(terms[1:], terms[0])


def largest(x: Node, args: Sequence[Tensor]) -> Tensor:
    nest = x.nests[0]
    return _write(read(args[0], nest, 1).amax(_repeated_axes(nest), keepdim=True), nest, x.width)


def contract(x: Node, args: Sequence[Tensor], kept: int | None = None) -> Tensor:
    """With ``kept``, all but that many of the leading axes are summed too."""
    nest, operands, labels = x.nests[0], [], []
    axes = list(zip(string.ascii_lowercase, nest.axes, strict=False))
    for place, arg in enumerate(args, 1):
        # The first operand takes the axes that neither moves along.
        own = [(name, size) for name, (size, at) in axes if at[place] or place == 1 > abs(at[2])]
        sizes = [size if name in dict(own) else 1 for name, (size, _) in axes]
        y = read(arg, nest, place).expand((*arg.shape[:-1], *sizes))
        operands.append(y.reshape((*arg.shape[:-1], *(size for _, size in own))))
        labels.append("TB"[3 - arg.dim() :] + "".join(name for name, _ in own))
    kept = max(arg.dim() for arg in args) - 1 if kept is None else kept
    result = "TB"[2 - kept :] + "".join(name for name, (_, at) in axes if at[0])
    y = torch.einsum(f"{','.join(labels)}->{result}", *operands)
    return _write(y.reshape((*y.shape[:kept], *_sizes(nest, 0))), nest, x.width)


def _picked(x: Node, index: Tensor, table: int) -> tuple[Nest, Tensor]:
    """The nest without its first axis, and the address in the table of each visit."""
    (size, strides), *axes = x.nests[0].axes
    nest, leading = Nest(x.nests[0].offsets, tuple(axes)), index.shape[:-1]
    picks = read(index.detach(), nest, 2).long().clamp(0, size - 1)
    at = picks * strides[table] + _addresses(nest, table, index)
    return nest, at.expand((*leading, *nest.sizes)).reshape(*leading, nest.count)


def _leading(a: Tensor, b: Tensor) -> torch.Size:
    return max(a.shape[:-1], b.shape[:-1], key=len)


def gather(x: Node, args: Sequence[Tensor]) -> Tensor:
    table, (nest, at) = args[0], _picked(x, args[1], 1)
    if table.dim() == 1:
        return table[at]
    leading = _leading(table, at)
    return table.expand(*leading, -1).gather(-1, at.expand(*leading, nest.count))


def deposit(x: Node, args: Sequence[Tensor], kept: int | None = None) -> Tensor:
    """``kept`` is as for ``contract``."""
    values, (nest, at) = args[0], _picked(x, args[1], 0)
    leading = _leading(values, at)
    values, at = (y.expand(*leading, nest.count) for y in (values, at))
    if kept is not None:
        values, at = (y.transpose(0, 1).flatten(kept) for y in (values, at))
    return _added(values, at, x.width, True)
