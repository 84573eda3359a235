"""Decides what runs a time loop: a kernel, an operator, torch's own operation or a plain loop."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rnncells.backends import cpu, interpreter
from rnncells.backends.gpu import regimes
from rnncells.backends.int8 import Int8Weight
from rnncells.backends.walk import Walk
from rnncells.compat import autograd, dynamo, probes
from rnncells.compat.modes import is_eager, is_jit_tracing, is_observed, transform_in_use
from rnncells.compat.probes import constant, lacking
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.graph import Graph
from rnncells.compiler.ir.program import Program
from rnncells.compiler.tracing.trace import Shapes, Tensors
from rnncells.runtime.dtypes import FLOATS
from rnncells.runtime.setting import NAMES, Refused, allow_fall_back, setting

# The routes besides the back ends with kernels, by the names that ``explain`` prints.
TORCH, OPERATOR, PLAIN = "torch's own operation", "an operator", "reference"

_ASKED = "it was asked for"
_CANDIDATES = {"cpu": ("cpu",), "cuda": ("triton",)}  # what "auto" tries on a device, best first
_CUDNN_DEVICES = ("cuda",)


class Backend(Protocol):
    """A module under ``rnncells.backends``, imported when it is first considered."""

    def refusal(self, graph: Graph, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why it cannot run this graph, forward and backward; None if it can."""

    def run(self, program: Program, walk: Walk, arrays: list[Tensor], params: list[Tensor]) -> None:
        """See ``interpreter.run``."""


class Traced(NamedTuple):
    """A step as kernels take it."""

    graph: str  # stored as text, since only that can be a constant in a compiled program
    output_shapes: Shapes  # without the time and batch axes
    dtypes: tuple[torch.dtype, ...]  # to give the operands; the first is that of the products


class Route(NamedTuple):
    name: str  # of a back end, or TORCH, OPERATOR or PLAIN
    why: str
    step: Any = None  # what ``decide`` got from ``stock`` for TORCH, and else from ``trace``


def decide(
    operands: Tensors,
    stock: Callable[[], Any] | None = None,
    trace: Callable[[bool], Traced | str] | None = None,
    refusal: str | None = None,
    suits_cudnn: bool = False,
    name: str | None = None,
) -> Route:
    """The route of one call. Raises ``Refused`` if a back end was named and cannot take it.

    The two functions are slow, so each is called only if its answer can matter.

    Args:
        operands: the call's tensors, with its input first.
        stock: gives the call as torch's own operation takes it, or None if that cannot.
        trace: gives the traced step, or why there is none. It is told whether the step is for an
            operator. The operator itself passes None, since it holds a graph already.
        refusal: why the step must not be traced.
        suits_cudnn: the call is a layer's, with no lengths or resets.
        name: the setting of ``use_backend``, if not this thread's.
    """
    name = name or setting.name
    if stock is not None and name == "auto":
        why = _why_torch(operands[0], suits_cudnn)
        if why and (call := stock()):
            return Route(TORCH, why, call)
    if why := refusal or lacking() or transform_in_use():
        return _plain(name, why)
    if trace is None:
        return Route(OPERATOR, "its tensors are not known yet")
    if name == "reference" and not is_observed():
        return Route(PLAIN, _ASKED)
    by_operator = is_observed() or not all(map(_is_ordinary, operands))
    step = trace(by_operator)
    if isinstance(step, str):
        warn_of_slow_loop(step, name)
        return _plain(name, step)
    if by_operator:
        return Route(OPERATOR, "the call is compiled, traced or has no plain tensors", step)
    backend, why = kernel_for(name, stored.loads(step.graph), operands[0].device, step.dtypes[0])
    return Route(backend, why, step)


def kernel_for(
    name: str, graph: Graph, device: torch.device, dtype: torch.dtype
) -> tuple[str, str]:
    """A back end, and why: the last part of ``decide``, which an operator does when it runs."""
    if name == "reference":
        return PLAIN, _ASKED
    if name == "auto" and device.type == "cuda" and regimes.cuda_has_won():
        from rnncells.backends import cuda

        if cuda.has_won(graph, device, dtype):
            return "cuda", "it has beaten cuDNN"
    for candidate in _CANDIDATES.get(device.type, ()) if name == "auto" else (name,):
        reason = backend_module(candidate).refusal(graph, device, dtype)
        if reason is None:
            return candidate, "it is the first choice on this device" if name == "auto" else _ASKED
        allow_fall_back(name, reason)
        if device.type == "cuda":  # the CPU back end gives its own warning
            _warn_of(device, reason)
    return PLAIN, "no other can run this step on this device"


def is_plain_cpu_call() -> bool:
    """Whether ``decide`` would send plain CPU tensors to the engine. It is quicker to ask this."""
    return (
        is_eager()
        and not probes.missing
        and setting.name in ("auto", "cpu")
        and setting.log is None
    )


def note(route: Route, walk: Walk) -> None:
    """Tells ``explain``, if it is running, of a route that was taken."""
    if not is_dynamo_compiling() and setting.log is not None and route.name != OPERATOR:
        setting.log.append((route, walk))


def _plain(name: str, why: str) -> Route:
    allow_fall_back(name, why)
    return Route(PLAIN, why)


def _is_ordinary(x: Tensor) -> bool:
    """Whether kernels may read its memory: it is no subclass with behavior of its own."""
    return type(x) in (Tensor, torch.nn.Parameter, Int8Weight) and not x.is_meta


def _why_torch(x: Tensor, suits_cudnn: bool) -> str | None:
    """Why torch's own operation should run a stock step on this input; None if it should not."""
    is_special = not is_eager()
    is_watched = is_special and is_observed()
    if x.is_meta or (is_watched and not _is_run_here(x)):
        return None
    if x.dtype not in FLOATS:
        return f"rnncells has no kernel for {x.dtype}"
    if (is_special or probes.missing) and (why := lacking() or transform_in_use()):
        return why
    device = x.device
    if suits_cudnn and device.type in _CUDNN_DEVICES and not is_watched:
        return "no kernel of rnncells has been measured to beat cuDNN at this size"
    return absence(device)


def _is_run_here(x: Tensor) -> bool:
    """Whether a watched call runs on this machine. An exported one may find kernels elsewhere."""
    if is_dynamo_compiling():
        can_train = autograd.CAN_RESUME_AUTOGRAD and not transform_in_use()
        return can_train and not dynamo.is_exporting()
    return type(x) in (Tensor, torch.nn.Parameter) and not is_jit_tracing()


@constant
def absence(device: torch.device) -> str | None:
    """Why no kernel of rnncells runs on this device; None if one does."""
    kind = device.type
    if kind == "cpu":
        return None if cpu.engine() else cpu.ABSENT
    if kind == "cuda":
        return backend_module("triton").obstacle(device)  # type: ignore[attr-defined]
    return f"rnncells has no kernel for {kind} devices"


@constant
def absence_for_step(device: torch.device) -> str | None:
    """``absence`` for a step that torch has no operation for, which is worth a warning."""
    if (reason := absence(device)) and device.type == "cuda":
        _warn_of(device, reason)
    return reason


@constant
def breaks_graph(device: torch.device) -> bool:
    """Whether a layer should leave Dynamo's graph, as torch's does, to spare an operator's cost."""
    has_no_kernel = setting.name == "auto" and bool(lacking() or absence(device))
    return has_no_kernel and not transform_in_use() and dynamo.may_break_graph()


@constant
def warn_of_slow_loop(reason: str, name: str) -> None:
    if name == "auto":
        warnings.warn(f"this step runs in a slow Python loop: {reason}", stacklevel=2)


@functools.cache
def _warn_of(device: torch.device, reason: str) -> None:
    warnings.warn(f"rnncells runs loops on {device} slowly, in Python: {reason}", stacklevel=2)


@functools.cache
def backend_module(name: str) -> Backend:
    """Where an operator has to run the reference loop's meaning, the interpreter stands in."""
    if name == PLAIN:
        return interpreter  # type: ignore[return-value]
    if name not in NAMES[2:]:
        raise ValueError(f"the back end must be one of {', '.join(NAMES)}, got {name!r}")
    try:
        return importlib.import_module(f"rnncells.backends.{name}")
    except ModuleNotFoundError as error:
        raise Refused(f"the {name} back end is not installed: {error}") from error
