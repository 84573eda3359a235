"""However a user's cell has changed, its next call gives what its plain loop gives."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import rnncells
from helpers import user_cells
from helpers.user_cells import Changeable, compare

CHANGES = """
cell.alpha = 0.9; cell.count = 2; cell.mode = 'other'; cell.act = torch.sin; cell.eval()
cell.options['a'] = 2.0; cell.items.append(3.0); cell.box.a = 2.0; cell.scale[0] = 2.0
cell.inner.negative_slope = 0.7; cell.inner = nn.ELU(); cell.h2h = nn.Linear(6, 6)
cell.extra = nn.Linear(6, 6); cell.h2h.bias = None; cell.h2h.weight = nn.Parameter(torch.eye(6))
cell.h2h.weight.data.mul_(2); cell.plain.mul_(2); cell.plain = torch.rand(6)
cell.plain = torch.tensor(2.0); cell.buffer = torch.rand(6); cell.finish = torch.sin
cell.h2h.register_forward_hook(lambda m, x, y: y * 3); parametrizations.weight_norm(cell.h2h)
cell.register_forward_pre_hook(lambda m, args: (args[0] * 2, args[1]))
patch.setattr(Changeable, 'finish', lambda self, y: y * 2)
patch.setattr(user_cells, 'GAIN', 2.0)
"""


@pytest.fixture(autouse=True, scope="module")
def room_for_every_graph():
    """The cases share the unchanged cell's graph, and each must also pass over the others'."""
    with torch._dynamo.config.patch(recompile_limit=256):
        yield
    torch.compiler.reset()


@pytest.mark.parametrize("change", CHANGES.strip().replace("\n", "; ").split("; "))
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_change_to_the_cell_takes_effect_at_the_next_call(change, compiled, monkeypatch):
    layer = rnncells.Recurrent(Changeable())
    call = torch.compile(layer, fullgraph=True, backend="eager") if compiled else layer
    names = {"cell": layer.cell, "patch": monkeypatch}
    names |= {"nn": nn, "parametrizations": parametrizations, "user_cells": user_cells}
    with rnncells.use_backend("cpu"):
        compare(layer, call)
        exec(change, globals(), names)
        compare(layer, call)
