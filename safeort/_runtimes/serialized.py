"""A backend whose calls, and whose destruction, go one at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from safeort._base import sync
from safeort._base.control import Control, locked
from safeort._model.values import Feed
from safeort._runtimes.protocol import Backend
from safeort._system import native

T = TypeVar("T")


class Device:
    """One turn for every load, run and free of the providers that are not known to be thread-safe.

    All sessions of DirectML, and of WebGPU, share one context that has no lock of its own.
    """

    lock = sync.Lock()
    used = False  # this process has loaded a model on an accelerator
    forked = False  # or its parent had, and a driver doesn't survive a fork
    kept: list[object] = [object()]  # noqa: RUF012 - the first shows what "unused" looks like


def guard(thing: T) -> T:
    """Keep a native object until it can be freed in that turn, whichever thread drops it."""
    Device.kept.append(thing)
    return thing


def exclusively(call: Callable[..., T], *arguments: object) -> T:
    with Device.lock:
        _free_unused()
        return call(*arguments)


def _free_unused() -> None:
    kept = Device.kept
    counts = list(map(sys.getrefcount, kept))
    for index in range(len(counts) - 1, 0, -1):
        if counts[index] == counts[0]:
            del kept[index]


def _after_fork() -> None:
    native.leak(Device.kept)
    Device.forked = Device.used
    Device.lock, Device.kept = sync.Lock(), [object()]


sync.after_fork(_after_fork)


class Serialized(Backend):
    def __init__(self, inner: Backend, lock: sync.Lock) -> None:
        self._inner = inner
        self._lock = lock
        self._closing = Control()
        self.signature = inner.signature
        self.placement = inner.placement

    def run(self, names: Sequence[str] | None, feed: Feed, control: Control | None) -> list[Any]:
        return list(self._in_turn(self._inner.run, names, feed, control))

    def run_into(
        self, outputs: dict[str, Any], feed: Feed, control: Control | None
    ) -> Sequence[Any]:
        results: Sequence[Any] = self._in_turn(self._inner.run_into, outputs, feed, control)
        return results

    def call(self, method: str, arguments: tuple[Any, ...], control: Control | None) -> Any:
        return self._in_turn(self._inner.call, method, arguments, control)

    def _in_turn(self, method: Any, first: object, second: object, control: Control | None) -> Any:
        def check() -> None:
            self._closing.check()
            if control is not None:
                control.check()

        def in_turn() -> Any:
            if self._lock is Device.lock:
                _free_unused()
            return method(first, second, control)

        return locked(self._lock, check, in_turn)

    def cancel(self) -> None:
        self._closing.stop("closed")
        self._inner.cancel()

    def close(self, wait: bool) -> None:
        if wait:
            with self._lock:
                self._inner.close(True)
                if self._lock is Device.lock:
                    _free_unused()
        else:
            sync.soon("free", self.close, True)

    def after_fork(self, busy: bool) -> bool:
        self._lock = sync.Lock()
        return self._inner.after_fork(busy)
