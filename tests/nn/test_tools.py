"""The drop-in modules under tools that were written for torch's classes."""

import importlib.util
import io
import sys

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnncells
from helpers.support import assert_close
from rnncells.compat.imports import after_import

pytestmark = pytest.mark.filterwarnings("ignore")
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"
)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = rnncells.LSTM(4, 6, 2, bidirectional=True), rnncells.GRU(12, 5)
        self.cell = rnncells.nn.LSTMCell(5, 3)

    def forward(self, x, lengths):
        y = self.gru(self.lstm(x)[0])[0]
        return y, self.cell(y[0])[0] * lengths[:, None]


class PackedTagger(Tagger):
    def forward(self, x, lengths):
        y, (h, _) = self.lstm(pack_padded_sequence(x, lengths))
        return pad_packed_sequence(self.gru(y)[0])[0], h


class Masking(Tagger):
    def forward(self, x, lengths):
        return self.lstm(x, lengths=lengths)[0]


X = torch.randn(5, 3, 4)
EXAMPLE = X, torch.tensor([5, 4, 2])
OTHER = torch.randn(7, 2, 4), torch.tensor([7, 3])


@needs_torchscript
@pytest.mark.parametrize("kind", [Tagger, PackedTagger, Masking])
def test_a_trace_needs_rnncells_only_for_masks(kind):
    model, file = kind().eval(), io.BytesIO()
    model.gru._parameters["weight_hh_l0"] = nn.Parameter(torch.randn(15, 5))
    torch.jit.save(torch.jit.trace(model, EXAMPLE), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    spaces = {node.kind().partition("::")[0] for node in loaded.inlined_graph.nodes()}
    assert spaces - {"aten", "prim"} == ({"rnncells"} if kind is Masking else set())
    assert_close(loaded(*OTHER), model(*OTHER))


@needs_torchscript
def test_a_trace_refuses_int8_weights_which_it_could_not_save():
    cell = rnncells.Recurrent(rnncells.GRUCell(4, 6))
    for module, x in [(rnncells.GRU(4, 6), X), (rnncells.nn.GRUCell(4, 6), X[0]), (cell, X)]:
        with pytest.raises(RuntimeError, match="cannot hold int8 weights"):
            torch.jit.trace(rnncells.quantize(module), x)


def by_old_exporter(model, args, other):
    file, axes = io.BytesIO(), {"x": {0: "steps", 1: "batch"}, "lengths": {0: "batch"}}
    names = list(axes)[: len(args)]
    torch.onnx.export(model, args, file, input_names=names, dynamic_axes=axes, dynamo=False)
    feed = {name: x.numpy() for name, x in zip(names, other, strict=True)}
    return list(
        map(torch.from_numpy, onnxruntime.InferenceSession(file.getvalue()).run(None, feed))
    )


@needs_torchscript
def test_the_old_onnx_exporter():
    for model in (Tagger().eval(), PackedTagger().eval()):
        assert_close(by_old_exporter(model, EXAMPLE, OTHER), model(*OTHER))
    assert_close(by_old_exporter(model.lstm, EXAMPLE[:1], OTHER[:1]), model.lstm(OTHER[0]))
    with pytest.raises(RuntimeError, match="pass dynamo=True"):
        by_old_exporter(Masking(), EXAMPLE, OTHER)


@needs_torchscript
def test_scripting_names_revert_and_changes_nothing():
    model = Tagger()
    for module in (model, model.gru, model.cell):
        with pytest.raises(RuntimeError, match=r"call rnncells\.revert\(model\) first"):
            torch.jit.script(module)
    assert type(model.lstm) is rnncells.LSTM


@pytest.mark.parametrize(("kind", "count"), [(Tagger, 3), (Masking, 1)])
def test_fx_keeps_the_modules_whole(kind, count):
    model = kind()
    traced = torch.fx.symbolic_trace(model)
    assert len(traced.graph.find_nodes(op="call_module")) == count
    assert_close(traced(*OTHER), model(*OTHER))
    assert not torch.fx.Tracer().is_leaf_module(model.lstm, "lstm")  # torch is as it was


def test_under_fx_hooks_act_once():
    model = Tagger()
    prune.l1_unstructured(model.lstm, "weight_hh_l0", 0.5)
    model.lstm.register_forward_hook(lambda module, args, result: (2 * result[0], result[1]))
    model.cell.register_forward_pre_hook(lambda module, args: 3 * args[0])
    traced = torch.fx.symbolic_trace(model)
    with torch.no_grad():
        model.lstm.weight_hh_l0_orig.mul_(2)
    assert_close(traced(*OTHER), model(*OTHER))


def test_fx_makes_no_constant_of_a_call_with_constant_arguments():
    class Starting(Tagger):
        def forward(self, x):
            return x + self.cell(torch.ones(3, 5))[0].sum() + self.lstm(X)[0].sum()

    model = Starting()
    traced = rnncells.revert(torch.fx.symbolic_trace(model))
    for weight in (model.cell.weight_ih, model.lstm.weight_ih_l0):
        weight.data.mul_(2)
    assert_close(traced(X), model(X))


def test_fx_refuses_a_forward_that_it_would_run_twice():
    class Doubling(nn.GRU):
        def forward(self, x):
            return super().forward(2 * x)

    for model in (rnncells.convert(nn.Sequential(Doubling(4, 6))), rnncells.nn.GRUCell(4, 6)):
        with pytest.raises(torch.fx.proxy.TraceError, match="make it a leaf"):
            torch.fx.symbolic_trace(model)


def test_torchs_quantizer_says_what_to_call():
    tools, model = pytest.importorskip("torch.ao.quantization"), Tagger()
    model.qconfig = tools.default_qat_qconfig
    for tool in (tools.quantize_dynamic, tools.prepare_qat):
        with pytest.warns(UserWarning, match=r"rnncells\.quantize\(model\), or rnncells\.revert"):
            tool(model)


@pytest.mark.filterwarnings("error:torch's quantizer")
def test_torchs_quantizer_takes_the_rest_of_a_quantized_model():
    tools = pytest.importorskip("torch.ao.quantization")
    model = rnncells.quantize(nn.Sequential(nn.Linear(4, 4), rnncells.GRU(4, 6)))
    assert_close(tools.quantize_dynamic(model)[1](OTHER[0]), model[1](OTHER[0]))


def test_opacus_is_given_its_rules_for_our_classes(tmp_path, monkeypatch):
    (package := tmp_path / "opacus").mkdir()
    (package / "validators.py").write_text(
        "from torch import nn\n"
        "class ModuleValidator:\n"
        "    VALIDATORS, FIXERS = {nn.LSTM: 'refuse'}, {nn.LSTM: 'replace'}\n"
    )
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.util.find_spec("opacus.validators")  # a search is not yet the import
    tables = pytest.importorskip("opacus.validators").ModuleValidator
    del sys.modules["opacus"], sys.modules["opacus.validators"]
    assert tables.VALIDATORS == {nn.LSTM: "refuse", rnncells.LSTM: "refuse"}
    assert tables.FIXERS == {nn.LSTM: "replace", rnncells.LSTM: "replace"}


def test_a_module_that_is_loaded_already_is_acted_on_at_once():
    seen = []
    after_import("io", seen.append)
    assert seen == [io]
