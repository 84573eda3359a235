"""Two processes train as one does. This file is also the script that ``torchrun`` starts."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnncells
from helpers.exported import Gated
from helpers.launch import torchrun


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.packed = rnncells.LSTM(4, 5, 2, bidirectional=True, proj_size=2)
        self.padded = rnncells.GRU(4, 4)
        self.own = rnncells.Recurrent(Gated())
        self.built_in = rnncells.Recurrent(rnncells.LSTMCell(6, 3, peepholes=True))
        self.stepped = rnncells.nn.GRUCell(3, 3)

    def forward(self, x, lengths):
        y, _ = self.packed(pack_padded_sequence(x, lengths, enforce_sorted=False))
        y, _ = pad_packed_sequence(y, total_length=len(x))
        for layer in (self.padded, self.own, self.built_in):
            y, _ = layer(y, lengths=lengths)
        states = [None]
        for step in y:
            states.append(self.stepped(step, states[-1]))
        return torch.stack(states[1:])


def train(model, rows):
    optimizer, generator = torch.optim.SGD(model.parameters(), 0.5, 0.9), torch.Generator()
    for _ in range(3):
        x = torch.randn(6, 4, 4, generator=generator, dtype=torch.float64)
        lengths = torch.randint(1, 7, (4,), generator=generator)
        optimizer.zero_grad()
        (model(x[:, rows], lengths[rows]) - x[:, rows, :3]).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def main(path):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    rows = slice(dist.get_rank(), None, 2)
    found = {"ddp": train(nn.parallel.DistributedDataParallel(Model().double()), rows)}
    model, mesh = Model().double(), dist.init_device_mesh("cpu", (2,))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    found["fsdp"] = [p.full_tensor() for p in train(model, rows)]
    if dist.get_rank() == 0:
        torch.save(found, path)
    dist.barrier()
    dist.destroy_process_group()


def test_ddp_and_fsdp_match_one_process(tmp_path):
    torchrun(__file__, tmp_path / "weights.pt")
    expected = train(Model().double(), slice(None))
    assert not any(map(torch.equal, expected, Model().double().parameters()))
    found = torch.load(tmp_path / "weights.pt")
    torch.testing.assert_close(found, {"ddp": expected, "fsdp": expected}, rtol=0, atol=1e-11)


if __name__ == "__main__":
    main(sys.argv[1])
