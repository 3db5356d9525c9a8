"""Handles on the process's one environment."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from safeort._api import plugins
from safeort._api.handle import Handle
from safeort._base import arguments, sync
from safeort._engine.events import Event
from safeort._engine.lease import Ending
from safeort._engine.slot import Slot
from safeort._model.settings import Environment as InForce
from safeort.errors import EnvironmentConflictError


class Members:
    """The sessions that were made with one handle."""

    def __init__(self) -> None:
        self.ending: Ending | None = None
        self.slots: sync.Registry[Slot] = sync.Registry()

    def admit(self, slot: Slot) -> None:
        self.slots.add(slot)
        if self.ending is not None:  # a close on another thread may have missed the new slot
            raise self.ending.error()

    def close(self, ending: Ending, timeout: float | None = None, wait: bool = True) -> None:
        self.ending = self.ending or ending
        deadline = sync.deadline_in(timeout)
        for slot in reversed(self.slots.items()):
            slot.close(self.ending, timeout and sync.remaining(deadline, timeout), wait)


class Environment(Handle[Members]):
    """A handle on the one environment. Closing it closes the sessions made with `env=` this handle.

    A setting, once given, holds for the life of the process. `threads=N` makes all sessions share
    one pool of N threads, and must come before the first session. onnxruntime then refuses any raw
    session with default options in this process, other libraries' too.
    """

    _safeort_noun = "Environment"

    def __init__(
        self, *, log_severity_level: int | None = None, threads: int | None = None
    ) -> None:
        configure(log_severity_level, threads)
        self._safeort_own(Members())

    @property
    def sessions(self) -> tuple[Any, ...]:
        """The open sessions that were made with this handle, oldest first."""
        slots = [slot for slot in self._safeort_live().slots.items() if slot.ending is None]
        return tuple(handle for slot in slots if (handle := slot.handle()) is not None)

    def register_execution_provider_library(self, name: str, path: str | os.PathLike[str]) -> None:
        """The same as `safeort.register_execution_provider_library`."""
        self._safeort_live()
        plugins.register_execution_provider_library(name, path)

    def unregister_execution_provider_library(self, name: str) -> None:
        """The same as `safeort.unregister_execution_provider_library`."""
        self._safeort_live()
        plugins.unregister_execution_provider_library(name)

    def _safeort_describe(self, resource: Members) -> str:
        level, threads, *_ = InForce.settings
        return f"log_severity_level={level} threads={threads}, {len(self.sessions)} sessions"


def checked(env: object) -> Environment | None:
    if not isinstance(env, Environment | None):
        raise TypeError(f"env must be a safeort.Environment, not {env!r}")
    return env


def new_slot(env: Environment | None, on_event: Callable[[Event], object] | None) -> Slot:
    """A slot that closes when `env` does."""
    slot = Slot(on_event)
    if env is not None:
        env._safeort_live().admit(slot)
        slot.environment = env
    return slot


def configure(log_severity_level: int | None, threads: int | None) -> None:
    wanted = {}
    if log_severity_level is not None:
        level = arguments.integer("log_severity_level", log_severity_level, 0, 4)
        wanted["log_severity_level"] = level
    if threads is not None:
        wanted["threads"] = arguments.integer("threads", threads, 1, 4096)
    with InForce.lock:
        for name, value in wanted.items():
            current = getattr(InForce.settings, name)
            if current not in (None, value):
                raise EnvironmentConflictError(
                    f"{name}={value} contradicts {name}={current}, which is in force. There is "
                    "one environment per process: leave the setting out, or give the same value."
                )
            if name == "threads" and current is None and InForce.used:
                raise EnvironmentConflictError(
                    f"threads={value} comes too late: sessions with threads of their own have "
                    "been made. Make the Environment before the first session."
                )
        InForce.settings = InForce.settings._replace(**wanted)  # type: ignore[arg-type]
