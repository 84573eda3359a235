"""Small inverses and solves, as eliminations that are written out column by column."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnncells.compiler.ir.checks import BadArgument
from rnncells.compiler.tracing.selections import positions, require

_LARGEST = 32  # each column adds some thirty nodes to the graph


def _solved(a: Tensor, b: Tensor) -> Tensor:
    """``a ** -1 @ b``, by Gauss-Jordan elimination with the largest pivot of each column."""
    size, rows = a.shape[-1], positions(a, -2)
    if size > _LARGEST or a.is_complex():
        raise NotImplementedError(f"only real matrices of up to {_LARGEST} rows are fused")
    leading = torch.broadcast_tensors(a[..., 0, 0], b[..., 0, 0])[0].shape
    table = torch.cat([x.expand(*leading, *x.shape[-2:]) for x in (a, b)], -1)
    for i in range(size):  # a finished column is dropped
        own = pivot = table[..., i : i + 1, :]
        if i + 1 < size:
            is_pivot = rows == torch.where(rows < i, -1, table[..., :1].abs()).argmax(-2, True)
            pivot = torch.where(is_pivot, table, 0).sum(-2, True)
            table = torch.where(is_pivot, own, table)
        scaled = pivot[..., 1:] / require(pivot[..., :1], pivot[..., :1] != 0, BadArgument)
        table = torch.where(rows == i, scaled, table[..., 1:] - table[..., :1] * scaled)
    return table


def _no_errors(a: Tensor) -> Tensor:
    """LAPACK's ``info``. A singular matrix fails a check instead."""
    return torch.zeros(a.shape[:-2], dtype=torch.int32)


def _inverse(a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return _solved(a, (positions(a, -1) == positions(a, -2)).to(a.dtype)), _no_errors(a)


def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    if b.dim() == 1 or b.shape == a.shape[:-1]:
        x = _solved(a, b[..., None])[..., 0]
    else:
        x = _solved(a, b) if left else _solved(a.mT, b.mT).mT
    return x, torch.empty(0), torch.empty(0), _no_errors(a)


LINEAR_ALGEBRA: dict[str, Callable[..., Any]] = {
    "linalg_inv_ex": _inverse,
    "_linalg_solve_ex": _solve,
    "_linalg_check_errors": lambda *args, **options: None,
}
