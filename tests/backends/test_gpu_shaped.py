"""Both GPU back ends on the loops from the literature, beside the plain loop in float64."""

import pytest
import torch

import rnncells
from bench import loops
from helpers.support import EMULATED_TARGETS, GPU_TARGETS, on_target


@pytest.mark.parametrize("backend", GPU_TARGETS + EMULATED_TARGETS)
def test_a_flat_step_may_have_a_gradient_of_its_own(backend):
    case = loops.CASES["lif"](torch.float64, T=3, B=2, I=4, H=5, O=3)
    case.module.layers[0].bias.data += 0.6
    expected = loops.run(loops.plain_loop, case, True, probe=True)
    with on_target(backend):
        found = loops.run(rnncells.scan, case, True, probe=True)
    assert max(map(loops.error, found, expected)) < 1e-11
