"""Cells stepped by a Python loop train on the engine, and autograd treats them as torch's."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rnncells
from helpers.engine_calls import operand_types, step_calls
from helpers.support import CPU_TARGETS, assert_close, evaluate, on_target, tensors, threads
from rnncells.runtime import deferral

STOCK = {
    "lstm": ("LSTMCell", {}),
    "gru": ("GRUCell", {}),
    "tanh": ("RNNCell", {}),
    "relu": ("RNNCell", {"nonlinearity": "relu", "bias": False}),
    "lstm layer": ("LSTM", {"num_layers": 2, "proj_size": 3, "batch_first": True}),
    "gru layer": ("GRU", {}),
}
LIBRARY = {
    "peepholes": lambda: rnncells.LSTMPCell(5, 7, 3, peepholes=True, cell_clip=0.5),
    "layer norm": lambda: rnncells.LSTMCell(5, 7, layer_norm=True),
    "reset before": lambda: rnncells.GRUCell(5, 7, reset_after=False, activation="softsign"),
    "gelu": lambda: rnncells.RNNCell(5, 7, activation="gelu"),
}
few_kinds = pytest.mark.parametrize("kind", ["lstm", "tanh", "gru layer"])


def make(kind, library=rnncells.nn, inputs=5, hidden=7):
    name, options = STOCK[kind]
    torch.manual_seed(0)
    return getattr(library, name)(inputs, hidden, **options)


def step(module, x, state=None):
    """The output and the new state."""
    if isinstance(module, torch.nn.RNNBase):
        axis = int(module.batch_first)
        y, state = module(x.unsqueeze(axis), state)
        return y.squeeze(axis), state
    if isinstance(module, rnncells.Cell):
        return module(x, state)
    state = module(x, state)
    return tensors(state)[0], state


def loop(module, xs, state=None):
    """Each input depends on the last output, as in a decoder."""
    outputs = []
    for x in xs:
        y, state = step(module, x + outputs[-1][..., :1] if outputs else x, state)
        outputs.append(y)
    return torch.stack(outputs), state


def loss_of(module, xs, state=None):
    return sum(y.sin().sum() for y in tensors(loop(module, xs, state)))


def grads(module):
    return [p.grad for p in module.parameters()]


def compare(scenario, kind):
    """Runs ``scenario(module, xs)`` on ours in float32, and on torch's in float64."""
    xs = torch.randn(4, 3, 5)
    expected = scenario(make(kind, torch.nn).double(), xs.double().requires_grad_())
    with step_calls() as taken:
        found = scenario(make(kind), xs.requires_grad_())
    assert any(taken)
    assert [x is None for x in found] == [x is None for x in expected]
    assert_close(found, expected)


@pytest.mark.parametrize("build", CPU_TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", STOCK)
def test_matches_torch(kind, dtype, build):
    xs, theirs = torch.randn(4, 3, 5), make(kind, torch.nn)
    for args in ((xs,), (xs, loop(theirs, xs)[1])):
        with on_target(build), step_calls() as taken, operand_types() as products:
            found = evaluate(make(kind), args, dtype=dtype, call=loop)
        assert_close(found, evaluate(theirs, args, call=loop))
        assert taken == [True] * 8
        assert len(products) == 1


@pytest.mark.parametrize("build", CPU_TARGETS)
@pytest.mark.parametrize(("hidden", "batch"), [(150, 1), (64, 5), (37, 13), (150, 70), (1, 2)])
def test_sizes_that_divide_the_products_otherwise(hidden, batch, build):
    ours, theirs = (make("gru", library, 19, hidden) for library in (rnncells.nn, torch.nn))
    args = (torch.randn(3, batch, 19),)
    with on_target(build), threads(2):
        found = evaluate(ours, args, dtype=torch.float32, call=loop)
    assert_close(found, evaluate(theirs, args, call=loop))


def second_order(module, xs):
    sources = [xs, *module.parameters()]
    first = torch.autograd.grad(loss_of(module, xs), sources, create_graph=True)
    return [*first, *torch.autograd.grad(sum(g.square().mean() for g in first), sources)]


@pytest.mark.parametrize("kind", LIBRARY)
def test_the_librarys_cells_match_the_reference(kind):
    cell, xs = LIBRARY[kind]().double(), torch.randn(3, 2, 5).double().requires_grad_()
    with rnncells.use_backend("reference"):
        expected = evaluate(cell, (xs,), call=loop), second_order(cell, xs)
    with rnncells.use_backend("cpu"), step_calls() as taken:
        assert_close((evaluate(cell, (xs,), call=loop), second_order(cell, xs)), expected)
    assert len(taken) > 6 and all(taken)


def test_an_unroll_of_one_step():
    def unrolls(cell, xs):
        y, state = cell.unroll(xs[:, :1], batch_first=True)
        return y, cell.unroll(xs[:, 1:], state, batch_first=True, reverse=True)

    cell, args = rnncells.LSTMCell(5, 7), (torch.randn(3, 2, 5),)
    with step_calls() as taken:
        found = evaluate(cell, args, call=unrolls)
    with rnncells.use_backend("reference"):
        assert_close(found, evaluate(cell, args, call=unrolls))
    assert taken == [True] * 4


def unbatched(module, xs):
    return torch.autograd.grad(loss_of(module, xs[:, 0]), [xs, *module.parameters()])


def with_columns_apart(module, xs):
    y, _ = step(module, xs[0].t().contiguous().t())
    return torch.autograd.grad(y.sum(), [xs, *module.parameters()])


def with_a_shrinking_batch(module, xs):
    loss, state = 0, None
    for t, x in enumerate(xs[:3]):
        y, state = step(module, x[: 3 - t], state)
        kept = [h[..., : 2 - t, :] for h in tensors(state)]
        loss, state = loss + y.sin().sum(), tuple(kept) if len(kept) == 2 else kept[0]
    return torch.autograd.grad(loss, [xs, *module.parameters()])


def for_some_inputs_only(module, xs):
    loss, (*_, last) = loss_of(module, xs), module.parameters()
    found = [torch.autograd.grad(loss, x, retain_graph=True)[0] for x in (xs, last, xs)]
    loss.backward(inputs=[last], retain_graph=True)
    found += [xs.grad, *copy.deepcopy(grads(module))]
    loss.backward()
    return [*found, xs.grad, *grads(module)]


def with_several_live_graphs(module, xs):
    first, second, unused = (loss_of(module, xs * scale) for scale in (1, 2, 3))
    second.backward(retain_graph=True)
    found = copy.deepcopy(grads(module))
    (first + second + loss_of(module, -xs)).backward()
    return [*found, *grads(module), unused]


def from_a_middle_step(module, xs):
    _, state = loop(module, xs[:2])
    later = loop(module, xs[2:], state)[0]
    tensors(state)[-1].square().sum().backward()
    return [later, xs.grad, *grads(module)]


def with_hooks(module, xs):
    seen = []
    for p in module.parameters():
        p.register_hook(lambda g: seen.append(g.clone()) or 2 * g)
        p.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    loss_of(module, xs).backward()
    return [*sorted(seen, key=lambda g: (g.shape, g.norm().item())), *grads(module)]


def with_frozen_weights(module, xs):
    found, losses = [], []
    for p in module.parameters():  # earlier graphs stay alive
        p.requires_grad_(False)
        module.zero_grad()
        losses.append(loss_of(module, xs))
        losses[-1].backward(retain_graph=True)
        found += [xs.grad.clone(), *grads(module)]
    return found


def with_data_replaced_between_steps(module, xs):
    _, state = loop(module, xs[:2])
    for p in module.parameters():
        p.data = p.data * 0.5
    loss_of(module, xs[2:], state).backward()
    return [xs.grad, *grads(module)]


def with_data_changed_between_steps(module, xs):
    y, state = loop(module, xs[:2])
    for p in module.parameters():
        p.data.mul_(0.5)
    loss = y.sum() + loss_of(module, xs[2:], state)
    loss.backward()
    return [loss, xs.grad, *grads(module)]


def with_a_parameter_replaced_between_steps(module, xs):
    _, state = loop(module, xs[:2])
    name, old = list(module.named_parameters())[1]
    setattr(module, name, torch.nn.Parameter(old.detach()))
    loss_of(module, xs[2:], state).backward()
    return [old.grad, *grads(module)]


def with_swapped_parameters(module, xs):
    old = loss_of(module, xs)
    for p in list(module.parameters())[2:]:  # torch's own graph holds on to the matrices
        torch.utils.swap_tensors(p, torch.nn.Parameter(p.detach()))
    loss_of(module, xs).backward()
    return [old, *grads(module)]


def with_an_old_graph_alive_during_training(module, xs):
    optimizer, old = torch.optim.SGD(module.parameters(), 0.01), loss_of(module, xs)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(module, xs).backward()
        optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        old.backward()
    return list(module.parameters())


def with_an_update_that_a_lone_step_does_not_read(module, xs):
    y, _ = step(module, xs[0].detach())
    with torch.no_grad():
        for p in module.parameters():
            p.mul_(0.5)
    y.sin().sum().backward()
    return grads(module)


def with_computed_weights(module, xs):
    """As in meta-learning. The weights then change in place, and so get a new history."""
    weights = {name: 2 * p for name, p in module.named_parameters()}
    x = xs[:1] if isinstance(module, torch.nn.RNNBase) else xs[0]
    unused = torch.func.functional_call(module, weights, x)
    for weight in weights.values():
        weight.mul_(0.25)
    tensors(torch.func.functional_call(module, weights, x))[0].sin().sum().backward()
    return [*tensors(unused), *grads(module)]


def after_a_failed_pass(module, xs):
    y, state = step(module, xs[0])
    loss, handle = loss_of(module, xs[1:], state), y.register_hook(lambda g: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (loss + y.sum()).backward(retain_graph=True)
    handle.remove()
    module.zero_grad()
    loss.backward()
    return grads(module)


def with_a_reentrant_checkpoint(module, xs):
    y, _ = loop(module, xs[:2])
    y = checkpoint(lambda x: loop(module, x)[0], y[..., :5], use_reentrant=True)
    loss_of(module, y[..., :5]).backward()
    return [xs.grad, *grads(module)]


def with_a_checkpoint(module, xs):
    _, state = loop(module, xs[:1])
    _, state = checkpoint(loop, module, xs[1:3], state, use_reentrant=False)
    loss_of(module, xs[3:], state).backward()
    return [xs.grad, *grads(module)]


def with_a_gradient_penalty(module, xs):
    (slope,) = torch.autograd.grad(loss_of(module, xs), xs, create_graph=True)
    slope.square().sum().backward()
    return [slope, xs.grad, *grads(module)]


def third_order(module, xs):
    loss, sources = loss_of(module, xs[:2]), [xs, *module.parameters()]
    for _ in range(3):
        found = torch.autograd.grad(loss, sources, create_graph=True)
        loss = sum(g.square().mean() for g in found)
    return found


def with_batched_gradients(module, xs):
    y, sources = loop(module, xs)[0][-1, 0], [xs, *module.parameters()]
    seeds = torch.eye(len(y), dtype=y.dtype)
    first = torch.autograd.grad(y, sources, seeds, is_grads_batched=True, create_graph=True)
    mapped = torch.vmap(lambda g: torch.autograd.grad(y, sources, g, retain_graph=True))(seeds)
    return [*first, *mapped, *torch.autograd.grad(sum(g.square().sum() for g in first), sources)]


def after_inference_mode_with_gradients_enabled(module, xs):
    with torch.inference_mode(), torch.enable_grad():
        y, _ = step(module, xs[0])
    loss_of(module, xs).backward()
    return [y.clone(), *grads(module)]


def with_updates_during_the_backward_pass(module, xs):
    for p in module.parameters():
        p.register_post_accumulate_grad_hook(lambda p: torch.optim.SGD([p], 0.01).step())
    for _ in range(2):
        loss_of(module, xs).backward()
    return [xs.grad, *module.parameters()]


def in_threads(module, xs):
    barrier = threading.Barrier(3)

    def gradients(scale):
        barrier.wait()
        return torch.autograd.grad(loss_of(module, scale * xs), module.parameters())

    shared = loss_of(module, xs)

    def of_shared(_):
        return torch.autograd.grad(shared, module.parameters(), retain_graph=True)

    with ThreadPoolExecutor(3) as pool:
        return tensors([*pool.map(gradients, (1, 2, 3)), *pool.map(of_shared, range(6))])


SCENARIOS = [
    with_columns_apart,
    with_a_shrinking_batch,
    for_some_inputs_only,
    with_several_live_graphs,
    from_a_middle_step,
    with_hooks,
    with_frozen_weights,
    with_data_replaced_between_steps,
    with_data_changed_between_steps,
    with_a_parameter_replaced_between_steps,
    with_an_old_graph_alive_during_training,
    with_an_update_that_a_lone_step_does_not_read,
    with_computed_weights,
    after_a_failed_pass,
    with_a_reentrant_checkpoint,
    with_a_checkpoint,
    with_a_gradient_penalty,
    second_order,
    third_order,
    with_batched_gradients,
    after_inference_mode_with_gradients_enabled,
    with_updates_during_the_backward_pass,
    in_threads,
    unbatched,
]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@few_kinds
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_autograd_behaves_as_with_torch(scenario, kind):
    compare(scenario, kind)


@pytest.mark.filterwarnings("ignore")
def test_compiled_autograd():
    def scenario(module, xs):
        loss = loss_of(module, xs[:2])
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        return [xs.grad, *grads(module)]

    compare(scenario, "gru")


def test_swapped_parameters():
    compare(with_swapped_parameters, "gru")


@pytest.mark.parametrize("scenario", [second_order, with_batched_gradients])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_higher_derivatives_of_several_levels(scenario):
    compare(scenario, "lstm layer")


def test_a_weight_that_no_gradient_reaches_gets_none():
    cell = LIBRARY["peepholes"]()
    cell(torch.randn(2, 5))[1].c.sum().backward()
    assert [name for name, p in cell.named_parameters() if p.grad is None] == ["h2r_weight"]


@pytest.mark.parametrize("library", [rnncells, rnncells.nn])
def test_a_tall_step_of_a_wide_cell_is_left_to_torch(library):
    cell = library.RNNCell(256, 256)
    with step_calls() as taken:
        cell(torch.randn(256, 256)), cell(torch.randn(255, 256))
    assert taken == [True]


def test_a_long_loop_multiplies_in_parts():
    with mock.patch.object(deferral, "MOST_ROWS", 5), operand_types() as products:
        compare(with_several_live_graphs, "lstm")
    assert len(products) == 8


@few_kinds
def test_inputs_and_results_may_change_after_a_step(kind):
    module, x = make(kind), torch.randn(3, 5, requires_grad=True)
    sources, found = [x, *module.parameters()], []
    for overwrites in (False, True):
        given = x.clone()
        y, state = step(module, given)
        loss = y.sum() + step(module, given, state)[0].sum()
        for tensor in (given, y, *tensors(state)) if overwrites else ():
            tensor.detach().fill_(torch.nan)
        found.append(torch.autograd.grad(loss, sources))
    assert all(map(torch.equal, *found))


def test_a_second_backward_pass_raises():
    loss = loss_of(make("lstm"), torch.randn(2, 3, 5))
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_weight_with_no_storage_raises():
    cell = make("gru")
    loss = loss_of(cell, torch.randn(2, 3, 5))
    cell.weight_hh.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no storage"):
        loss.backward()


@pytest.mark.parametrize(
    "state",
    [(None, None), (torch.zeros(3, 7), None), torch.zeros(3, 7), (torch.zeros(3, 7),) * 3, ()],
)
def test_a_wrong_state_raises_as_in_torch(state):
    with pytest.raises((AttributeError, RuntimeError, TypeError, ValueError)) as expected:
        make("lstm", torch.nn)(torch.zeros(3, 5), state)
    with pytest.raises(expected.type):
        make("lstm")(torch.zeros(3, 5), state)


def test_weights_get_their_gradients_before_earlier_work_runs():
    """FSDP counts on it. An older graph has made the node that computes them."""
    cell, x, seen = make("gru"), torch.randn(3, 5, requires_grad=True), []
    older, given = cell(x), x * 2
    given.register_hook(lambda g: seen.append(cell.weight_hh.grad is not None))
    cell(given, older.detach()).sum().backward()
    assert seen == [True]


@pytest.mark.parametrize("ending", ["no backward", "backward", "inputs only", "failure"])
def test_nothing_outlives_its_graph(ending):
    def count():
        return sum(type(x) in (deferral.Shared, deferral.Pile) for x in gc.get_objects())

    cell, xs = make("lstm"), torch.randn(3, 2, 5, requires_grad=True)
    gc.collect(), gc.disable()
    try:
        before, (y, state) = count(), step(cell, xs[0])
        loss = loss_of(cell, xs[1:], state)
        assert count() == before + 1
        if ending == "backward":
            loss.backward()
            assert count() == before
        elif ending == "inputs only":
            torch.autograd.grad(loss, xs, create_graph=True)
        elif ending == "failure":
            y.register_hook(lambda g: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                torch.autograd.grad(loss, cell.weight_hh, create_graph=True)
        weight = weakref.ref(cell.weight_hh)
        del cell, y, state, loss
        assert count() == before and weight() is None
    finally:
        gc.enable()
