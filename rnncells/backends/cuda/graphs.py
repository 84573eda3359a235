"""A shaped program's step as torch calls, captured once as a CUDA graph and replayed.

A graph keeps the addresses that it was captured with. So the step works on buffers of its own,
which hold a run of steps, and it finds its place in them by a counter on the device.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rnncells.backends.gpu import regimes
from rnncells.backends.gpu.shaped import Operands, Recurrence
from rnncells.compat import flags
from rnncells.compat.streams import current_stream
from rnncells.compiler.ir.evaluate import compute
from rnncells.compiler.ir.graph import Node
from rnncells.compiler.ir.program import REPLAYED_STEPS

Work = Callable[[], None]

_MOST_LOOPS = 16  # that stay captured; each holds a copy of its weights and a pool of memory


def through_time(
    recurrence: Recurrence, operands: Operands
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    regimes.report_use(regimes.REPLAYED)
    like = next(iter(operands.states.values()))
    sizes = (recurrence, len(like), like.dtype, like.device)
    if (stream := stream_to_replay_on(like.device)) is None:
        return _Loop(*sizes, lambda work, device: work).run(operands)
    return _captured_loop(*sizes, (stream, flags.stamp())).run(operands)


def stream_to_replay_on(device: torch.device) -> int | None:
    """None if no graph can be replayed, as when the caller is capturing one of its own."""
    is_free = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    return current_stream(device) if is_free else None


def capture(work: Work, device: torch.device) -> Work:
    """A function that launches the same kernels on the same memory. It runs ``work`` once."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        work()  # libraries load kernels and take memory in their first call on a stream
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            work()
    torch.cuda.current_stream(device).wait_stream(side)
    return graph.replay


@functools.lru_cache(_MOST_LOOPS)
def _captured_loop(
    recurrence: Recurrence, batch: int, dtype: torch.dtype, device: torch.device, key: Hashable
) -> _Loop:
    with torch.inference_mode(False), torch.no_grad():  # later calls may be in another mode
        return _Loop(recurrence, batch, dtype, device, capture)


class _Loop:
    def __init__(
        self,
        recurrence: Recurrence,
        batch: int,
        dtype: torch.dtype,
        device: torch.device,
        prepare: Callable[[Work, torch.device], Work],
    ) -> None:
        def zeros(x: Node, axes: int) -> Tensor:
            shape = (REPLAYED_STEPS, batch, x.width)[2 - axes :]
            return torch.zeros(shape, dtype=dtype, device=device)

        self.recurrence, self.lock = recurrence, threading.Lock()
        self.given = {x: zeros(x, axes) for x, axes in recurrence.given.items()}
        self.states = {x: zeros(x, 1) for x in (*recurrence.updates, *recurrence.replay_updates)}
        self.history = {x: zeros(x, 2) for x in recurrence.replay_updates}
        self.kept = {x: zeros(x, 2) for x in recurrence.kept}
        self.sums = {x: zeros(x.args[0], 1) for x in recurrence.totals}
        self.valid = torch.zeros(REPLAYED_STEPS, batch, 1, dtype=torch.bool, device=device)
        self.place = torch.zeros(1, dtype=torch.int64, device=device)  # in the run
        self.stride = torch.zeros_like(self.place)  # from one step's place to the next
        self.like = torch.empty(batch, 0, dtype=dtype, device=device)
        self.step = prepare(self._step, device)
        self.replay = prepare(self._replay, device) if self.history else None

    def run(self, operands: Operands) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        shape, is_backward = (operands.steps, len(self.like)), self.recurrence.outside.is_backward
        kept = [self.like.new_empty(*shape, x.width) for x in self.kept]
        valid = torch.arange(operands.steps, device=self.like.device)[:, None] < operands.lengths
        reverse = operands.reverse != is_backward
        with self.lock:
            self._begin(operands)
            for first in range(0, operands.longest, REPLAYED_STEPS)[:: -1 if reverse else 1]:
                count = min(REPLAYED_STEPS, operands.longest - first)
                self.valid[:count, :, 0].copy_(valid[first : first + count])
                self._take_run(operands, first, count, reverse)
                for whole, part in zip(kept, self.kept.values(), strict=True):
                    whole[first : first + count].copy_(part[:count])
            finals = [self.states[x].clone() for x in self.recurrence.updates]
            return kept, finals, [total.clone() for total in self.sums.values()]

    def _begin(self, operands: Operands) -> None:
        for x, value in operands.given.items():
            if value.dim() < 3:
                self.given[x].copy_(value)
        for x, value in operands.states.items():
            self.states[x].copy_(value)
        for total in self.sums.values():
            total.zero_()

    def _take_run(self, operands: Operands, first: int, count: int, reverse: bool) -> None:
        for x, value in operands.given.items():
            if value.dim() == 3:
                self.given[x][:count].copy_(value[first : first + count])
        for x, column in self.recurrence.large.items():
            copy = operands.copies[first // REPLAYED_STEPS].narrow(1, column, x.width)
            self.states[x].copy_(copy) if x in self.history else copy.copy_(self.states[x])
        if self.replay is not None:
            self._repeat(self.replay, count, not reverse)
        self._repeat(self.step, count, reverse)

    def _repeat(self, work: Work, count: int, reverse: bool) -> None:
        self.place.fill_(count - 1 if reverse else 0)
        self.stride.fill_(-1 if reverse else 1)
        for _ in range(count):
            work()

    def _step(self) -> None:
        recurrence, valid = self.recurrence, self._now(self.valid)
        values = _Values(self, {x: self.states[x] for x in recurrence.updates})
        for x in recurrence.nodes:
            values[x] = compute(x, [values[arg] for arg in x.args], (), self.like)
        for x, run in self.kept.items():
            run.index_copy_(0, self.place, values[x].expand(1, *run.shape[1:]))
        for x, total in self.sums.items():
            total += values[x.args[0]].where(valid, 0)
        self._advance(recurrence.updates, values, valid)

    def _replay(self) -> None:
        values = _Values(self, {x: self.states[x] for x in self.history})
        for x, run in self.history.items():
            run.index_copy_(0, self.place, values[x][None])
        for x in self.recurrence.replay_nodes:
            values[x] = compute(x, [values[arg] for arg in x.args], (), self.like)
        self._advance(self.recurrence.replay_updates, values, self._now(self.valid))

    def _advance(self, updates: dict[Node, Node], values: _Values, valid: Tensor) -> None:
        """No state is set until all are known, since a new one may be a view of an old one."""
        new = [values[update].where(valid, values[x]) for x, update in updates.items()]
        for x, value in zip(updates, new, strict=True):
            self.states[x].copy_(value)
        self.place += self.stride

    def _now(self, run: Tensor) -> Tensor:
        return run.index_select(0, self.place)[0]


class _Values(dict[Node, Tensor]):
    """Those of one step. What lies in the loop's buffers is fetched when it is first read."""

    def __init__(self, loop: _Loop, states: dict[Node, Tensor]) -> None:
        super().__init__(states)
        self._loop, self._buffers = loop, loop.given | loop.history

    def __missing__(self, x: Node) -> Tensor:
        buffer = self._buffers[x]
        self[x] = self._loop._now(buffer) if buffer.dim() == 3 else buffer
        return self[x]
