"""The one road by which a model comes to serve on a device: probe, load and warm.

The constructor, a swap, a restart, a fall back and a forked child all take it. Each step can be
cancelled, and runs under `load_timeout`.
"""

from __future__ import annotations

import functools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from safeort import _runtimes
from safeort._base import forks, sync
from safeort._base.control import Control, Switch
from safeort._devices import crash_memory, fingerprint, health
from safeort._devices.order import Skip, Step, bypassed, no_device, steps_for
from safeort._devices.vetting import Vetting, for_a_trial
from safeort._engine import policy
from safeort._engine.events import tell
from safeort._engine.gate import SHUT, Gate
from safeort._model.files.snapshot import Snapshot
from safeort._model.recipe import Recipe, Target
from safeort._model.settings import Environment
from safeort._runtimes.protocol import WARMING, Backend
from safeort._runtimes.serialized import Device
from safeort.errors import ClosedError, SafeOrtError

if TYPE_CHECKING:
    from safeort._workers.host.backend import Hooks

_LEAST_LIMIT = 10.0  # for a load that has no `load_timeout`, but may not take for ever


class Origin:
    """How a session's first worker was started. All its later ones start in the same way."""

    def __init__(self, launch: object = None) -> None:
        self.launch = launch


class Terms(NamedTuple):
    """What the caller of a model's first load asks of it."""

    cancel: Sequence[Switch] = ()
    afresh: bool = False  # whatever is remembered against a device, try it
    refused: Sequence[Skip] = ()  # devices that this very model has just failed on
    swapping: bool = False


class Observer(NamedTuple):
    """Told when one of a gate's workers has gone, and when one has been replaced."""

    lost: Callable[[Gate, SafeOrtError | None], object]
    restored: Callable[[], object]


class Admitted(NamedTuple):
    gate: Gate
    target: Target
    in_worker: bool
    moved: bool = False  # to another of its devices
    skips: Sequence[Skip] = ()  # those that its owner should hear of


class Admission:
    """One model's recipe, the devices that it may use, and how far down that list it has come."""

    def __init__(self, recipe: Recipe) -> None:
        self.plan = recipe.plan._replace(origin=recipe.plan.origin or Origin())
        self.snapshot: Snapshot | None = recipe.snapshot  # until it is closed
        stem = os.path.splitext(os.path.basename(recipe.snapshot.path or "model"))[0]
        self.name = recipe.plan.name or stem
        self.closing = Switch("closed")
        self.faults: list[str] = []  # for safeort.testing: what the next runs' workers must do
        self.gates: list[Gate] = []  # all that it has opened, and that may not have been freed
        self.steps = steps_for(recipe)
        self._position = 0
        self._left: Skip | None = None  # the device that the model is moving away from
        self._left_for_crashes = False
        self._longest: dict[str, float] = {}  # load so far, on each accelerator

    def recipe(self) -> Recipe:
        snapshot = self.snapshot
        self.control(None).check()  # `closing` is set before the snapshot is dropped
        assert snapshot is not None
        return Recipe(snapshot, self.plan)

    def control(self, timeout: float | None, cancel: Sequence[Switch] = ()) -> Control:
        """For work of our own, which closing the model stops."""
        control = Control(timeout, "load")
        for switch in (self.closing, *cancel):
            switch.follow(control)
        return control

    def progress(self, stage: str, device: str) -> None:
        if self.plan.on_progress is not None:
            tell("on_progress", self.plan.on_progress, stage, device)

    # Going down the list.

    def can_leave(self) -> bool:
        return self.plan.enable_fallback and self._position < len(self.steps) - 1

    def leave(self, target: Target, error: SafeOrtError, *, crashes: bool) -> None:
        """The next `open` tries the later devices first. Repeated `crashes` are remembered."""
        step = self.steps[self._position]
        step = step._replace(target=step.target._replace(fake=target.fake), quiet=False)
        self._left, self._left_for_crashes = Skip(step, error), crashes

    def open(self, observer: Observer, terms: Terms, *, isolated: bool) -> Admitted:
        """Admit the model to the first device that works."""
        recipe, left = self.recipe(), self._left
        order = list(range(self._position, len(self.steps)))
        skips, crashes = list[Skip](), list[Skip]()
        if left is not None:
            order = order[1:] + order[:1]  # a shaky device is still better than none
            skips, crashes = [left], [left] * self._left_for_crashes
        switches = [self.closing, *terms.cancel]
        vetting = Vetting(
            recipe, switches, functools.partial(self.progress, "probing"), terms.afresh
        )
        for position in order:
            step, target = self.steps[position], None
            if refusals := [skip for skip in terms.refused if skip.step.target == step.target]:
                skips += refusals
                continue
            try:
                target = vetting.vet(step, skips)
                admitted = self._admit(recipe, target, observer, terms, isolated=isolated)
            except SafeOrtError as error:
                if any(switch.on for switch in switches) or isinstance(error, ClosedError):
                    raise
                skips.append(Skip(step, error))
                if target is not None and error._fault == "crash":
                    crashes.append(Skip(Step(target, step.label), error))
                continue
            moved, self._position, self._left = position != self._position, position, None
            for crash in crashes if moved else ():
                crash_memory.remember(recipe, crash.step.target, crash.reason)
            if terms.afresh:
                crash_memory.forgive(recipe, target)
            skips = [skip for skip in skips if skip.notable and (moved or left is None)]
            if not recipe.plan.reloading:
                skips += bypassed(target, admitted.gate.open.placement.device)
            self.plan = self.plan._replace(reloading=True)
            return admitted._replace(moved=moved, skips=skips)
        raise no_device(skips)

    # Loading on one device.

    def _admit(
        self, recipe: Recipe, target: Target, observer: Observer, terms: Terms, *, isolated: bool
    ) -> Admitted:
        in_worker, opened = isolated or _needs_worker(recipe, target), list[Gate]()
        # The limit is for this load alone, and not for those of replacement workers.
        limits = [self.warm_up_limit()] if terms.swapping else []
        warm = functools.partial(self._warm, target, limits)
        if in_worker:
            hooks = self._hooks(target, warm, observer, opened)
            load = functools.partial(_load_in_workers, recipe, target, hooks)
        else:
            load = functools.partial(self._load_here, recipe, target, warm)
        began, control = (
            time.perf_counter(),
            self.control(self._limit(target, in_worker), terms.cancel),
        )
        try:
            opened.append(self._keep(_pinned(load, control)))
        finally:
            limits.clear()
            if opened or target.name in self._longest:
                self._note(target, time.perf_counter() - began)
        health.of(target, self.plan).users.add(opened[0])
        return Admitted(opened[0], target, in_worker)

    def _load_here(
        self,
        recipe: Recipe,
        target: Target,
        warm: Callable[[Backend, Control], bool],
        control: Control,
    ) -> Gate:
        marker = crash_memory.enter(recipe, target) if recipe.plan.auto else crash_memory.Marker()
        Device.used |= target.accelerated and not target.fake
        self.progress("loading", target.name)
        backend = None
        try:
            backend = _runtimes.load(recipe, target, control)
            warm(backend, control)
            control.check()  # a load can't always be interrupted, but a late one still fails
        except BaseException:
            if backend is not None:
                backend.close(True)
            marker.leave()
            raise
        return Gate(backend, marker.leave)

    def _warm(
        self, target: Target, limits: list[float | None], backend: Backend, control: Control
    ) -> bool:
        if (feed := self.plan.warmup) is None:
            return False
        self.progress("warming", target.name)
        part = control.branch(*limits[:1])
        part.worker, part.options = control.worker, WARMING
        backend.run(None, feed, part)
        if backend.placement.stateful:
            backend.call("reset_state", (), control)
        health.of(target, self.plan).worked()
        return True

    def _hooks(
        self,
        target: Target,
        warm: Callable[[Backend, Control], bool],
        observer: Observer,
        opened: list[Gate],
    ) -> Hooks:
        from safeort._workers.host.backend import Hooks

        # A worker's own threads can reach the last three, and must not keep a dropped session.
        describe = weakref.WeakMethod(self._describe)
        lost, restored = weakref.WeakMethod(observer.lost), weakref.WeakMethod(observer.restored)
        return Hooks(
            self.name,
            loading=lambda: self.progress("loading", target.name),
            warm=warm,
            control=lambda: self.control(self._limit(target, True)),
            faults=self.faults,
            context=lambda: ((method := describe()) and method(target)) or {},
            lost=lambda error: opened and (method := lost()) and method(opened[0], error),
            restored=lambda: opened and (method := restored()) and method(),
        )

    def refill(self, backend: Backend, target: Target) -> None:
        """Load the model into the workers that have replaced some of `backend`'s."""
        control = self.control(self._limit(target, True))
        try:
            _fill(backend, control)
        finally:
            if control.reason == "deadline":  # perhaps it only needs longer, so double the limit
                self._note(target, (control.timeout or 0) / 5)

    def load_for_trial(self, target: Target, control: Control) -> Gate:
        """A second copy, in a worker of its own, which tells nobody and writes no file."""
        from safeort._workers.host.backend import Hooks

        snapshot, plan = self.recipe()
        plan = plan._replace(shared=None, workers=1, auto=False, reloading=True)
        recipe = Recipe(snapshot, plan._replace(options=for_a_trial(plan.options)))
        load = functools.partial(_load_in_workers, recipe, target, Hooks(self.name))
        return self._keep(_pinned(load, control))

    def _keep(self, gate: Gate) -> Gate:
        self.gates = [each for each in self.gates if not each.freed.done] + [gate]
        if self.closing.on:  # after the closer had looked at the list
            gate.retire(True)
            self.control(None).check()
        return gate

    def _limit(self, target: Target, in_worker: bool) -> float | None:
        """A caller who set a `timeout` doesn't want to wait for ever for a driver that hangs in a
        reload. So without a `load_timeout`, that gets ten times as long as any load before it."""
        limit, longest = self.plan.load_timeout, self._longest.get(target.name)
        if limit is None and longest is not None and self.plan.timeout is not None and in_worker:
            return max(_LEAST_LIMIT, round(10 * longest))
        return limit

    def warm_up_limit(self) -> float | None:
        """Likewise for a swap's warm-up: a `timeout` is enough to refuse a model that hangs."""
        if self.plan.timeout is None or self.plan.load_timeout is not None:
            return None
        return max(_LEAST_LIMIT, 10 * self.plan.timeout)

    def _note(self, target: Target, took: float) -> None:
        if target.accelerated:
            self._longest[target.name] = max(took, self._longest.get(target.name, 0))

    def _describe(self, target: Target) -> dict[str, object]:
        """For a crash report."""
        report: dict[str, object] = {"runtime": target.runtime, "label": target.label}
        report |= {"driver": target.driver, "providers": dict(target.providers)}
        if (snapshot := self.snapshot) is not None:
            file = snapshot.path and os.path.basename(snapshot.path)
            size = snapshot.model.size + snapshot.weights.size
            report["model"] = {"file": file, "bytes": size, "id": fingerprint.model(snapshot)}
        return report


def _needs_worker(recipe: Recipe, target: Target) -> bool:
    if recipe.plan.isolated or _runtimes.lost_to_fork(target.runtime):
        return True
    if Device.forked and target.accelerated and not target.fake:
        return True
    return recipe.plan.auto and crash_memory.needs_worker(recipe, target)


def _load_in_workers(recipe: Recipe, target: Target, hooks: Hooks, control: Control) -> Gate:
    from safeort._workers.host.backend import IsolatedBackend
    from safeort._workers.host.pool import Pool
    from safeort._workers.launch import Launch

    plan, pool = recipe.plan, recipe.plan.shared
    if pool is None:
        origin: Origin = plan.origin or Origin()
        if not isinstance(origin.launch, Launch):
            origin.launch = Launch.capture()
        pool = Pool(plan.pool._replace(size=plan.workers), origin.launch)
    backend = IsolatedBackend(pool, recipe, target, hooks)
    try:
        _fill(backend, control)
    except BaseException:
        backend.cancel()
        backend.close(True)
        raise
    return Gate(backend)


def _fill(backend: Backend, control: Control) -> None:
    """Load into a pool, however often some other call ends the worker."""
    failures = []
    while True:
        try:
            return backend.fill(control)
        except SafeOrtError as error:
            failures.append(policy.Failure(error._fault))
            step = policy.next_step(failures)
            if error._fault not in ("bystander", "suspect") or step is policy.Step.RAISE:
                raise
            control.alone |= step is policy.Step.REPEAT_ALONE


class _Load(NamedTuple):
    load: Callable[[Control], Gate]

    def on(self, _: object, control: Control) -> Gate:
        control.check()
        gate = self.load(control)
        Environment.used = True
        return gate


class Loads:
    """Loads are pinned like runs, so that the interpreter doesn't exit from under one."""

    gate: Gate

    @classmethod
    def reset(cls) -> None:
        cls.gate = Gate()
        cls.gate.open = cls


Loads.reset()


def _pinned(load: Callable[[Control], Gate], control: Control) -> Gate:
    forks.notice()
    gate: Gate = Loads.gate.enter(_Load(load), control)
    if gate is not SHUT:
        return gate
    if not sync.on_main_thread():
        raise SystemExit  # the interpreter is exiting, and this ends a daemon thread quietly
    return _Load(load).on(None, control)
