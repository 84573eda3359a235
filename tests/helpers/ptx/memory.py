"""Memory that checks each access: its bounds, its alignment, and what it could race with.

An access is by the ``chosen`` threads (a slice or indices), each at its own address, and moves a
row of ``size`` bytes for each.
"""

import numpy as np

from .errors import Fault
from .order import IN_FLIGHT, NEVER, WARP

_WIDEST = 16  # bytes in one thread's access
_SHORT_ADDRESS = 0xFFFFFFFF  # outside global memory, a card ignores an address's upper word


def _refuse(kind, threads, chosen, addresses, wrong, reason=""):
    row = np.nonzero(wrong)[0][0]
    thread = threads.describe(np.arange(threads.count)[chosen][row])
    raise Fault(f"{kind}: {thread} at address {addresses[row]:#x}{reason}")


def _check_place(threads, chosen, addresses, size, outside, space):
    if np.count_nonzero(outside):
        _refuse("out of bounds", threads, chosen, addresses, outside, f" of {space} memory")
    if np.count_nonzero(misaligned := addresses & size - 1):
        _refuse("misaligned", threads, chosen, addresses, misaligned, f", for {size} bytes")


def _padded(size):
    return -(-size // _WIDEST) * _WIDEST


class _Watched:
    """Keeps the stamps of each grain's last write, and of the last two warps to have read it."""

    space: str
    must_be_written = False  # before it is read

    def __init__(self, data):
        self.data, self._grain = data, _WIDEST
        self._stamps = np.zeros((3, len(data) // _WIDEST), np.int64)

    def locate(self, threads, chosen, addresses, size):
        """The index of each access, if the data are cut into rows of ``size`` bytes."""
        raise NotImplementedError

    def _history(self, size):
        """The stamps, cut like the data. The grain is that of the narrowest access so far."""
        if size < self._grain:
            self._stamps, self._grain = self._stamps.repeat(self._grain // size, 1), size
        return self._stamps.reshape(3, -1, size // self._grain)

    def _check_order(self, threads, chosen, addresses, stamps, what, harmless=None):
        if not np.count_nonzero(stamps):
            return
        races = threads.clocks.unordered(chosen, stamps)
        if np.count_nonzero(races) and harmless:
            races &= ~harmless()
        if np.count_nonzero(races):
            stamp = stamps[races][0]
            other = "an unfinished copy" if stamp == IN_FLIGHT else threads.describe_warp(stamp)
            reason = f" of {self.space} memory {what} by {other}, and nothing orders the two"
            _refuse("race", threads, chosen, addresses, races, reason)

    def read(self, threads, chosen, addresses, size, is_strong=False):
        """A strong access, such as an atomic one, is checked against the weak ones alone."""
        rows = self.locate(threads, chosen, addresses, size)
        written, latest, earlier = self._history(size)
        stamps = written.take(rows, 0)
        self._check_order(threads, chosen, addresses, stamps, "reads what was written")
        if self.must_be_written and np.count_nonzero(stamps) < stamps.size:
            _refuse("uninitialized", threads, chosen, addresses, stamps == NEVER)
        if not is_strong:
            _note_read(latest, earlier, rows, threads.clocks.now[chosen])
        return self.data.reshape(-1, size).take(rows, 0)

    def write(self, threads, chosen, addresses, values, stamp=None):
        """Warps may race to write the same bytes, as Triton's do with a value that several hold."""
        size = values.shape[1]
        rows = self.locate(threads, chosen, addresses, size)
        (written, *reads), data = self._history(size), self.data.reshape(-1, size)
        stamps = written.take(rows, 0)

        def is_same():
            same = (data.take(rows, 0) == values).reshape(*stamps.shape, -1).all(2)
            return same & (stamps != IN_FLIGHT)

        self._check_order(
            threads, chosen, addresses, stamps, "overwrites what was written", is_same
        )
        for read in reads:
            stamps = read.take(rows, 0)
            self._check_order(threads, chosen, addresses, stamps, "overwrites what was read")
        data[rows], written[rows] = values, threads.clocks.now[chosen] if stamp is None else stamp
        if np.count_nonzero(lost := data.take(rows, 0) != values):
            _refuse("race", threads, chosen, addresses, lost, ", where another writes other bytes")

    def finish_copy(self, threads, chosen, addresses, size):
        """From now on, a write that was in flight counts as these threads' own."""
        rows = self.locate(threads, chosen, addresses, size)
        self._history(size)[0][rows] = threads.clocks.now[chosen]


def _note_read(latest, earlier, rows, now):
    """Two readers are enough within a block: a writer is at most one of them."""
    before = latest.take(rows, 0)
    latest[rows] = now
    after = latest.take(rows, 0)
    if np.count_nonzero(before):
        earlier[rows] = np.where((before ^ after) & WARP, before, earlier.take(rows, 0))
    (beaten,) = (after[:, 0] != now[:, 0]).nonzero()  # by another warp in this instruction
    earlier[rows[beaten]] = now[beaten]


class Shared(_Watched):
    """The shared memory of several blocks, one after another."""

    space, must_be_written = "shared", True

    def __init__(self, blocks, threads_per_block, size):
        super().__init__(np.zeros(blocks * _padded(size), np.uint8))
        self._size = size
        self._starts = np.repeat(np.arange(blocks) * _padded(size), threads_per_block)

    def locate(self, threads, chosen, addresses, size):
        addresses = addresses & _SHORT_ADDRESS
        _check_place(threads, chosen, addresses, size, addresses > self._size - size, self.space)
        return (addresses + self._starts[chosen]) >> size.bit_length() - 1


class Global(_Watched):
    """A copy of the memory that a launch may touch, given as {address: array of bytes}."""

    space = "global"

    def __init__(self, spans):
        self._spans, self.messages, self.strong_writes = spans, {}, 0
        # Spans that overlap become one piece. The first is empty, for addresses below them all.
        pieces = [[-(2**63), -(2**63)]]
        for start, data in sorted(spans.items()):
            if start < pieces[-1][1]:
                pieces[-1][1] = max(pieces[-1][1], start + len(data))
            else:
                pieces.append([start, start + len(data)])
        self._starts, self._stops = np.array(pieces).T.copy()
        sizes = _padded(self._stops - self._starts) + _WIDEST
        self._shifts = sizes.cumsum() - sizes - (self._starts & -_WIDEST)  # alignment is kept
        super().__init__(np.zeros(sizes.sum(), np.uint8))
        for data, copy in self._copies():
            copy[:] = data

    def _copies(self):
        for start, data in self._spans.items():
            first = start + self._shifts[self._starts.searchsorted(start, "right") - 1]
            yield data, self.data[first : first + len(data)]

    def write_back(self):
        for data, copy in self._copies():
            if not np.array_equal(data, copy):
                data[:] = copy

    def locate(self, threads, chosen, addresses, size):
        pieces = self._starts.searchsorted(addresses, "right") - 1
        outside = addresses + size > self._stops.take(pieces)
        _check_place(threads, chosen, addresses, size, outside, self.space)
        return (addresses + self._shifts.take(pieces)) >> size.bit_length() - 1

    def write_strongly(self, threads, thread, address, values, is_release, keeps_message):
        """One thread's atomic or strong write. An atomic one adds to the address's message."""
        self.write(threads, [thread], np.array([address]), values, stamp=NEVER)
        message = threads.clocks.send(thread // 32, is_release)
        earlier = self.messages.get(address, NEVER) if keeps_message else NEVER
        self.messages[address] = np.maximum(message, earlier)
        self.strong_writes += 1


class Private:
    """Memory that no other thread can change: local memory, or the kernel's parameters."""

    def __init__(self, space, data, size, starts):
        self.space, self.data, self._size, self._starts = space, data, size, starts

    @classmethod
    def local(cls, count, size):
        data = np.full(count * _padded(size), 0xFF, np.uint8)
        return cls("local", data, size, np.arange(count) * _padded(size))

    @classmethod
    def parameters(cls, count, packed):
        data = np.frombuffer(packed.ljust(_padded(len(packed)), b"\0"), np.uint8)
        return cls("parameter", data, len(packed), np.zeros(count, np.int64))

    def _locate(self, threads, chosen, addresses, size):
        addresses = addresses & _SHORT_ADDRESS
        _check_place(threads, chosen, addresses, size, addresses > self._size - size, self.space)
        return (addresses + self._starts[chosen]) // size

    def read(self, threads, chosen, addresses, size):
        return self.data.reshape(-1, size).take(self._locate(threads, chosen, addresses, size), 0)

    def write(self, threads, chosen, addresses, values):
        size = values.shape[1]
        self.data.reshape(-1, size)[self._locate(threads, chosen, addresses, size)] = values
