"""The isolated backend: a proxy for one model in the tables of a pool's workers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from os import getpid
from typing import NamedTuple

from safeort._base import sync
from safeort._base.control import Control, locked
from safeort._model.recipe import SETUP_CALLS, Plan, Recipe, Target, portable, refuse_addresses
from safeort._model.signature import DType, Placement, Signature
from safeort._model.values import Array, Feed, Places
from safeort._runtimes.protocol import Backend
from safeort._system import native
from safeort._workers.host import abandoned, turns
from safeort._workers.host.call_info import CallInfo, Owner
from safeort._workers.host.device_value import DeviceValue
from safeort._workers.host.lane import Lane
from safeort._workers.host.pool import Pool
from safeort._workers.host.prepared import Runs
from safeort._workers.host.request import Request, ask, await_start
from safeort._workers.host.worker import Worker
from safeort._workers.protocol import messages, replies
from safeort.errors import ModelLoadError, SafeOrtError, UnsupportedError, WorkerCrashedError

_UNLOAD = 3.0
_ON_EVERY_WORKER = (*SETUP_CALLS, "release_captured_graph")


def _nothing(*_: object) -> None:
    """For a hook that nobody needs."""


class Hooks(NamedTuple):
    """How a backend reaches whoever admitted it."""

    name: str = ""
    loading: Callable[[], object] = _nothing  # as a worker begins to load
    # Makes a loaded worker fit to serve, given a control for that one. Says whether it ran a feed.
    warm: Callable[[Backend, Control], bool | None] = _nothing
    control: Callable[[], Control] = lambda: Control(what="load")  # for a load that the pool wants
    context: Callable[[], Mapping[str, object]] = dict  # for a crash report
    # These two must not block. `lost` gets the error for the model's owner, if there is one.
    lost: Callable[[SafeOrtError | None], object] = _nothing
    restored: Callable[[], object] = _nothing
    faults: list[str] = []  # noqa: RUF012 - failures to rehearse, one for each of the next runs


class IsolatedBackend(Backend):
    """It holds no model until `fill` has been called."""

    signature: Signature
    placement: Placement

    def __init__(self, pool: Pool, recipe: Recipe, target: Target, hooks: Hooks) -> None:
        _refuse_addresses(recipe.plan, target)
        self._pool = pool
        self._plan = plan = _for_worker(recipe.plan, pool.settings.size)
        self._snapshots = [recipe.snapshot]  # emptied by close
        self._target = target
        self._hooks, self._faults = hooks, hooks.faults
        self._number = next(messages.numbers)
        owner = Owner(
            target.name, hooks.name, hooks.context, shared=pool.shared, timeout=plan.timeout
        )
        owner.accelerated, owner.load_timeout = target.accelerated, plan.load_timeout
        self._owner, self.load_timeout = owner, plan.load_timeout
        self._host = getpid()
        self._loaded: dict[Worker, None] = {}
        self._ready: list[Worker] = []  # those that calls go to; replaced, never changed
        self._runs: Runs | None = None
        self._claim = turns.FREE
        self._stateful = False
        self._lock = sync.Lock()  # for `_ready`
        self._loading = sync.Lock()  # so that no worker is given the model twice
        pool.tenants.add(self)

    # Calls.

    def run(self, names: Sequence[str] | None, feed: Feed, control: Control | None) -> list[object]:
        ready = self._ready
        if len(ready) == 1 and getpid() == self._host and not (control and control.worker):
            worker = ready[0]
        else:
            worker = self._choose(control, feed)
        if self._faults:
            self._rehearse(worker, feed, control)
        return worker.call(self._claim, self._owner, control, self._run, names, feed)

    def run_into(self, outputs: Places, feed: Feed, control: Control | None) -> Sequence[object]:
        worker = self._choose(control, feed, outputs)
        if self._faults:
            self._rehearse(worker, feed, control)
        return worker.call(self._claim, self._owner, control, self._run_into, outputs, feed)

    def call(self, method: str, arguments: tuple[object, ...], control: Control | None) -> object:
        message, info = (
            messages.Invoke(self._number, method, arguments),
            CallInfo(self._owner, "run"),
        )
        chosen = self._choose(control)
        workers = [chosen] if control and control.worker else self._ready or [chosen]
        for worker in workers[: None if method in _ON_EVERY_WORKER else 1]:
            (result,) = ask(worker, self._claim, info, control, message)
        if method in SETUP_CALLS:
            self._plan = self._plan.after_call(method, arguments)
        return result

    def _choose(self, control: Control | None, *values: object) -> Worker:
        """The worker that the call is meant for, or that holds its values, or the least busy."""
        if control is not None and isinstance(control.worker, Worker):
            return control.worker
        ready = self._ready if getpid() == self._host else []
        if len(ready) == 1:
            return ready[0]
        if not ready:
            self._owner.closing.check()
            raise _absent(self._owner.device)
        for named in values:
            for value in named.values() if isinstance(named, dict) else ():
                value = getattr(value, "_safeort_content", value)
                holder = value.process if isinstance(value, DeviceValue) else None
                if isinstance(holder, Worker) and holder in self._loaded:
                    return holder
        return min(ready, key=Worker.load)

    def _rehearse(self, worker: Worker, feed: Feed, control: Control | None) -> None:
        """For safeort.testing: have the worker crash or hang in place of this run."""

        def act(lane: Lane, *_: object) -> None:
            try:
                fault = self._faults.pop(0)
            except IndexError:  # another run has taken it
                return
            # The whole worker stops answering, and not only this lane.
            worker.turns.calls[lane.pin] = turns.ALONE, sync.get_ident()
            info = CallInfo(self._owner, "run", feed, rehearsed=True)
            Request(lane, info, control).send(messages.Fail(fault))

        if control is None or control.what == "run":
            feed = self._check(feed)
            worker.call(self._claim, self._owner, control, act)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self._pool.arena.empty(shape, dtype)

    # Being in the workers.

    def ready(self) -> bool:
        return bool(self._ready)

    def holds_values(self) -> bool:
        return not self._pool.shared and any(w.ledger.holds_device_values() for w in self._ready)

    def complete(self) -> bool:
        if self._stateful:  # it lives in one worker
            return self.ready()
        workers = self._pool.workers
        everywhere = all(worker in self._loaded and worker.death is None for worker in workers)
        return everywhere and len(workers) == self._pool.settings.size

    def fill(self, control: Control) -> None:
        locked(self._loading, control.check, self._fill, control)

    def _fill(self, control: Control) -> None:
        workers = self._pool.staff(control, self._target.runtime, self._target.name)
        missing = [worker for worker in workers if worker not in self._loaded]
        if missing and self._runs is None:  # the first load may write files, so it goes alone
            self._install(missing.pop(0), control)
        if not self._stateful:
            _together([functools.partial(self._install, worker, control) for worker in missing])
        elif missing and not self._pool.shared:
            raise UnsupportedError("A stateful model keeps one state, so it needs workers=1.")
        self._pool.recovered()

    def move_in(self, worker: Worker) -> None:
        def load() -> None:
            if self._runs is None or worker in self._loaded:
                return
            if not self._stateful:
                return self._install(worker, control)
            try:  # its state can't move, so this only shows that it will load again
                self._load(worker, control)
            finally:
                worker.post(messages.Forget(self._number))

        control = self._hooks.control()
        try:
            locked(self._loading, control.check, load)
        except SafeOrtError:
            if self._owner.closing.reason is None and control.reason != "closed":
                raise

    def _install(self, worker: Worker, control: Control) -> None:
        try:
            self._load(worker, control)
            self._hooks.restored()
            self._loaded[worker] = None
            if self._stateful:
                worker.stateful.add(self._number)
            self.workers_changed()
        except BaseException:
            worker.post(messages.Forget(self._number))
            raise
        if (
            worker.death is not None or self._owner.closing.reason
        ):  # and `_loaded` didn't have it yet
            self._leave(worker)
            worker.post(messages.Forget(self._number))
            worker.check(self._owner, None)

    def _load(self, worker: Worker, control: Control) -> None:
        owner, plan, info = self._owner, self._plan, CallInfo(self._owner, "load")
        claim = turns.LOADER | turns.DEVICE * self._target.accelerated
        self._hooks.loading()
        await_start(worker, owner, control)

        def load(lane: Lane, message: messages.Load, *_: object) -> replies.Loaded:
            results = Request(lane, info, control).send(message)
            lane.info = info  # so that a reply which is garbage is blamed on this load
            found, lane.info = replies.read_loaded(results), None
            return found

        for snapshot in self._snapshots[:]:
            settings = self._pool.inherited(self._target.accelerated)
            message = messages.Load(self._number, Recipe(snapshot, plan), self._target, settings)
            try:
                loaded = worker.call(claim, owner, control, load, message)
            except ModelLoadError as error:
                raise _with_advice(error) from error.__cause__
        owner.closing.check()
        if self._runs is None:
            self._adopt(loaded)
        part = control.branch()
        part.worker = worker
        if not self._hooks.warm(self, part) and (plan.reloading or owner.accelerated):
            owner.cold.add(worker.pid)
        for call in self._plan.setup if self._plan.setup is not plan.setup else ():
            ask(worker, self._claim, info, control, messages.Invoke(self._number, *call))

    def _adopt(self, loaded: replies.Loaded) -> None:
        """Take on what the first worker has said of the model."""
        self.signature, self.placement, self._owner.packages, guessing = loaded
        self._stateful, self._owner.device = self.placement.stateful, self.placement.device
        self._claim = turns.FREE if self.placement.concurrent else turns.DEVICE
        self._plan = self._plan._replace(reloading=True)
        runs = Runs(self._number, self._owner, self.signature, guessing)
        self._run, self._run_into, self._check = runs.run, runs.run_into, runs.feeds.check
        self._runs = runs

    def workers_changed(self) -> None:
        with self._lock:
            serving = [worker for worker in self._pool.workers if worker in self._loaded]
            self._ready = serving or list(self._loaded)[:1]

    def _leave(self, worker: Worker) -> bool:
        with self._lock:
            held = worker in self._loaded
            self._loaded.pop(worker, None)
            self._ready = [each for each in self._ready if each is not worker]
        self._owner.cold.discard(worker.pid)
        worker.stateful.discard(self._number)
        return held

    def died(self, worker: Worker) -> None:
        if self._leave(worker) and worker.death is not None:
            self._hooks.lost(worker.death.for_owner(self._owner))

    def end_workers(self) -> None:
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
        if self._runs is not None:
            self._runs.of_companions.clear()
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
        info = CallInfo(self._owner.after_close(), "close")
        for worker in list(self._loaded):
            dropped = False
            try:
                if worker.dying:  # only a tenant is told of its death, so stay one until then
                    worker.ended.wait(abandoned.COLLECTING)
                self._leave(worker)
                if self._pool.shared or not worker.turns.abandoned:
                    ask(worker, self._claim, info, Control(_UNLOAD), messages.Drop(self._number))
                    dropped = True
            except SafeOrtError as error:
                if error._fault in ("crash", "killed"):
                    self._hooks.lost(error.with_traceback(None))
            finally:
                if not dropped:
                    worker.post(messages.Forget(self._number))
                worker.forget_prepared(self._number)
        self._pool.tenants.discard(self)

    def __del__(self) -> None:
        for worker in list(getattr(self, "_loaded", ())):
            worker.post(messages.Forget(self._number))

    def after_fork(self, busy: bool) -> bool:
        return False  # the workers stay the parent's

    def worker_pids(self) -> tuple[int, ...]:
        return tuple(w.pid for w in self._ready if not w.dying and w.death is None)


def _absent(device: str) -> WorkerCrashedError:
    """Made apart, since the frame that raises it would be in a cycle with it, and keep the feed."""
    error = WorkerCrashedError("No worker has this model.", device=device)
    error._fault = "absent"
    return error


def _refuse_addresses(plan: Plan, target: Target) -> None:
    """A session that asked for no worker may still use one on a device that needs no address."""
    if plan.isolated:
        refuse_addresses(plan.providers or (), plan.options, "to a worker")
    elif target.accelerated:
        refuse_addresses(target.named_providers, plan.options._replace(calls=()), "to a worker")


def _for_worker(plan: Plan, workers: int) -> Plan:
    options, cores = portable(plan.options, "to a worker"), native.usable_cores()
    if not options.values.get("intra_op_num_threads") and (workers > 1 or native.confined()):
        threads = {"intra_op_num_threads": max(1, cores // workers)}
        options = options._replace(values=options.values | threads)
    return plan.bare()._replace(options=options, warmup=None, verify=False)


def _with_advice(error: ModelLoadError) -> ModelLoadError:
    if "is not a registered function/op" in str(error):
        error.args = (
            f"{error} If that operator is written in Python, it exists only in this process. "
            "Register it in the workers too, with isolated=WorkerPool(initializer=function).",
        )
    return error


def _together(jobs: Sequence[Callable[[], object]]) -> None:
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
