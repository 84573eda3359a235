"""What is in force in this thread: autocast, transforms, tracers and dispatch modes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from rnncells.compat.probes import optional, required

# A quick test before the public one, which has to be asked for each kind of device.
is_any_autocast_enabled = optional("torch._C:_is_any_autocast_enabled", lambda: True)

# If one of these two is missing, the safe answer is yes: then only plain operations run.
is_transform_active = required("torch._C:_are_functorch_transforms_active", lambda: True)
is_batched_gradient = required("torch._C:_functorch.is_legacy_batchedtensor", lambda x: True)

# Without it, the loops have no name in a profile.
is_profiling = optional("torch._C:_autograd._profiler_enabled", lambda: False)

is_jit_tracing = required("torch._C:_is_tracing", lambda: False)
count_dispatch_modes = required("torch._C:_len_torch_dispatch_stack", lambda: 0)


def is_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_eager() -> bool:
    """``not (is_observed() or transform_in_use())``, in one call since every loop asks."""
    return not (
        is_dynamo_compiling()
        or count_dispatch_modes()
        or is_jit_tracing()
        or is_transform_active()
        or getattr(forward_ad, "_current_level", 0) >= 0
    )


required("torch.autograd.forward_ad:_current_level")


def is_observed() -> bool:
    """Whether a compiler, a tracer or a dispatch mode is watching this thread's operations.

    ``torch.compiler.is_compiling`` would also be true while another thread compiles.
    """
    return is_dynamo_compiling() or count_dispatch_modes() > 0 or is_jit_tracing()


def has_values(x: Tensor) -> bool:
    """Whether Python may read the tensor: it is not being traced, and ``vmap`` hides no axis."""
    return not is_observed() and type(x) is Tensor and torch.func.debug_unwrap(x).dim() == x.dim()


def transform_in_use() -> str | None:
    """Names an active transform that has to see every operation of every step."""
    if is_transform_active():
        return "a torch.func transform is active"
    if is_forward_mode():
        return "forward-mode differentiation is active"
    return None
