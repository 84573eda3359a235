"""Runs a launch: which threads take which instruction next, and which blocks have the turn."""

import functools
import math
import re
from typing import NamedTuple

import numpy as np

from . import floats, integers, tensor_cores, transfers  # noqa: F401 (they fill the table)
from .clusters import Cluster
from .errors import Fault, Unsupported
from .memory import Global
from .parser import CONSTANTS, Kernel
from .registers import reader, writer
from .table import Flow, decode, instruction
from .threads import Threads

MOST_INSTRUCTIONS = 2_000_000  # for a block; this takes some seconds
MOST_IDLE_TURNS = 1000  # in which every block polls and none writes what could be polled
THREADS_IN_STEP = 4096  # NumPy's cost for a call is small beside the work on so many


class Launch(NamedTuple):
    """What the driver is given."""

    ptx: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int  # dynamic
    parameters: bytes  # each at its offset
    cooperative: bool = False


@instruction("bra(?:.uni)?", Flow.JUMP)
def branch(operands):
    position = operands[0].position()
    return lambda threads: position


@instruction("exit", Flow.EXIT)
@instruction("bar(?:rier)?.sync(?:.aligned)?", Flow.BARRIER)
def stop(operands):
    if len(operands) > 1:
        raise Unsupported("a barrier for part of a block")
    return lambda threads: None


@instruction("bar(?:rier)?.red.or(?:.aligned)?.pred", Flow.BARRIER)
def vote_in_block(operands):
    if len(operands) > 3:
        raise Unsupported("a barrier for part of a block")
    write, read = writer(operands[0], "pred"), reader(operands[2], "pred")

    def run(threads):
        votes = (read(threads) & threads.mask()).reshape(-1, threads.per_block)
        write(threads, votes.any(1).repeat(threads.per_block))

    return run


@instruction("bar.warp.sync", Flow.WARP)
def meet_in_warp(operands):
    if operands != [-1]:
        raise Unsupported("a barrier for part of a warp")
    return lambda threads: None


@instruction("trap")
def trap(operands):
    def run(threads):
        raise Fault(f"trap: {threads.describe(threads.mask().argmax())}")

    return run


@functools.lru_cache(16)
def load(ptx):
    """The kernel and its decoded instructions. One that is unknown raises, reached or not."""
    kernel = Kernel(ptx)
    code = [decode(x) for x in kernel.instructions]
    kernel.instructions.clear()  # the garbage collector would walk them again and again
    return kernel, code


def run(launch, spans):
    """``spans`` is {address: array of bytes}: all that the kernel may touch.

    They change only if it ends without a fault.
    """
    kernel, code = load(launch.ptx)
    _check_shape(launch, kernel)
    memory = Global(spans | {CONSTANTS: np.frombuffer(bytes(kernel.constants), np.uint8)})
    # Blocks that may wait for each other go one at a time, so that one gets as far ahead as it can.
    apart = launch.cooperative or kernel.cluster or any(x.flow is Flow.POLL for x in code)
    count = 1 if apart else THREADS_IN_STEP // math.prod(launch.block)
    blocks = range(math.prod(launch.grid))
    together = len(blocks) if launch.cooperative else kernel.cluster or count
    with np.errstate(all="ignore"):
        for first in blocks[::together]:
            starts = blocks[first : first + together : count]
            resident = [Threads(launch, kernel, blocks[i : i + count], memory) for i in starts]
            if kernel.cluster:
                Cluster(resident)
            _take_turns([_Paths(code, threads).run() for threads in resident], memory)
    memory.write_back()


def _check_shape(launch, kernel):
    threads = math.prod(launch.block)
    if not 0 < threads <= 1024 or min(launch.grid) < 1 or max(launch.grid[1:]) > 65535:
        raise Fault(f"bad launch: a grid of {launch.grid} with blocks of {launch.block}")
    if threads % 32:
        raise Unsupported("a block with part of a warp")
    if kernel.cluster and (launch.grid[0] % kernel.cluster or launch.cooperative):
        raise Fault(f"bad launch: a grid of {launch.grid} for clusters of {kernel.cluster}")
    if len(launch.parameters) != kernel.sizes["param"]:
        raise Fault(f"bad launch: the kernel has {kernel.sizes['param']} bytes of parameters")
    for name, numbers in re.findall(r"\.(\w+)([\s\d,]*)", kernel.directives):
        limit = math.prod(map(int, re.findall(r"\d+", numbers)))
        of_cluster = ("explicitcluster", "reqnctapercluster") if kernel.cluster else ()
        if name not in ("reqntid", "maxntid", "minnctapersm", "maxnreg", *of_cluster):
            raise Unsupported(f"the directive .{name}")
        if (name == "reqntid" and threads != limit) or (name == "maxntid" and threads > limit):
            raise Fault(f"bad launch: {threads} threads for a kernel with .{name} {limit}")


def _take_turns(runs, memory):
    idle = 0
    while runs:
        before = memory.strong_writes
        polls = [(run, next(run, None)) for run in runs]
        runs = [run for run, poll in polls if poll]
        idle = idle + 1 if memory.strong_writes == before else 0
        if runs and idle > MOST_IDLE_TURNS:
            raise Fault(f"hang: {next(poll for _, poll in polls if poll)}, and no block will write")


def _join(paths, position, mask):
    if np.count_nonzero(mask):
        paths[position] = mask | paths[position] if position in paths else mask


class _Paths:
    """Where the threads are. Each table maps a position in the code to a mask of threads.

    The lowest position goes first, so threads that have parted come together again.
    """

    def __init__(self, code, threads):
        self.code, self.threads = code, threads
        self.ready = {0: threads.everyone}
        self.at_barrier, self.polling, self.short_of_warp = {}, {}, {}
        self.polled = {}  # for each poll, the count of strong writes when it last ran
        self.executed = 0

    def run(self):
        """A generator, which yields when all that its threads can do is poll."""
        while True:
            while self.ready:
                position = min(self.ready)
                self._advance(position, self.ready.pop(position))
            if self.polling:
                yield f"{self._describe(self.polling)} polls"
                self.ready, self.polling = self.polling, {}
            elif self.short_of_warp:
                raise Fault(f"divergence: {self._describe(self.short_of_warp)} lacks its warp")
            elif self.at_barrier:
                self._open_barrier()
            elif self.threads.products.operations:
                raise Fault("race: the kernel ends without having waited for a product")
            else:
                self.threads.has_ended = True
                return

    def _describe(self, paths):
        position, mask = next(iter(paths.items()))
        return f"{self.threads.describe(mask.argmax())}, at `{self.code[position].text}`,"

    def _open_barrier(self):
        blocks = len(self.threads.blocks)
        arrived = np.array(list(self.at_barrier.values())).reshape(len(self.at_barrier), blocks, -1)
        if len(arrived) > 1 and arrived.any(2).sum(0).max() > 1:
            raise Fault("divergence: the threads of a block wait at different barriers")
        self.threads.clocks.meet(arrived.any(0).reshape(blocks, -1, 32).any(2))
        for position, mask in self.at_barrier.items():
            self._activate(mask)
            self.code[position].run(self.threads)
        self.ready = {position + 1: mask for position, mask in self.at_barrier.items()}
        self.at_barrier = {}

    def _advance(self, start, mask):
        """Runs these threads until they branch, wait or meet others."""
        code, threads, position = self.code, self.threads, start
        active = None if mask.all() else mask
        try:
            while True:
                guard, run, flow, _ = code[position]
                if flow is not None and not (flow is Flow.WARP and active is None and not guard):
                    self._steer(position, mask)
                    break
                if not guard:
                    threads.active = active
                    run(threads)
                elif self._activate(guard(threads) & mask):
                    run(threads)
                position += 1
                if position in self.ready:
                    _join(self.ready, position, mask)
                    break
            self.executed += position - start + 1
            if self.executed > MOST_INSTRUCTIONS:
                raise Fault(f"hang: no end after {MOST_INSTRUCTIONS} instructions")
        except (Fault, Unsupported) as error:
            where = f"instruction {position}, `{' '.join(code[position].text.split())}`"
            raise type(error)(f"{error}; in {where}") from None

    def _activate(self, mask):
        count = np.count_nonzero(mask)
        self.threads.active = None if count == len(mask) else mask
        return count

    def _steer(self, position, mask):
        guard, run, flow, _ = self.code[position]
        if guard:
            taken = guard(self.threads) & mask
            _join(self.ready, position + 1, mask & ~taken)
            mask = taken
        if flow is Flow.WARP:
            mask = mask | self.short_of_warp.pop(position, False)
            whole = mask.reshape(-1, 32).all(1).repeat(32)
            _join(self.short_of_warp, position, mask & ~whole)
            mask = whole
        if not self._activate(mask) or flow is Flow.EXIT:
            return
        if flow is Flow.JUMP:
            _join(self.ready, run(self.threads), mask)
        elif flow is Flow.BARRIER:
            _join(self.at_barrier, position, mask)
        elif flow is Flow.WAIT:
            has_passed = run(self.threads)
            _join(self.ready if has_passed else self.polling, position + has_passed, mask)
        elif flow is Flow.POLL and self._is_in_vain(position):
            _join(self.polling, position, mask)
        else:
            run(self.threads)
            _join(self.ready, position + 1, mask)

    def _is_in_vain(self, position):
        """Whether this poll would find what it found last time. It runs after the others' turn."""
        writes = self.threads.memory["global"].strong_writes
        if self.polled.pop(position, None) == writes:
            return True
        self.polled[position] = writes
        return False
