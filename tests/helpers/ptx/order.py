"""Which accesses happen before which: a vector clock for each warp.

An access has a stamp, which holds its warp's time and number. A warp knows the latest stamp of
each other warp that barriers, releases and acquires have put before its own next access. So a
race shows whatever the order in which the emulator happened to run the two accesses.

The threads of a warp count as one: a race between them does not show.
"""

import numpy as np

TICK = 1 << 24
WARP = TICK - 1  # the part of a stamp that is its warp's number in the launch
NEVER = 0  # the stamp of no access, which every warp knows
IN_FLIGHT = TICK << 32  # that of an asynchronous copy not yet waited for, which no warp knows


class Clocks:
    """Those of ``count`` warps of a launch, from the one numbered ``first``."""

    def __init__(self, first, count, total):
        self._own = np.arange(count), first + np.arange(count)
        self._known = np.zeros((count, total), np.int64)
        self._known[self._own] = TICK + self._own[1]
        self._row_of_thread = np.repeat(np.arange(count) * total, 32)[:, None]
        self._at_fence = np.zeros_like(self._known)  # what a relaxed write passes on
        self._observed = np.zeros_like(self._known)  # by relaxed reads, for the next fence
        self._tick([])

    def _tick(self, warps):
        self._known[self._own[0][warps], self._own[1][warps]] += TICK
        self.now = np.repeat(self._known[self._own], 32)[:, None]  # each thread's stamp

    def unordered(self, chosen, stamps):
        """Which of these accesses, a row for each chosen thread, do not happen before it."""
        return self._known.take(self._row_of_thread[chosen] + (stamps & WARP)) < stamps

    def meet(self, arrived):
        """A barrier. ``arrived`` is [blocks, warps]: who takes part."""
        known, arrived = self._known.reshape(*arrived.shape, -1), arrived[..., None]
        np.copyto(known, (known * arrived).max(1, keepdims=True), where=arrived)
        self._tick(arrived.ravel())

    def fence(self, warps):
        self._at_fence[warps] = np.maximum(self._known[warps], self._observed[warps])
        self._known[warps] = self._at_fence[warps]
        self._tick(warps)

    def send(self, warp, is_release):
        """What a strong write makes known to those who acquire it."""
        if not is_release:
            return self._at_fence[warp].copy()
        message = self._known[warp].copy()
        self._tick([warp])
        return message

    def receive(self, warp, message, is_acquire):
        clock = (self._known if is_acquire else self._observed)[warp]
        np.maximum(clock, message, out=clock)
