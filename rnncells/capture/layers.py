"""Writes out an LSTM layer that a step calls for a single step, as that layer's cells.

On a CPU torch gives such a layer to oneDNN as a whole, which the tracer cannot see into. Its other
layers, and an LSTM with a projection, come apart into plain operations by themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rnncells.compat import dynamo


def write_out_lstms(graph: fx.Graph) -> None:
    for x in graph.find_nodes(op="call_function", target=torch.lstm):
        sequence, state, _, *options = fx.map_arg(x.args, dynamo.example)
        if not isinstance(options[0], bool):  # the sequence is packed
            continue
        if sequence.shape[int(options[-1])] == 1 and state[0].shape[2] == state[1].shape[2]:
            with graph.inserting_before(x):
                cells = graph.call_function(lstm, x.args)
            cells.meta = x.meta
            x.replace_all_uses_with(cells)
            graph.erase_node(x)


def lstm(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], *options: Any) -> Any:
    """``torch.lstm`` for a sequence of one step."""
    _, levels, dropout, is_training, is_bidirectional, batch_first = options
    directions, finals = 1 + is_bidirectional, []
    count, x = len(weights) // (levels * directions), x.squeeze(int(batch_first))
    for level in range(levels):
        x = torch.nn.functional.dropout(x, dropout, is_training) if level else x
        for i in range(level * directions, (level + 1) * directions):
            own = weights[i * count : (i + 1) * count]
            finals.append(torch.lstm_cell(x, [h[i] for h in state], *own))
        x = torch.cat([h for h, _ in finals[-directions:]], 1)
    return x.unsqueeze(int(batch_first)), *map(torch.stack, zip(*finals, strict=True))
