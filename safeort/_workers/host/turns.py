"""Which of a worker's calls may go at once. Those that may not go in the order that they came.

Like a pin in a gate, a call's claim goes in inside a `try`, and comes out first in the `finally`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from safeort._base import sync
from safeort.errors import UnsupportedError

# Two claims that have a bit in common can't be served together.
FREE, DEVICE, LOADER = 0, 1, 2
ALONE = -1  # nor can this be served with any other
# A library's call may be waiting for a callback's run, so it must never hold up a run.
LIBRARY, ALONE_BUT_FOR_LIBRARIES = -2, -3

MOST_AT_ONCE = 64


class Turns:
    def __init__(self) -> None:
        self.calls: dict[object, tuple[int, int]] = {}  # each with its claim and its thread
        self.abandoned: dict[object, int] = {}  # the claims of calls whose callers have left
        self.most = MOST_AT_ONCE  # fewer, while descriptors are short
        self.waiters: dict[object, sync.Queue[None]] = {}

    def wait(self, pin: object, deadline: float | None, check: Callable[[], object]) -> None:
        """Return when nothing that came before `pin` is in its way. `check` raises to give up."""
        if not self._blocked(pin):
            return
        try:
            bell = self.waiters[pin] = sync.Queue[None]()
            while self._blocked(pin):
                check()
                with contextlib.suppress(sync.Empty):
                    bell.get(timeout=sync.remaining(deadline, sync.SLICE))
        finally:
            self.waiters.pop(pin, None)

    def wake(self) -> None:
        for bell in list(self.waiters.values()):
            bell.put(None)

    def _blocked(self, pin: object) -> bool:
        calls = self.calls.copy()
        claim, thread = calls[pin]
        earlier = [(other, 0) for other in self.abandoned.copy().values()]
        earlier += list(calls.values())[: list(calls).index(pin)]
        rivals = [by for other, by in earlier if _must_wait(claim, other)]
        if thread in rivals:
            raise UnsupportedError(
                "A signal handler can't use the worker whose call it interrupted, on a device "
                "that serves one call at a time: it would wait for itself. Use another thread."
            )
        return bool(rivals) or len(earlier) >= self.most


def _must_wait(claim: int, earlier: int) -> bool:
    if earlier == LIBRARY:
        return claim == ALONE
    if earlier in (ALONE, ALONE_BUT_FOR_LIBRARIES) or claim in (ALONE, ALONE_BUT_FOR_LIBRARIES):
        return True
    return claim != LIBRARY and bool(claim & earlier)
