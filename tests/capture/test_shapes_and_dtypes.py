"""A captured step keeps the shapes, dtypes and storage offsets that its Python code gives."""

import pytest
import torch
from torch import nn

import rnncells
from helpers.sampling import one_in
from helpers.support import assert_close
from helpers.tracing import Counter, gradients, python_loop
from helpers.user_cells import Custom, compare
from rnncells import scan

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


RULES = {
    "counts rows": lambda cell, y, h: y * cell.h2h.bias.expand_as(h).sum(0),
    "gates by einsum": lambda cell, y, h: torch.einsum(
        "bi,gih->bgh", y, cell.h2h.weight.view(2, 6, 3)
    ).flatten(1),
    "gates last": lambda cell, y, h: torch.einsum(
        "igh,bi->bhg", cell.h2h.weight.view(6, 2, 3), y
    ).flatten(1),
    "sized by B": lambda cell, y, h: y + torch.zeros(y.size(0), 6) + 0 * torch.randn(h.shape),
}


@pytest.mark.parametrize("name", RULES)
def test_einsums_and_sizes_read_from_the_batch_fuse(name):
    layer, counter = rnncells.Recurrent(Custom(RULES[name])), Counter()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    with rnncells.use_backend("cpu"):
        for batch in (7, 3, 5):
            compare(layer, layer, batch)
            compare(layer, compiled, batch)
    assert counter.graphs == (3 if name == "counts rows" else 1)


@one_in(2, compiled=True)
@pytest.mark.parametrize("compiled", [False, True])
def test_interleaved_gates(target, compiled):
    linear, u = nn.Linear(4, 3 * 70, device=target), torch.randn(70, 3 * 70, device=target) / 8
    sources = [u.requires_grad_(), *linear.parameters()]

    def step(x, h):
        f, r, new = (linear(x) + h @ u).view(-1, 70, 3).unbind(-1)
        h = torch.lerp(new.tanh(), h, f.sigmoid())
        return h * r.sigmoid(), h

    xs, h = torch.randn(3, 2, 4, device=target), torch.zeros(2, 70, device=target)
    run = torch.compile(scan, fullgraph=True, backend="aot_eager") if compiled else scan
    assert_close(gradients(run(step, xs, h), sources), gradients(python_loop(step, xs, h), sources))


def test_a_float64_step_with_a_number_beyond_float32():
    xs = torch.tensor([[[torch.inf, 1.0]]] * 2, dtype=torch.float64)
    with rnncells.use_backend("cpu"):
        assert torch.equal(scan(lambda x, h: (x.nan_to_num(), h), xs, ())[0], xs.nan_to_num())


def test_an_output_of_length_three_is_not_taken_for_a_batch():
    three = torch.arange(3.0)
    y, _ = scan(lambda x, h: ((three * 1, torch.randn(3)), h + x), torch.ones(6, 5), torch.ones(5))
    assert y[0].tolist() == [[0, 1, 2]] * 6 and y[1].shape == (6, 3)


@pytest.mark.filterwarnings("ignore:this step runs")
def test_a_step_keeps_the_precision_of_its_own_dtypes():
    epoch, xs = torch.full((1,), 1.7e9, dtype=torch.float64), torch.full((2, 3, 1), 1000.25)
    assert scan(lambda x, h: (((epoch + x) - epoch).float(), h), xs, ())[0].unique() == 1000.25
    with torch.autocast("cpu"):
        assert scan(lambda x, h: (x - 1000, h), xs, ())[0].unique() == 0.25


@pytest.mark.parametrize("size", [lambda h: h.shape[0], len], ids=["shape", "len"])
def test_a_state_that_never_meets_the_input_may_be_sized_by_its_batch(size):
    def step(x, h):
        return x * 2, h.view(size(h), 2, 3).flip(1).flatten(1).sin()

    for batch in (4, 2):
        args = torch.randn(3, batch, 1), torch.randn(batch, 6)
        with rnncells.use_backend("cpu"):
            assert_close(scan(step, *args, lengths=[3] * batch), python_loop(step, *args))


@pytest.mark.filterwarnings("ignore:this step runs")
def test_parts_of_a_tensor_that_has_a_storage_offset():
    weight, total, xs = torch.randn(9)[2:].detach(), torch.zeros(9)[2:], torch.randn(3, 4, 2)
    with rnncells.use_backend("cpu"):
        y, _ = scan(lambda x, h: (x * weight[:2].softmax(0), h), xs, ())
    assert_close(y, xs * weight[:2].softmax(0))
    y, _ = scan(lambda x, h: (x * 0 + total[:2].add_(1), h), xs, ())
    assert y[:, 0, 0].tolist() == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize("batch", [3, 6])
@pytest.mark.parametrize(
    "mix",
    [
        lambda h: (g := h.view(3, -1, 4)).sub(g.sum(1, keepdim=True)).view(-1, 4),
        lambda h: h.view(-1, 3, 4).transpose(0, 1).reshape(-1, 4),
    ],
)
def test_a_size_that_equals_the_traces_batch_by_chance(mix, batch):
    def step(x, h):
        h = mix(h + x).tanh()
        return h, h

    xs = torch.randn(4, batch, 4)
    h, expected = xs[0], []
    for x in xs:
        expected.append(h := step(x, h)[0])
    assert_close(scan(step, xs, xs[0])[0], torch.stack(expected))


def test_a_vector_expanded_to_an_empty_batch_gets_a_zero_gradient():
    v, xs = torch.randn(3, requires_grad=True), torch.randn(2, 0, 3)
    ys, _ = scan(lambda x, h: (v.expand(x.shape[0], 3), h + x), xs, xs[0])
    assert ys.shape == xs.shape and not torch.autograd.grad(ys.sum(), v)[0].any()
