"""The convolutional cells. ``test_golden.py`` compares all nine with MXNet."""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import rnncells
from helpers.sampling import one_in
from helpers.support import CPU_TARGETS, MASKS, assert_close, check, evaluate, on_target
from helpers.tracing import check_compiled, gradients, python_loop, unroll
from rnncells.runtime import entrance

KINDS = [("RNN", {}), ("LSTM", {}), ("GRU", {}), ("GRU", {"reset_after": False, "bias": False})]


def make(rank, kind, *args, **options):
    return getattr(rnncells, f"Conv{rank}D{kind}Cell")(*args, **options)


@pytest.mark.parametrize("backend", ["reference", "interpreter", *CPU_TARGETS])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_matches_a_python_loop(backend, kind, options):
    cell, x = make(2, kind, 2, 3, 2, (3, 1), **options), torch.randn(2, 2, 2, 4, 3)
    args = (x, tree_map(torch.randn_like, cell.initial_state(x[0])))
    expected = evaluate(cell, args, call=python_loop)
    with on_target(backend) as device:
        check(cell, args, expected, device, call=unroll)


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
def test_a_wrapped_cell_is_one_loop_with_contiguous_results(name):
    cell = WRAPPERS[name](rnncells.Conv2DLSTMCell(2, 3, 3, 3, i2h_pad="same", i2h_dilate=2))
    x = torch.randn(5, 2, 2, 4, 6)
    with on_target("cpu"), mock.patch.object(entrance, "run", wraps=entrance.run) as loop:
        results = cell.unroll(x)
    assert loop.call_count == 1
    assert results[0].shape == (5, 2, 3, 4, 6)
    assert all(x.is_contiguous() for x in tree_leaves(results))


@pytest.mark.parametrize(
    "make_cell",
    [
        lambda: WRAPPERS["variational"](make(1, "GRU", 2, 3, 3, 3)),
        lambda: make(1, "LSTM", 2, 3, 3, 3, activation=lambda x: x.clamp(-0.5, 0.5)),
    ],
    ids=["masked inputs", "an activation with no name"],
)
def test_on_the_engine(make_cell):
    cell, args = make_cell(), (torch.randn(3, 2, 2, 5),)
    expected = evaluate(cell, args, call=python_loop)
    with on_target("cpu") as device:
        check(cell, args, expected, device, call=unroll)


@pytest.mark.parametrize("batch_first", [False, True])
def test_two_directions_are_joined_on_the_channels(batch_first):
    cell = rnncells.BidirectionalCell(make(1, "LSTM", 2, 3, 3, 3), make(1, "LSTM", 2, 3, 3, 3))
    args, options = (torch.randn(3, 3, 2, 5),), {"lengths": [3, 0, 2], "batch_first": batch_first}

    def side_by_side(cell, x, **options):
        left, l_state = cell.l_cell.unroll(x, **options)
        right, r_state = cell.r_cell.unroll(x, reverse=True, **options)
        return torch.cat([left, right], 2), (l_state, r_state)

    with on_target("reference"):
        expected = evaluate(cell, args, call=side_by_side, **options)
    with on_target("cpu") as device:
        check(cell, args, expected, device, call=unroll, **options)


@one_in(2)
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
