"""Every n-th column of a value, taken from strided parts of the parameters."""

import pytest
import torch

from helpers.graphs import Step, tanh
from rnncells.compiler.ir import evaluate
from rnncells.compiler.ir.graph import columns, row_sum
from rnncells.compiler.tracing.strided import Part, Strider, part_of


@pytest.mark.parametrize("transposed", [False, True])
def test_strided_columns_have_the_values_of_the_whole(transposed):
    step = Step((3,), ())
    (x,) = step.leaves
    whole = tanh(step.linear(x, 12, transposed) + step.vector(12)) * row_sum(x) + 2
    strider = Strider(step.shapes)
    picked = strider.columns(columns(whole, 1, 12), 1, 3, 4)
    assert strider.parts == [Part(0, -1 if transposed else 0, 2, 3, 4), Part(1, -1, 2, 3, 4)]
    params = [torch.randn(shape) for shape in step.shapes]
    params += [part_of(params[part.param], *part[1:]) for part in strider.parts]
    assert [p.shape for p in params] == strider.shapes
    graph = step.graph((whole, picked), ())
    (expected, actual), _ = evaluate.step(graph, params, [torch.randn(2, 3)], [])
    torch.testing.assert_close(actual, expected[:, 2::3])


def test_a_part_is_made_once():
    step = Step((3,), ())
    bias = step.vector(8)
    strider = Strider(step.shapes)
    assert strider.columns(tanh(bias), 0, 2, 4).args[0] is strider.columns(bias, 0, 2, 4)
    assert len(strider.parts) == 1


def test_an_input_cannot_be_strided():
    step = Step((8,), ())
    y = step.leaves[0] + step.vector(8)
    assert Strider(step.shapes).columns(y, 0, 2, 4) is None
