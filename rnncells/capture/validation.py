"""Lets a step use ``torch.distributions``, which branches on whether its arguments are valid.

The branch becomes an assertion in the graph. If that fails when the loop runs, the plain loop takes
over, and raises as torch does.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from rnncells.compat import dispatch, effects, guarded
from rnncells.compat.probes import constant
from rnncells.runtime.plain import StepCallable


class _Thread(threading.local):
    asserts = False


_thread = _Thread()


@contextlib.contextmanager
def asserting() -> Iterator[None]:
    """Steps that Dynamo traces meanwhile get ``with_assertions``, which would slow any other."""
    _thread.asserts = True
    try:
        with guarded.following_all_of_torch():
            yield
    finally:
        _thread.asserts = False


@constant
def is_asserting() -> bool:
    return _thread.asserts


def with_assertions(function: StepCallable, x: Any, state: Any) -> Any:
    """Only for Dynamo to trace: it takes the assignment as made, and torch itself never sees it."""
    setattr(torch, dispatch.IS_ALL_TRUE, _asserted)
    result = function(x, state)
    effects.forget_assignments([(torch, dispatch.IS_ALL_TRUE)])
    effects.forget_lazy_properties()
    return result


def _asserted(is_valid: torch.Tensor) -> bool:
    dispatch.assert_later(is_valid.all())
    return True
