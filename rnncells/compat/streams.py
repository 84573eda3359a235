"""torch's current CUDA stream, without the Python object that the public function builds."""

from __future__ import annotations

import torch

from rnncells.compat.probes import optional

_raw_stream = optional("torch._C:_cuda_getCurrentRawStream")


def current_stream(device: torch.device) -> int:
    """The driver's handle for it."""
    if _raw_stream is None:
        return torch.cuda.current_stream(device).cuda_stream
    return _raw_stream(device.index)
