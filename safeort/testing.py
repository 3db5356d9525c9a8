"""Rehearse failure in your own tests, with real crashes and real hangs."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import NoReturn

from safeort._api import public as _public  # noqa: F401 - which sets the package up
from safeort._api.handle import Birth, Handle
from safeort._base import arguments
from safeort._base.raw_errors import also
from safeort._devices import names, screening
from safeort._engine.model import Model
from safeort._engine.slot import Slot
from safeort._model.recipe import Fake
from safeort._runtimes.protocol import Backend
from safeort.errors import InferenceError, UnsupportedError

__all__ = [
    "broken_device",
    "crash_next_run",
    "fake_device",
    "hang_next_run",
    "lose_device",
    "no_leaks",
]


def crash_next_run(session: Handle[Slot]) -> None:
    """Make the worker that takes the session's next run die of a real invalid memory access."""
    _fail_next_run(session, "crash")


def hang_next_run(session: Handle[Slot]) -> None:
    """Make the worker that takes the session's next run stop answering. Give that run a timeout."""
    _fail_next_run(session, "hang")


def lose_device(session: Handle[Slot]) -> None:
    """Make the session's device fail as a lost one does, from its next run until it is reloaded.

    The session then goes on to its next device, or comes back on this one if it has no other.
    """
    model = _model_of(session)
    while (backend := model.gate.open) is None:
        model.wake(None)
        session._safeort_live()
    model.gate.open = _Lost(backend)


class _Lost:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> object:
        return getattr(self._backend, name)

    def run(self, *_: object) -> NoReturn:
        message = f"The device {self._backend.placement.device} was lost: by safeort.testing"
        error = also(InferenceError, message, "Fail")
        error._fault = "lost"
        try:
            raise error
        finally:
            del error  # or this frame and the traceback would keep each other

    run_into = run


def _model_of(session: Handle[Slot]) -> Model:
    if not isinstance(session, Handle) or not isinstance(session._safeort_live(), Slot):
        raise TypeError(
            f"Expected a safeort session or CompiledModel, not {type(session).__name__}"
        )
    return session._safeort_live().current.model


def _fail_next_run(session: Handle[Slot], how: str) -> None:
    model = _model_of(session)
    if not model.in_worker:
        raise UnsupportedError(
            f"A real {how} would take this process with it. Make the session with isolated=True."
        )
    model.loader.faults.append(how)


@contextlib.contextmanager
def broken_device(name: str) -> Iterator[None]:
    """Inside the `with` block, loads and `devices()` find the device unusable.

    Sessions that are already running on it carry on. The verdict cache is left alone.
    """
    yield from _declare(screening.declared_broken, name)


@contextlib.contextmanager
def fake_device(name: str, *, wrong: bool = False, delay: float = 0) -> Iterator[None]:
    """Inside the `with` block the device exists, in both modes, and computes on the CPU.

    A `wrong` one passes its probe and then gives wrong numbers. Each of its runs takes `delay`
    seconds longer. No driver is touched, and nothing about the device is stored.
    """
    fake = Fake(arguments.flag("wrong", wrong), arguments.seconds("delay", delay, zero=True) or 0)
    marked = [each.name.removesuffix(":0") for each in names.targets(names.parse(name), {})]
    before = {each: screening.flaws.get(each, Fake()) for each in marked}
    try:
        screening.flaws.update(dict.fromkeys(marked, fake))
        yield from _declare(screening.declared_fake, name)
    finally:
        screening.flaws.update(before)


def _declare(declared: list[str], name: str) -> Iterator[None]:
    marked = [target.name for target in names.targets(names.parse(name), {})]
    declared.extend(marked)
    try:
        yield
    finally:
        for each in marked:
            declared.remove(each)


@contextlib.contextmanager
def no_leaks() -> Iterator[None]:
    """Raise AssertionError if a handle made in the `with` block is still open or was dropped."""
    births: list[Birth] = []
    Birth.watchers[id(births)] = births
    try:
        yield
        gc.collect()
    finally:
        del Birth.watchers[id(births)]
    leaks = [
        f"\n  {birth.noun} made at {birth.site}"
        for birth in births
        if birth.dropped or ((resource := birth.resource()) and resource.ending is None)
    ]
    if leaks:
        raise AssertionError("These safeort handles were never closed:" + "".join(leaks))
