"""One model for as long as anything holds it: loaded, dormant, or on its way back from a failure.

Idle unloading, a fork, a failed device and a fall back are all the same step: shut the gate. The
recipe is then loaded again, at once or when the next call finds the gate shut.
"""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable
from typing import Any, Literal, Protocol

from safeort._base import callers, sync
from safeort._base.control import Control, Switch
from safeort._base.raw_errors import drop_locals
from safeort._devices import fingerprint
from safeort._devices.order import Skip, bypassed
from safeort._devices.route import Route
from safeort._engine import idle, loader
from safeort._engine.events import Event, Kind, Reporter, tell
from safeort._engine.gate import CANCEL_GRACE, Gate
from safeort._engine.jobs import Jobs
from safeort._engine.recovery import Recovery
from safeort._engine.repair import Repairs
from safeort._model.files.snapshot import Snapshot
from safeort._model.recipe import Plan, Recipe, Target
from safeort._model.signature import Placement, Signature
from safeort._runtimes.protocol import Hooks
from safeort.errors import DeadlineError, FallbackWarning, SafeOrtError

_LEAST_RELOAD = 10.0


class Holder(Protocol):
    number: int
    reporter: Reporter
    listens: bool


class Model:
    target: Target  # where it last ran

    def __init__(self, recipe: Recipe, token: str | None = "") -> None:
        self.plan = recipe.plan._replace(origin=recipe.plan.origin or loader.Origin())
        self.timeout = recipe.plan.timeout
        self.snapshot: Snapshot | None = recipe.snapshot  # until it is retired
        stem = os.path.splitext(os.path.basename(recipe.snapshot.path or "model"))[0]
        self.name = recipe.plan.name or stem
        # Unpickled copies with the same token share a model. A stateful one has none.
        self.token = os.urandom(16).hex() if token == "" else token
        self.gate = Gate()
        self.holders: dict[Holder, None] = {}
        self.signature: Signature | None = None
        self.placement: Placement | None = None  # None while it isn't known where it will run
        self.device = ""
        self.in_worker = recipe.plan.isolated
        self.exiled = False  # to a worker, because its device no longer works in this process
        self.stateful = False
        self.plain = False  # a run needs nothing but the gate
        self.used = False
        self.renewing = False  # the gate was shut because of a failure
        self.retired = False
        self.jobs = Jobs()  # its own, so that runs stuck on one model can't starve the next
        self.faults: list[str] = []  # for safeort.testing: what the next runs' workers must do
        self.route = Route(recipe)
        self.recovery = Recovery()
        self.lock = sync.Lock()
        self._repairs = Repairs()
        self._load_took: dict[str, float] = {}  # the longest so far, on each accelerator
        self._last_holder: Holder | None = None
        self._gates: list[Gate] = []  # the current one, and any that are still draining
        self._abort = Switch("closed")
        models.add(self)

    def replan(self, plan: Plan) -> None:
        self.plan, self.token = plan, self.token and os.urandom(16).hex()

    # Loading.

    def control(self, what: Literal["run", "load"], timeout: float | None) -> Control:
        """For work of our own, which retiring the model stops."""
        self._abort.follow(control := Control(timeout, what))
        return control

    def load_control(self, target: Target) -> Control:
        """A caller who set a `timeout` doesn't want to wait for ever for a driver that hangs in a
        reload. So without a `load_timeout`, that gets ten times as long as any load before it."""
        limit, took = self.plan.load_timeout, self._load_took.get(target.name)
        if limit is None and took is not None and self.timeout is not None and self.in_worker:
            limit = max(_LEAST_RELOAD, round(10 * took))
        return self.control("load", limit)

    def note_load(self, target: Target, took: float) -> None:
        if target.accelerated:
            self._load_took[target.name] = max(took, self._load_took.get(target.name, 0))

    def _recipe(self) -> Recipe:
        snapshot = self.snapshot
        self.control("load", None).check()  # retiring sets `_abort` before it drops the snapshot
        assert snapshot is not None
        return Recipe(snapshot, self.plan)

    def open(self, cancel: Switch | None = None) -> list[Skip]:
        """Load on the first device that works, and open the gate. Returns those that didn't."""
        recipe, switches = self._recipe(), [self._abort, *filter(None, [cancel])]

        def load(target: Target) -> tuple[Gate, Target, bool]:
            control, opened = self.load_control(target), list[Gate]()
            if cancel is not None:
                cancel.follow(control)
            in_worker = self.exiled or loader.needs_worker(recipe, target)
            request = loader.Load(recipe, target, self._hooks(target, opened), in_worker)
            began = time.perf_counter()
            try:
                opened.append(loader.load(request, control))
            finally:
                if opened or target.name in self._load_took:
                    self.note_load(target, time.perf_counter() - began)
            return opened[0], target, in_worker

        (gate, self.target, self.in_worker), skips = self.route.open(
            recipe, load, switches, lambda device: self.progress("probing", device)
        )
        placement = gate.open.placement
        if not self.plan.reloading:
            skips += bypassed(self.target, placement.device)
        self._gates = [each for each in self._gates if not each.freed.done] + [gate]
        self.plan = self.plan._replace(reloading=True)
        self.signature = self.signature or gate.open.signature
        self.placement, self.stateful = placement, placement.stateful
        self.device = gate.device = placement.device
        self.plain = self.timeout is None and not (self.stateful or self.target.accelerated)
        if self.stateful:
            self.token = None
        for skip in skips:
            drop_locals(skip.error)
            self.post("fell_back", skip.error)
        if self._repairs.task is not None:
            self.post("restarted" if self.renewing and not skips else "loaded")
        self.gate, self.renewing = gate, False
        if self.retired:  # just too late to see the new gate
            gate.retire(True)
        elif self.stateful and not gate.open.ready():  # and its worker just too soon to be missed
            gate.open = None
        return skips

    def load(self, cancel: Switch | None = None) -> None:
        """The first load, on the caller's thread."""
        self.announce(self.open(cancel))

    def load_aside(self, target: Target, in_worker: bool) -> Gate:
        """A second copy for a trial, which shares no worker and tells nobody."""
        snapshot, plan = self._recipe()
        plan = plan._replace(shared=None, workers=1, auto=False, reloading=True)
        request = loader.Load(Recipe(snapshot, plan), target, Hooks(self.name), in_worker)
        gate = loader.load(request, self.control("load", plan.load_timeout))
        self._gates = [*self._gates, gate]  # so that a close or an exit waits for it
        return gate

    def _hooks(self, target: Target, opened: list[Gate]) -> Hooks:
        this = weakref.ref(self)  # or its workers would keep a dropped session

        def weakly(use: Callable[..., Any], otherwise: object = None) -> Callable[..., Any]:
            return lambda *given: otherwise if (model := this()) is None else use(model, *given)

        return Hooks(
            self.name,
            progress=weakly(lambda model, stage: model.progress(stage, target.name)),
            warmup=weakly(lambda model: model.plan.warmup),
            context=weakly(lambda model: model._describe(target), {}),
            lost=weakly(lambda model, news: opened and model._lost(opened[0], news)),
            restored=weakly(lambda model: opened and model.post("restarted")),
            stirred=weakly(Model.repair),
            faults=self.faults,
        )

    def _describe(self, target: Target) -> dict[str, object]:
        """For a crash report."""
        report: dict[str, object] = {"runtime": target.runtime, "label": target.label}
        report |= {"driver": target.driver, "providers": dict(target.providers)}
        if (snapshot := self.snapshot) is not None:
            file = snapshot.path and os.path.basename(snapshot.path)
            size = snapshot.model.size + snapshot.weights.size
            report["model"] = {"file": file, "bytes": size, "id": fingerprint.model(snapshot)}
        return report

    def progress(self, stage: str, device: str) -> None:
        if self.plan.on_progress is not None:
            tell("on_progress", self.plan.on_progress, stage, device)

    def announce(self, skips: list[Skip]) -> None:
        self.flush()
        for step, error in skips:
            reason = error._summary or str(error)  # the event has the rest
            message = f"Running on {self.device} because {step.label} can't be used: {reason}"
            reporters = [holder.reporter for holder in list(self.holders) if holder.listens]
            if not step.quiet and any(message not in reporter.warned for reporter in reporters):
                callers.warn(message, FallbackWarning)
                for reporter in reporters:
                    reporter.warned.add(message)

    # Coming and going.

    def start_idling(self) -> None:
        """Once callers can reach the model; any sooner, and it could go before they do."""
        plan, gate = self.plan, self.gate
        keeps = self.stateful or plan.options.values.get("enable_profiling")
        if plan.idle_timeout and gate.open is not None and gate.timer is None and not keeps:
            self.used = True
            idle.watch(self, gate, plan.idle_timeout)

    def unload(self, gate: Gate) -> None:
        if gate.open is not None:
            gate.retire(True)
            self.post("unloaded")
            self.flush()

    def repair(self) -> None:
        self._repairs.start(self)

    def wake(self, control: Control | None) -> None:
        self._repairs.wait(self, control)

    def read_failed(self, error: SafeOrtError) -> None:
        """A value on this model's device could not be read or written."""
        self.recovery.after_read(self, error)

    def _lost(self, gate: Gate, news: SafeOrtError | None) -> None:
        if news is not None:
            self.post("hung" if isinstance(news, DeadlineError) else "crashed", news)
        self.recovery.after_loss(self, gate, news)
        if gate is self.gate and (gate.open is not None or self.renewing or not self.placement):
            self.repair()
        if news is not None:
            sync.soon("events", self.flush)

    # Holding.

    def _listeners(self) -> dict[Reporter, int]:
        holders = list(self.holders) or filter(None, [self._last_holder])
        return {holder.reporter: holder.number for holder in holders if holder.listens}

    def post(self, kind: Kind, error: BaseException | None = None) -> None:
        for reporter, number in self._listeners().items():
            reporter.post(Event(kind, number, self.device, error, self.name))

    def flush(self, patience: float = 1.0) -> None:
        for reporter in self._listeners():
            reporter.flush(patience)

    def release(self, holder: Holder, wait: bool, deadline: float | None = None) -> None:
        """The last holder to leave retires the model."""
        if holder.listens:
            self._last_holder = holder  # who hears of a worker that dies in teardown
        self.holders.pop(holder, None)
        if self.holders:
            return
        self.halt(cancel=False)
        self.snapshot = None
        self.drain(wait, deadline)

    def drain(self, wait: bool, deadline: float | None) -> None:
        """Free a retired model. It can be repeated, by a caller that is more willing to wait."""
        if wait and (task := self._repairs.task) is not None:
            sync.join(task.thread, CANCEL_GRACE)
        for gate in self._gates:
            gate.retire(wait, deadline)

    def halt(self, *, cancel: bool) -> None:
        self.retired = True
        self._abort.set(True)
        for gate in self._gates:
            gate.open = None
            if cancel:
                gate.cancel()

    def calls_in_flight(self) -> int:
        return sum(len(gate.callers()) for gate in self._gates)

    def worker_pids(self, *, draining_too: bool = False) -> tuple[int, ...]:
        backends = [gate.backend for gate in self._gates] if draining_too else [self.gate.open]
        return tuple(pid for backend in backends if backend for pid in backend.worker_pids())

    def after_fork(self) -> None:
        self.lock, self._repairs, self.jobs = sync.Lock(), Repairs(), Jobs()
        self.recovery.after_fork()
        self.renewing, old, survivor = False, self.gate, None
        for gate in self._gates:
            backend = gate.backend
            usable = backend is not None and backend.after_fork(bool(gate.callers()))
            if usable and gate is old and not self.target.accelerated:
                survivor = gate.open
            gate.disown()
        self.gate = Gate(survivor)
        self.gate.epoch, self.gate.device = old.epoch, old.device
        self._gates = [self.gate]


models: sync.Registry[Model] = sync.Registry()
