"""This thread's choice of back end, which ``use_backend`` sets."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from rnncells.compat import checkpoints

NAMES = ("auto", "reference", "cpu", "triton", "cuda")


class _Setting(threading.local):
    def __init__(self) -> None:
        self.name = "auto"
        self.checkpoint = None  # the one in which the innermost use_backend block began
        self.log: list[Any] | None = None  # while ``explain`` runs, the routes that were taken


setting = _Setting()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's time loops on one back end, inside a ``with`` block.

    ``"auto"``, the default, takes the fastest that fits. ``"reference"`` is a plain PyTorch loop.
    ``"cpu"``, ``"triton"`` and ``"cuda"`` run the loop, forward and backward, or raise
    ``RuntimeError`` with the reason: they never fall back.
    """
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(NAMES)}, got {name!r}")
    previous = setting.name, setting.checkpoint
    setting.name, setting.checkpoint = name, checkpoints.innermost()
    try:
        yield
    finally:
        setting.name, setting.checkpoint = previous


@contextlib.contextmanager
def logging_routes() -> Iterator[list[Any]]:
    """Gives a list that gets the route and the walk of each loop that this thread runs."""
    previous, setting.log = setting.log, []
    try:
        yield setting.log
    finally:
        setting.log = previous


def keep_for_recomputation() -> None:
    """Makes a checkpoint around this loop recompute it on the same back end.

    The recomputation happens in the backward pass, when the ``use_backend`` block may have ended.
    """
    if (hook := checkpoints.innermost()) is not None and hook is not setting.checkpoint:
        checkpoints.wrap_recomputation(hook, use_backend(setting.name))


class Refused(RuntimeError):
    """A back end that was asked for by name cannot run the loop."""


def allow_fall_back(name: str, reason: str) -> None:
    """Raises if ``name`` is a back end with kernels, since a named one never falls back."""
    if name not in ("auto", "reference"):
        raise Refused(f"the {name} back end cannot run this loop: {reason}")
