"""The helper process, as its parent sees it. ``trial.py`` is what runs there."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rnncells.runtime.admission.cases import Case

FLOOR = "floor"  # the contender that is no kernel of ours
# Not multiprocessing's own way to start a process, which would run the user's script again.
PROGRAM = "from rnncells.runtime.admission.trial import serve; serve()"
_PATIENCE = 300  # seconds of silence; a trial has shorter limits of its own
_ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # else an import opens the driver, and no fork can use it
    "CUDA_LAUNCH_BLOCKING": "0",  # the times of a debugging run would be kept for all later runs
}


class Job(NamedTuple):
    device: torch.device
    card: str  # as the parent describes it
    case: Case
    backends: Sequence[str]
    unproven: Sequence[str]  # those whose kernels have yet to pass the long probe


class Rejected(Exception):
    """Its arguments are a back end, and what its kernels did wrong."""


def run(job: Job) -> dict[str, float | None]:
    """Each contender's seconds. Raises ``Rejected`` at the first back end that is not admitted.

    Any other exception means that the trial could not be held, which says nothing of the kernels.
    """
    try:
        news = _helper().ask(job)
    except BaseException:  # such as Ctrl-C, after which the helper would answer the wrong question
        stop()
        raise
    if "seconds" in news:
        return news["seconds"]
    suspect, problem = news.get("suspect"), news.get("problem") or _cause_of_death(news["status"])
    # SIGKILL comes from outside, as when the system runs out of memory, so it blames no kernel.
    if suspect in job.backends and news["status"] != -signal.SIGKILL:
        raise Rejected(suspect, problem)
    raise RuntimeError(problem)


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGALRM:
        return "it did not finish in time"
    cause = signal.Signals(-status).name if status < 0 else f"status {status}"
    return f"its process ended with {cause}"


class _Helper:
    """It has imported torch, but never opens a card: it forks a process for each trial."""

    def __init__(self) -> None:
        if getattr(sys, "frozen", False):
            raise RuntimeError("a frozen program has no Python to start")
        self.parent, (self.connection, theirs) = os.getpid(), multiprocessing.Pipe()
        program = f"import sys; sys.path[:] = sys.argv[2:]; {PROGRAM}"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", program, str(theirs.fileno()), *map(str, sys.path)],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, job: Job) -> dict[str, Any]:
        """All that the trial has said by its end; later words replace earlier ones."""
        news: dict[str, Any] = {}
        try:
            self.connection.send(job)
            while "status" not in news:
                if not self.connection.poll(_PATIENCE):
                    raise TimeoutError("the helper process does not answer")
                news |= self.connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"the helper process, {sys.executable}, has ended") from None
        return news


_helper = functools.cache(_Helper)


@atexit.register
def stop() -> None:
    """Ends the helper and any trial. If its parent is killed, it ends by itself."""
    if _helper.cache_info().currsize and (found := _helper()).parent == os.getpid():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(found.process.pid, signal.SIGKILL)
        found.process.wait()
        found.connection.close()
    _helper.cache_clear()
