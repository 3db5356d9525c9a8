"""A backend whose calls, and whose destruction, go one at a time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from safeort._base import sync
from safeort._base.control import Control, locked
from safeort._model.values import Feed, Places, Value
from safeort._runtimes.protocol import Backend
from safeort._system import native

T = TypeVar("T")


class _Kept:
    """The native parts of one of onnxruntime's Python objects, which outlive that object."""

    def __init__(self, wrapper: object) -> None:
        # A dict frees them in the wrapper's own order, so a value goes before the session that
        # allocated it. A list would free them backwards.
        self.parts = dict(vars(wrapper))
        # The cycle collector clears weak references to garbage before it has let go of that
        # garbage. It doesn't track arrays, so this one dies only when the wrapper really has.
        marker = vars(wrapper)["_safeort_marker"] = np.empty(0)
        self.marker = weakref.ref(marker)

    def unbind(self) -> None:
        """A native binding lives for as long as any of its results does. By then, the session that
        allocated a value which is bound to it may have gone, and freeing that value would crash."""
        if (binding := self.parts.get("_iobinding")) is not None:
            binding.clear_binding_inputs()
            binding.clear_binding_outputs()


class Device:
    """One turn for every load, run and free of the providers that are not known to be thread-safe.

    All sessions of DirectML, and of WebGPU, share one context that has no lock of its own.
    """

    lock = sync.Lock()
    used = False  # this process has loaded a model on an accelerator
    forked = False  # or its parent had, and a driver doesn't survive a fork
    kept: set[_Kept] = set()  # noqa: RUF012


def guard(wrapper: T) -> T:
    """Have a raw OrtValue or IOBinding freed under `Device.lock`, whichever thread drops it."""
    Device.kept.add(_Kept(wrapper))
    return wrapper


def exclusively(call: Callable[..., T], *arguments: object) -> T:
    with Device.lock:
        free_dropped()
        return call(*arguments)


def free_dropped() -> None:
    """Free the native parts of guarded objects that have gone. The caller holds `Device.lock`."""
    while dropped := [each for each in Device.kept.copy() if each.marker() is None]:
        for index in range(len(dropped)):  # a loop variable would keep one
            dropped[index].unbind()
        Device.kept.difference_update(dropped)
        dropped.clear()  # freeing a binding may drop the values that were bound to it


def _after_fork() -> None:
    native.leak(Device.kept)
    Device.forked = Device.used
    Device.lock, Device.kept = sync.Lock(), set()


sync.after_fork(_after_fork)


class Serialized(Backend):
    def __init__(self, inner: Backend, lock: sync.Lock) -> None:
        self._inner = inner
        self._lock = lock
        self._closing = Control()
        self.signature = inner.signature
        self.placement = inner.placement

    def run(self, names: Sequence[str] | None, feed: Feed, control: Control | None) -> list[Value]:
        return self._in_turn(control, self._inner.run, names, feed)

    def run_into(self, outputs: Places, feed: Feed, control: Control | None) -> Sequence[Value]:
        return self._in_turn(control, self._inner.run_into, outputs, feed)

    def call(self, method: str, arguments: tuple[object, ...], control: Control | None) -> object:
        return self._in_turn(control, self._inner.call, method, arguments)

    def _in_turn(self, control: Control | None, method: Callable[..., T], *arguments: object) -> T:
        def check() -> None:
            self._closing.check()
            if control is not None:
                control.check()

        def in_turn() -> T:
            if Device.kept and self._lock is Device.lock:
                free_dropped()
            return method(*arguments, control)

        return locked(self._lock, check, in_turn)

    def cancel(self) -> None:
        self._closing.stop("closed")
        self._inner.cancel()

    def close(self, wait: bool) -> None:
        if wait:
            with self._lock:
                self._inner.close(True)
        else:
            sync.soon("free", self.close, True)

    def after_fork(self, busy: bool) -> bool:
        self._lock = sync.Lock()
        return self._inner.after_fork(busy)
