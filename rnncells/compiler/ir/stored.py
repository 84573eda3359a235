"""The step graph as text, which is how compiled and exported programs hold it.

The text is JSON: ``version``, the widths of ``inputs`` and ``states``, the shapes of ``params``,
a list of ``nodes`` (each ``[op, width, arguments, blocks, value]``, arguments by position), and
the positions of ``outputs`` and ``updates``. The flags of a ``Graph``
stand there only if they are true. Reading checks everything that the planner relies on.

Version 2 adds shaped graphs and custom gradients. A node's nests are its sixth item, each as
``[offsets, [[size, strides], ...]]``. A graph that needs none of this is written as version 1.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

from rnncells.compiler.ir.graph import (
    CACHE_SIZE,
    PER_ROW,
    Block,
    Graph,
    Node,
    Unfusable,
    ancestors,
    node,
)
from rnncells.compiler.ir.nests import Axis, Nest
from rnncells.compiler.ir.operations import OPERATIONS, WITH_NESTS, custom_parts, has, incoming
from rnncells.compiler.ir.split import MAX_PIECES, Splitter
from rnncells.version import __version__

VERSION = 2
MAX_WIDTH = 2**30
_FLAGS = ("is_layer", "float_outputs", "is_shaped", "ends_early")
_MOST_AXES = 26
_FREE_WIDTH = 2**16  # a value may be this wide even if the step's tensors are tiny


@functools.lru_cache(CACHE_SIZE)
def dumps(graph: Graph) -> str:
    """The graph as text. Raises ``Unfusable`` if it is too wide for ``loads`` to accept."""
    number = {x: i for i, x in enumerate(ancestors(graph.outputs + graph.updates))}
    _check_widths(graph)
    is_new = graph.is_shaped or any(x.op == "custom" for x in number)
    fields = {
        "version": VERSION if is_new else 1,
        "written_by": __version__,  # never read; each release gets its own torch.compile cache
        "inputs": graph.inputs,
        "states": graph.states,
        "params": graph.params,
        "nodes": [
            [
                x.op,
                x.width,
                [number[a] for a in x.args],
                x.blocks,
                x.value,
                *filter(None, [x.nests]),
            ]
            for x in number
        ],
        "outputs": [number[x] for x in graph.outputs],
        "updates": [number[x] for x in graph.updates],
        **{name: True for name in _FLAGS if getattr(graph, name)},
    }
    return json.dumps(fields, separators=(",", ":"))


@functools.lru_cache(CACHE_SIZE)
def loads(text: str) -> Graph:
    """The graph that ``dumps`` wrote; raises ``ValueError`` if the text is anything else."""
    try:
        fields = json.loads(text)
        if (version := fields["version"]) not in range(1, VERSION + 1):
            raise ValueError(f"it has version {version!r}; this release reads up to {VERSION}")
        return _read(fields)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, Unfusable) as error:
        reason = f"it lacks the field {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"cannot read the stored step graph: {reason}; export the model again"
        ) from error


@functools.lru_cache(CACHE_SIZE)
def ending_early(text: str) -> str:
    """The same graph, with the promise of ``Graph.ends_early``."""
    return dumps(dataclasses.replace(loads(text), is_shaped=True, ends_early=True))


def _whole(value: Any, least: int = 1) -> int:
    if type(value) is not int or not least <= value <= MAX_WIDTH:
        raise ValueError(f"expected a whole number from {least} to {MAX_WIDTH}, got {value!r}")
    return value


def _read(fields: dict[str, Any]) -> Graph:
    inputs, states = (tuple(map(_whole, fields[key])) for key in ("inputs", "states"))
    flags = {name: fields.get(name) is True for name in _FLAGS}
    params = tuple(_shape(shape, flags["is_shaped"]) for shape in fields["params"])
    if flags["ends_early"] and not states:
        raise ValueError("it cannot end early with no state")
    if not inputs or any(len(shape) not in (1, 2) for shape in params):
        raise ValueError("it needs an input, and parameters of one or two axes")
    header = Graph(inputs, states, params, (), (), **flags)
    nodes: list[Node] = []
    for op, width, args, blocks, value, *rest in fields["nodes"]:
        places = [Block(_whole(a, 0), _whole(c, 0), _whole(r, 0), bool(t)) for a, c, r, t in blocks]
        has_value = op in OPERATIONS and "value" in OPERATIONS[op].traits
        if type(value) is not float or (not has_value and value.hex() != (0.0).hex()):
            raise ValueError(f"node {len(nodes)} cannot have the value {value!r}")
        (nests,) = rest or [()]
        operands = [nodes[_whole(i, 0)] for i in args]
        x = node(op, _whole(width), operands, places, value, map(_nest, nests))
        if not _is_valid(x, header):
            raise ValueError(f"node {len(nodes)} is not valid")
        nodes.append(x)
    outputs, updates = (
        tuple(nodes[_whole(i, 0)] for i in fields[key]) for key in ("outputs", "updates")
    )
    if tuple(x.width for x in updates) != states:
        raise ValueError("its updates do not match its states")
    if not _unbound(nodes).isdisjoint(outputs + updates):
        raise ValueError("a gradient is read outside its own rule")
    graph = Graph(inputs, states, params, outputs, updates, **flags)
    _check_widths(graph)
    Splitter(graph)  # raises here, not at the first call, if there are too many pieces
    return graph


def _shape(shape: Any, is_shaped: bool) -> tuple[int, ...]:
    if is_shaped and len(shape) == 2 and shape[0] == PER_ROW:
        return PER_ROW, _whole(shape[1])
    return tuple(map(_whole, shape))


def _nest(fields: Any) -> Nest:
    def numbers(values: Any) -> tuple[int, ...]:
        return tuple(_whole(n, -MAX_WIDTH) for n in values)

    offsets, axes = fields
    if len(axes) > _MOST_AXES:
        raise ValueError(f"a node has {len(axes)} axes")
    return Nest(numbers(offsets), tuple(Axis(_whole(size), numbers(own)) for size, own in axes))


def _unbound(nodes: Sequence[Node]) -> set[Node]:
    """The nodes that read an incoming gradient which no custom node among them supplies."""
    needs: dict[Node, set[Node]] = {}
    for x in nodes:
        rules = custom_parts(x)[1] if x.op == "custom" else ()
        needs[x] = {x} if x.op == "incoming" else set()
        needs[x].update(*(needs[arg] for arg in x.args[: len(x.args) - len(rules)]))
        needs[x].update(*(needs[rule] - {incoming(x)} for rule in rules))
    return {x for x in nodes if needs[x]}


def _check_widths(graph: Graph) -> None:
    """Keeps a damaged file from asking for memory out of all proportion to a call's tensors."""
    most = max(_FREE_WIDTH, MAX_PIECES * max(graph.inputs + graph.states + sum(graph.params, ())))
    if graph.is_shaped:  # it may hold an outer product, or all of a weight
        sizes = graph.inputs + graph.states + tuple(abs(math.prod(p)) for p in graph.params)
        most = min(MAX_WIDTH, max(_FREE_WIDTH, MAX_PIECES * max(sizes)) * max(sizes))
    for x in ancestors(graph.outputs + graph.updates):
        if x.width > most:
            raise Unfusable(f"a value has {x.width} columns; these tensors allow {most}")


def _is_valid(x: Node, graph: Graph) -> bool:
    if x.op not in OPERATIONS or has(x, "program_only"):
        return False
    if (has(x, "shaped") and not graph.is_shaped) or bool(x.nests) != (x.op in WITH_NESTS):
        return False
    row, blocks = OPERATIONS[x.op], 1 if has(x, "array") or has(x, "param") else 0
    return row.arity in (None, len(x.args)) and len(x.blocks) == blocks and row.fits(x, graph)
