"""Loading a recipe on one target: in this process, or in workers."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from safeort import _runtimes
from safeort._base import forks, sync
from safeort._base.control import Control
from safeort._devices import crash_memory
from safeort._engine import recovery
from safeort._engine.gate import SHUT, Gate
from safeort._model.recipe import Plan, Recipe, Target
from safeort._model.settings import Environment
from safeort._runtimes.protocol import Hooks, warm
from safeort._runtimes.serialized import Device

if TYPE_CHECKING:
    from safeort._workers.host.pool import Pool


class Origin:
    """How a session's first worker was started. All its later ones start in the same way."""

    def __init__(self, launch: object = None) -> None:
        self.launch = launch


def needs_worker(recipe: Recipe, target: Target) -> bool:
    if recipe.plan.isolated or _runtimes.lost_to_fork(target.runtime):
        return True
    if Device.forked and target.accelerated and not target.fake:
        return True
    return recipe.plan.auto and crash_memory.needs_worker(recipe, target)


class Load(NamedTuple):
    recipe: Recipe
    target: Target
    hooks: Hooks
    in_worker: bool

    def on(self, _: object, control: Control) -> Gate:
        control.check()
        gate = self._in_workers(control) if self.in_worker else self._here(control)
        Environment.used = True
        return gate

    def _here(self, control: Control) -> Gate:
        recipe, target, hooks, _ = self
        marker = crash_memory.enter(recipe, target) if recipe.plan.auto else None
        Device.used |= target.accelerated and not target.fake
        hooks.progress("loading")
        backend = None
        try:
            backend = _runtimes.load(recipe, target, control)
            if (feed := hooks.warmup()) is not None:
                hooks.progress("warming")
                warm(backend, feed, control)
            control.check()  # a load can't always be interrupted, but a late one still fails
        except BaseException:
            if backend is not None:
                backend.close(True)
            if marker is not None:
                marker.leave()
            raise
        return Gate(backend, marker.leave if marker else None)

    def _in_workers(self, control: Control) -> Gate:
        from safeort._workers.host.backend import IsolatedBackend

        plan = self.recipe.plan
        backend = IsolatedBackend(plan.shared or _private_pool(plan), *self[:3])
        try:
            recovery.insist(backend.mend, control)
        except BaseException:
            backend.cancel()
            backend.close(True)
            raise
        return Gate(backend)


def _private_pool(plan: Plan) -> Pool:
    from safeort._workers.host.pool import Pool
    from safeort._workers.launch import Launch

    origin: Origin = plan.origin or Origin()
    if not isinstance(origin.launch, Launch):
        origin.launch = Launch.capture()
    return Pool(plan.pool._replace(size=plan.workers), origin.launch)


class _Nothing:
    def cancel(self) -> None:
        """Each load is cancelled through its own model."""

    def close(self, wait: bool) -> None:
        """There is nothing to free."""


class Loads:
    """Loads are pinned like runs, so that the interpreter doesn't exit from under one."""

    gate = Gate(_Nothing())

    @classmethod
    def after_fork(cls) -> None:
        cls.gate.disown()
        cls.gate = Gate(_Nothing())


def load(request: Load, control: Control) -> Gate:
    """An open gate, with the loaded backend behind it."""
    forks.notice()
    gate: Gate = Loads.gate.enter(request, control)
    if gate is not SHUT:
        return gate
    if not sync.on_main_thread():
        raise SystemExit  # the interpreter is exiting, and this ends a daemon thread quietly
    return request.on(None, control)
