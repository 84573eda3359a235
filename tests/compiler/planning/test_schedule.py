"""Which section and which stage each node runs in."""

from helpers.graphs import Step, tanh
from rnncells.compiler.ir.graph import Block, node, row_sum, store
from rnncells.compiler.ir.program import SECTIONS
from rnncells.compiler.planning.schedule import schedule


def scheduled(new, *outputs, hoist=True, bare=False):
    """The stages of each section, for a step with one input and one state."""
    effects = [node("next", new.width, [new], [Block(1), Block(2)])]
    effects += [store(y, Block(i)) for i, y in enumerate(outputs, 3)]
    return dict(zip(SECTIONS, schedule(effects, hoist, bare), strict=True))


def ops(stages):
    return [[x.op for x in stage.nodes] for stage in stages]


def elman():
    step = Step((3,), (4,))
    x, h = step.leaves
    return step, tanh(step.linear(h, 4) + step.vector(4) + step.linear(x, 4))


def test_the_bias_the_input_product_and_the_state_product_form_a_chain():
    found = scheduled(elman()[1])
    assert ops(found["once"]) == [["vector"]]
    assert ops(found["before"]) == [["load"], ["dot"]]
    assert ops(found["loop"]) == [["dot"], ["tanh", "next"]]
    early, late = found["before"][1].nodes[0], found["loop"][0].nodes[0]
    assert late.addend is early and early.addend.op == "vector"


def test_a_bare_loop_neither_loads_nor_stores():
    step, new = elman()
    y = new * tanh(step.leaves[1] * step.vector(4))
    gate = tanh(node("load", 4, blocks=[Block(4)]))
    found = scheduled(new * gate, y, bare=True)
    assert ops(found["loop"]) == [["copy"], ["dot"], ["tanh", "mul", "next"]]
    assert {"load", "tanh"} <= {op for stage in ops(found["before"]) for op in stage}
    assert ops(found["after"]) == [["mul", "tanh", "mul", "store"]]


def test_without_hoisting_both_products_are_one_dot_in_the_loop():
    found = scheduled(elman()[1], hoist=False)
    assert not found["before"] and not found["after"]
    assert [x.op for x in found["loop"][1].nodes[0].args] == ["state", "load", "vector"]


def test_a_product_that_the_state_does_not_need_runs_after_the_loop():
    step, new = elman()
    assert ops(scheduled(new, step.linear(new, 2))["after"]) == [["dot"], ["store"]]


def test_only_the_loop_reads_a_state():
    step, new = elman()
    found = scheduled(new, step.linear(step.leaves[1], 2))
    (factor,) = found["after"][0].nodes[0].args
    assert factor.op == "copy" and any(factor in stage.nodes for stage in found["loop"])


def test_products_over_the_same_factor_share_a_stage():
    step = Step((3,), (4,))
    h = step.leaves[1]
    found = scheduled(tanh(step.linear(h, 4)) * step.linear(h, 4))
    assert ops(found["loop"]) == [["dot", "dot"], ["tanh", "mul", "next"]]


def test_a_sum_has_its_own_stage_and_narrow_work_comes_before_its_spread():
    h = Step((3,), (4,)).leaves[1]
    found = scheduled(h * tanh(row_sum(h)))
    assert ops(found["loop"]) == [["sum"], ["tanh"], ["spread", "mul", "next"]]
    assert [stage.kind for stage in found["loop"]] == ["sum", "map", "map"]
