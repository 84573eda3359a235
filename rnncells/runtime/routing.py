"""Picks the back end for a time loop."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from rnncells.backends import cpu, interpreter
from rnncells.backends.gpu import regimes
from rnncells.backends.walk import Walk
from rnncells.compat import checkpoints, probes
from rnncells.compat.modes import is_forward_mode, is_observed, is_transform_active
from rnncells.compiler.ir.graph import Graph
from rnncells.compiler.ir.program import Program
from rnncells.runtime import report

NAMES = ("auto", "reference", "cpu", "triton", "cuda")
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# What "auto" tries on each kind of device, best first, unless a kernel of "cuda" has won.
_CANDIDATES = {"cpu": ("cpu",), "cuda": ("triton",)}


class Backend(Protocol):
    """A module under ``rnncells.backends``, imported when it is first considered."""

    def refusal(self, graph: Graph, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why it cannot run this graph, forward and backward; None if it can."""

    def run(self, program: Program, walk: Walk, arrays: list[Tensor], params: list[Tensor]) -> None:
        """See ``interpreter.run``."""


class _Setting(threading.local):
    def __init__(self) -> None:
        self.name = "auto"
        self.checkpoint = None  # the one in which the innermost use_backend block began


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


def keep_for_recomputation() -> None:
    """Makes a checkpoint around this loop recompute under the setting that it began with."""
    if (hook := checkpoints.innermost()) is not None and hook is not setting.checkpoint:
        checkpoints.wrap_recomputation(hook, use_backend(setting.name))


class Refused(RuntimeError):
    """A back end that was asked for by name cannot run the loop."""


def fall_back(name: str, reason: str) -> None:
    """Raises if the back end ``name`` was asked for, since it cannot run for this reason."""
    if name not in ("auto", "reference"):
        raise Refused(f"the {name} back end cannot run this loop: {reason}")


def transform_in_use() -> str | None:
    """Names an active transform that has to see every operation of every step."""
    if is_transform_active():
        return "a torch.func transform is active"
    if is_forward_mode():
        return "forward-mode differentiation is active"
    return None


def is_plain_cpu_call() -> bool:
    """Whether nothing in this thread's settings keeps CPU tensors from the engine as they are."""
    return not (probes.missing or is_observed() or transform_in_use()) and (
        setting.name in ("auto", "cpu") and report.log.entries is None
    )


@probes.constant
def absence(device: torch.device) -> str | None:
    """Why no kernel of rnncells runs on this device; None if one does."""
    kind = device.type
    if kind == "cpu":
        return None if cpu.engine() else cpu.ABSENT
    if kind == "cuda":
        return module("triton").obstacle(device)  # type: ignore[attr-defined]
    return f"rnncells has no kernel for {kind} devices"


@probes.constant
def absence_for_step(device: torch.device) -> str | None:
    """``absence`` for a step that torch has no operation for, which is worth a warning."""
    if (reason := absence(device)) and device.type == "cuda":
        _warn_of(device, reason)
    return reason


def choose(name: str, graph: Graph, like: Tensor) -> str:
    """The back end that the setting ``name`` means for tensors like this one."""
    if name == "reference":
        return name
    if name == "auto" and like.is_cuda and regimes.cuda_has_won():
        from rnncells.backends import cuda

        if cuda.has_won(graph, like.device, like.dtype):
            return "cuda"
    for candidate in _CANDIDATES.get(like.device.type, ()) if name == "auto" else (name,):
        reason = module(candidate).refusal(graph, like.device, like.dtype)
        if reason is None:
            return candidate
        fall_back(name, reason)
        if like.is_cuda:  # the CPU back end gives its own warning
            _warn_of(like.device, reason)
    return "reference"


@functools.cache
def _warn_of(device: torch.device, reason: str) -> None:
    warnings.warn(f"rnncells runs loops on {device} slowly, in Python: {reason}", stacklevel=2)


@functools.cache
def module(name: str) -> Backend:
    if name == "reference":
        return interpreter  # type: ignore[return-value]
    if name not in NAMES[2:]:
        raise ValueError(f"the back end must be one of {', '.join(NAMES)}, got {name!r}")
    try:
        return importlib.import_module(f"rnncells.backends.{name}")
    except ModuleNotFoundError as error:
        raise Refused(f"the {name} back end is not installed: {error}") from error
