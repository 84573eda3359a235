"""The loops. Each takes generated functions, and hands them the kernel's pointers as ``memory``.

The grid is (blocks of rows, blocks of columns, directions), and no block waits for another, except
in ``stepped``. ``one_row``, for shaped programs, has a grid and a clock of its own.
``clock`` is ``(bounds, tokens, steps, batch, time_stride, row_stride, reverse)``: see ``GpuCall``.
A generated function is told where it is by ``at``, which is ``(token, exists, valid)``, each
``[rows, 1]``: a token that exists has memory, and one that is valid is not padding.
"""

import triton.language as tl

from rnncells.backends.gpu import call
from rnncells.backends.triton.functions import device_function, product, to_tf32
from rnncells.compiler.ir.program import REPLAYED_STEPS

LENGTHS = tl.constexpr(call.LENGTHS)
PACKED = tl.constexpr(call.PACKED)
RUN = tl.constexpr(REPLAYED_STEPS)

# The steps that a ring holds. A stage may close step i - 1 and open step i, so that one block
# sets the state of step i + 1 while another still reads that of step i - 1.
SLOTS = tl.constexpr(3)

COUNTER_STRIDE = tl.constexpr(16)  # each direction's counter has a cache line of its own
MOST_POLLS = tl.constexpr(1 << 24)  # some seconds; a clock would also run while preempted


@device_function
def own_rows(ROWS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@device_function
def row_lengths(clock: tl.tuple, rows: tl.tensor, ENDS: tl.constexpr) -> tl.tensor:
    """Each row's length. It is never used as an address, so a wrong one is safe."""
    bounds, _, steps, batch, _, _, _ = clock
    if ENDS == LENGTHS:
        lengths = tl.load(bounds + rows, rows < batch, 0)
    else:
        lengths = tl.where(rows < batch, steps, 0)
    return lengths


@device_function
def locate(
    clock: tl.tuple, i: tl.tensor, rows: tl.tensor, lengths: tl.tensor, ENDS: tl.constexpr
) -> tl.tuple:
    """``at`` for this direction's step ``i``. Past the last step nothing is valid."""
    bounds, _, steps, batch, time_stride, row_stride, reverse = clock
    t = tl.where(((reverse >> tl.program_id(2)) & 1) != 0, steps - 1 - i, i)
    running = i < steps
    if ENDS == PACKED:
        token = tl.load(bounds + t, running, 0) + rows
        exists = token < tl.load(bounds + t + 1, running, 0)
        valid = exists
    else:
        token = t * time_stride + rows * row_stride
        exists = rows < batch
        # Not `running`: Triton 3.9's interpreter broadcasts a scalar truth value as an integer.
        valid = (rows * 0 + i < steps) & exists & (t < lengths)
    return token, exists, valid


@device_function
def all_tokens(
    memory: tl.tuple, clock: tl.tuple, body: tl.constexpr, ROWS: tl.constexpr, ENDS: tl.constexpr
) -> None:
    """Runs ``body`` on a block of tokens."""
    bounds, tokens, _, batch, time_stride, row_stride, _ = clock
    token = own_rows(ROWS)
    exists = token < tokens
    valid = exists
    if ENDS == LENGTHS:
        row = token // row_stride % batch
        valid = exists & ((token - row * row_stride) // time_stride < tl.load(bounds + row))
    body(memory, (token, exists, valid))


@device_function
def token_sums(
    memory: tl.tuple,
    clock: tl.tuple,
    share: tl.tensor,
    left: tl.tensor,
    LEFT_STRIDE: tl.constexpr,
    right: tl.tensor,
    RIGHT_STRIDE: tl.constexpr,
    parts: tl.tensor,  # [shares, M * N]
    PARTS_STRIDE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    ENDS: tl.constexpr,
) -> None:
    """A tile of ``left.T @ right``, over one share of the tokens. Their padding must be zero.

    Here the grid is (shares, tiles, directions).
    """
    _, tokens, _, _, _, _, _ = clock
    part = tl.program_id(0).to(tl.int64)
    across = (N + COLUMNS - 1) // COLUMNS
    m = tl.program_id(1) // across * ROWS + tl.arange(0, ROWS)[:, None]
    n = tl.program_id(1) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    end = tl.minimum((part + 1) * share, tokens)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for done in range(part * share, end, DEPTH):
        k = done + tl.arange(0, DEPTH).to(tl.int64)
        a = tl.load(left + k[None, :] * LEFT_STRIDE + m, (k[None, :] < end) & (m < M), 0.0)
        b = tl.load(right + k[:, None] * RIGHT_STRIDE + n, (k[:, None] < end) & (n < N), 0.0)
        if PRECISION == "tf32":
            a, b = to_tf32(a), to_tf32(b)
        total = product(a, b, total, PRECISION)
    tl.store(parts + part * PARTS_STRIDE + m.to(tl.int64) * N + n, total, (m < M) & (n < N))


@device_function
def all_steps(
    memory: tl.tuple,
    clock: tl.tuple,
    start: tl.constexpr,
    fetch: tl.constexpr,
    step: tl.constexpr,
    finish: tl.constexpr,
    ROWS: tl.constexpr,
    ENDS: tl.constexpr,
) -> None:
    """Takes a block of rows through time. It never reads memory that it has written."""
    _, _, steps, batch, _, _, _ = clock
    rows = own_rows(ROWS)
    lengths = row_lengths(clock, rows, ENDS)
    at_state = (tl.program_id(2) * batch + rows, rows < batch, rows < batch)
    fixed, state = start(memory, at_state)
    inputs = fetch(memory, locate(clock, 0, rows, lengths, ENDS))
    for i in range(steps):
        # The next step's inputs travel while this one computes.
        next_inputs = fetch(memory, locate(clock, i + 1, rows, lengths, ENDS))
        # Call locate again, since keeping its result from the previous step spills registers.
        state = step(memory, locate(clock, i, rows, lengths, ENDS), fixed, inputs, state)
        inputs = next_inputs
    finish(memory, at_state, state)


@device_function
def stepped(
    memory: tl.tuple,
    clock: tl.tuple,
    counters: tl.tensor,  # zero at first
    flag: tl.tensor,  # an address: see gpu/timeouts.py
    EXTRA_STEPS: tl.constexpr,  # 1 if a step's last phase runs with the next step's first
    start: tl.constexpr,
    step: tl.constexpr,
    finish: tl.constexpr,
) -> None:
    """A loop whose blocks share each stage's tiles, and meet between stages.

    The grid is (blocks, 1, directions), and all of it must run at once. ``team`` is the counter,
    the arrivals on it so far, and whether this block has come through every meeting.
    """
    _, _, steps, _, _, _, _ = clock
    counter = counters + tl.program_id(2) * COUNTER_STRIDE
    team = (counter, tl.full((), 0, tl.int64), tl.full((), 1, tl.int1))
    start(memory, clock, team, 0)
    team = meet(team)
    for i in range(steps + EXTRA_STEPS):
        team = step(memory, clock, team, i)
    finish(memory, clock, team, steps)
    if not team[2]:
        tl.store(flag.to(tl.pointer_type(tl.int32)), 1)


@device_function
def meet(team: tl.tuple) -> tl.tuple:
    """Waits for the direction's other blocks. One that gives up never arrives or waits again."""
    counter, expected, is_in_time = team
    expected += tl.num_programs(0)
    tl.debug_barrier()  # so that the release covers the whole block's writes
    if is_in_time:
        tl.atomic_add(counter, 1, sem="release")
        arrived, polls = tl.full((), 0, tl.int64), 0
        while (arrived < expected) & (polls < MOST_POLLS):
            arrived = tl.atomic_add(counter, 0, sem="acquire")  # Triton makes a load of this
            polls += 1
        is_in_time = arrived >= expected
    return counter, expected, is_in_time


@device_function
def own_tiles(
    memory: tl.tuple,
    clock: tl.tuple,
    team: tl.tuple,
    i: tl.tensor,
    closing: tl.constexpr,  # None, or a phase of step i - 1 that ``phase`` needs on its own tile
    phase: tl.constexpr,
    ROWS: tl.constexpr,
    ACROSS: tl.constexpr,  # tiles in a row
    ENDS: tl.constexpr,  # None if the phase copies the state into the rings, or out of them
) -> None:
    """Runs a stage of step ``i`` on this block's share of the tiles."""
    _, _, steps, batch, _, _, _ = clock
    for tile in range(tl.program_id(0), tl.cdiv(batch, ROWS) * ACROSS, tl.num_programs(0)):
        rows = tile // ACROSS * ROWS + tl.arange(0, ROWS)[:, None].to(tl.int64)
        if closing is not None:
            if i > 0:
                one_tile(memory, clock, team, i - 1, rows, tile % ACROSS, closing, ENDS)
            tl.debug_barrier()  # the thread that reads an element need not be the one that wrote it
        if ENDS is None or i < steps:
            one_tile(memory, clock, team, i, rows, tile % ACROSS, phase, ENDS)


@device_function
def one_tile(
    memory: tl.tuple,
    clock: tl.tuple,
    team: tl.tuple,
    i: tl.tensor,
    rows: tl.tensor,
    column_block: tl.tensor,
    phase: tl.constexpr,
    ENDS: tl.constexpr,
) -> None:
    """A block that has given up leaves the rings alone, and stores NaN for all its results."""
    _, _, _, batch, _, _, _ = clock
    i = tl.cast(i, tl.int64)
    if ENDS is None:
        token, exists, valid = tl.program_id(2) * batch + rows, rows < batch, rows < batch
    else:
        token, exists, valid = locate(clock, i, rows, row_lengths(clock, rows, ENDS), ENDS)
    inside, blank = rows < tl.where(team[2], batch, 0), tl.where(team[2], 0.0, float("nan"))
    slot, next_slot = i % SLOTS * batch + rows, (i + 1) % SLOTS * batch + rows
    ring = (slot, next_slot, inside, tl.cast(column_block, tl.int32), blank)
    phase(memory, (token, exists, valid & inside), ring)


@device_function
def _token(clock: tl.tuple, i: tl.tensor) -> tl.tensor:
    """Of the row's step ``i`` in the forward pass. Outside the row it is the nearest one."""
    row, length, batch, reverse = clock
    t = tl.where(reverse != 0, length - 1 - i, i)
    return tl.maximum(tl.minimum(t, length - 1), 0) * batch + row


@device_function
def one_row(
    memory: tl.tuple,
    clock: tl.tuple,  # the row, its length, B, and whether the forward pass goes in reverse
    start: tl.constexpr,
    fetch: tl.constexpr,
    step: tl.constexpr,
    finish: tl.constexpr,
    keep: tl.constexpr,  # None, or it copies the large states at the start of a run of steps
    restore: tl.constexpr,  # None, or it reads that copy
    fetch_again: tl.constexpr,  # with ``replay``, steps the copy through the run
    replay: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> None:
    """Takes one part of one row through its own steps, with the state in registers.

    The backward pass first writes a run's large states to the row's slots, and then reads them.
    """
    row, length, batch, _ = clock
    fixed, state = start(memory)
    inputs = fetch(memory, _token(clock, length - 1 if IS_BACKWARD else length * 0))
    runs = (length + RUN - 1) // RUN
    for k in range(runs):
        run = runs - 1 - k if IS_BACKWARD else k
        first = run * RUN
        count = tl.minimum(length - first, RUN)
        if keep is not None:
            keep(memory, run * batch + row, state)
        if restore is not None:
            large = restore(memory, run * batch + row)
            again = fetch_again(memory, _token(clock, first))
            tl.debug_barrier()  # the thread that reads a slot need not be the one that writes it
            for n in range(count):
                upcoming = fetch_again(memory, _token(clock, first + n + 1))
                large = replay(memory, _token(clock, first + n), row * RUN + n, fixed, again, large)
                again = upcoming
            tl.debug_barrier()
        for n in range(count):
            j = count - 1 - n if IS_BACKWARD else n
            # The next step's inputs travel while this one computes.
            next_inputs = fetch(memory, _token(clock, first + j + (-1 if IS_BACKWARD else 1)))
            state = step(memory, _token(clock, first + j), row * RUN + j, fixed, inputs, state)
            inputs = next_inputs
    finish(memory, state)
