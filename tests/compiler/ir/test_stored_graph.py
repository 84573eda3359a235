"""Writing a graph as text, and the shape rules that reading applies."""

import dataclasses
import json

import pytest

from helpers import graphs
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.graph import Unfusable, const

LOAD = ["load", 4, [], [[0, 0, 0, False]], 0.0]
STATE = ["state", 2, [], [[1, 0, 0, False]], 0.0]


def with_node(op, width, args=(), blocks=(), value=0.0):
    """Node 0 is a 4-wide input, node 1 a 2-wide state, and the parameter is 3 by 4."""
    fields = {"version": 1, "inputs": [4], "states": [2], "params": [[3, 4]]}
    nodes = [LOAD, STATE, [op, width, args, blocks, value]]
    return json.dumps(fields | {"nodes": nodes, "outputs": [2], "updates": [1]})


@pytest.mark.parametrize("make", [graphs.layer_norm, graphs.chained, graphs.no_input_read])
def test_a_graph_comes_back_as_the_same_nodes(make):
    graph = dataclasses.replace(make(4), is_layer=True)
    assert vars(stored.loads(stored.dumps(graph))) == vars(graph)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (("const", 3, [], [], 2.0), ("const", 3, [0], [], 2.0)),
        (LOAD, ("load", 3, [], [[0, 0, 0, False]])),
        (LOAD, ("load", 2, [], [[1, 0, 0, False]])),
        (STATE, ("state", 4, [], [[0, 0, 0, False]])),
        (STATE, ("state", 2, [], [[1, 1, 0, False]])),
        (("vector", 3, [], [[0, 1, 2, False]]), ("vector", 4, [], [[0, 1, 2, False]])),
        (("vector", 1, [], [[0, 0, 0, False]]), ("vector", 1, [], [[0, 0, 0, True]])),
        (("dot", 3, [0], [[0, 0, 0, False]]), ("dot", 3, [0], [[0, 0, 0, True]])),
        (("dot", 4, [1], [[0, 0, 1, True]]), ("dot", 4, [1], [])),
        (("sum", 1, [0]), ("sum", 2, [0])),
        (("slice", 2, [0], [], 2.0), ("slice", 2, [0], [], 3.0)),
        (("slice", 2, [0], [], 1.0), ("slice", 2, [0], [], 0.5)),
        (("cat", 6, [0, 1]), ("cat", 5, [0, 1])),
        (("add", 4, [0, 0]), ("add", 4, [0, 1])),
        (("add", 4, [0, 0]), ("add", 4, [0])),
        (("tanh", 4, [0]), ("tanh", 4, [0], [[0, 0, 0, False]])),
        (("tanh", 4, [0]), ("spread", 4, [1])),
        (("tanh", 4, [0]), ("store", 4, [0], [[0, 0, 0, False]])),
        (("tanh", 4, [0]), ("tanh_grad", 4, [0, 0])),
        (("tanh", 4, [0]), ("tan", 4, [0])),
    ],
)
def test_a_node_has_to_pass_its_rows_shape_rule(good, bad):
    assert stored.loads(with_node(*good)).outputs[0].op == good[0]
    with pytest.raises(ValueError, match="node 2 is not valid"):
        stored.loads(with_node(*bad))


def test_another_version_is_refused():
    with pytest.raises(ValueError, match="it has version 9"):
        stored.loads(with_node(*LOAD).replace('"version": 1', '"version": 9'))


def test_a_value_far_wider_than_the_tensors_is_neither_written_nor_read():
    with pytest.raises(Unfusable, match="1048576 columns"):
        stored.dumps(graphs.Step((4,), ()).graph((const(0, 2**20),), ()))
    with pytest.raises(ValueError, match="1048576 columns"):
        stored.loads(with_node("const", 2**20))
