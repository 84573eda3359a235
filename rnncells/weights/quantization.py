"""``quantize``: int8 weights for inference."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from rnncells import nn
from rnncells.backends.int8 import Int8Weight, store_as_plain_tensors
from rnncells.cells.dense import DenseCell
from rnncells.nn.config import config_of
from rnncells.nn.layers import Layer

Model = TypeVar("Model", bound=torch.nn.Module)


def quantize(model: Model) -> Model:
    """Gives the model's layers and dense cells int8 weights, in place, and returns the model.

    Each row of a weight gets one scale. On the CPU, each row of what it multiplies is rounded to
    int8 as the model runs; states, biases and gates stay float. The modules' parameters are
    frozen. The state dict holds ``<name>_int8`` and ``<name>_scale`` for each weight, and loads
    into a model that has been quantized; so does a float one.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found = {path: (m, names) for path, m in model.named_modules() if (names := _weight_names(m))}
    if not found:
        raise ValueError("model has no layer or dense cell of rnncells; convert(model) it first")
    new: dict[Tensor, Parameter] = {}  # a weight that is shared stays so
    for path, (module, names) in found.items():
        for name in names:
            weight = _plain_weight(module, name, f"{path}.{name}".lstrip("."))
            if not isinstance(weight, Int8Weight):
                new[weight] = Parameter(Int8Weight.nearest(weight), requires_grad=False)
    for module, names in found.values():
        for name in names:
            weight = getattr(module, name)
            setattr(module, name, new.get(weight, weight))
        store_as_plain_tensors(module)
        for param in module.parameters(recurse=False):
            param.requires_grad_(False)
    return model


def _weight_names(module: torch.nn.Module) -> list[str]:
    if isinstance(module, Layer):
        return [name for name in config_of(module).all_names() if name.startswith("weight")]
    if isinstance(module, DenseCell):
        return [
            name for name in ("i2h_weight", "h2h_weight", "h2r_weight") if name in module._names
        ]
    if isinstance(module, nn.RNNCell | nn.GRUCell | nn.LSTMCell):
        return ["weight_ih", "weight_hh"]
    return []


def _plain_weight(module: torch.nn.Module, name: str, path: str) -> Tensor:
    weight = dict(module.named_parameters(recurse=False, remove_duplicate=False)).get(name)
    if weight is None:
        raise ValueError(f"{path} is computed; remove its pruning or parametrization first")
    if is_lazy(weight):
        raise ValueError(f"{path} has no size yet; call the model or load its weights first")
    if not weight.is_floating_point():
        raise ValueError(f"{path} must be floating-point, got {weight.dtype}")
    return weight
