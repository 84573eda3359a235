"""Swaps torch's recurrent modules for ours, and back.

Both keep the same attributes, so a swap is a change of class. Whatever refers to the module or to
its parameters and hooks goes on doing so.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, overload

import torch
from torch.export import ExportedProgram
from torch.nn import Module
from torch.nn.utils import parametrize

from rnncells.backends.int8 import Int8Weight
from rnncells.cells.wrappers import ResidualCell
from rnncells.compat.imports import after_import
from rnncells.compat.layers import list_weights, rebind_load_hooks
from rnncells.nn import programs, subclasses
from rnncells.nn.dropin import DropIn, register_with_opacus
from rnncells.nn.subclasses import TORCHS

_Model = TypeVar("_Model", bound=Module)
_class_of = parametrize.type_before_parametrizations

_REPLACED = (
    "its forward was replaced on the instance, as accelerate's hooks do, and keeps calling the old "
    "one; {} before that"
)


def convert(model: _Model) -> _Model:
    """Swaps torch's ``RNN``, ``GRU``, ``LSTM`` and their three cells for those of ``rnncells.nn``.

    The model is changed in place and returned; if it is itself one of the six, a new module is.
    Parameters stay the same objects, and the training flag, hooks and parametrizations are kept,
    so an optimizer goes on working. A subclass keeps its methods, and reaches our kernels through
    ``super().forward``. What cannot be sped up is left alone, with a warning that says why.
    """
    chosen = []
    for name, module in _candidates(_checked(model)):
        if why := _why_not_converted(module):
            warnings.warn(f"{name} is left alone: {why}", stacklevel=2)
        else:
            chosen.append((module, subclasses.converted(_class_of(module))))
    return _swap(model, chosen)


@overload
def revert(model: _Model) -> _Model: ...
@overload
def revert(model: ExportedProgram) -> ExportedProgram: ...
def revert(model: Any) -> Any:
    """The inverse of ``convert``, for tools that know only torch's classes, such as TorchScript.

    torch's layers take no masks. Raises ``ValueError``, and changes nothing, if a layer is
    quantized, has no input size yet, or is the base of a ``ResidualCell``.

    Given a ``torch.export.ExportedProgram``, it returns a new one that holds only torch's
    operators, also for masks and your own cells, and that loads where rnncells is not installed.
    """
    if isinstance(model, ExportedProgram):
        return programs.reverted(model)
    chosen = []
    for name, module in _checked(model).named_modules(prefix="model"):
        if not isinstance(module, DropIn):
            continue
        if why := _why_not_reverted(module):
            warnings.warn(f"{name} is left alone: {why}", stacklevel=2)
        else:
            _check_revertible(name, module, model)
            chosen.append((module, subclasses.originals[_class_of(module)]))
    return _swap(model, chosen)


def _checked(model: Any) -> Module:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return model


def _candidates(model: Module) -> Iterator[tuple[str, Module]]:
    """The recurrent modules that are not ours, with those that another tool has swallowed."""
    swallowed: tuple[str, ...] = ()
    for name, module in model.named_modules(prefix="model"):
        if name.startswith(swallowed):
            continue
        # Freezing leaves a TorchScript model no parameters by which to tell what it holds.
        is_opaque = _is_scripted(module) and (module is model or _has_hidden_weight(module))
        if is_opaque or _is_quantized_by_torch(module):
            swallowed += (f"{name}.",)
            yield name, module
        elif issubclass(type(module), tuple(TORCHS.values())) and not isinstance(module, DropIn):
            yield name, module


def _is_scripted(module: Module) -> bool:
    return any(kind.__name__ == "ScriptModule" for kind in type(module).__mro__)


def _has_hidden_weight(module: Module) -> bool:
    return hasattr(module, "weight_hh_l0") or hasattr(module, "weight_hh")


def _is_quantized_by_torch(module: Module) -> bool:
    kind, names = type(module), [kind.__name__ for kind in TORCHS]
    return kind.__module__.startswith("torch.ao.") and kind.__name__ in names


def _why_not_converted(module: Module) -> str | None:
    if _is_scripted(module):
        return "it is a TorchScript module, whose code is compiled; convert the original model"
    if _is_quantized_by_torch(module):
        return "torch's quantizer made it; convert the float model, and call rnncells.quantize"
    if "forward" in vars(module):
        return _REPLACED.format("convert")
    return subclasses.obstacle(_class_of(module))


def _why_not_reverted(module: Module) -> str | None:
    if _class_of(module) not in subclasses.originals:
        return f"its class, {type(module).__name__}, is written as a subclass of rnncells's"
    return _REPLACED.format("revert") if "forward" in vars(module) else None


def _check_revertible(name: str, module: Module, model: Module) -> None:
    if module.input_size is None:
        raise ValueError(f"the input size of {name} is not known yet; call it or load weights")
    if any(isinstance(param, Int8Weight) for param in module.parameters()):
        raise ValueError(f"{name} is quantized; revert the model before it is")
    if any(isinstance(m, ResidualCell) and m.base_cell is module for m in model.modules()):
        raise ValueError(f"{name} is the base of a ResidualCell, which takes no torch layer")


def _swap(model: _Model, chosen: Sequence[tuple[Module, type]]) -> _Model:
    for module, kind in chosen:
        # A subclass gets no twin, since its hooks and bound methods would refer to the original.
        if module is model and (kind in TORCHS or kind in TORCHS.values()):
            module = model = _twin(model)
        if parametrize.is_parametrized(module):  # its class was made for it, to hold properties
            kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
        module.__class__ = kind
        if isinstance(module, torch.nn.RNNBase) and not isinstance(module, DropIn):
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


after_import("opacus.validators", functools.partial(register_with_opacus, TORCHS))
