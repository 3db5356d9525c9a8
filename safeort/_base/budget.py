"""A bound on how often something costly is done."""

import time


class Budget:
    """Allows `burst` at once, and then one every `period` seconds."""

    def __init__(self, burst: int, period: float) -> None:
        self._burst, self._period = burst, period
        self._left, self._at = float(burst), time.perf_counter()

    def take(self) -> bool:
        now = time.perf_counter()
        left = min(self._burst, self._left + (now - self._at) / self._period)
        self._left, self._at = left - (left >= 1), now
        return left >= 1
