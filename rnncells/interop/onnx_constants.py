"""Computes the weights of an ONNX node, which exporters often leave behind a few other nodes."""

from __future__ import annotations

from typing import Any

from rnncells.interop import sources

# What exporters and quantizers put between a stored tensor and a node. None of them loops.
_OPERATORS = {
    *("Identity", "Cast", "CastLike", "Constant", "ConstantOfShape", "Shape"),
    *("Slice", "Split", "Gather", "Concat", "Pad", "Expand", "Tile"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "ReduceL2"),
    *("QuantizeLinear", "DequantizeLinear"),
}
DOMAINS = ("", "ai.onnx")


class NotConstant(Exception):
    """The value is known only when the model runs."""


class Constants:
    """The values of one graph that do not depend on the model's inputs."""

    def __init__(
        self, graph: Any, opset: int, folder: str | None, budget: sources.Budget, outer: Any = None
    ) -> None:
        self.onnx = sources.library("onnx", "onnx")
        self.opset, self.folder, self.budget, self.outer = opset, folder, budget, outer
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = {value.name for value in graph.input}
        self.nodes = {name: node for node in graph.node for name in node.output}
        self.values: dict[str, Any] = {}

    def inside(self, graph: Any) -> Constants:
        """Of a branch or a loop's body, which sees this graph's values."""
        return Constants(graph, self.opset, self.folder, self.budget, self)

    def get(self, name: str) -> Any:
        """A NumPy array."""
        if name in self.values:
            return self.values[name]
        if name in self.stored:
            self.values[name] = self._array(self.stored[name])
        elif name in self.nodes:
            self._run(self.nodes[name])
        elif self.outer is not None and name not in self.inputs:
            return self.outer.get(name)
        else:
            raise NotConstant(f"its weights depend on the input {name}")
        return self.values[name]

    def before_broadcast(self, name: str) -> Any:
        """The value before it is repeated for each row, as the batch size is seldom constant."""
        node = self.nodes.get(name)
        if node is not None and node.op_type in ("Expand", "Tile", "Slice", "Unsqueeze"):
            return self.before_broadcast(node.input[0])
        return self.get(name)

    def _array(self, tensor: Any) -> Any:
        if not self.onnx.external_data_helper.uses_external_data(tensor):
            self.budget.claim(tensor.name, tensor.dims)
            return self.onnx.numpy_helper.to_array(tensor)
        if self.folder is None:
            raise ValueError(f"{tensor.name} lies in a second file; pass the model's path")
        # onnx refuses a link, a path that leaves the folder, and a range beyond the file.
        array = self.onnx.numpy_helper.to_array(tensor, self.folder)
        self.budget.add(array.nbytes)
        return array

    def _run(self, node: Any) -> None:
        if node.op_type not in _OPERATORS or node.domain not in DOMAINS:
            raise NotConstant(f"its weights come from a {node.op_type} node")
        inputs = {name: self.get(name) for name in node.input if name}
        tensors = [self._array(x.t) for x in node.attribute if x.HasField("t")]
        if node.op_type == "Constant" and tensors:
            self.values[node.output[0]] = tensors[0]
            return
        self._claim_outputs(node, inputs)
        from onnx.reference import ReferenceEvaluator

        helper, untyped = self.onnx.helper, self.onnx.helper.make_empty_tensor_value_info
        graph = helper.make_graph(
            [node], "one", [*map(untyped, inputs)], [*map(untyped, node.output)]
        )
        # The evaluator has the quantizing operators only from opset 19 on, which extends them.
        opset = max(self.opset, 19) if node.op_type.endswith("Linear") else self.opset
        results = ReferenceEvaluator(graph, opsets={node.domain: opset}).run(None, inputs)
        self.values |= zip(node.output, results, strict=True)

    def _claim_outputs(self, node: Any, inputs: dict[str, Any]) -> None:
        """Before the node runs, since a few bytes can ask for an array of any size."""
        onnx = self.onnx
        data = {name: onnx.numpy_helper.from_array(x, name) for name, x in inputs.items()}
        types = {
            name: onnx.helper.make_tensor_type_proto(x.data_type, x.dims)
            for name, x in data.items()
        }
        schema, opsets = (
            onnx.defs.get_schema(node.op_type, self.opset),
            [onnx.helper.make_opsetid("", self.opset)],
        )
        outputs = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
        for name in node.output:
            output = outputs[name].tensor_type
            if not (
                output.HasField("shape") and all(x.HasField("dim_value") for x in output.shape.dim)
            ):
                raise NotConstant(f"the size of its weight {name} is not known beforehand")
            self.budget.claim(name, [axis.dim_value for axis in output.shape.dim], 4)
