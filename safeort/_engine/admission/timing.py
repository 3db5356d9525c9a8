"""Timing a sample fairly on a machine that is busy with other things."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

_ROUNDS = 5, 40  # at least, and at most
_ENOUGH = 0.4  # seconds, after which no more than the least number of rounds is made
_CLEAR = 3  # a lead of this many times needs only three rounds
_MARGIN = 0.8
_NOISE = 50e-6  # seconds, by which two workers can differ on the same device


def displaces(later: float, earlier: float) -> bool:
    """Whether a device is enough faster than one that comes before it in the list."""
    return later <= min(_MARGIN * earlier, earlier - _NOISE)


def fastest_times(runs: Sequence[Callable[[], object]]) -> list[float]:
    """The least time that each takes.

    They take turns, so that a busy spell falls on all alike. Noise only ever adds time, so the
    least is the fairest. Each turn is two runs, because the first wakes the device.
    """
    best, began = [math.inf] * len(runs), time.perf_counter()
    for done in range(1, _ROUNDS[1] + 1):
        for index, run in enumerate(runs):
            for _ in range(2 if best[index] < _ENOUGH / 10 else 1):
                start = time.perf_counter()
                run()
                best[index] = min(best[index], time.perf_counter() - start)
        least = 3 if max(best) > _CLEAR * min(best) else _ROUNDS[0]
        if done >= least and time.perf_counter() - began > _ENOUGH:
            break
    return best
