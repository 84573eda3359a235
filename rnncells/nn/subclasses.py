"""A user's subclass of one of torch's recurrent modules, with ours slipped in beneath it.

For ``class Mine(nn.LSTM)`` the converted class has the bases ``Mine`` and ``rnncells.LSTM``. So
Mine's methods come first, and its ``super().forward`` reaches ours before torch's.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

from rnncells.compat.layers import WEIGHT_LIST
from rnncells.nn.cells import GRUCell, LSTMCell, RNNCell
from rnncells.nn.layers import GRU, LSTM, RNN

TORCHS: dict[type, type] = {
    ours: getattr(torch.nn, ours.__name__) for ours in (RNN, GRU, LSTM, RNNCell, GRUCell, LSTMCell)
}
originals = dict(TORCHS)  # the class that each converted one came from

# The methods that torch's forward calls and ours does not.
_SKIPPED = ("permute_hidden", "check_forward_args", "check_input", "check_hidden_size")


@functools.cache
def converted(kind: Any) -> type:
    """Our class for one of torch's six, or for a subclass of one."""
    ours, theirs = _pair(kind)
    if kind is theirs:
        return ours

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        """A pickle names the user's class, since this one cannot be imported."""
        function, args, *rest = kind.__reduce_ex__(self, protocol)
        return rebuilt, tuple([kind if x is mixed else x for x in (function, *args)]), *rest

    # Initial values stay torch's: the subclass may have a `forget_bias` that means something else.
    kept = {name: getattr(theirs, name) for name in ("__init__", "reset_parameters")}
    beneath = type(ours.__name__, (ours,), kept)
    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    mixed = type(kind.__name__, (kind, beneath), {**names, "__reduce_ex__": reduce})
    originals[mixed] = kind
    return mixed


def rebuilt(function: Callable[..., Any], *args: Any) -> Any:
    """Pickles call this by name, so it must stay here."""
    module = function(*args)
    module.__class__ = converted(module.__class__)
    return module


def obstacle(kind: type) -> str | None:
    """Why our ``forward`` cannot stand in for torch's beneath this class; None if it can."""
    for own in kind.__mro__[: kind.__mro__.index(_pair(kind)[1])]:
        used = {name: set(_names_in(value)) for name, value in vars(own).items()}
        if "forward" in used and not any({"super", "forward"} <= x for x in used.values()):
            return f"{own.__name__}.forward does not call super().forward"
        if skipped := next((name for name in _SKIPPED if name in used), None):
            return f"{own.__name__} overrides {skipped}, which only torch's forward calls"
        if any(WEIGHT_LIST in names for name, names in used.items() if name != "__init__"):
            return f"{own.__name__} uses {WEIGHT_LIST}, which only torch's forward reads"
    return None


def _pair(kind: type) -> tuple[type, type]:
    """Our class and torch's, of the one of the six that ``kind`` derives from."""
    return next(pair for pair in TORCHS.items() if issubclass(kind, pair[1]))


def _names_in(value: Any) -> Iterator[str]:
    """The globals and attributes that a function names, also in functions inside it."""
    code = getattr(inspect.unwrap(value), "__code__", None) if callable(value) else value
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant)
