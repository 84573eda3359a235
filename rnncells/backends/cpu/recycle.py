"""Memory for what forward saves for backward, kept from one training step to the next.

The C library hands large blocks back to the system when they are freed, and faulting them in again
took half of a small LSTM's training step.
"""

from __future__ import annotations

import collections
import contextlib
import math
import mmap
import sys
import weakref

import torch
from torch import Tensor

from rnncells.backends.precision import precise

LEAST_BYTES = 1 << 18
MOST_IDLE_BYTES = 1 << 28
# A forked child must get its own copy. Windows has no fork, and would copy each page for nothing.
_PRIVATE = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY

# Oldest first. A block comes back whenever its tensor dies, in any thread, so there is no lock:
# whoever succeeds in removing a block owns it.
_idle: collections.deque[mmap.mmap] = collections.deque()


def empty(shape: tuple[int, ...], like: Tensor) -> Tensor:
    count, dtype = math.prod(shape), precise(like.dtype)
    size = count * dtype.itemsize
    if not LEAST_BYTES <= size <= MOST_IDLE_BYTES:
        return like.new_empty(shape, dtype=dtype)
    if (block := _take(size)) is None:  # out of memory, perhaps because of the idle blocks
        _idle.clear()
        return like.new_empty(shape, dtype=dtype)
    lease = memoryview(block)  # lives as long as the tensor's storage
    weakref.finalize(lease, _give_back, block).atexit = False  # at exit it may still be in use
    return torch.frombuffer(lease, dtype=dtype, count=count).view(shape).detach()


def _take(size: int) -> mmap.mmap | None:
    capacity = 1 << (size - 1).bit_length()  # few sizes reuse well; spare pages cost nothing
    for block in reversed(list(_idle)):
        if len(block) == capacity:
            with contextlib.suppress(ValueError):
                _idle.remove(block)
                return block
    try:
        block = mmap.mmap(-1, capacity, access=_PRIVATE)
    except OSError:
        return None
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages to offer
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    _idle.append(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, list(_idle))) > MOST_IDLE_BYTES:
            _idle.popleft()
