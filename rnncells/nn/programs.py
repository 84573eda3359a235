"""An exported program without anything of rnncells, for other runtimes and converters."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.export import ExportedProgram

from rnncells.cells.gated import LSTMState
from rnncells.compat.trees import tree_flatten, tree_map, tree_unflatten
from rnncells.runtime import operators


def reverted(program: ExportedProgram) -> ExportedProgram:
    """A new program, whose loops are torch's operators and whose ``LSTMState`` is a tuple."""
    if preserved := [x.fqn for x in program.module_call_graph if x.fqn and x.signature]:
        raise ValueError(  # torch loses track of the nodes that a signature names
            f"revert cannot keep the call signatures of {preserved}; "
            "export without preserve_module_call_signature"
        )
    # Masks bring in these two operators, on which Core ML's converter fails.
    awkward = (torch.ops.aten.new_zeros.default, torch.ops.aten.__and__.Tensor)
    table = torch.export.default_decompositions()
    new = program.run_decompositions({op: table[op] for op in awkward} | operators.decompositions())
    for entry in new.module_call_graph:
        if (old := entry.signature) is not None:
            specs = {"in_spec": _plain_spec(old.in_spec), "out_spec": _plain_spec(old.out_spec)}
            entry.signature = dataclasses.replace(old, **specs)
    if program.example_inputs is not None:
        new.example_inputs = _plain(program.example_inputs)
    return new


def _plain(tree: Any) -> Any:
    def is_state(x: Any) -> bool:
        return type(x) is LSTMState

    return tree_map(lambda x: tuple(x) if is_state(x) else x, tree, is_leaf=is_state)


def _plain_spec(spec: Any) -> Any:
    return tree_flatten(_plain(tree_unflatten([0] * spec.num_leaves, spec)))[1]
