"""Finds the verdicts on a case: in memory, on disk, or else by a trial."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Iterator, Sequence

import torch

from rnncells.compat.forks import new_lock
from rnncells.runtime.admission import card, helper, store
from rnncells.runtime.admission.cases import Case
from rnncells.runtime.admission.helper import FLOOR
from rnncells.runtime.admission.store import Verdict

LONG_WAIT = 2  # seconds, after which a wait says what it is doing
_MOST_TROUBLES = 3  # trials that could not be held, before this process stops trying

_known: dict[tuple[torch.device, Case, str], Verdict] = {}
_warned: set[str] = set()
_troubles: list[str] = []
_lock = new_lock()


def on(device: torch.device, case: Case, backends: Sequence[str]) -> dict[str, Verdict]:
    """A verdict on each back end, and on the floor if there was a race.

    Raises if a trial is needed and cannot be held.
    """
    names = [FLOOR] * case.is_timed + list(backends)
    with _lock:
        if _unsettled(device, case, names):
            _settle(device, case, names)
    found = {name: _known[device, case, name] for name in names if (device, case, name) in _known}
    for name, (_, _, problem, _) in found.items():
        if problem:
            warn_once(name, f"rnncells does not use its {name} kernels for {case}: {problem}")
    return found


def is_admitted(device: torch.device, case: Case, backend: str) -> bool:
    """Whether these kernels have passed at any size, after a trial if they never had one."""
    if (verdict := _known.get((device, case.kernels(), backend))) is not None:
        return verdict.problem is None
    try:
        return not card.is_capturing() and on(device, case, [backend])[backend].problem is None
    except Warning:  # the user has made warnings into errors
        raise
    except Exception as error:
        note_trouble(error)
        return False


def all_on(device: torch.device) -> set[Verdict]:
    """Those on disk, and this process's own, which a read-only cache does not have."""
    own = [verdict for (place, _, _), verdict in _known.items() if place == device]
    return {*own, *store.read_all(device)}


def note_trouble(error: Exception) -> str:
    """Warns of an error that is no verdict on any kernel, and gives it as a reason."""
    _troubles.append(reason := f"no trial could be held ({type(error).__name__}: {error})")
    warn_once("trouble", f"rnncells runs this loop without its GPU kernels, since {reason}")
    return reason


def warn_once(subject: str, message: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(message, stacklevel=2)


def _unsettled(device: torch.device, case: Case, names: Sequence[str]) -> list[str]:
    """Those that need a trial. Kernels that were rejected at one size are rejected at all."""
    general = {name: _recall(device, case.kernels(), name) for name in names if name != FLOOR}
    rejected = {name: verdict for name, verdict in general.items() if verdict and verdict.problem}
    for name, verdict in rejected.items():
        _known.setdefault((device, case, name), verdict)
    if rejected and len(rejected) == len(general):  # the floor has nobody to race
        return []
    return [name for name in names if not _recall(device, case, name)]


def _recall(device: torch.device, case: Case, name: str) -> Verdict | None:
    if (device, case, name) not in _known and (verdict := store.read(device, case, name)):
        _known[device, case, name] = verdict
    return _known.get((device, case, name))


def _keep(device: torch.device, case: Case, verdict: Verdict) -> None:
    _known[device, case, verdict.contender] = verdict
    store.write(device, case, verdict)


def _settle(device: torch.device, case: Case, names: Sequence[str]) -> None:
    if not hasattr(os, "fork"):
        raise RuntimeError("a trial needs fork, which Windows lacks")
    if len(_troubles) >= _MOST_TROUBLES:
        raise RuntimeError("several trials have failed before")
    label, kind = store.label(case), card.describe(device)
    with _announcing(case), store.turn():
        while pending := _unsettled(device, case, names):  # another process may have settled some
            backends = [name for name in pending if name != FLOOR]
            unproven = [name for name in backends if not _recall(device, case.kernels(), name)]
            try:
                seconds = helper.run(helper.Job(device, kind, case, backends, unproven))
            except helper.Rejected as rejection:
                _keep(device, case.kernels(), Verdict(label, *rejection.args))
                continue
            for name in unproven:
                _keep(device, case.kernels(), Verdict(label, name))
            for name in pending:
                _keep(device, case, Verdict(label, name, None, seconds[name]))


@contextlib.contextmanager
def _announcing(case: Case) -> Iterator[None]:
    message = (
        f"rnncells is checking its kernels on this card, or waiting for a process that is "
        f"({case}). The verdict is kept on disk. RNNCELLS_RACE=0 leaves stock layers to torch."
    )
    timer = threading.Timer(LONG_WAIT, logging.getLogger("rnncells").warning, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
