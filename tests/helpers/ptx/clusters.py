"""Clusters of blocks: their barrier, mbarriers, and stores into another block's shared memory.

The rules are the PTX ISA's. An mbarrier's phase ends when no arrival and no byte is pending. The
bytes of a ``st.async`` may be read only after that phase has been acquired at cluster scope, and
its count releases what the sender did before. Nothing may be counted on a phase until a wait has
seen the one before it end.
"""

import numpy as np

from .errors import Fault, Unsupported
from .order import IN_FLIGHT, NEVER
from .registers import reader, vector_reader, writer
from .table import Flow, elementwise, instruction
from .transfers import SHARED_SPACE, address_reader

_WINDOW = 1 << 24  # the block of rank r is at (r + 1) * _WINDOW, and a block's own memory at 0
_MOST_PENDING = 2**20 - 1


class Cluster:
    def __init__(self, blocks):
        """``blocks`` has the ``Threads`` of each block, by rank."""
        self.blocks = blocks
        self.mbarriers = {}  # by rank and address
        self.arrivals = np.zeros((len(blocks), blocks[0].count), int)  # at the cluster's barrier
        self.messages = {}  # for each round of that barrier, what its arrivals have released
        for rank, threads in enumerate(blocks):
            threads.cluster, threads.rank = self, rank

    def mbarrier(self, rank, address):
        if (rank, address) not in self.mbarriers:
            raise Fault(f"uninitialized: no mbarrier is at {address:#x} in block {rank}")
        return self.mbarriers[rank, address]


class Mbarrier:
    def __init__(self, count, stamp):
        self.count = self.pending = count
        self.phase = self.bytes = 0
        self.opened = stamp  # what an operation on this phase must come after
        self.stores, self.message = [], NEVER  # of this phase
        self.ended_stores, self.ended_message = [], NEVER  # of the one before

    def update(self, threads, chosen, arrivals, expected):
        """One warp's operation, which is a release."""
        if threads.clocks.unordered(chosen[:1], np.array([[self.opened]])).any():
            who = threads.describe(chosen[0])
            raise Fault(
                f"race: {who} counts on an mbarrier, and nothing orders that with its phase"
            )
        self.message = np.maximum(self.message, threads.clocks.send(chosen[0] // 32, True))
        self.pending, self.bytes = self.pending - arrivals, self.bytes + expected
        if self.pending < 0 or abs(self.bytes) > _MOST_PENDING:
            raise Fault(f"out of bounds: an mbarrier awaits {self.pending} and {self.bytes} bytes")
        if self.pending == self.bytes == 0:
            self.ended_stores, self.ended_message = self.stores, self.message
            self.stores, self.message = [], NEVER
            self.phase, self.pending, self.opened = self.phase + 1, self.count, IN_FLIGHT
        threads.memory["global"].strong_writes += 1

    def observe(self, threads, thread, acquires):
        """A wait has seen the last phase end. Its stores count as the first such warp's own."""
        if self.opened == IN_FLIGHT:
            self.opened = threads.clocks.now[thread, 0]
        if acquires:
            threads.clocks.receive(thread // 32, self.ended_message, True)
            for addresses, size in self.ended_stores:
                waiter = np.full(len(addresses), thread)
                threads.memory["shared"].finish_copy(threads, waiter, addresses, size)
            self.ended_stores = []


def _cluster(threads):
    if threads.cluster is None:
        raise Unsupported("an instruction for clusters in a kernel that has none")
    return threads.cluster


@instruction("barrier.cluster.arrive(?:.(release|relaxed))?(?:.aligned)?", Flow.WARP)
def arrive(operands, order):
    def run(threads):
        cluster = _cluster(threads)
        rounds = cluster.arrivals[threads.rank]
        rounds += threads.mask()
        for first in np.flatnonzero(threads.mask())[::32]:
            message = threads.clocks.send(first // 32, order != "relaxed")
            earlier = cluster.messages.get(rounds[first], NEVER)
            cluster.messages[rounds[first]] = np.maximum(message, earlier)
        threads.memory["global"].strong_writes += 1

    return run


@instruction("barrier.cluster.wait(?:.acquire)?(?:.aligned)?", Flow.WAIT)
def wait(operands):
    def run(threads):
        cluster = _cluster(threads)
        needed = cluster.arrivals[threads.rank][threads.mask()].max()
        if cluster.arrivals[[not x.has_ended for x in cluster.blocks]].min() < needed:
            return False
        for warp in np.unique(np.flatnonzero(threads.mask()) // 32):
            threads.clocks.receive(warp, cluster.messages[needed], True)
        return True

    return run


@instruction("fence.mbarrier_init.release.cluster")
def fence_after_init(operands):
    """It releases less than the barrier's arrival that has to follow it."""
    return lambda threads: None


@instruction("mapa.shared::cluster.u32")
def map_address(operands):
    return elementwise(
        lambda x, rank: x % _WINDOW + (rank + 1) * _WINDOW, operands, "u32", ["u32"] * 2
    )


def _each_thread(threads, *readers):
    chosen = np.flatnonzero(threads.mask())
    return zip(chosen.tolist(), *(read(threads)[chosen].tolist() for read in readers), strict=True)


@instruction(f"mbarrier.init.{SHARED_SPACE}.b64")
def make_mbarrier(operands):
    address, count = address_reader(operands[0]), reader(operands[1], "u32")

    def run(threads):
        for thread, at, arrivals in _each_thread(threads, address, count):
            opaque = np.zeros((1, 8), np.uint8)  # any other access to it is a race
            threads.memory["shared"].write(threads, [thread], np.array([at]), opaque, IN_FLIGHT)
            made = Mbarrier(arrivals, threads.clocks.now[thread, 0])
            _cluster(threads).mbarriers[threads.rank, at] = made

    return run


@instruction(f"mbarrier.arrive.expect_tx.{SHARED_SPACE}.b64")
def arrive_and_expect(operands):
    if operands[0].name != "_":
        raise Unsupported("an mbarrier's state")
    address, count = address_reader(operands[1]), reader(operands[2], "u32")

    def run(threads):
        for thread, at, expected in _each_thread(threads, address, count):
            _cluster(threads).mbarrier(threads.rank, at).update(threads, [thread], 1, expected)

    return run


_ORDER = "(acquire|relaxed).(cta|cluster)"


@instruction(f"mbarrier.(?:test|try)_wait.parity.{_ORDER}.{SHARED_SPACE}.b64", Flow.POLL)
def test_phase(operands, order, scope):
    """``try_wait`` may give up at any time, and here does so at once."""
    write, address = writer(operands[0], "pred"), address_reader(operands[1])
    parity = reader(operands[2], "u32")

    def run(threads):
        has_ended = np.zeros(threads.count, bool)
        for thread, at, wanted in _each_thread(threads, address, parity):
            mbarrier = _cluster(threads).mbarrier(threads.rank, at)
            has_ended[thread] = mbarrier.phase % 2 != wanted
            if has_ended[thread]:
                mbarrier.observe(threads, thread, (order, scope) == ("acquire", "cluster"))
        write(threads, has_ended)

    return run


@instruction(
    "st.async(?:.weak)?.shared::cluster.mbarrier::complete_tx::bytes(?:.v[24])?.([bf](?:32|64))"
)
def store_asynchronously(operands, kind):
    target, mbarrier = address_reader(operands[0]), address_reader(operands[2])
    read = vector_reader(operands[1], kind)

    def run(threads):
        targets, mbarriers = target(threads), mbarrier(threads)
        rows = np.ascontiguousarray(read(threads).T).view(np.uint8)
        if ((targets // _WINDOW != mbarriers // _WINDOW) & threads.mask()).any():
            raise Fault("out of bounds: a store and its mbarrier are in different blocks")
        warps = np.arange(threads.count) // 32
        for at, warp in sorted(
            {*zip(mbarriers[threads.mask()], warps[threads.mask()], strict=True)}
        ):
            chosen = np.flatnonzero(threads.mask() & (mbarriers == at) & (warps == warp))
            _send(threads, chosen, targets[chosen] % _WINDOW, rows[chosen], int(at))

    return run


def _send(threads, chosen, addresses, rows, mbarrier_address):
    cluster, (window, at) = _cluster(threads), divmod(mbarrier_address, _WINDOW)
    rank = window - 1 if window else threads.rank
    if rank >= len(cluster.blocks) or cluster.blocks[rank].has_ended:
        who = threads.describe(chosen[0])
        raise Fault(f"out of bounds: {who} sends to rank {rank}, where no block is running")
    mbarrier = cluster.mbarrier(rank, at)
    cluster.blocks[rank].memory["shared"].write(threads, chosen, addresses, rows, IN_FLIGHT)
    mbarrier.stores.append((addresses, rows.shape[1]))
    mbarrier.update(threads, chosen, 0, -rows.size)
