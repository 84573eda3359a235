"""What the engine needs to know of this machine: torch's threads, and the sizes of the caches."""

from __future__ import annotations

import functools
import os
import sys

import torch

from rnncells.compat import tensors


def pool() -> tuple[int | None, int]:
    """The address of the function that runs tasks on torch's threads, and the most that it may use.

    ``torch.get_num_threads()`` ignores OpenMP's limit.
    """
    limit = os.environ.get("OMP_THREAD_LIMIT", "").strip()
    most = int(limit) if limit.isdecimal() else 0
    return tensors.c_address("torch_parallel_for"), min(most or sys.maxsize, sys.maxsize)


@functools.cache
def l1_bytes() -> int:
    return _reported("l1d_cache_size") or 32 << 10


@functools.cache
def l2_bytes() -> int:
    """What one core can count on. A cache of over 2 MB is shared by a cluster, as Apple's is."""
    return min(max(_reported("l2_cache_size") or 1 << 20, 256 << 10), 2 << 20)


def _reported(name: str) -> int | None:
    """Some virtual machines report no size, or 0."""
    return torch.cpu.get_capabilities().get(name)
