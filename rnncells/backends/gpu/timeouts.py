"""How the host learns that a kernel gave up at a barrier, without waiting for the device.

Such a kernel sets a word in pinned host memory, writes NaN for the results that it lacks, and
ends. It must not trap, since the process could then never use the card again.
"""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

REASON = "an earlier kernel on this device gave up waiting for its blocks, and left NaN as results"

# Each device's word, and a ctypes view of it, which is much quicker to read than a tensor. They are
# never freed, since a CUDA graph may hold the address.
_flags: dict[torch.device, tuple[Tensor, ctypes.c_int32]] = {}


def flag_address(device: torch.device) -> int:
    """Where a kernel writes a nonzero 32-bit word. The first call must not be under capture."""
    if device not in _flags:
        flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        _flags.setdefault(device, (flag, ctypes.c_int32.from_address(flag.data_ptr())))
    return _flags[device][0].data_ptr()


def has_timed_out(device: torch.device) -> bool:
    """Whether any kernel has given up so far. Give the device as a tensor does, with its index."""
    return device in _flags and _flags[device][1].value != 0
