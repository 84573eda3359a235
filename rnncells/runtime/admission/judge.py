"""Whether kernels compute their step, for a step that may be ill-conditioned or undefined.

A kernel's error against float64 is held to a multiple of the plain loop's own error in the same
precision. Where that is large, or the reference is not finite, a probe shows nothing either way.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rnncells.compiler.ir.checks import CheckFailed
from rnncells.runtime.admission import cases, contenders, probes
from rnncells.runtime.admission.cases import Case
from rnncells.runtime.admission.probes import Probe, Style

Kernels = Callable[[Probe], list[Tensor]]

SHORT, LONG = (9, 4, 2), 256  # steps; fewer are tried while the reference is of no use
_SEEDS = 4  # a value that rounds across a kink or a jump spoils one probe; a fault spoils all
_PROBE_VALUES = 2**18  # in one step of the widest value
_FACTOR = 3  # on the plain loop's error
_SLACK = 4  # units of rounding, for a probe that the plain loop happens to get nearly exact
_LOOSEST = 0.5  # a larger limit, relative to the value, would let anything pass


class Failure(Exception):
    """The kernels ran, and cannot be admitted."""


class _Expected(NamedTuple):
    results: list[Tensor]  # in float64
    limits: Tensor  # of each one's error: its root mean square, and its largest element


def check(case: Case, device: torch.device, kernels: Kernels, with_long_probe: bool) -> None:
    """Raises ``Failure`` unless the kernels pass a short probe, and any long one of use."""
    is_one_step = case.kernels().steps == 1
    rows = max(5, min(case.batch, probes.tokens_that_fit(case, _PROBE_VALUES)) - 3)
    styles: tuple[Style, ...] = ("signed", "positive")
    short = [(style, steps) for style in styles for steps in ((1,) if is_one_step else SHORT)]
    if not any(_passes(case, device, kernels, style, steps, rows) for style, steps in short):
        raise Failure("the step gives no stable, finite values on any probe")
    if with_long_probe and not is_one_step:
        _passes(case, device, kernels, "orthogonal", LONG, 5)


def _passes(
    case: Case, device: torch.device, kernels: Kernels, style: Style, steps: int, rows: int
) -> bool:
    """False if the probe is of no use. Raises ``Failure`` if the kernels miss with every seed."""
    misses = []
    for probe, expected in _useful_probes(case, device, style, steps, rows):
        # Memory is reused, so this keeps right values from lying where a kernel writes none.
        with contextlib.suppress(CheckFailed):
            kernels(probe._replace(operands=[x.flip(-1) * 0.5 for x in probe.operands]))
        found = kernels(probe)
        excess = (_errors(found, expected.results) / expected.limits).nan_to_num(torch.inf).max()
        if excess <= 1:
            if not all(map(torch.equal, found, kernels(probe))):
                raise Failure("the same call gave other values the second time")
            return True
        misses.append(excess.item())
    if misses:
        raise Failure(f"its values are wrong: {min(misses):.2g} times the limit, in {steps} steps")
    return False


def _useful_probes(
    case: Case, device: torch.device, style: Style, steps: int, rows: int
) -> Iterator[tuple[Probe, _Expected]]:
    for seed in range(_SEEDS):
        if found := _prepared(case, device, style, steps, rows, seed):
            yield found
        elif seed == 0:
            return


@functools.cache  # the back ends share it, and the process ends with the trial
def _prepared(
    case: Case, device: torch.device, style: Style, steps: int, rows: int, seed: int
) -> tuple[Probe, _Expected] | None:
    probe = probes.draw(case, device, style, steps, rows, seed)
    try:
        exact = contenders.by_reference(probe, torch.float64)
    except CheckFailed:  # such as a negative index
        return None
    sizes = _errors([torch.zeros_like(y) for y in exact], exact)
    if not sizes.isfinite().all():
        return None
    # A gradient that cancels to nothing has the error of its terms, which are like the others.
    scales = sizes[:, 0].clamp(min=sizes[:, 0].median() / 10).clamp(min=1e-30)
    for dtype, unit, factor in _yardsticks(case):
        try:
            errors = _errors(contenders.by_reference(probe, dtype), exact)
        except CheckFailed:
            continue
        except RuntimeError as error:
            if "overflow" not in str(error):  # a constant that float16 cannot hold
                raise
            continue
        limits = factor * errors + _SLACK * unit * sizes.maximum(scales[:, None])
        if (limits[:, 0] <= _LOOSEST * scales).all():
            return probe, _Expected(exact, limits)
        if dtype == case.dtypes[0]:  # the kernels have this dtype's range too
            break
    return None


def _yardsticks(case: Case) -> list[tuple[torch.dtype, float, float]]:
    """Dtypes for the plain loop, each with a unit of rounding and a factor on that loop's error.

    TF32 has the digits of float16, and bfloat16 stands in where float16's range is too small.
    """
    precision = cases.precision(case)
    if precision == "double":
        return [(torch.float32, 1e-13, 1e-6)]
    if precision == "single":
        return [(torch.float32, 1e-5, _FACTOR)]
    halves = [torch.float16, torch.bfloat16][case.dtypes[0] == torch.bfloat16 :]
    return [(dtype, torch.finfo(dtype).eps / 2, _FACTOR) for dtype in halves]


def _errors(found: list[Tensor], exact: list[Tensor]) -> Tensor:
    """For each tensor, the root mean square and the largest element of its error."""
    errors = [(a.double() - b).abs() for a, b in zip(found, exact, strict=True)]
    return torch.stack([torch.stack([e.square().mean().sqrt(), e.max()]) for e in errors]).cpu()
