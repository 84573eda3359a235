"""The matrix instructions, with the fragment layouts of the PTX ISA.

Lane ``4 * g + q`` of a warp is member ``q`` of group ``g``. In the shapes below, ``w`` counts warps
and ``e`` the elements that lie side by side. Sums are exact and then rounded to nearest, where
a card's are a little worse.
"""

import numpy as np

from .errors import Fault, Unsupported
from .floats import widened
from .registers import DTYPES, as_list, reader, vector_reader, vector_writer
from .table import Flow, instruction
from .transfers import SHARED_SPACE, address_reader, for_all


def _values(bits, kind):
    return widened(bits.view(f"u{DTYPES[kind].itemsize}"), kind).astype(np.float64)


def _left(registers, kind):
    """[warps, 16, depth]. Registers go down by 8 rows, then across."""
    x = _values(registers, kind).reshape(len(registers) // 2, 2, registers.shape[1] // 32, 8, 4, -1)
    return x.transpose(2, 1, 3, 0, 4, 5).reshape(x.shape[2], 16, -1)  # w, (down g), (across q e)


def _right(registers, kind):
    """[warps, depth, 8]. Registers go down."""
    x = _values(registers, kind).reshape(len(registers), registers.shape[1] // 32, 8, 4, -1)
    return x.transpose(1, 0, 3, 4, 2).reshape(x.shape[1], -1, 8)  # w, (down q e), g


def _as_registers(product):
    """[warps, 16, columns] as accumulators: they go to the next column, down, then across by 8."""
    x = product.reshape(len(product), 2, 8, -1, 4, 2)  # w, down, g, across, q, e
    return x.transpose(3, 1, 5, 0, 2, 4).reshape(-1, 32 * len(product))


@instruction("mma.sync.aligned.m16n8k(?:8|16).row.col.(f32).(f16|bf16|tf32).\\2.f32", Flow.WARP)
@instruction("mma.sync.aligned.m16n8k(?:4|8|16).row.col.(f64).(f64).f64.f64", Flow.WARP)
def multiply(operands, result, kind):
    words = "b64" if kind == "f64" else "b32"
    a, b = vector_reader(operands[1], words), vector_reader(operands[2], words)
    write, c = vector_writer(operands[0], result), vector_reader(operands[3], result)

    def run(threads):
        product = _as_registers(_left(a(threads), kind) @ _right(b(threads), kind))
        write(threads, (product + c(threads)).astype(DTYPES[result]))

    return run


@instruction("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64", Flow.WARP)
def multiply_eight_rows(operands):
    a, b, c = (vector_reader(operand, "f64") for operand in operands[1:])
    write = vector_writer(operands[0], "f64")

    def run(threads):
        left, right = a(threads).reshape(-1, 8, 4), b(threads).reshape(-1, 8, 4)  # w, g, q
        product = left @ right.transpose(0, 2, 1)  # w, g, (q e)
        write(threads, product.reshape(-1, 2).T + c(threads))

    return run


def _row_owners(threads, matrices):
    """Lane ``8 * m + r`` gives the address of row ``r`` of matrix ``m``."""
    return np.flatnonzero(threads.mask() & (threads.registers["%laneid"] < 8 * matrices))


@instruction(f"ldmatrix.sync.aligned.m8n8.x[124](.trans)?.{SHARED_SPACE}.b16", Flow.WARP)
def load_matrices(operands, transposed):
    write, address = vector_writer(operands[0], "b32"), address_reader(operands[1])
    count = len(as_list(operands[0]))

    def run(threads):
        owners = _row_owners(threads, count)
        rows = threads.memory["shared"].read(threads, owners, address(threads)[owners], 16)
        x = for_all(threads, owners, rows).view(np.uint16).reshape(-1, 4, 8, 8)[:, :count]
        x = x.transpose(1, 0, 3, 2) if transposed else x.transpose(1, 0, 2, 3)  # m, w, g, (q e)
        write(threads, np.ascontiguousarray(x).view(np.uint32).reshape(count, -1))

    return run


@instruction(f"stmatrix.sync.aligned.m8n8.x[124](.trans)?.{SHARED_SPACE}.b16", Flow.WARP)
def store_matrices(operands, transposed):
    address, read = address_reader(operands[0]), vector_reader(operands[1], "b32")
    count = len(as_list(operands[1]))

    def run(threads):
        x = read(threads).view(np.uint16).reshape(count, -1, 8, 8)  # m, w, g, (q e)
        rows = np.zeros((threads.count // 32, 4, 8, 8), np.uint16)
        rows[:, :count] = x.transpose(1, 0, 3, 2) if transposed else x.transpose(1, 0, 2, 3)
        owners = _row_owners(threads, count)
        rows = rows.view(np.uint8).reshape(-1, 16)[owners]
        threads.memory["shared"].write(threads, owners, address(threads)[owners], rows)

    return run


def _described(descriptors, first, count, transposed):
    """The addresses of the 16-byte pieces of ``count`` rows of A or columns of B, from ``first``.

    They are [warps, count, 2] along the depth, or [warps, count / 8, 16] if ``transposed``.
    """
    descriptors = descriptors[:, None, None]
    start, leading, stride = ((descriptors >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    mode = descriptors >> 62 & 3
    if not mode.all() or (descriptors >> 49 & 7).any():
        raise Unsupported("a matrix with no swizzle, or a base offset")
    pitch = 256 >> mode  # bytes in a row of the swizzle's pattern
    if transposed:
        across, k = 2 * (first + np.arange(0, count, 8)[:, None]), np.arange(16)
        at = start + across // pitch * leading + across % pitch + k // 8 * stride + k % 8 * pitch
    else:
        row = first + np.arange(count)[:, None]
        at = start + row // 8 * stride + row % 8 * pitch + np.array([0, 16])
    return at ^ (at >> 7 & pitch // 16 - 1) << 4


def _read_matrix(threads, descriptors, first, count, kind, transposed):
    """[warps, count, depth]. The read goes on until the product has been waited for."""
    leaders = 32 * np.flatnonzero(threads.mask()[::32])
    addresses = _described(descriptors[leaders], first[leaders, None, None], count, transposed)

    def read(warps):
        chosen, own = leaders[warps].repeat(2 * count), addresses[warps]
        return threads.memory["shared"].read(threads, chosen, own.ravel(), 16).reshape(len(own), -1)

    def finish(done):
        warps = np.isin(leaders, done)
        if (read(warps) != at_start[warps]).any():
            raise Fault("race: a matrix in shared memory changed while a product was reading it")

    at_start = read(slice(None))
    threads.products.start(finish)
    x = _values(at_start, kind).reshape(*addresses.shape, -1)
    matrices = np.zeros((threads.count // 32, count, 32 // DTYPES[kind].itemsize))
    matrices[leaders // 32] = (x.swapaxes(2, 3) if transposed else x).reshape(len(x), count, -1)
    return matrices


@instruction("wgmma.mma_async.sync.aligned.m64n(\\d+)k(?:8|16).f32.(f16|bf16|tf32).\\2", Flow.WARP)
def multiply_in_warpgroup(operands, columns, kind):
    """Four warps take 16 rows each. A is in registers or in shared memory, and B in the latter."""
    result, a, b, accumulates, scale_a, scale_b, *transposes = operands
    transposes_a, transposes_b = [0, 0, *transposes][-2:]
    in_registers = isinstance(a, list)
    read_a, read_b = vector_reader(a, "b32") if in_registers else reader(a, "s64"), reader(b, "s64")
    old, write = vector_reader(result, "f32"), vector_writer(result, "f32")
    accumulates = reader(accumulates, "pred")

    def run(threads):
        first = np.arange(threads.count) // 32 % 4 * 16
        if in_registers:
            left = _left(read_a(threads), kind)
        else:
            left = _read_matrix(threads, read_a(threads), first, 16, kind, transposes_a)
        right = _read_matrix(threads, read_b(threads), 0 * first, int(columns), kind, transposes_b)
        product = scale_a * scale_b * _as_registers(left @ right.swapaxes(1, 2))
        write(threads, (product + np.where(accumulates(threads), old(threads), 0)).astype("f4"))

    return run


@instruction("wgmma.commit_group.sync.aligned", Flow.WARP)
def commit_products(operands):
    return lambda threads: threads.products.commit()


@instruction("wgmma.wait_group.sync.aligned", Flow.WARP)
def wait_for_products(operands):
    return lambda threads: threads.products.wait(operands[0])


@instruction(f"wgmma.fence.sync.aligned|fence.proxy.async(?:.{SHARED_SPACE})?")
def fence_products(operands):
    """Here a product sees all that its warp has done, so the lack of these would not show."""
    return lambda threads: None
