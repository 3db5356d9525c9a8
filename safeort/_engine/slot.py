"""A session without its handle: its current generation, its borrows, and its end.

Closing takes no lock, so that it is safe in a finalizer or a signal handler. Instead, every hold
is entered in `_holds` before `ending` is read, and `close` sets `ending` before it reads `_holds`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from safeort._base import forks, sync, timers
from safeort._base.control import Control, Switch
from safeort._base.raw_errors import drop_locals
from safeort._engine import sharing
from safeort._engine.admission.attempt import Terms
from safeort._engine.calls import Call
from safeort._engine.events import Event, Kind, Reporter, Stats
from safeort._engine.gate import SHUT, inside_a_call
from safeort._engine.jobs import on_job_thread
from safeort._engine.lease import Ending, Lease
from safeort._engine.model import Model
from safeort._model.recipe import Recipe

T = TypeVar("T")


class Slot:
    current: Lease  # a swap publishes by storing here

    def __init__(self, on_event: Callable[[Event], object] | None) -> None:
        forks.notice()
        self.reporter = Reporter(on_event)
        self.ending: Ending | None = None
        self.swap_lock = sync.Lock()
        self.dependents: dict[Any, None] = {}  # watchers: each has close() and after_fork()
        self.environment: object = None  # the handle that it was made with, kept alive
        self.handle: Callable[[], object] = lambda: None  # weakly, the session that owns it
        self._endings: dict[int, Ending] = {}
        self._unannounced = {0: True}  # only one of several closers gets to pop this
        self._holds: dict[Lease, None] = {}
        self._models: sync.Registry[Model] = sync.Registry()  # a run keeps its own in here
        slots.add(self)

    def open(self, recipe: Recipe, cancel: Switch | None = None) -> None:
        self.current = self.hold(1, Model(recipe))
        try:
            self.current.model.load(Terms([cancel] if cancel else []))
            self.emit("loaded")
            self.current.model.start_timers()
        except BaseException as error:
            self.release(self.current)
            slots.discard(self)
            drop_locals(error)
            self.current.check()  # if the interpreter is exiting, that is the real cause
            raise

    def emit(self, kind: Kind, error: BaseException | None = None, patience: float = 1.0) -> None:
        current = self.current
        model = current.model
        self.reporter.post(Event(kind, current.number, model.device, error, model.name))
        self.reporter.flush(patience)

    def check(self) -> None:
        if self.ending is not None:
            raise self.ending.error()

    # Using the current generation. Each goes round again if a swap gets in between.

    def perform(self, call: Call, control: Control | None) -> object:
        while (result := self.current.perform(call, control)) is SHUT:
            pass
        return result

    def read(self, get: Callable[[Lease], T | None]) -> T:
        return read_from(self, get)

    def borrow(self, *, queued: bool = False) -> Lease:
        forks.notice()
        while True:
            current = self.current
            held = self.hold(current.number, current.model, queued=queued)
            if self.current is current:  # a swap publishes before it lets go, so it will see us
                return held
            self.release(held, wait=False)

    # Holds.

    def hold(
        self, number: int, model: Model, *, queued: bool = False, reporter: Reporter | None = None
    ) -> Lease:
        held = Lease(number, model, reporter or self.reporter, listens=reporter is None)
        held.queued = queued
        self._models.add(model)
        try:
            self._holds[held] = model.audience.holders[held] = None
            self.check()
        except BaseException:
            self.release(held, wait=False)
            raise
        return held

    def holds(self, held: Lease) -> bool:
        return held in self._holds

    def release(self, held: Lease, wait: bool = True, deadline: float | None = None) -> None:
        forks.notice()
        held.model.release(held, wait and not inside_a_call(), deadline)
        self._holds.pop(held, None)  # only now, so that a close can still cancel the drain

    def finish_queued(self, model: Model | None, deadline: float | None = None) -> None:
        """Wait for the runs that have been accepted for `model`, or for any model."""
        me = sync.get_ident()  # a signal handler may have interrupted one of them
        while not sync.passed(deadline) and any(
            held.queued and held.thread != me and model in (None, held.model)
            for held in list(self._holds)
        ):
            sync.sleep(0.002)

    # Ending.

    def refuse(self, ending: Ending, *, queued_too: bool = False) -> None:
        """Refuse new calls. The first ending is the one that errors will name."""
        self.ending = self._endings.setdefault(0, ending)
        for held in list(self._holds):
            if queued_too or not held.queued:
                held.ending = held.ending or self.ending

    def close(self, ending: Ending, timeout: float | None = None, wait: bool = True) -> None:
        forks.notice()
        self.refuse(ending)
        wait = wait and may_wait()
        deadline = sync.deadline_in(timeout)
        dependents = list(self.dependents)
        for dependent in dependents:
            dependent.close(self.ending, None, False)
        if wait:
            self.finish_queued(None, deadline)
        overdue = sync.passed(deadline)
        self.refuse(ending, queued_too=overdue)
        holds = [held for held in list(self._holds) if held.ending is not None]
        for held in holds if ending.how != "dropped" else ():
            sharing.forget(held.model)
        if deadline is not None and not wait and not overdue:
            timers.Timer(deadline, lambda: self.close(ending, 0, wait=False))
        for held in holds:
            held.model.release(held, wait, deadline)
            self._holds.pop(held, None)
        for model in self._models.items():
            if model.retired:  # perhaps earlier, by somebody who didn't wait
                model.drain(wait, deadline)
            if wait:
                model.jobs.join()
        if wait:
            for dependent in dependents:
                dependent.close(self.ending, 1.0, True)
            timers.rest()
        if self._unannounced.pop(0, False) and hasattr(self, "current"):
            self.emit("closed", patience=1.0 if wait else 0)

    def stats(self) -> Stats:
        forks.notice()
        r, memory, models = self.reporter, 0, self._models.items()
        if pids := {pid for model in models for pid in model.worker_pids(draining_too=True)}:
            from safeort._system.processes import resident_bytes

            memory = sum(map(resident_bytes, pids))
        busy = sum(model.calls_in_flight() for model in models)
        return Stats(r.runs, r.failures, r.swaps, r.crashes, r.restarts, r.timeouts, memory, busy)

    def after_fork(self) -> None:
        self.swap_lock = sync.Lock()
        self.reporter.after_fork()
        for held in list(self._holds):
            if held.queued:  # its thread isn't here
                self.release(held, wait=False)
        for dependent in list(self.dependents):
            dependent.after_fork()


def read_from(source: Any, get: Callable[[Lease], T | None]) -> T:
    """`get(source.current)`, again for as long as a swap or a fall back gets in between."""
    while (result := get(source.current)) is None:
        pass
    return result


def may_wait() -> bool:
    """Whether this thread can wait for runs without perhaps waiting for itself."""
    return not inside_a_call() and not on_job_thread()


slots: sync.Registry[Slot] = sync.Registry()
