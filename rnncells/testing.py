"""``check_cell``: is a cell the same on every back end?"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.gpu import regimes
from rnncells.cells.base import Cell
from rnncells.compat.trees import tree_leaves, tree_map_only
from rnncells.inspection import copy_of
from rnncells.runtime.setting import Refused, use_backend

# Relative to each tensor's largest magnitude. The reference gets the same rounded operands.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def check_cell(cell: Cell, inputs: Any) -> None:
    """Compares each back end that can run the cell, in each dtype, with the float64 plain loop.

    It checks outputs, final states and all gradients, with and without lengths and resets.
    ``inputs`` is a time-major sequence as ``unroll`` takes it. Only in float64 on the CPU do both
    sides draw the same random numbers, so elsewhere the cell is checked in eval mode, and not at
    all if it draws even then. The cell and the seed are left as they were.

    Raises:
        AssertionError: naming the back end, the dtype and the tensor that differs.
    """
    if not isinstance(cell, Cell):
        raise TypeError(f"cell must be an rnncells.Cell, got {type(cell).__name__}")
    steps, batch = tree_leaves(inputs)[0].shape[:2]
    if isinstance(inputs, list):
        steps, batch = len(inputs), steps
    masked = {
        "lengths": [steps - row % (steps + 1) for row in range(batch)],
        "resets": torch.arange(steps * batch).view(steps, batch) % 4 == 1,
    }
    with torch.random.fork_rng(range(torch.cuda.device_count())), torch.enable_grad():
        cell = copy_of(cell)
        with use_backend("reference"):
            cell.unroll(inputs)  # a lazy cell gets its sizes
            seed = torch.get_rng_state()
            copy_of(cell).eval().unroll(inputs)
        is_noisy = not torch.equal(seed, torch.get_rng_state())
        for backend, device, dtype in _targets():
            exact = device == "cpu" and dtype == torch.float64
            subject = _converted(cell, "cpu", dtype)
            with contextlib.suppress(Refused):
                for masks in ({}, masked) if exact or not is_noisy else ():
                    _compare(
                        subject if exact else subject.eval(), inputs, masks, backend, device, dtype
                    )


def _converted(cell: Cell, device: str, dtype: torch.dtype) -> Cell:
    """A copy, with the tensors that are plain attributes converted too."""
    cell = copy_of(cell).to(device, dtype)
    for module in cell.modules():
        for name, x in vars(module).items():
            if isinstance(x, Tensor):
                vars(module)[name] = x.to(device, dtype if x.is_floating_point() else None)
    return cell


def _targets() -> Iterator[tuple[str, str, torch.dtype]]:
    places = [("cpu", "cpu")]
    if torch.cuda.is_available():
        places += [("triton", "cuda"), ("cuda", "cuda")]
    elif os.environ.get("TRITON_INTERPRET") == "1":
        places += [("triton", "cpu")]
    for backend, device in places:
        for dtype in TOLERANCES:
            # Triton's interpreter multiplies bfloat16 wrongly.
            if (backend, device, dtype) != ("triton", "cpu", torch.bfloat16):
                yield backend, device, dtype


def _compare(
    cell: Cell, inputs: Any, masks: dict[str, Any], backend: str, device: str, dtype: torch.dtype
) -> None:
    inputs = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)
    actual = _results(cell, inputs, masks, backend, device, dtype)
    expected = _results(cell, inputs, masks, "reference", "cpu", torch.float64)
    tolerance = TOLERANCES[dtype]
    if backend != "cpu" and regimes.precision_of(dtype, is_layer=False) == "tf32":
        tolerance = TOLERANCES[torch.float16]  # TF32 has as many digits
    plain: dict[str, Tensor] = {}
    for name, reference in expected.items():
        error, allowed = _error(actual[name], reference), tolerance
        if not error <= tolerance:
            # A kink or a norm in the loop magnifies rounding, in the plain loop as much as here.
            plain = plain or _results(_stepped(cell), inputs, masks, "reference", device, dtype)
            allowed = max(tolerance, 4 * _error(plain[name], reference))
        if not error <= allowed:
            raise AssertionError(
                f"{name} on the {backend} back end in {dtype}{' with masks' * bool(masks)} differs "
                f"from the float64 loop by {error:.2g} of its size; {allowed:.2g} is allowed"
            )


def _stepped(cell: Cell) -> Cell:
    """A copy that is called at each step, and so rounds there; a hook sees to that."""
    cell = copy_of(cell)
    for module in cell.modules():
        module.register_forward_pre_hook(lambda module, args: None)
    return cell


def _error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference over the largest magnitude; NaN matches only NaN."""
    if actual.shape != expected.shape:
        return math.inf
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return 0.0
    return float(
        (actual - expected)[~same].abs().max()
        / expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-3)
    )


def _results(
    cell: Cell, inputs: Any, masks: dict[str, Any], backend: str, device: str, dtype: torch.dtype
) -> dict[str, Tensor]:
    def prepare(x: Tensor) -> Tensor:
        return (
            x.detach().to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device)
        )

    cell, inputs = _converted(cell, device, dtype), tree_map_only(Tensor, prepare, inputs)
    torch.manual_seed(0)
    with use_backend(backend):
        outputs, state = cell.unroll(inputs, **masks)
    found = _named("output", outputs) | _named("state", state)
    sources = _named("input", inputs) | dict(cell.named_parameters())
    sources = {name: x for name, x in sources.items() if x.requires_grad}
    results = [y for y in found.values() if y.requires_grad]
    if results:
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in results]
        gradients = torch.autograd.grad(results, [*sources.values()], seeds, materialize_grads=True)
        found |= {f"the gradient of {name}": g for name, g in zip(sources, gradients, strict=True)}
    return {name: y.detach().cpu().double() for name, y in found.items()}


def _named(name: str, tree: Any) -> dict[str, Tensor]:
    return {f"{name} {i}": x for i, x in enumerate(tree_leaves(tree))}
