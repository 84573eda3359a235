"""Keeps a forked child from waiting for threads that only its parent has."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

# Fork handlers run in the reverse of the order of their import, and ours has to come first.
# filelock's stops other threads from using filelock, as the capture that we wait for will do.
import filelock  # noqa: F401

from rnncells.compat.libraries import c_function

_Value = TypeVar("_Value")

_PATIENCE = 60  # seconds; the thread that forks may hold a lock that the others wait for
_gate = threading.Condition()
_busy: list[int] = []
_locks: list[threading.Lock] = []


def new_lock() -> threading.Lock:
    """A lock that is released in a forked child, since the thread that held it is not there."""
    _locks.append(lock := threading.Lock())
    return lock


class cached_property(Generic[_Value]):
    """As in ``functools``, which before Python 3.12 holds a lock that a fork could leave closed."""

    def __init__(self, function: Callable[[Any], _Value]) -> None:
        self._function = function

    def __get__(self, instance: Any, owner: type) -> _Value:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._function.__name__, self._function(instance))


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Makes a fork wait for this block, which may hold import locks or Dynamo's."""
    with _gate:
        _busy.append(threading.get_ident())
    try:
        yield
    finally:
        with _gate:
            _busy.remove(threading.get_ident())
            _gate.notify_all()


def _before() -> None:
    _gate.acquire()
    _gate.wait_for(lambda: set(_busy) <= {threading.get_ident()}, _PATIENCE)
    # In a child, GNU OpenMP waits for the threads that it had, in torch's operations too. So they
    # end here, and parent and child each start new ones when they need them.
    if pause := c_function("omp_pause_resource_all"):
        pause(1)  # omp_pause_soft


def _in_child() -> None:
    _busy[:] = [thread for thread in _busy if thread == threading.get_ident()]
    for lock in _locks:
        # locked() can be false while a thread that has the lock is still waiting for the GIL.
        lock._at_fork_reinit()  # type: ignore[attr-defined]
    _gate.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_gate.release, after_in_child=_in_child)
