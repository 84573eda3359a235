"""The backward step, and the minimum cut that picks what to save for it."""

from helpers.graphs import Step, sigmoid, tanh
from rnncells.compiler.ir.graph import Block, apply, node, row_sum
from rnncells.compiler.ir.operations import where
from rnncells.compiler.planning.derive import (
    Gradient,
    backpropagate,
    choose_saved,
    parameter_effects,
)


def seed(width, array=9):
    return node("load", width, blocks=[Block(array)])


def test_gradients_of_several_readers_are_added_and_negated_ones_subtracted():
    a, b = Step((4, 4), ()).leaves
    g, other = seed(4), seed(4, 8)
    gradients = backpropagate([(a * b, Gradient(g)), (b - a, Gradient(other))])
    assert gradients[a].value is g * b - other


def test_no_gradient_passes_a_copy_or_a_comparison():
    a, b = Step((4, 4), ()).leaves
    gradients = backpropagate([(apply("copy", a) * apply("lt", a, 0) * b, Gradient(seed(4)))])
    assert b in gradients and a not in gradients


def test_a_gradient_that_may_be_absent_is_cleaned_only_where_nan_could_get_in():
    a, b = Step((4, 4), ()).leaves
    g = seed(4)
    gradients = backpropagate([(a + apply("log", b), Gradient(g, (g,)))])
    assert gradients[a].cleaned() is g
    assert gradients[b].cleaned() is where(g, g / b, 0)


def test_weights_get_outers_and_vectors_totals_if_they_are_wanted():
    step, g = Step((3,), ()), seed(4)
    (x,) = step.leaves
    y = step.linear(x, 4) + step.linear(x, 4, transposed=True) + step.vector(4) + step.vector(4)
    effects = parameter_effects(backpropagate([(y, Gradient(g))]), {0: 10, 1: 11, 2: 12})
    found = {e.blocks[0].array: (e.op, e.args) for e in effects}
    assert found == {10: ("outer", (g, x)), 11: ("outer", (x, g)), 12: ("total", (g,))}


def test_what_follows_from_inputs_and_vectors_is_recomputed():
    step, g = Step((4,), ()), seed(4)
    assert choose_saved([g * tanh(step.leaves[0] + step.vector(4))], {g}) == []


def test_one_product_is_saved_in_place_of_two_values_made_from_it():
    step, g = Step((4,), ()), seed(4)
    product = step.linear(step.leaves[0], 4)
    assert choose_saved([g * tanh(product), g * sigmoid(product)], {g}) == [product]


def test_of_equal_cuts_the_latest_is_taken():
    step, g = Step((4,), ()), seed(4)
    gate = tanh(step.linear(step.leaves[0], 4))
    assert choose_saved([g * gate], {g}) == [gate]


def test_a_row_sum_is_saved_at_its_own_width():
    (x,), g = Step((4,), ()).leaves, seed(4)
    assert choose_saved([g * (x - row_sum(x))], {g}) == [row_sum(x)]
