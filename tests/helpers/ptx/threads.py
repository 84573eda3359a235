"""The state of a few blocks that run in step. Each of their threads is an element of an array."""

import math

import numpy as np

from .memory import Private, Shared
from .order import WARP, Clocks


class Threads:
    def __init__(self, launch, kernel, blocks, global_memory):
        """``blocks`` is a range of the launch's blocks, counted with x fastest."""
        self.per_block = size = math.prod(launch.block)
        self.blocks, self.count = blocks, len(blocks) * size
        self.everyone = np.ones(self.count, bool)
        self.active = None  # the mask of those that run the instruction, or None for all
        self.registers = _special_registers(launch, blocks.start * size + np.arange(self.count))
        warps = size // 32
        self.clocks = Clocks(blocks.start * warps, self.count // 32, math.prod(launch.grid) * warps)
        self.memory = {
            "global": global_memory,
            "shared": Shared(len(blocks), size, kernel.sizes["shared"] + launch.shared_bytes),
            "local": Private.local(self.count, kernel.sizes["local"]),
            "parameters": Private.parameters(self.count, launch.parameters),
        }
        self.copies, self.products = Pending(self), Pending(self)
        self.cluster, self.rank, self.has_ended = None, 0, False

    def mask(self):
        return self.everyone if self.active is None else self.active

    def chosen(self):
        """The active threads, as an index."""
        return slice(None) if self.active is None else self.active.nonzero()[0]

    def describe(self, thread):
        return f"thread {thread % self.per_block} of block {self.blocks[thread // self.per_block]}"

    def describe_warp(self, stamp):
        block, warp = divmod(stamp & WARP, self.per_block // 32)
        return f"warp {warp} of block {block}"


def _special_registers(launch, numbers):
    blocks, threads = np.divmod(numbers, math.prod(launch.block))
    found = {"%laneid": threads % 32}
    for name, index, shape in (("tid", threads, launch.block), ("ctaid", blocks, launch.grid)):
        places = np.unravel_index(index, shape, order="F")
        for axis, place, size in zip("xyz", places, shape, strict=True):
            found |= {f"%{name}.{axis}": place, f"%n{name}.{axis}": np.full_like(place, size)}
    return {name: x.astype(np.uint32) for name, x in found.items()}


class Pending:
    """Asynchronous operations, which each thread commits in groups and then waits for."""

    def __init__(self, threads):
        self._threads, self.operations = threads, []
        self._committed = np.zeros(threads.count, np.int64)

    def start(self, finish):
        """``finish`` is called with the numbers of the threads whose wait covers the operation."""
        self.operations.append((self._threads.mask().copy(), self._committed, finish))

    def commit(self):
        self._committed = self._committed + self._threads.mask()

    def wait(self, groups_left):
        for unfinished, group, finish in self.operations:
            done = unfinished & self._threads.mask() & (group < self._committed - groups_left)
            if done.any():
                finish(done.nonzero()[0])
                unfinished &= ~done
        self.operations = [x for x in self.operations if x[0].any()]
