"""A number of workers, kept up. A pool knows no model: its tenants load their own."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from safeort._base import forks, sync, timers
from safeort._base.control import Control
from safeort._base.faults import backoff
from safeort._base.logs import log
from safeort._model.recipe import PoolSettings
from safeort._model.settings import ProcessSettings
from safeort._runtimes import inheritance
from safeort._system import processes
from safeort._workers.host import turns
from safeort._workers.host.call_info import Owner
from safeort._workers.host.memory.arena import Arena
from safeort._workers.host.process import start_failure
from safeort._workers.host.request import await_start
from safeort._workers.host.worker import Worker
from safeort._workers.launch import Launch
from safeort._workers.protocol import messages
from safeort.errors import ClosedError, SafeOrtError

_SPARE_AFTER = 0.25  # so that starting the spare doesn't slow the first answer
_SPARE_FOR = 600.0
_WEIGH_EVERY = 0.1
_FOR_A_LULL = 1.0  # how long new calls are held back, so that those under way can finish
_SLOW_DEATH = 3.0  # a driver can hold a killed process in the kernel


class Tenant(Protocol):
    load_timeout: float | None

    def died(self, worker: Worker) -> None:
        """One of the pool's workers has ended."""

    def move_in(self, worker: Worker) -> None:
        """Load into a worker that is about to replace another. Raises if that fails."""

    def workers_changed(self) -> None:
        """The pool's list of workers is a new one."""


class Pool:
    """Closing takes no lock. It sets its flag and then ends the workers, and `staff` adds a worker
    and then reads the flag."""

    def __init__(self, settings: PoolSettings, launch: Launch, *, shared: bool = False) -> None:
        self.settings = settings
        self.launch = launch
        self.shared = shared
        self.closed = False
        self.inherited: Callable[[bool], ProcessSettings] = inheritance.capture
        self._runtimes: tuple[str, ...] = ()
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self.arena = Arena()
        self.workers: list[Worker] = []  # replaced, never changed, so that it can be read freely
        self.tenants: sync.Registry[Tenant] = sync.Registry()
        self._host = os.getpid()
        self._all: dict[Worker, None] = {}  # with the spare, and those that are on their way out
        self._spares: list[Worker] = []
        self._lock = sync.Lock()
        self._crashes = 0  # in a row, with no good run between them
        self._died_at = self._weigh_after = -math.inf
        self._pause = 0.0
        self._timers: dict[str, timers.Timer] = {}

    # Keeping up the numbers.

    def staff(self, control: Control, runtime: str = "", device: str = "the pool") -> list[Worker]:
        """The workers, after starting any that are missing. They may not be ready yet."""
        if runtime and runtime not in self._runtimes:
            self._runtimes += (runtime,)
        if len(self._alive()) < self.settings.size:
            pause = backoff(self._crashes)
            while not sync.passed(self._died_at + pause) and not self.closed:
                control.check()
                sync.sleep(0.005)
        with self._lock:
            while len(workers := self._alive()) < self.settings.size:
                control.check()
                worker = self._spares.pop() if self._spares else self._spawn(device)
                self.workers = [*workers, worker]
            if self.settings.max_memory and "weigh" not in self._timers:
                self._later("weigh", _WEIGH_EVERY, Pool._weigh)
            return workers

    def _alive(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.death is None]

    def _spawn(self, device: str) -> Worker:
        # Weakly, so that a pool which nobody holds comes to `__del__`.
        on_death = weakref.WeakMethod(self._died)
        worker = Worker(self.arena, lambda dead: (call := on_death()) and call(dead))
        first = messages.Start(self.inherited(True), self.settings.initializer, self._runtimes)
        try:
            self._all[worker] = None
            if self.closed:
                raise ClosedError("The WorkerPool has been closed.")
            worker.start(self.launch, self.settings, first)
        except BaseException as error:
            worker.end()
            sync.pass_on_interrupt(error)
            if isinstance(error, OSError | RuntimeError) and not isinstance(error, SafeOrtError):
                raise start_failure(device, error) from error
            raise
        return worker

    def _died(self, worker: Worker) -> None:
        assert worker.death is not None
        for gone in [each for each in list(self._all) if each.exited.done]:
            self._all.pop(gone, None)
        serving = worker in self.workers
        if serving and worker.death.fault != "bystander":
            crashed = worker.death.reason != "deadline"
            self._crashes = (0 if worker.served else self._crashes) + crashed
            self._died_at = time.perf_counter()
        for tenant in self.tenants.items():
            tenant.died(worker)
        if serving and self.shared and worker.served and not (self.closed or self.tenants):
            sync.soon("staff", self._staff_quietly)

    def _staff_quietly(self) -> None:
        with contextlib.suppress(SafeOrtError):  # the next load tries again, and says why
            self.staff(Control())

    def _later(self, name: str, delay: float, action: Callable[[Pool], object]) -> None:
        weak = weakref.ref(self)

        def fire() -> None:
            if (pool := weak()) is not None and not pool.closed:
                sync.soon(name, action, pool)

        if earlier := self._timers.get(name):
            earlier.cancel()
        self._timers[name] = timer = timers.after(delay, fire)
        if self.closed:
            timer.cancel()

    # A pool that has lost one worker may well lose another, so for a while it keeps a spare.

    def recovered(self) -> None:
        if time.perf_counter() - self._died_at < _SPARE_FOR:
            self._later("spare", _SPARE_AFTER, Pool._start_spare)

    def _start_spare(self) -> None:
        with self._lock, contextlib.suppress(SafeOrtError):
            if not self._spares:
                self._spares.append(self._spawn("the pool"))
            self._later("spare", _SPARE_FOR, Pool._end_spare)

    def _end_spare(self) -> None:
        with self._lock:
            while self._spares:
                self._spares.pop().end()

    # Replacing workers that are alive.

    def replace(self, worker: Worker, *, spare_objects: bool = False) -> None:
        """Bring up a successor, let the calls in `worker` finish, and end it. No call fails.

        If no successor can start and load every model, this raises, and `worker` serves on.
        With `spare_objects` it also serves on if a library has made objects in it meanwhile.
        """

        def switch(*_: object) -> None:
            with self._lock:
                successor.check(Owner("the pool"), None)
                if not (spare_objects and worker.irreplaceable()):
                    self.workers = [successor if each is worker else each for each in self.workers]

        with self._lock:
            if worker not in self.workers:
                return
            successor = self._spares.pop() if self._spares else self._spawn("the pool")
        try:
            limits = [tenant.load_timeout for tenant in self.tenants.items()]
            limit = max(filter(None, limits), default=None)
            await_start(successor, Owner("the pool"), Control(limit, "load"))
            moved: list[Tenant] = []
            while waiting := [tenant for tenant in self.tenants.items() if tenant not in moved]:
                waiting[0].move_in(successor)
                moved.append(waiting[0])
            if spare_objects and worker.libraries.winner:  # a call under way may be making one
                worker.call(turns.ALONE, Owner(""), Control(_FOR_A_LULL), switch)
            else:
                switch()
        finally:
            if successor not in self.workers:  # or `worker` has died, and been replaced, meanwhile
                successor.end()
        if worker in self.workers:
            return
        for tenant in self.tenants.items():
            tenant.workers_changed()
        while worker.turns.abandoned and not worker.ended.wait(sync.SLICE):
            if not worker.turns.calls:  # nobody wants the result of what is still running
                worker.end()
        with contextlib.suppress(SafeOrtError):  # it has died meanwhile
            worker.call(turns.ALONE, Owner(""), None, lambda *_: worker.end())
        worker.exited.wait(_SLOW_DEATH)

    def waits_for_this_thread(self) -> bool:
        """Whether one of the workers' calls may be waiting for it, as for a library's callback."""
        thread = sync.current_thread()
        callers = {by for worker in self.workers for _, by in worker.turns.calls.copy().values()}
        return sync.get_ident() in callers or (thread is not None and thread.name == "callbacks")

    def _weigh(self) -> None:
        limit = self.settings.max_memory or 0
        for worker in self._alive() if sync.passed(self._weigh_after) else ():
            if not worker.served or processes.resident_bytes(worker.pid) <= limit:
                continue
            if worker.irreplaceable():
                continue
            before = self._alive()
            with contextlib.suppress(SafeOrtError):
                self.replace(worker, spare_objects=True)
            fresh = [processes.resident_bytes(w.pid) for w in self._alive() if w not in before]
            heavy = max(fresh, default=0) > limit
            in_vain = heavy or (worker in self.workers and worker.libraries.winner)
            self._pause = min(2 * self._pause + 1, 600) if in_vain else 0
            self._weigh_after = sync.deadline_in(self._pause)
            if heavy and self._pause == 1:
                log("warning", f"A new worker needs {max(fresh)} bytes, over max_memory={limit}.")
        self._later("weigh", _WEIGH_EVERY, Pool._weigh)

    # Ending.

    def pids(self) -> tuple[int, ...]:
        return tuple(worker.pid for worker in self._alive() if not worker.dying)

    def close(self, wait: bool) -> None:
        self.closed = True
        for timer in list(self._timers.values()):
            timer.cancel()
        workers = list(self._all)
        for worker in workers:
            worker.end()
        deadline = sync.deadline_in(_SLOW_DEATH)
        for worker in workers if wait else ():
            if worker.launched:
                worker.exited.wait(sync.remaining(deadline, _SLOW_DEATH))
        self.arena.close()

    def __del__(
        self, getpid: Callable[[], int] = os.getpid, exiting: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        if exiting():  # modules are half gone, and the workers die with this process
            return
        if getattr(self, "_host", None) == getpid() and not self.closed:  # and not a forked child
            self.close(False)


def _after_fork() -> None:
    """The workers stay the parent's. The child starts its own when it first needs them."""
    for pool in _pools.items():
        pool._reset()


_pools: sync.Registry[Pool] = sync.Registry()
forks.after_fork(_after_fork)
