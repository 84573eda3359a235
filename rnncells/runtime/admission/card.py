"""All that admission asks of a card. The tests put a fake one in its place."""

from __future__ import annotations

import contextlib
import functools
import os
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor

_PACKAGES = ("triton", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")


def holds(x: Tensor) -> bool:
    return x.is_cuda


def is_capturing() -> bool:
    """Whether this thread's work goes into a CUDA graph."""
    return torch.cuda.is_current_stream_capturing()


def open_in_new_process(device: torch.device) -> None:
    torch.cuda.set_device(device)


def wait(device: torch.device) -> None:
    torch.cuda.synchronize(device)


@functools.cache
def describe(device: torch.device) -> str:
    """The kind of card, its driver and the libraries: a verdict holds only for these."""
    found = torch.cuda.get_device_properties(device)
    parts = [found.name, f"sm_{found.major}{found.minor}", f"{found.multi_processor_count} SMs"]
    with contextlib.suppress(OSError):
        parts.append(
            " ".join(Path("/proc/driver/nvidia/version").read_text().split("\n")[0].split())
        )
    parts += [f"torch {torch.__version__}", f"CUDA {torch.version.cuda}"]
    parts.append(f"cuDNN {torch.backends.cudnn.version()}")
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            parts.append(f"{name} {metadata.version(name)}")
    if interprets := os.environ.get("TRITON_INTERPRET"):
        parts.append(f"TRITON_INTERPRET={interprets}")
    return ", ".join(parts)
