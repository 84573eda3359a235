"""Why a user's step does not fuse, in the user's terms and with their line."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from rnncells.backends.precision import go_together, is_autocast
from rnncells.capture.functions import bodies_of, is_function_call
from rnncells.compat import dispatch, hooks
from rnncells.compat.guarded import SWITCHED_OFF, CannotCapture, Change
from rnncells.compat.probes import constant
from rnncells.compat.trees import tree_leaves
from rnncells.runtime.dtypes import FLOATS, first_float
from rnncells.runtime.places import code_of, first_line, is_users, named, users_line
from rnncells.runtime.reach import Named, users_code
from rnncells.runtime.states import with_paths

RANDOM = "it draws from Python's random module"

_TAKEN = (
    *(*FLOATS, torch.complex64, torch.complex128),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
_SETS_DATA = ("set_", "shallow_copy_data_")  # Dynamo's spellings of `x.data = y`
# Calls that are refused before tracing. Most enter a context, such as autocast, which would stay in
# force if the trace stopped halfway.
_REFUSED = {
    **dict.fromkeys(_SETS_DATA, "it assigns to a tensor's data"),
    "_enter_autocast": "it turns autocast on or off",
    "_enter_inference_mode": "it turns inference mode on or off",
    "_enter_dual_level": "it uses forward-mode differentiation",
    "_saved_tensors_hooks_disable": "it uses a torch.func transform",
    "_vmap_increment_nesting": "it uses a torch.func transform",
    "_jvp_increment_nesting": "it uses a torch.func transform",
    "_sdpa_kernel": "it chooses a kernel for attention",
}

# What Dynamo's messages hold, and what that means. The first that matches is taken.
_MEANINGS = (
    (re.escape(RANDOM), RANDOM),
    (f"^{SWITCHED_OFF}$", "torch.compile is switched off"),
    ("Data-dependent branching|Data-dependent assertion", "it branches on the values of a tensor"),
    (r"data-dependent|tolist|Tensor\.item", "it turns a tensor or an array into Python numbers"),
    ("builtin operator `print`", "it prints"),
    (r"next\(\)", "it takes values from an iterator"),
    ("register_hook", "it registers a hook on a tensor"),
    ("fake tensor call", "an operation in it fails"),
)


def located(reason: str, function: Any) -> str:
    """The reason with a line of the user's: the step's first, if it names no other."""
    if re.search(r":\d+\)$", reason) or (code := users_code(function)) is None:
        return reason
    return reason + first_line(code)


def for_failure(failure: CannotCapture, reached: Sequence[Named]) -> str:
    """For a step that Dynamo could not capture. ``reached`` is all that the step leads to."""
    modules = [value for _, value in reached if isinstance(value, torch.nn.Module)]
    for module, hook in ((m, hook) for m in modules for hook in hooks.backward_hooks(m)):
        return f"a {type(module).__name__} in it has the backward hook {named(hook)}"
    is_change = failure.changes and RANDOM not in failure.message
    stack = failure.changes[0].stack if is_change else failure.stack
    reason = _for_change(failure.changes[0]) if is_change else _for_code(failure)
    frames = {(frame.filename, frame.name) for frame in stack if is_users(frame.filename)}
    for hook in (hook for module in modules for hook in hooks.own_hooks(module)):
        if (code := code_of(hook)) and (code.co_filename, code.co_name) in frames:
            return f"in the hook {getattr(hook, '__name__', type(hook).__name__)}, {reason}"
    return reason


def is_in_distributions(failure: CannotCapture) -> bool:
    return any("distributions" in frame.filename.split("torch")[-1] for frame in failure.stack)


def _for_code(failure: CannotCapture) -> str:
    place = _users_frame(failure.stack)
    if place and ".register_hook(" in (place.line or ""):
        meaning = "it registers a hook on a tensor"
    else:
        found = (text for pattern, text in _MEANINGS if re.search(pattern, failure.message))
        quoted = f"`{place.line}`" if place and place.line else "some of its code"
        meaning = next(found, f"{quoted} cannot be traced")
    return meaning + _line(place)


def _for_change(change: Change) -> str:
    """For a side effect. Dynamo reports an assignment to a variable as one to an attribute."""
    owner = re.findall(r"\w+", change.owner)[-1:] or ["an object"]
    place = _users_frame(change.stack)
    names = [name for name in change.attributes if name != "cell_contents"]
    what = f"it assigns to {', '.join(names)}" if names else f"it changes {owner[0]}"
    if not names and place and place.line:
        what = f"it changes an object, in `{place.line}`"
    files = [frame.filename for frame in change.stack if "utils" in frame.filename]
    tools = [tool for tool in ("prune", "weight_norm", "spectral_norm") if tool in "".join(files)]
    return what + "".join(f", in the hook of {tool}" for tool in tools[:1]) + _line(place)


@constant
def is_for_change(reason: str) -> bool:
    """Whether the step was refused for an assignment, or for a change in place."""
    return bool(
        re.search("^it (assigns to|changes) |changes a tensor that it does not own", reason)
    )


def _users_frame(stack: Sequence[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    return next((frame for frame in reversed(stack) if is_users(frame.filename)), None)


def _line(frame: traceback.FrameSummary | None) -> str:
    return "" if frame is None else f" ({frame.filename}:{frame.lineno})"


def for_operation(name: str, reason: str) -> str:
    """The tracer's reason, with the name of the function that the user called."""
    return re.sub(
        r"^it calls (aten\.\w+\.\w+)", rf"it calls {name} [\1]" if name else r"\g<0>", reason
    )


def for_tensors(x: Any, state: Any) -> str | None:
    """Names the input or the state whose dtype or device does not go with the others."""
    tensors = tree_leaves((x, state))
    first = first_float(tensors)
    if not first.is_floating_point() and is_autocast(first.new_empty(0, dtype=torch.float32)):
        return "autocast is on, and neither its input nor its state is of a floating-point type"
    for i, leaf in enumerate(tensors):
        is_alike = go_together(leaf, first) if leaf.dtype in FLOATS else leaf.device == first.device
        if leaf.dtype in _TAKEN and is_alike:
            continue
        named = [*with_paths(x, "x"), *with_paths(state, "state")]
        own = f"{named[i][0]} is {leaf.dtype}"
        theirs = next(f"{path} is {y.dtype} on {y.device}" for path, y in named if y is first)
        return f"{own} on {leaf.device}, and {theirs}" if leaf.dtype in _TAKEN else own
    return None


def for_global_hooks() -> str:
    if torch.compiler.is_dynamo_compiling() or not hooks.global_hooks():
        return "a hook is registered for all modules"
    return f"all modules have the hook {named(hooks.global_hooks()[0])}"


def name_of(x: fx.Node) -> str:
    """Of the function or method that the node calls."""
    return str(x.target) if x.op == "call_method" else getattr(x.target, "__name__", "")


def for_node(x: fx.Node) -> str | None:
    """Why the node can be neither traced nor computed once for all steps."""
    name, reason = name_of(x), _REFUSED.get(name_of(x))
    if is_function_call(x):
        found = (for_node(y) for body in bodies_of(x) for y in body.graph.nodes)
        return next(filter(None, found), None)
    if dispatch.is_higher_order(x.target):
        reason = f"it calls {name}, which has rules of its own"
    elif x.op == "call_function" and _is_opaque(x.target):
        # An operator's own name is often just "forward": its namespace tells whose it is.
        name = str(x.target) if dispatch.is_operator(x.target) else name
        reason = f"it calls {name}, which may give something else each time"
    return reason and reason + users_line(x.stack_trace or "")


def _is_opaque(target: Any) -> bool:
    """Whether it is a custom operator, or a function that the user has kept Dynamo out of."""
    if dispatch.is_operator(target):
        return not str(target).startswith(("aten.", "prims.", "rnncells.step_"))
    code = code_of(target)
    return code is not None and is_users(code.co_filename)
