"""Verdicts on disk, one small file each. A folder that is damaged or read-only costs only time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import filelock
import torch

from rnncells.backends.gpu import cache
from rnncells.runtime.admission import card
from rnncells.runtime.admission.cases import Case

_PACKAGE = Path(__file__).parents[2]
_KERNEL_SOURCES = ("compiler/**/*.py", "backends/**/*.py", "runtime/**/*.py", "csrc/cuda/*")
_PATIENCE = 300  # seconds to wait for other processes; half of NCCL's own time limit


class Verdict(NamedTuple):
    """On one contender: a back end, or the floor."""

    case: str  # the ``label`` of the one that was tried
    contender: str
    problem: str | None = None  # why it is not admitted
    seconds: float | None = None  # of one call, if it was timed


def label(case: Case) -> str:
    """The case in words, and a tag that tells it from others with the same words."""
    return f"{case} [{_digest(repr(tuple(case)).encode())[:4]}]"


def read(device: torch.device, case: Case, contender: str) -> Verdict | None:
    return _parsed(_path(device, case, contender))


def write(device: torch.device, case: Case, verdict: Verdict) -> None:
    cache.write(_path(device, case, verdict.contender), json.dumps(verdict).encode())


def read_all(device: torch.device) -> list[Verdict]:
    """The verdicts that hold for this card, these libraries and these kernels."""
    found = map(_parsed, _folder(device).glob("*.verdict"))
    return [verdict for verdict in found if verdict is not None]


def turn() -> contextlib.AbstractContextManager[object]:
    """Lets one process of this user and machine try kernels at a time, so that none is disturbed.

    The system frees the lock if its holder dies.
    """
    path = Path(tempfile.gettempdir(), f"rnncells-{os.getuid()}.lock")
    return filelock.FileLock(path, timeout=_PATIENCE)


def _parsed(path: Path) -> Verdict | None:
    content = cache.read(path)
    return None if content is None else Verdict(*json.loads(content))


def _path(device: torch.device, case: Case, contender: str) -> Path:
    return _folder(device) / f"{_digest(repr((tuple(case), contender)).encode())}.verdict"


def _folder(device: torch.device) -> Path:
    return cache.folder() / "verdicts" / _digest(card.describe(device).encode() + _sources())


@functools.cache
def _sources() -> bytes:
    """A kernel's text follows from its case and these files, which are quicker to come by."""
    paths = sorted(path for pattern in _KERNEL_SOURCES for path in _PACKAGE.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
