"""``load_onnx`` on graphs that are built here; ONNX Runtime gives the expected outputs."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

import rnncells
from helpers.saved import SAVED, assert_refused, suggested
from rnncells.interop import load_onnx, onnx_loading

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-2, 2, (5, 2, 3)).astype("float32")
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]


def weights(operator="LSTM", directions=1):
    rows = 4 * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
    shapes = {"W": (rows, 3), "R": (rows, 4), "B": (2 * rows,), "P": (12,)}
    return {k: RANDOM.uniform(-1, 1, (directions, *x)).astype("f4") for k, x in shapes.items()}


def recurrent(operator="LSTM", inputs=("W", "R", "B"), output="y", **attributes):
    return make_node(operator, ["x", *inputs], [output], hidden_size=4, **attributes)


def graph_of(nodes, arrays, inputs=("x",), output="y"):
    x, y = ([helper.make_tensor_value_info(n, 1, None) for n in ns] for ns in (inputs, [output]))
    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items()]
    return helper.make_graph(nodes, "graph", x, y, stored)


def model_of(nodes, arrays, functions=()):
    graph = graph_of(nodes, arrays)
    return helper.make_model(graph, opset_imports=OPSETS, ir_version=10, functions=functions)


def as_file(model):
    return io.BytesIO(model.SerializeToString())


@rnncells.use_backend("reference")
def assert_loads(model, reverse=False):
    module = suggested(load_onnx, as_file(model))
    load_onnx(module, as_file(model))
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})
    cell = module if isinstance(module, rnncells.Cell) else module.unfuse()
    ours, _ = cell.unroll(torch.from_numpy(X), reverse=reverse)
    expected = torch.from_numpy(y).transpose(1, 2).flatten(2)
    torch.testing.assert_close(ours.detach(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("RNN", "WRB", {"activations": ["Relu"]}),
        (
            "RNN",
            "WR",
            {"activations": ["Affine"], "activation_alpha": [0.5], "activation_beta": [1.0]},
        ),
        ("GRU", "WRB", {}),
        ("GRU", "WRB", {"linear_before_reset": 1, "direction": "reverse"}),
        ("GRU", "WRB", {"activations": ["HardSigmoid", "Softsign"]}),
        ("LSTM", [*"WRB", "", "", "", "P"], {"direction": "bidirectional"}),
        (
            "GRU",
            "WRB",
            {
                "direction": "bidirectional",
                "activations": ["Sigmoid", "LeakyRelu", "HardSigmoid", "ScaledTanh"],
                "activation_alpha": [0.1, 0.25, 0.9],
                "activation_beta": [0.4, 0.7],
            },
        ),
    ],
)
def test_options(operator, inputs, attributes):
    direction = attributes.get("direction")
    arrays = weights(operator, 2 if direction == "bidirectional" else 1)
    model = model_of([recurrent(operator, inputs, **attributes)], arrays)
    assert_loads(model, reverse=direction == "reverse")


def test_weights_behind_other_nodes():
    arrays = weights()
    nodes = [
        make_node(
            "Constant", [], ["half"], value=numpy_helper.from_array(arrays["W"].astype("f2"))
        ),
        make_node("Cast", ["half"], ["wide"], to=TensorProto.FLOAT),
        make_node("Identity", ["wide"], ["W"]),
        make_node("DequantizeLinear", ["bytes", "scale"], ["R"]),
        make_node("Constant", [], ["size"], value_ints=[1, 32]),
        make_node("Reshape", ["flat", "size"], ["B"]),
        recurrent(),
    ]
    stored = {"bytes": (arrays["R"] * 100).astype("i1"), "scale": np.float32(0.01)}
    assert_loads(model_of(nodes, stored | {"flat": arrays["B"][0]}))


def test_nodes_in_a_branch_and_in_a_function():
    then = graph_of([recurrent(output="then")], {}, (), "then")
    other = graph_of([make_node("Identity", ["x"], ["other"])], {}, (), "other")
    branch = make_node("If", ["yes"], ["y"], then_branch=then, else_branch=other)
    assert_loads(model_of([branch], weights() | {"yes": True}))
    function = helper.make_function("local", "f", [*"xWRB"], ["y"], [recurrent()], OPSETS)
    call = make_node("f", [*"xWRB"], ["y"], domain="local")
    assert_loads(model_of([call], weights(), [function]))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"clip": 1.0}, "it clips"),
        ({"input_forget": 1}, "it couples"),
        ({"activations": ["Sigmoid", "Tanh", "Relu"]}, "another for c"),
        ({"activations": ["HardSigmoid", "Tanh", "Tanh"]}, 'activation="hard_sigmoid_keras2"'),
        ({"direction": "reverse"}, "runs backward"),
        ({"direction": "bidirectional"}, "not those of a bidirectional node"),
        ({"inputs": ["x", "R"]}, "depend on the input x"),
        ({"inputs": ["W"]}, "R is missing"),
        ({"inputs": [*"WRB", "", "", "", "P"]}, "peephole_weight of y is extra"),
    ],
)
def test_nodes_that_a_layer_is_not(attributes, message):
    file = as_file(model_of([recurrent(**attributes)], weights()))
    assert_refused(load_onnx, rnncells.LSTM(3, 4), file, message)


def test_graphs_that_ask_for_more_than_they_hold():
    layer, arrays = rnncells.LSTM(3, 4), weights() | {"size": [1, 16, 2**40]}
    model = model_of([recurrent()], arrays)
    model.graph.initializer[0].dims[2] = 2**40
    assert_refused(load_onnx, layer, as_file(model), "W claims the shape")
    for node, message in [
        (make_node("ConstantOfShape", ["size"], ["V"]), "V claims the shape"),
        (make_node("Identity", ["V"], ["V"]), "cannot read"),
        (make_node("Loop", ["size"], ["V"]), "come from a Loop node"),
    ]:
        model = model_of([node, recurrent(inputs="VRB")], arrays)
        assert_refused(load_onnx, layer, as_file(model), message)
    calls = [[make_node(f"f{i}", ["x"], [y], domain="local") for y in "ty"] for i in range(41)]
    doubling = [
        helper.make_function("local", f"f{i}", ["x"], ["y"], calls[i + 1], OPSETS)
        for i in range(40)
    ]
    assert_refused(load_onnx, layer, as_file(model_of(calls[0], {}, doubling)), "inlined claims")


def test_weights_in_a_second_file_must_lie_beside_the_model(tmp_path):
    layer, path = rnncells.GRU(3, 4), SAVED / "torch/dynamo.onnx"
    assert_refused(load_onnx, layer, io.BytesIO(path.read_bytes()), "pass the model's path")
    (tmp_path / "inner").mkdir()
    (tmp_path / "data").write_bytes(path.with_suffix(".onnx.data").read_bytes())
    (tmp_path / "inner/link").symlink_to(tmp_path / "data")
    for location in ("../data", str(tmp_path / "data"), "link"):
        model = onnx.load(path, load_external_data=False)
        for entry in (x for tensor in model.graph.initializer for x in tensor.external_data):
            entry.value = location if entry.key == "location" else entry.value
        (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
        assert_refused(
            load_onnx, layer, tmp_path / "inner/model.onnx", "cannot read", name="decoder"
        )


def test_the_steps_of_an_unrolled_loop_convert_their_weights_once():
    nodes = [recurrent(output="first"), recurrent(), recurrent(output="clipped", clip=1.0)]
    first, second, clipped = onnx_loading._read(as_file(model_of(nodes, weights()))).cells
    assert (first.name, second.name) == ("first", "y") and first.weights is second.weights
    assert clipped.obstacle and not second.obstacle


@pytest.mark.parametrize("value", [0.0, 0.5])
def test_a_stored_initial_state_gives_a_warning(value, recwarn):
    nodes = [make_node("Expand", ["h", "x"], ["rows"]), recurrent(inputs=[*"WRB", "", "rows"])]
    model = model_of(nodes, weights() | {"h": np.full((1, 1, 4), value, "f4")})
    load_onnx(rnncells.LSTM(3, 4), as_file(model))
    assert any("stored state" in str(x.message) for x in recwarn) == bool(value)


def test_a_quantized_node_is_not_passed_over():
    nodes = [recurrent("DynamicQuantizeLSTM", output="low", domain="com.microsoft"), recurrent()]
    file = as_file(model_of(nodes, weights()))
    assert_refused(load_onnx, rnncells.LSTM(3, 4), file, "low cannot be loaded.*quantized")
