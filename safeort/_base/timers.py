"""One thread for all of the process's timers. It exists only while timers are in use."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Protocol

from safeort._base import sync
from safeort._base.logs import log

_LONGEST_PAUSE = 0.5  # of a process that is awake, and whose waits are cut into slices
_LINGER = 1.0  # so that a stream of timed runs doesn't start a thread for each


class Due(Protocol):
    @property
    def action(self) -> Callable[[], object]: ...


def watch(item: Due, when: float) -> dict[Due, float]:
    """Call `item.action` at `when`, unless the item has left the dict that this returns."""
    clock = _clock
    clock.pending[item] = when
    if when < clock.next_wake:
        clock.nudge()
    return clock.pending


class Timer:
    """Calls `action` on the timer thread when `perf_counter` reaches `when`. It must not block."""

    __slots__ = ("action",)

    def __init__(self, when: float, action: Callable[[], object]) -> None:
        self.action = action
        watch(self, when)

    def cancel(self) -> None:
        _clock.pending.pop(self, None)


def after(delay: float, action: Callable[[], object]) -> Timer:
    return Timer(sync.deadline_in(delay), action)


class Stopwatch:
    """Notices that the process has been asleep or stopped. Its owner must ask it often.

    No clock says that on every system. But a long gap between two questions, in which the process
    did almost no work, can mean nothing else.
    """

    def __init__(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def slept(self) -> float:
        """For how many seconds, since it was last asked."""
        wall, cpu = self._wall, self._cpu
        self._wall, self._cpu = time.perf_counter(), time.process_time()
        gap = self._wall - wall
        return gap if gap > _LONGEST_PAUSE and self._cpu - cpu < gap / 4 else 0.0


def rest() -> None:
    """End the timer thread now, unless a timer is pending."""
    thread = _clock.thread
    if thread is not None and not _clock.pending:
        _clock.wakeups.put(False)
        sync.join(thread, 0.1)


class _Clock:
    def __init__(self) -> None:
        self.pending: dict[Due, float] = {}
        self.next_wake = math.inf  # infinite unless the thread is asleep
        self.wakeups = sync.Queue[bool]()
        self.thread: sync.Thread | None = None
        self._lock = sync.Lock()

    def nudge(self) -> None:
        with self._lock:
            if self.thread is None:
                try:
                    self.thread = sync.start_thread("timers", self._serve)
                except RuntimeError:
                    return  # as at exit; a late run then fails when it has finished
            self.wakeups.put(True)

    def _serve(self) -> None:
        linger = True
        while True:
            self.next_wake = math.inf  # from here on, every new timer nudges us
            for timer, when in self.pending.copy().items():
                if when <= time.perf_counter() and self.pending.pop(timer, None) is not None:
                    _fire(timer)
                    linger = True
            with self._lock:
                if self.thread is not sync.current_thread():
                    return  # the nudge that started us was interrupted
                if not self.pending and not linger:
                    self.thread = None
                    return
            wake = min(self.pending.copy().values(), default=sync.deadline_in(_LINGER))
            self.next_wake = wake
            try:
                linger = self.wakeups.get(timeout=sync.remaining(wake, 3600))
            except sync.Empty:
                linger = False


def _fire(timer: Due) -> None:
    try:
        timer.action()
    except Exception:  # such as "can't start new thread": the other timers must still fire
        log("debug", "a timer failed", exc_info=True)


def _reset() -> None:
    global _clock
    _clock = _Clock()


_clock = _Clock()
sync.after_fork(_reset)
