"""Loading from files: choices that do not fit, options that differ, and files that are wrong."""

import io
import json
import shutil
import struct
import sys
import zipfile

import h5py
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import rnncells
from helpers.isolated import isolated, linux_only
from helpers.saved import SAVED, assert_refused, assert_replays, needs_tensorflow, suggested
from rnncells.interop import load_gluon, load_keras, load_onnx, load_tf1

KERAS2, KERAS3 = SAVED / "keras2_15/model.h5", SAVED / "keras3/model.keras"
RANDOM = np.random.default_rng(0)


def draw(*shape):
    return RANDOM.uniform(-1, 1, shape).astype("float32")


def old_keras_file(path, layers, **attributes):
    """``layers`` maps each layer's name to its weights by name."""
    with h5py.File(path, "w") as file:
        file.attrs.update({"keras_version": "2.15.0", "layer_names": [*layers], **attributes})
        for layer, weights in layers.items():
            file.create_group(layer).attrs["weight_names"] = [*weights]
            for name, values in weights.items():
                file[f"{layer}/{name}"] = values
    return path


def lstm_weights(scope, size=2):
    shapes = {"kernel": (size, 4 * size), "recurrent_kernel": (size, 4 * size), "bias": (4 * size,)}
    return {f"{scope}/{role}:0": draw(*shape) for role, shape in shapes.items()}


def edited(tmp_path, layer, **options):
    """Keras 2's whole model, with other options recorded for one layer."""
    path = shutil.copy(KERAS2, tmp_path)
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        next(x for x in config["config"]["layers"] if x["name"] == layer)["config"] |= options
        file.attrs["model_config"] = json.dumps(config)
    return path


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        (None, "it has 1 forward and 0 backward cells, but the file has 12 forward and 2"),
        ("plain", "no recurrent layer is called 'plain'"),
        ("dense", "no recurrent layer is called 'dense'"),
        ("plain_gru", "must be of the kind LSTM, got GRU"),
        ("upper", r"must have shape \(16, 3\), got \(12, 3\)"),
        ("back", "runs backward"),
    ],
)
def test_a_choice_that_does_not_fit_lists_the_layers(name, reason):
    message = assert_refused(load_keras, rnncells.LSTM(3, 4), KERAS2, reason, name=name)
    assert "\n  inner/lower: LSTM 3 -> 3\n" in message
    assert "\n  both/backward_gru: GRU 3 -> 4, backward\n" in message


def test_names(tmp_path):
    layers = {x: lstm_weights("lstm") | lstm_weights(f"{x}_top") for x in ("encoder", "decoder")}
    path, layer = old_keras_file(tmp_path / "w.h5", layers), rnncells.LSTM(2, 2, 2)
    assert_refused(load_keras, layer, path, "encoder/lstm or decoder/lstm", name="lstm")
    load_keras(layer, path, name=("decoder/lstm", "encoder_top"))
    assert np.array_equal(layer.bias_ih_l0.detach(), layers["decoder"]["lstm/bias:0"])
    assert np.array_equal(layer.bias_ih_l1.detach(), layers["encoder"]["encoder_top/bias:0"])
    assert_refused(load_keras, layer, path, "name must be a string", TypeError, name=0)
    assert_refused(load_keras, layer, path, "name must not be empty", name=[])
    assert_refused(load_keras, layer, [], "needs a file", name="lstm")
    assert_refused(load_keras, layer, old_keras_file(path, {"a": {}}), "holds no recurrent layer")


def test_a_stack_and_a_bidirectional_layer_of_the_same_shapes_are_told_apart(tmp_path):
    stack, both = rnncells.LSTM(2, 2, 2), rnncells.LSTM(2, 2, bidirectional=True)
    halves = {"b": lstm_weights("b/forward_lstm") | lstm_weights("b/backward_lstm")}
    path = old_keras_file(tmp_path / "w.h5", halves)
    assert_refused(load_keras, stack, path, "1 forward and 1 backward")
    load_keras(rnncells.LSTM(2, 2), path, name="backward_lstm")
    old_keras_file(path, {name: lstm_weights(name) for name in "ab"})
    assert_refused(load_keras, both, path, "2 forward and 0 backward")
    load_keras(both, path, name=["a", "b"])


def test_the_attributes_of_a_subclassed_model_have_no_order(tmp_path):
    path, stack = tmp_path / "model.weights.h5", rnncells.LSTM(2, 2, 2)
    with h5py.File(path, "w") as file:
        for attribute, name in (("decoder", "lstm_1"), ("encoder", "lstm")):
            file.create_group(f"{attribute}/vars").attrs["name"] = name
            for i, values in enumerate(lstm_weights(name).values()):
                file[f"{attribute}/cell/vars/{i}"] = values
    assert_refused(load_keras, stack, path, "whether decoder or encoder comes first")
    load_keras(stack, path, name=["encoder", "lstm_1"])
    assert not torch.equal(stack.bias_ih_l0, stack.bias_ih_l1)
    assert np.array_equal(stack.bias_ih_l0.detach(), values)


def test_recorded_options_must_be_the_modules():
    for path, form in ((KERAS2, 2), (KERAS3, 3)):
        call = rf'LSTMCell\(3, 4, recurrent_activation="hard_sigmoid_keras{form}"\)$'
        other = rnncells.LSTMCell(3, 4, recurrent_activation=f"hard_sigmoid_keras{5 - form}")
        for module in (rnncells.LSTM(3, 4), other):
            assert_refused(load_keras, module, path, call, name="hard")
    assert_refused(load_keras, rnncells.RNN(3, 4), KERAS3, 'nonlinearity="relu"', name="elman")
    gru = rnncells.GRU(3, 4, bias=False)
    assert_refused(load_keras, gru, KERAS3, "bare has reset_after=False", name="bare")
    conv = rnncells.Conv2DLSTMCell(2, 2, 3, 3)
    assert_refused(load_keras, conv, KERAS3, "conv has i2h_pad='same'", name="conv")
    assert_refused(load_keras, gru, KERAS3, "i2h_bias of plain_gru is extra", name="plain_gru")


def test_a_callable_is_judged_by_its_values():
    cell = rnncells.LSTMCell(3, 4, activation=torch.nn.Tanh(), recurrent_activation=F.hardsigmoid)
    assert_refused(load_keras, cell, KERAS2, "hard_sigmoid_keras2", name="hard")
    load_keras(cell, KERAS3, name="hard")
    assert_replays(cell, "keras3", "hard")


@pytest.mark.parametrize(
    ("recorded", "function"),
    [
        ("linear", lambda x: x),
        ("leaky_relu", lambda x: F.leaky_relu(x, 0.2)),
        ("silu", F.silu),
        ({"module": "keras.activations", "class_name": "function", "config": "relu6"}, F.relu6),
    ],
)
def test_other_activations_of_keras(recorded, function, tmp_path):
    path, x = edited(tmp_path, "elman", activation=recorded), torch.linspace(-7, 7, 12).view(4, 3)
    cell = suggested(load_keras, path, name="elman")
    load_keras(cell, path, name="elman")
    torch.testing.assert_close(cell(x)[0], function(F.linear(x, cell.i2h_weight, cell.i2h_bias)))


def test_the_authors_own_activation_needs_a_callable(tmp_path):
    path = edited(tmp_path, "elman", activation="wiggle")
    assert_refused(load_keras, rnncells.RNN(3, 4), path, "your function for wiggle", name="elman")
    load_keras(rnncells.RNNCell(3, 4, activation=torch.sin), path, name="elman")


def test_warnings_of_what_a_load_cannot_check_or_do(tmp_path):
    with pytest.warns(UserWarning, match="does not record recurrent_activation.*keras2"):
        load_keras(rnncells.LSTM(3, 4), SAVED / "keras2_2/weights.hdf5", name="plain_lstm")
    path = edited(tmp_path, "both", merge_mode="sum")
    with pytest.warns(UserWarning, match="merged by 'sum'"):
        load_keras(rnncells.GRU(3, 4, bidirectional=True), path, name="both")


def test_a_layer_that_cannot_be_loaded_leaves_the_others(tmp_path):
    layers = {name: lstm_weights(name) for name in ("good", "odd", "more")}
    layers["odd"]["odd/kernel:0"] = draw(2, 7)
    layers["more"]["more/gamma:0"] = draw(2)
    path, layer = old_keras_file(tmp_path / "w.h5", layers), rnncells.LSTM(2, 2)
    assert_refused(load_keras, layer, path, r"odd cannot be .* kernel \(2, 7\)", name="odd")
    assert_refused(load_keras, layer, path, "gamma is extra", name="more")
    load_keras(layer, path, name="good")


def test_unnamed_weights_of_the_first_keras_and_long_lists_of_names(tmp_path):
    path = shutil.copy(SAVED / "keras1/weights.hdf5", tmp_path)
    with h5py.File(path, "r+") as file, h5py.File(tmp_path / "0.h5", "w") as first:
        first.attrs["nb_layers"] = 1
        first.create_group("layer_0").attrs["nb_params"] = 12
        for i, name in enumerate(file["hard"].attrs["weight_names"]):
            first[f"layer_0/param_{i}"] = file["hard"][name][()]
        names = file.attrs.pop("layer_names")
        file.attrs.update({"layer_names0": names[:2], "layer_names1": names[2:]})
    for source, name in ((tmp_path / "0.h5", None), (path, "hard")):
        cell = suggested(load_keras, source, name=name)
        load_keras(cell, source, name=name)
        assert_replays(cell, "keras1", "hard")


def outside(group, name, other):
    layout = h5py.VirtualLayout((2, 8), "f4")
    layout[:] = h5py.VirtualSource(other, "a/a/kernel:0", (2, 8))
    group.create_virtual_dataset(name, layout)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda g, n, other: g.__setitem__(n, h5py.ExternalLink(other, "a/a/kernel:0")), "a link"),
        (lambda g, n, other: g.create_dataset(n, (2, 8), "f4", external=other), "another file"),
        (outside, "another file"),
        (lambda g, n, _: g.create_dataset(n, (2**32, 8), "f4", chunks=True), "claims the shape"),
        (lambda g, n, _: g.create_dataset(n, (2, 8), "f4", chunks=True), "claims the shape"),
        (lambda g, n, _: g.create_dataset(n, (2, 8), "f4"), "claims the shape"),
        (
            lambda g, n, _: g.create_dataset(
                n, (2, 8), "f4", maxshape=(None, 8), chunks=(2**26, 8)
            ),
            "a chunk of .* claims the shape",
        ),
        (lambda g, n, _: g.create_dataset(n, data="text"), "must hold numbers"),
        (lambda g, n, _: None, "kernel:0 is missing"),
    ],
)
def test_a_weight_that_is_not_in_the_hdf5_file(write, message, tmp_path):
    other, path = (old_keras_file(tmp_path / x, {"a": lstm_weights("a")}) for x in ("o.h5", "w.h5"))
    with h5py.File(path, "r+") as file:
        del file["a/a/kernel:0"]
        write(file["a/a"], "kernel:0", str(other))
    assert_refused(load_keras, rnncells.LSTM(2, 2), path, message)


def test_an_archive_that_unpacks_to_far_more_than_its_size():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("config.json", bytes(100 << 20))
        archive.writestr("model.weights.h5", b"")
    file.seek(0)
    assert_refused(load_keras, rnncells.LSTM(2, 2), file, "config.json claims")


@pytest.mark.parametrize(
    ("load", "path", "name"),
    [
        (load_keras, "keras3/model.keras", "plain_gru"),
        (load_keras, "keras3/model.weights.h5", "plain_gru"),
        (load_keras, "keras2_15/model.h5", "plain_gru"),
        (load_onnx, "torch/traced.onnx", "decoder"),
    ],
)
def test_files_that_end_early(load, path, name, tmp_path):
    data, cut = (SAVED / path).read_bytes(), tmp_path / "cut"
    for size in (0, 1, 9, 100, len(data) // 2, len(data) - 1):
        cut.write_bytes(data[:size])
        assert_refused(load, rnncells.GRU(3, 4), cut, "/cut", name=name)


@linux_only
def test_a_blank_stretch_among_the_strings_of_an_hdf5_file():
    data = bytearray(KERAS2.read_bytes())
    start = data.index(b"GCOL") + 16
    data[start : start + 64] = bytes(64)
    with pytest.raises(ValueError, match="heap of strings"):
        isolated(load_keras, torch.nn.LSTM(3, 4), io.BytesIO(data), seconds=120)


@pytest.mark.parametrize(
    "part", ["index", pytest.param("data-00000-of-00001", marks=needs_tensorflow)]
)
def test_a_checkpoint_that_ends_early(part, tmp_path):
    shutil.copytree(SAVED / "tf1", tmp_path, dirs_exist_ok=True)
    path = tmp_path / f"model.ckpt-7.{part}"
    path.write_bytes(path.read_bytes()[:500])
    assert_refused(load_tf1, rnncells.LSTM(3, 4, 2), path, "cannot read .*ckpt-7", name="stack")


def test_paths_that_lead_to_no_checkpoint(tmp_path):
    layer = rnncells.LSTM(3, 4)
    assert_refused(load_tf1, layer, tmp_path, "one checkpoint, but it has none")
    for name in ("model.ckpt", "model.ckpt.meta"):
        assert_refused(load_tf1, layer, tmp_path / name, "model.ckpt", FileNotFoundError)


@pytest.mark.parametrize(
    ("load", "path", "library"),
    [
        (load_keras, KERAS3, "h5py"),
        (load_onnx, SAVED / "torch/traced.onnx", "onnx"),
        (load_tf1, SAVED / "tf1", "tensorflow"),
        (load_tf1, SAVED / "tf0", "tensorflow"),
    ],
)
def test_a_missing_library_is_named(load, path, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    assert_refused(load, rnncells.LSTM(3, 4), path, f"pip install {library}", ImportError)


@pytest.mark.parametrize("magic", [b"", struct.pack("<I", 0xF993FAC8)], ids=["0.10", "0.11"])
def test_params_files_before_mxnet_0_12(magic):
    weights, data = {"i2h_weight": draw(2, 3), "h2h_weight": draw(2, 2)}, b""
    for x in weights.values():
        data += (
            magic + struct.pack("<I2q3i" if magic else "<3I3i", 2, *x.shape, 1, 0, 0) + x.tobytes()
        )
    names = b"".join(struct.pack("<Q", 18) + f"arg:rnn_{key}".encode() for key in weights)
    file = io.BytesIO(struct.pack("<3Q", 0x112, 0, 2) + data + struct.pack("<Q", 2) + names)
    cell = rnncells.RNNCell(3, 2, bias=False)
    load_gluon(cell, file)
    assert np.array_equal(cell.i2h_weight.detach(), weights["i2h_weight"])


def npz_of(tensors):
    file = io.BytesIO()
    np.savez(file, **tensors)
    return io.BytesIO(file.getvalue())


def pair_of_cells():
    return rnncells.BidirectionalCell(rnncells.RNNCell(2, 2), rnncells.RNNCell(2, 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: rnncells.LSTMCell(2, 2, peepholes=True, layer_norm=True),
        lambda: rnncells.BidirectionalCell(pair_of_cells(), pair_of_cells()),
    ],
)
def test_a_gluon_file_of_the_module_alone_goes_by_its_names(make):
    saved, module = make(), make()
    load_gluon(module, npz_of(dict(reversed(saved.state_dict().items()))))
    torch.testing.assert_close(module.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("block", ["", "encoder."])
def test_a_gluon_cell_with_more_weights_is_refused(block):
    tensors = rnncells.LSTMCell(2, 2).state_dict(prefix=block) | {f"{block}ln.gamma": draw(8)}
    assert_refused(load_gluon, rnncells.LSTMCell(2, 2), npz_of(tensors), "ln.gamma is extra")


def test_a_stack_of_layers_that_go_backwards_gives_a_warning(tmp_path):
    path = edited(tmp_path, "plain_lstm", go_backwards=True)
    stack = rnncells.SequentialRNNCell(rnncells.LSTMCell(3, 4), rnncells.LSTMCell(3, 4))
    with pytest.warns(UserWarning, match="plain_lstm has go_backwards.* to back last step first"):
        load_keras(stack, path, name=["plain_lstm", "back"])


def test_keras_layers_of_tensorflow_1_have_hard_gates_by_default():
    cell = rnncells.GRUCell(3, 4, reset_after=False)
    with pytest.warns(UserWarning, match="does not record recurrent_activation.*keras2"):
        load_tf1(cell, SAVED / "tf1/variables.npz", name="keras")


def test_a_tf1_cell_with_coupled_gates_is_refused():
    scope = "rnn/coupled_input_forget_gate_lstm_cell"
    variables = {f"{scope}/W_0": draw(8, 12), f"{scope}/B": draw(12)}
    assert_refused(load_tf1, rnncells.LSTM(5, 3), variables, "couples the input", name="rnn")


def test_an_hdf5_file_that_is_open_as_a_mapping(tmp_path):
    layer, bias = rnncells.LSTM(2, 2), draw(8)
    with h5py.File(tmp_path / "arrays.h5", "w") as file:
        file.update({"0": draw(2, 8), "1": draw(2, 8), "2": bias})
        load_keras(layer, file)
    assert np.array_equal(layer.bias_ih_l0.detach(), bias)
