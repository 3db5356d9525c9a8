"""WorkerPool."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from safeort._api.handle import Handle
from safeort._base import arguments, forks, sync
from safeort._base.control import Control
from safeort._engine.lease import Ending
from safeort._engine.slot import Slot, may_wait, slots
from safeort._model.recipe import PoolSettings

if TYPE_CHECKING:
    from safeort._workers.host.pool import Pool

MAX_WORKERS = 256


class Shared:
    """A pool, and the sessions that are in it."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.ending: Ending | None = None

    def slots(self) -> list[Slot]:
        opened = [slot for slot in slots.items() if hasattr(slot, "current")]
        return [slot for slot in opened if slot.current.model.plan.shared is self.pool]

    def close(self, ending: Ending, timeout: float | None = None, wait: bool = True) -> None:
        forks.notice()
        self.ending = self.ending or ending
        if ending.how == "dropped":
            return  # its sessions keep the workers, which go with the last of them
        deadline = sync.deadline_in(timeout)
        members = self.slots()[::-1]
        for slot in members:
            slot.refuse(self.ending)
        if wait and not may_wait():  # as in a callback, where our own call must finish first
            sync.soon("close", self.close, ending, timeout)
            return
        for slot in members:
            slot.close(self.ending, timeout and sync.remaining(deadline, timeout), wait)
        self.pool.close(wait)


class WorkerPool(Handle[Shared]):
    """Worker processes that several sessions share. Pass it to them as `isolated=`.

    Each worker holds every one of their models. Closing the pool closes those sessions.

    Args:
        size: How many workers there are.
        variables: Environment variables for the workers, besides the application's own.
        initializer: An importable function that each worker runs first, as to register custom
            operators.
        priority: "low" makes the workers yield the CPU to the application.
        max_memory: Bytes. A worker that grows above it is replaced, and no call fails.
        dump_dir: A folder for the minidumps of workers that crash on Windows.
    """

    _safeort_noun = "WorkerPool"
    _safeort_eager = True  # or else the workers start with the first session

    def __init__(
        self,
        size: int = 1,
        *,
        variables: Mapping[str, str | os.PathLike[str] | int] | None = None,
        initializer: Callable[[], object] | None = None,
        priority: Literal["low", "normal"] | None = None,
        max_memory: int | None = None,
        dump_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        from safeort._workers.host.call_info import Owner
        from safeort._workers.host.pool import Pool
        from safeort._workers.host.request import await_start
        from safeort._workers.launch import Launch

        if priority is not None and str(priority).lower() not in ("low", "normal"):
            raise ValueError(f'priority must be "low", "normal" or None, not {priority!r}')
        settings = PoolSettings(
            arguments.integer("size", size, 1, MAX_WORKERS),
            _variables(variables),
            _pickled(initializer),
            str(priority).lower() == "low",
            None if max_memory is None else arguments.integer("max_memory", max_memory, 1, 2**63),
            None if dump_dir is None else os.path.abspath(os.fsdecode(dump_dir)),
        )
        forks.notice()
        pool, control = Pool(settings, Launch.capture(), shared=True), Control(what="load")
        try:
            for worker in pool.staff(control) if self._safeort_eager else ():
                await_start(worker, Owner("the pool"), control)
        except BaseException:
            pool.close(True)
            raise
        self._safeort_own(Shared(pool))

    @property
    def pids(self) -> tuple[int, ...]:
        """The live workers: none after close."""
        forks.notice()
        return self._safeort_resource.pool.pids()

    @property
    def sessions(self) -> tuple[Any, ...]:
        """The open sessions that are in the pool, oldest first."""
        members = [slot for slot in self._safeort_live().slots() if slot.ending is None]
        return tuple(handle for slot in members if (handle := slot.handle()) is not None)

    def import_module(self, name: str, *, timeout: float | None = None) -> Any:
        """Import a module in one of the workers, and return a proxy that is used as it would be.

        This protects libraries that embed a runtime, such as onnxruntime-genai. `timeout` limits
        each call that is made through the proxy, or through any object that comes from it.
        """
        from safeort._workers.host.libraries.library import Library

        if not all(arguments.text("name", name).split(".")):
            raise ValueError(f"name must be a module's full name, not {name!r}")
        return Library(
            self._safeort_live().pool, name, arguments.seconds("timeout", timeout)
        ).load()

    def restart(self) -> None:
        """Replace every worker, one after another, and return when that is done.

        If a new worker can't load every model, this raises, and the old one serves on.
        Values on a device, a stateful model's state and a library's objects go with their worker.
        """
        pool = self._safeort_live().pool
        forks.notice()

        def replace_all() -> None:
            for worker in pool.workers:
                pool.replace(worker)

        if may_wait() and not pool.waits_for_this_thread():
            replace_all()
        else:
            sync.soon("restart", replace_all)

    def _safeort_describe(self, resource: Shared) -> str:
        return f"pids={list(self.pids)}, {len(self.sessions)} sessions"


def _variables(given: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"variables must be a dict of names and values, not {given!r:.100}")
    found = []
    for name, value in (given or {}).items():
        if not isinstance(value, str | os.PathLike | int):
            raise TypeError(f"The variable {name!r} must be a str, not {type(value).__name__}")
        text = str(value) if isinstance(value, int) else os.fsdecode(value)
        if not arguments.text("A variable's name", name) or "=" in name or "\0" in name + text:
            raise ValueError(f"{name!r} can't be set: no name has '=', and no variable a NUL.")
        found.append((name.upper() if os.name == "nt" else name, text))
    return tuple(found)


def _pickled(initializer: object) -> bytes | None:
    arguments.callback("initializer", initializer)
    if initializer is None:
        return None
    remedy = "Define it at the top level of a module that can be imported, not in the main script."
    if getattr(getattr(initializer, "func", initializer), "__module__", "") == "__main__":
        raise TypeError(f"A worker can't import the initializer {initializer!r}. {remedy}")
    try:
        return pickle.dumps(initializer, 5)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"A worker can't import the initializer: {error}. {remedy}") from None
