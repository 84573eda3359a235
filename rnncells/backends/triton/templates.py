"""The loops. Each takes generated functions, and hands them the kernel's pointers as ``memory``.

The grid is (blocks of rows, blocks of columns, directions), and no block waits for another.
``clock`` is ``(bounds, tokens, steps, batch, time_stride, row_stride, reverse)``: see ``GpuCall``.
A generated function is told where it is by ``at``, which is ``(token, exists, valid)``, each
``[rows, 1]``: a token that exists has memory, and one that is valid is not padding.
"""

import triton.language as tl

from rnncells.backends.gpu import call
from rnncells.backends.triton.functions import device_function, product, to_tf32

LENGTHS = tl.constexpr(call.LENGTHS)
PACKED = tl.constexpr(call.PACKED)

# The steps that a ring holds. A launch may close step i - 1 and open step i, so that one block
# sets the state of step i + 1 while another still reads that of step i - 1.
SLOTS = tl.constexpr(3)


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
    bounds, tokens, steps, batch, time_stride, row_stride, _ = clock
    token = own_rows(ROWS)
    exists = token < tokens
    valid = exists
    if ENDS == LENGTHS:
        lengths = tl.load(bounds + token // row_stride % batch)
        valid = exists & (token // time_stride % steps < lengths)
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
def one_step(
    memory: tl.tuple,
    clock: tl.tuple,
    i: tl.tensor,
    phase: tl.constexpr,
    ROWS: tl.constexpr,
    ENDS: tl.constexpr,
) -> None:
    """Runs a phase of step ``i``, if there is such a step, on one tile."""
    _, _, steps, batch, _, _, _ = clock
    if (i >= 0) & (i < steps):
        rows = own_rows(ROWS)
        at = locate(clock, i, rows, row_lengths(clock, rows, ENDS), ENDS)
        ring = (i % SLOTS * batch + rows, (i + 1) % SLOTS * batch + rows, rows < batch)
        phase(memory, at, ring)


@device_function
def between_steps(
    memory: tl.tuple,
    clock: tl.tuple,
    i: tl.tensor,
    closing: tl.constexpr,
    opening: tl.constexpr,
    ROWS: tl.constexpr,
    ENDS: tl.constexpr,
) -> None:
    """The last phase of one step and the first of the next, which reads only its own tile."""
    one_step(memory, clock, i - 1, closing, ROWS, ENDS)
    tl.debug_barrier()  # the thread that reads an element need not be the one that wrote it
    one_step(memory, clock, i, opening, ROWS, ENDS)
