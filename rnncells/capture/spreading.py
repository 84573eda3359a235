"""Gives a batch axis to values that lack one, so that they too can pass into or out of the loop."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx

from rnncells.capture import reasons
from rnncells.capture.division import SYMBOLS, Division
from rnncells.compat import dispatch, dynamo

# The names of operations that broadcast two operands, in any of their spellings.
_BROADCASTING = re.compile(
    r"_*(bitwise_|logical_|r|i)?(add|sub|mul|div|truediv|and|or|xor|lt|le|gt|ge|eq|ne)_*"
)


def with_rows(
    division: Division, late: Collection[fx.Node], has_rows: Callable[[fx.Node], bool]
) -> Division:
    """A copy of the graph with such values added. The ``late`` nodes depend on the state."""
    module, begin, end, step, frontier = division
    graph, own = fx.Graph(), set(step)
    copies: dict[fx.Node, fx.Node] = {}
    first = next(x for x in begin.users if x.args[1] == 0)
    is_one_row = str(dynamo.example(first).shape[0]) == "1"
    for x in (x for x in module.graph.nodes if x.op != "output" and x <= end):
        shared = [y for y in x.all_input_nodes if y in own and y not in late and not has_rows(y)]
        given = {y: copies[y] for y in x.all_input_nodes}
        if len(shared) == 1 and x in late and has_rows(x) and _broadcasts(x):
            given[shared[0]] = _spread_for(graph, x, given[shared[0]], copies[first])
        copies[x] = graph.node_copy(x, given.__getitem__)
        if x is begin:
            _add_unread_leaves(graph, copies[x], {y.args[1] for y in begin.users})
        if is_one_row and x in own and isinstance(dynamo.example(x), Tensor) and not has_rows(x):
            copies[x] = _add(graph, torch.squeeze, _add(graph, torch.unsqueeze, copies[x], 0), 0)
    outside = {copies[x] for x in copies if x not in own}
    inside = [x for x in graph.nodes if x not in outside]
    return Division(module, copies[begin], copies[end], inside, [copies[x] for x in frontier])


def _add_unread_leaves(graph: fx.Graph, begin: fx.Node, read: Collection[Any]) -> None:
    """Dynamo drops an input or a state that nothing reads, but the loop is given all of them."""
    for i, example in enumerate(dynamo.example(begin)):
        if i not in read:
            dynamo.set_example(graph.call_function(operator.getitem, (begin, i)), example)


def _broadcasts(x: fx.Node) -> bool:
    return len(x.args) == 2 and not x.kwargs and bool(_BROADCASTING.fullmatch(reasons.name_of(x)))


def _spread_for(graph: fx.Graph, x: Any, shared: fx.Node, rows: fx.Node) -> fx.Node:
    """For an operand of ``x`` that all rows share, such as a number that follows from the time."""
    operands = [dynamo.example(y) if isinstance(y, fx.Node) else y for y in x.args]
    dtype = torch.result_type(*[y if isinstance(y, Tensor) else _of_its_type(y) for y in operands])
    return _add(graph, _spread, shared, rows, dtype, dynamo.example(x).dim())


def _of_its_type(number: Any) -> Any:
    return SYMBOLS.get(type(number), type(number))(0)


def _spread(shared: Any, rows: Tensor, dtype: torch.dtype, rank: int) -> Tensor:
    if isinstance(shared, Tensor):
        shape = (*[1] * (rank - shared.dim()), *shared.shape)
        return shared.to(rows.device, dtype).expand(rows.shape[0], *shape[1:])
    return rows.new_full((rows.shape[0], *[1] * (rank - 1)), shared, dtype=dtype)


def _add(graph: fx.Graph, function: Callable[..., Tensor], *args: Any) -> fx.Node:
    x, given = graph.call_function(function, args), fx.map_arg(args, dynamo.example)
    examples = [_of_its_type(y) if type(y) in SYMBOLS else y for y in given]
    with dispatch.on_fakes(examples):
        dynamo.set_example(x, function(*examples))
    return x
