"""The step graph as text, which is how compiled and exported programs hold it.

The text is JSON: ``version``, the widths of ``inputs`` and ``states``, the shapes of ``params``,
a list of ``nodes`` (each ``[op, width, arguments, blocks, value]``, arguments by position), and
the positions of ``outputs`` and ``updates``. ``is_layer`` and ``float_outputs`` stand there only if
they are true. Reading checks everything that the planner relies on.
"""

from __future__ import annotations

import functools
import json
from typing import Any

from rnncells.compiler.ir.graph import CACHE_SIZE, Block, Graph, Node, Unfusable, ancestors, node
from rnncells.compiler.ir.operations import OPERATIONS, has
from rnncells.compiler.ir.split import MAX_PIECES, Splitter
from rnncells.version import __version__

VERSION = 1
MAX_WIDTH = 2**30
_FLAGS = ("is_layer", "float_outputs")
_FREE_WIDTH = 2**16  # a value may be this wide even if the step's tensors are tiny


@functools.lru_cache(CACHE_SIZE)
def dumps(graph: Graph) -> str:
    """The graph as text. Raises ``Unfusable`` if it is too wide for ``loads`` to accept."""
    number = {x: i for i, x in enumerate(ancestors(graph.outputs + graph.updates))}
    _check_widths(graph)
    fields = {
        "version": VERSION,
        "written_by": __version__,  # never read; each release gets its own torch.compile cache
        "inputs": graph.inputs,
        "states": graph.states,
        "params": graph.params,
        "nodes": [[x.op, x.width, [number[a] for a in x.args], x.blocks, x.value] for x in number],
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
        if fields["version"] != VERSION:
            raise ValueError(f"it has version {fields['version']!r}; this release reads {VERSION}")
        return _read(fields)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, Unfusable) as error:
        reason = f"it lacks the field {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"cannot read the stored step graph: {reason}; export the model again"
        ) from error


def _whole(value: Any, least: int = 1) -> int:
    if type(value) is not int or not least <= value <= MAX_WIDTH:
        raise ValueError(f"expected a whole number from {least} to {MAX_WIDTH}, got {value!r}")
    return value


def _read(fields: dict[str, Any]) -> Graph:
    inputs, states = (tuple(map(_whole, fields[key])) for key in ("inputs", "states"))
    params = tuple(tuple(map(_whole, shape)) for shape in fields["params"])
    if not inputs or any(len(shape) not in (1, 2) for shape in params):
        raise ValueError("it needs an input, and parameters of one or two axes")
    header = Graph(inputs, states, params, (), ())
    nodes: list[Node] = []
    for op, width, args, blocks, value in fields["nodes"]:
        places = [Block(_whole(a, 0), _whole(c, 0), _whole(r, 0), bool(t)) for a, c, r, t in blocks]
        has_value = op in OPERATIONS and "value" in OPERATIONS[op].traits
        if type(value) is not float or (not has_value and value.hex() != (0.0).hex()):
            raise ValueError(f"node {len(nodes)} cannot have the value {value!r}")
        x = node(op, _whole(width), [nodes[_whole(i, 0)] for i in args], places, value)
        if not _is_valid(x, header):
            raise ValueError(f"node {len(nodes)} is not valid")
        nodes.append(x)
    outputs, updates = (
        tuple(nodes[_whole(i, 0)] for i in fields[key]) for key in ("outputs", "updates")
    )
    if tuple(x.width for x in updates) != states:
        raise ValueError("its updates do not match its states")
    flags = {name: fields.get(name) is True for name in _FLAGS}
    graph = Graph(inputs, states, params, outputs, updates, **flags)
    _check_widths(graph)
    Splitter(graph)  # raises here, not at the first call, if there are too many pieces
    return graph


def _check_widths(graph: Graph) -> None:
    """Keeps a damaged file from asking for memory out of all proportion to a call's tensors."""
    most = max(_FREE_WIDTH, MAX_PIECES * max(graph.inputs + graph.states + sum(graph.params, ())))
    for x in ancestors(graph.outputs + graph.updates):
        if x.width > most:
            raise Unfusable(f"a value has {x.width} columns; these tensors allow {most}")


def _is_valid(x: Node, graph: Graph) -> bool:
    if x.op not in OPERATIONS or has(x, "program_only"):
        return False
    row, blocks = OPERATIONS[x.op], 1 if has(x, "array") or has(x, "param") else 0
    return row.arity in (None, len(x.args)) and len(x.blocks) == blocks and row.fits(x, graph)
