"""Cutting values at gate boundaries."""

import pytest
import torch

from helpers.graphs import Step, layer_norm, tanh
from rnncells.compiler.ir import evaluate
from rnncells.compiler.ir.graph import Block, Graph, Unfusable, ancestors, cat, columns
from rnncells.compiler.ir.operations import has
from rnncells.compiler.ir.split import MAX_PIECES, Splitter


def starts(graph, x):
    return [start for start, _ in Splitter(graph).pieces(x)]


def test_gates_become_products_over_blocks_of_the_weight():
    step = Step((3,), ())
    gates = step.linear(step.leaves[0], 6)
    pieces = Splitter(step.graph((columns(gates, 0, 2), columns(gates, 2, 6)), ())).pieces(gates)
    found = [(start, x.op, x.width, x.blocks) for start, x in pieces]
    assert found == [(0, "dot", 2, (Block(0),)), (2, "dot", 4, (Block(0, row=2),))]


def test_a_product_over_a_cat_becomes_a_sum_of_products():
    step = Step((3,), (4,))
    x, h = step.leaves
    new = step.linear(cat([x, h]), 4)
    ((_, total),) = Splitter(step.graph((), (new,))).pieces(new)
    assert total.op == "add"
    assert [(y.args, y.blocks) for y in total.args] == [((x,), (Block(0),)), ((h,), (Block(0, 3),))]


def test_a_cut_in_the_state_reaches_its_update_and_what_that_is_made_of():
    step = Step((5,), (5,))
    x, h = step.leaves
    graph = step.graph((columns(h, 1, 3),), (tanh(x),))
    assert starts(graph, h) == starts(graph, x) == [0, 1, 3]


def test_a_cut_does_not_travel_through_a_shared_vector():
    step = Step((4, 4), ())
    (a, b), bias = step.leaves, step.vector(4)
    graph = step.graph((columns(a + bias, 0, 2), b + bias), ())
    assert starts(graph, a) == [0, 2] and starts(graph, b) == [0]


def test_the_pieces_have_the_same_values_and_no_slice_or_cat():
    graph = layer_norm(4)
    pieces = tuple(x for _, x in Splitter(graph).pieces(graph.outputs[0]))
    assert not any(has(x, "graph_only") for x in ancestors(pieces))
    split = Graph(graph.inputs, graph.states, graph.params, (cat(pieces),), graph.updates)
    args = [torch.randn(s) for s in graph.params], [torch.randn(2, 5)], [torch.randn(2, 4)]
    torch.testing.assert_close(evaluate.step(split, *args), evaluate.step(graph, *args))


def test_a_rolled_state_falls_into_single_columns_up_to_a_limit():
    def rolled(n):
        step = Step((1,), (n,))
        h = step.leaves[1]
        return step.graph((), (cat([columns(h, 1, n), columns(h, 0, 1)]),)), h

    assert starts(*rolled(MAX_PIECES)) == list(range(MAX_PIECES))
    with pytest.raises(Unfusable, match="pieces"):
        starts(*rolled(MAX_PIECES + 1))
