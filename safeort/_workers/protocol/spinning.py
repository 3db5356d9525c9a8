"""Watching a lane's page for a moment before sleeping, so that a quick call makes no system call.

A host that gives up watching always rings, and a ring is always answered, so no wake-up can be
lost. Only x86 orders memory well enough for a worker to start on a call without the ring.
"""

import os
import sys

if sys.platform == "win32":
    from safeort._system import windows

WORKER_SPIN = 150e-6  # which is also the longest run that counts as quick
# Long enough for a sleeping worker to wake and answer. Were it less, the two sides could go on for
# ever, each falling asleep while the other wakes.
HOST_SPIN = 2 * WORKER_SPIN
_LONGEST_REST = 255


def orders_memory() -> bool:
    """Whether another core sees this one's writes in the order in which they were made."""
    if sys.platform == "win32":
        return "AMD64" in sys.version and not windows.on_arm()  # its emulator may reorder writes
    else:
        return os.uname().machine == "x86_64"


class Backoff:
    """Whether to watch the page. Watching in vain may keep the other side off this very core, so
    each miss in a row doubles the number of calls that go without."""

    def __init__(self) -> None:
        self._rest = self._next_rest = 0

    def allows(self) -> bool:
        if not self._rest:
            return True
        self._rest -= 1
        return False

    def learn(self, paid_off: bool) -> None:
        self._rest = 0 if paid_off else self._next_rest
        self._next_rest = 0 if paid_off else min(2 * self._rest + 1, _LONGEST_REST)
