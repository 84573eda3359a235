"""The models that the tests of export and ONNX share."""

import torch
from torch import nn

import rnncells
from bench.loops import Spike


class Gated(rnncells.Cell):
    """A user's cell with a computed weight, a view by batch size and a learned initial state."""

    def __init__(self):
        super().__init__()
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(10, 12))
        self.skew, self.first = nn.Parameter(torch.randn(6, 6) / 3), nn.Parameter(torch.randn(6))

    def initial_state(self, x):
        return {"h": self.first.expand(x.shape[0], -1)}

    def forward(self, x, state):
        h = state["h"]
        z, n = self.mix(torch.cat([x, h], 1)).view(x.shape[0], 2, 6).unbind(1)
        h = h + z.sigmoid() * ((n + h @ (self.skew - self.skew.T)).tanh() - h)
        return h, {"h": h}


class Unfused(Gated):
    """The compiler does not take a Bessel function."""

    def forward(self, x, state):
        h, _ = super().forward(x, state)
        return h.softmax(1), {"h": h + torch.special.i0e(h)}


class Matrix(rnncells.Cell):
    """Linear attention, with a state that is large enough to be replayed."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 2 * 128 + 4)

    def initial_state(self, x):
        return x.new_zeros(x.shape[0], 128, 4)

    def forward(self, x, memory):
        query, key, value = self.project(x).split([128, 128, 4], 1)
        memory = 0.9 * memory + key.softmax(1)[:, :, None] * value[:, None]
        return torch.einsum("bk,bkv->bv", query, memory), memory


class Decoding(rnncells.Cell):
    """It feeds its likeliest token back."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)

    def initial_state(self, x):
        return torch.zeros_like(x), x.new_zeros(x.shape[0], dtype=torch.int64)

    def forward(self, x, state):
        h = (x + state[0] + self.embed(state[1])).tanh()
        return h, (h, self.head(h).argmax(1))


class Rotating(rnncells.Cell):
    """Its state is complex."""

    def __init__(self):
        super().__init__()
        self.angle = nn.Parameter(torch.randn(4))

    def initial_state(self, x):
        return torch.complex(torch.zeros_like(x), torch.zeros_like(x))

    def forward(self, x, h):
        h = 0.9 * torch.complex(self.angle.cos(), self.angle.sin()) * h + x
        return h.imag, h


class Spiking(rnncells.Cell):
    """All of its output's gradient comes from an ``autograd.Function``."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def initial_state(self, x):
        return torch.zeros_like(x)

    def forward(self, x, v):
        spikes = Spike.apply(v := 0.9 * v + self.linear(x))
        return spikes, v - spikes.detach()


class Scanned(nn.Module):
    """``scan`` over a function that closes over a module and over a tensor with a batch axis."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, lengths, **masks):
        context = x[0].cos()

        def step(x, h):
            h = (self.linear(h) + x * context).tanh()
            return h, h

        return rnncells.scan(step, x, x[0].sin(), lengths=lengths, reverse=True, **masks)


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = rnncells.Conv1DLSTMCell(1, 2, 3, 3, i2h_pad="same")

    def forward(self, x, **masks):
        return self.cell.unroll(x.unsqueeze(2), **masks)


def wrapped():
    return rnncells.SequentialRNNCell(
        rnncells.ZoneoutCell(Gated(), zoneout_states=0.2),
        rnncells.ResidualCell(rnncells.LSTMCell(6, 6, peepholes=True, layer_norm=True)),
    )


class Masked(nn.Module):
    """Takes the masks by position, and then reads the output's shape."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x, lengths=None, resets=None, mask=None):
        if getattr(self.module, "batch_first", False):
            x, resets, mask = (v if v is None else v.transpose(0, 1) for v in (x, resets, mask))
        y, state = self.module(x, lengths=lengths, resets=resets, mask=mask)
        return y.reshape(y.shape[0] * y.shape[1], *y.shape[2:]) * torch.ones(
            y.shape[0]
        ).sum(), state


def arguments(steps, batch, masks):
    """The input, with ``masks`` of lengths, resets and mask. The second row is empty and NaN."""
    x, lengths = torch.randn(steps, batch, 4), torch.randint(min(1, steps), steps + 1, (batch,))
    if masks and batch > 1:
        lengths[1], x[1:, 1] = 0, torch.nan
    return (x, lengths, torch.rand(steps, batch) < 0.3, torch.rand(steps, batch) < 0.7)[: 1 + masks]


def free_sizes(masks):
    steps, batch = torch.export.Dim("steps"), torch.export.Dim("batch")
    return ({0: steps, 1: batch}, {0: batch}, *[{0: steps, 1: batch}] * 2)[: 1 + masks]
