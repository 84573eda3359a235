"""Under ``make sanitize``: the sanitizer would notice a fault."""

import os
import subprocess
import sys

import pytest
import torch

from helpers.support import CPU_TARGETS

pytestmark = pytest.mark.skipif("RNNCELLS_SANITIZED" not in os.environ, reason="make sanitize")

# The input claims one element more than its memory has, so only a masked load reaches past it.
OVERRUN = """
import ctypes, sys, torch, rnncells
from rnncells.backends import cpu
cpu.engine = lambda: cpu.load(sys.argv[1])
memory = torch.zeros(4)
h = torch.frombuffer((ctypes.c_float * 5).from_address(memory.data_ptr()), dtype=torch.float32)
with torch.no_grad():
    rnncells.LSTM(3, 5)(torch.zeros(1, 1, 3), (torch.zeros(1, 1, 5), h.view(1, 1, 5)))
"""


@pytest.mark.parametrize("name", CPU_TARGETS)
def test_a_read_of_one_element_too_many_is_caught(name):
    command = [sys.executable, "-c", OVERRUN, name.removeprefix("cpu-")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "heap-buffer-overflow" in done.stderr
    assert "rnncells/csrc/cpu" in done.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_every_new_tensor_starts_as_nan(dtype):
    assert all(torch.empty(size, dtype=dtype).isnan().all() for size in (1, 1000, 1 << 20))
