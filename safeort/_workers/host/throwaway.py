"""A worker for one experiment, such as a probe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from safeort._base.control import Control
from safeort._model.recipe import PoolSettings, Recipe, Target
from safeort._model.settings import ProcessSettings
from safeort._model.signature import Placement
from safeort._model.values import Feed
from safeort._workers.host import turns
from safeort._workers.host.backend import Hooks, IsolatedBackend
from safeort._workers.host.call_info import CallInfo, Owner
from safeort._workers.host.pool import Pool
from safeort._workers.host.request import ask, await_start
from safeort._workers.launch import Launch
from safeort._workers.protocol import messages
from safeort.errors import SafeOrtError, WorkerCrashedError


class Throwaway:
    """`control` bounds all of its life. Leaving the `with` block ends it.

    With a `pool`, it starts as that pool's workers do.
    """

    def __init__(
        self,
        target: Target,
        settings: ProcessSettings,
        control: Control,
        pool: PoolSettings | None = None,
    ) -> None:
        self._target = target
        self._control = control
        self._owner = Owner(target.name)
        self._backends: list[IsolatedBackend] = []
        self._deaths: list[SafeOrtError | None] = []
        like = (pool or PoolSettings())._replace(size=1, max_memory=None)
        self._pool = Pool(like, Launch.capture())
        self._pool.inherited = lambda _: settings
        try:
            (self._worker,) = self._pool.staff(control, target.runtime, target.name)
            await_start(self._worker, self._owner, control)
        except BaseException:
            self.__exit__()
            raise

    def load(self, recipe: Recipe) -> Placement:
        backend = IsolatedBackend(self._pool, recipe, self._target, Hooks(lost=self._deaths.append))
        self._backends.append(backend)
        backend.fill(self._control)
        return backend.placement

    def run(self, feed: Feed) -> list[object]:
        """Run the model that was loaded last."""
        self._check()
        return self._backends[-1].run(None, feed, self._control)

    def ask(self, function: Callable[..., object], *arguments: object) -> object:
        """Call one of safeort's module-level functions there. It must return plain data."""
        self._check()
        info, request = CallInfo(self._owner, "load"), messages.Apply(function, arguments)
        return next(iter(ask(self._worker, turns.FREE, info, self._control, request)), None)

    def finish(self) -> None:
        """Free what was loaded. Raises WorkerCrashedError if the worker dies of that."""
        for backend in self._backends:
            backend.unload()
        for death in self._deaths:
            if isinstance(death, WorkerCrashedError):
                raise death

    def _check(self) -> None:
        self._worker.check(self._owner, self._control)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.close(True)
