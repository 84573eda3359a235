"""ONNX's own RNN, GRU and LSTM nodes, for the loops of an export that have one.

A loop is recognized by its step graph, so it makes no difference whether it comes from a layer, a
cell, or a program that was exported earlier.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from rnncells.backends.walk import select
from rnncells.compat import exported
from rnncells.compiler.ir.graph import Graph
from rnncells.runtime import fused, operators
from rnncells.runtime.floor.stock import EQUATIONS, is_step_of, mode_of_graph
from rnncells.runtime.fused import Loop, Tensors

_DIRECTIONS = {(False,): "forward", (True,): "reverse", (False, True): "bidirectional"}

# A layer that one export calls many times stores its weights once. The keys live for that export.
_constants = WeakIdKeyDictionary()


class _Node(NamedTuple):
    operator: str
    gates: tuple[int, ...]  # torch's gates in ONNX's order
    attributes: dict[str, Any]


def _recognize(graph: Graph, directions: int) -> _Node | None:
    if len(graph.inputs) != 1 or len(graph.params) not in (2, 4):  # resets, or a projection
        return None
    mode = mode_of_graph(graph)
    reset_before = (*EQUATIONS["GRU", len(graph.params)][:-1], False)
    if mode == "LSTM":
        return _Node("LSTM", (0, 3, 1, 2), {})
    if mode == "GRU" or is_step_of(graph, "GRU", reset_before):
        return _Node("GRU", (1, 0, 2), {"linear_before_reset": int(mode == "GRU")})
    return _Node("RNN", (0,), {"activations": [mode[4:].title()] * directions}) if mode else None


def onnx_loop(loop: Loop, operands: Tensors) -> Tensors | None:
    """The loop's results from ONNX's operators.

    Runtimes mishandle an empty axis, so at run time it gets one step or row that is dropped again.
    """
    walk, (inputs, states, params) = loop.walk, loop.split(operands)
    if walk.batch_sizes is not None:
        return None
    if all(isinstance(size, int) and size for size in (walk.steps, walk.batch)):
        return _native(loop, operands)
    steps, rows = (torch.sym_max(1 - size, 0) for size in (walk.steps, walk.batch))
    lengths = None if walk.lengths is None else pad(walk.lengths, (0, rows))
    loop = loop._replace(
        walk=walk._replace(
            steps=walk.steps + steps, batch=walk.batch + rows, batch_first=False, lengths=lengths
        )
    )
    sequences = [pad(walk.time_major(x), (0, 0, 0, rows, 0, steps)) for x in inputs]
    operands = [*sequences, *(pad(h, (0, 0, 0, rows)) for h in states), *params]
    results = _native(loop, operands) or fused.plainly(loop, operands)
    results, count = [y.narrow(1, 0, walk.batch) for y in results], len(loop.graph.outputs)
    outputs = [walk.restore(y.narrow(0, 0, walk.steps)) for y in results[:count]]
    has_steps = torch.scalar_tensor(walk.steps, dtype=torch.int64) > 0
    finals = zip(results[count:], states, strict=True)
    return outputs + [torch.where(has_steps, final, first) for final, first in finals]


def _node_for(loop: Loop, x: Tensor) -> _Node | None:
    if loop.walk.reverse not in _DIRECTIONS or x.shape[-1] != loop.graph.inputs[0]:
        return None
    if x.dtype not in (torch.float32, torch.float16):
        return None  # ONNX Runtime has these nodes in no other type
    return _recognize(loop.graph, len(loop.walk.reverse))


def _takes_constants(loop: Loop, operands: Tensors) -> bool:
    if loop.walk.batch_sizes is not None or _node_for(loop, operands[0]) is None:
        return False
    return _real(loop.split(operands)[2]) is not None


def _real(params: Tensors) -> Tensors | None:
    found = [x for x in map(exported.parameter_behind, params) if x is not None]
    return found if len(found) == len(params) else None


def _native(loop: Loop, operands: Tensors) -> Tensors | None:
    """The loop's results from an RNN, GRU or LSTM node; None if ONNX has none for it."""
    walk, (inputs, states, params) = loop.walk, loop.split(operands)
    if (node := _node_for(loop, x := inputs[0])) is None:
        return None
    lengths = None if walk.lengths is None else walk.lengths.to(x.device, torch.int32)
    # What a node gives in the padding, or for a length of 0, is left to each runtime.
    steps = None if lengths is None else lengths.clamp(min=1)
    hidden, count = loop.graph.states[0], len(walk.reverse)
    y, *finals = torch.onnx.ops.symbolic_multi_out(
        node.operator,
        [walk.time_major(x), *_weights(params, node.gates, count), steps, *states],
        {"hidden_size": hidden, "direction": _DIRECTIONS[walk.reverse], **node.attributes},
        dtypes=[x.dtype] * (1 + len(states)),
        shapes=[(walk.steps, count, walk.batch, hidden), *(h.shape for h in states)],
    )
    y = y.transpose(1, 2).flatten(2)
    if lengths is not None and (valid := walk.valid(x.device)) is not None:
        y = select(valid, y, None)
        finals = [select(lengths[None] > 0, a, b) for a, b in zip(finals, states, strict=True)]
    return [walk.restore(y), *finals]


def _weights(params: Tensors, gates: Sequence[int], directions: int) -> list[Tensor | None]:
    """ONNX's W, R and B; as constants, if they are made from the model's parameters alone.

    ONNX Runtime's quantizer passes over a weight that the graph computes, and the exporter's
    optimizer folds such work only for tiny tensors.
    """
    if (real := _real(params)) is None:
        return _rearranged(params, gates, directions)
    known, key = _constants.setdefault(params[1], {}), tuple(map(id, real))
    if key not in known:
        with exported.on_real_tensors():
            known[key] = _rearranged([x.detach() for x in real], gates, directions)
    return known[key]


def _rearranged(params: Tensors, gates: Sequence[int], directions: int) -> list[Tensor | None]:
    count, hidden = len(params) // directions, params[1].shape[1]
    ordered = [torch.cat([p[i * hidden : (i + 1) * hidden] for i in gates]) for p in params]
    w, r, *biases = (torch.stack(ordered[i::count]) for i in range(count))
    return [w, r, torch.cat(biases, 1) if biases else None]


operators.onnx_nodes.append(onnx_loop)
operators.onnx_takes_constants.append(_takes_constants)
