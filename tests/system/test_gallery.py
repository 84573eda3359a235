"""The gallery's cells, fused on every back end, against their plain loops in float64."""

import pytest
import torch

import rnncells
from examples.gallery import CELLS
from helpers.sampling import one_in
from helpers.support import assert_close, check, evaluate
from helpers.tracing import Counter, gradients, python_loop, unroll

every_cell = pytest.mark.parametrize("kind", CELLS, ids=lambda kind: kind.__name__)


@every_cell
def test_matches_the_plain_loop(target, kind):
    cell, args = kind(5, 18).train(target.type == "cpu"), (torch.randn(3, 2, 5),)
    check(cell, args, evaluate(cell, args, call=python_loop), target, call=unroll)


@one_in(2)
@every_cell
@pytest.mark.parametrize(("hidden", "batch"), [(6, 1), (300, 5)])
def test_float64_with_masks_and_threads(kind, hidden, batch):
    cell, args = kind(5, hidden), (torch.randn(batch, 7, 5),)
    options = {"lengths": [6, 0, 7, 2, 7][:batch], "resets": torch.rand(batch, 7) < 0.2}
    options |= {"reverse": batch == 1, "batch_first": True, "call": unroll}
    with rnncells.use_backend("reference"):
        expected = evaluate(cell, args, **options)
    with rnncells.use_backend("cpu"):
        check(cell, args, expected, "cpu", torch.float64, **options)


@one_in(2)
@every_cell
def test_compiles_to_one_graph(kind):
    torch.compiler.reset()
    counter = Counter()
    layer = rnncells.Recurrent(kind(5, 6).eval())
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for steps, batch in [(4, 3), (9, 2)]:
        x = torch.randn(steps, batch, 5, requires_grad=True)
        with rnncells.use_backend("cpu"):
            actual = gradients(compiled(x), [x, *layer.parameters()])
        assert_close(actual, gradients(python_loop(layer.cell, x), [x, *layer.parameters()]))
    assert counter.graphs == 1
