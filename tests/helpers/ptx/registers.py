"""Reads and writes operands. A register is an unsigned array with an element for each thread.

Such an array is replaced and never changed, so registers may share one.
"""

import functools

import numpy as np

from .errors import Unsupported
from .parser import Register

DTYPES = {
    **{f"{kind}{8 * n}": np.dtype(f"u{n}") for kind in "bu" for n in (1, 2, 4, 8)},
    **{f"s{8 * n}": np.dtype(f"i{n}") for n in (1, 2, 4, 8)},
    **{f"f{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    **dict.fromkeys(("tf32", "f16x2", "bf16x2"), np.dtype("u4")),
    "bf16": np.dtype("u2"),
    "pred": np.dtype(bool),
}
_STORAGE = {1: DTYPES["pred"]} | {n: DTYPES[f"b{n}"] for n in (8, 16, 32, 64)}
_JUNK = 0x7FFD_7FFD_7FFD_7FFD  # in an unwritten register: NaN in every format, and no address


def _bits_of(kind):
    return 1 if kind == "pred" else 8 * DTYPES[kind].itemsize


@functools.cache  # kernels share these, or collecting them as garbage takes longer than decoding
def reader(operand, kind):
    """A function from the threads to the operand's values, of the PTX type ``kind``."""
    dtype, bits = DTYPES[kind], _bits_of(kind)
    if isinstance(operand, int):  # a literal is kept like a register
        key, stored, fill = (operand, bits), bits, operand
    elif isinstance(operand, Register) and operand.bits >= bits:
        key, stored, fill = operand.name, operand.bits, _JUNK
    else:
        raise Unsupported(f"{getattr(operand, 'name', operand)} as an operand of type {kind}")

    def read(threads):
        x = threads.registers.get(key)
        if x is None:
            x = threads.registers[key] = np.full(threads.count, fill % 2**stored, _STORAGE[stored])
        return x

    if stored > bits:
        return lambda threads: read(threads).astype(_STORAGE[bits]).view(dtype)
    if getattr(operand, "negated", False):
        return lambda threads: ~read(threads)
    return read if dtype == _STORAGE[bits] else lambda threads: read(threads).view(dtype)


@functools.cache
def writer(operand, kind):
    """A function that gives values to the active threads. A wider register extends them."""
    dtype = DTYPES[kind]
    if not isinstance(operand, Register) or operand.bits < _bits_of(kind):
        raise Unsupported(f"{getattr(operand, 'name', operand)} as a result of type {kind}")
    name, storage, is_wider = operand.name, _STORAGE[operand.bits], operand.bits > _bits_of(kind)

    def write(threads, x):
        assert x.dtype == dtype, (x.dtype, dtype)
        x = x.astype(storage) if is_wider else x.view(storage)
        if threads.active is not None:
            old = threads.registers.get(name)
            junk = storage.type(_JUNK % 2**operand.bits)
            x = np.where(threads.active, x, junk if old is None else old)
        threads.registers[name] = x

    return write


def as_list(operand):
    return operand if isinstance(operand, list) else [operand]


def vector_reader(operand, kind):
    """For ``{a, b, ...}``: gives [registers, threads]."""
    reads = [reader(x, kind) for x in as_list(operand)]
    return lambda threads: np.array([read(threads) for read in reads])


def vector_writer(operand, kind):
    """For ``{a, b, ...}``: takes [registers, threads]."""
    writes = [writer(x, kind) for x in as_list(operand)]

    def write_all(threads, rows):
        for write, row in zip(writes, np.ascontiguousarray(rows), strict=True):
            write(threads, row)

    return write_all
