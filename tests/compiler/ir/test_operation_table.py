"""The rows of the table agree with each other, with autograd, and with the back ends' lists."""

import re
import typing
from pathlib import Path

import pytest
import torch

from helpers.graphs import Step
from rnncells.backends import cpu
from rnncells.backends.cpu.lower import WITHOUT_INSTRUCTION
from rnncells.backends.cuda import source as cuda
from rnncells.backends.gpu.printing import WITHOUT_SPELLING
from rnncells.backends.triton import printer as triton
from rnncells.compiler.ir import evaluate
from rnncells.compiler.ir.graph import Block, node
from rnncells.compiler.ir.nests import Nest
from rnncells.compiler.ir.operations import ELEMENTWISE, OPERATIONS, Trait, whole_row_args


def rows_with(trait):
    return {name for name, row in OPERATIONS.items() if trait in row.traits}


IN_FLAT_PROGRAMS = OPERATIONS.keys() - rows_with("graph_only") - rows_with("shaped")
# The gradient of a custom node is by design not that of its value.
DIFFERENTIABLE = [name for name, row in OPERATIONS.items() if row.derivative and name != "custom"]
# The widths of the arguments and of the result, and the nests.
NESTED = {
    "view": ((6,), 12, [Nest.reading([2, 2, 3], [0, -1, 2], 1)]),
    "scatter": ((6, 2), 7, [Nest.over([2, 3], [1, 1], [3, 1]), Nest.over([2], [3], [1])]),
    "largest": ((6,), 3, [Nest.over([2, 3], [0, 1], [3, 1])]),
    "contract": ((6, 3), 4, [Nest.over([4, 3], [1, 0], [1, 1], [0, 1])]),
    "gather": ((6, 2), 4, [Nest.over([3, 2, 2], [0, 2, 1], [2, 0, 1], [0, 1, 0])]),
    "deposit": ((4, 2), 6, [Nest.over([3, 2, 2], [2, 0, 1], [0, 2, 1], [0, 1, 0])]),
}


def test_every_trait_is_declared_and_used():
    used = {trait for row in OPERATIONS.values() for trait in row.traits}
    assert used == set(typing.get_args(Trait))


def test_all_but_the_rows_whose_value_is_given_have_a_meaning():
    given = rows_with("array") | {"incoming"}
    assert {name for name, row in OPERATIONS.items() if not row.meaning} == given


def test_the_engine_takes_every_row():
    fused = ["mul_add"]  # it stands for two rows
    taken = [*cpu.engine().operations().split(), *WITHOUT_INSTRUCTION]
    assert sorted(taken) == sorted([*IN_FLAT_PROGRAMS, *fused])


@pytest.mark.parametrize("backend", [triton, cuda], ids=["triton", "cuda"])
def test_a_gpu_back_end_takes_every_row(backend):
    assert sorted([*backend.SPELLINGS, *WITHOUT_SPELLING]) == sorted(IN_FLAT_PROGRAMS)


def test_the_cuda_header_defines_the_functions_that_are_spelled():
    header = (Path(cuda.__file__).parents[2] / "csrc" / "cuda" / "values.cuh").read_text()
    defined = re.findall(r"^(?:UNARY\(|BINARY\(|DEVICE Pair )(\w+)", header, re.MULTILINE)
    called = {name for text in cuda.SPELLINGS.values() for name in re.findall(r"(\w+)\(", text)}
    assert "erf" in called and called <= set(defined)


def example(op):
    """A node of this kind whose arguments are the inputs of a step."""
    if op in NESTED:
        widths, width, nests = NESTED[op]
        step = Step(widths, ())
        return step, node(op, width, step.leaves, nests=nests)
    widths = {"dot": (3,), "sum": (3,), "spread": (1,)}.get(op, (4,) * OPERATIONS[op].arity)
    step = Step(widths, ())
    if op == "dot":
        return step, step.linear(step.leaves[0], 4)
    return step, node(op, 1 if op == "sum" else 4, step.leaves)


def derived(op, gradient, fill):
    """The row's gradients for the arguments, and autograd's through the row's meaning."""
    step, y = example(op)
    g = node("load", y.width, blocks=[Block(len(y.args))])
    params = [torch.randn(shape, dtype=torch.float64) for shape in step.shapes]
    *args, upstream = [fill(2, x.width).double() for x in (*y.args, g)]
    args, upstream = [x.requires_grad_() for x in args], upstream.fill_(gradient)
    found = OPERATIONS[op].derivative(g, y, *y.args)
    graph = step.graph((y, *filter(None, found)), ())
    (value, *actual), _ = evaluate.step(graph, params, [*args, upstream], [])
    sources = [x for x, gradient in zip(args, found, strict=True) if gradient]
    return actual, torch.autograd.grad(value, sources, upstream)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_a_derivative_is_that_of_the_meaning(op):
    torch.manual_seed(0)
    torch.testing.assert_close(*derived(op, 0.7, lambda *shape: torch.rand(shape) + 0.5))


@pytest.mark.parametrize("op", sorted(rows_with("keeps_zeros")))
def test_a_row_that_keeps_zeros_does_so_at_nan(op):
    actual, _ = derived(op, 0, lambda *shape: torch.full(shape, torch.nan))
    assert actual and not any(g.any() for g in actual)


@pytest.mark.parametrize("op", sorted(rows_with("bounded") | rows_with("truth")))
def test_bounded_rows_and_truth_values_are_in_range(op):
    x = torch.tensor([-torch.inf, -1e30, -2, 0, 0.5, 1e30, torch.inf])
    y = ELEMENTWISE[op].meaning(*[x[:, None], x][: ELEMENTWISE[op].arity])
    assert y.abs().max() == 1
    assert op in rows_with("bounded") or y.unique().tolist() == [0, 1]


def test_a_dots_addend_is_not_read_as_a_whole_row():
    x, h = Step((3,), (4,)).leaves
    assert whole_row_args(node("dot", 4, [x, h], [Block(0)])) == (x,)
    assert whole_row_args(node("outer", 4, [x, h], [Block(0)])) == (x, h)
    assert whole_row_args(h + h) == ()
