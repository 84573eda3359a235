"""Every shape of tile and every length of a row's last vector, on numbers that no format rounds."""

import pytest
import torch

import rnncells
from helpers.support import CPU_TARGETS, on_target

# Inputs and hidden units. Their last vectors have every length from 1 to 16 numbers.
WIDTHS = [(n, 19 - n) for n in range(1, 19, 2)] + [(n, n + 16) for n in (2, 6, 12, 14)]
# Steps and rows. The first calls read the weights in place, and the others pack them.
CALLS = [(1, rows) for rows in (1, 2, 3, 4, 5)] + [(13, 1), (7, 2), (5, 3), (2, 11), (2, 15)]


@pytest.fixture(params=CPU_TARGETS)
def build(request):
    with on_target(request.param):
        yield


def signs(*shape):
    return torch.randint(-1, 2, shape).double()


def layers(inputs, hidden):
    """Each unit reads the state of one other, so all values stay small whole numbers."""
    ours = rnncells.RNN(inputs, hidden, nonlinearity="relu", bias=False).double()
    ours.weight_ih_l0.data = signs(hidden, inputs)
    ours.weight_hh_l0.data = -torch.eye(hidden).double()[torch.randperm(hidden)]
    theirs = torch.nn.RNN(inputs, hidden, nonlinearity="relu", bias=False).double()
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def with_gradients(layer, x, h, seed, dtype):
    layer, x = layer.to(dtype), x.to(dtype).requires_grad_()
    y, _ = layer(x, h.to(dtype))
    found = torch.autograd.grad(y, [x, *layer.parameters()], seed.to(dtype))
    return [y, *found]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_whole_numbers_are_exact(build, dtype):
    for inputs, hidden in WIDTHS:
        ours, theirs = layers(inputs, hidden)
        for steps, rows in CALLS:
            call = signs(steps, rows, inputs), signs(1, rows, hidden), signs(steps, rows, hidden)
            expected = [x.to(dtype) for x in with_gradients(theirs, *call, torch.float64)]
            torch.testing.assert_close(with_gradients(ours, *call, dtype), expected, rtol=0, atol=0)


def test_int8_on_signs_is_as_exact_as_float32(build):
    for inputs, hidden in WIDTHS:
        ours, theirs = layers(inputs, hidden)
        theirs.weight_hh_l0.data.zero_(), ours.weight_hh_l0.data.zero_()
        quantized = rnncells.quantize(ours.float())
        for steps, rows in CALLS:
            x = signs(steps, rows, inputs)
            torch.testing.assert_close(quantized(x.float())[0], theirs(x)[0].float())
