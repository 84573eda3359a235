"""What an export can save, and the real parameters behind its fake tensors if it is not strict."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rnncells.compat.probes import optional

# Without it, or a name that is read below, no parameter is found.
on_real_tensors = optional("torch.utils._python_dispatch:_disable_current_modes")

SAVES_VMAP = torch.__version__ >= "2.13"  # in 2.11, ``torch.export.save`` raises at a call of it


def parameter_behind(x: Any) -> Tensor | None:
    """None for an input or a result, and for a parameter that the export has used already.

    Any such use may have changed it in place.
    """
    try:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

        mode: Any = get_proxy_mode()
        traced: Any = get_proxy_slot(x, mode.tracer, None)
        inputs = x.fake_mode.shape_env.tracked_fakes or ()
        if traced.proxy.node.users or any(input.fake is x for input in inputs):
            return None
        made = x.fake_mode.fake_tensor_converter.meta_converter
        numbers = made.describer.lookup_tensor.items()
        real = next((real for real, n in numbers if made.tensor_memo.get(n) is x), None)
    except (ImportError, AttributeError):
        return None
    is_parameter = type(real) is torch.nn.Parameter and not real.is_meta
    return real if is_parameter and on_real_tensors else None
