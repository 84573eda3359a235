"""What the verdicts on a case add up to: a winner, and words for ``explain`` and the self-test."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from rnncells.runtime.admission.helper import FLOOR
from rnncells.runtime.admission.store import Verdict

LEAST_GAIN = 1.15  # over the floor, for a kernel to replace it

Verdicts = Mapping[str, Verdict]  # on one case, by contender


def seconds_of(found: Verdicts, contender: str) -> float | None:
    return found[contender].seconds if contender in found else None


def winner_of(found: Verdicts) -> str:
    times = {name: verdict.seconds for name, verdict in found.items() if verdict.seconds}
    floor = times.pop(FLOOR, 0)
    best = min(times, key=times.__getitem__, default=None)
    return best if best and times[best] * LEAST_GAIN <= floor else FLOOR


def summary(found: Verdicts) -> str:
    parts = [f"{name} {_outcome(found, name)}" for name in found]
    return f"{'; '.join(parts)}. A kernel needs {LEAST_GAIN}x"


def table(verdicts: Iterable[Verdict]) -> str:
    """In Markdown, with a row for each case."""
    rows: dict[str, dict[str, Verdict]] = {}
    for verdict in sorted(verdicts, key=lambda verdict: (verdict.case, bool(verdict.seconds))):
        rows.setdefault(verdict.case, {})[verdict.contender] = verdict
    names = (FLOOR, "cuda", "triton")
    lines = [f"| Call | {' | '.join(names)} | Winner |", "|---" * (len(names) + 2) + "|"]
    for case, found in rows.items():
        cells = [_outcome(found, name).replace("|", "/") if name in found else "" for name in names]
        is_race = FLOOR in found and len(found) > 1
        lines.append(f"| {' | '.join([case, *cells, winner_of(found) if is_race else ''])} |")
    return "\n".join(lines)


def _outcome(found: Verdicts, contender: str) -> str:
    (_, _, problem, seconds), floor = found[contender], seconds_of(found, FLOOR)
    if problem or not seconds:
        return f"not admitted ({problem})" if problem else "admitted"
    gain = f" ({floor / seconds:.2f}x)" if floor and contender != FLOOR else ""
    return f"{1e3 * seconds:.4g} ms{gain}"
