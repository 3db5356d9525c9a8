"""Loading and warming one model on one device, in this process or in workers."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from safeort import _runtimes
from safeort._base import forks, sync
from safeort._base.control import Control, Switch
from safeort._devices import crash_memory, fingerprint, health
from safeort._devices.vetting import for_a_trial
from safeort._engine import policy
from safeort._engine.events import tell
from safeort._engine.gate import SHUT, Gate
from safeort._model import operators
from safeort._model.files.snapshot import Snapshot
from safeort._model.recipe import Plan, Recipe, Target
from safeort._model.settings import Environment
from safeort._runtimes.protocol import WARMING, Backend
from safeort._runtimes.serialized import Device
from safeort.errors import SafeOrtError

if TYPE_CHECKING:
    from safeort._workers.host.backend import Hooks

_LEAST_LIMIT = 10.0  # for a load that has no `load_timeout`, but may not take for ever


class Origin:
    """How a session's first worker was started. All its later ones start in the same way."""

    def __init__(self, launch: object = None) -> None:
        self.launch = launch


class Observer(NamedTuple):
    """How a gate's backend reaches its model. A worker's own threads can reach these, so they are
    weak: they must not keep a session that has been dropped."""

    lost: Callable[[Gate, SafeOrtError | None], object]  # one of its workers has gone
    restored: Callable[[], object]  # one has been replaced
    wrong: Callable[[Gate, SafeOrtError], object]  # `verify` has refused a result
    review: Callable[[], object]  # another device may now be worth trying


class Loaded(NamedTuple):
    gate: Gate
    backend: Backend  # the gate's, for what needs no pin
    target: Target
    in_worker: bool
    warmed: list[object] | None = None  # the results of the warm-up


class _FirstWarmUp(NamedTuple):
    limit: float | None
    results: list[object]


class Loader:
    """One model's recipe, and every copy of it that has been loaded."""

    def __init__(self, recipe: Recipe) -> None:
        self.plan = recipe.plan._replace(origin=recipe.plan.origin or Origin())
        self.snapshot: Snapshot | None = recipe.snapshot  # until it is closed
        stem = os.path.splitext(os.path.basename(recipe.snapshot.path or "model"))[0]
        self.name = recipe.plan.name or stem
        self.closing = Switch("closed")
        self.faults: list[str] = []  # for safeort.testing: what the next runs' workers must do
        self.gates: list[Gate] = []  # all that it has opened, and that may not have been freed
        self._lock = sync.Lock()  # for adding to `gates`
        self._longest: dict[str, float] = {}  # load so far, on each accelerator

    def after_fork(self, survivor: Gate) -> None:
        self.gates, self._lock = [survivor], sync.Lock()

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

    @functools.cached_property
    def digest(self) -> str:
        return self.recipe().snapshot.digest()

    @functools.cached_property
    def pure(self) -> bool:
        """Whether a run is known to change nothing, so that extra runs can't show."""
        return operators.is_pure(self.recipe().snapshot.operators())

    def load(
        self,
        target: Target,
        observer: Observer,
        cancel: Sequence[Switch],
        *,
        isolated: bool = False,
        trial: bool = False,
        warm_up_limit: float | None = None,
    ) -> Loaded:
        """A `trial` is loaded in a worker that it shares with no other model."""
        recipe, opened = self.recipe(), list[Gate]()
        if trial and not self.is_private:
            recipe = self._for_trial(recipe)
        in_worker = isolated or trial or _needs_worker(recipe, target)
        # These are for this load alone, and not for those of replacement workers.
        first = [_FirstWarmUp(warm_up_limit, [])]
        warm = functools.partial(self._warm, target, first)
        if in_worker:
            hooks = self._hooks(target, warm, observer, opened)
            load = functools.partial(_load_in_workers, recipe, target, hooks)
        else:
            load = functools.partial(self._load_here, recipe, target, warm)
        began, control = time.perf_counter(), self.control(self._limit(target, in_worker), cancel)
        try:
            opened.append(self._keep(_pinned(load, control)))
        finally:
            results = first.pop().results
            if opened or target.name in self._longest:
                self._note(target, time.perf_counter() - began)
        health.of(target, self.plan).users.add(opened[0])
        backend = opened[0].backend
        self.control(None).check()  # nothing but a close can have freed it
        return Loaded(opened[0], backend, target, in_worker, results or None)

    @property
    def is_private(self) -> bool:
        """Whether the model has workers of its own, so that a trial is like any other load."""
        return self.plan.isolated and self.plan.shared is None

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
        self, target: Target, first: list[_FirstWarmUp], backend: Backend, control: Control
    ) -> bool:
        if (feed := self.plan.warmup) is None:
            return False
        self.progress("warming", target.name)
        limit, results = next(iter(first[:]), (None, []))
        part = control.branch(limit)
        part.worker, part.options = control.worker, WARMING
        results[:] = backend.run(None, feed, part)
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

        describe = sync.weakly(self._describe)
        return Hooks(
            self.name,
            loading=lambda: self.progress("loading", target.name),
            warm=warm,
            control=lambda: self.control(self._limit(target, True)),
            faults=self.faults,
            context=lambda: describe(target) or {},
            lost=lambda error: opened and observer.lost(opened[0], error),
            restored=lambda: opened and observer.restored(),
        )

    def refill(self, backend: Backend, target: Target) -> None:
        """Load the model into the workers that have replaced some of `backend`'s."""
        control = self.control(self._limit(target, True))
        try:
            _fill(backend, control)
        finally:
            if control.reason == "deadline":  # perhaps it only needs longer, so double the limit
                self._note(target, (control.timeout or 0) / 5)

    def load_for_trial(self, target: Target, control: Control, plan: Plan | None = None) -> Gate:
        """A second copy, which is not warmed and tells nobody."""
        from safeort._workers.host.backend import Hooks

        recipe = self._for_trial(Recipe(self.recipe().snapshot, plan or self.plan))
        load = functools.partial(_load_in_workers, recipe, target, Hooks(self.name))
        return self._keep(_pinned(load, control))

    def _for_trial(self, recipe: Recipe) -> Recipe:
        """In one worker of its own, and writing no file."""
        plan = recipe.plan._replace(shared=None, workers=1, auto=False, reloading=True)
        return recipe._replace(plan=plan._replace(options=for_a_trial(plan.options)))

    def _keep(self, gate: Gate) -> Gate:
        with self._lock:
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
    if health.of(target, recipe.plan).spoiled:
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
