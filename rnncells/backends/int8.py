"""A frozen int8 weight. The CPU engine multiplies it as it is; all else sees its float values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rnncells.compat.hooks import has_state_dict_hook
from rnncells.compat.tensors import make_wrapper, no_torch_function
from rnncells.compat.trees import tree_map_only

aten = torch.ops.aten


class Int8Weight(Tensor):
    """A matrix whose row i is ``codes[i] * scales[i]``."""

    codes: Tensor  # int8
    scales: Tensor  # float32

    @staticmethod
    def __new__(cls, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Int8Weight:
        return make_wrapper(cls, codes.shape, dtype, codes.device)

    def __init__(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
        self.codes, self.scales = codes, scales

    @classmethod
    def nearest(cls, weight: Tensor) -> Int8Weight:
        """Each row's largest magnitude becomes 127."""
        values = weight.detach().float()
        scales = values.abs().amax(1) / 127
        codes = (values / scales[:, None]).nan_to_num(0, 0, 0).round().to(torch.int8)
        return cls(codes.contiguous(), scales, weight.dtype)

    def dequantize(self) -> Tensor:
        return (self.codes * self.scales[:, None]).to(self.dtype)

    # Tensor's own versions of these would reach for a storage, which this class lacks, or would
    # write to a float copy and be lost.

    def share_memory_(self) -> Int8Weight:
        self.codes.share_memory_()
        self.scales.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError("an int8 weight's data must keep its shape, dtype and device")
        new = values if isinstance(values, Int8Weight) else Int8Weight.nearest(values)
        self.codes, self.scales = new.codes, new.scales

    def __setitem__(self, index: Any, values: Any) -> None:
        raise RuntimeError("an int8 weight is frozen, so it cannot be assigned to")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight({self.dequantize()})"

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, x = kwargs or {}, args[0]
        if func in (aten.detach.default, aten.alias.default, aten.clone.default):
            return cls(func(x.codes), func(x.scales), x.dtype)
        if func is aten.empty_like.default and kwargs.get("dtype") in (None, x.dtype):
            return cls(
                *(func(part, device=kwargs.get("device")) for part in (x.codes, x.scales)),
                dtype=x.dtype,
            )  # type: ignore[misc]
        if func is aten._to_copy.default and (kwargs.get("dtype") or x.dtype).is_floating_point:
            parts = (part.to(kwargs.get("device"), copy=True) for part in (x.codes, x.scales))
            return cls(*parts, dtype=kwargs.get("dtype") or x.dtype)  # type: ignore[misc]
        if func is aten.slice.Tensor and (args[1:2] or (0,))[0] == 0:
            return cls(func(x.codes, *args[1:]), func(x.scales, *args[1:]), x.dtype)
        if func.overloadpacket.__name__.endswith("_") and isinstance(x, cls):  # it works in place
            if func is not aten.copy_.default:
                raise RuntimeError(f"an int8 weight is frozen, so {func} cannot change it")
            new = args[1] if isinstance(args[1], cls) else cls.nearest(args[1].expand(x.shape))
            x.codes.copy_(new.codes)
            x.scales.copy_(new.scales)
            return x
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], dtype: Any, *_: Any) -> Int8Weight:
        return Int8Weight(parts["codes"], parts["scales"], dtype)


def refuse_int8_in_trace(tensors: Iterable[Tensor]) -> None:
    """``torch.jit.save`` would crash the process on a tensor that has no storage."""
    if Int8Weight in map(type, tensors):
        raise RuntimeError(
            "torch.jit.trace cannot hold int8 weights; trace the float model, or use torch.export"
        )


_CODES, _SCALES = "_int8", "_scale"  # what a state dict adds to a weight's name


def store_as_plain_tensors(module: torch.nn.Module) -> None:
    """Makes the module's state dict hold codes and scales, so that any format can store them."""
    if _int8_names(module) and not has_state_dict_hook(module, _split):  # a second does no harm
        module.register_state_dict_post_hook(_split)
        module.register_load_state_dict_pre_hook(_join)


def _int8_names(module: torch.nn.Module) -> list[str]:
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    return [name for name, p in own if isinstance(p, Int8Weight)]


def _split(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name in _int8_names(module):
        if isinstance(state.get(prefix + name), Int8Weight):
            weight = state.pop(prefix + name)
            state[prefix + name + _CODES], state[prefix + name + _SCALES] = (
                weight.codes,
                weight.scales,
            )


def _join(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in _int8_names(module):
        key = prefix + name
        if key + _CODES in state and key + _SCALES in state:
            codes, scales = state.pop(key + _CODES), state.pop(key + _SCALES)
            weight = getattr(module, name)
            if (codes.dtype, codes.shape, scales.shape) != (
                torch.int8,
                weight.shape,
                weight.shape[:1],
            ):
                raise RuntimeError(
                    f"{key} must be int8 of shape {tuple(weight.shape)} with a scale per row, got "
                    f"{codes.dtype} of shape {tuple(codes.shape)} and scales {tuple(scales.shape)}"
                )
            state[key] = Int8Weight(codes, scales.float(), weight.dtype)
        elif (
            isinstance(given := state.get(key), Tensor)
            and given.shape == getattr(module, name).shape
        ):
            state[key] = given if isinstance(given, Int8Weight) else Int8Weight.nearest(given)
