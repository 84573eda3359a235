"""One call of a step as a graph, under ``torch.export``'s non-strict mode, where Dynamo is absent.

The graph looks like one of Dynamo's: it holds torch's Python-level calls, each with its fake
``example_value``, and whatever the step closes over is a placeholder. An export needs no guards.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import pickle
import random
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from rnncells.compat import dispatch, probes
from rnncells.compat.hooks import global_hooks
from rnncells.compat.modes import is_transform_active
from rnncells.compiler.ir.graph import Unfusable
from rnncells.runtime.places import is_users, users_line
from rnncells.runtime.reach import Snapshot

CUSTOM_FUNCTION = "it calls an autograd.Function, whose backward pass is its own"

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_READS = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")
# A step is traced on stand-ins, whose answers to these are not those of the loop's own tensors.
HOW_IT_RUNS = frozenset(
    "requires_grad is_leaf grad_fn retains_grad is_inference is_contiguous stride storage_offset "  # noqa: SIM905
    "grad _base _is_view is_compiling is_dynamo_compiling".split()
)
_OPERATORS: dict[str, Any] = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}


def is_onnx() -> bool:
    """Whether ``torch.onnx.export(dynamo=True)`` is at work, in any thread."""
    return torch.onnx.is_in_onnx_export() and not torch.jit.is_tracing()


def is_exported(x: Tensor) -> bool:
    """Whether ``x`` is one of the fake tensors of an export that runs Python as it is."""
    if torch.compiler.is_dynamo_compiling() or type(x) in (Tensor, torch.nn.Parameter):
        return False
    return (
        (torch.compiler.is_exporting() or is_onnx()) and not probes.missing and dispatch.is_fake(x)
    )


class Recording(NamedTuple):
    module: fx.GraphModule
    args: list[Any]  # for its placeholders: the function's arguments, then what it closes over
    result: Any


class SideEffects(Unfusable):
    """The recorded call changed Python's objects, so it has to count as the loop's first step."""

    def __init__(self, reason: str, recording: Recording | None) -> None:
        super().__init__(reason)
        self.recording = recording  # None if the call could not be recorded whole

    def error(self) -> RuntimeError:
        """For a place in which the call cannot be made to count."""
        return RuntimeError(
            f"this step cannot be exported here, because {self}. Carry that in its state or its "
            "output, or write the loop out in Python"
        )


class _Thread(threading.local):
    is_recording = False


thread = _Thread()


def record(
    function: Callable[..., Any], *args: Tensor, roots: list[Any], recorder: Recorder | None = None
) -> Recording:
    """The graph of ``function(*args)``, which leaves no mark on the export.

    Raises ``Unfusable`` if the graph would not stand for every call. ``roots`` lead to the
    objects that the call might change.
    """
    recorder = recorder or Recorder()
    seeds, objects = _generators(), Snapshot(*roots, *global_hooks())
    was_recording, thread.is_recording = thread.is_recording, True
    try:
        with dispatch.unseen(), torch.enable_grad():
            for x in args:
                recorder.node_of(x)
            with recorder:
                result = function(*args)
            recorder.graph.output(fx.node.map_aggregate(result, recorder.node_of))
    finally:
        thread.is_recording = was_recording
    found = Recording(fx.GraphModule(recorder.modules, recorder.graph), recorder.args, result)
    if _generators() != seeds:
        reason = "it draws from Python's or NumPy's generator"
        raise SideEffects(reason, None if recorder.refusal else found)
    if name := objects.first_change():
        raise SideEffects(f"it changes {name}", None if recorder.refusal else found)
    changed = [x for x, version in recorder.versions if dispatch.version_of(x) != version]
    if not all(map(dispatch.is_fake, changed)):  # the recorded call has changed its real values
        raise SideEffects("it changes a tensor that is not a buffer", None)
    if recorder.refusal or changed:
        raise Unfusable(recorder.refusal or "it changes a tensor that it does not own")
    return found


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), numpy.random.get_state()))


def watching_len(loop: Callable[..., Any], x: Tensor) -> Callable[..., Any]:
    """The loop, which under export raises where a user's ``len`` would fix a size that is free."""
    return _LenWatch()(loop) if is_exported(x) else loop


class _LenWatch(TorchFunctionMode, contextlib.ContextDecorator):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _check_len(func, args)
        return func(*args, **(kwargs or {}))


def _check_len(func: Any, args: Any) -> None:
    if getattr(func, "__name__", "") != "__len__" or not args[0].dim():
        return
    if torch.fx.experimental.symbolic_shapes.has_static_value(args[0].shape[0]):
        return
    frames = traceback.extract_stack(limit=24)
    caller = frames[min(i for i, frame in enumerate(frames) if frame.name == "__len__") - 1]
    if is_users(caller.filename):
        raise RuntimeError(
            "len(x) would fix a size that this export leaves free; write x.shape[0] instead "
            f"({caller.filename}:{caller.lineno})"
        )


class Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.modules: dict[str, Any] = {}  # that the graph's nodes name
        self.args: list[Any] = []
        self.versions: list[tuple[Tensor, int]] = []
        self.refusal: str | None = None
        self.nodes: dict[int, fx.Node] = {}  # by id; the nodes keep the values alive

    def node_of(self, value: Any) -> Any:
        """A constant stands for itself, and a value that is new becomes a placeholder."""
        if not isinstance(value, (Tensor, *_SYMBOLS)):
            return value
        if id(value) not in self.nodes:
            self.define(self.graph.placeholder(f"given{len(self.args)}"), value)
            self.args.append(value)
            if isinstance(value, Tensor):
                self.versions.append((value, dispatch.version_of(value)))
        return self.nodes[id(value)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if _is_saving():
            return func(*args, **kwargs)
        _check_len(func, args)
        self.refusal = self.refusal or self._refusal(func, name)
        if self.refusal:  # raising here would upset the export's record of module calls
            return None if name == "__set__" else func(*args, **kwargs)
        given, named = fx.node.map_aggregate((args, kwargs), self.node_of)
        result = func(*args, **kwargs)
        if _holds_tensors(result) or name in ("__setitem__", "_set_grad_enabled"):
            node = self._call(func, name, given, named)
            node.stack_trace = _stack()
            self.define(node, result)
        return result

    def _refusal(self, func: Any, name: str) -> str | None:
        """Why a graph cannot hold the call that is being made."""
        asked = func.__self__.__name__ if name == "__get__" else name
        if name in _READS:
            return f"it reads a tensor's values{users_line(_stack())}"
        if name == "__set__":
            return f"it sets an attribute of a tensor{users_line(_stack())}"
        if asked in HOW_IT_RUNS and is_users(traceback.extract_stack(limit=3)[0].filename):
            return f"it reads {asked}{users_line(_stack())}"
        if is_transform_active():
            return "it uses a torch.func transform"
        if dispatch.is_in_custom_function() and self.refuses_function():
            return CUSTOM_FUNCTION
        return None

    def refuses_function(self) -> bool:
        """It is asked for each call in the forward pass of an ``autograd.Function``."""
        return True

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> fx.Node:
        if name == "__get__":  # a property, such as ``T``
            return self.graph.call_function(getattr, (*args, func.__self__.__name__))
        if name not in _OPERATORS and getattr(func, "__qualname__", "").startswith("Tensor"):
            return self.graph.call_method(name, args, kwargs)
        return self.graph.call_function(_OPERATORS.get(name, func), args, kwargs)

    def define(self, node: fx.Node, value: Any) -> None:
        node.meta["example_value"] = value
        if isinstance(value, tuple | list):
            for i, item in enumerate(value):
                self.define(self.graph.call_function(operator.getitem, (node, i)), item)
        else:
            self.nodes.setdefault(id(value), node)


def _is_saving() -> bool:
    """Whether a call is from a fake tensor's own code for ``detach``, and not from the step.

    A recorder sees those when an ``autograd.Function`` saves a result, which it does in C++.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(
        frame.f_code.co_name == "__torch_dispatch__"
        and frame.f_locals.get("func") is torch.ops.aten.detach.default
        for frame in itertools.takewhile(lambda x: x.f_code is not record.__code__, frames)
    )


def _holds_tensors(value: Any) -> bool:
    items = value if isinstance(value, tuple | list) else (value,)
    return any(isinstance(item, Tensor) for item in items)


def _stack() -> str:
    return "".join(traceback.format_stack(limit=8))
