"""Products, and small solves and factors as eliminations that are written out column by column."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rnncells.compiler.ir.checks import BadArgument
from rnncells.compiler.tracing.decompositions.common import (
    Rules,
    positions,
    require,
    with_gradient_of,
)

_LARGEST = 32  # each column adds some thirty nodes to the graph
_TAYLOR_TERMS = 14  # enough for float64, at a norm of 1/2
_MOST_SQUARINGS = 12


def _add_product(a: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = x @ y if alpha == 1 else x @ y * alpha
    return product if beta == 0 else torch.add(product, a, alpha=beta)


def _add_outer(a: Tensor, x: Tensor, y: Tensor, **factors: float) -> Tensor:
    return _add_product(a, x[:, None], y[None], **factors)


def _cross(x: Tensor, y: Tensor, dim: int = -1) -> Tensor:
    (x0, x1, x2), (y0, y1, y2) = x.unbind(dim), y.unbind(dim)
    return torch.stack([x1 * y2 - x2 * y1, x2 * y0 - x0 * y2, x0 * y1 - x1 * y0], dim)


def _size(a: Tensor) -> int:
    if a.shape[-1] > _LARGEST or a.is_complex():
        raise NotImplementedError(f"only real matrices of up to {_LARGEST} rows are fused")
    return a.shape[-1]


def _identity(a: Tensor) -> Tensor:
    return (positions(a, -1) == positions(a, -2)).to(a.dtype)


def _no_errors(a: Tensor) -> Tensor:
    """LAPACK's ``info``. A matrix that has no such factors fails a check instead."""
    return torch.zeros(a.shape[:-2], dtype=torch.int32)


def _eliminate(a: Tensor, b: Tensor, swaps_rows: bool) -> tuple[Tensor, Tensor]:
    """``a ** -1 @ b`` by Gauss-Jordan elimination, and numbers whose product is ``det(a)``."""
    size, rows, factors = _size(a), positions(a, -2), []
    leading = torch.broadcast_tensors(a[..., 0, 0], b[..., 0, 0])[0].shape
    table = torch.cat([x.expand(*leading, *x.shape[-2:]) for x in (a, b)], -1)
    for i in range(size):  # a finished column is dropped, so column i is the table's first
        pivot_row, sign = table[..., i : i + 1, :], None
        if swaps_rows and i + 1 < size:
            best = torch.where(rows < i, -1, table[..., :1].abs()).argmax(-2, True)
            displaced, is_best = pivot_row, rows == best
            pivot_row, sign = table.where(is_best, 0).sum(-2, True), torch.where(best == i, 1, -1)
            table = torch.where(is_best, displaced, table)
        pivot = require(pivot_row[..., :1], pivot_row[..., :1] != 0, BadArgument)
        factors.append(pivot if sign is None else pivot * sign)
        scaled = pivot_row[..., 1:] / pivot
        table = torch.where(rows == i, scaled, table[..., 1:] - table[..., :1] * scaled)
    return table, torch.cat(factors, -1).squeeze(-2)


def _solved(a: Tensor, b: Tensor, left: bool = True, swaps_rows: bool = True) -> Tensor:
    """The x of ``a @ x = b``, or else of ``x @ a = b``."""
    return _eliminate(a, b, swaps_rows)[0] if left else _eliminate(a.mT, b.mT, swaps_rows)[0].mT


def _inverse(a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return _solved(a, _identity(a)), _no_errors(a)


def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    x = _solved(a, b[..., None], left)[..., 0] if is_vector else _solved(a, b, left)
    return x, torch.empty(0), torch.empty(0), _no_errors(a)


def _solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a = a.triu(int(unitriangular)) if upper else a.tril(-int(unitriangular))
    return _solved(a + _identity(a) if unitriangular else a, b, left, swaps_rows=False)


def _determinant_factors(a: Tensor) -> Tensor:
    return _eliminate(a, a[..., :1], swaps_rows=True)[1]


def _slogdet(a: Tensor) -> tuple[Tensor, ...]:
    factors = _determinant_factors(a)
    return factors.sign().prod(-1), factors.abs().log().sum(-1), torch.empty(0), torch.empty(0)


def _cholesky(a: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """As in torch, the value comes from one triangle, and the gradient is symmetric."""
    rest, columns = with_gradient_of((a + a.mT) / 2, a.mT if upper else a), []
    for i in range(_size(a)):  # ``rest`` is the block from row and column i on
        corner = require(rest[..., :1, :1], rest[..., :1, :1] > 0, BadArgument)
        column = rest[..., :1] / corner.sqrt()
        columns.append(torch.nn.functional.pad(column, (0, 0, i, 0)))
        if column.shape[-2] > 1:
            rest = rest[..., 1:, 1:] - column[..., 1:, :] * column[..., 1:, :].mT
    lower = torch.cat(columns, -1)
    return lower.mT if upper else lower, _no_errors(a)


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    if torch.__version__ >= "2.16.0.dev0":  # the unused triangle no longer gets a gradient
        factor = factor.triu() if upper else factor.tril()
    return _solved_by_factor(b, factor, upper)


def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return _solved_by_factor(_identity(factor), factor, upper)


def _solved_by_factor(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    """As in torch, the value comes from one triangle, and both get a gradient."""
    lower = factor.mT if upper else factor
    lower = with_gradient_of(lower, lower.tril())
    return _solved(lower.mT, _solved(lower, b, swaps_rows=False), swaps_rows=False)


def _matrix_exp(a: Tensor) -> Tensor:
    """A Taylor series of the matrix, halved until it is small, and then squared as often."""
    _size(a)
    norm = a.detach().abs().sum(-2, True).amax(-1, True)
    halvings = (norm.log() / math.log(2) + 1).ceil().clamp_min(0)
    a = a * (-require(halvings, halvings <= _MOST_SQUARINGS, BadArgument)).exp2()
    rest = a / _TAYLOR_TERMS  # the series without its first term, which would round the others off
    for term in range(_TAYLOR_TERMS - 1, 0, -1):
        rest = (a + a @ rest) / term
    power = rest + _identity(a)
    for i in range(_MOST_SQUARINGS):
        power = torch.where(halvings > i, power @ power, power)
    return power


RULES: Rules = {
    "mv": lambda x, v: (x @ v[:, None])[:, 0],
    "dot": lambda x, y: (x * y).sum(),
    "vdot": lambda x, y: (x.conj() * y).sum(),
    "trace": lambda x: x.diagonal().sum(),
    "addmm": _add_product,
    "addmv": _add_product,
    "baddbmm": _add_product,
    "addr": _add_outer,
    "linalg_cross": _cross,
    "linalg_inv_ex": _inverse,
    "_linalg_solve_ex": _solve,
    "linalg_solve_triangular": _solve_triangular,
    "_linalg_det": lambda a: _determinant_factors(a).prod(-1),
    "_linalg_slogdet": _slogdet,
    "linalg_cholesky_ex": _cholesky,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": _cholesky_inverse,
    "linalg_matrix_exp": _matrix_exp,
    "_linalg_check_errors": lambda *args, **options: None,
}
