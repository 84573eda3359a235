"""The private parts of autograd: running it inside an operator, and what a backward pass needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.graph import Node

from rnncells.compat.probes import optional

_exclude = optional("torch._C:_SetExcludeDispatchKeyGuard")
_AUTOGRAD = optional("torch._C:DispatchKey.AutogradFunctionality")
_VIEWS = optional("torch._C:DispatchKey.ADInplaceOrView")
_will_run = optional("torch._C:_will_engine_execute_node", lambda node: True)
_engine = optional("torch.autograd:Variable._execution_engine")

# A number that no other backward pass has, or -1 outside of one.
running_pass = optional("torch._C:_current_graph_task_id")
# Whether the running backward pass has retain_graph.
keeps_graph = optional("torch._C:_autograd._get_current_graph_task_keep_graph", lambda: True)

CAN_RESUME_AUTOGRAD = all(found is not None for found in (_exclude, _AUTOGRAD, _VIEWS))
CAN_TELL_PASSES = running_pass is not None and hasattr(_engine, "queue_callback")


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
    return running_pass is None or running_pass() != -1


def keep_during_pass(value: object) -> None:
    """Keeps it alive until the running backward pass ends or fails; only if ``CAN_TELL_PASSES``."""
    _engine.queue_callback(lambda: value)


def run_when_ready(node: Node) -> None:
    """Puts the node before others that are ready, as torch does with those that set ``.grad``.

    Autograd runs older nodes last, and FSDP's hooks count on a module's gradients being done when
    those of its inputs are.
    """
    if hasattr(node, "_set_sequence_nr"):
        node._set_sequence_nr(2**64 - 1)


def direct(function: Any) -> Callable[..., Any]:
    """A Function's ``apply`` without torch's Python layers, which are a fifth of a small step.

    It is for a class with just ``forward`` and ``backward``, when no transform is active.
    """
    if hasattr(function, "_backward_cls"):
        function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply
