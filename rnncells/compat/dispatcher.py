"""Autograd inside an operator, where torch's dispatcher has shut it out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from rnncells.compat.probes import optional

_exclude = optional("torch._C:_SetExcludeDispatchKeyGuard")
_AUTOGRAD = optional("torch._C:DispatchKey.AutogradFunctionality")
_VIEWS = optional("torch._C:DispatchKey.ADInplaceOrView")

CAN_RESUME_AUTOGRAD = all(found is not None for found in (_exclude, _AUTOGRAD, _VIEWS))


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Only if ``CAN_RESUME_AUTOGRAD``."""
    with _exclude(_AUTOGRAD, False), _exclude(_VIEWS, False), torch.enable_grad():
        yield
