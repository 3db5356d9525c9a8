"""Noticing that a model's files have changed, and have stopped changing.

It polls, because that alone sees overwrites, renames and symlink flips, on every system and on
network folders too.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from safeort._base import sync
from safeort._engine.lease import Ending
from safeort._engine.slot import Slot
from safeort._model.files.snapshot import Stamp, stamp

Stamps = dict[str, Stamp]

_POLL = 0.1
_SETTLE = 0.5
_RETRY = 5.0


class Watcher:
    """`swap(path, stamps)` attempts a swap, and fills `stamps` with the files that it wanted.

    Without a `path`, it follows whichever file the session's model came from.
    """

    def __init__(
        self,
        slot: Slot,
        path: str | None,
        swap: Callable[[str, Stamps], object],
        cancel: Callable[[], object],
    ) -> None:
        self.ending: Ending | None = None
        self._slot = slot
        self._path = path
        self._swap = swap
        self._cancel = cancel
        self._seen: Stamps = {path: stamp(path)} if path else {}  # the model first
        self._generation = 0
        self._runs_at_fork: int | None = None
        self._catch_up()
        self._start()
        slot.dependents[self] = None
        if slot.ending is not None:
            self.close(slot.ending)

    def _start(self) -> None:
        self._stop = sync.Latch()
        self._thread = sync.start_thread("watch", self._watch)

    def _catch_up(self) -> None:
        """Start from the files as they were loaded, so that no change is missed or repeated."""
        current = self._slot.current
        snapshot = current.model.snapshot
        if current.number != self._generation and snapshot is not None:
            self._generation = current.number
            loaded = snapshot.stamps
            if snapshot.path and not loaded:  # it came from a pickle
                loaded = {os.path.abspath(snapshot.path): stamp(snapshot.path)}
            if self._path in (None, next(iter(loaded), None)):
                self._seen = dict(loaded)

    def _watch(self) -> None:
        last, since, retry_at = self._seen, time.perf_counter(), None
        while not self._stop.wait(_POLL):
            self._catch_up()
            now = {path: stamp(path) for path in self._seen}
            if now != last:
                last, since = now, time.perf_counter()
            wanted = now != self._seen or (now and sync.passed(retry_at))
            unused = self._runs_at_fork == self._slot.reporter.runs  # most forked children
            if not wanted or unused or time.perf_counter() - since < _SETTLE:
                continue
            read: Stamps = {}
            retry_at = None
            try:
                self._swap(next(iter(now)), read)
            except BaseException as error:  # reported as an event, if it is a SwapError
                # A file that a writer still has locked becomes readable without changing.
                if isinstance(getattr(error.__cause__, "__cause__", None), PermissionError):
                    retry_at = sync.deadline_in(_RETRY)
            last = self._seen = now | read

    def close(self, ending: Ending, timeout: float | None = None, wait: bool = True) -> None:
        self.ending = self.ending or ending
        self._stop.set()
        self._cancel()
        self._slot.dependents.pop(self, None)
        if wait:  # bounded, because the caller may be the `validate` that its swap is queued behind
            sync.join(self._thread, 5.0 if timeout is None else timeout)

    def after_fork(self) -> None:
        self._runs_at_fork = self._slot.reporter.runs
        self._start()
