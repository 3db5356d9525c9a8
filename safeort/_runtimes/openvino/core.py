"""The one OpenVINO Core, which lives only while a model needs it: it never gives threads back."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from safeort._base import sync, vendors
from safeort._system import native


class Process:
    lock = sync.Lock()
    warm = False
    used = False  # this process, or one that it was forked from, has started OpenVINO's threads
    loading: dict[object, None] = {}  # noqa: RUF012
    forked = False  # those threads are gone, so compiling or destroying anything can hang
    wedged = False  # they were at work during the fork, so running can hang too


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
    with Process.lock:
        Process.used = True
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
    with Process.lock:
        if not Process.warm:
            ov.Tensor(np.zeros(1, np.float32), shared_memory=True).data.copy()
            ov.Tensor(np.array(["text"])).str_data.copy()
            ov.Type(np.float32).to_dtype()
            Process.warm = True


def _after_fork() -> None:
    Process.lock = sync.Lock()
    Process.forked = Process.used
    Process.wedged |= bool(Process.loading)
    if _current is not None and (held := _current()) is not None:
        native.leak(held)
    elif Process.used:  # with no Core to stop it, TBB tries to join its lost threads at exit
        native.skip_static_destructors()


sync.after_fork(_after_fork)
