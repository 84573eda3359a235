"""The table of instructions. An opcode must match a row in full, or the kernel is refused.

A row is a pattern and a function. The function gets the operands and the pattern's groups, once
for each instruction of a kernel, and returns the function that runs it on the threads.
"""

import enum
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .errors import Unsupported
from .registers import reader, writer


class Flow(enum.Enum):
    """What the scheduler has to do for an instruction."""

    WARP = enum.auto()  # gather all the threads of a warp first
    POLL = enum.auto()  # let others run, if it is repeated and nothing has changed
    WAIT = enum.auto()  # let others run until the instruction gives true
    JUMP = enum.auto()  # go to the position that the instruction gives
    BARRIER = enum.auto()
    EXIT = enum.auto()


class Decoded(NamedTuple):
    guard: Callable | None
    run: Callable
    flow: Flow | None
    text: str


_ROWS = []


def instruction(pattern, flow=None):
    """Adds a row. A dot in the pattern is only a dot."""

    def add(make):
        _ROWS.append((re.compile(pattern.replace(".", r"\.")), make, flow))
        return make

    return add


def elementwise(function, operands, result, sources):
    """The instruction ``d = function(a, ...)``, given the types of ``d`` and of the others."""
    write = writer(operands[0], result)
    reads = [reader(x, kind) for x, kind in zip(operands[1:], sources, strict=True)]
    if len(reads) == 2:  # most are
        a, b = reads
        return lambda threads: write(threads, function(a(threads), b(threads)))
    return lambda threads: write(threads, function(*[read(threads) for read in reads]))


def arity(function):
    return function.nin if isinstance(function, np.ufunc) else function.__code__.co_argcount


@functools.cache
def _row(opcode):
    for pattern, make, flow in _ROWS:
        if match := pattern.fullmatch(opcode):
            return make, match.groups(), flow
    raise Unsupported(f"the opcode {opcode}")


def decode(instruction):
    guard, opcode, operands, text = instruction
    try:
        make, groups, flow = _row(opcode)
        return Decoded(guard and reader(guard, "pred"), make(operands, *groups), flow, text)
    except Unsupported as error:
        raise Unsupported(f"{error}; in `{text}`") from None
    except (TypeError, ValueError) as error:  # too many, or a list where a row expects a register
        raise Unsupported(f"the operands of `{text}`") from error
