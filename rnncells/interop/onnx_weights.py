"""Stores the weights of our RNN, GRU and LSTM nodes in ONNX's layout, as initializers.

The export holds torch's parameters, and nodes that rearrange them. Its optimizer computes those
nodes only for tiny tensors, and ONNX Runtime's quantizer passes over a weight that is computed.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

MARK = {"rnncells.stock_loop": "1"}  # in the metadata of our nodes

# Other nodes stay, since the result of one that scales int8 weights is four times their size.
_REARRANGING = frozenset(("Concat", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"))


@functools.cache
def fold_when_optimized() -> None:
    """Extends the exporter's last pass, since a model has no way to bring a pass of its own."""
    optimize = torch.onnx.ONNXProgram.optimize

    @functools.wraps(optimize)
    def optimize_and_fold(self: torch.onnx.ONNXProgram) -> None:
        optimize(self)
        _fold(self.model)

    torch.onnx.ONNXProgram.optimize = optimize_and_fold  # type: ignore[method-assign]


def _fold(model: Any) -> None:
    from onnxscript import optimizer

    ours = [x for x in model.graph.all_nodes() if MARK.items() <= x.metadata_props.items()]
    values, chosen = [value for x in ours for value in x.inputs[1:4]], set()
    while values:
        source = (value := values.pop()) and value.producer()
        if source is not None and source.op_type in _REARRANGING and source not in chosen:
            chosen.add(source)
            values += source.inputs
    if chosen:
        optimizer.fold_constants(
            model, should_fold=chosen.__contains__, output_size_limit=sys.maxsize
        )
        optimizer.remove_unused_nodes(model)
