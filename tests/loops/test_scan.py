"""``scan`` against Python loops."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import rnncells
from helpers.support import assert_close
from helpers.tracing import Counter, gradients
from rnncells import scan


def loop(step, inputs, state, reverse=False):
    outputs = []
    order = range(len(tree_leaves(inputs)[0]))
    for t in order[:: -1 if reverse else 1]:
        y, state = step(tree_map(lambda x, t=t: x[t], inputs), state)
        outputs.append(y)
    return tree_map(lambda *ys: torch.stack(ys[:: -1 if reverse else 1]), *outputs), state


def leaf(*shape, device="cpu"):
    return torch.randn(shape, device=device, requires_grad=True)


def test_closed_over_tensors_and_modules_get_gradients(target):
    linear = torch.nn.Linear(5, 5, device=target)
    xs, h, context, gain = (leaf(*s, device=target) for s in [(4, 3, 5), (3, 5), (3, 5), ()])

    def step(x, h):
        h = torch.tanh(linear(h) + x * gain + linear(context))
        return {"h": h, "sum": h.sum(1)}, h

    sources = [xs, h, context, gain, *linear.parameters()]
    assert_close(gradients(scan(step, xs, h), sources), gradients(loop(step, xs, h), sources))


@pytest.mark.parametrize("width", [5, 4])  # at 4, a context is at times shaped like the weight
def test_a_closed_over_batch_may_change_at_no_cost(width):
    weight, counts, graphs = leaf(width, width), torch._dynamo.utils.counters["stats"], []
    for batch in (4, 3, 3, 4, 7, 9):
        xs, h, context = leaf(3, batch, width), leaf(batch, width), leaf(batch, width)

        def step(x, h, context=context):
            return h, torch.tanh(h @ weight + x + context)

        with rnncells.use_backend("cpu"):
            actual = gradients(scan(step, xs, h), [context, weight])
        assert_close(actual, gradients(loop(step, xs, h), [context, weight]))
        graphs.append(counts["unique_graphs"])
    assert len(set(graphs[1:])) == 1


def test_discounted_returns_over_parallel_inputs(target):
    def step(inputs, future):
        reward, done = inputs
        future = reward + 0.9 * torch.where(done, 0, future)
        return future, future

    inputs = [leaf(6, 3, device=target), torch.rand(6, 3, device=target) < 0.3]
    start = torch.zeros(3, device=target)
    actual, expected = (f(step, inputs, start, reverse=True) for f in (scan, loop))
    assert_close(gradients(actual, inputs[:1]), gradients(expected, inputs[:1]))


@pytest.mark.parametrize("inputs", [3, 4])
def test_no_batch_axis(inputs):
    w, u, xs, h = leaf(4, inputs), leaf(4, 4), leaf(5, inputs), leaf(4)

    def step(x, h):
        h = torch.tanh(w @ x + u @ h)
        return h.sum(), h

    with rnncells.use_backend("cpu"):
        actual = gradients(scan(step, xs, h), [w, u, xs, h])
        masked, _ = scan(step, xs, h, lengths=2)
    assert_close(actual, gradients(loop(step, xs, h), [w, u, xs, h]))
    assert_close(masked, actual[0][0] * torch.tensor([1, 1, 0, 0, 0]))


def test_no_inputs_no_output_and_no_state():
    with rnncells.use_backend("cpu"):
        powers, last = scan(lambda _, h: (h, h * 2), None, torch.ones(2, 1), steps=3)
        nothing, total = scan(lambda x, h: ((), h + x), torch.arange(4.0), 0.5)
        squares, none = scan(lambda x, h: (x * x, ()), torch.arange(3.0), ())
    assert powers[:, 0, 0].tolist() == [1, 2, 4] and last.tolist() == [[8], [8]]
    assert nothing == () == none
    assert total.item() == 6.5 and squares.tolist() == [0, 1, 4]


def test_mixed_dtypes():
    def step(x, state):
        count, best = state
        return (x["id"] + count, x["score"] > best), (count + 1, best.maximum(x["score"]))

    inputs = {"id": torch.tensor([5, 7, 9]), "score": torch.tensor([1.0, 0.5, 2.0]).double()}
    with rnncells.use_backend("cpu"):
        (ids, records), (count, best) = scan(step, inputs, (0, torch.tensor(0.0).double()))
    assert (ids.tolist(), records.tolist()) == ([5, 8, 11], [True, False, True])
    assert (count.item(), best.item(), ids.dtype) == (3, 2.0, torch.int64)


@pytest.mark.filterwarnings("ignore:this step runs")
def test_nested():
    xs, h, w = leaf(3, 4, 2, 5), leaf(2, 5), leaf(5, 5)

    def run(driver):
        def outer(chunk, h):
            return driver(lambda x, g: (g * h, torch.tanh(g @ w + x)), chunk, h)

        return gradients(driver(outer, xs, h), [xs, h, w])

    assert_close(run(scan), run(loop))


def test_resets_restore_the_given_state(target):
    xs, start = torch.ones(2, 4, 1, device=target), leaf(2, 1, device=target)
    masks = {"lengths": [4, 3], "resets": [[0, 0, 1, 0], [0, 1, 0, 1]], "batch_first": True}
    ys, last = scan(lambda x, h: (h + x, h + x), xs, start, **masks)
    added = torch.tensor([[1.0, 2, 1, 2], [1, 1, 2, 0]], device=target)
    assert_close((ys[..., 0], last), ((added + start) * (added > 0), start + 2))
    assert torch.autograd.grad(ys.sum(), start)[0].tolist() == [[4], [3]]


def test_one_compiled_graph():
    weight, counter = leaf(5, 5), Counter()

    def model(xs, context, driver=scan):
        return driver(lambda x, h: (h, torch.tanh(h @ weight + x + context)), xs, context)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for steps, batch in [(4, 3), (7, 2)]:
        args = leaf(steps, batch, 5), leaf(batch, 5)
        with rnncells.use_backend("cpu"):
            actual = gradients(compiled(*args), [*args, weight])
        assert_close(actual, gradients(model(*args, loop), [*args, weight]))
    assert counter.graphs == 1


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((None, torch.ones(2)), {}, ValueError, "steps must be given"),
        ((None, torch.ones(2)), {"steps": -1}, ValueError, "at least 0, got -1"),
        (([torch.ones(2), torch.ones(3)], ()), {}, ValueError, r"number of steps, got \[2, 3\]"),
        (([1.0, 2.0], ()), {}, TypeError, "inputs must be tensors, got a float"),
        ((torch.ones(3), None), {}, TypeError, "state must hold tensors"),
        ((torch.ones(3, 2), torch.ones(4)), {"lengths": [1, 2]}, ValueError, "share a batch axis"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        scan(lambda x, h: (x, h), *args, **options)


@pytest.mark.filterwarnings("ignore:this step runs")
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, h: x + h, r"must return \(output, state\), got a Tensor"),
        (lambda x, h: (x, (h, h)), "the state that the step returns must be a tensor"),
        (lambda x, h: (None, h), "must return tensors, got a NoneType"),
    ],
)
def test_bad_steps(step, message):
    with pytest.raises(TypeError, match=message):
        scan(step, torch.ones(3, 2, 2), torch.ones(2, 2))
