"""Why a user's step does not fuse, in the user's terms and with their line."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rnncells.compat import dispatch, hooks
from rnncells.compat.guarded import SWITCHED_OFF, CannotCapture, Change
from rnncells.runtime.dtypes import FLOATS
from rnncells.runtime.places import code_of, first_line, is_users, named, users_line
from rnncells.runtime.reach import Named, users_code
from rnncells.runtime.states import with_paths

RANDOM = "it draws from Python's random module"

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


def _for_code(failure: CannotCapture) -> str:
    place = _users_frame(failure.stack)
    if any("distributions" in frame.filename.split("torch")[-1] for frame in failure.stack):
        meaning = "torch.distributions checks its arguments in it; pass validate_args=False"
    elif place and ".register_hook(" in (place.line or ""):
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


def _users_frame(stack: Sequence[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    return next((frame for frame in reversed(stack) if is_users(frame.filename)), None)


def _line(frame: traceback.FrameSummary | None) -> str:
    return "" if frame is None else f" ({frame.filename}:{frame.lineno})"


def for_operation(name: str, reason: str) -> str:
    """The tracer's reason, with the name of the function that the user called."""
    return re.sub(
        r"^it calls (aten\.\w+\.\w+)", rf"it calls {name} [\1]" if name else r"\g<0>", reason
    )


def for_tensors(x: Any, state: Any, reason: str) -> str:
    """Names the input or the state whose dtype or device no kernel takes."""
    leaves = [*with_paths(x, "x"), *with_paths(state, "state")]
    first: Tensor = leaves[0][1]
    for i, (path, leaf) in reversed(list(enumerate(leaves))):  # x may be made up from the state
        is_flag = leaf.dtype == torch.bool and i > 0 and path.startswith("x")
        if leaf.dtype not in FLOATS and not is_flag:
            return f"{path} is {leaf.dtype}"
    for path, leaf in leaves:
        if leaf.device != first.device or leaf.dtype not in (first.dtype, torch.bool):
            theirs = f"{leaves[0][0]} is {first.dtype} on {first.device}"
            return f"{path} is {leaf.dtype} on {leaf.device}, and {theirs}"
    return reason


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
    if name == "autograd_function_apply":
        reason = "it calls an autograd.Function, whose backward pass is its own"
    elif dispatch.is_higher_order(x.target):
        reason = f"it calls {name}, which has rules of its own"
    elif x.op == "call_function" and _is_opaque(x.target):
        reason = f"it calls {name}, which may give something else each time"
    return reason and reason + users_line(x.stack_trace or "")


def _is_opaque(target: Any) -> bool:
    """Whether it is a custom operator, or a function that the user has kept Dynamo out of."""
    if dispatch.is_operator(target):
        return not str(target).startswith(("aten.", "prims.", "rnncells.step_"))
    code = code_of(target)
    return code is not None and is_users(code.co_filename)
