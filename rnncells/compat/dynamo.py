"""What rnncells needs of Dynamo while it traces. Importing this does not import Dynamo (1.4 s)."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from types import CodeType, ModuleType
from typing import Any, TypeVar

import torch

from rnncells.compat.forks import delaying_forks
from rnncells.compat.imports import after_import
from rnncells.compat.probes import constant, lacks, optional

_Function = TypeVar("_Function", bound=Callable[..., Any])
_BUILDER = "torch._dynamo.variables.builder"

# What this file and guarded.py use. Without any one of them, users' steps run as plain loops.
NEEDED = (
    "torch._dynamo:run",
    "torch._dynamo:graph_break",
    "torch._dynamo:maybe_mark_dynamic",
    "torch._dynamo.comptime:comptime",
    "torch._dynamo.comptime:ComptimeVar._i_will_not_complain_if_bc_breaks_VariableTracker",
    "torch._dynamo.comptime:"
    "ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator",
    "torch._dynamo.guards:install_guard",
    "torch._dynamo.guards:GuardBuilder.SEQUENCE_LENGTH",
    "torch._dynamo.guards:GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT",
    "torch._dynamo.source:AttrSource",
    "torch._dynamo.source:ConstantSource",
    "torch._dynamo.source:GlobalStateSource",
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "torch._dynamo.utils:_get_error_on_graph_break",
    "torch._dynamo.variables:ListVariable",
    "torch._dynamo.variables:TorchInGraphFunctionVariable",
    "torch._dynamo.variables.builder:wrap_fx_proxy",
    "torch._guards:TracingContext.get",
    "torch:ops.higher_order.wrap",
)


@constant
@functools.cache
@delaying_forks()
def obstacle() -> str | None:
    """Why this torch's Dynamo cannot capture a step for rnncells. It imports Dynamo."""
    return next((lacks(path) for path in NEEDED if optional(path) is None), None)


_disable = optional("torch:_disable_dynamo", torch.compiler.disable)


def untraced(function: _Function) -> _Function:
    """``torch.compiler.disable``, for a process in which Dynamo may never be imported."""
    disabled = _disable(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args)

    return call  # type: ignore[return-value]


@constant
def may_break_graph() -> bool:
    """Whether the code that Dynamo is tracing may be left out of its graph."""
    if obstacle():
        return False
    tracer = translator()
    is_whole = tracer.one_graph or torch._dynamo.utils._get_error_on_graph_break()
    return not (is_whole or tracer.export) and tracer.output.is_root_tracer()


@constant
def is_exporting() -> bool:
    """``torch.compiler.is_exporting``, which Dynamo in torch 2.11 takes to be always true."""
    return torch.compiler.is_exporting()


def allow_layers(base: type) -> None:
    """Lets Dynamo trace subclasses of ``base``, though it refuses torch's recurrent layers.

    Setting ``allow_rnn`` for the whole process would break the compiling of torch's own. If Dynamo
    is not as expected it is left alone, and breaks its graph at our layers as it does at torch's.
    """

    def patch(builder: ModuleType) -> None:
        wrap_module = optional("torch._dynamo.variables.builder:VariableBuilder.wrap_module")
        config = getattr(builder, "config", None)
        if wrap_module is None or config is None or not hasattr(config, "allow_rnn"):
            return

        @functools.wraps(wrap_module)
        def wrap_ours_too(*args: Any, **kwargs: Any) -> Any:
            is_ours = any(isinstance(arg, base) for arg in args)
            with config.patch(allow_rnn=True) if is_ours else contextlib.nullcontext():
                return wrap_module(*args, **kwargs)

        builder.VariableBuilder.wrap_module = wrap_ours_too

    after_import(_BUILDER, patch)


def translator() -> Any:
    """Dynamo's bytecode interpreter that is tracing in this thread."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()


def is_tracing(code: CodeType) -> bool:
    """Whether Dynamo is following a call of this code, in this thread."""
    if "torch._dynamo" not in sys.modules or obstacle():
        return False
    try:
        frame = translator().output.current_tx
    except AttributeError:  # it is not tracing at all
        return False
    while frame is not None and frame.f_code is not code:
        frame = frame.parent
    return frame is not None


def example(node: torch.fx.Node) -> Any:
    """The fake value that Dynamo computed for a node."""
    return node.meta.get("example_value")


def set_example(node: torch.fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def hint(size: Any) -> int:
    """The value that a size had when it was traced, with no guard on it; 0 if it had none."""
    is_symbol = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return (size.node.hint or 0) if is_symbol else size


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


@constant
def mark() -> tuple[int, int]:
    """How many functions Dynamo has followed so far, and how many calls of ``random``."""
    output = translator().output
    output.side_effects._capture_user_stacks = True  # from here on; in torch 2.16 it is off
    return len(output.traced_code), len(output.random_calls)


def code_since(start: int) -> list[CodeType]:
    return translator().output.traced_code[start:]


# Guards of our own.


def guard_lengths(owner: Any, names: tuple[str, ...]) -> bool:
    """Guards on these attributes' lengths, which Dynamo skips for hooks. False if it cannot."""
    if obstacle():
        return False
    from torch._dynamo.comptime import comptime

    comptime(_guard_lengths)
    return True


def _guard_lengths(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    source = context.get_local("owner")._i_will_not_complain_if_bc_breaks_VariableTracker().source
    for name in context.get_local("names").as_python_constant() if source else ():
        install_guard(AttrSource(source, name).make_guard(GuardBuilder.SEQUENCE_LENGTH))


def add_guard(build: Callable[[Any, Any], None]) -> None:
    """Has ``build(builder, guard)`` called when Dynamo builds its guards."""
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


# While Dynamo traces a user's model, these let rnncells look at what one call would do.


def rehearse(function: Callable[[], Any]) -> Any:
    """Traces ``function`` into a subgraph: it is guarded on, and a side effect breaks the graph."""
    return torch.ops.higher_order.wrap(function)


def take_rehearsal() -> tuple[torch.fx.GraphModule, list[torch.fx.Node]]:
    """Removes the last rehearsal from Dynamo's graph; gives the subgraph and its arguments."""
    output = translator().output
    call = next(x for x in reversed(output.graph.nodes) if x.target is torch.ops.higher_order.wrap)
    subgraph, *args = call.args
    builder = torch._dynamo.guards.GuardBuilder
    for guard in list(output.guards):  # Dynamo would skip its guards on modules having no hooks
        if guard.create_fn is builder.EMPTY_NN_MODULE_HOOKS_DICT:
            output.guards.add(guard.originating_source.make_guard(builder.SEQUENCE_LENGTH))
    for x in (*call.users, call):
        output.current_tracer.remove_node(x)
    # Torch 2.16 notes each input whose data is replaced, and expects to find it in the final graph.
    noted = getattr(output, "_shallow_copy_placeholder_snapshots", {})
    for x in [x for x in noted if x.graph is not output.graph or not x.users]:
        set_example(x, noted.pop(x))
    return output.nn_modules[subgraph.target], args


_handed: list[Any] = []  # from append_graph to receive; Dynamo traces under a lock


def append_graph(
    graph: torch.fx.Graph,
    args: list[torch.fx.Node],
    wanted: tuple[int, ...],
    functions: Sequence[Callable[..., Any]],
) -> None:
    """Copies ``graph`` to the end of Dynamo's. ``receive`` then gives its ``wanted`` results, and
    the ``functions``, whose calls Dynamo puts in its graph without looking inside.
    """
    given = dict(zip(graph.find_nodes(op="placeholder"), args, strict=True))
    results = translator().output.graph.graph_copy(graph, given)
    _handed[:] = [*(results[i] for i in wanted), *functions]


def receive() -> list[Any]:
    """For traced code: the values from the last ``append_graph``."""
    from torch._dynamo.comptime import comptime

    values: list[Any] = []  # the callback replaces this variable
    comptime(_hand_over)
    return values


def _hand_over(context: Any) -> None:
    from torch._dynamo.variables import ListVariable

    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame.symbolic_locals["values"] = ListVariable([_variable(frame, x) for x in _handed])
    _handed.clear()


def _variable(frame: Any, x: Any) -> Any:
    from torch._dynamo.variables import TorchInGraphFunctionVariable
    from torch._dynamo.variables.builder import wrap_fx_proxy

    if not isinstance(x, torch.fx.Node):
        return TorchInGraphFunctionVariable(x)
    alias = torch.ops.aten.alias.default if isinstance(example(x), torch.Tensor) else _same
    given = (frame.output.current_tracer.proxy(x),)
    return wrap_fx_proxy(frame, frame.output.create_proxy("call_function", alias, given, {}))


def _same(size: Any) -> Any:
    return size
