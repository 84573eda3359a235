"""The programs for a graph: their arrays, what they save, and where gradients reach."""

import pytest
import torch

from helpers.graphs import Step, stock, tanh
from rnncells.compiler.ir import evaluate
from rnncells.compiler.ir.graph import apply
from rnncells.compiler.planning import plan


def kinds(program):
    return " ".join(array.kind for array in program.arrays)


def test_the_order_of_the_arrays():
    graph = stock("RNN_TANH", 4)
    forward, backward = plan.training(graph, (True,) * 5)
    assert kinds(plan.inference(graph)) == "input initial output final"
    assert kinds(forward) == "input initial output final saved"
    assert kinds(backward) == "input initial saved input initial output final"
    assert backward.params == graph.params * 2


def test_only_the_wanted_gradients_are_computed():
    graph = stock("RNN_TANH", 4)
    backward = plan.training(graph, (False, False, True, False, False)).backward
    assert "output" not in kinds(backward) and backward.params == (*graph.params, (4, 4))
    assert [x.op for x in backward.nodes("outer", "total")] == ["outer"]


@pytest.mark.parametrize(("mode", "values"), [("RNN_TANH", 2), ("GRU", 5), ("LSTM", 6)])
def test_how_much_training_saves(mode, values):
    assert plan.training(stock(mode, 4), (True,) * 5).forward.arrays[-1].width == values * 4


def test_a_scaled_program_has_a_vector_for_each_weights_rows():
    graph = stock("GRU", 4)
    program = plan.inference(graph, scaled=True)
    assert program.params == (*graph.params, (12,), (12,))
    assert {4, 5} <= {x.blocks[0].array for x in program.nodes("vector")}


def test_a_gradient_reaches_only_what_a_fed_result_depends_on():
    step = Step((2, 2), (2, 2))
    x, gate, a, b = step.leaves
    new_a, new_b = a + step.linear(x, 2) * apply("lt", gate, 0), b + step.vector(2)
    graph = step.graph((new_a,), (new_a, new_b))
    fed, reached = plan.reach(graph, (True, False, False))
    assert fed == (True, False, False)
    assert reached == (True, False, True, False, True, False)  # x, gate, a, b, weight, vector
    assert plan.reach(graph, (True, True, True))[0] is None


def test_inputs_that_only_products_read():
    step = Step((2, 2), ())
    x, skip = step.leaves
    graph = step.graph((step.linear(x, 2) + step.linear(skip, 2) + skip,), ())
    assert plan.only_multiplied(graph) == (True, False)


@pytest.mark.parametrize("to_zero", [True, False])
def test_a_reset_replaces_the_state_before_the_step(to_zero):
    step = Step((2,), (2,))
    graph = plan.with_resets(step.graph((), (tanh(step.leaves[0] + step.leaves[1]),)), to_zero)
    (x, h, fresh), flag = torch.randn(3, 2, 2), torch.tensor([[1.0], [0.0]])
    _, (new,) = evaluate.step(graph, [], [x, flag] if to_zero else [x, flag, fresh], [h])
    start = torch.stack([fresh[0] * (not to_zero), h[1]])
    torch.testing.assert_close(new, (x + start).tanh())
