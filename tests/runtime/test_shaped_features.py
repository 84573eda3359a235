"""A user's shaped cell with the rest of torch, and inside this package's wrappers and tools."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import rnncells
from bench.loops import Spike
from helpers.exported import Decoding, Masked, Matrix, Rotating, Spiking, arguments, free_sizes
from helpers.literature import assert_same
from helpers.tracing import Counter, python_loop
from rnncells import Recurrent

CELLS = pytest.mark.parametrize("kind", [Matrix, Decoding, Rotating, Spiking])
pytestmark = pytest.mark.filterwarnings("error:this step runs")


def real_gradients(results, sources, **options):
    leaves = [y for y in tree_leaves(results) if y.requires_grad]
    loss = sum(y.sin().real.sum() for y in leaves)
    return results, torch.autograd.grad(loss, sources, materialize_grads=True, **options)


def operands(kind, dtype=torch.float64):
    cell, x = kind().to(dtype), torch.randn(18, 3, 4, dtype=dtype, requires_grad=True)
    return cell, x, [x, *cell.parameters()]


@CELLS
def test_second_derivatives(kind):
    cell, x, sources = operands(kind)
    found = []
    for loop in (cell.unroll, lambda x: python_loop(cell, x)):
        _, first = real_gradients(loop(x[:4]), sources, create_graph=True)
        found.append(real_gradients(first, sources))
    assert_same(*found)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", [Matrix, Decoding])
def test_checkpointing(kind, reentrant):
    cell, x, sources = operands(kind)
    with rnncells.use_backend("cpu"):
        checkpoint(lambda x: cell.unroll(x)[0], x, use_reentrant=reentrant).sin().sum().backward()
    wanted = real_gradients(python_loop(cell, x)[0], sources)[1]
    assert_same([torch.zeros_like(p) if p.grad is None else p.grad for p in sources], wanted)


@pytest.mark.parametrize("how", ["autocast", "bfloat16", "float16"])
@pytest.mark.parametrize("kind", [Matrix, Decoding])
def test_half_precision_keeps_the_plain_loops_dtypes(kind, how):
    cell, x, sources = operands(kind, torch.float32 if how == "autocast" else getattr(torch, how))
    with torch.autocast("cpu", enabled=how == "autocast"), rnncells.use_backend("cpu"):
        results = cell.unroll(x[:2]), python_loop(cell, x[:2])
    actual, wanted = (real_gradients(y, sources) for y in results)
    assert_same(actual, wanted, torch.bfloat16)
    assert tree_map(lambda x: x.dtype, actual) == tree_map(lambda x: x.dtype, wanted)


def test_quantized_weights():
    cell, x = Matrix(), torch.randn(5, 3, 4)
    stack = rnncells.SequentialRNNCell(cell, rnncells.GRUCell(4, 4))
    model = rnncells.quantize(rnncells.ZoneoutCell(stack, zoneout_states=0.2)).eval()
    with torch.no_grad():
        with rnncells.use_backend("reference"):  # a shaped step multiplies in floating point
            wanted = model.unroll(x)
        with rnncells.use_backend("cpu"):
            assert_same(model.unroll(x), wanted, torch.float32)


def stack(*cells):
    return rnncells.SequentialRNNCell(*cells)


WRAPPED = {
    "zoneout": lambda: rnncells.ZoneoutCell(Matrix(), zoneout_states=0.3, zoneout_outputs=0.2),
    "history": lambda: rnncells.StateHistoryCell(Matrix()),
    "both ways": lambda: rnncells.BidirectionalCell(Matrix(), Decoding()),
    "stacked": lambda: stack(Decoding(), rnncells.ResidualCell(Rotating())),
    "two gradients of their own": lambda: rnncells.ZoneoutCell(
        stack(Spiking(), Spiking(), Matrix()), zoneout_outputs=0.2
    ),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_wrappers(name):
    model, x = WRAPPED[name]().double(), torch.randn(18, 3, 4).double().requires_grad_()
    found = []
    for backend in ("cpu", "reference"):
        torch.manual_seed(1)
        with rnncells.use_backend(backend):
            results = model.unroll(x, lengths=[18, 0, 5])
        found.append(real_gradients(results, [x, *model.parameters()]))
    assert_same(*found)


@pytest.mark.parametrize("kind", [Decoding, Rotating])
def test_integer_and_complex_states_fuse_in_a_wrapper_unless_it_draws_masks(kind):
    cell, x = kind(), torch.randn(5, 3, 4)
    wanted, state = python_loop(cell, x)
    with rnncells.use_backend("cpu"):
        (y, history), _ = rnncells.StateHistoryCell(cell).unroll(x)
    assert_same((y, tree_map(lambda h: h[-1], history)), (wanted, state), torch.float32)
    with pytest.warns(UserWarning, match="integer or complex"):
        y, _ = rnncells.DropoutWrapper(cell, drop_outputs=0.5).unroll(x)
    assert_same(y, 2 * wanted * (y != 0), torch.float32)


@CELLS
def test_compiled_once_for_all_sizes(kind):
    torch.compiler.reset()
    layer, counter = Recurrent(kind()).double(), Counter()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for steps, batch in [(7, 9), (18, 11)]:
        x, lengths = torch.randn(steps, batch, 4).double(), torch.randint(steps + 1, (batch,))
        sources = [x.requires_grad_(), *layer.parameters()]
        with rnncells.use_backend("cpu"):
            actual = real_gradients(compiled(x, lengths=lengths), sources)
        with rnncells.use_backend("reference"):
            assert_same(actual, real_gradients(layer(x, lengths=lengths), sources))
    assert counter.graphs == 1


@pytest.mark.parametrize(
    ("kind", "strict"),
    [(Matrix, False), (Decoding, False), (Rotating, False), (Spiking, False), (Spiking, True)],
)
def test_an_exported_program_trains_at_other_sizes(kind, strict):
    model = Masked(Recurrent(kind()))
    program = torch.export.export(
        model, arguments(5, 3, 1), dynamic_shapes=free_sizes(1), strict=strict
    )
    module, args = program.module(), arguments(18, 4, 1)
    with rnncells.use_backend("cpu"):
        actual = real_gradients(module(*args), [*module.parameters()])
    with rnncells.use_backend("reference"):
        assert_same(actual, real_gradients(model(*args), [*model.parameters()]), torch.float32)


def test_explain_shows_a_shaped_program():
    text = rnncells.explain(Matrix(), torch.randn(5, 3, 4))
    assert "back end: cpu" in text and "contract(" in text


@CELLS
def test_check_cell_passes(kind, monkeypatch):
    targets = [("cpu", "cpu", dtype) for dtype in (torch.float64, torch.float32)]
    monkeypatch.setattr(rnncells.testing, "_targets", lambda: targets)
    rnncells.testing.check_cell(kind(), torch.randn(4, 3, 4))


class Scaled(torch.autograd.Function):
    """It takes a number, saves a result, and has one with no gradient and one that goes unused."""

    @staticmethod
    def forward(ctx, scale, a, b):
        y, sign = (a * b).tanh(), a.sin()
        ctx.scale, ctx.other = scale, b.cos()
        ctx.save_for_backward(y)
        ctx.mark_non_differentiable(sign)
        return y, a + b, sign

    @staticmethod
    def backward(ctx, g, unused, _):
        g = g.clone()
        g[:, 0] = 0
        return None, ctx.scale * g * ctx.saved_tensors[0] + unused, (g * ctx.other).sum(0)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, g: -g)


class Deaf(torch.autograd.Function):
    """Its backward pass ignores the gradient that it is given."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, g):
        return ctx.saved_tensors[0].sin()


def scaled(cell, v):
    y, _, sign = Scaled.apply(0.3, v, cell.linear.bias)
    return y * sign


FUNCTIONS = {
    "several results": scaled,
    "an identity, twice": lambda cell, v: Spike.apply(Reversed.apply(v)) + Reversed.apply(v) * v,
    "of a weight": lambda cell, v: v @ Spike.apply(cell.linear.weight) / 4,
}


class Ruled(Spiking):
    def __init__(self, rule):
        super().__init__()
        self.rule = rule

    def forward(self, x, v):
        return (self.rule(self, v + self.linear(x)),) * 2


@pytest.mark.parametrize(
    ("name", "strict"), [*((n, False) for n in FUNCTIONS), ("of a weight", True)]
)
def test_export_keeps_the_backward_pass_of_a_function(name, strict):
    layer, x = Recurrent(Ruled(FUNCTIONS[name])), torch.randn(4, 3, 4)
    module = torch.export.export(layer, (x,), strict=strict).module()
    wanted = real_gradients(python_loop(layer.cell, x), [*layer.parameters()])
    assert_same(real_gradients(module(x), [*module.parameters()]), wanted, torch.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives_of_a_function(name):
    test_second_derivatives(lambda: Ruled(FUNCTIONS[name]))


@pytest.mark.parametrize("finish", [torch.sin, lambda v: v.softmax(1)], ids=["flat", "shaped"])
def test_a_backward_pass_that_ignores_its_gradient(finish):
    cell, x, sources = operands(lambda: Ruled(lambda cell, v: finish(Deaf.apply(v))))
    with rnncells.use_backend("cpu"):
        actual = real_gradients(cell.unroll(x), sources)
    assert_same(actual, real_gradients(python_loop(cell, x), sources))


def test_export_warns_where_it_drops_the_backward_pass_of_a_function():
    layer = Recurrent(Ruled(lambda cell, v: torch.special.i0e(Spike.apply(v))))
    with pytest.warns(UserWarning) as caught:
        torch.export.export(layer, (torch.randn(2, 3, 4),))
    assert any("will not have the backward pass" in str(w.message) for w in caught)
