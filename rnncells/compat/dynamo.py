"""The private parts of Dynamo that several modules need. None of it imports Dynamo (1.4 s)."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import re
import sys
import traceback
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch

from rnncells.compat.forks import delaying_forks
from rnncells.compat.probes import constant

MOST_GRAPHS = 32  # for a kind and size of cell, and then for one cell

_Function = TypeVar("_Function", bound=Callable[..., Any])
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BUILDER = "torch._dynamo.variables.builder"
_OURS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


def untraced(function: _Function) -> _Function:
    """``torch.compiler.disable``, for a process in which Dynamo may never be imported."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return (disabled if _BUILDER in sys.modules else function)(*args)

    return call  # type: ignore[return-value]


@constant
def may_break_graph() -> bool:
    """Whether the code that Dynamo is tracing may be left out of its graph."""
    tracer = _translator()
    is_whole = tracer.one_graph or torch._dynamo.utils._get_error_on_graph_break()
    return not (is_whole or tracer.export) and tracer.output.is_root_tracer()


@constant
def is_exporting() -> bool:
    """Dynamo in torch 2.11 takes ``torch.compiler.is_exporting`` to be always true."""
    return torch.compiler.is_exporting()


def allow_layers(base: type) -> None:
    """Lets Dynamo trace subclasses of ``base``, though it refuses torch's recurrent layers.

    Setting ``allow_rnn`` for the whole process would break the compiling of torch's own.
    """

    def patch(builder: ModuleType) -> None:
        wrap_module = builder.VariableBuilder.wrap_module

        @functools.wraps(wrap_module)
        def wrap_ours_too(self: Any, value: Any) -> Any:
            with builder.config.patch({"allow_rnn": True} if isinstance(value, base) else {}):
                return wrap_module(self, value)

        builder.VariableBuilder.wrap_module = wrap_ours_too

    if _BUILDER in sys.modules:
        patch(sys.modules[_BUILDER])
    else:
        sys.meta_path.insert(0, _AfterImport(_BUILDER, patch))


class _AfterImport:
    """An import hook that calls ``action`` on one module once it has loaded."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        assert spec is not None and spec.loader is not None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            self._action(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


class CannotCapture(Exception):
    """Dynamo gives no graph of a function; the message says why."""


class Guarded:
    """Runs ``function`` as Dynamo's graph of it, for as long as Dynamo's guards on that hold.

    ``function`` must return None when it is not being traced. ``backend`` is a compiler back end.
    """

    _numbers = itertools.count()

    @delaying_forks()
    def __init__(self, function: Callable[..., Any], backend: Callable[..., Any]) -> None:
        # Dynamo keeps its graphs, its limit on them and its memory of sizes per code object.
        name = f"{function.__name__}_{next(self._numbers)}"
        scope = dict(function.__globals__)  # Dynamo puts its graphs there
        own = FunctionType(function.__code__.replace(co_name=name), scope, name)
        modes: list[Any] = []
        weakref.finalize(self, _forget, own, modes).atexit = False

        def noting_backend(*args: Any) -> Any:
            modes.append(torch._guards.TracingContext.get().fake_mode)
            return backend(*args)

        self._compiled = torch.compile(own, backend=noting_backend, fullgraph=True)
        self.cached = torch._dynamo.run(own)  # gives None if no graph's guards hold
        self._graphs = 0

    @property
    def is_full(self) -> bool:
        return self._graphs >= MOST_GRAPHS

    @delaying_forks()
    def compile(self, *args: Any) -> Any:
        """Adds a graph for these arguments, or raises ``CannotCapture``."""
        settings = {
            "skip_nnmodule_hook_guards": False,
            "side_effect_replay_policy": "error",
            "specialize_float": True,
            "specialize_int": True,
            "suppress_errors": False,
            "recompile_limit": 2 * MOST_GRAPHS,
        }
        if self.is_full:
            raise CannotCapture(f"it has changed more than {MOST_GRAPHS} times")
        try:
            with torch._dynamo.config.patch(settings):
                result = self._compiled(*args)
        except Exception as error:  # if the fault is the step's, the plain loop will raise it
            lines = [line.strip() for line in str(error).split("\n")[:2]]
            reason = lines[-1].removeprefix("Explanation: ").split("Message: ")[-1] or lines[0]
            reason = "it has side effects" if "certain side effects" in reason else reason
            stack = "".join(traceback.format_list(getattr(error, "real_stack", None) or []))
            raise CannotCapture(f"Dynamo cannot capture it: {reason}{users_line(stack)}") from None
        if result is None:
            raise CannotCapture("torch.compile is switched off")
        self._graphs += 1
        return result


@untraced  # the collector may call it in the middle of a compiled function
def _forget(function: FunctionType, fake_modes: list[Any]) -> None:
    """Frees what Dynamo would keep of a function's graphs for good: 0.6 MB for each."""
    from torch._dynamo import eval_frame
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    entries = eval_frame._debug_get_cache_entry_list(function.__code__)
    guards = {id(entry.guard_manager) for entry in entries}
    del entries
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        callback = (finalizer.peek() or [None, None])[1]  # these wait for torch's classes to die
        owner = getattr(getattr(callback, "func", None), "__self__", None)
        is_dynamos = type(owner) is torch._dynamo.guards.CheckFunctionManager
        if is_dynamos and id(getattr(owner, "guard_manager", None)) in guards:
            finalizer.detach()
    eval_frame.reset_code(function.__code__)
    function.__globals__.clear()
    for mode in fake_modes:  # a cycle through its tensors' C++ sizes, which Python cannot collect
        mode.shape_env.tracked_fakes = None
        mode.shape_env.fake_tensor_cache.clear()
    fake_modes.clear()
    for method in vars(ShapeEnv).values():  # their caches hold each graph's environment
        if hasattr(method, "cache_clear"):
            method.cache_clear()


def is_users(file: str) -> bool:
    """Whether the file is part of neither torch nor rnncells."""
    return not file.startswith(_OURS)


def users_line(stack: str) -> str:
    """Names the last place in a formatted stack that is the user's."""
    places = re.findall(r'File "(.*)", line (\d+)', stack)
    theirs = [f" ({file}:{line})" for file, line in places if is_users(file)]
    return theirs[-1] if theirs else ""


def example(node: torch.fx.Node) -> Any:
    """The fake value that Dynamo computed for a node."""
    return node.meta.get("example_value")


def has_hooks(module: torch.nn.Module, ignored: tuple[type, ...] = ()) -> bool:
    """Under Dynamo this also guards on the answer, which Dynamo otherwise skips."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_guard_hooks)
    before = [hook for hook in module._forward_pre_hooks.values() if not isinstance(hook, ignored)]
    forward = len(module._forward_hooks) + len(before)
    return forward + len(module._backward_hooks) + len(module._backward_pre_hooks) > 0


def _guard_hooks(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    source = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().source
    for name in _HOOKS if source else ():
        install_guard(AttrSource(source, name).make_guard(GuardBuilder.SEQUENCE_LENGTH))


@constant
def mark() -> tuple[int, int]:
    """How many functions Dynamo has followed so far, and how many calls of ``random``."""
    output = _translator().output
    return len(output.traced_code), len(output.random_calls)


def code_since(start: int) -> list[CodeType]:
    return _translator().output.traced_code[start:]


def add_guard(build: Callable[[Any, Any], None]) -> None:
    """While Dynamo traces: has ``build(builder, guard)`` called when it builds its guards."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    install_guard(GlobalStateSource().make_guard(build))


def guarded(builder: Any) -> list[tuple[Any, Any]]:
    """A guard for each object that Dynamo read, with the object."""
    found = {}
    for guard in builder.check_fn_manager.output_graph.guards:
        source = guard.originating_source
        while source is not None and source.name and source not in found:
            with contextlib.suppress(AttributeError, LookupError):  # it guards on an absence
                found[source] = source.make_guard(guard.create_fn), builder.get(source)
            source = getattr(source, "base", None)
    return list(found.values())


def add_check(builder: Any, guard: Any, check: Callable[[Any], bool], failure: str) -> None:
    """Makes the graph depend on ``check`` of the guard's object, or with None of the frame."""
    manager = builder.guard_manager.root if guard is None else builder.get_guard_manager(guard)
    manager.add_lambda_guard(check, [failure], None)


def global_hooks() -> list[Callable[..., Any]]:
    """Those that run in a forward pass."""
    hooks = torch.nn.modules.module
    return [*hooks._global_forward_hooks.values(), *hooks._global_forward_pre_hooks.values()]


def has_global_hooks() -> bool:
    hooks = torch.nn.modules.module
    forward = len(hooks._global_forward_hooks) + len(hooks._global_forward_pre_hooks)
    return forward + len(hooks._global_backward_hooks) + len(hooks._global_backward_pre_hooks) > 0


# While Dynamo traces a user's model, these let rnncells look at what one call would do.


def rehearse(function: Callable[[], Any]) -> Any:
    """Traces ``function`` into a subgraph: it is guarded on, and a side effect breaks the graph."""
    return torch.ops.higher_order.wrap(function)


def take_rehearsal() -> tuple[torch.fx.GraphModule, list[torch.fx.Node]]:
    """Removes the last rehearsal from Dynamo's graph; gives the subgraph and its arguments."""
    output = _translator().output
    call = next(x for x in reversed(output.graph.nodes) if x.target is torch.ops.higher_order.wrap)
    subgraph, *args = call.args
    builder = torch._dynamo.guards.GuardBuilder
    for guard in list(output.guards):  # Dynamo would skip its guards on modules having no hooks
        if guard.create_fn is builder.EMPTY_NN_MODULE_HOOKS_DICT:
            output.guards.add(guard.originating_source.make_guard(builder.SEQUENCE_LENGTH))
    for x in (*call.users, call):
        output.current_tracer.remove_node(x)
    return output.nn_modules[subgraph.target], args


def append_graph(graph: torch.fx.Graph, args: list[torch.fx.Node]) -> list[torch.fx.Node]:
    """Copies ``graph`` to the end of Dynamo's, and gives its results."""
    placeholders = graph.find_nodes(op="placeholder")
    return _translator().output.graph.graph_copy(graph, dict(zip(placeholders, args, strict=True)))


def hand_over(context: Any, name: str, nodes: list[torch.fx.Node]) -> None:
    """In a ``comptime`` callback, sets the caller's local ``name`` to these tensors."""
    from torch._dynamo.variables import ListVariable
    from torch._dynamo.variables.builder import wrap_fx_proxy

    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    tracer = frame.output.current_tracer
    proxies = [
        frame.output.create_proxy(
            "call_function", torch.ops.aten.alias.default, (tracer.proxy(x),), {}
        )
        for x in nodes
    ]
    frame.symbolic_locals[name] = ListVariable([wrap_fx_proxy(frame, x) for x in proxies])


def _translator() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
