"""Remembers which calls of a layer ``routing.decide`` has sent to the floor.

Deciding again would add a tenth to a short call, and the floor must cost no more than torch's own
layer does. The floor is always right, so an outdated answer costs only speed.
"""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor, are_deterministic_algorithms_enabled, is_grad_enabled

from rnncells.backends.walk import Walk
from rnncells.compat import checkpoints, flags
from rnncells.compat.dispatch import is_in_custom_function
from rnncells.compat.modes import is_eager
from rnncells.compiler.ir.graph import CACHE_SIZE
from rnncells.runtime.admission import card
from rnncells.runtime.dtypes import autocast_dtype
from rnncells.runtime.setting import setting

known: set[Hashable] = set()


def key_of(options: Hashable, x: Tensor, weight: Tensor, walk: Walk) -> Hashable:
    """Equal for calls that get one route; None for a call that has to ask, as in a checkpoint."""
    if not is_eager() or setting.name != "auto" or setting.log is not None:
        return None
    if checkpoints.innermost() is not None:
        return None
    layout = x.shape, x.dtype, x.device, walk.batch, walk.lengths is None
    autocast = autocast_dtype(x)
    gradients = is_grad_enabled() and (x.requires_grad, weight.requires_grad)
    return options, layout, gradients, autocast, card.holds(x) and _what_changes_a_verdict(walk)


def _what_changes_a_verdict(walk: Walk) -> Hashable:
    modes = flags.stamp(), is_in_custom_function(), are_deterministic_algorithms_enabled()
    return modes, walk.steps, walk.lengths is not None and walk.lengths.is_cpu


def remember(key: Hashable, x: Tensor) -> None:
    """A call that a CUDA graph captures may have got the floor only for that reason."""
    if key is not None and not (card.holds(x) and card.is_capturing()):
        if len(known) >= CACHE_SIZE:
            known.clear()
        known.add(key)
