"""Torch's flags on the precision of products. Reading one never raises."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable
from typing import Literal, NamedTuple

import torch

from rnncells.compat.probes import optional

# In some releases a submodule of the same name hides the public torch.backends.cudnn.rnn.
_fp32_precision = optional("torch._C:_get_fp32_precision_getter")
_sums_in_float16 = optional("torch._C:_get_cublas_allow_fp16_accumulation")
_has_cudnn = optional("torch._C:_get_cudnn_enabled")


class Flags(NamedTuple):
    """All that decide which kernels a call runs, or how fast torch's own operation is."""

    rnn_tf32: bool
    matmul_tf32: bool
    sums_in_float16: bool
    has_cudnn: bool


def read() -> Flags:
    has_cudnn = bool(torch.backends.cudnn.enabled)
    return Flags(allows_tf32("rnn"), allows_tf32("matmul"), sums_in_float16(), has_cudnn)


def write(flags: Flags) -> None:
    """Only for a process of rnncells' own; a user's flags are never changed."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    cudnn.allow_tf32, matmul.allow_tf32, matmul.allow_fp16_accumulation, cudnn.enabled = flags


def stamp() -> Hashable:
    """It changes when ``read`` would, in a fraction of the time."""
    if not (_fp32_precision and _sums_in_float16 and _has_cudnn):
        return read()
    rnn, matmul = _fp32_precision("cuda", "rnn"), _fp32_precision("cuda", "matmul")
    return rnn, matmul, _sums_in_float16(), _has_cudnn()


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


def allows_bfloat16(operation: Literal["matmul", "rnn"]) -> bool:
    """Whether the CPU may multiply float32 as bfloat16, which torch does only through oneDNN."""
    if _fp32_precision is None or _fp32_precision("mkldnn", operation) != "bf16":
        return False
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def sums_in_float16() -> bool:
    """Whether cuBLAS is asked to keep the sums of float16 products in float16."""
    return bool(getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
