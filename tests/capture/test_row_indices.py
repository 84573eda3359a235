"""``x[torch.arange(len(x)), i]`` keeps the rows apart, so it fuses with lengths and for every B."""

import torch

import rnncells
from helpers.support import assert_close, evaluate


class Ring(rnncells.Cell):
    """A delay line in a ring buffer, with a write position for each row."""

    def initial_state(self, x):
        return x.new_zeros(len(x), 3, 4), torch.zeros(len(x), dtype=torch.int64)

    def forward(self, x, state):
        ring, place = state
        rows, ring = torch.arange(len(x)), ring.clone()
        y = ring[rows[:, None], (place[:, None] + torch.tensor([1, 2])) % 3].sum(1)
        ring[rows, place] = (x + y).tanh()
        return y, (ring, (place + 1) % 3)


def test_a_ring_buffer_fuses_with_lengths():
    found, x = [], torch.randn(6, 4, 4)
    for backend in ("cpu", "reference"):
        with rnncells.use_backend(backend):
            found.append(evaluate(Ring(), (x,), call=Ring.unroll, lengths=[6, 0, 2, 5]))
    assert_close(*found)
