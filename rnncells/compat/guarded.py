"""Dynamo as a cache of one function's graphs, outside any ``torch.compile`` of the user's."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from rnncells.compat import dynamo, paths, scopes
from rnncells.compat.forks import delaying_forks, new_lock
from rnncells.compat.probes import constant, optional

MOST_GRAPHS = 32  # of one Guarded; a call that fits none checks the guards of them all
SWITCHED_OFF = "switched off"

_ADVICE = "Dynamo does not know how to trace"  # we give a warning of our own
_SETTINGS = {
    "record_runtime_overhead": False,  # its marks for the profiler cost each call 10 µs
    "allow_rnn": True,
    "skip_nnmodule_hook_guards": False,
    "specialize_float": True,
    "specialize_int": True,
    "suppress_errors": False,
}


class Change(NamedTuple):
    """Something outside itself that traced code would change."""

    owner: str  # as Dynamo spells it: "L['function'].log"
    attributes: tuple[str, ...]  # that it assigns to, if any
    stack: list[traceback.FrameSummary]


class CannotCapture(Exception):
    """Dynamo gives no graph. ``message`` is in its words, and ``stack`` leads to the place."""

    def __init__(self, message: str, stack: Any = None, changes: Any = ()) -> None:
        self.message = message
        self.stack: list[traceback.FrameSummary] = list(stack or ())
        self.changes: list[Change] = list(changes)


class Guards:
    """The guards on one graph, for a caller that knows which graph it expects.

    Checking them directly takes a third of the time that a call of the compiled function does.
    """

    def __init__(self, module: fx.GraphModule, scope: dict[str, Any]) -> None:
        nodes = module.graph.find_nodes(op="placeholder")
        sources = [getattr(node, "_dynamo_source", None) for node in nodes]
        self._paths = [getattr(source, "name", None) for source in sources]  # as "L['x'].weight"
        self._scope, self.checker = scope, None

    def fetcher(
        self, names: dict[str, Any], args: Sequence[Any], used: Sequence[bool]
    ) -> Callable[[dict[str, Any]], Sequence[Any] | None] | None:
        """A function from the traced function's arguments, by name, to those of the graph.

        It gives None if the guards fail, and leaves out those arguments that are not ``used``.
        It is tried on ``names``, which must give ``args``; if that fails there is no such function.
        """
        callback = optional("torch._C:_dynamo.eval_frame.get_eval_frame_callback")
        for_stance = optional("torch._dynamo.eval_frame:_callback_from_stance")
        needed = [x if is_used else None for x, is_used in zip(self._paths, used, strict=True)]

        def fetch(names: dict[str, Any]) -> Sequence[Any] | None:
            is_free = callback() is None and for_stance(False) is False  # else it decides what runs
            return read(names) if is_kept() and is_free and check(names) else None

        try:
            manager = self.checker.guard_manager  # type: ignore[attr-defined]
            is_kept = _test_of_entry(manager)
            check, read = manager.root.check, paths.reader(needed, self._scope)
            pairs = list(itertools.compress(zip(fetch(names), args, strict=True), used))  # type: ignore[arg-type]
        except Exception:  # Dynamo is not as expected
            return None
        return fetch if all(a is b or (type(a) is int and a == b) for a, b in pairs) else None


def _test_of_entry(manager: Any) -> Callable[[], bool]:
    """Tells whether Dynamo still holds the graph that these guards belong to.

    It drops a graph's entry at a reset, and when an object that the guards know by id dies.
    """
    if hasattr(manager, "cache_entry"):
        return lambda: manager.cache_entry is not None
    # In torch 2.16 the guards know only their code object.
    entries_of = optional("torch._C:_dynamo.eval_frame._debug_get_cache_entry_list")
    code = manager.code_ref()
    return lambda: any(entry.guard_manager is manager for entry in entries_of(code))


class _Trace(threading.local):
    """What this thread's ``Guarded.compile`` learns while Dynamo traces."""

    changes: list[Change]
    guards: Guards | None = None
    checkers: list[Any] | None = None


_trace = _Trace()
_own_lock = new_lock()


def _is_capturing() -> bool:
    return _trace.checkers is not None


class Guarded:
    """Runs ``function`` as Dynamo's graph of it, for as long as Dynamo's guards on that hold.

    ``function`` must return None when it is not being traced, and call ``finish_trace`` last when
    it is. ``backend`` compiles a graph, given that and its ``Guards``. Side effects are refused, or
    with ``drops_effects`` left out.
    """

    _numbers = itertools.count()

    def __init__(
        self, function: Callable[..., Any], backend: Callable[..., Any], drops_effects: bool = False
    ) -> None:
        self._function, self._backend, self._graphs = function, backend, 0
        self._compiled: Any = None
        self._checkers: list[Any] = []
        effects = {"side_effect_replay_policy": "error"}
        self._settings = _SETTINGS | ({"replay_side_effects": False} if drops_effects else effects)
        self.cached: Callable[..., Any] = lambda *args: None  # None if no graph's guards hold

    @property
    def is_full(self) -> bool:
        return self._graphs >= MOST_GRAPHS

    @delaying_forks()
    def compile(self, *args: Any) -> Any:
        """Adds a graph for these arguments, or raises ``CannotCapture``."""
        _trace.changes, _trace.checkers = [], self._checkers
        try:
            compiled = self._compiled or self._start()
            settings = self._settings | {"recompile_limit": 2 * MOST_GRAPHS}
            with torch._dynamo.config.patch(settings), without_warning(_ADVICE):
                result = compiled(*args)
        except Exception as error:  # if the fault is the step's, the plain loop will raise it
            stack = getattr(error, "real_stack", None)
            raise CannotCapture(str(error), stack, _trace.changes) from None
        finally:
            _trace.checkers = _trace.guards = None
        if result is None:
            raise CannotCapture(SWITCHED_OFF)
        self._graphs += 1
        return result

    def _start(self) -> Any:
        scopes.read_own_globals(_is_capturing)
        # Dynamo keeps its graphs, its limit on them and its memory of sizes per code object.
        name = f"{self._function.__name__}_{next(self._numbers)}"
        scope = dict(self._function.__globals__)  # Dynamo puts its graphs there
        own = FunctionType(self._function.__code__.replace(co_name=name), scope, name)
        modes: list[Any] = []
        backend = self._backend

        def noting_backend(module: fx.GraphModule, examples: Any) -> Any:
            modes.append(torch._guards.TracingContext.get().fake_mode)
            _trace.guards = Guards(module, scope)
            return backend(module, _trace.guards)

        with _keeping_validation():
            compiled = torch.compile(own, backend=noting_backend, fullgraph=True)
        weakref.finalize(self, _forget, own, modes, self._checkers).atexit = False
        self._compiled, self.cached = compiled, torch._dynamo.run(own)
        return compiled


@contextlib.contextmanager
def without_warning(start: str) -> Iterator[None]:
    """Hides the warnings that begin so. ``catch_warnings`` is not thread-safe."""
    warnings.filterwarnings("ignore", start)
    ours = warnings.filters[0]
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            warnings.filters.remove(ours)  # type: ignore[attr-defined]


def following_all_of_torch() -> Any:
    """A context in which Dynamo also traces those of torch's functions that it would refuse."""
    known = hasattr(torch._dynamo.config, "dont_skip_tracing")
    return torch._dynamo.config.patch({"dont_skip_tracing": True} if known else {})


@contextlib.contextmanager
def _keeping_validation() -> Iterator[None]:
    """A process's first ``torch.compile`` stops ``torch.distributions`` checking its arguments."""
    validates = optional("torch.distributions:Distribution._validate_args", __debug__)
    once = optional("torch._dynamo.eval_frame:TorchPatcher.patch")
    is_first = hasattr(once, "cache_info") and not once.cache_info().currsize
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)
        if is_first:  # the user's own first torch.compile does what it would have done
            once.cache_clear()


@constant
def finish_trace() -> bool:
    """Notes what the trace would change, for a message, and what will hold its guards."""
    if (checkers := _trace.checkers) is not None:
        dynamo.add_guard(functools.partial(_note_checker, checkers))
        with contextlib.suppress(AttributeError):
            _trace.changes = list(_changes(dynamo.translator().output.side_effects))
    return True


def _note_checker(checkers: list[Any], builder: Any, guard: Any) -> None:
    checkers.append(builder.check_fn_manager)
    if _trace.guards is not None:
        _trace.guards.checker = builder.check_fn_manager


def _changes(effects: Any) -> Iterator[Change]:
    for variable in effects._get_modified_vars():
        if type(variable.mutation_type).__name__.endswith("Existing"):
            names = tuple(effects.store_attr_mutations.get(variable, ()))
            stacks = getattr(effects, "mutation_user_stacks", {}).get(variable) or [[]]
            yield Change(getattr(variable.source, "name", ""), names, list(stacks[0]))


@contextlib.contextmanager
def while_nothing_compiles() -> Iterator[None]:
    """For work on fake tensors. Their mode sets a flag for the whole process, which two threads
    would leave set.
    """
    with delaying_forks(), optional("torch._dynamo.convert_frame:compile_lock", _own_lock):
        yield


def may_vary(x: Tensor, axis: int) -> None:
    """Asks for one graph that serves every size of this axis, if the code allows that."""
    torch._dynamo.maybe_mark_dynamic(x, axis)


@dynamo.untraced  # the collector may call it in the middle of a compiled function
def _forget(function: FunctionType, fake_modes: list[Any], checkers: list[Any]) -> None:
    """Frees what Dynamo would keep of a function's graphs for good: 0.6 MB for each."""
    with contextlib.suppress(AttributeError, ImportError):  # then the memory stays in use
        from torch._dynamo.eval_frame import reset_code
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        reset_code(function.__code__)
        function.__globals__.clear()
        for checker in checkers:  # it stays alive for as long as torch's classes do
            vars(checker).clear()
        for mode in fake_modes:  # a cycle through its tensors' C++ sizes, which Python cannot free
            mode.shape_env.tracked_fakes = None
            mode.shape_env.fake_tensor_cache.clear()
        fake_modes.clear()
        for method in vars(ShapeEnv).values():  # their caches hold each graph's environment
            if hasattr(method, "cache_clear"):
                method.cache_clear()
