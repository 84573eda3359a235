"""The instructions on integers, bits and predicates."""

import numpy as np

from .parser import Register
from .registers import DTYPES, reader, vector_reader, vector_writer, writer
from .table import arity, elementwise, instruction

INTEGER = "([su](?:16|32|64))"
ANY = "([bsu](?:16|32|64)|f32|f64)"
_CARRY = Register("the carry flag", 1)

_PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # toward zero
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _width(kind):
    return int(kind[1:])


@instruction(f"(add|sub|mul.lo|mad.lo|div|rem|neg|abs|min|max).{INTEGER}")
@instruction("(and|or|xor|not).(pred|b16|b32|b64)")
def plain(operands, name, kind):
    return elementwise(_PLAIN[name], operands, kind, [kind] * arity(_PLAIN[name]))


@instruction("(mul|mad).wide.([su](?:16|32))")
def multiply_wide(operands, name, kind):
    wide = f"{kind[0]}{2 * _width(kind)}"

    def function(a, b, c=0):
        return np.multiply(a, b, dtype=DTYPES[wide]) + c

    return elementwise(function, operands, wide, [kind, kind, wide][: len(operands) - 1])


@instruction(f"mul.hi.{INTEGER}")
def multiply_high(operands, kind):
    wide = object if _width(kind) == 64 else f"{DTYPES[kind].kind}8"

    def function(a, b):
        return (a.astype(wide) * b.astype(wide) >> _width(kind)).astype(a.dtype)

    return elementwise(function, operands, kind, [kind, kind])


@instruction("(add|sub|mad)(c)?(?:.(lo|hi))?(.cc)?.u32")
def with_carry(operands, name, takes_carry, half, gives_carry):
    """libdevice makes 128-bit products of these, to reduce a large angle."""
    reads = [reader(x, "u32") for x in operands[1:]]
    write = writer(operands[0], "u32")
    carry_in, carry_out = reader(_CARRY, "pred"), writer(_CARRY, "pred")

    def run(threads):
        *terms, last = [read(threads).astype(np.uint64) for read in reads]
        first = terms[0]
        if name == "mad":
            first = first * terms[1] >> (32 if half == "hi" else 0) & 0xFFFFFFFF
        last = last + carry_in(threads) if takes_carry else last
        total = first - last if name == "sub" else first + last
        write(threads, total.astype(np.uint32))
        if gives_carry:
            carry_out(threads, total >> 32 != 0)

    return run


@instruction("(shl).(b16|b32|b64)")
@instruction("(shr).([bsu](?:16|32|64))")
def shift(operands, name, kind):
    """NumPy, like PTX, shifts everything out when the count is the width or more."""
    function = np.left_shift if name == "shl" else np.right_shift

    def shifted(x, count):
        return function(x, np.minimum(count, 64).astype(x.dtype))

    return elementwise(shifted, operands, kind, [kind, "u32"])


@instruction("shf.(l|r).wrap.b32")
def funnel_shift(operands, side):
    def function(low, high, count):
        both, count = high.astype(np.uint64) << 32 | low, count & 31
        return (both << count >> 32 if side == "l" else both >> count).astype(np.uint32)

    return elementwise(function, operands, "b32", ["b32"] * 3)


@instruction("bfe.([su](?:32|64))")
def extract_field(operands, kind):
    def function(x, start, length):
        start, length = (start & 255).astype(x.dtype), (length & 255).astype(x.dtype)
        above = _width(kind) - np.minimum(length, _width(kind))
        return x >> start << above >> above

    return elementwise(function, operands, kind, [kind, "u32", "u32"])


@instruction("bfi.(b32|b64)")
def insert_field(operands, kind):
    def function(field, x, start, length):
        mask = ~(~np.zeros_like(x) << (length & 255)) << (start & 255)
        return x & ~mask | field << (start & 255) & mask

    return elementwise(function, operands, kind, [kind, kind, "u32", "u32"])


@instruction("clz.(b32|b64)")
def count_leading_zeros(operands, kind):
    def function(x):
        return np.array([_width(kind) - n.bit_length() for n in x.tolist()], np.uint32)

    return elementwise(function, operands, "u32", [kind])


@instruction("prmt.b32")
def permute_bytes(operands):
    def function(low, high, selectors):
        both, result = high.astype(np.uint64) << 32 | low, np.zeros_like(low)
        for i in range(4):
            selector = selectors >> 4 * i
            byte = (both >> 8 * (selector & 7) & 255).astype(np.uint32)
            result |= (
                np.where(selector & 8, 255 * (byte >> 7), byte) << 8 * i
            )  # 8 asks for the sign
        return result

    return elementwise(function, operands, "b32", ["b32"] * 3)


@instruction("setp.(eq|ne).(b16|b32|b64)")
@instruction(f"setp.(eq|ne|lt|le|gt|ge).{INTEGER}")
def compare(operands, name, kind):
    return elementwise(COMPARISONS[name], operands, "pred", [kind, kind])


@instruction(f"selp.{ANY}")
def select(operands, kind):
    return elementwise(lambda a, b, p: np.where(p, a, b), operands, kind, [kind, kind, "pred"])


@instruction(f"mov.(?:{ANY}|pred)")
def move(operands, kind):
    """Either side may be ``{low, ..., high}``, the parts of the other."""
    kind, (result, source) = kind or "pred", operands
    if isinstance(source, list):
        read, write = vector_reader(source, f"b{_width(kind) // len(source)}"), writer(result, kind)
        return lambda threads: write(threads, read(threads).T.ravel().view(DTYPES[kind]))
    read = reader(source, kind)
    if isinstance(result, list):
        part = f"b{_width(kind) // len(result)}"
        write = vector_writer(result, part)
        return lambda threads: write(
            threads, read(threads).view(DTYPES[part]).reshape(threads.count, -1).T
        )
    write = writer(result, kind)
    return lambda threads: write(threads, read(threads))


@instruction("cvt.([su](?:8|16|32|64)).([su](?:8|16|32|64))")
def convert(operands, result, source):
    return elementwise(lambda x: x.astype(DTYPES[result]), operands, result, [source])
