"""The graphs that the tracer records for small steps, and what it refuses."""

import pytest
import torch
from torch.nn import functional as F

from helpers.graphs import Step, tanh
from rnncells.compiler.ir.graph import Unfusable, apply, columns, row_sum
from rnncells.compiler.tracing.draws import Draw
from rnncells.compiler.tracing.trace import BATCH, Options, matrix_shape, record

X, H = Step((4,), (4,)).leaves


def traced(function, *shapes, **options):
    """``function(x, h, *params)`` gives the output. The state stands still."""
    rows = [((BATCH, 4), torch.float32)]
    return record(
        lambda params, xs, hs: ([function(*xs, *hs, *params)], hs),
        [(shape, torch.float32) for shape in shapes],
        rows,
        rows,
        **options,
    )


def output(function, *shapes):
    return traced(function, *shapes).graph.outputs[0]


def test_a_linear_layer_is_a_dot_and_a_vector():
    step = Step((4,), (4,))
    expected = tanh(step.linear(X, 5) + step.vector(5))
    assert output(lambda x, h, w, b: F.linear(x, w, b).tanh(), (5, 4), (5,)) is expected


def test_a_weight_on_the_left_gives_the_same_dot():
    assert output(lambda x, h, w: (w @ x.t()).t(), (5, 4)) is Step((4,), ()).linear(X, 5)


def test_views_leave_no_node_but_keep_the_outputs_shape():
    found = traced(lambda x, h: x.view(-1, 2, 2).clone())
    assert found.graph.outputs == (X,) and found.output_shapes == ((2, 2),)


def test_chunks_and_sums():
    assert output(lambda x, h: x.chunk(2, 1)[1]) is columns(X, 2, 4)
    assert output(lambda x, h: x * h.sum(1, keepdim=True)) is X * row_sum(H)


def test_a_change_in_place_shows_through_an_earlier_view():
    def step(x, h):
        y = x + h
        view = y.view(-1, 2, 2)
        y.tanh_()
        return view

    assert output(step) is tanh(X + H)


def test_detach_and_no_grad_stop_the_gradient():
    assert output(lambda x, h: x.detach()) is apply("copy", X)
    assert output(torch.no_grad()(lambda x, h: x + h)) is apply("copy", X + H)


def test_random_numbers_become_an_input_and_leave_the_seed_alone():
    before = torch.get_rng_state()
    found = traced(lambda x, h: torch.randn_like(x) * h)
    _, noise, h = Step((4, 4), (4,)).leaves
    assert found.draws == (Draw("normal_", (), (4,)),) and found.graph.outputs == (noise * h,)
    assert torch.equal(torch.get_rng_state(), before)


def test_interleaved_gates_ask_for_parts_of_the_weight():
    found = traced(lambda x, h, w: F.linear(x, w)[:, 1::2], (8, 4), options=Options())
    assert found.parts == ((0, 0, 1, 2, 4),) and found.graph.params == ((8, 4), (4, 4))


def test_a_parameter_has_one_or_two_axes():
    assert [matrix_shape(s) for s in [(), (3,), (2, 3, 4)]] == [(1,), (3,), (6, 4)]


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x, h: torch.special.i0e(x), "it calls aten.special_i0e"),
        (lambda x, h: x.add_(1), "does not own"),
        (lambda x, h: x - x[0], "rows of the batch"),
        (lambda x, h: x - x.sum(0), "rows of the batch"),
        (lambda x, h: x.half().float(), "converts to torch.float16"),
    ],
)
def test_what_a_graph_cannot_express_is_refused_with_the_reason(step, reason):
    with pytest.raises(Unfusable, match=reason):
        traced(step)
