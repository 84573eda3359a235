"""The rest of PyTorch in eager mode: transforms, checkpoints, autocast, and forms of weights."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import func, nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import rnncells
from bench import floor_loops
from helpers.exported import Gated
from helpers.support import assert_close, twins
from helpers.tracing import gradients, python_loop
from rnncells.cells.gated import GatedCell

MASKS = {"lengths": [5, 2, 4], "resets": torch.eye(5, 3)}
MODULES = {
    "layer": lambda **options: rnncells.LSTM(4, 6, 2, bidirectional=True, **options),
    "cell": lambda: rnncells.Recurrent(rnncells.GRUCell(4, 6, layer_norm=True)),
    "user's": lambda: rnncells.Recurrent(Gated()),
}


class Looped(rnncells.Recurrent):
    """The oracle for a cell: a Python loop."""

    def forward(self, x):
        return python_loop(self.cell, x)


@pytest.fixture(params=MODULES)
def module(request):
    return MODULES[request.param]()


@pytest.fixture
def x():
    return torch.randn(5, 3, 4)


def oracle_of(module):
    module = copy.deepcopy(module)
    return Looped(module.cell) if hasattr(module, "cell") else rnncells.revert(module)


def trained(module, x, call=None, **masks):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    return gradients((call or module)(x, **masks), [x, *module.parameters()])


def test_per_sample_gradients(module, x):
    def loss(params, x, length):
        y, _ = func.functional_call(module, params, x[:, None], {"lengths": length[None]})
        return y.sin().sum()

    found = func.vmap(func.grad(loss), (None, 1, 0))(
        dict(module.named_parameters()), x, torch.tensor([4, 3, 2])
    )
    oracle = oracle_of(module)
    for row in range(3):
        y, _ = oracle(x[: 4 - row, row, None])
        expected = torch.autograd.grad(y.sin().sum(), list(oracle.parameters()))
        assert_close([g[row] for g in found.values()], expected)


def test_vmap_over_an_ensemble(module, x):
    members = [module, copy.deepcopy(module)]
    for param in members[1].parameters():
        param.data.mul_(0.5)
    params, _ = func.stack_module_state(members)
    found = func.vmap(lambda params: func.functional_call(module, params, x, MASKS)[0])(params)
    assert_close(list(found), [member(x, **MASKS)[0] for member in members])


def test_jvp(module, x):
    module, x = module.double(), x.double()
    oracle = oracle_of(module)
    expected = torch.autograd.functional.jvp(lambda x: oracle(x)[0], x, x.cos())
    assert_close(func.jvp(lambda x: module(x)[0], (x,), (x.cos(),)), expected)


def test_gradient_penalty(module, x):
    def penalized(module):
        y, _ = module(given := x.double().requires_grad_())
        (slope,) = torch.autograd.grad(y.sin().sum(), given, create_graph=True)
        return torch.autograd.grad((slope.norm() - 1).square(), list(module.parameters()))

    assert_close(penalized(module.double()), penalized(oracle_of(module)))


def test_backward_in_eval_mode(x):
    ours, theirs = (layer.eval() for layer in twins("lstm", 4, 6, 2, dropout=0.5))
    assert_close(trained(ours, x), trained(theirs, x))


def checkpointed(module, x, reentrant, call=None):
    """The output, and a function that gives the gradients."""
    module.zero_grad()
    torch.manual_seed(1)
    x, call = x.detach().requires_grad_(), call or (lambda x: module(x, **MASKS)[0])
    y = call(x) if reentrant is None else checkpoint(call, x, use_reentrant=reentrant)

    def backward():
        y.sin().sum().backward()
        return y, x.grad, [p.grad for p in module.parameters()]

    return backward


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backend", ["auto", "cpu"])
@pytest.mark.parametrize("kind", ["layer", "cell"])
def test_checkpointing_with_dropout_and_backward_in_another_thread(kind, backend, reentrant, x):
    module = MODULES["layer"](dropout=0.5)
    if kind == "cell":
        cell = rnncells.VariationalDropoutCell(Gated(), 0.3, 0.3)
        module = rnncells.Recurrent(rnncells.ZoneoutCell(cell, zoneout_states=0.2))
    expected = checkpointed(module, x, None)()
    with rnncells.use_backend(backend):
        backward = checkpointed(module, x, reentrant)
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(backward).result(), expected)


@pytest.mark.parametrize("names", [("reference", "auto"), ("auto", "reference")], ids="-".join)
def test_a_recomputation_runs_where_forward_ran(module, x, names):
    def call(x):
        with rnncells.use_backend(names[1]):
            inner = module(x, **MASKS)[0]
        return inner * module(x)[0]

    with rnncells.use_backend(names[0]):
        backward = checkpointed(module, x, False, call)
    with rnncells.use_backend(names[1]):
        actual = backward()
    assert_close(actual, checkpointed(module, x, None, call)())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("half_input", [False, True])
def test_autocast(module, dtype, half_input, x):
    x = x.to(dtype) if half_input else x
    results, grads = trained(module, x, torch.autocast("cpu", dtype)(module), **MASKS)
    y, *states = torch.utils._pytree.tree_leaves(results)
    if isinstance(getattr(module, "cell", module), rnncells.LSTM | rnncells.GRU | GatedCell):
        assert y.dtype == dtype and {h.dtype for h in states} == {torch.float32}
    else:
        with torch.autocast("cpu", dtype):
            looped = torch.utils._pytree.tree_leaves(python_loop(module.cell, x))
        assert [h.dtype for h in (y, *states)] == [h.dtype for h in looped]
    assert {g.dtype for g in grads[1:]} == {torch.float32}
    assert_close((results, grads), trained(module, x.float(), **MASKS), dtype)


def test_one_step_on_a_half_input():
    cell, x = rnncells.LSTMCell(4, 6), torch.randn(3, 4).bfloat16()
    with torch.autocast("cpu"):
        y, _ = cell(x)
    assert y.dtype == torch.bfloat16
    assert_close(y, cell(x.float())[0])


def normalize(owner, name):
    parametrizations.weight_norm(owner, name)


def normalize_by_hook(owner, name):
    nn.utils.weight_norm(owner, name)


def thin_out(owner, name):
    prune.l1_unstructured(owner, name, 0.5)


def drop_weights(owner, name):
    """As AWD-LSTM does."""
    owner.register_parameter("raw", getattr(owner, name))
    delattr(owner, name)
    generator = torch.Generator().manual_seed(3)

    def assign(module, args):
        setattr(
            module, name, module.raw * (torch.rand(module.raw.shape, generator=generator) < 0.5)
        )

    owner.register_forward_pre_hook(assign)


def scale_by_hooks(owner, name):
    owner.register_forward_pre_hook(lambda module, args: (2 * args[0], *args[1:]))
    owner.register_forward_hook(lambda module, args, results: (results[0] / 3, results[1]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["layer", "cell"])
@pytest.mark.parametrize(
    "change", [normalize, normalize_by_hook, thin_out, drop_weights, scale_by_hooks]
)
def test_other_ways_to_hold_a_weight(change, kind, x):
    ours = MODULES[kind]()
    modules = ours, oracle_of(ours)
    for module in modules:
        change(*((module, "weight_hh_l1") if kind == "layer" else (module.cell, "h2h_weight")))
    for _ in range(2):
        results = [trained(module, x) for module in modules]
        assert_close(*results)
        for module, (_, grads) in zip(modules, results, strict=True):
            for param, grad in zip(module.parameters(), grads[1:], strict=True):
                param.data.sub_(0.01 * grad)
    with torch.no_grad():
        assert_close(*(module(x) for module in modules))


@pytest.mark.parametrize("kind", ["layer", "cell"])
def test_a_weight_is_computed_once_per_call(kind, x):
    module, calls = MODULES[kind](), []
    owner, name = (module, "weight_hh_l1") if kind == "layer" else (module.cell, "h2h_weight")
    normalize(owner, name)
    owner.parametrizations[name].register_forward_hook(lambda *_: calls.append(None))
    module(x)
    with torch.no_grad():
        module(x)
    assert len(calls) == 2


def saved_whole(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", ["layer", "cell"])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_whole, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_a_copy_of_a_used_module_has_weights_of_its_own(duplicate, kind, x):
    module = MODULES[kind]()
    expected = trained(module, x, **MASKS)
    twin = duplicate(module)
    for param in module.parameters():
        param.data.zero_()
    assert_close(trained(twin, x, **MASKS), expected)


def test_safetensors_fill_a_module_from_the_meta_device(module, x):
    data = safetensors.torch.save(module.state_dict())
    empty = copy.deepcopy(module).to("meta")
    results, grads = trained(empty, x.to("meta"), **MASKS)
    expected = trained(module, x, **MASKS)
    shapes = lambda tree: torch.utils._pytree.tree_map(lambda y: y.shape, tree)  # noqa: E731
    assert results[0].is_meta
    assert shapes((results, grads)) == shapes(expected)
    assigned = copy.deepcopy(empty)
    assigned.load_state_dict(safetensors.torch.load(data), assign=True)
    empty.to_empty(device="cpu").load_state_dict(safetensors.torch.load(data))
    for filled in (assigned, empty):
        assert_close(trained(filled, x, **MASKS), expected)


def test_threads_share_a_module_and_get_the_same_bits(module, x):
    expected = trained(module, x, **MASKS)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: trained(module, x, **MASKS), range(12)):
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def replicate(module, scale):
    """What ``DataParallel`` makes for each card, with weights that tell the replicas apart."""
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: replicate(child, scale) for name, child in module._modules.items()}
    for name, param in module._parameters.items():
        setattr(replica, name, None if param is None else param * scale)
    return replica


def test_data_parallel_replicas_use_their_own_weights(module, x):
    module(x)
    for scale in (0.5, 2.0):
        replica, oracle = replicate(module, scale), oracle_of(module)
        for param in oracle.parameters():
            param.data.mul_(scale)
        results, grads = gradients(replica(x), list(module.parameters()))
        expected = gradients(oracle(x), list(oracle.parameters()))
        assert_close((results, [g / scale for g in grads]), expected)
        with torch.no_grad():
            assert_close(replica(x), expected[0])


def test_a_second_derivative_cuts_a_joint_weight_once_for_all_steps():
    cell, cuts = floor_loops.Gated(32).double(), []
    for steps in (2, 6):
        x, found = torch.randn(steps, 3, 32, dtype=torch.float64, requires_grad=True), []
        for loop in (cell.unroll, lambda x: python_loop(cell, x)):
            (slope,) = torch.autograd.grad(loop(x)[0].sin().sum(), x, create_graph=True)
            with torch.profiler.profile(record_shapes=True) as profile:
                found.append(gradients(slope, list(cell.parameters())))
            calls = [e for e in profile.events() if e.name == "aten::slice_backward"]
            cuts.append(sum(e.input_shapes[0] == [64, 32] for e in calls))
        assert_close(*found)
    assert cuts == [2, 0, 2, 0]
