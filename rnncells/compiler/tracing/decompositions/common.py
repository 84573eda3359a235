"""What the decompositions share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rnncells.compat.trees import tree_map
from rnncells.compiler.ir.checks import ERRORS
from rnncells.compiler.tracing.primitives import own

Axes = list[int] | None  # None, or none at all, means every axis
Rules = dict[str, Callable[..., Any]]


def require(x: Tensor, ok: Tensor, error: type) -> Tensor:
    """``x``. Where ``ok``, which is broadcast to it, is false, the loop raises."""
    return own.check(x, ok, ERRORS.index(error))


def with_gradient_of(surrogate: Tensor, value: Tensor) -> Tensor:
    """``value``, whose gradient goes to ``surrogate``. Inference never computes the surrogate."""
    return own.redirect(value, surrogate) if value.is_floating_point() else value


def along(vector: Tensor, x: Tensor, dim: int) -> Tensor:
    """The vector, shaped to broadcast along this axis of ``x``."""
    later_axes = x.dim() - 1 - dim % x.dim()
    return vector.reshape([-1] + [1] * later_axes)


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index along the axis, ready to broadcast."""
    return along(own.count(x.shape[dim]), x, dim)


def axes_of(x: Tensor, dim: Axes) -> list[int]:
    return [axis % x.dim() for axis in dim or range(x.dim())] if x.dim() else []


def count_of(x: Tensor, dim: Axes) -> int:
    """How many elements a reduction over these axes takes for each result."""
    return math.prod(x.shape[axis] for axis in axes_of(x, dim))


def kept(x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    """The result of a reduction that kept its axes, without them unless ``keepdim``."""
    return x if keepdim else x.squeeze(axes_of(x, dim))


def for_any_rank(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a rule that works along an axis take a tensor with none, as torch does."""

    def extended(x: Tensor, *args: Any, **options: Any) -> Any:
        if x.dim():
            return rule(x, *args, **options)
        return tree_map(lambda y: y.reshape(()), rule(x[None], *args, **options))

    return extended
