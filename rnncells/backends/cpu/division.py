"""How a call of a shaped program is laid out in the engine's memory, and divided among threads.

The costs are rough counts of cycles, with constants measured on Zen 3. Only their order matters.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from rnncells.compiler.ir.program import REPLAYED_STEPS, Program
from rnncells.compiler.planning.kernels import Kernel, Kernels, kernels

_L1_BYTES, _L2_BYTES = 32 << 10, 512 << 10
_WAKING, _BARRIER = 12000, 500  # other threads, once for a call; a team, before each shared kernel
_BYTES_PER_CYCLE = 12  # that a core gets from beyond its own caches
_WIDEST_IN_LANES = 1024  # a wider value fills the vectors by itself


class Division(NamedTuple):
    parts: int  # teams, which take different rows and never wait for each other
    members: int  # threads in a team, which share each large kernel
    rows: int  # that go through the loop together
    chunk_steps: int  # that the work before and after the loop covers at once


class Costs:
    def __init__(self, program: Program, vector_bytes: int) -> None:
        self._vector_bytes, self._replays = vector_bytes, bool(program.large)
        self.kernels = functools.cache(functools.partial(kernels, program))
        self.choose = functools.lru_cache(64)(self._choose)

    def _choose(self, steps: int, batch: int, threads: int, itemsize: int) -> tuple[bool, Division]:
        """Whether the rows go along the vectors' lanes, and the division."""
        lanes, usual = self._vector_bytes // itemsize, self.kernels(False)
        widest = max(
            (k.nest.written() if k.kind != "map" else k.nest.count for k in usual.phases["loop"]),
            default=0,
        )
        is_narrow = widest <= _WIDEST_IN_LANES and not self._replays and 2 * batch >= lanes
        options = []
        for in_lanes in (False, True)[: 1 + is_narrow]:
            layout = _Layout(self.kernels(in_lanes), in_lanes, lanes, itemsize, self._replays)
            for parts in {min(batch, threads >> i) for i in range(threads.bit_length())}:
                for members in {1, 1 if in_lanes else threads // parts}:
                    division = layout.divide(steps, batch, parts, members)
                    options.append((layout.cycles(steps, batch, division), in_lanes, division))
        return min(options)[1:]


class _Layout:
    def __init__(
        self, found: Kernels, in_lanes: bool, lanes: int, itemsize: int, replays: bool
    ) -> None:
        self.found, self.in_lanes, self.lanes, self.itemsize = found, in_lanes, lanes, itemsize
        self.replays = replays
        self.weights = sum(map(self._weight_bytes, found.phases["loop"]))
        self.other_weights = sum(
            map(self._weight_bytes, found.phases["before"] + found.phases["after"])
        )

    def _bytes(self, *roles: str) -> int:
        return self.itemsize * sum(x.width for x in self.found.buffers if x.role in roles)

    def _weight_bytes(self, kernel: Kernel) -> int:
        roles = [self.found.buffers[i].role for i in kernel.buffers]
        shared = [i for i, role in enumerate(roles) if role in ("param", "gradient", "once")]
        reached = sum(kernel.nest.places(i).written() for i in shared)
        return self.itemsize * reached if kernel.kind == "contract" else 0

    def divide(self, steps: int, batch: int, parts: int, members: int) -> Division:
        """A step's values should stay in L1, unless the weights take more rows to repay."""
        own, each = -(-batch // parts), max(1, self._bytes("step", "state", "fixed"))
        most = max(_L1_BYTES * members // 2, 4 * self.weights) // each
        most = max(most // self.lanes, 2) * self.lanes if self.in_lanes else min(max(most, 1), 96)
        rows = -(-own // -(-own // most))
        room = max(
            _L1_BYTES * members // 2,
            min(16 * self.other_weights, max(_L2_BYTES, 2 * self.other_weights)),
        )
        padded = -(-rows // self.lanes) * self.lanes if self.in_lanes else rows
        chunk = min(
            max(room // max(1, padded * self._bytes("chunk")), 4 if each < _L1_BYTES else 1), 256
        )
        if self.replays:
            chunk = min(1 << (chunk.bit_length() - 1), REPLAYED_STEPS)
        return Division(
            parts, members, rows, -(-steps // -(-steps // chunk)) if not self.replays else chunk
        )

    def cycles(self, steps: int, batch: int, division: Division) -> float:
        parts, members, rows, chunk = division
        total = 0.0
        for name in ("replay", "before", "loop", "after"):
            together = 1 if name in ("replay", "loop") else chunk
            is_far = (self.weights if name == "loop" else self.other_weights) > _L2_BYTES * members
            for kernel in self.found.phases[name]:
                cycles = self._kernel_cycles(kernel, rows, together)
                cycles = max(cycles, is_far * self._weight_bytes(kernel) / _BYTES_PER_CYCLE)
                is_shared = members > 1 and cycles > 3 * _BARRIER
                total += (1.1 * cycles / members + 2 * _BARRIER if is_shared else cycles) / together
        passes = -(-batch // parts) / rows
        packing = (self.weights + self.other_weights) / members / 4 + (parts > 1) * self._bytes(
            "gradient"
        ) / 2
        return passes * steps * total + packing + _WAKING * (parts * members > 1)

    def _kernel_cycles(self, kernel: Kernel, rows: int, steps: int) -> float:
        nest, lanes = kernel.nest, self.lanes
        count, run = nest.count * rows * steps, nest.sizes[-1] if nest.axes else 1
        roles = [self.found.buffers[i].role for i in kernel.buffers]
        if kernel.kind == "contract":
            run = max((size for size, at in nest.axes if at[0]), default=1)
        elif kernel.kind != "map":
            return 30 + count / 2 + 4 * count / run
        elif len(nest.axes) < 2 and all(role in ("step", "state", "chunk") for role in roles):
            run = count
        run = (
            max(run, rows)
            if kernel.kind == "contract" and self.in_lanes
            else rows
            if self.in_lanes
            else run
        )
        vectors = count / run * math.ceil(run / lanes)
        if kernel.kind == "contract":
            return (
                60
                + 0.6 * vectors
                + (run % lanes > 0) * 2 * lanes * nest.written() * rows * steps / run
            )
        if self.in_lanes:
            crossing = sum(role in ("sequence", "tape", "fixed") for role in roles) * (
                nest.count > 1
            )
            return 10 + len(kernel.lines) * (4 + vectors) + crossing * count * 0.7
        strides = nest.axes[-1].strides if nest.axes else [1] * len(roles)
        targets, cycles = kernel.targets(), 10 + len(kernel.lines) * (8 + vectors)
        for place, stride in enumerate(strides):
            each_run = 4 * (run % lanes > 0 or not stride) if place in targets else not stride
            cycles += count if abs(stride) > 1 else each_run * count / run
        return cycles
