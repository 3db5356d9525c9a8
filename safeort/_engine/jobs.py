"""Threads for the runs that their callers don't wait for. They end soon after the work does.

A ThreadPoolExecutor won't do: Python joins its threads before safeort can cancel them at exit.
"""

from __future__ import annotations

import collections
from collections.abc import Callable

from safeort._base import sync
from safeort._system import native

_LEAST_THREADS = 8


class Jobs:
    def __init__(self) -> None:
        self._queue: collections.deque[Callable[[], object]] = collections.deque()
        self._serving: set[sync.Thread | None] = set()
        self._started: list[sync.Thread] = []
        self._resting = 0  # threads that are sure to look at the queue again
        self._bell = sync.Queue[bool]()  # wakes a thread, and says whether it is to stay
        self._lock = sync.Lock()

    def submit(self, job: Callable[[], object], workers: int) -> None:
        """Raises RuntimeError, having queued nothing, if no thread can be started."""
        with self._lock:
            if self._resting > len(self._queue):
                self._bell.put(True)
            elif len(self._serving) < max(_LEAST_THREADS, workers, native.usable_cores()):
                thread = sync.start_thread("job", self._serve)
                self._started = [t for t in self._started if t.is_alive()] + [thread]
                self._serving.add(thread)
            self._queue.append(job)

    def _serve(self) -> None:
        rested, stay = False, True
        while True:
            with self._lock:
                self._resting -= rested
                job = self._queue.popleft() if self._queue else None
                if job is None and not stay:
                    self._serving.discard(sync.current_thread())
                    return
                rested = job is None
                self._resting += rested
            if job is not None:
                job()
                job, stay = None, True
            else:  # starting a thread for each of a stream of runs would cost more than this
                try:
                    stay = self._bell.get(timeout=sync.SLICE)
                except sync.Empty:
                    stay = False

    def join(self) -> None:
        """Give callbacks a moment to finish; no more, since one may be waiting for the caller."""
        for _ in range(self._resting):
            self._bell.put(False)
        deadline = sync.deadline_in(1)
        for thread in self._started:
            sync.join(thread, sync.remaining(deadline, 1))


def on_job_thread() -> bool:
    thread = sync.current_thread()
    return thread is not None and thread.name == "job"
