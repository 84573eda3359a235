"""From nodes for a whole batch to the nodes for one row, if the rows never meet.

A value that has a part for each row is an array ``(outer, B, inner)``, so ``inner`` says where the
batch lies in it. The results are batch-first. From them that demand passes back through each nest
to the inputs and states, which must turn out batch-first too. A parameter that it reaches has a
part for each row, as an attention memory has.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from rnncells.compiler.ir import shaped
from rnncells.compiler.ir.graph import Node, Unfusable, ancestors, node
from rnncells.compiler.ir.nests import Axis, Nest, locate

SHARED = 0  # in place of ``inner``, for a value that is whole in every row


class MixesRows(Unfusable):
    """The step can only be traced with all of the batch as one row."""

    def __init__(self, reason: str = "it mixes different rows of the batch") -> None:
        super().__init__(reason)


def one_row(
    roots: Sequence[Node],
    batch: int,
    splice: Callable[[Node, list[Node]], Node] = Node.with_args,
    shares_inputs: bool = False,
) -> tuple[list[Node], dict[int, int]]:
    """The roots for one row; and ``outer`` for each parameter that has a part for each row.

    ``splice`` gives the value of a "spliced" node, whose arguments are batch-first. With
    ``shares_inputs`` a row may read all of an input.
    """
    nodes, demands = ancestors(roots), defaultdict(dict)  # type: ignore[var-annotated]
    firsts = [_batch_first(x, batch) for x in roots]
    for x, inner in zip(roots, firsts, strict=True):
        demands[x][inner] = None
    for x in reversed(nodes):
        for inner in demands[x]:
            is_shared = shares_inputs and x.op == "load" and inner == SHARED
            demands[x][inner] = ([], ()) if is_shared else _passed_on(x, inner, batch)
            for arg, own in zip(x.args, demands[x][inner][0], strict=True):
                demands[arg].setdefault(own)
    new: dict[tuple[Node, int], Node] = {}
    per_row: dict[int, int] = {}
    for x in nodes:
        for inner, (inners, nests) in demands[x].items():
            args = [new[pair] for pair in zip(x.args, inners, strict=True)]
            op, width = x.op, x.width // batch if inner else x.width
            if op == "param" and inner:
                if len(demands[x]) > 1:
                    raise MixesRows
                op, per_row[x.blocks[0].array] = "fixed", width // inner
            if nests:
                new[x, inner] = shaped.rebuilt(op, width, args, nests)
            else:
                new[x, inner] = node(op, width, args, x.blocks, x.value)
            new[x, inner] = splice(x, args) if op == "spliced" else new[x, inner]
    return [new[pair] for pair in zip(roots, firsts, strict=True)], per_row


def _batch_first(x: Node, batch: int) -> int:
    if x.width % batch:
        raise MixesRows
    return x.width // batch if batch > 1 else SHARED


def _passed_on(x: Node, inner: int, batch: int) -> tuple[list[int], Sequence[Nest]]:
    """Where the batch lies in each argument, and the node's nests without it."""
    if x.op in ("load", "state", "spliced") and inner != _batch_first(x, batch):
        raise MixesRows
    if inner == SHARED:
        return [SHARED] * len(x.args), x.nests
    if x.op == "count":
        raise MixesRows("it treats the rows of the batch differently")
    if not x.nests:
        is_lined_up = [arg.width == x.width and x.op != "spliced" for arg in x.args]
        pairs = zip(x.args, is_lined_up, strict=True)
        return [inner if is_same else _batch_first(arg, batch) for arg, is_same in pairs], ()
    groups = [[arg] for arg in x.args] if x.op == "scatter" else [list(x.args)]
    inners, nests = [], []
    for args, nest in zip(groups, x.nests, strict=True):
        own, found = _without_batch(nest, [y.width for y in (x, *args)], inner, batch)
        if x.op in ("gather", "deposit") and found.sizes[:1] != nest.sizes[:1]:
            raise MixesRows
        inners += own
        nests.append(found)
    return inners, nests


def _without_batch(nest: Nest, widths: list[int], inner: int, batch: int) -> tuple[list[int], Nest]:
    """Takes out the axis that is the result's batch. No other may cross rows in any place."""
    found = locate(nest, 0, (widths[0] // (batch * inner), batch, inner))
    along = found.along(1) if found else []
    if found is None or len(along) != 1 or found.nest.axes[along[0]].size != batch:
        raise MixesRows
    inners, axes = found.nest.axes[along[0]].strides, list(found.nest.axes)
    axes[along[0]] = Axis(1, (0,) * len(widths))
    nest = Nest(nest.offsets, tuple(axes))
    for place, (width, own) in enumerate(zip(widths, inners, strict=True)):
        if own == SHARED:
            continue
        fits = own > 0 and width % (batch * own) == 0
        found = locate(nest, place, (width // (batch * own), batch, own)) if fits else None
        if found is None or found.along(1) or found.start[1]:
            raise MixesRows
        nest = found.with_strides(place, 0, (own, 0, 1))
    return list(inners[1:]), nest
