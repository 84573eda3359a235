"""The private parts of torch's modules that converting one touches."""

from __future__ import annotations

import weakref

import torch

from rnncells.compat.probes import optional

# torch's layer reads a list of its weights, and this builds it anew.
list_weights = optional("torch.nn:RNNBase._init_flat_weights", lambda layer: None)


def rebind_load_hooks(module: torch.nn.Module) -> None:
    """Makes the hooks that a module took over from another pass this one to their functions."""
    for hook in getattr(module, "_load_state_dict_pre_hooks", {}).values():
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(module)
