"""Finds code that inspects a tensor's properties, such as ``requires_grad`` or its strides.

A step is traced on stand-in tensors, which may answer differently than the loop's own would. Such a
step must run as a plain loop.
"""

from __future__ import annotations

import dis
import re
from collections.abc import Sequence
from types import CodeType

from rnncells.compat import dynamo
from rnncells.compat.probes import constant
from rnncells.runtime.places import is_own_project, is_users
from rnncells.runtime.recording import HOW_IT_RUNS

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


@constant
def asks_how_it_runs(start: int) -> str:
    """Why the user's code that Dynamo has traced since ``start`` must not fuse; "" if it may."""
    for code in dynamo.code_since(start):
        if not is_users(code.co_filename):
            continue
        steps, line = list(dis.get_instructions(code)), code.co_firstlineno
        for end, step in enumerate(steps, 1):
            positions = getattr(step, "positions", None)  # from Python 3.11 on
            line = (positions.lineno if positions else step.starts_line) or line
            reason = _reading(steps[:end], "getattr" in code.co_names)
            if reason == "it reads requires_grad" and _saves_for_backward(code):
                continue
            if reason is None and is_own_project(code.co_filename):
                reason = _identifying(steps[:end])
            if reason:
                return f"{reason} ({code.co_filename}:{line})"
    return ""


def _saves_for_backward(code: CodeType) -> bool:
    """An ``autograd.Function``'s forward pass often asks, to save nothing when it need not."""
    return code.co_name == "forward" and "save_for_backward" in code.co_names


def _reading(steps: Sequence[dis.Instruction], has_getattr: bool) -> str | None:
    """For the last of these instructions, if it reads a property of how a tensor was made."""
    step, name = steps[-1], steps[-1].argval
    if step.opname in _ATTRIBUTES and name == "register_hook":
        return "it registers a hook on a tensor"
    if not isinstance(name, str) or name not in HOW_IT_RUNS:
        return None
    if step.opname in _ATTRIBUTES:
        path = _operand(steps[:-1])
        # Dynamo guards on a weight's requires_grad, and a tensor's stride is a method.
        is_own = path[0].argval == "self" and (len(path) == 1 or name == "requires_grad")
        is_option = name == "stride" and step.opname == "LOAD_ATTR" and "NULL" not in step.argrepr
        return None if is_own or is_option else f"it reads {name}"
    is_named = step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_CONST" and has_getattr)
    return f"it reads {name}" if is_named else None


def _identifying(steps: Sequence[dis.Instruction]) -> str | None:
    """For the last of these instructions, if it asks which object a variable holds."""
    step = steps[-1]
    if step.opname in (*_ATTRIBUTES, "LOAD_GLOBAL") and step.argval == "Parameter":
        return "it asks whether a tensor is a Parameter"
    if _is_variable([step]) and steps[-2].argval == "hasattr":
        return f"it asks for an attribute of {step.argval}"
    if step.opname != "IS_OP":
        return None
    right = _operand(steps[:-1])
    left = _operand(steps[: -1 - len(right)] or right)
    for one, other in ((left, right), (right, left)):
        if _is_variable(one) and _may_be_tensor(other):
            return "it compares objects with `is`"
    return None


def _may_be_tensor(path: Sequence[dis.Instruction]) -> bool:
    """False for None, a function of torch's, and what is named like a class or its member."""
    if path[0].opname == "LOAD_CONST" or path[0].argval in ("torch", "F"):
        return False
    return not any(re.match("_?[A-Z][a-z]", str(step.argval)) for step in path)


def _operand(steps: Sequence[dis.Instruction]) -> Sequence[dis.Instruction]:
    """The instructions of the dotted name, such as ``self.linear.weight``, that these end in."""
    start = len(steps) - 1
    while steps[start].opname in _ATTRIBUTES:
        start -= 1
    return steps[start:]


def _is_variable(path: Sequence[dis.Instruction]) -> bool:
    return len(path) == 1 and path[0].opname.startswith("LOAD_FAST") and path[0].argval != "self"
