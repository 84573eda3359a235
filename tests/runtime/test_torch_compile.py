"""The layers and cells under torch.compile and the other tracers."""

import io
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import rnncells
from helpers.isolated import isolated, linux_only
from helpers.sampling import one_in
from helpers.support import KINDS, assert_close, evaluate, random_state, twins
from helpers.tracing import Counter, gradients
from rnncells.backends import cpu


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def assert_same_as_eager(compiled, module, x, *args, **kwargs):
    sources = [x.requires_grad_(), *module.parameters()]
    actual = gradients(compiled(x, *args, **kwargs), sources)
    assert_close(actual, gradients(module(x, *args, **kwargs), sources))


@one_in(2)
@pytest.mark.parametrize("kind", KINDS)
def test_one_graph_serves_every_length_and_batch(kind):
    layer, _ = twins(kind, 4, 6, 2, bidirectional=True, batch_first=kind == "gru")
    counter = Counter()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for steps, batch in [(5, 3), (9, 2), (2, 17)]:
        assert_same_as_eager(compiled, layer, torch.randn(steps, batch, 4))
    assert counter.graphs == 1


@torch.no_grad()
def test_inference_is_one_operator_for_all_levels():
    layer, seen = rnncells.LSTM(4, 6, 2, bidirectional=True, batch_first=True, proj_size=3), []

    def backend(module, examples):
        seen.extend(str(node.target) for node in module.graph.nodes)
        return module

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    x, state = torch.randn(3, 4, 5).transpose(1, 2), random_state(layer, 3)
    for args in [(x,), (x, state), (x[:, :0], state)]:
        assert_close(compiled(*args), layer(*args))
    assert [name for name in seen if "rnncells" in name] == ["rnncells.layer"] * 3
    arguments = x, list(state), list(layer.parameters()), '["LSTM", 4, 6, 2, 1, 1, 3, 1]'
    torch.library.opcheck(torch.ops.rnncells.layer, arguments, test_utils="test_faketensor")


def test_lengths_and_resets_are_run_time_values():
    layer, counter = rnncells.LSTM(4, 6, bidirectional=True), Counter()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for steps, batch in [(5, 3), (9, 7), (8, 3)]:
        masks = {
            "lengths": torch.randint(steps, (batch,)),
            "resets": torch.rand(steps, batch) < 0.3,
        }
        x, state = torch.randn(steps, batch, 4), random_state(layer, batch)
        assert_same_as_eager(compiled, layer, x, state, **masks)
    assert counter.graphs == 1
    with pytest.raises(ValueError, match="from 0 to 8, got 9"):
        compiled(x, state, lengths=torch.tensor([1, 9, 2]), resets=masks["resets"])


@pytest.mark.parametrize("lengths", [[4, 2, 1], [1, 4, 2]])
def test_packed_input(lengths):
    layer = rnncells.GRU(4, 6, bidirectional=True)
    packed = pack_padded_sequence(torch.randn(4, 3, 4), lengths, enforce_sorted=lengths[0] == 4)
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(packed), layer(packed))


def test_a_whole_model_through_inductor():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = rnncells.LSTM(4, 6, 2, batch_first=True)
            self.head = torch.nn.Linear(6, 3)

        def forward(self, x):
            y, (h, _) = self.rnn(x.transpose(1, 2), lengths=[5, 2])
            return self.head(y.relu_()), h

    model = Model()
    assert_same_as_eager(torch.compile(model, fullgraph=True), model, torch.randn(2, 4, 5))


def test_recurrent_cells():
    layer, counter = rnncells.Recurrent(rnncells.LSTMPCell(4, 6, 3)), Counter()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for steps, batch in [(5, 2), (9, 7)]:
        masks = {
            "lengths": torch.randint(steps, (batch,)),
            "resets": torch.rand(steps, batch) < 0.3,
        }
        assert_same_as_eager(compiled, layer, torch.randn(steps, batch, 4), **masks)
    assert counter.graphs == 1


def test_use_backend_reaches_a_compiled_layer(monkeypatch):
    layer, x = rnncells.GRU(4, 6), torch.randn(3, 2, 4)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_as_eager(compiled, layer, x)
    monkeypatch.setattr(cpu, "lowered", mock.Mock(side_effect=LookupError))
    with rnncells.use_backend("reference"):
        y, _ = compiled(x)
    y.sum().backward()
    with pytest.raises(LookupError):
        compiled(x)


def test_autocast():
    layer, x = rnncells.LSTM(4, 6, 2), torch.randn(3, 2, 4)
    with torch.autocast("cpu"):
        y, (h, c) = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert y.dtype == torch.bfloat16 and h.dtype == c.dtype == torch.float32
    assert_close((y, (h, c)), layer(x), torch.bfloat16)


def test_torchs_own_layers_are_still_refused():
    with pytest.raises(Exception, match="RNN, GRU, or LSTM"):
        torch.compile(torch.nn.LSTM(4, 6), fullgraph=True, backend="eager")(torch.randn(3, 2, 4))


@linux_only
@pytest.mark.parametrize("imports", ["rnncells, torch._dynamo", "torch._dynamo, rnncells"])
def test_either_order_of_imports(imports):
    call = "torch.compile(rnncells.GRU(2, 3), fullgraph=True, backend='eager')(torch.ones(4, 1, 2))"
    absent = "assert not {'rnncells', 'torch._dynamo'} & set(__import__('sys').modules)"
    isolated(exec, f"{absent}; import {imports}; {call}", {})


def test_training_in_eager_mode_imports_neither_dynamo_nor_triton():
    program = (
        "import sys, torch, rnncells\n"
        "rnncells.LSTM(2, 3)(torch.ones(4, 1, 2), lengths=[2])[0].sum().backward()\n"
        "assert not {'torch._dynamo', 'triton', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_loads_and_trains_at_other_sizes(strict):
    layer = rnncells.LSTM(4, 6, 2, bidirectional=True)
    free = {0: torch.export.Dim("steps"), 1: torch.export.Dim("batch")}
    with torch.no_grad():
        program = torch.export.export(
            layer, (torch.randn(5, 3, 4),), dynamic_shapes=[free], strict=strict
        )
    file = io.BytesIO()
    torch.export.save(program, file)
    args = (torch.randn(7, 2, 4),)
    assert_close(evaluate(torch.export.load(file).module(), args), evaluate(layer, args))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_records_the_loop():
    layer = rnncells.GRU(4, 6)
    with torch.no_grad():
        traced = torch.jit.trace(layer, torch.randn(5, 3, 4))
        x = torch.randn(7, 2, 4)
        assert_close(traced(x), layer(x))


def test_meta_device():
    layer = rnncells.LSTM(4, 6, 2, proj_size=3, bidirectional=True, device="meta")
    y, (h, c) = layer(torch.empty(5, 3, 4, device="meta"))
    assert (y.shape, h.shape, c.shape) == ((5, 3, 6), (4, 3, 3), (4, 3, 6))
    assert y.is_meta


def test_batch_first_with_lengths_on_every_back_end(target):
    layer = rnncells.GRU(4, 6, batch_first=True, device=target)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x, lengths = torch.randn(3, 5, 4, device=target), torch.tensor([1, 5, 2])
    assert_same_as_eager(compiled, layer, x, lengths=lengths)
