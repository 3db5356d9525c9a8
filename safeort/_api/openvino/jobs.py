"""Asynchronous runs, and the order in which those of a queue end."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable

from safeort._api.openvino.base import inference_error
from safeort._base import sync
from safeort._base.control import Control
from safeort._base.raw_errors import as_runtime_error
from safeort._engine.slot import Slot


class Job:
    """One `start_async`. It is `finished` once its callback has returned."""

    def __init__(self, slot: Slot, control: Control, order: CallbackOrder | None) -> None:
        self._slot, self._order = slot, order
        self.control = control
        self.ran = sync.Latch()
        self.conclude: Callable[[], object] | None = None  # what is left to do once it has run
        self.finished = sync.Latch()
        self.error: BaseException | None = None
        self.thread: int | None = None  # the one that is running its callback
        self._pid = os.getpid()

    def wait(self, timeout: float) -> bool:
        """Whether it finished in time. Its own callback gets True at once, or it would hang."""
        deadline = sync.deadline_in(timeout)
        while not self.finished.done and self.thread != sync.get_ident():
            ending = self._slot.ending
            if self._pid != os.getpid():
                self.error = inference_error(
                    "The run began before a fork, and stayed in the parent."
                )
                self.finished.set()
            elif ending is not None and ending.how == "exit":  # at exit, no job is concluded
                raise as_runtime_error(ending.error())
            elif not timeout:  # a queue asks this of each busy request, at each start
                break
            elif not self._pause(sync.remaining(deadline, 0.5)) and sync.passed(deadline):
                return False
        return self.finished.done or self.thread == sync.get_ident()

    def _pause(self, timeout: float) -> bool:
        if timeout and self._order is not None and self._order.in_a_callback():
            self._order.conclude_next(timeout)
            return self.finished.done
        return self.finished.wait(timeout)


class CallbackOrder:
    """A queue's jobs. They run together, but conclude one at a time, in the order of their starts.

    No thread waits for its turn: the one that concludes a job goes on to any that are ready
    behind it.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._jobs: collections.deque[Job] = collections.deque()
        self._thread: int | None = None  # the one that is concluding jobs
        self._lock = sync.Lock()
        self._pid = os.getpid()

    def join(self, job: Job) -> None:
        if self._pid != os.getpid():  # the earlier jobs stayed in the parent
            self._reset()
        self._jobs.append(job)

    def advance(self) -> None:
        """Conclude the jobs whose turn has come, unless another is being concluded."""
        with self._lock:
            if self._thread is not None or not self._ready():
                return
            self._thread = sync.get_ident()
        while True:
            self._conclude_first()
            with self._lock:
                if not self._ready():
                    self._thread = None
                    return

    def in_a_callback(self) -> bool:
        """Whether this thread is inside one of the callbacks."""
        return self._thread == sync.get_ident()

    def conclude_next(self, timeout: float) -> None:
        """Conclude a job out of turn. A callback that waits for a later job would else deadlock."""
        if self._jobs and self._jobs[0].ran.wait(timeout):
            self._conclude_first()

    def _ready(self) -> bool:
        return bool(self._jobs) and self._jobs[0].ran.done

    def _conclude_first(self) -> None:
        job = self._jobs.popleft()
        conclude, job.conclude = job.conclude, None
        if conclude is not None:
            conclude()
