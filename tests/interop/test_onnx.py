"""Plain ``torch.onnx.export``, run in ONNX Runtime at other sizes than the example's."""

import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic

import rnncells
from examples.gallery import SRU
from helpers.exported import (
    Decoding,
    Gated,
    Images,
    Masked,
    Matrix,
    Scanned,
    Spiking,
    arguments,
    free_sizes,
    wrapped,
)
from helpers.support import assert_close
from rnncells import GRU, LSTM, RNN, Recurrent

pytestmark = pytest.mark.filterwarnings("ignore")


def check(model, source, masks, nodes, example=(5, 3), empty=True, opset=None):
    args, sizes = arguments(*example, masks), free_sizes(masks)
    proto = torch.onnx.export(
        source, args, dynamic_shapes=sizes, opset_version=opset, dynamo=True, verbose=False
    ).model_proto
    onnx.checker.check_model(proto)
    assert opset in (None, proto.opset_import[0].version)
    found = [x.op_type for x in proto.graph.node if x.op_type in ("RNN", "GRU", "LSTM", "Scan")]
    assert found == nodes.split()
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for steps, batch in [(8, 4), (1, 1), *[(0, 2), (3, 0), (0, 0)] * empty]:
        args = arguments(steps, batch, masks)
        feed = {place.name: x.numpy() for place, x in zip(session.get_inputs(), args, strict=True)}
        assert_close([torch.from_numpy(y) for y in session.run(None, feed)], model(*args))


class TwoPrecisions(Gated):
    """A graph has one dtype, so this step does not fuse, though ONNX has all of its operations."""

    def forward(self, x, state):
        h, _ = super().forward(x, state)
        return h, {"h": h + h.double().softmax(1).float()}


def bidirectional_cells():
    return rnncells.BidirectionalCell(*(rnncells.GRUCell(4, 6, reset_after=False) for _ in "lr"))


CASES = {  # the module, how many of lengths, resets and mask it gets, and its nodes
    "lstm": (lambda: LSTM(4, 6, 2, bidirectional=True), 1, "LSTM LSTM"),
    "gru": (lambda: GRU(4, 6, bias=False, batch_first=True, bidirectional=True), 0, "GRU"),
    "relu": (lambda: RNN(4, 6, nonlinearity="relu", bidirectional=True), 1, "RNN"),
    "cell": (lambda: Recurrent(rnncells.RNNCell(4, 6)), 0, "RNN"),
    "cells": (lambda: Recurrent(bidirectional_cells()), 1, "GRU"),
    "projection": (lambda: LSTM(4, 6, proj_size=3, bidirectional=True), 1, "Scan Scan"),
    "resets": (lambda: GRU(4, 6, batch_first=True), 2, "Scan"),
    "user's": (lambda: Recurrent(Gated()), 3, "Scan"),
    "views of one weight": (lambda: Recurrent(SRU(4, 8)), 0, "Scan"),
    "wrapped": (lambda: Recurrent(wrapped()), 0, "Scan Scan"),
    "unfused": (lambda: Recurrent(TwoPrecisions()), 1, "Scan"),
    "convolution": (Images, 0, "Scan"),
    "matrix": (lambda: Recurrent(Matrix()), 1, "Scan"),
    "decoding": (lambda: Recurrent(Decoding()), 1, "Scan"),
    "spiking": (lambda: Recurrent(Spiking()), 0, "Scan"),
    "scan": (Scanned, 1, "Scan"),
}


@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_agrees(name):
    make, masks, nodes = CASES[name]
    model = Masked(make()).eval()
    reads_a_step = name in ("unfused", "convolution", "scan", "decoding", "spiking")
    check(model, model, masks, nodes, empty=not reads_a_step)


@pytest.mark.parametrize(
    ("name", "opset"),
    [("lstm", 17), ("resets", 17), ("views of one weight", 17), ("relu", 23), ("resets", 23)],
)
def test_other_opsets(name, opset):
    make, masks, nodes = CASES[name]
    model = Masked(make()).eval()
    check(model, model, masks, nodes, opset=opset)


@pytest.mark.parametrize("cell", [rnncells.LSTMCell, rnncells.GRUCell])
def test_one_step_at_opset_17(cell):
    model, x = cell(4, 6).eval(), torch.randn(3, 4)
    args = (x, model.initial_state(x))
    program = torch.onnx.export(model, args, opset_version=17, dynamo=True, verbose=False)
    assert_close(program(*args), model(*args))


def test_an_example_of_one_row_leaves_the_batch_free():
    model = Masked(Recurrent(Gated())).eval()
    check(model, model, 0, "Scan", example=(5, 1))


@pytest.mark.parametrize("steps", [3, 0])
def test_fixed_sizes(steps):
    model = GRU(4, 6, batch_first=True).eval()
    args = (torch.randn(2, steps, 4), torch.randn(1, 2, 6))
    assert_close(torch.onnx.export(model, args, dynamo=True, verbose=False)(*args), model(*args))


def test_a_program_that_was_exported_earlier():
    model = Masked(LSTM(4, 6)).eval()
    program = torch.export.export(model, arguments(5, 3, 1), dynamic_shapes=free_sizes(1))
    check(model, program, 1, "LSTM")


def test_a_mask_keeps_the_native_node():
    class Skipping(Masked):
        def forward(self, x, lengths, skipped):
            return super().forward(x, lengths, mask=~skipped)

    model = Skipping(LSTM(4, 6, bidirectional=True, batch_first=True)).eval()
    check(model, model, 2, "LSTM")


def test_onnx_runtimes_quantizer_needs_no_pass_before_it(tmp_path):
    model, args = Masked(LSTM(4, 128, bidirectional=True)).eval(), arguments(5, 3, 0)
    files = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    torch.onnx.export(model, args, files[0], dynamo=True, external_data=False, verbose=False)
    quantize_dynamic(*files, reduce_range=True)  # without VNNI, the full range overflows
    assert files[1].stat().st_size < files[0].stat().st_size / 3
    for file, atol in zip(files, (1e-5, 0.03), strict=True):
        found = onnxruntime.InferenceSession(file).run(None, {"x": args[0].numpy()})[1]
        torch.testing.assert_close(torch.from_numpy(found), model(*args)[1][0], atol=atol, rtol=0)


def test_only_parameters_become_constants_and_each_of_them_once():
    class Sharing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.twice, self.given = rnncells.GRU(48, 48), rnncells.RNN(48, 6)
            self.changed = rnncells.RNN(6, 6)

        def forward(self, x, weight):
            y = self.twice(self.twice(x)[0])[0]
            y = torch.func.functional_call(self.given, {"weight_ih_l0": weight}, y)[0]
            self.changed.weight_ih_l0.detach().clamp_(-0.1, 0.1)
            return self.changed(y)[0]

    model, x, weight = Sharing().eval(), torch.randn(2, 3, 48), torch.randn(6, 48)
    args = x, torch.nn.Parameter(torch.zeros(6, 48))
    proto = torch.onnx.export(model, args, dynamo=True, verbose=False).model_proto
    assert [x.dims for x in proto.graph.initializer].count([1, 144, 48]) == 2
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    found, *_ = session.run(None, {"x": x.numpy(), "weight": weight.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x, weight))
