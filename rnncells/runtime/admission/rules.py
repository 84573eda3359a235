"""Which contenders a case has, and which of them its verdicts choose."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch

from rnncells.backends import cuda, triton
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.graph import Graph
from rnncells.runtime.admission import verdicts
from rnncells.runtime.admission.cases import Case
from rnncells.runtime.admission.helper import FLOOR
from rnncells.runtime.admission.standings import LEAST_GAIN, seconds_of, summary, winner_of

BACKENDS: dict[str, Any] = {"cuda": cuda, "triton": triton}  # best first, where nothing is timed


class Choice(NamedTuple):
    backend: str | None  # None for the floor
    why: str
    trained: Graph | None = None  # the step, if a backward pass may follow


def choice_for(device: torch.device, case: Case, levels: int) -> Choice:
    """``case`` is that of the lowest level."""
    if torch.are_deterministic_algorithms_enabled():
        return _untimed(device, case, "torch's deterministic mode is on")
    if os.environ.get("RNNCELLS_RACE") == "0":
        return _untimed(device, case, "RNNCELLS_RACE is 0")
    case = case._replace(is_timed=True)
    choice, seconds = _raced(device, case)
    return choice if levels == 1 else _for_stack(device, case, levels, choice, seconds)


def able(graph: Graph, device: torch.device, dtype: torch.dtype) -> tuple[list[str], str]:
    """The back ends that take the step, and why the last of the others does not."""
    refusals = {name: b.refusal(graph, device, dtype) for name, b in BACKENDS.items()}
    reasons = ["", *filter(None, refusals.values())]
    backends = [name for name, reason in refusals.items() if reason is None]
    # For a shaped step, cuda replays a graph of torch's kernels, which is only for lack of ours.
    return backends[-1:] if graph.is_shaped else backends, reasons[-1]


def _untimed(device: torch.device, case: Case, why: str) -> Choice:
    """Torch's operation if it takes the step, and else the first kernels that are admitted."""
    if case.mode:
        return Choice(None, why)
    graph = stored.loads(case.graph)
    backends, refusal = able(graph, device, case.dtypes[0])
    if graph.is_shaped and backends == ["cuda"]:
        return Choice(None, f"a CUDA graph serves only where it has won a race, and {why}")
    for name in backends:
        if not verdicts.on(device, case, [name])[name].problem:
            return Choice(name, f"it is the first choice that is admitted, and {why}")
    return Choice(None, "no kernel is admitted" if backends else refusal)


def _raced(device: torch.device, case: Case) -> tuple[Choice, float | None]:
    """The choice for one level, and its seconds if they are known."""
    backends, refusal = able(stored.loads(case.graph), device, case.dtypes[0])
    if not backends:
        return Choice(None, refusal), None
    found = verdicts.on(device, case, backends)
    winner = winner_of(found)
    why = f"of the race on this card at T={case.steps}, B={case.batch}: {summary(found)}"
    return Choice(None if winner == FLOOR else winner, why), seconds_of(found, winner)


def _for_stack(
    device: torch.device, case: Case, levels: int, first: Choice, first_seconds: float | None
) -> Choice:
    """Torch's one call for all levels, unless the levels' own choices beat it together."""
    above, above_seconds = _raced(device, case.above())
    backend = first.backend or above.backend
    if backend is None or first_seconds is None or above_seconds is None:
        return Choice(None, first.why)
    whole = verdicts.on(device, case._replace(levels=levels), [])[FLOOR].seconds
    assert whole is not None
    gain = whole / (first_seconds + (levels - 1) * above_seconds)
    why = f"of the race on this card: level by level, kernels run at {gain:.2f}x its speed"
    return Choice(backend if gain >= LEAST_GAIN else None, why)
