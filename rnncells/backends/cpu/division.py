"""How a call of a shaped program is laid out in the engine's memory, and divided among threads.

The costs are rough counts of cycles, with constants measured on Zen 3. Only their order matters.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from rnncells.backends.cpu.machine import l1_bytes, l2_bytes
from rnncells.compiler.ir.nests import Axis
from rnncells.compiler.ir.program import REPLAYED_STEPS, Program
from rnncells.compiler.planning.kernels import Kernel, Kernels, kernels

_WAKING, _BARRIER = 40000, 700  # other threads, once for a call; a team, for each shared kernel
_THREAD = 1000  # to start and await each thread beyond the second
_BYTES_PER_CYCLE = 16  # that a core gets from beyond its own caches
_WIDEST_IN_LANES = 1024  # a wider value fills the vectors by itself
_PRIVATE_BYTES = 256 << 20  # the most that more than two teams' copies of the gradients take
_MOST_ROWS, _MOST_CHUNK_STEPS = 96, 256
_SHARED = ("param", "gradient", "once")
_OWN = ("step", "state", "chunk", "history", "upcoming")


class Division(NamedTuple):
    parts: int  # teams, which take different rows and never wait for each other
    members: int  # threads in a team, which share each large kernel
    rows: int  # that go through the loop together
    chunk_steps: int  # that the work before and after the loop covers at once
    cycles: float = 0  # that the busiest thread takes


class Costs:
    def __init__(self, program: Program, vector_bytes: int) -> None:
        self._vector_bytes, self._replays = vector_bytes, bool(program.large)
        self.kernels = functools.cache(functools.partial(kernels, program))
        self.choose = functools.lru_cache(64)(self._choose)
        self._layout = functools.cache(self._new_layout)

    def _new_layout(self, in_lanes: bool, itemsize: int) -> _Layout:
        lanes = self._vector_bytes // itemsize
        return _Layout(self.kernels(in_lanes), in_lanes, lanes, itemsize, self._replays)

    def _choose(self, steps: int, batch: int, threads: int, itemsize: int) -> tuple[bool, Division]:
        """Whether the rows go along the vectors' lanes, and the division."""
        steps = 1 << (steps - 1).bit_length()  # so that a new T seldom needs new estimates
        options, usual = [], self._layout(False, itemsize)
        is_narrow = usual.widest <= _WIDEST_IN_LANES and 2 * batch >= usual.lanes
        for in_lanes in (False, True) if is_narrow and not self._replays else (False,):
            layout = self._layout(in_lanes, itemsize)
            most = min(batch, max(2, _PRIVATE_BYTES // max(1, layout.gradient_bytes)))
            for parts in {min(most, threads >> i) for i in range(threads.bit_length())}:
                spare = 1 if in_lanes else threads // parts
                for members in {spare >> i for i in range(spare.bit_length())}:
                    division, each_step, once = layout.estimate(batch, parts, members)
                    options.append((steps * each_step + once, in_lanes, division))
        cycles, in_lanes, division = min(options)
        chunk_steps = min(division.chunk_steps, steps)
        return in_lanes, division._replace(chunk_steps=chunk_steps, cycles=cycles)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class _Layout:
    def __init__(
        self, found: Kernels, in_lanes: bool, lanes: int, itemsize: int, replays: bool
    ) -> None:
        self._found, self._in_lanes, self._replays = found, in_lanes, replays
        self.lanes, self._itemsize = lanes, itemsize
        loop, others = found.phases["loop"], found.phases["before"] + found.phases["after"]
        self._weights, self._other_weights = (sum(map(self._weight, x)) for x in (loop, others))
        widths = (x.nest.count if x.kind == "map" else x.nest.written() for x in loop)
        self.gradient_bytes = self._bytes("gradient")
        self.widest = max(widths, default=0)
        self.estimate = functools.lru_cache(256)(self._estimate)

    def _roles(self, kernel: Kernel) -> list[str]:
        return [self._found.buffers[i].role for i in kernel.buffers]

    def _bytes(self, *roles: str) -> int:
        return self._itemsize * sum(x.width for x in self._found.buffers if x.role in roles)

    def _reached(self, kernel: Kernel, roles: tuple[str, ...]) -> int:
        """The bytes that it reaches for one row, in buffers of these roles."""
        places = (i for i, role in enumerate(self._roles(kernel)) if role in roles)
        widths = [self._found.buffers[i].width for i in kernel.buffers]
        return self._itemsize * sum(min(kernel.nest.places(i).written(), widths[i]) for i in places)

    def _weight(self, kernel: Kernel) -> int:
        return self._reached(kernel, _SHARED) if kernel.kind == "contract" else 0

    def _rows(self, own: int, members: int) -> int:
        """A step's values should stay in L1, unless the weights take more rows to repay."""
        room = max(l1_bytes() * members // 2, 4 * self._weights)
        each = max(1, self._bytes("step", "state", "fixed"))
        if self._bytes("sequence") >= each:  # memory sets the pace, and is quickest in long runs
            room = max(room, l2_bytes() // 4)
        most = room // each
        if self._in_lanes:
            most = max(most // self.lanes, 4) * self.lanes
        return _ceil_div(own, _ceil_div(own, min(max(most, 1), _MOST_ROWS)))

    def _chunk_steps(self, rows: int, members: int) -> int:
        """A chunk should stay in L2, unless the weights take more steps to repay."""
        weights = self._other_weights
        room = max(l2_bytes() * members // 4, min(16 * weights, max(l2_bytes(), 2 * weights)))
        rows = _ceil_div(rows, self.lanes) * self.lanes if self._in_lanes else rows
        steps = min(
            max(room // max(1, rows * self._bytes("chunk")), 1 + 7 * self._in_lanes),
            _MOST_CHUNK_STEPS,
        )
        return min(1 << (steps.bit_length() - 1), REPLAYED_STEPS) if self._replays else steps

    def _estimate(self, batch: int, parts: int, members: int) -> tuple[Division, float, float]:
        """The division, its cycles for each step, and those that it takes once."""
        own = _ceil_div(batch, parts)
        rows = self._rows(own, members)
        chunk, total = self._chunk_steps(rows, members), 0.0
        for name in ("replay", "before", "loop", "after"):
            steps = 1 if name in ("replay", "loop") else chunk
            is_far = (self._other_weights if steps > 1 else self._weights) > l2_bytes() * members
            for kernel in self._found.phases[name]:
                cycles = self._cycles(kernel, rows, steps)
                cycles = max(cycles, is_far * self._weight(kernel) / _BYTES_PER_CYCLE)
                if members > 1 and cycles > 3 * _BARRIER:  # much of what it reads, others wrote
                    moved = rows * steps * self._reached(kernel, _OWN) / _BYTES_PER_CYCLE
                    cycles = (cycles + 4 * moved) / members + _BARRIER * math.log2(2 * members)
                total += cycles / steps
        packing = (self._weights + self._other_weights) / members / 4
        starting = (parts * members > 1) * (_WAKING + _THREAD * (parts * members - 2))
        once = packing + (parts > 1) * self.gradient_bytes / 3 + starting
        return Division(parts, members, rows, chunk), total * own / rows, once

    def _cycles(self, kernel: Kernel, rows: int, steps: int) -> float:
        nest, roles = kernel.nest, self._roles(kernel)
        count = nest.count * rows * steps
        if kernel.kind == "contract":
            run = max([rows * self._in_lanes, *(size for size, at in nest.axes if at[0])]) or 1
            tails = (run % self.lanes > 0) * nest.written() * rows * steps / run
            return 60 + 0.6 * count / run * _ceil_div(run, self.lanes) + 2 * self.lanes * tails
        if kernel.kind != "map":
            return 30 + count / 2
        if self._in_lanes:
            turned = sum(role in ("sequence", "tape", "fixed") for role in roles) * (nest.count > 1)
            vectors = count / rows * _ceil_div(rows, self.lanes)
            each = 1.2 if nest.count < self.lanes else 0.6  # a wide value turns in registers
            return 20 + len(kernel.lines) * (6 + 1.5 * vectors) + each * turned * count
        axes = nest.axes
        if len(axes) < 2 and all(role in _OWN for role in roles):  # its rows run on as one
            axes = (Axis(count, axes[0].strides if axes else (1,) * len(roles)),)
        return min(
            self._along(kernel, axis, count) for axis in axes or [Axis(rows, (1,) * len(roles))]
        )

    def _along(self, kernel: Kernel, axis: Axis, count: int) -> float:
        """For a map that has this axis along its vectors."""
        runs, targets = count / axis.size, kernel.targets()
        cycles = 20 + len(kernel.lines) * (10 + 1.5 * runs * _ceil_div(axis.size, self.lanes))
        for place, stride in enumerate(axis.strides):
            is_ragged = axis.size % self.lanes > 0 or not stride
            cycles += (
                count
                if abs(stride) > 1
                else runs * (4 * is_ragged if place in targets else not stride)
            )
        return cycles
