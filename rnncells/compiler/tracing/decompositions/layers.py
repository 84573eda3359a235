"""The operations behind ``torch.nn``'s normalization, attention and loss layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rnncells.compiler.tracing.decompositions.common import (
    Axes,
    Rules,
    along,
    count_of,
    positions,
)
from rnncells.compiler.tracing.decompositions.reductions import safe_softmax, softmax

_NONE, _MEAN, _SUM = range(3)  # torch's numbers for a loss's reduction


def _standardize(x: Tensor, axes: Axes, eps: float) -> Tensor:
    """Sums the mean's rounding error along with the squares, which saves a third round of sums."""
    count = count_of(x, axes)
    offsets = x - x.sum(axes, True) * (1 / count)
    left, squares = offsets.sum(axes, True).detach(), offsets.square().sum(axes, True)
    error = left / count
    excess = (left * error).minimum(x.new_full((), 1e38))  # capped, or inf - inf would be NaN
    return (offsets - error) * ((squares - excess).abs() * (1 / count) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.view(*shape)
    return x if bias is None else x + bias.view(*shape)


def _channels(x: Tensor) -> list[int]:
    return [-1] + [1] * (x.dim() - 2)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Tensor:
    return _affine(_standardize(x, list(range(-len(shape), 0)), eps), weight, bias, shape)


def _group_norm(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, size: int, groups: int, eps: float
) -> Tensor:
    standard = _standardize(x.reshape(batch, groups, -1), [-1], eps).view(x.shape)
    return _affine(standard, weight, bias, _channels(x))


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, _: float, eps: float
) -> Tensor:
    if not training:
        standard = (x - along(mean, x, 1)) * (along(var, x, 1) + eps).rsqrt()
    elif mean is None:
        standard = _standardize(x, [0, *range(2, x.dim())], eps)
    else:
        raise NotImplementedError("updates its running statistics")
    return _affine(standard, weight, bias, _channels(x))


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


def _trilinear(x: Tensor, weight: Tensor, y: Tensor, *axes: list[int] | int) -> Tensor:
    """What ``nn.Bilinear`` calls; ``axes`` say how the three are multiplied and summed."""
    if list(axes[:4]) != [[1, 3], [0], [1, 2], [2, 3]]:
        raise NotImplementedError("is not a bilinear layer")
    return (torch.einsum("bi,oij->boj", x, weight) * y[:, None]).sum(-1)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Each tensor is ``(B, heads, length, size)``. torch calls this only without dropout."""
    groups = key.shape[1], query.shape[1] // key.shape[1]  # several heads may share their keys
    scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = (scaled.unflatten(1, groups) @ key[:, :, None].mT).flatten(1, 2)
    if is_causal:
        scores = scores.masked_fill(positions(scores, -1) > positions(scores, -2), -math.inf)
    weights = safe_softmax(scores if attn_mask is None else scores + attn_mask, -1)
    return (weights.unflatten(1, groups) @ value[:, :, None]).flatten(1, 2)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    size: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """What ``nn.MultiheadAttention`` calls for self-attention in inference."""
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q * (size // heads) ** -0.5 @ k.mT
    if mask is not None:  # type 1 marks each row's padding
        is_hidden = (mask[:, None, None] if mask_type == 1 else mask).bool()
        scores = scores.masked_fill(is_hidden, -math.inf)
    weights = softmax(scores, -1)
    output = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return output, None
    return output, weights.sum(1) / heads if average_weights else weights


def _encoder_layer(x: Tensor, *args: Any) -> Tensor:
    """What ``nn.TransformerEncoderLayer`` calls in inference."""
    attention, (is_gelu, norms_first, eps) = args[:6], args[6:9]
    first_norm, second_norm, widening, narrowing = (args[i : i + 2] for i in range(9, 17, 2))
    mask, mask_type = (*args[17:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        return _multi_head_attention(y, y, y, *attention, mask, False, mask_type=mask_type)[0]  # type: ignore[call-arg, misc]

    def feed_forward(y: Tensor) -> Tensor:
        return F.linear((F.gelu if is_gelu else F.relu)(F.linear(y, *widening)), *narrowing)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norms_first:
            x = x + block(_layer_norm(x, x.shape[-1:], weight, bias, eps))
        else:
            x = _layer_norm(x + block(x), x.shape[-1:], weight, bias, eps)
    return x


def _reduced(loss: Tensor, reduction: int) -> Tensor:
    return loss if reduction == _NONE else loss.mean() if reduction == _MEAN else loss.sum()


def _huber_loss(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1) -> Tensor:
    gap = (x - target).abs()
    return _reduced(torch.where(gap < delta, gap * gap / 2, (gap - delta / 2) * delta), reduction)


def _smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1) -> Tensor:
    if beta == 0:
        return _reduced((x - target).abs(), reduction)
    return _huber_loss(x, target, reduction, beta) / beta


def _logits_loss(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> Tensor:
    """``binary_cross_entropy_with_logits``."""
    log_chance = F.logsigmoid(x)
    if pos_weight is not None:
        log_chance = log_chance * ((pos_weight - 1) * target + 1)
    loss = (1 - target) * x - log_chance
    return _reduced(loss if weight is None else loss * weight, reduction)


def _nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Tensor:
    is_ignored = target == ignored
    target = target.masked_fill(is_ignored, 0)
    shares = x.new_ones(()) if weight is None else weight[target]
    loss = torch.where(is_ignored, 0, -shares * x.gather(-1, target[..., None])[..., 0])
    if reduction == _MEAN:
        return loss.sum() / torch.where(is_ignored, 0, shares).sum()
    return _reduced(loss, reduction)


RULES: Rules = {
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "glu": _glu,
    "_trilinear": _trilinear,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "mse_loss": lambda x, target, reduction=_MEAN: _reduced((x - target).square(), reduction),
    "huber_loss": _huber_loss,
    "smooth_l1_loss": _smooth_l1_loss,
    "binary_cross_entropy_with_logits": _logits_loss,
    "nll_loss_forward": _nll_loss,
}
