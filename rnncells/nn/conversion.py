"""Swaps torch's recurrent modules for ours, and back.

Both keep the same attributes, so a swap is a change of class. Whatever refers to the module or to
its parameters and hooks goes on doing so.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from rnncells.backends.int8 import Int8Weight
from rnncells.cells.wrappers import ResidualCell
from rnncells.compat.layers import list_weights, rebind_load_hooks
from rnncells.nn.cells import GRUCell, LSTMCell, RNNCell
from rnncells.nn.layers import GRU, LSTM, RNN

_Model = TypeVar("_Model", bound=Module)
_TORCHS: dict[type, type] = {
    ours: getattr(torch.nn, ours.__name__) for ours in (RNN, GRU, LSTM, RNNCell, GRUCell, LSTMCell)
}


def convert(model: _Model) -> _Model:
    """Swaps torch's ``RNN``, ``GRU``, ``LSTM`` and their three cells for those of ``rnncells.nn``.

    The model is changed in place and returned; if it is itself one of the six, a new module is.
    Parameters stay the same objects, and the training flag, hooks and parametrizations are kept,
    so an optimizer goes on working. A subclass of one of the six is left alone, with a warning.
    """
    classes = {theirs: ours for ours, theirs in _TORCHS.items()}
    chosen = [
        (name, module)
        for name, module in _instances(model, classes)
        if not isinstance(module, tuple(_TORCHS)) and _is_exact(name, module, classes)
    ]
    return _swap(model, [module for _, module in chosen], classes)


def revert(model: _Model) -> _Model:
    """The inverse of ``convert``, for tools that know only torch's classes, such as TorchScript.

    torch's layers take no ``lengths``, ``resets`` or ``mask``. Raises ``ValueError``, and changes
    nothing, if a layer is quantized, has no input size yet, or is the base of a ``ResidualCell``.
    """
    chosen = [pair for pair in _instances(model, _TORCHS) if _is_exact(*pair, _TORCHS)]
    bases = [module.base_cell for module in model.modules() if isinstance(module, ResidualCell)]
    for name, module in chosen:
        if module.input_size is None:
            raise ValueError(f"the input size of {name} is not known yet; call it or load weights")
        if any(isinstance(param, Int8Weight) for param in module.parameters()):
            raise ValueError(f"{name} is quantized; revert the model before it is")
        if module in bases:
            raise ValueError(f"{name} is the base of a ResidualCell, which takes no torch layer")
    return _swap(model, [module for _, module in chosen], _TORCHS)


def _instances(model: Module, classes: Mapping[type, type]) -> list[tuple[str, Module]]:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return [
        pair for pair in model.named_modules(prefix="model") if isinstance(pair[1], (*classes,))
    ]


def _is_exact(name: str, module: Module, classes: Mapping[type, type]) -> bool:
    kind = parametrize.type_before_parametrizations(module)
    if kind not in classes:
        warnings.warn(
            f"{name} is left alone: its class, {kind.__name__}, is a subclass that may have "
            "behavior of its own",
            stacklevel=4,
        )
    return kind in classes


def _swap(model: _Model, modules: list[Module], classes: Mapping[type, type]) -> _Model:
    for module in modules:
        if module is model:
            module = model = _twin(model)
        kind = classes[parametrize.type_before_parametrizations(module)]
        if parametrize.is_parametrized(module):  # its class was made for it, to hold properties
            kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
        module.__class__ = kind
        if isinstance(module, torch.nn.RNNBase) and not isinstance(module, tuple(_TORCHS)):
            with torch.no_grad():  # ours does not keep that list up
                list_weights(module)
    return model


def _twin(module: _Model) -> _Model:
    """A module with the same contents. The hooks' tables are shared, so their handles work."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        is_own = isinstance(value, dict | list | set) and "hooks" not in name
        vars(twin)[name] = copy.copy(value) if is_own else value
    rebind_load_hooks(twin)
    return twin
