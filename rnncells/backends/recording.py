"""One call of a step as a graph, under ``torch.export``'s non-strict mode, where Dynamo is absent.

The graph looks like one of Dynamo's: it holds torch's Python-level calls, each with its fake
``example_value``, and whatever the step closes over is a placeholder. An export needs no guards.
"""

from __future__ import annotations

import builtins
import contextlib
import operator
import pickle
import random
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from rnncells.backends import effects
from rnncells.compat import dynamo
from rnncells.compiler.graph import Unfusable

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_READS = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")
_OPERATORS: dict[str, Any] = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}


def is_onnx() -> bool:
    """Whether ``torch.onnx.export(dynamo=True)`` is at work, in any thread."""
    return torch.onnx.is_in_onnx_export() and not torch.jit.is_tracing()


def is_exported(x: Tensor) -> bool:
    """Whether ``x`` is one of the fake tensors of an export that runs Python as it is."""
    if torch.compiler.is_dynamo_compiling() or type(x) in (Tensor, torch.nn.Parameter):
        return False
    return (torch.compiler.is_exporting() or is_onnx()) and torch._subclasses.fake_tensor.is_fake(x)


class Recording(NamedTuple):
    module: fx.GraphModule
    args: list[Any]  # for its placeholders: the function's arguments, then what it closes over
    result: Any


def record(function: Callable[..., Any], *args: Tensor) -> Recording:
    """The graph of ``function(*args)``, which leaves no mark on the export or on Python's objects.

    Raises ``Unfusable`` if the graph would not stand for every call.
    """
    recorder, seeds = _Recorder(), _generators()
    with unseen(), effects.undone(function) as changed, free_len(), torch.enable_grad():
        for x in args:
            recorder.node_of(x)
        with recorder:
            result = function(*args)
        if recorder.refusal:
            raise Unfusable(recorder.refusal)
        recorder.graph.output(fx.node.map_aggregate(result, recorder.node_of))
    if changed:
        raise Unfusable("it has side effects")
    if _generators() != seeds:
        raise Unfusable("it draws from Python's or NumPy's generator")
    if any(x._version != version for x, version in recorder.versions):
        raise Unfusable("it changes a tensor that it does not own")
    return Recording(fx.GraphModule({}, recorder.graph), recorder.args, result)


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), numpy.random.get_state()))


@contextlib.contextmanager
def free_len() -> Iterator[None]:
    """Lets ``len`` give a fake tensor's size as a symbol. Python's own would fix that size."""

    def length(x: Any) -> Any:
        return x.shape[0] if isinstance(x, torch._subclasses.FakeTensor) and x.dim() else own(x)

    own, builtins.len = builtins.len, length
    try:
        yield
    finally:
        builtins.len = own


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hides work on fake tensors from the export."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    modes = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    try:
        with disable_proxy_modes_tracing(), contextlib.ExitStack() as stack:
            fake_mode = torch._guards.active_fake_mode()
            if fake_mode is not None and fake_mode.shape_env is not None:
                stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.args: list[Any] = []
        self.versions: list[tuple[Tensor, int]] = []
        self.refusal: str | None = None
        self._nodes: dict[int, fx.Node] = {}  # by id; the nodes keep the values alive

    def node_of(self, value: Any) -> Any:
        """A constant stands for itself, and a value that is new becomes a placeholder."""
        if not isinstance(value, (Tensor, *_SYMBOLS)):
            return value
        if id(value) not in self._nodes:
            self._define(self.graph.placeholder(f"given{len(self.args)}"), value)
            self.args.append(value)
            if isinstance(value, Tensor):
                self.versions.append((value, value._version))
        return self._nodes[id(value)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        self.refusal = self.refusal or _refusal(name)
        if self.refusal:  # raising here would upset the export's record of module calls
            return None if name == "__set__" else func(*args, **kwargs)
        given, named = fx.node.map_aggregate((args, kwargs), self.node_of)
        result = func(*args, **kwargs)
        if _holds_tensors(result) or name in ("__setitem__", "_set_grad_enabled"):
            node = self._call(func, name, given, named)
            node.stack_trace = _stack()
            self._define(node, result)
        return result

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> fx.Node:
        if name == "__get__":  # a property, such as ``T``
            return self.graph.call_function(getattr, (*args, func.__self__.__name__))
        if name not in _OPERATORS and getattr(func, "__qualname__", "").startswith("Tensor"):
            return self.graph.call_method(name, args, kwargs)
        return self.graph.call_function(_OPERATORS.get(name, func), args, kwargs)

    def _define(self, node: fx.Node, value: Any) -> None:
        node.meta["example_value"] = value
        if isinstance(value, tuple | list):
            for i, item in enumerate(value):
                self._define(self.graph.call_function(operator.getitem, (node, i)), item)
        else:
            self._nodes.setdefault(id(value), node)


def _refusal(name: str) -> str | None:
    """Why a graph cannot hold the call of this name that is being made."""
    if name in _READS:
        return f"it reads a tensor's values{dynamo.users_line(_stack())}"
    if name == "__set__":
        return f"it sets an attribute of a tensor{dynamo.users_line(_stack())}"
    if torch._C._are_functorch_transforms_active():
        return "it uses a torch.func transform"
    if not torch._C._is_fwd_grad_enabled():
        return "it calls an autograd.Function, whose backward pass is its own"
    return None


def _holds_tensors(value: Any) -> bool:
    items = value if isinstance(value, tuple | list) else (value,)
    return any(isinstance(item, Tensor) for item in items)


def _stack() -> str:
    return "".join(traceback.format_stack(limit=8))
