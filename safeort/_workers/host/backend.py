"""The isolated backend: a proxy for one model in the tables of a pool's workers."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from os import getpid
from typing import Any

from safeort._base import sync
from safeort._base.control import Control
from safeort._model.recipe import SETUP_CALLS, Plan, Recipe, Target, portable
from safeort._model.signature import DType, Placement, Signature
from safeort._model.values import Array, Feed
from safeort._runtimes.feeds import Feeds
from safeort._runtimes.protocol import Backend, Hooks
from safeort._system import native
from safeort._workers.host import abandoned, turns
from safeort._workers.host.device_value import Resident
from safeort._workers.host.errand import Errand, Owner
from safeort._workers.host.fastpath import COLLECT
from safeort._workers.host.lane import Lane
from safeort._workers.host.pool import Pool
from safeort._workers.host.process import Process
from safeort._workers.host.request import Parcel, ask, await_start
from safeort._workers.host.runs import Runs
from safeort._workers.protocol import messages, replies
from safeort.errors import ModelLoadError, SafeOrtError, UnsupportedError, WorkerCrashedError

_UNLOAD = 3.0
_ON_EVERY_WORKER = (*SETUP_CALLS, "release_captured_graph")


class IsolatedBackend(Backend):
    """It holds no model until `mend` has been called."""

    signature: Signature
    placement: Placement

    def __init__(self, pool: Pool, recipe: Recipe, target: Target, hooks: Hooks) -> None:
        self._pool = pool
        self._plan = _for_worker(recipe.plan, pool.settings.size)
        self._snapshots = [recipe.snapshot]  # emptied by close
        self._target = target
        self._hooks = hooks
        self._number = next(messages.numbers)
        self._owner = Owner(
            target.name,
            hooks.name,
            hooks.context,
            accelerated=target.accelerated,
            shared=pool.shared,
            timeout=recipe.plan.timeout,
        )
        self._host = getpid()
        self._loaded: dict[Process, None] = {}
        self._ready: list[Process] = []  # those that calls go to; replaced, never changed
        self._claim = turns.FREE
        self._stateful = self._failed = False
        self._lock = sync.Lock()
        pool.tenants.add(self)

    # Calls.

    def run(self, names: Sequence[str] | None, feed: Feed, control: Control | None) -> list[Any]:
        ready = self._ready
        worker = ready[0] if len(ready) == 1 and getpid() == self._host else self._choose(feed)
        return worker.call(self._claim, self._owner, control, self._run, names, feed)

    def _run(self, lane: Lane, names: Any, feed: Any, control: Control | None) -> list[Any]:
        routine = lane.routines.get(self._number)
        if routine is not None and not self._hooks.faults:
            results = routine.run(lane, names, feed, control)
            if results is COLLECT:
                return self._runs.collect(lane, routine, control)
            if results is not None:
                return results
        feed = self._feeds.check(feed)
        names = None if names is None else list(self._feeds.check_output_names(names))
        self._rehearse(lane, feed, control)
        return self._runs.run(lane, names, feed, control)

    def run_into(self, outputs: dict[str, Any], feed: Feed, control: Control | None) -> list[Any]:
        checked = self._feeds.check(feed)
        self._feeds.check_output_names(list(outputs))

        def act(lane: Lane, *_: object) -> list[Any]:
            self._rehearse(lane, checked, control)
            return self._runs.run_into(lane, outputs, checked, control)

        return self._choose(checked, outputs).call(self._claim, self._owner, control, act)

    def call(self, method: str, arguments: tuple[Any, ...], control: Control | None) -> Any:
        request, errand = messages.Invoke(self._number, method, arguments), self._errand()
        self._choose()
        for worker in self._ready[: None if method in _ON_EVERY_WORKER else 1] or [self._choose()]:
            result = next(iter(ask(worker, self._claim, errand, control, request)), None)
        if method in SETUP_CALLS:
            self._plan = self._plan.after_call(method, arguments)
        return result

    def _errand(self) -> Errand:
        return Errand(self._owner, "run")

    def _choose(self, *values: Any) -> Process:
        """The worker that holds the call's values, or else the least busy."""
        ready = self._ready if getpid() == self._host else []
        if not ready:
            self._owner.closing.check()
            error = WorkerCrashedError("No worker has this model.", device=self._owner.device)
            error._fault = "absent"
            raise error
        if len(ready) == 1:
            return ready[0]
        for named in values:
            for value in named.values() if isinstance(named, dict) else ():
                value = getattr(value, "_safeort_content", value)
                if isinstance(value, Resident) and value.process in self._loaded:
                    return value.process
        return min(ready, key=Process.load)

    def _rehearse(self, lane: Lane, feed: Feed, control: Control | None) -> None:
        try:
            fault = self._hooks.faults.pop(0)
        except IndexError:
            return
        # The whole worker stops answering, and not only this lane.
        lane.process.turns.calls[lane.pin] = turns.ALONE, sync.get_ident()
        errand = Errand(self._owner, "run", feed, rehearsed=True)
        Parcel(lane, errand, control).send(messages.Apply(_fail, (fault,)))

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self._pool.arena.empty(shape, dtype)

    # Being in the workers.

    def ready(self) -> bool:
        return bool(self._ready)

    def whole(self) -> bool:
        workers = self._pool.workers
        everywhere = all(worker in self._loaded and worker.death is None for worker in workers)
        return self._stateful or (everywhere and len(workers) == self._pool.settings.size)

    def mend(self, control: Control) -> None:
        """Load the model into each of the pool's workers that lacks it."""
        try:
            self._failed = False
            workers = self._pool.staff(control, self._target.runtime, self._target.name)
            missing = [worker for worker in workers if worker not in self._loaded]
            if missing and not hasattr(self, "signature"):  # the first load may write files
                self._install(missing.pop(0), control)
            if not self._stateful:
                _together([lambda w=worker: self._install(w, control) for worker in missing])  # type: ignore[misc]
            elif missing and not self._pool.shared:
                raise UnsupportedError("A stateful model keeps one state, so it needs workers=1.")
            self._pool.recovered()
        except BaseException:
            self._failed = True
            raise

    def _install(self, worker: Process, control: Control) -> None:
        try:
            self._load(worker, control)
            self._hooks.restored()
            with self._lock:
                self._loaded[worker] = None
                self._ready = [w for w in self._pool.workers if w in self._loaded] or [worker]
        except BaseException:
            worker.post(messages.Forget(self._number))
            raise
        if worker.death is not None or self._owner.closing.reason:  # just too soon to see it
            self._leave(worker)
            worker.post(messages.Forget(self._number))
            worker.check(self._owner, None)

    def _load(self, worker: Process, control: Control) -> None:
        owner, plan, errand = self._owner, self._plan, Errand(self._owner, "load")
        claim = turns.LOADER | turns.DEVICE * self._target.accelerated
        self._hooks.progress("loading")
        await_start(worker, owner, control)
        for snapshot in self._snapshots[:]:
            settings = self._pool.inherited(self._target.accelerated)
            request = messages.Load(self._number, Recipe(snapshot, plan), self._target, settings)

            def load(lane: Lane, *_: object, request: messages.Load = request) -> Any:
                results = Parcel(lane, errand, control).send(request)
                lane.errand = errand  # until we believe it
                found, lane.errand = replies.read_loaded(results), None
                return found

            try:
                found = worker.call(claim, owner, control, load)
                signature, placement, owner.packages, guessing = found
            except ModelLoadError as error:
                raise _with_advice(error) from error.__cause__
        owner.closing.check()
        if not hasattr(self, "signature"):
            self._runs = Runs(self._number, owner, signature, guessing)
            self._feeds = Feeds(signature)
            self.signature, self.placement = signature, placement
            self._stateful, owner.device = placement.stateful, placement.device
            self._claim = turns.FREE if placement.concurrent else turns.DEVICE
            self._plan = self._plan._replace(reloading=True)
        if placement.stateful:
            worker.stateful.add(self._number)
        if (feed := self._hooks.warmup()) is not None:
            self._hooks.progress("warming")
            warm = messages.Warm(self._number, self._feeds.check(feed))
            ask(worker, self._claim, errand._replace(feed=warm.feed), control, warm)
        elif plan.reloading:
            owner.cold.add(worker.pid)
        for call in self._plan.setup if self._plan.setup is not plan.setup else ():
            ask(worker, self._claim, errand, control, messages.Invoke(self._number, *call))

    def _leave(self, worker: Process) -> bool:
        with self._lock:
            held = worker in self._loaded
            self._loaded.pop(worker, None)
            self._ready = [each for each in self._ready if each is not worker]
        self._owner.cold.discard(worker.pid)
        worker.stateful.discard(self._number)
        return held

    def died(self, worker: Process) -> None:
        if self._leave(worker) and worker.death is not None:
            self._hooks.lost(worker.death.for_owner(self._owner))

    def move_out(self) -> None:
        self._failed = False
        if hasattr(self, "signature") and not self.whole():
            self._hooks.stirred()

    def moved(self) -> bool:
        gone = self._owner.closing.reason is not None or not hasattr(self, "signature")
        return self._failed or gone or self.whole()

    def spoil(self) -> None:
        for worker in list(self._loaded):
            self._leave(worker)
            worker.end()

    # Ending.

    def cancel(self) -> None:
        self._owner.closing.stop("closed")
        for worker in [] if self._pool.shared else self._pool.workers:
            if worker.turns.calls:
                worker.end()

    def close(self, wait: bool) -> None:
        self._owner.closing.stop("closed")
        self._snapshots.clear()
        self._ready = []
        try:
            if wait:
                self.unload()
            elif self._pool.shared:
                sync.soon("unload", self.unload)
        finally:
            if not self._pool.shared:
                self._pool.close(wait)

    def unload(self) -> None:
        """This writes profiles and releases the device, and a driver may crash in it."""
        owner = self._owner.bystander()
        for worker in list(self._loaded):
            dropped = False
            try:
                if worker.dying:  # its news is on the way, and only a tenant hears it
                    worker.ended.wait(abandoned.COLLECTING)
                control, request = Control(_UNLOAD), messages.Drop(self._number)
                self._leave(worker)
                if self._pool.shared or not worker.turns.lingering:
                    ask(worker, self._claim, Errand(owner, "close"), control, request)
                    dropped = True
            except SafeOrtError as error:
                if error._fault in ("crash", "killed"):
                    self._hooks.lost(error.with_traceback(None))
            finally:
                if not dropped:
                    worker.post(messages.Forget(self._number))
                worker.forget_routines(self._number)
        self._pool.tenants.discard(self)

    def __del__(self) -> None:
        for worker in list(getattr(self, "_loaded", ())):
            worker.post(messages.Forget(self._number))

    def after_fork(self, busy: bool) -> bool:
        return False  # the workers stay the parent's

    def worker_pids(self) -> tuple[int, ...]:
        return tuple(w.pid for w in self._ready if not w.dying and w.death is None)


def _for_worker(plan: Plan, workers: int) -> Plan:
    options, cores = portable(plan.options, "to a worker"), native.usable_cores()
    if not options.values.get("intra_op_num_threads") and (workers > 1 or native.confined()):
        threads = {"intra_op_num_threads": max(1, cores // workers)}
        options = options._replace(values=options.values | threads)
    return plan.bare()._replace(options=options, warmup=None)


def _with_advice(error: ModelLoadError) -> ModelLoadError:
    if "is not a registered function/op" in str(error):
        error.args = (
            f"{error} If that operator is written in Python, it exists only in this process. "
            "Register it in the workers too, with isolated=WorkerPool(initializer=function).",
        )
    return error


def _together(jobs: list[Callable[[], object]]) -> None:
    """Run the jobs at once, and raise the first failure when all have finished."""
    failures: list[Exception] = []

    def attempt(job: Callable[[], object]) -> None:
        try:
            job()
        except Exception as error:
            failures.append(error)

    threads = [sync.start_thread("load", attempt, job) for job in jobs[1:]]
    for job in jobs[:1]:
        attempt(job)
    for thread in threads:
        thread.join(float("inf"))
    if failures:
        raise failures.pop(0)


def _fail(how: str) -> None:
    """In the worker, for safeort.testing."""
    if how == "crash":
        # A thread that starts at address 8 faults outside ctypes, which on Windows would turn the
        # access violation into an exception.
        if sys.platform == "win32":
            ctypes.windll.kernel32.CreateThread(None, 0, ctypes.c_void_p(8), None, 0, None)
        else:
            ctypes.memset(8, 0, 1)
    while True:
        sync.sleep(3600)
