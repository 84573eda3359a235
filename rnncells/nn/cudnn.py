"""When a layer goes to cuDNN, by torch's own operation, though a kernel of ours could run it.

``"auto"`` must not be slower than torch. So it comes here wherever cuDNN can run the call, until
``gpu/regimes.py`` says that one of our kernels has won there on a real card.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnncells.backends.gpu import regimes
from rnncells.compat.modes import is_observed
from rnncells.nn.config import Config, config_of
from rnncells.runtime import routing
from rnncells.runtime.dtypes import result_dtype

DEVICE_TYPES = ("cuda",)
UNBEATEN = "no kernel of rnncells has been measured to beat cuDNN at this size"


class Route(NamedTuple):
    taken: bool
    reason: str


def route(layer: torch.nn.RNNBase, input: Any, lengths: Any = None, resets: Any = None) -> Route:
    """Whether this call of the layer goes to cuDNN, and why."""
    x = input.data if isinstance(input, PackedSequence) else input
    if reason := _obstacle(x, lengths is not None or resets is not None):
        return Route(False, reason)
    precision = regimes.precision_of(result_dtype(x))
    best = regimes.for_auto(_footprint(config_of(layer)), precision)
    if precision in best.won:
        return Route(False, f"the {best.name} {best.backend} kernel has beaten cuDNN at this size")
    return Route(True, UNBEATEN)


def _obstacle(x: Tensor, is_masked: bool) -> str | None:
    if x.device.type not in DEVICE_TYPES:
        return "the input is not on a CUDA device"
    if routing.setting.name != "auto":
        return f"the {routing.setting.name} back end was asked for"
    if is_masked:
        return "cuDNN takes neither lengths nor resets"
    if is_observed():
        return "the call is being compiled or traced"
    if x.dtype not in routing.FLOATS or x.numel() == 0:
        return f"cuDNN does not take a {x.dtype} input of shape {tuple(x.shape)}"
    if not torch.backends.cudnn.enabled:
        return "cuDNN is turned off"
    return routing.transform_in_use()


@functools.cache
def _footprint(config: Config) -> regimes.Footprint:
    hidden, width = config.hidden_size, config.state_widths()[0]
    gates = config.weight_shapes(0)[1][0] // hidden
    blocks = [(hidden, width)] * (gates + bool(config.proj_size))
    return regimes.footprint((hidden, width), blocks)
