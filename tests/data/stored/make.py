"""Saves a program and a state dict, which every later release must load.

Run it with the oldest supported torch when the stored graph's version rises, and keep the old
files. ``python tests/data/stored/make.py`` never overwrites one.
"""

from pathlib import Path

import torch

import rnncells
from rnncells.compiler.ir.stored import VERSION


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = rnncells.GRU(4, 3, bidirectional=True)
        self.cell = rnncells.LSTMPCell(6, 5, 3, peepholes=True, layer_norm=True, cell_clip=0.5)

    def forward(self, x, lengths, resets):
        y, h = self.layer(x, lengths=lengths)
        return h, self.cell.unroll(y, lengths=lengths, resets=resets)


def arguments(steps, lengths):
    shape = (steps, len(lengths))
    return torch.randn(*shape, 4), torch.tensor(lengths), torch.rand(shape) < 0.3


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model, path = Model().eval(), Path(__file__).with_name(f"version{VERSION}")
    free = {0: torch.export.Dim("steps"), 1: torch.export.Dim("batch")}
    program = torch.export.export(
        model, arguments(5, [5, 2, 3]), dynamic_shapes=(free, {0: free[1]}, free)
    )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    with path.with_suffix(".pt2").open("xb") as file:
        torch.export.save(program, file)
    args = arguments(7, [3, 7, 0, 6])
    with path.with_suffix(".pt").open("xb") as file:
        torch.save({"state_dict": model.state_dict(), "args": args, "results": model(*args)}, file)


if __name__ == "__main__":
    main()
