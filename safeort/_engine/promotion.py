"""Moving a model to a better device while it serves, on a thread that exists only meanwhile."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Protocol

from safeort._base import sync, timers
from safeort._base.control import Switch
from safeort._base.logs import log
from safeort._devices.order import Skip
from safeort._engine.admission.attempt import Terms
from safeort._engine.admission.choosing import Admission, Admitted
from safeort.errors import FallbackWarning

_AFTER_A_FAILURE = 5.0
_LOOK_EVERY = 0.05  # while a device is ready, and the model can't move just yet
_AT_CLOSE = 0.25  # a worker ends at once, but a driver in this process may be deaf


class Movable(Protocol):
    admission: Admission

    def may_move(self) -> bool: ...
    def move(self, admitted: Admitted, cancel: Switch) -> bool: ...
    def announce(self, skips: Sequence[Skip], *, post: bool = False) -> None: ...


class Promoter:
    def __init__(self, model: Movable) -> None:
        self._model = weakref.ref(model)
        self._retired = False
        self._lock = sync.Lock()
        self._cancel = Switch()
        self._timer: timers.Timer | None = None
        self._thread: sync.Thread | None = None
        self._ready: Admitted | None = None
        self._not_before = 0.0

    def review(self) -> None:
        """Plan the next try, now that something has changed."""
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            model = self._model()
            if model is None or self._thread is not None or self._retired or not model.may_move():
                return
            if (when := model.admission.next_try()) is not None:
                self._timer = timers.Timer(max(when, self._not_before), sync.weakly(self._start))

    def cancel(self) -> None:
        """Give up the try that is under way. It takes no lock."""
        self._cancel.set(True)
        if (timer := self._timer) is not None:
            timer.cancel()

    def retire(self) -> None:
        self._retired = True
        self.cancel()

    def join(self) -> None:
        sync.join(self._thread, _AT_CLOSE)

    def hurry(self) -> None:
        """A stateful model's sequence has ended, and the next may begin before we look again."""
        if (ready := self._ready) is not None and (model := self._model()) is not None:
            model.move(ready, self._cancel)

    def _start(self) -> None:
        with self._lock:
            self._cancel = Switch()  # before `may_move` is asked, so that no cancel is missed
            model = self._model()
            if (
                model is not None
                and self._thread is None
                and not self._retired
                and model.may_move()
            ):
                self._thread = sync.start_thread("promote", self._work, model, self._cancel)

    def _work(self, model: Movable, cancel: Switch) -> None:
        try:
            admitted = model.admission.improve(Terms([cancel]))
            if admitted.candidate is None:
                model.announce(admitted.skips, post=True)
                return
            self._ready = admitted
            while not model.move(admitted, cancel):
                if cancel.on:
                    return admitted.candidate.loaded.gate.retire(True)
                sync.sleep(_LOOK_EVERY)
            model.announce(admitted.skips)
        except FallbackWarning as warning:  # a filter made it an error, but nobody can catch it
            log("warning", str(warning))
        except Exception:
            if not cancel.on:
                log("exception", "trying a better device failed")
                self._not_before = sync.deadline_in(_AFTER_A_FAILURE)
        finally:
            with self._lock:
                self._thread = self._ready = None
            self.review()
