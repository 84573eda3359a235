"""Times several callables against each other on a noisy machine."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

ROUNDS = 7


class Timing(NamedTuple):
    """Quartiles of one call's time, in milliseconds."""

    low: float
    median: float
    high: float


def race(
    contenders: dict[str, Callable[[], object]],
    seconds: float = 0.5,
    wait: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """Gives each about ``seconds``, in turns, so that a slow spell hits them all alike.

    Each turn starts with untimed calls, which refill the caches and outlast the spinning of the
    last contender's threads. ``wait`` waits for a device.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS if seconds else 2):  # quartiles need two
        for name, call in contenders.items():
            _repeat(call, wait, seconds / ROUNDS / 2)
            samples[name] += _repeat(call, wait, seconds / ROUNDS)
    quartiles = {name: statistics.quantiles(times, n=4) for name, times in samples.items()}
    return {name: Timing(*(float(f"{t:.4g}") for t in three)) for name, three in quartiles.items()}


def _repeat(call: Callable[[], object], wait: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        wait()
        times.append((time.perf_counter() - start) * 1e3)
    return times
