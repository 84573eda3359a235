"""Files that Keras, TensorFlow, MXNet and ONNX exporters wrote give their recorded outputs."""

import io
import shutil
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
import torch

import rnncells
from helpers.saved import SAVED, assert_refused, assert_replays, build, needs_tensorflow, suggested
from rnncells.interop import load_gluon, load_keras, load_onnx, load_tf1

pytestmark = pytest.mark.filterwarnings("error:.*(does not record|is merged|go_backwards)")
SUBCLASSED = SAVED / "keras2_15_subclassed"


def keras_modules(folder):
    """By the layer's name. The defaults changed with Keras 2.3, and the hard sigmoid with 3."""
    hard = f"recurrent_activation='hard_sigmoid_keras{3 if folder == 'keras3' else 2}'"
    is_old = folder in ("keras1", "keras2_2")
    gate = hard if is_old else ""
    gru = f"reset_after={not is_old}, {gate}"
    modules = {
        "plain_lstm": f"LSTMCell(None, 4, {gate})" if is_old else "LSTM(None, 4)",
        "plain_gru": f"GRUCell(3, 4, {gru})",
        "elman": "RNN(3, 4, nonlinearity='relu')",
        "hard": f"LSTMCell(3, 4, {hard})",
        "back": f"LSTMCell(3, 4, {gate})",
        "timed": f"LSTMCell(3, 4, {gate})",
        "both": f"BidirectionalCell(GRUCell(3, 4, {gru}), GRUCell(3, 4, {gru}))",
        "inner": "SequentialRNNCell("
        f"LSTMCell(3, 3, activation='softsign', {gate}), LSTMCell(3, 3, {gate}))",
        "conv": f"Conv2DLSTMCell(2, 2, 3, 3, i2h_pad=1, {hard if folder != 'keras3' else ''})",
    }
    if folder == "keras1":
        return modules | {"joined": f"LSTMCell(3, 4, {gate})"}
    return modules | {
        "bare": f"GRUCell(3, 4, reset_after=False, bias=False, {gate})",
        "cells": f"SequentialRNNCell(LSTMCell(3, 4, {gate}), GRUCell(4, 2, {gru}))",
    }


def with_tensorflow(*paths):
    return [pytest.param(path, marks=needs_tensorflow) for path in paths]


@pytest.mark.parametrize(
    "path",
    [
        *(f"{folder}/model.h5" for folder in ("keras1", "keras2_2", "keras2_15", "keras3")),
        "keras2_15/model.keras",
        "keras3/model.keras",
        *with_tensorflow("keras2_15/saved_model"),
    ],
)
def test_whole_keras_models_and_the_modules_that_refusals_suggest(path):
    folder = path.partition("/")[0]
    for name, code in keras_modules(folder).items():
        for module in (build(code), suggested(load_keras, SAVED / path, name=name)):
            load_keras(module, SAVED / path, name=name)
            assert_replays(module, folder, name, reverse=name == "back")


@pytest.mark.parametrize(
    "path",
    [
        "keras1/weights.hdf5",
        "keras2_2/weights.hdf5",
        "keras3/model.weights.h5",
        *with_tensorflow("keras2_15/model.ckpt", "keras3/saved_model"),
    ],
)
def test_keras_weights(path):
    folder = path.partition("/")[0]
    for name, code in keras_modules(folder).items():
        module = build(code)
        load_keras(module, SAVED / path, name=["lower", "upper"] if name == "inner" else name)
        assert_replays(module, folder, name, reverse=name == "back")


def test_weights_of_keras_2_go_by_their_classes():
    names = {"plain_lstm": "lstm", "hard": "lstm_1", "both": "bidirectional", "inner": "sequential"}
    for branch, name in (names | {"cells": "layers/rnn", "conv": "conv_lstm2d"}).items():
        module = build(keras_modules("keras2_15")[branch])
        load_keras(module, SAVED / "keras2_15/model.weights.h5", name=name)
        assert_replays(module, "keras2_15", branch)


@pytest.mark.parametrize(
    "path",
    [
        "keras2_15_stack/model.weights.h5",
        "keras3_stack/model.weights.h5",
        *with_tensorflow("keras2_15_stack/trained", "keras3_stack/trained.index"),
    ],
)
def test_all_layers_come_in_the_models_order(path):
    module = suggested(load_keras, SAVED / path)
    assert [type(cell).__name__[:3] for cell in module] == ["LST", "Bid", "GRU", "LST"]
    (load_keras if path.endswith("h5") else load_tf1)(module, SAVED / path)
    assert_replays(module, path.partition("/")[0], "stack")


@pytest.mark.parametrize("file", ["model.h5", "weights.hdf5", "a list"])
def test_cudnn_layers(file):
    for name, code in {"both": "LSTM(3, 4, bidirectional=True)", "gru": "GRU(3, 4)"}.items():
        module = build(code)
        if file == "a list":
            with h5py.File(SAVED / "keras2_2_cudnn/weights.hdf5") as h5:
                load_keras(module, [h5[name][key][()] for key in h5[name].attrs["weight_names"]])
        else:
            load_keras(module, SAVED / "keras2_2_cudnn" / file, name=name)
        assert_replays(module, "keras2_2_cudnn", name)


def test_bfloat16():
    module, twin = rnncells.LSTM(3, 4), rnncells.LSTM(3, 4)
    load_keras(module, SAVED / "keras3_bfloat16/model.weights.h5")
    assert_replays(module, "keras3_bfloat16", "lstm")
    weights = [x.detach().numpy().T.astype(ml_dtypes.bfloat16) for x in module.all_weights[0][:3]]
    file = io.BytesIO()
    np.savez(file, *weights)
    for source in (weights, io.BytesIO(file.getvalue())):
        twin.reset_parameters()
        load_keras(twin, source)
        assert_replays(twin, "keras3_bfloat16", "lstm")


def test_an_unzipped_keras_model(tmp_path):
    zipfile.ZipFile(SAVED / "keras3/model.keras").extractall(tmp_path)
    module = suggested(load_keras, tmp_path, name="hard")
    load_keras(module, tmp_path, name="hard")
    assert_replays(module, "keras3", "hard")


GRUS = "SequentialRNNCell(GRUCell(3, 4, reset_after=False), GRUCell(4, 4, reset_after=False))"
TF0 = {
    "deep": "RNN(3, 1, 11)",
    "stack": "LSTM(None, 4, 2)",
    "projected": "LSTMPCell(3, 4, 2, peepholes=True)",
    "two_stacks": f"BidirectionalCell({GRUS}, {GRUS})",
}
TF1 = TF0 | {
    "levels": "LSTM(3, 4, 2, bidirectional=True)",
    "block_lstm": "LSTM(3, 4)",
    "block_gru": "GRUCell(3, 4, reset_after=False)",
    "old_block_gru": "GRUCell(3, 4, reset_after=False)",
    "cudnn_lstm": "LSTM(3, 4)",
    "cudnn_gru": "GRU(3, 4)",
    "renamed/rnn/memory": "LSTM(3, 4)",
    "keras": "GRUCell(3, 4, reset_after=False, recurrent_activation='hard_sigmoid_keras2')",
}


@pytest.mark.parametrize("file", ["variables.npz", *with_tensorflow("model.ckpt-7")])
@pytest.mark.parametrize(("folder", "modules"), [("tf0", TF0), ("tf1", TF1)], ids=["0.12", "1.15"])
def test_tf1(folder, modules, file):
    for name, code in modules.items():
        module = build(code)
        load_tf1(module, SAVED / folder / file, name=name)
        assert_replays(module, folder, name.partition("/")[0])
    for name in ("projected", "two_stacks"):
        module = suggested(load_tf1, SAVED / folder / file, name=name)
        load_tf1(module, SAVED / folder / file, name=name)
        assert_replays(module, folder, name)


@pytest.mark.parametrize("folder", ["tf0", "tf1"])
def test_optimizers_slots_in_a_mapping(folder):
    with np.load(SAVED / folder / "variables.npz") as file:
        variables = {key: x for key, x in file.items() if key.startswith(("stack/", "beta"))}
    assert len(variables) == 14
    module = rnncells.LSTM(3, 4, 2)
    load_tf1(module, variables)
    assert_replays(module, folder, "stack")


@needs_tensorflow
def test_the_ways_to_point_at_a_checkpoint(tmp_path):
    (tmp_path / "variables").mkdir()
    parts = sorted((SAVED / "tf1").glob("model.ckpt-7.*"))
    for part in parts:
        shutil.copy(part, tmp_path / "variables" / f"variables{part.suffix}")
    (tmp_path / "saved_model.pb").touch()
    folders = [SAVED / "tf1", SAVED / "tf1/checkpoint", tmp_path, tmp_path / "variables"]
    with open(parts[0], "rb") as file:
        for source in (*parts, *folders, str(tmp_path / "saved_model.pb"), file):
            module = rnncells.LSTM(3, 4, 2)
            load_tf1(module, source, name="stack")
            assert_replays(module, "tf1", "stack")


def test_tf1_cells_that_are_not_ours_or_in_no_known_order():
    path, cell = SAVED / "tf1/variables.npz", rnncells.LSTMCell(3, 4)
    assert_refused(load_tf1, cell, path, "forget/gamma.* is extra", name="normed")
    variables = {
        f"model/{part}/lstm_cell/{key}": np.ones(shape)
        for part in ("encoder", "decoder")
        for key, shape in (("kernel", (4, 8)), ("bias", 8))
    }
    layer = rnncells.LSTM(2, 2, 2)
    assert_refused(load_tf1, layer, variables, "does not record whether", name="model")
    load_tf1(layer, variables, name=["encoder", "decoder"])


@pytest.mark.parametrize("file", ["model.params", "exported-0000.params"])
def test_a_whole_gluon_model(file):
    modules = {
        "encoder": "LSTM(None, 4, 2, bidirectional=True)",
        "decoder": "GRU(3, 4)",
        "cells": "SequentialRNNCell(LSTMCell(3, 4), DropoutCell(0.0), GRUCell(4, 2))",
    }
    for name, code in modules.items():
        for module in (build(code), suggested(load_gluon, SAVED / "gluon" / file, name=name)):
            load_gluon(module, SAVED / "gluon" / file, name=name)
            assert_replays(module, "gluon", name)


@pytest.mark.parametrize("file", ["flat-0000.params", "gates-0000.params"])
def test_mxnets_symbols(file):
    module = rnncells.GRU(None, 4, 2)
    load_gluon(module, SAVED / "symbols" / file)
    assert_replays(module, "symbols", "stack")
    assert_refused(load_gluon, rnncells.GRU(3, 5, 2), SAVED / "symbols" / file, "gru_l1.*: ")


@pytest.mark.parametrize("file", ["traced.onnx", "sliced.onnx", "dynamo.onnx", "ours.onnx"])
def test_onnx_from_torch(file):
    modules = {
        "encoder": "LSTM(None, 4, 2, bidirectional=True)",
        "decoder": "GRU(3, 4)",
        "bare": "GRU(3, 4, bias=False)",
    }
    for name, code in modules.items():
        for module in (build(code), suggested(load_onnx, SAVED / "torch" / file, name=name)):
            load_onnx(module, SAVED / "torch" / file, name=name)
            assert_replays(module, "torch", name)


def test_onnx_from_tf2onnx():
    module = suggested(load_onnx, SAVED / "tf2onnx/model.onnx")
    load_onnx(module, SAVED / "tf2onnx/model.onnx")
    assert_replays(module, "tf2onnx", "stack")


class Pipe(io.RawIOBase):
    def __init__(self, data):
        self.readall = lambda: data

    def read(self, size=-1):
        return self.readall()


@pytest.mark.parametrize(
    ("load", "path", "name"),
    [
        (load_keras, "keras3/model.keras", "plain_gru"),
        (load_keras, "keras3/model.h5", "plain_gru"),
        (load_tf1, "tf1/variables.npz", "cudnn_gru"),
        (load_gluon, "gluon/model.params", "decoder"),
        (load_onnx, "torch/traced.onnx", "decoder"),
    ],
)
def test_open_files(load, path, name):
    data = (SAVED / path).read_bytes()
    with open(SAVED / path, "rb") as file, open(SAVED / path) as text:
        for source in (file, file, io.BytesIO(data), Pipe(data)):
            module = torch.nn.GRU(3, 4)
            load(module, source, name=name)
            assert_replays(module, path.partition("/")[0], name)
        assert_refused(load, module, text, "binary file", TypeError, name=name)


def test_a_layer_that_two_nested_models_share_keeps_its_options():
    module = suggested(load_keras, SUBCLASSED / "shared.keras")
    load_keras(module, SUBCLASSED / "shared.keras")
    assert_replays(module, SUBCLASSED.name, "shared")


@needs_tensorflow
def test_the_options_of_a_subclassed_model_in_a_saved_model():
    path, names = SUBCLASSED / "saved_model", ["lstm", "bidirectional"]
    module = suggested(load_keras, path, name=names)
    load_keras(module, path, name=names)
    assert_replays(module, SUBCLASSED.name, "subclassed")


@needs_tensorflow
def test_the_keywords_of_a_checkpoint_have_no_order():
    layer = rnncells.LSTM(3, 3, 2)
    assert_refused(load_tf1, layer, SUBCLASSED / "parts", "does not record whether")
    load_tf1(layer, SUBCLASSED / "parts", name=["encoder", "decoder"])
    assert_replays(layer, SUBCLASSED.name, "parts")
