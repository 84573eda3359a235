"""Reads torch's flags on the precision of CUDA products. Nothing here changes one, or raises."""

from __future__ import annotations

import contextlib
import os
from typing import Literal

import torch

from rnncells.compat.probes import optional

# In some releases a submodule of the same name hides the public torch.backends.cudnn.rnn.
_fp32_precision = optional("torch._C:_get_fp32_precision_getter")


def allows_tf32(operation: Literal["matmul", "rnn"]) -> bool:
    """Whether cuBLAS's products, or cuDNN's recurrent layers, may use TF32.

    ``fp32_precision`` reflects every way to set that. The older ``allow_tf32`` raises once the
    newer flags are in use, so it is read last.
    """
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # both libraries obey it over torch
        return False
    if _fp32_precision is not None:
        return bool(_fp32_precision("cuda", operation) == "tf32")
    owner = torch.backends.cuda.matmul if operation == "matmul" else torch.backends.cudnn
    with contextlib.suppress(AttributeError, RuntimeError):
        return bool(getattr(owner, "rnn", owner).fp32_precision == "tf32")
    with contextlib.suppress(AttributeError, RuntimeError):
        return bool(owner.allow_tf32)
    return False


def sums_in_float16() -> bool:
    """Whether cuBLAS is asked to keep the sums of float16 products in float16."""
    return bool(getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
