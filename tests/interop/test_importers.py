"""The importers: weights as people have them, and sources that are wrong."""

import io
import pickle
import struct
import zipfile

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

import rnncells
from helpers.golden import DATA, Case
from helpers.saved import assert_refused
from rnncells.interop import load_gluon, load_keras, load_tf1

FUSED = Case("gluon_fused_lstm_l3_bi")
V1, V2 = (DATA / f"gluon_fused_lstm_l3_bi{kind}.params" for kind in (".v1", ""))
LOADERS = {"gluon_bi_stack": load_gluon, "tf1_multi": load_tf1, "keras_bi_lstm": load_keras}


def assert_same(module, expected, tolerance=0):
    ours, theirs = list(module.parameters()), list(expected.parameters())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def layer():
    return rnncells.LSTM(4, 6, 3, bidirectional=True)


def weights_of(stack, prefix=""):
    return {prefix + key: value.numpy() for key, value in stack.state_dict().items()}


@pytest.mark.parametrize("form", [lambda m: m, lambda m: rnncells.Recurrent(m.unfuse())])
@pytest.mark.parametrize(
    "source",
    [
        V1,
        str(V2),
        {"arg:encoder_lstm_parameters": FUSED.arrays["param.rnn_param"]},
        {f"net0_lstm0_{key}": value for key, value in FUSED.group("split.").items()},
        weights_of(FUSED.loaded().unfuse(), "model.rnn."),
    ],
    ids=["1.9", "2.0", "symbol", "pieces", "cells"],
)
def test_gluons_names_for_a_fused_layer(source, form):
    module = form(layer())
    load_gluon(module, source)
    assert_same(module, FUSED.loaded())


def test_a_fused_layer_inside_a_tree():
    for source in (
        {"0.base_cell.rnn_param": FUSED.arrays["param.rnn_param"]},
        weights_of(FUSED.loaded().unfuse(), "0.base_cell._unfused."),
    ):
        module = rnncells.SequentialRNNCell(rnncells.ResidualCell(layer()))
        load_gluon(module, source)
        assert_same(module, FUSED.loaded())


@pytest.mark.parametrize("dtype", ["float64", "float16", ">f4"])
@pytest.mark.parametrize("name", LOADERS)
def test_prefixes_dtypes_and_files(name, dtype, tmp_path):
    case = Case(name)
    weights = {
        f"my_model/arr_{key}:0" if key.isdigit() else f"my_model/{key}:0": x.astype(dtype, "F")
        for key, x in reversed(case.group("param.").items())
    }
    np.savez_compressed(tmp_path / "weights.npz", **weights)
    for source in (weights, tmp_path / "weights.npz", str(tmp_path / "weights.npz")):
        module = case.build()
        LOADERS[name](module, source)
        assert_same(module, case.loaded(), 1e-3 if dtype == "float16" else 0)
    assert all(np.array_equal(x, np.load(source)[key]) for key, x in weights.items())


@pytest.mark.parametrize("name", ["tf1_bi_lstm_lengths", "keras_bi_lstm"])
def test_tf1_and_keras_fill_layers(name):
    case = Case(name)
    module = case.load(rnncells.LSTM(None, 6, bidirectional=True), case.group("param."))
    assert_same(module, case.loaded())


def tf1_lstms(*scopes):
    shapes = {"kernel": (6, 8), "bias": (8,)}
    return {
        f"{scope}/lstm_cell/{name}": np.full(shape, i)
        for i, scope in enumerate(scopes)
        for name, shape in shapes.items()
    }


def test_tf1_matches_by_level_and_direction():
    module, pairs = rnncells.LSTM(4, 2, 2, bidirectional=True), ["0 fw", "0 bw", "1 fw", "1 bw"]
    load_tf1(module, tf1_lstms(*(f"s/cell_{p[0]}/bidirectional_rnn/{p[2:]}" for p in pairs)), 0.5)
    assert [weights[0].unique().item() for weights in module.all_weights] == [0, 1, 2, 3]
    assert module.bias_ih_l1.tolist() == [2, 2, 2.5, 2.5, 2, 2, 2, 2]
    assert not module.bias_hh_l1.any()
    two_stacks = tf1_lstms(*(f"s/{p[2:]}/multi_rnn_cell/cell_{p[0]}" for p in pairs))
    two_stacks |= {key: x[:4] for key, x in two_stacks.items() if "1/lstm_cell/kernel" in key}
    assert_refused(load_tf1, module, two_stacks, r"cell_1/.* must have shape \(6, 8\), got \(4, 8")
    stack = rnncells.SequentialRNNCell(
        rnncells.LSTMCell(4, 2), rnncells.DropoutCell(0.1), rnncells.LSTMCell(4, 2)
    )
    load_tf1(stack, tf1_lstms("cell_1", "cell_0"))
    assert (stack[0].i2h_weight == 1).all() and (stack[2].i2h_weight == 0).all()
    assert_refused(load_tf1, stack[0], tf1_lstms("a", "b"), "a/lstm_cell/kernel or b/.* is extra")


def test_keras_arrays_are_sorted_by_number_or_named_in_order(tmp_path):
    module = rnncells.RNN(1, 1, 4)
    np.savez(tmp_path / "w.npz", *[np.full((1,) if i % 3 == 2 else (1, 1), i) for i in range(12)])
    load_keras(module, tmp_path / "w.npz")
    assert [weight.item() for weights in module.all_weights for weight in weights[:3]] == [
        *range(12)
    ]
    cell = rnncells.RNNCell(1, 1, bias=False)
    named = {"rnn/kernel:0": [[1]], "rnn/recurrent_kernel:0": [[2]]}
    load_keras(cell, named)
    assert cell.h2h_weight.item() == 2
    assert_refused(load_keras, cell, dict(reversed(named.items())), "expected kernel as weight 0")
    both = {
        f"{side}_rnn/{name}": x for side in ("backward", "forward") for name, x in named.items()
    }
    layer = rnncells.RNN(1, 1, bias=False, bidirectional=True)
    assert_refused(load_keras, layer, both, "forward direction first")


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("gluon_bi_stack", "r_cell.1.h2h_bias"),
        ("tf1_multi", "cell_2/.*projection/kernel"),
        ("keras_bi_lstm", r"weight 5 \(bias\)"),
    ],
)
def test_a_wrong_weight_is_named_and_changes_nothing(name, label):
    case, load = Case(name), LOADERS[name]
    module = case.loaded()
    *others, (key, last) = ((key, x + 1) for key, x in case.group("param.").items())
    assert_refused(load, module, dict(others), f"{label} is missing")
    assert_refused(load, module, dict(others) | {key: last[1:]}, f"{label} must have shape")
    assert_refused(load, module, dict(others) | {key: last, "6": last}, "6 is extra")
    assert_refused(load, module, dict(others) | {key: last * 1j}, f"{key} must", TypeError)
    lazy = case.build()
    with pytest.raises(ValueError):
        load(lazy, dict(others))
    assert torch.nn.parameter.is_lazy(next(lazy.parameters()))


@pytest.mark.parametrize(
    ("name", "load", "reset_after"),
    [
        ("gluon_gru", load_gluon, False),
        ("tf1_gru", load_tf1, True),
        ("keras_gru_reset_after", load_keras, False),
        ("keras_gru_reset_before", load_keras, True),
    ],
)
def test_the_other_form_of_gru_is_refused(name, load, reset_after):
    cell = rnncells.GRUCell(4, 6, reset_after=reset_after)
    assert_refused(load, cell, Case(name).group("param."), f"has reset_after={not reset_after};")


def test_a_pruned_weight_is_refused():
    assert_refused(load_gluon, prune.identity(layer(), "bias_hh_l2"), V1, "bias_hh_l2 must be a")


@pytest.mark.parametrize("path", [V1, V2])
def test_truncated_files(path, tmp_path):
    data, module = path.read_bytes(), layer()
    for size in (*range(70), *range(70, len(data), 397), len(data) - 1):
        (tmp_path / "cut.params").write_bytes(data[:size])
        assert_refused(load_gluon, module, tmp_path / "cut.params", "cut.params")


@pytest.mark.parametrize(
    ("offset", "message"),
    [(16, "number of arrays is given as"), (32, "array 0 is not"), (36, "array 0 needs")],
)
def test_a_size_beyond_a_params_file(offset, message, tmp_path):
    data = bytearray(V1.read_bytes())
    struct.pack_into("<Q", data, offset, 2**60 + 2**30)
    (tmp_path / "w.params").write_bytes(data)
    assert_refused(load_gluon, layer(), tmp_path / "w.params", message)


@pytest.mark.parametrize("load", LOADERS.values())
def test_foreign_files(load, tmp_path):
    module, path, header = layer(), tmp_path / "w.npz", io.BytesIO()
    path.write_bytes(pickle.dumps({"kernel": [1.0]}))
    assert_refused(load, module, path, "w.npz is not an .npz")
    torch.save(module.state_dict(), path)
    assert_refused(load, module, path, "w.npz: it holds .*data.pkl")
    np.savez(path, kernel=np.array([{}]))
    assert_refused(load, module, path, "w.npz: kernel holds pickled objects")
    fields = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("kernel.npy", header.getvalue())
    assert_refused(load, module, path, "w.npz: kernel claims the shape")
    assert_refused(load, module, tmp_path / "absent.npz", "absent.npz", FileNotFoundError)
    assert_refused(load, module, None, "source must be", TypeError)
