"""What the six drop-in modules do for tools that were written for torch's classes."""

from __future__ import annotations

import warnings
from types import ModuleType
from typing import Any

import torch

from rnncells.backends.int8 import Int8Weight, refuse_int8_in_trace
from rnncells.compat import tracers


class DropIn(torch.nn.Module):
    """The first base of the layers and cells of ``rnncells.nn``."""

    def __repr__(self) -> str:
        return super().__repr__().replace("(", "[rnncells](", 1)

    def __setattr__(self, name: str, value: Any) -> None:
        """torch's quantizers set ``qconfig`` on every module, and then swap only exact classes."""
        if name == "qconfig" and not any(type(p) is Int8Weight for p in self.parameters()):
            warnings.warn(
                f"torch's quantizer passes over rnncells's {type(self).__name__}. To quantize it, "
                "first call rnncells.quantize(model), or rnncells.revert(model) for torch's way",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> Any:
        """It raises, since TorchScript would put a returned module into the user's own model."""
        raise RuntimeError(
            f"torch.jit.script cannot compile rnncells's {type(self).__name__}; "
            "call rnncells.revert(model) first"
        )


def register_with_opacus(classes: dict[type, type], validators: ModuleType) -> None:
    """Opacus refuses or replaces a module by its exact class. ``classes`` maps ours to torch's."""
    for table in (validators.ModuleValidator.VALIDATORS, validators.ModuleValidator.FIXERS):
        table.update({ours: table[theirs] for ours, theirs in classes.items() if theirs in table})


tracers.prepare_for_jit_trace(DropIn, lambda module: refuse_int8_in_trace(module.parameters()))
