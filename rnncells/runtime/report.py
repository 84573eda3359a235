"""A record of the time loops that this thread runs, kept only while ``explain`` asks for one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from rnncells.backends.walk import Walk
from rnncells.compiler.ir.graph import Graph


class Entry(NamedTuple):
    walk: Walk
    backend: str
    why: str
    graph: Graph | None = None


class _Log(threading.local):
    def __init__(self) -> None:
        self.entries: list[Entry] | None = None


log = _Log()


def note(walk: Walk, backend: str, why: str, graph: Graph | None = None) -> None:
    if log.entries is not None:
        log.entries.append(Entry(walk, backend, why, graph))


@contextlib.contextmanager
def recording() -> Iterator[list[Entry]]:
    previous, log.entries = log.entries, []
    try:
        yield log.entries
    finally:
        log.entries = previous
