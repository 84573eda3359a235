"""The private parts of torch's tensors: what the CPU engine reads, and what a subclass needs."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from rnncells.compat import libraries
from rnncells.compat.probes import lacks, optional


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# What Inductor's own code allocates with. It skips the dispatcher, and takes half the time.
empty_on_cpu = optional("torch._C:_dynamo.guards._empty_strided_cpu", _empty_strided)

# Zeros with no memory, which are the gradient of ``sgn``.
is_lazy_zero = optional("torch:Tensor._is_zerotensor", lambda x: False)

is_view = optional("torch:Tensor._is_view", lambda x: True)

_exchange = optional("torch:Tensor.__dlpack_c_exchange_api__")
_address = optional("torch:Tensor._cdata")

_make_wrapper = optional("torch:Tensor._make_wrapper_subclass")
no_torch_function = optional("torch._C:_disabled_torch_function_impl")


class Missing(Exception):
    """This release of torch lacks something; the message names it."""


def dlpack_exchange() -> Any:
    """The capsule through which C code reads a tensor's address, shape and strides."""
    if _exchange is None:
        raise Missing(lacks("Tensor.__dlpack_c_exchange_api__"))
    return _exchange


def c_address(name: str) -> int | None:
    if (function := libraries.c_function(name)) is None:
        raise Missing(lacks(f"C function {name}"))
    return ctypes.cast(function, ctypes.c_void_p).value


def storage_queries() -> tuple[int | None, ...]:
    """The addresses of two of torch's C functions, and where in a tensor object their argument is.

    Asking Python for each storage's size would add a tenth to a streaming step.
    """
    addresses = map(c_address, ("aoti_torch_get_storage_size", "aoti_torch_get_storage_offset"))
    probe = Tensor()
    words = list((ctypes.c_uint64 * (Tensor.__basicsize__ // 8)).from_address(id(probe)))
    if _address is None or _address.__get__(probe) not in words:
        raise Missing(lacks("Tensor._cdata"))
    return *addresses, 8 * words.index(_address.__get__(probe))


def make_wrapper(kind: type, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor of the subclass ``kind`` with no storage of its own."""
    if _make_wrapper is None or no_torch_function is None:
        name = (
            "_make_wrapper_subclass" if _make_wrapper is None else "_disabled_torch_function_impl"
        )
        raise RuntimeError(f"{lacks(name)}, which {kind.__name__} needs; upgrade rnncells")
    return _make_wrapper(kind, shape, dtype=dtype, device=device)
