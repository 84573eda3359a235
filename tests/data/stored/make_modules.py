"""Saves every public module, whole and as a state dict, and a program with every graph operation.

Every later release must load them. ``python tests/data/stored/make_modules.py`` names its files
after the installed release, and never overwrites one.
"""

import copy
import json
from pathlib import Path

import torch

import rnncells as r


def used(module, x):
    module(x)
    return module


def modules():
    """By name: the module and its input. Cells are unrolled."""
    x, found = torch.randn(3, 2, 4), {}
    for name in ("RNN", "GRU", "LSTM"):
        found[name] = getattr(r, name)(4, 3, 2, bidirectional=True), x
        found[f"{name}Cell"] = getattr(r, f"{name}Cell")(4, 3, layer_norm=True), x
        found[f"nn.{name}Cell"] = getattr(r.nn, f"{name}Cell")(4, 3), x[0]
        for rank in (1, 2, 3):
            cell = getattr(r, f"Conv{rank}D{name}Cell")(4, 1, 1, 1)
            found[type(cell).__name__] = cell, torch.randn(3, 2, 4, *[2] * rank)
    others = {
        "LSTMPCell": r.LSTMPCell(4, 3, 2, peepholes=True),
        "SequentialRNNCell": r.SequentialRNNCell(r.GRUCell(4, 3), r.DropoutCell(0.5)),
        "BidirectionalCell": r.BidirectionalCell(r.GRUCell(4, 2), r.RNNCell(4, 2)),
        "ResidualCell": r.ResidualCell(r.GRU(4, 4)),
        "VariationalDropoutCell": used(r.VariationalDropoutCell(r.GRUCell(4, 3), 0.5, 0.5), x[0]),
        "DropoutWrapper": r.DropoutWrapper(r.GRUCell(4, 3), 0.5),
        "ZoneoutCell": r.ZoneoutCell(r.LSTMCell(4, 3), 0.25, 0.5),
        "StateHistoryCell": r.StateHistoryCell(r.GRUCell(4, 3)),
        "DeviceCell": r.DeviceCell(r.GRUCell(4, 3), "cpu"),
        "Recurrent": r.Recurrent(r.GRUCell(4, 3), batch_first=True),
        "Stateful": used(r.Stateful(r.Recurrent(r.LSTMCell(4, 3))), x),
        "GNMTEncoder": r.GNMTEncoder(4, 3, 3),
        "quantized": r.quantize(r.LSTM(4, 3)),
        "converted": r.convert(torch.nn.GRU(4, 3)),
    }
    found |= {name: (module, x) for name, module in others.items()}
    return {name: (module.eval(), x) for name, (module, x) in found.items()}


def run(module, x):
    return module.unroll(x) if isinstance(module, r.Cell) else module(x)


class EveryOperation(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def step(self, x, h):
        a = self.linear(h) - x.detach()
        b = (a * a + 1).sqrt() + a.abs().log1p() + x.exp().log() + (-a).expm1() / 9
        b = b.maximum(x).minimum(a + 5) + a.sin() * a.cos() + a.atan() + a.erf() + x.floor()
        b = torch.where((a < x) | (a <= 0) | (x == 0), b, (x * x + 1) ** a.sigmoid())
        h = torch.cat([b[:, 2:], b[:, :2]], 1).tanh() / (1 + b.abs().sum(1, keepdim=True))
        return h, h

    def forward(self, x):
        return r.scan(self.step, x, x[0])


@torch.no_grad()
def main():
    torch.manual_seed(0)
    path = Path(__file__).with_name(f"modules-{r.__version__}.pt")
    saved = {}
    for name, (module, x) in modules().items():
        whole = copy.deepcopy(module)
        saved[name] = whole, module.state_dict(), x, run(module, x)
    model, x = EveryOperation(), torch.randn(3, 2, 4)
    program = torch.export.export(model, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
        if node.target is torch.ops.rnncells.loop.default:
            print(len({op for op, *_ in json.loads(node.args[1])["nodes"]}), "operations")
    with path.open("xb") as file:
        torch.save({"modules": saved, "program": (x, model(x))}, file)
    with path.with_suffix(".pt2").open("xb") as file:
        torch.export.save(program, file)


if __name__ == "__main__":
    main()
