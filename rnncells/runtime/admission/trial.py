"""A trial of kernels, in a process and a CUDA context of its own, which a bad kernel may ruin.

It tells its parent whose code is about to run, so that even a crash has a suspect.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import multiprocessing
import re
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from rnncells.backends.gpu import timeouts
from rnncells.compat import flags
from rnncells.runtime.admission import card, contenders, judge
from rnncells.runtime.admission.helper import FLOOR, Job

# In seconds. The system ends the process then, wherever it is stuck.
HOST_LIMIT = 120  # for one contender's compiling and probes
CARD_LIMIT = 10  # for the card to finish what has been launched

_ROUNDS, _CALLS = 5, 3  # the calls of a round overlap on host and card, as in a training loop
_ENOUGH_SECONDS = 0.5  # for the race; a slow loop needs no repeats to lose
_SLOW_IMPORTS = ("triton", "torch.fx.experimental.symbolic_shapes")
# As torch, the driver, cuBLAS and cuDNN say it. That is no fault of a kernel's.
_NO_MEMORY = re.compile("out.of.memory|alloc(ation)?_failed", re.IGNORECASE)


def serve() -> None:
    """The helper process. It ends when its parent closes the connection."""
    connection = Connection(int(sys.argv[1]))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for name in _SLOW_IMPORTS:
        with contextlib.suppress(Exception):  # a trial that needs it says what is wrong
            importlib.import_module(name)
    with contextlib.suppress(EOFError):
        while True:
            trial = _Trial(connection.recv(), connection.send)
            process = multiprocessing.get_context("fork").Process(target=trial.run)
            process.start()
            process.join()
            connection.send({"status": process.exitcode})


class _Trial:
    def __init__(self, job: Job, tell: Callable[[dict[str, Any]], None]) -> None:
        self.job, self.tell = job, tell

    def run(self) -> None:
        try:
            self.tell({"seconds": self._admit_and_race()})
        except Exception as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            problem = " ".join(lines[:3])[:300]
            if not isinstance(error, judge.Failure):
                problem = f"{type(error).__name__}: {problem}"
            if isinstance(error, OSError | MemoryError) or _NO_MEMORY.search(problem):
                self.tell({"suspect": None})
            self.tell({"problem": problem})

    def _admit_and_race(self) -> dict[str, float | None]:
        device, kind, case, backends, unproven = self.job
        self._suspect(None)
        card.open_in_new_process(device)
        if card.describe(device) != kind:  # as when CUDA_VISIBLE_DEVICES was set too late
            raise RuntimeError(f"a new process finds another kind of card as {device}")
        flags.write(case.flags)
        for name in backends:
            try:
                judge.check(case, device, functools.partial(self._results, name), name in unproven)
            except judge.Failure:
                self._suspect(name)
                raise
        if not case.is_timed:
            return dict.fromkeys(backends)
        calls = {name: contenders.for_race(name, case, device) for name in (FLOOR, *backends)}
        # So that the levels of a layer can be added up, though they may be cut to other lengths.
        scale = case.steps / contenders.steps_for_race(case)
        found = {name: scale * seconds for name, seconds in self._race(calls).items()}
        return {**found, FLOOR: found[FLOOR] / contenders.floor_overhead(case, backends)}

    def _results(self, name: str, probe: contenders.Probe) -> list[torch.Tensor]:
        self._suspect(name)
        found = contenders.by_kernel(name, probe)
        self._wait()
        self._suspect(None)  # the reference and the floor may fail too
        return found

    def _race(self, calls: dict[str, Callable[[], object]]) -> dict[str, float]:
        """They take turns, so that a slow spell hits all alike. Each one's best round counts."""
        for name, call in calls.items():
            self._seconds(name, call, 1)
        rounds: list[dict[str, float]] = []
        while len(rounds) < _ROUNDS:
            rounds.append({name: self._seconds(name, call, _CALLS) for name, call in calls.items()})
            if len(rounds) * _CALLS * sum(rounds[-1].values()) > _ENOUGH_SECONDS:
                break
        return {name: min(times[name] for times in rounds) for name in calls}

    def _seconds(self, name: str, call: Callable[[], object], count: int) -> float:
        self._suspect(name)
        start = time.perf_counter()
        for _ in range(count):
            call()
        self._wait()
        return (time.perf_counter() - start) / count

    def _suspect(self, name: str | None) -> None:
        self.tell({"suspect": name})
        signal.alarm(HOST_LIMIT)

    def _wait(self) -> None:
        left = signal.alarm(CARD_LIMIT)
        card.wait(self.job.device)
        signal.alarm(left)
        if timeouts.has_timed_out(self.job.device):
            raise judge.Failure("its blocks waited for each other in vain")
