"""`idle_timeout`: unloading a model that nobody is using.

A run only adds to a count, which a timer looks at a few times in each period: cheaper than a clock.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable

from safeort._base import sync, timers
from safeort._engine.gate import Gate

_LOOKS = 8


def watch(gate: Gate, timeout: float, unload: Callable[[Gate], object]) -> None:
    """Call the method `unload` once `gate` has gone `timeout` seconds without a call."""
    weak = weakref.WeakMethod(unload)
    step = max(timeout / _LOOKS, 0.01)
    last_use, runs = time.perf_counter(), -1

    def look() -> None:
        nonlocal last_use, runs
        if (method := weak()) is None or gate.open is None:
            return
        if gate.callers() or gate.used or gate.runs != runs:
            gate.used, runs, last_use = False, gate.runs, time.perf_counter()
        if time.perf_counter() - last_use >= timeout:
            sync.start_thread("unload", method, gate)
        else:
            gate.timer = timers.after(step, look)

    gate.timer = timers.after(step, look)
