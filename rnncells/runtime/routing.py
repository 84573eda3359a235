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
from rnncells.backends.int8 import Int8Weight
from rnncells.backends.walk import Walk
from rnncells.compat import autograd, dynamo, probes
from rnncells.compat.modes import is_eager, is_jit_tracing, is_observed, transform_in_use
from rnncells.compat.probes import constant, lacking
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.graph import Graph
from rnncells.compiler.ir.program import Program
from rnncells.compiler.tracing.trace import Shapes, Tensors
from rnncells.runtime import admission, matrix_units
from rnncells.runtime.admission import Request, card, rules
from rnncells.runtime.dtypes import FLOATS
from rnncells.runtime.setting import NAMES, Refused, allow_fall_back, setting

# The routes besides the back ends with kernels, by the names that ``explain`` prints.
TORCH, OPERATOR, PLAIN = "torch's own operation", "an operator", "reference"
DEFERRED = "an eager call inside an operator"  # which decides anew each time that it runs

_ASKED = "it was asked for"
_ORDINARY = frozenset((Tensor, torch.nn.Parameter, Int8Weight))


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
    name: str  # of a back end, or TORCH, OPERATOR, DEFERRED or PLAIN
    why: str
    step: Any = None  # what ``decide`` got from ``stock`` for TORCH, and else from ``trace``


def decide(
    operands: Tensors,
    stock: Callable[[], Any] | None = None,
    trace: Callable[[bool], Traced | str] | None = None,
    refusal: str | None = None,
    request: Request | None = None,
    name: str | None = None,
    has_state: bool = True,
) -> Route:
    """The route of one call. Raises ``Refused`` if a back end was named and cannot take it.

    The two functions are slow, so each is called only if its answer can matter.

    Args:
        operands: the call's tensors, with its input first.
        stock: gives the call as torch's own operation takes it, or None if that cannot.
        trace: gives the traced step, or why there is none. It is told whether the step is for an
            operator. The operator itself passes None, since it holds a graph already.
        refusal: why the step must not be traced.
        request: the call as admission takes it, if it is on a card.
        name: the setting of ``use_backend``, if not this thread's.
        has_state: false if a layer's states are zeros that stand for none.
    """
    name = name or setting.name
    if stock is not None and name == "auto":
        why = _why_torch(operands[0])
        if why and (call := stock()):
            return Route(TORCH, why, call)
    if why := refusal or lacking() or transform_in_use():
        return _plain(name, why)
    if request is not None and name == "auto" and (route := _on_card(request, stock, trace)):
        return route
    # Not `if stock`: torch 2.11 cannot compile a test of a function's truth.
    if stock is not None and name == "auto" and (route := _on_units(operands, stock, has_state)):
        return route
    if trace is None:
        return Route(OPERATOR, "its tensors are not known yet")
    if name == "reference" and not is_observed():
        return Route(PLAIN, _ASKED)
    by_operator = is_observed() or not _are_ordinary(operands)
    step = trace(by_operator)
    if isinstance(step, str):
        warn_of_slow_loop(step, name)
        return _plain(name, step)
    if by_operator:
        return Route(OPERATOR, "the call is compiled, traced or has no plain tensors", step)
    backend, why = kernel_for(name, stored.loads(step.graph), operands[0].device, step.dtypes[0])
    return Route(backend, why, step)


def _on_card(
    request: Request, stock: Callable[[], Any] | None, trace: Callable[[bool], Traced | str] | None
) -> Route | None:
    """The route that admission gives; None if an operator is to ask again when it runs."""
    call, x = None if stock is None else stock(), request.operands[0]
    if is_dynamo_compiling():  # only an eager call can give all of a layer to torch's operation
        return Route(DEFERRED, "the call is compiled", call) if call and _is_run_here(x) else None
    if (is_observed() and (trace or is_jit_tracing())) or not _are_ordinary(request.operands):
        is_torchs = call and not is_observed()
        return Route(TORCH, "a tensor is of a subclass", call) if is_torchs else None
    traced = None if request.step or trace is None else trace(False)
    if isinstance(traced, str):
        warn_of_slow_loop(traced, "auto")
        return Route(PLAIN, traced)
    backend, why, _ = admission.choose(request, traced or request.step, bool(call))
    if backend is None:
        if not call and (reason := absence(x.device)):
            _warn_of(x.device, reason)
        return Route(TORCH, why, call) if call else Route(PLAIN, why, traced)
    return None if is_observed() else Route(backend, why, traced or (trace and trace(False)))


def _on_units(operands: Tensors, stock: Callable[[], Any], has_state: bool) -> Route | None:
    """The floor, for a stock call that torch's matrix units would run faster than the engine."""
    if not matrix_units.are_in_question(operands):
        return None
    if is_dynamo_compiling():  # the rule reads the batch size
        call = _is_run_here(operands[0]) and stock()
        return Route(DEFERRED, "the call is compiled", call) if call else None
    if is_eager() and _are_ordinary(operands) and matrix_units.win(operands, has_state):
        return Route(TORCH, matrix_units.WHY, call) if (call := stock()) else None
    return None


def kernel_for(
    name: str, graph: Graph, device: torch.device, dtype: torch.dtype
) -> tuple[str, str]:
    """A back end and why, for a call that admission does not decide."""
    if name == "reference":
        return PLAIN, _ASKED
    if name != "auto" or device.type == "cpu":
        backend = "cpu" if name == "auto" else name
        if (reason := backend_module(backend).refusal(graph, device, dtype)) is None:
            return backend, "it is the first choice on this device" if name == "auto" else _ASKED
        allow_fall_back(name, reason)
    return PLAIN, "no other can run this step on this device"


def is_plain_cpu_call() -> bool:
    """Whether ``decide`` would send plain CPU tensors to the engine. It is quicker to ask this."""
    return (
        is_eager()
        and not probes.missing
        and setting.name in ("auto", "cpu")
        and setting.log is None
    )


def is_for_engine(x: Tensor) -> bool:
    """Whether a step that is traced now, for tensors like this, will run on the CPU engine."""
    return x.is_cpu and setting.name not in ("triton", "cuda") and not torch.compiler.is_exporting()


def note(route: Route, walk: Walk) -> None:
    """Tells ``explain``, if it is running, of a route that was taken."""
    if not is_dynamo_compiling() and setting.log is not None and route.name != OPERATOR:
        setting.log.append((route, walk))


def _plain(name: str, why: str) -> Route:
    allow_fall_back(name, why)
    return Route(PLAIN, why)


def _are_ordinary(operands: Tensors) -> bool:
    """Whether kernels may read their memory: none is a subclass with behavior of its own."""
    return _ORDINARY.issuperset(map(type, operands)) and not operands[0].is_meta


def _why_torch(x: Tensor) -> str | None:
    """Why torch's own operation should run a stock step on this input; None if it should not."""
    is_special = not is_eager()
    is_watched = is_special and is_observed()
    if x.is_meta or (is_watched and not _is_run_here(x)):
        return None
    if x.dtype not in FLOATS:
        return f"rnncells has no kernel for {x.dtype}"
    if (is_special or probes.missing) and (why := lacking() or transform_in_use()):
        return why
    return None if card.holds(x) and not is_watched else absence(x.device)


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
def refusal_on_card(text: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why neither back end on a card takes this stored graph."""
    backends, reason = rules.able(stored.loads(text), device, dtype)
    return None if backends else reason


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
