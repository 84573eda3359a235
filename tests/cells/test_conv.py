"""The convolutional cells. ``test_golden.py`` compares all nine with MXNet."""

from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map

import rnncells
from helpers.support import MASKS, assert_close, check, evaluate, on_target
from helpers.tracing import check_compiled, gradients, python_loop, unroll

KINDS = [("RNN", {}), ("LSTM", {}), ("GRU", {}), ("GRU", {"reset_after": False, "bias": False})]


def make(rank, kind, *args, **options):
    return getattr(rnncells, f"Conv{rank}D{kind}Cell")(*args, **options)


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_fused_gates_on_every_back_end(target, kind, options):
    cell, x = make(2, kind, 2, 3, 2, (3, 1), **options), torch.randn(2, 2, 2, 4, 3)
    args = (x, tree_map(torch.randn_like, cell.initial_state(x[0])))
    check(cell, args, evaluate(cell, args, call=python_loop), target, call=unroll)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_one_position_is_the_dense_cell(rank, kind, options):
    cell = make(rank, kind, 4, 5, 1, 1, **options)
    dense = getattr(rnncells, f"{kind}Cell")(4, 5, **options)
    dense.load_state_dict({key: value.squeeze() for key, value in cell.state_dict().items()})
    x = torch.randn(3, 4, 4)
    x[1], x[2, 2:] = torch.nan, torch.inf  # the padding
    masks = MASKS | {"resets": torch.tensor(MASKS["resets"]).t()}
    masks |= {"reverse": True, "batch_first": True}
    expected = evaluate(dense, (x,), call=unroll, **masks)
    with on_target("cpu"):
        actual = evaluate(cell, (x.view(*x.shape, *[1] * rank),), call=unroll, **masks)
    assert_close(tree_map(torch.squeeze, actual), expected)


WRAPPERS = {
    "bare": lambda cell: cell,
    "zoneout": lambda cell: rnncells.ZoneoutCell(cell, 0.3, 0.3),
    "variational": lambda cell: rnncells.VariationalDropoutCell(cell, 0.3, 0.3, 0.3),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_inputs_are_convolved_once_and_results_are_contiguous(name):
    cell = WRAPPERS[name](rnncells.Conv2DLSTMCell(2, 3, 3, 3, i2h_pad="same", i2h_dilate=2))
    with on_target("cpu"), mock.patch.object(F, "conv2d", wraps=F.conv2d) as conv:
        results = cell.unroll(torch.randn(5, 2, 2, 4, 6))
    assert [len(call.args[0]) for call in conv.call_args_list] == [10] + [2] * 5
    assert results[0].shape == (5, 2, 3, 4, 6)
    assert all(x.is_contiguous() for x in tree_leaves(results))


def test_masked_inputs_are_what_is_convolved():
    cell, args = WRAPPERS["variational"](make(1, "GRU", 2, 3, 3, 3)), (torch.randn(3, 2, 2, 5),)
    check(cell, args, evaluate(cell, args, call=python_loop), "cpu", call=unroll)


@pytest.mark.parametrize("name", WRAPPERS)
def test_compile_makes_one_graph(name):
    cell = WRAPPERS[name](rnncells.Conv2DLSTMCell(2, 3, 3, 3, i2h_pad=1))
    check_compiled(rnncells.Recurrent(cell), (2, 4, 5), "aot_eager")


@pytest.mark.parametrize("leading", [(0, 2), (2, 0)])
def test_empty_inputs(leading):
    y, (_, c) = rnncells.Conv1DLSTMCell(2, 3, 3, 3).unroll(torch.zeros(*leading, 2, 6))
    assert (y.shape, c.shape) == ((*leading, 3, 4), (leading[1], 3, 4))


def test_autocast():
    cell, x = rnncells.Conv2DLSTMCell(2, 3, 3, 3), torch.randn(3, 2, 2, 4, 5)
    with torch.autocast("cpu"):
        results = cell.unroll(x, lengths=[3, 1])
    assert [h.dtype for h in tree_leaves(results)] == [torch.bfloat16, *[torch.float32] * 2]
    assert_close(results, cell.unroll(x, lengths=[3, 1]), torch.bfloat16)


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"h2h_kernel": (3, 2)}, (), "h2h_kernel must be odd"),
        ({"i2h_kernel": (3, 3, 3)}, (), "i2h_kernel must be an int or 2 of them"),
        ({"i2h_pad": "full"}, (), "i2h_pad must be"),
        ({"i2h_dilate": 0}, (), "i2h_dilate must be at least 1"),
        ({}, (1, 2, 2, 5), r"size \(2, 5\) is too small"),
        ({}, (1, 5, 5, 2), r"\(batch, 2, height, width\), got \(1, 5, 5, 2\)"),
    ],
)
def test_bad_arguments(options, shape, message):
    with pytest.raises(ValueError, match=message):
        make(2, "GRU", 2, 3, **{"i2h_kernel": 3, "h2h_kernel": 3} | options)(torch.zeros(shape))


def test_a_weight_with_any_stride_on_an_axis_of_size_one():
    cell, x = rnncells.Conv1DRNNCell(2, 1, 3, 1).double(), torch.randn(2, 2, 2, 4).double()
    weight = cell.i2h_weight
    expected = gradients(python_loop(cell, x), weight)
    weight.data = x.new_empty_strided((1, 2, 3), (2, 1, 2)).copy_(weight.data)
    assert_close(gradients(cell.unroll(x), weight), expected)
