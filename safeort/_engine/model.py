"""One model for as long as anything holds it.

It is in one `State`, which only `report` changes, and only as `policy.decide` says. Every load
after the first is made by one thread, so that no caller's deadline can undo the work.
"""

from __future__ import annotations

import copy
import functools
import itertools
import os
import time
from collections.abc import Sequence

from safeort._base import sync, timers
from safeort._base.budget import Budget
from safeort._base.control import Companion, Control, Switch
from safeort._base.faults import backoff
from safeort._base.logs import log
from safeort._base.raw_errors import drop_locals
from safeort._devices import health
from safeort._devices.order import Skip
from safeort._engine import idle, policy
from safeort._engine.admission.attempt import Terms
from safeort._engine.admission.choosing import Admission, Admitted
from safeort._engine.admission.loader import Loader, Observer
from safeort._engine.admission.monitor import Monitor
from safeort._engine.admission.trials import Trials
from safeort._engine.admission.verification import Verifier
from safeort._engine.events import Audience, Holder, Kind
from safeort._engine.gate import CANCEL_GRACE, Gate
from safeort._engine.jobs import Jobs
from safeort._engine.policy import Action, State, Trigger
from safeort._engine.promotion import Promoter
from safeort._model.files.snapshot import Snapshot
from safeort._model.recipe import Plan, Recipe, Target
from safeort._model.signature import Placement, Signature
from safeort.errors import DeadlineError, DeviceUnavailableError, FallbackWarning, SafeOrtError

_TRY_AGAIN = 5.0  # if some of a model's workers still serve, so that no caller asks for the rest
_numbers = itertools.count()


class _Task:
    """The work of bringing a model back."""

    def __init__(self) -> None:
        self.thread: sync.Thread | None = None
        self.finished = sync.Latch()
        self.opened = False  # it has opened a gate, and has only its events left to deliver
        self.error: Exception | None = None


class Model:
    target: Target  # where it last ran

    def __init__(self, recipe: Recipe, token: str | None = "") -> None:
        self.loader = Loader(recipe)
        weakly = sync.weakly
        observer = Observer(
            weakly(self._lost), weakly(self._restored), weakly(self._wrong), weakly(self._review)
        )
        self.admission = Admission(self.loader, observer)
        self.name, self.timeout = self.loader.name, recipe.plan.timeout
        self.audience = Audience(self.name)
        # Unpickled copies with the same token share a model. A stateful one has none.
        self.token = os.urandom(16).hex() if token == "" else token
        self.sequence = Companion()  # for a stateful model's callers with no state of their own
        # These describe the latest load.
        self.gate = Gate()
        self.signature: Signature | None = None
        self.placement: Placement | None = None  # None while it isn't known where it will run
        self.device, self.in_worker, self.stateful = "", recipe.plan.isolated, False
        self.plain = False  # it has been loaded, and a run needs nothing but the gate
        # These are what `policy.decide` goes by.
        self._state, self._history = State.DORMANT, policy.History()
        self._number, self._runs_seen, self._struck_at = next(_numbers), 0, 0.0
        self._histories: dict[object, policy.History] = {}  # on devices that it has stepped off
        self._cause: SafeOrtError | None = None  # of the latest such step
        self._reloads = Budget(8, 2.0)
        self._reset_threads()
        models.add(self)

    def _reset_threads(self) -> None:
        self._lock, self._task = sync.Lock(), None
        self.jobs = Jobs()  # its own, so that runs stuck on one model can't starve the next
        self.trials = Trials(self.loader)
        self.promoter = Promoter(self)

    _task: _Task | None

    @property
    def plan(self) -> Plan:
        return self.loader.plan

    @property
    def snapshot(self) -> Snapshot | None:
        return self.loader.snapshot

    @property
    def state(self) -> State:
        """Closing takes no lock, so it has a switch of its own, which no transition can undo."""
        return State.CLOSED if self.loader.closing.on else self._state

    @property
    def retired(self) -> bool:
        return self.loader.closing.on

    def replan(self, plan: Plan) -> None:
        self.loader.plan, self.token = plan, self.token and os.urandom(16).hex()
        self.promoter.cancel()  # what it is loading follows the old plan
        self.promoter.review()

    def post(self, kind: Kind, error: BaseException | None = None) -> None:
        self.audience.post(kind, self.device, error)

    # Changing state.

    def report(
        self, gate: Gate, trigger: Trigger, error: SafeOrtError | None = None
    ) -> Action | None:
        """Something has happened to `gate`. Returns None if that is no longer the model's own."""
        with self._lock:
            backend = gate.open
            if gate is not self.gate or (backend is None and trigger in policy.BLAMES):
                return None
            facts = self._facts(trigger)
            self._state, action, self._history = policy.decide(
                self.state, trigger, self._history, facts
            )
            if action in (Action.LEAVE, Action.STEP_ASIDE):
                self._leave(trigger, error, for_good=action is Action.LEAVE)
            if action in policy.UNLOADS:
                gate.open = None
                self.promoter.cancel()
        if backend is not None and gate.open is None and trigger in policy.DEVICE_FAULTS:
            backend.end_workers()
        if action is Action.UNLOAD and trigger != "idle":
            sync.soon("unload", gate.settle, 1.0)
        self._start_task()
        return action

    def _leave(self, trigger: Trigger, error: SafeOrtError | None, *, for_good: bool) -> None:
        history, standing, self.placement = self._history, self.admission.standings.current, None
        assert standing is not None
        error = copy.copy(error)  # it is kept, and the original's traceback holds the caller's feed
        # A driver that has failed in this process, unless only for want of memory, may stay broken.
        standing.spoiled |= history.isolated or (for_good and trigger != "memory")
        if not for_good:
            self._histories[standing], self._cause = history, error
        elif error is not None:
            crashes = history.only_crashes and history.strikes >= policy.LIMIT
            self.admission.leave(error, crashes=crashes and trigger != "wrong")

    def _facts(self, trigger: Trigger) -> policy.Facts:
        now, runs, others = time.perf_counter(), self.gate.runs, 0.0
        if trigger in policy.SHARED:
            others = health.of(self.target, self.plan).strike(self._number, policy.STRIKES[trigger])
        facts = policy.Facts(
            can_leave=self.admission.can_leave(),
            in_worker=self.in_worker,
            stateful=self.stateful,
            worked=runs > self._runs_seen,
            may_reload=trigger not in policy.DEVICE_FAULTS or self._reloads.take(),
            quiet_for=now - self._struck_at,
            others_strikes=others,
            stand_in=self.admission.has_stand_in()
            and (trigger in policy.DEVICE_FAULTS or not self._serves()),
        )
        self._runs_seen = runs
        if trigger in policy.STRIKES:
            self._struck_at = now
        return facts

    def _lost(self, gate: Gate, error: SafeOrtError | None) -> None:
        """One of `gate`'s workers has gone, by this model's fault if there is an `error`."""
        if error is not None:
            self.post("hung" if isinstance(error, DeadlineError) else "crashed", error)
            sync.soon("events", self.audience.flush)
        if (backend := gate.open) is not None and (error is not None or not backend.complete()):
            self.report(gate, (error and error._fault) or "bystander", error)

    def _restored(self) -> None:
        self.post("restarted")

    def _wrong(self, gate: Gate, error: SafeOrtError) -> None:
        self.report(gate, "wrong", error)

    def _review(self) -> None:
        self.promoter.review()

    def _unload(self, gate: Gate) -> None:
        if self.report(gate, "idle") is Action.UNLOAD:
            gate.retire(True)
            self.post("unloaded")
            self.audience.flush()

    def start_timers(self) -> None:
        """Once callers can reach the model; any sooner, and it could go or move before they do."""
        self.promoter.review()
        plan, gate = self.plan, self.gate
        keeps = self.stateful or plan.options.values.get("enable_profiling")
        if plan.idle_timeout and gate.open is not None and gate.timer is None and not keeps:
            idle.watch(gate, plan.idle_timeout, self._unload)

    # Loading.

    def load(self, terms: Terms) -> list[Skip]:
        """The first load, on the caller's thread. Returns the devices that were passed over."""
        task = self._task = _Task()
        try:
            self.report(self.gate, "absent")
            skips = self._open(terms, None)
        except BaseException:
            self.report(self.gate, "load failed")
            raise
        finally:
            self._task = None
            task.finished.set()
        self._start_task()  # if a worker has died already
        self.announce(skips)
        return skips

    def _open(self, terms: Terms, event: Kind | None) -> list[Skip]:
        admitted = self.admission.open(terms, isolated=self._history.isolated)
        self.loader.control(None).check()
        with self._lock:
            self._publish(admitted, event)
        self._check_workers(self.gate)
        return list(admitted.skips)

    def _publish(self, admitted: Admitted, event: Kind | None) -> None:
        assert admitted.candidate is not None
        standing, (gate, backend, self.target, self.in_worker, _), _ = admitted.candidate
        moved, placement = standing is not self.admission.standings.current, backend.placement
        self.placement, self.device, self.stateful = placement, placement.device, placement.stateful
        self.signature = self.signature or backend.signature
        self.plain = not self.stateful
        self.token = None if self.stateful else self.token
        self.admission.serve(admitted.candidate)
        for skip in admitted.skips:
            drop_locals(skip.error)
            self.post("fell_back", skip.error)
        cause, self._cause = self._cause, None
        if cause is not None and moved:
            self.post("fell_back", cause)
        elif event is not None:
            self.post("loaded" if admitted.skips and event != "moved" else event)
        self.gate, self._runs_seen = gate, 0
        self.report(
            gate, "moved" if event == "moved" else "loaded elsewhere" if moved else "loaded"
        )
        if event == "moved":
            history = self._histories.pop(standing, self._history)
            isolated = self.in_worker and not self.plan.isolated
            self._history = history._replace(recovering=False, isolated=isolated)

    def _check_workers(self, gate: Gate) -> None:
        """One may have died before the gate was ours to report on."""
        if (backend := gate.open) is not None and not backend.complete():
            self.report(gate, "bystander")

    def may_move(self) -> bool:
        return self.state is State.SERVING

    def move(self, admitted: Admitted, cancel: Switch) -> bool:
        """Let a better device take over, unless the model can't move just now."""
        assert admitted.candidate is not None
        with self._lock:
            old, backend, new = self.gate, self.gate.open, admitted.candidate.loaded.gate
            if old is new:
                return True
            if cancel.on or not self.may_move() or backend is None or backend.holds_values():
                return False
            try:
                if self.stateful:
                    old.open = None  # so that no sequence can begin once we have looked
                    if old.callers() or not isinstance(backend, Monitor) or backend.sequences:
                        return False
                self._publish(admitted, "moved")
            finally:
                old.open = backend if self.gate is old and not self.retired else None
        sync.soon("unload", _retire_when_unused, old)
        self._check_workers(new)
        self.start_timers()
        return True

    def announce(self, skips: Sequence[Skip], *, post: bool = False) -> None:
        """Deliver the events that have been posted, and warn of the devices in `skips`."""
        for skip in skips if post else ():
            self.post("fell_back", skip.error)
        self.audience.flush()
        for skip in skips:
            if not skip.step.quiet:
                label, reason = skip.step.label, skip.reason
                self.audience.warn(
                    f"Running on {self.device} because {label} can't be used: {reason}"
                )

    def wake(self, control: Control | None) -> None:
        """Return when the model can serve, or raise why it can't."""
        with self._lock:  # so that the task can't finish before we have seen it
            if not self._serves():
                self.report(self.gate, "absent")
            task, serving_since = self._task, None
        if task is None or (not task.opened and self._serves()):
            return
        while not task.finished.wait(sync.SLICE) and not self.retired:
            if control is not None:
                control.check()
            if self._serves():
                # Its events should come before the call's result, but a listener may need us.
                serving_since = serving_since or time.perf_counter()
                if not task.opened or time.perf_counter() - serving_since > 1:
                    return
        if task.error is not None and not self.retired:
            raise copy.copy(task.error)

    def _serves(self) -> bool:
        return (backend := self.gate.open) is not None and bool(backend.ready())

    def _has_work(self) -> bool:
        return self.state in (State.LOADING, State.REFILLING)

    def _start_task(self) -> None:
        with self._lock:
            if self._task is not None or not self._has_work():
                return
            task = _Task()
            try:
                task.thread = sync.start_thread("load", self._work, task)
            except RuntimeError:  # as at exit
                task.thread = None
            self._task = task
        if task.thread is None:
            self._work(task)

    def _work(self, task: _Task) -> None:
        with self._lock:
            if self._task is not task:
                return  # the caller that started this thread was interrupted
        skips: list[Skip] = []
        try:
            while self._task is task:
                task.error = None
                try:
                    if self.state is State.LOADING:
                        skips += self._reload()
                        task.opened = True
                    elif self.state is State.REFILLING:
                        self._refill(self.gate)
                except Exception as error:
                    drop_locals(error)
                    task.error = _for_callers(error)
                with self._lock:
                    self._task = task if self._has_work() else None
            self.announce(skips if task.error is None else [])
        except FallbackWarning as warning:  # a filter made it an error, but nobody can catch it
            log("warning", str(warning))
        finally:
            if self._task is task:
                self._task = None
            task.finished.set()
            self.start_timers()

    def _reload(self) -> list[Skip]:
        history, control = self._history, self.loader.control(None)
        try:
            self.gate.settle(1.0)  # its device may not have room for two
            until = sync.deadline_in(backoff(history.reloads))
            while not sync.passed(until):
                control.check()
                sync.sleep(sync.SLICE)
            return self._open(Terms(), "restarted" if history.recovering else "loaded")
        except BaseException:
            self.report(self.gate, "load failed")
            raise

    def _refill(self, gate: Gate) -> None:
        if (backend := gate.open) is None:
            return
        try:
            self.loader.refill(backend, self.target)
        except Exception as error:
            if gate.open is None:
                return  # it was shut meanwhile, which is what stopped the load
            self.post(
                "hung" if isinstance(error, DeadlineError) else "crashed",
                error.with_traceback(None),
            )
            cause = error if isinstance(error, SafeOrtError) else SafeOrtError(repr(error))
            self.report(gate, self._refill_failure(cause), cause)
            if not self._has_work() and backend.ready():
                timers.after(_TRY_AGAIN, functools.partial(sync.weakly(self._lost), gate, None))
            raise
        with self._lock:
            if backend.complete():
                self.report(gate, "refilled")

    def _refill_failure(self, error: SafeOrtError) -> Trigger:
        hung = isinstance(error, DeadlineError) and self.target.accelerated
        if (
            hung
            or isinstance(error, DeviceUnavailableError)
            or error._fault in ("failed", "lost", "memory")
        ):
            return "refill refused"
        return "refill crashed" if error._fault == "crash" else "refill failed"

    # Ending.

    def release(self, holder: Holder, wait: bool, deadline: float | None = None) -> None:
        """The last holder to leave closes the model."""
        self.audience.remove(holder)
        if not self.audience.holders:
            self.halt(cancel=False)
            self.loader.snapshot = None
            self.drain(wait, deadline)

    def drain(self, wait: bool, deadline: float | None) -> None:
        """Free a closed model. It can be repeated, by a caller that is more willing to wait."""
        if wait and (task := self._task) is not None:
            sync.join(task.thread, CANCEL_GRACE)
        if wait:
            self.promoter.join()
        for gate in self.loader.gates:
            gate.retire(wait, deadline)
        if (verifier := self.admission.verifier) is not None and self.calls_in_flight():
            sync.soon("unload", self._close_after_calls, verifier)
        elif verifier is not None:
            verifier.close(wait)

    def _close_after_calls(self, verifier: Verifier) -> None:
        while self.calls_in_flight() and not verifier.for_reference.closing.on:
            sync.sleep(sync.SLICE)
        verifier.close(True)

    def halt(self, *, cancel: bool) -> None:
        self.loader.closing.set(True)
        self.promoter.cancel()
        for gate in self.loader.gates:
            gate.open = None
            if cancel:
                gate.cancel()
        if cancel and self.admission.verifier is not None:
            self.admission.verifier.close(False)

    def calls_in_flight(self) -> int:
        return sum(len(gate.callers()) for gate in self.loader.gates)

    def worker_pids(self, *, draining_too: bool = False) -> tuple[int, ...]:
        gates = self.loader.gates
        backends = [gate.backend for gate in gates] if draining_too else [self.gate.open]
        return tuple(pid for backend in backends if backend for pid in backend.worker_pids())

    def after_fork(self) -> None:
        """Only a model on the CPU, in this process, can serve on. Any other is loaded again."""
        self._reset_threads()
        old, survivor = self.gate, None
        for gate in self.loader.gates:
            backend = gate.backend
            usable = backend is not None and backend.after_fork(bool(gate.callers()))
            if usable and gate is old and gate.open is backend and not self.target.accelerated:
                survivor = gate.open
            gate.disown()
        self.gate, self._runs_seen = Gate(survivor), 0
        self.gate.epoch = old.epoch
        self.loader.after_fork(self.gate)
        if self.admission.verifier is not None:
            self.admission.verifier.after_fork()
        self._state = State.DORMANT if survivor is None else State.SERVING
        self._history = self._history._replace(recovering=False)


def _retire_when_unused(gate: Gate) -> None:
    """A run that was under way during a move may yet leave values on the old device."""
    while (backend := gate.backend) is not None and (gate.callers() or backend.holds_values()):
        sync.sleep(sync.SLICE)
    gate.retire(True)


def _for_callers(error: Exception) -> Exception:
    """A crash during a load counts against a caller's `retries`, and nothing else is repeated."""
    if isinstance(error, SafeOrtError) and error._fault not in ("crash", "killed"):
        error._fault = None
    return error


models: sync.Registry[Model] = sync.Registry()
