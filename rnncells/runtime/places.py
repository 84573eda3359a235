"""Which code is the user's, and how a message names a place in it."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from types import CodeType
from typing import Any

import torch

_OURS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
# Not the folder that sysconfig gives, which may differ in case on Windows.
_STANDARD = (str(Path(functools.__file__).parent), "<frozen")


def is_users(file: str) -> bool:
    """Installed packages count, since a cell may come from one. Python, torch and we do not."""
    is_pythons = file.startswith(_STANDARD) and "-packages" not in file
    return not (is_pythons or file.startswith(_OURS))


def is_own_project(file: str) -> bool:
    """Whether the file is the user's, and not of a package that they installed."""
    return is_users(file) and "-packages" not in file


def users_line(stack: str) -> str:
    """Names the last place in a formatted stack that is the user's."""
    places = re.findall(r'File "(.*)", line (\d+)', stack)
    theirs = [f" ({file}:{line})" for file, line in places if is_users(file)]
    return theirs[-1] if theirs else ""


def code_of(function: Any) -> CodeType | None:
    """The code that a call of a function, a partial, a module or another object starts in."""
    if isinstance(function, functools.partial):
        return code_of(function.func)
    if isinstance(function, torch.nn.Module):
        return code_of(function.forward) if "forward" in vars(function) else _method(function)
    return getattr(function, "__code__", None) or _method(function, "__call__")


def _method(owner: Any, name: str = "forward") -> CodeType | None:
    return getattr(getattr(type(owner), name, None), "__code__", None)


def named(function: Any) -> str:
    """A function's name, with its first line if it is the user's."""
    code = code_of(function)
    name = getattr(function, "__name__", type(function).__name__)
    return f"{name}{first_line(code)}" if code else name


def first_line(code: CodeType) -> str:
    return f" ({code.co_filename}:{code.co_firstlineno})" if is_users(code.co_filename) else ""
