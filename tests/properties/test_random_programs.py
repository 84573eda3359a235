"""Random step graphs, planned and run by the engine, against the graph's own plain loop."""

import math

import pytest
import torch

from helpers.properties import cases
from helpers.random_graphs import Builder, with_gradients
from helpers.support import CPU_TARGETS, assert_close, on_target, threads
from rnncells.backends.walk import Walk
from rnncells.compiler.ir import stored
from rnncells.compiler.planning import plan
from rnncells.runtime import fused


def random_call(rng, graph):
    steps, batch = rng.choice([1, 2, 7, 30]), rng.choice([1, 3, 10, 41])
    reverse = rng.choice([(False,), (True,), (False, True)])
    lengths = torch.randint(steps + 1, (batch,)) if rng.random() < 0.4 else None
    walk = Walk(steps, batch, reverse, rng.random() < 0.3, lengths)
    shapes = [(steps, batch, width) for width in graph.inputs]
    operands = [walk.time_major(torch.randn(shape)) for shape in shapes]
    operands += [torch.randn(len(reverse), batch, width) for width in graph.states]
    operands += [torch.randn(s) / math.sqrt(max(s)) for s in graph.params * len(reverse)]
    return walk, [x.double().requires_grad_(rng.random() < 0.8) for x in operands]


@cases()
def test_random_graphs(rng):
    graph = stored.loads(stored.dumps(Builder(rng).graph()))
    if rng.random() < 0.2:
        graph = plan.with_resets(graph, to_zero=rng.random() < 0.5)
    walk, operands = random_call(rng, graph)
    loop = fused.Loop(graph, walk, "cpu", "cpu")
    fed = [rng.random() < 0.7 for _ in graph.outputs + graph.updates]
    expected = with_gradients(fused.plainly(loop, operands), operands, fed)
    with on_target(rng.choice(["interpreter", *CPU_TARGETS])), threads(rng.choice([1, 2, 3])):
        assert_close(with_gradients(fused.run(loop, operands), operands, fed), expected)
        with torch.no_grad():
            assert_close(fused.run(loop, operands), fused.plainly(loop, operands))


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"version": 2}', "[" * 100_000], ids=len)
def test_text_that_is_no_stored_graph_is_refused(text):
    with pytest.raises(ValueError, match="cannot read the stored step graph"):
        stored.loads(text)
