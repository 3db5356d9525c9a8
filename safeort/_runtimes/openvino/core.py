"""The one OpenVINO Core, which lives only while a model needs it: it never gives threads back."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from safeort._base import sync, vendors
from safeort._system import native


class Threads:
    """What this process knows of OpenVINO's threads, which a fork leaves behind."""

    lock = sync.Lock()
    warm = False  # `warm_up` has run
    started = False  # this process, or one that it was forked from, has started OpenVINO's threads
    loading: dict[object, None] = {}  # noqa: RUF012 - a token for each load in progress
    lost = False  # those threads are gone, so compiling or destroying anything can hang
    lost_at_work = False  # they were at work during the fork, so running can hang too


def raw_core() -> Any:
    """One of OpenVINO's own, whatever `install()` has put in the class's usual place."""
    return vendors.openvino()._ov_api.Core()


class Lease:
    """Keeps the Core alive."""

    def __init__(self) -> None:
        self.core = raw_core()


_current: weakref.ref[Lease] | None = None


def lease() -> Lease:
    global _current
    with Threads.lock:
        Threads.started = True
        warm_up()
        held = _current() if _current else None
        if held is None:
            held = Lease()
            _current = weakref.ref(held)
        return held


def warm_up() -> None:
    """Make the first conversions to and from numpy, alone.

    They fill C++ statics while the GIL is released and retaken, so two threads that make them
    together deadlock the whole interpreter.
    """
    ov = vendors.openvino()
    with Threads.lock:
        if not Threads.warm:
            ov.Tensor(np.zeros(1, np.float32), shared_memory=True).data.copy()
            ov.Tensor(np.array(["text"])).str_data.copy()
            ov.Type(np.float32).to_dtype()
            Threads.warm = True


def _after_fork() -> None:
    Threads.lock = sync.Lock()
    Threads.lost = Threads.started
    Threads.lost_at_work |= bool(Threads.loading)
    if _current is not None and (held := _current()) is not None:
        native.leak(held)
    elif Threads.started:  # with no Core to stop it, TBB tries to join its lost threads at exit
        native.skip_static_destructors()


sync.after_fork(_after_fork)
