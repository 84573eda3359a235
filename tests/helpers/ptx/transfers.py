"""The instructions that move data: loads, stores, asynchronous copies, atomics and shuffles."""

import numpy as np

from .errors import Unsupported
from .order import IN_FLIGHT, NEVER
from .parser import LOCAL, PARAMETERS, SHARED
from .registers import DTYPES, as_list, reader, vector_reader, vector_writer, writer
from .table import Flow, elementwise, instruction

SHARED_SPACE = "shared(?:::cta)?"
_DATA = "(?:.v[24])?.([bsu](?:8|16|32|64)|f32|f64)"
_WINDOWS = {PARAMETERS: "parameters", SHARED: "shared", LOCAL: "local"}


def address_reader(operand):
    """A function from the threads to the addresses ``[base + offset]``."""
    base, offset = operand
    if getattr(base, "bits", 64) == 64:
        read = reader(base, "s64")
        return (lambda threads: read(threads) + offset) if offset else read
    read = reader(base, "u32")
    return lambda threads: np.add(read(threads), offset, dtype=np.int64)


def _resolve(threads, space, addresses):
    """The memory that these addresses are in, and the addresses within it."""
    if space in (None, "param"):
        window = int(addresses[0]) >> 56 << 56
        if window in _WINDOWS:
            return threads.memory[_WINDOWS[window]], addresses - window
    if space == "param":  # the address of a kernel's parameter, in a 32-bit register
        return threads.memory["parameters"], addresses
    return threads.memory[space if space in ("shared", "local") else "global"], addresses


def for_all(threads, chosen, rows):
    """Rows for the chosen threads, as rows for every thread."""
    if isinstance(chosen, slice):
        return rows
    full = np.zeros((threads.count, rows.shape[1]), rows.dtype)
    full[chosen] = rows
    return full


@instruction(f"ld(?:.(param|local|global|shared)(?:::cta)?)?(?:.ca|.cg|.nc)?{_DATA}")
def load(operands, space, kind):
    write, address = vector_writer(operands[0], kind), address_reader(operands[1])
    size = DTYPES[kind].itemsize * len(as_list(operands[0]))

    def run(threads):
        chosen = threads.chosen()
        memory, addresses = _resolve(threads, space, address(threads)[chosen])
        rows = memory.read(threads, chosen, addresses, size).view(DTYPES[kind])
        write(threads, for_all(threads, chosen, rows).T)

    return run


@instruction(f"st(?:.(param|local|global|shared)(?:::cta)?)?(?:.cg)?{_DATA}")
def store(operands, space, kind):
    address, read = address_reader(operands[0]), vector_reader(operands[1], kind)

    def run(threads):
        chosen = threads.chosen()
        memory, addresses = _resolve(threads, space, address(threads)[chosen])
        rows = np.ascontiguousarray(read(threads).T[chosen])
        memory.write(threads, chosen, addresses, rows.view(np.uint8))

    return run


@instruction("cvta(.to)?.(global|shared|local).u64")
def convert_address(operands, is_from_generic, space):
    window = {"global": 0, "shared": SHARED, "local": LOCAL}[space]
    shift = -window if is_from_generic else window
    return elementwise(lambda x: x + shift, operands, "s64", ["s64"])


@instruction("prefetch.global.L2")
def prefetch(operands):
    """A card would ignore a bad address here, but it shows a mistake."""
    address = address_reader(operands[0])

    def run(threads):
        chosen = threads.chosen()
        threads.memory["global"].locate(threads, chosen, address(threads)[chosen], 1)

    return run


@instruction(f"cp.async.c[ag].{SHARED_SPACE}.global")
def copy_asynchronously(operands):
    """Until it has been waited for, any access to the target is a race."""
    target, source, size = address_reader(operands[0]), address_reader(operands[1]), operands[2]
    wanted = reader(operands[-1], "u32")  # of the source; the rest is zero

    def run(threads):
        shared, targets, chosen = threads.memory["shared"], target(threads), threads.chosen()
        counts = wanted(threads) * threads.mask()
        (reading,) = counts.nonzero()
        if (counts[reading] != size).any():
            raise Unsupported("a copy of part of its source")
        rows = threads.memory["global"].read(threads, reading, source(threads)[reading], size)
        rows = for_all(threads, reading, rows)[chosen]
        shared.write(threads, chosen, targets[chosen], rows, stamp=IN_FLIGHT)
        threads.copies.start(lambda done: shared.finish_copy(threads, done, targets[done], size))

    return run


@instruction("cp.async.commit_group")
def commit_copies(operands):
    return lambda threads: threads.copies.commit()


@instruction("cp.async.wait_group")
def wait_for_copies(operands):
    return lambda threads: threads.copies.wait(operands[0])


def _each_thread(threads, *values):
    """The number of each active thread, with its element of each array."""
    chosen = np.flatnonzero(threads.mask())
    return zip(chosen.tolist(), *(x[chosen] for x in values), strict=True)


def _read_strongly(threads, thread, address, dtype, is_acquire):
    memory = threads.memory["global"]
    row = memory.read(threads, [thread], np.array([address]), dtype.itemsize, is_strong=True)
    threads.clocks.receive(thread // 32, memory.messages.get(address, NEVER), is_acquire)
    return row.view(dtype)


@instruction("ld.global.gpu.(acquire|relaxed).(b32|b64)", Flow.POLL)  # Triton's order of words
@instruction("ld.(?:(acquire|relaxed).(?:gpu|sys)|volatile).global.([bsu](?:32|64))", Flow.POLL)
def load_strongly(operands, order, kind):
    write, address = writer(operands[0], kind), address_reader(operands[1])

    def run(threads):
        found = np.zeros(threads.count, DTYPES[kind])
        for thread, at in _each_thread(threads, address(threads)):
            found[thread] = _read_strongly(threads, thread, at, found.dtype, order == "acquire")[
                0, 0
            ]
        write(threads, found)

    return run


@instruction("st.(?:(release|relaxed).(?:gpu|sys)|volatile).global.([bsu](?:32|64))")
def store_strongly(operands, order, kind):
    address, read = address_reader(operands[0]), reader(operands[1], kind)

    def run(threads):
        for thread, at, x in _each_thread(threads, address(threads), read(threads)):
            row = np.array([[x]]).view(np.uint8)
            threads.memory["global"].write_strongly(
                threads, thread, at, row, order == "release", False
            )

    return run


@instruction("(red|atom).global.gpu.(relaxed|acquire|release|acq_rel).add.([su]32|u64)")
@instruction("(red|atom)(?:.(relaxed|acquire|release|acq_rel))?(?:.gpu)?.global.add.([su]32|u64)")
def add_atomically(operands, name, order, kind):
    address, read = address_reader(operands[-2]), reader(operands[-1], kind)
    write = writer(operands[0], kind) if name == "atom" else None
    acquires, releases = order in ("acquire", "acq_rel"), order in ("release", "acq_rel")

    def run(threads):
        found = np.zeros(threads.count, DTYPES[kind])
        for thread, at, x in _each_thread(threads, address(threads), read(threads)):
            old = _read_strongly(threads, thread, at, found.dtype, acquires)
            found[thread], new = old[0, 0], (old + x).view(np.uint8)
            threads.memory["global"].write_strongly(threads, thread, at, new, releases, True)
        if write:
            write(threads, found)

    return run


@instruction("membar.(?:gl|sys)|fence.(?:acq_rel|sc).(?:gpu|sys)")
def fence(operands):
    return lambda threads: threads.clocks.fence(threads.mask().reshape(-1, 32).any(1))


@instruction("vote.sync.any.pred", Flow.WARP)
def vote(operands):
    def any_in_warp(x, members):
        if (members != 0xFFFFFFFF).any():
            raise Unsupported("a vote in part of a warp")
        return x.reshape(-1, 32).any(1).repeat(32)

    return elementwise(any_in_warp, operands, "pred", ["pred", "b32"])


@instruction("shfl.sync.(bfly|idx).b32", Flow.WARP)
def shuffle(operands, mode):
    result, *in_range = as_list(operands[0])
    write, flags = writer(result, "b32"), [writer(x, "pred") for x in in_range]
    value, lane, clamp, members = (reader(x, "b32") for x in operands[1:])

    def run(threads):
        if (((clamp(threads) != 31) | (members(threads) != 0xFFFFFFFF)) & threads.mask()).any():
            raise Unsupported("a shuffle in part of a warp")
        own, other = np.arange(threads.count), lane(threads) & 31
        write(threads, value(threads).take(own ^ other if mode == "bfly" else own & ~31 | other))
        for flag in flags:
            flag(threads, threads.everyone)

    return run
