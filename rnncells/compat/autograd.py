"""The private parts of autograd: running it inside an operator, and what a backward pass needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch.autograd.graph import Node

from rnncells.compat.probes import optional

_exclude = optional("torch._C:_SetExcludeDispatchKeyGuard")
_AUTOGRAD = optional("torch._C:DispatchKey.AutogradFunctionality")
_VIEWS = optional("torch._C:DispatchKey.ADInplaceOrView")
_will_run = optional("torch._C:_will_engine_execute_node", lambda node: True)
_running_pass = optional("torch._C:_current_graph_task_id", lambda: 0)

CAN_RESUME_AUTOGRAD = all(found is not None for found in (_exclude, _AUTOGRAD, _VIEWS))


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Undoes the dispatcher's shutting out of autograd; only if ``CAN_RESUME_AUTOGRAD``."""
    with _exclude(_AUTOGRAD, False), _exclude(_VIEWS, False), torch.enable_grad():
        yield


def is_awaited(node: Node | None) -> bool:
    """Whether the running backward pass has any use for the gradient that goes to this node."""
    try:
        return _will_run(node)
    except RuntimeError:  # as it does for a leaf whose gradient torch.autograd.grad is to return
        return True


def is_in_backward_pass() -> bool:
    """True also if that cannot be told."""
    return bool(_running_pass() != -1)
