"""The CPU engine's bfloat16 and int8 products."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn.utils import prune

import rnncells
from examples.gallery import LEM, IndRNN
from helpers.engine_calls import operand_types, shortcut_calls
from helpers.support import (
    CPU_TARGETS,
    assert_close,
    check,
    evaluate,
    float32_as_bfloat16,
    on_target,
    tensors,
    threads,
    twins,
)
from helpers.tracing import python_loop
from rnncells.backends import cpu

SIZES = [
    ("lstm", (5, 17, 2), 3, 1, {}),
    ("gru", (33, 65), 9, 7, {"bidirectional": True}),
    ("lstmp", (1, 301), 5, 9, {"proj_size": 77}),
    ("tanh", (2100, 450), 4, 16, {}),
]
every_size = pytest.mark.parametrize(("kind", "sizes", "steps", "batch", "options"), SIZES)


@pytest.fixture(params=CPU_TARGETS)
def build(request):
    with on_target(request.param), threads(2):
        yield


@every_size
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(build, kind, sizes, steps, batch, options, autocast):
    ours, theirs = twins(kind, *sizes, **options)
    args = (torch.randn(steps, batch, sizes[0]),)

    def call(layer, x):
        with torch.autocast("cpu", enabled=autocast):
            y, state = layer(x)
        assert y.dtype == torch.bfloat16
        return y, state

    expected = evaluate(theirs, args)
    if autocast:
        assert_close(evaluate(ours, args, dtype=torch.float32, call=call), expected, torch.bfloat16)
    else:
        check(ours, args, expected, "cpu", torch.bfloat16, call)


@pytest.mark.skipif(not cpu.multiplies_in(torch.bfloat16), reason="no bfloat16 products")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_reaches_the_engine_where_the_processor_has_it(compiled, autocast):
    torch.compiler.reset()
    layer, x = rnncells.GRU(4, 5), torch.randn(3, 2, 4)
    expected = evaluate(layer, (x,))
    given = torch.float32 if autocast else torch.bfloat16

    def call(layer, x):
        with torch.autocast("cpu", enabled=autocast):
            return (torch.compile(layer, fullgraph=True) if compiled else layer)(x)

    with operand_types() as seen, shortcut_calls() as taken:
        assert_close(evaluate(layer, (x,), dtype=given, call=call), expected, torch.bfloat16)
        with torch.no_grad():
            assert_close(call(layer.to(given), x.to(given)), expected[0], torch.bfloat16)
    assert seen == [(torch.bfloat16, given)] * (3 if compiled else 1)
    assert taken == ([] if compiled else [True, True])


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_compiled_inference_multiplies_in_int8(kind):
    layer, x = rnncells.quantize(twins(kind, 4, 5, 2, bidirectional=True)[0]), torch.randn(3, 2, 4)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    with operand_types() as seen:
        actual = compiled(x, lengths=torch.tensor([3, 1]))
    assert seen == [(torch.float32, torch.int8)] * 2
    torch.testing.assert_close(actual, layer(x, lengths=[3, 1]), rtol=0, atol=0)
    layer.weight_ih_l0.data = -layer.weight_ih_l0.dequantize()
    torch.testing.assert_close(compiled(x), layer(x), rtol=0, atol=0)


def test_under_autocast_the_state_and_the_vectors_keep_their_precision(build):
    cell = IndRNN(1, 1).requires_grad_(False)
    cell.linear.weight.zero_(), cell.linear.bias.zero_(), cell.recurrent.fill_(0.999)
    with torch.autocast("cpu"):
        _, h = cell.unroll(torch.zeros(1000, 1, 1), torch.ones(1, 1))
    assert h.item() == pytest.approx(0.999**1000, rel=2**-8)


def test_second_derivatives_under_autocast():
    layer, x = rnncells.GRU(4, 5), torch.randn(3, 2, 4, requires_grad=True)
    results = []
    for enabled in (True, False):
        with torch.autocast("cpu", enabled=enabled):
            y, _ = layer(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), layer.weight_hh_l0))
    assert_close(*results, torch.bfloat16)


def rounded(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


@pytest.mark.parametrize(("inputs", "hidden", "batch"), [(1, 1, 1), (67, 19, 3), (2100, 300, 70)])
def test_an_int8_product_is_exactly_that_of_the_rounded_rows(build, inputs, hidden, batch):
    layer = rnncells.RNN(inputs, hidden, nonlinearity="relu", bias=False)
    x, h = (torch.randint(-126, 127, (1, batch, n)) + 0.3 for n in (inputs, hidden))
    x[..., -1], h[..., 0] = 127, -127  # so that no value is near a tie
    x, h = x * torch.rand(batch, 1), h * torch.rand(batch, 1)
    w, u = (rounded(weight.detach()).double() for weight in layer.parameters())
    expected = (rounded(x).double() @ w.t() + rounded(h).double() @ u.t()).relu()
    assert_close(rnncells.quantize(layer)(x, h)[0], expected)


@every_size
def test_int8_layers_stay_close(build, kind, sizes, steps, batch, options):
    layer, _ = twins(kind, *sizes, **options)
    x = torch.randn(steps, batch, sizes[0])
    for masks in ({}, {"lengths": torch.randint(steps, (batch,)) + 1, "resets": x[..., 0] > 1}):
        expected = layer(x, **masks)
        actual = rnncells.quantize(copy.deepcopy(layer))(x, **masks)
        assert_close(actual, expected, torch.bfloat16)
        assert not torch.equal(actual[0], expected[0])


def test_nan_and_infinity_stay_in_their_row(build):
    layer, x = rnncells.quantize(rnncells.GRU(40, 5)), torch.randn(1, 4, 40)
    x[0, 0, 33], x[0, 1, 2], x[0, 2] = torch.nan, torch.inf, 0
    y, _ = layer(x)
    assert y[0, :2].isnan().all() and y[0, 2:].isfinite().all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: rnncells.LSTMPCell(8, 20, 8, peepholes=True, layer_norm=True),
        lambda: rnncells.ResidualCell(rnncells.GRUCell(8, 8, reset_after=False)),
        lambda: rnncells.ZoneoutCell(
            rnncells.SequentialRNNCell(rnncells.GRUCell(8, 8), LEM(8, 6)), 0, 0.1
        ),
    ],
)
def test_int8_cells(make):
    cell, x = make().eval(), torch.randn(3, 2, 8)
    expected = cell.unroll(x)
    rnncells.quantize(cell)
    with torch.no_grad():
        assert_close([cell.unroll(x), python_loop(cell, x)], [expected] * 2, torch.bfloat16)


def test_torch_style_cells():
    cell, x = rnncells.nn.LSTMCell(8, 20), torch.randn(3, 8)
    expected = cell(x)
    assert_close(rnncells.quantize(cell)(x), expected, torch.bfloat16)


def saved_and_loaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file)


def test_saving_loading_and_copying():
    original, x = rnncells.LSTM(8, 20, 2, proj_size=6), torch.randn(3, 2, 8)
    layer = rnncells.quantize(copy.deepcopy(original))
    state = saved_and_loaded(layer.state_dict())
    assert state["weight_hr_l1_int8"].dtype == torch.int8 and "weight_hr_l1" not in state
    others = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), rnncells.quantize(layer)]
    for source in (state, original.state_dict()):
        others.append(rnncells.quantize(rnncells.LSTM(8, 20, 2, proj_size=6)))
        others[-1].load_state_dict(source)
    for other in others:
        assert torch.equal(other(x)[0], layer(x)[0])
    with pytest.raises(RuntimeError, match="Unexpected key"):
        original.load_state_dict(state)


def test_int8_weights_are_used_in_training_compiled_and_in_float64():
    layer, x = rnncells.quantize(rnncells.GRU(8, 20)), torch.randn(3, 2, 8, requires_grad=True)
    twin = torch.nn.GRU(8, 20)
    twin.load_state_dict({name: p * 1 for name, p in layer.named_parameters()})
    assert_close(
        torch.autograd.grad(layer(x)[0].sum(), x), torch.autograd.grad(twin(x)[0].sum(), x)
    )
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), twin(x))
    assert_close(layer.double()(x.detach().double()), twin(x), torch.float32)
    with pytest.raises(RuntimeError, match="frozen"):
        layer.weight_ih_l0.data.mul_(2)


def test_a_quantized_model_stays_so():
    floats, x = rnncells.LSTM(8, 20), torch.randn(3, 2, 8)
    layer = rnncells.quantize(copy.deepcopy(floats))
    others = [rnncells.quantize(rnncells.LSTM(8, 20, device=d)) for d in ("meta", "meta", "cpu")]
    others[0].to_empty(device="cpu").load_state_dict(layer.state_dict())
    others[1].load_state_dict(floats.state_dict(), assign=True)
    for mine, theirs in zip(others[2].parameters(), layer.parameters(), strict=True):
        mine.data = theirs.data
    others += [rnncells.fuse(layer.unfuse()), copy.deepcopy(layer).share_memory()]
    for other in others:
        assert torch.equal(other(x)[0], layer(x)[0])
        assert "weight_ih_l0_int8" in saved_and_loaded(other.state_dict())
    assert "0.i2h_weight_int8" in saved_and_loaded(layer.unfuse().state_dict())
    with pytest.raises(RuntimeError, match="frozen"):
        layer.weight_hh_l0[:7] = 0
    with pytest.raises(RuntimeError, match="frozen"):
        layer.weight_hh_l0.data[7:].zero_()


def test_what_cannot_be_quantized_changes_nothing():
    model = torch.nn.ModuleList([rnncells.GRU(4, 5), rnncells.GRUCell(4, 5)])
    prune.l1_unstructured(model[1], "h2h_weight", 0.5)
    with pytest.raises(ValueError, match=r"1\.h2h_weight is computed"):
        rnncells.quantize(model)
    assert "weight_ih_l0" in model[0].state_dict()
    with pytest.raises(ValueError, match="no size yet"):
        rnncells.quantize(rnncells.GRU(None, 5))
    with pytest.raises(ValueError, match="convert"):
        rnncells.quantize(torch.nn.GRU(4, 5))


@pytest.mark.parametrize("route", ["reference", "autocast", "transform", "double backward"])
def test_the_reference_loop_keeps_a_16_bit_state_in_float32(route):
    """The state adds up 1,000 ones. In bfloat16 it would stop at 256."""
    layer = rnncells.RNN(1, 1, nonlinearity="relu", bias=False)
    layer.load_state_dict({name: torch.ones(1, 1) for name in layer.state_dict()})
    x = torch.ones(1000, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    layer = layer if route == "autocast" else layer.bfloat16()
    if route == "transform":
        h = torch.func.vjp(layer, x)[0][1]
    elif route == "double backward":  # the input weight's gradient is the same sum
        (h,) = torch.autograd.grad(layer(x)[1].sum(), layer.weight_ih_l0, create_graph=True)
    else:
        with rnncells.use_backend("reference"), torch.autocast("cpu", enabled=route == "autocast"):
            h = layer(x)[1]
    assert (h.dtype, h.item()) == (torch.float32 if route == "autocast" else torch.bfloat16, 1000)


def error_against_float64(module, x):
    """The largest, of the output and each gradient."""
    call = (lambda cell, x: cell.unroll(x)) if isinstance(module, rnncells.Cell) else None
    with rnncells.use_backend("reference"):
        expected = evaluate(module, (x,), call=call)
    actual = evaluate(module, (x,), dtype=torch.float32, call=call)
    assert_close(actual, expected, torch.bfloat16)
    pairs = zip(tensors(actual), tensors(expected), strict=True)
    assert all(a.dtype == torch.float32 for a in tensors(actual))
    return max(((a - b).abs().max() / b.abs().max()).item() for a, b in pairs)


@pytest.mark.parametrize("flag", ["matmul", "rnn"])
@pytest.mark.parametrize(
    ("make", "follows"),
    [(rnncells.LSTM, "rnn"), (rnncells.GRU, "matmul"), (rnncells.LSTMCell, "matmul")],
)
def test_float32_is_multiplied_as_bfloat16_only_where_torchs_flag_allows(make, follows, flag):
    module, x = make(67, 75), torch.randn(9, 5, 67)
    with float32_as_bfloat16(flag), rnncells.use_backend("cpu"):
        is_rounded = error_against_float64(module, x) > 1e-4
        assert is_rounded == (flag == follows and cpu.multiplies_in(torch.bfloat16))
        assert error_against_float64(module, x[:1]) < 1e-5
