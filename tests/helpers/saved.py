"""The files that other frameworks saved, and checks of a load."""

import importlib.util

import numpy as np
import pytest
import torch

import rnncells
from helpers.paths import DATA

SAVED = DATA / "saved"
needs_tensorflow = pytest.mark.skipif(
    importlib.util.find_spec("tensorflow") is None, reason="TensorFlow is not installed"
)


def build(code):
    """The module from a constructor call, in which ``rnncells.`` may be left out."""
    return eval(code, {**vars(rnncells), "rnncells": rnncells, "torch": torch})


@rnncells.use_backend("reference")
def assert_replays(module, folder, branch, reverse=False):
    """The module gives the output that the framework recorded for this branch of its model."""
    with np.load(SAVED / folder / "outputs.npz") as recorded:
        y = torch.from_numpy(recorded[branch])
        x = torch.from_numpy(recorded["frames" if y.dim() == 5 else "x"])
    x, y = (z.transpose(0, 1).movedim(-1, 2) for z in (x, y))
    if reverse:  # Keras gives such outputs in the order of computation
        output = module.unroll(x, reverse=True)[0].flip(0)
    else:
        output, _ = module.unroll(x) if isinstance(module, rnncells.Cell) else module(x)
    torch.testing.assert_close(output.detach(), y, rtol=0, atol=2e-5)


def assert_refused(load, module, source, message, error=ValueError, **options):
    """Returns the whole message."""
    before = [param.detach().clone() for param in module.parameters()]
    with pytest.raises(error, match=message) as raised:
        load(module, source, **options)
    torch.testing.assert_close(list(module.parameters()), before, rtol=0, atol=0)
    return str(raised.value)


def suggested(load, source, **options):
    """The module that a refusal says would fit."""
    message = assert_refused(load, rnncells.RNN(7, 7), source, "This module fits", **options)
    return build(message.splitlines()[-1].partition(": ")[2])
