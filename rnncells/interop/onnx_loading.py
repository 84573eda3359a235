"""``load_onnx``: the weights and options of a model's RNN, GRU and LSTM nodes."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from rnncells.interop import activations, sources
from rnncells.interop.activations import Recorded
from rnncells.interop.filling import fill
from rnncells.interop.kernels import reordered
from rnncells.interop.onnx_constants import DOMAINS, Constants, NotConstant
from rnncells.interop.saved import Contents, Names, SavedCell, Weights, converted
from rnncells.interop.tree import places
from rnncells.weights.slots import as_tensor

_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}  # of our gates among ONNX's
_INPUTS = {1: "W", 2: "R", 3: "B", 7: "P"}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_SIDES = {"forward": [""], "reverse": [""], "bidirectional": ["/forward", "/backward"]}
_FORMULAS: dict[str, tuple[Any, ...]] = {  # with the defaults of the constants that each takes
    "affine": ("affine", 1.0, 0.0),
    "leakyrelu": ("leaky_relu", 0.01),
    "thresholdedrelu": ("thresholded_relu", 1.0),
    "scaledtanh": ("scaled_tanh", 1.0, 1.0),
    "hardsigmoid": ("hard_sigmoid", 0.2, 0.5),
    "elu": ("elu", 1.0),
}


def load_onnx(module: torch.nn.Module, source: Any, *, name: Names = None) -> None:
    """Fills a layer or a tree of cells from an ONNX model, or raises and changes nothing.

    Args:
        source: an ``.onnx`` file, by its path or open. Its RNN, GRU and LSTM nodes are read.
        name: the node or scope to take, or a list of them. By default all recurrent nodes are
            taken, in the graph's order.
    """
    found, contents = places(module), _read(source)
    fill(found, contents, contents.pick(name), name)


def _read(source: Any) -> Contents:
    with sources.opened(source) as file:
        data, label = file.read(), sources.label_of(source)
    onnx, budget = sources.library("onnx", "onnx"), sources.Budget(len(data))
    folder = os.path.dirname(os.path.abspath(label)) if os.path.isfile(label) else None
    with sources.reading(label):
        model = onnx.load_model_from_string(data)
        opsets = [opset.version for opset in model.opset_import if opset.domain in DOMAINS]
        if not (model.HasField("graph") and opsets):
            raise ValueError("it is not a whole ONNX model")
        if model.functions:
            from onnx.inliner import inline_local_functions

            budget.claim("the graph with its functions inlined", [_inlined_size(model)])
            model = inline_local_functions(model)
        constants = Constants(model.graph, opsets[0], folder, budget)
        return Contents(label, list(_in_graph(model.graph, constants)))


def _subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _inlined_size(model: Any) -> int:
    """In bytes. Functions that each call the next one twice would fill any memory."""

    @functools.cache
    def of_function(key: tuple[str, str]) -> int:
        called = [x for x in model.functions if (x.domain, x.name) == key]
        return max((x.ByteSize() + of_calls(x) for x in called), default=0)

    def of_calls(graph: Any) -> int:
        inner = sum(of_calls(subgraph) for node in graph.node for subgraph in _subgraphs(node))
        return inner + sum(of_function((node.domain, node.op_type)) for node in graph.node)

    return of_calls(model.graph)


def _in_graph(graph: Any, constants: Constants) -> Iterator[SavedCell]:
    known: dict[Any, list[SavedCell]] = {}  # an unrolled loop has the same weights in each step
    for node in graph.node:
        name, aliases = _names(node)
        if node.op_type in _ORDER and node.domain in DOMAINS:
            key = node.op_type, str(node.attribute), str(_weight_names(node))
            if key not in known:
                known[key] = _in_node(node, constants)
            warning = _initial_state_warning(node, constants)
            for cell in known[key]:
                yield cell._replace(name=name + cell.name, aliases=aliases, warning=warning)
        elif node.op_type == "DynamicQuantizeLSTM":
            obstacle = "ONNX Runtime has quantized it; load the model that it came from"
            yield SavedCell(name, {}, aliases=aliases, obstacle=obstacle)
        for subgraph in _subgraphs(node):
            yield from _in_graph(subgraph, constants.inside(subgraph))


def _weight_names(node: Any) -> dict[str, str]:
    return {_INPUTS[i]: x for i, x in enumerate(node.input) if x and i in _INPUTS}


def _initial_state_warning(node: Any, constants: Constants) -> str:
    for name in filter(None, node.input[5:7]):
        with contextlib.suppress(Exception):  # a state that cannot be computed must not stop a load
            if constants.before_broadcast(name).any():
                return "starts from a stored state, which is not loaded; pass it to the module"
    return ""


def _in_node(node: Any, constants: Constants) -> list[SavedCell]:
    """A cell for each direction, with only that as its name."""
    attributes = {x.name: constants.onnx.helper.get_attribute_value(x) for x in node.attribute}
    direction = attributes.get("direction", b"forward").decode()
    try:
        arrays = {role: as_tensor(x, constants.get(x)) for role, x in _weight_names(node).items()}
    except NotConstant as error:
        return [SavedCell("", {}, obstacle=str(error))]
    if any(x.shape[:1] != (len(_SIDES.get(direction, ())),) for x in arrays.values()):
        raise ValueError(f"the weights of {_names(node)[0]} are not those of a {direction} node")
    cells, functions = [], _activations(node.op_type, attributes)
    for index, side in enumerate(_SIDES[direction]):
        own = {role: x[index] for role, x in arrays.items()}
        cell = converted(side, own, functools.partial(_from_onnx, node.op_type, own))
        used = [next(functions) for _ in _DEFAULTS[node.op_type]]
        cell = cell._replace(is_backward=index == 1, runs_in_reverse=direction == "reverse")
        cells.append(cell if cell.obstacle else _with_options(cell, attributes, used))
    return cells


def _names(node: Any) -> tuple[str, tuple[str, ...]]:
    """The node's name, and others. torch's exporter notes which module a node came from."""
    name = node.name or next(filter(None, node.output), node.op_type)
    notes = {note.key: note.value for note in node.metadata_props}
    scopes = re.findall(r"'([^', ]+)'", notes.get("pkg.torch.onnx.name_scopes", ""))[:-1]
    return "/".join([*scopes[-1:], name]), (name, *node.output, *node.input[1:3])


def _from_onnx(operator: str, theirs: Weights) -> Weights:
    weight, recurrent, order = theirs["W"], theirs["R"], _ORDER[operator]
    if weight.dim() != 2 or recurrent.shape != (len(weight), len(weight) / len(order)):
        raise ValueError("W and R do not go together")
    biases = theirs.get("B", weight.new_zeros(2 * len(weight))).reshape(2, len(weight))
    ours = {
        "i2h_weight": weight,
        "h2h_weight": recurrent,
        "i2h_bias": biases[0],
        "h2h_bias": biases[1],
    }
    ours = reordered(ours, order)
    if "P" in theirs and theirs["P"].any():
        ours["peephole_weight"] = theirs["P"].reshape(3, -1)[[0, 2, 1]]
    return ours


def _activations(operator: str, attributes: dict[str, Any]) -> Iterator[Recorded]:
    """Of one direction after the other. Each takes as many of the constants as it needs."""
    names = [x.decode() for x in attributes.get("activations", [])] or _DEFAULTS[operator]
    given = [iter(attributes.get(f"activation_{x}", [])) for x in ("alpha", "beta")]
    for name in map(str.lower, names * 2):
        if name in _FORMULAS:
            kind, *defaults = _FORMULAS[name]
            yield activations.formula(kind, *map(next, given, defaults))
        elif name in ("tanh", "sigmoid", "relu", "softsign", "softplus"):
            yield activations.named(name)
        else:
            yield activations.unknown(name)


def _with_options(cell: SavedCell, attributes: dict[str, Any], used: list[Recorded]) -> SavedCell:
    options: dict[str, Any] = {"activation": used[-1]}
    if cell.gates() > 1:
        options["recurrent_activation"] = used[0]
    if cell.gates() == 3:
        options["reset_after"] = bool(attributes.get("linear_before_reset"))
    return cell._replace(options=options, obstacle=_obstacle(cell, attributes, used))


def _obstacle(cell: SavedCell, attributes: dict[str, Any], used: list[Recorded]) -> str:
    if attributes.get("hidden_size") not in (None, cell.hidden_size()):
        return "its hidden_size is not that of its weights"
    if attributes.get("clip", math.inf) < 1e30:  # the largest float also stands for "no limit"
        return "it clips what goes into its activations"
    if attributes.get("input_forget"):
        return "it couples the input and forget gates"
    if len(used) == 3 and used[1].code != used[2].code:
        return "it has one activation for g and another for c"
    return ""
