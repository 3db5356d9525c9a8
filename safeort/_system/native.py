"""The few things that need the C library or the interpreter's own API."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
from typing import Any

CGROUPS = "/sys/fs/cgroup"
_MACHINE_CORES = os.cpu_count()


@functools.cache
def libc_function(name: str) -> Any:
    """A function of the C library, or None where it has no such function."""
    return (
        None if sys.platform == "win32" else getattr(ctypes.CDLL(None, use_errno=True), name, None)
    )


def trim_heap() -> None:
    """Hand freed memory back to the system; glibc otherwise keeps a closed model's worth."""
    if trim := libc_function("malloc_trim"):
        trim(0)


def leak(*objects: object) -> None:
    """Make sure that `objects` are never destroyed, not even as the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def skip_static_destructors() -> None:
    """Let Python finish as usual, then end the process before C++ tears the runtimes down.

    Exit handlers run newest first, and glibc's `on_exit` passes the status as the first argument,
    which is just what `_exit` takes. Other C libraries have no equivalent.
    """
    if on_exit := libc_function("on_exit"):
        on_exit(libc_function("_exit"), None)
        libc_function("__cxa_atexit")(libc_function("fflush"), None, None)  # as `exit` would


def park_unwound_threads() -> None:
    """Python ends a thread that leaves native code during shutdown by unwinding its stack, and
    that makes C++ abort the process. Have such a thread sleep instead."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
            set_terminate(libc_function("pause"))


def usable_cores() -> int:
    """How many threads can run at once, given the process's CPU mask and its container's quota."""
    if sys.platform == "linux":
        return min(len(os.sched_getaffinity(os.getpid())), _quota())
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1


def confined() -> bool:
    """Whether the process may use only some of the cores. onnxruntime counts them all."""
    return usable_cores() != _MACHINE_CORES


@functools.cache
def _quota() -> int:
    """The tightest CPU quota of this process's control groups and their parents, in cores."""
    limits = [sys.maxsize]
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        parts = group.split("/")
        for depth in range(len(parts)):
            folder = os.path.join(CGROUPS, controllers, *parts[: depth + 1])
            match " ".join(_read(os.path.join(folder, name)) for name in files).split():
                case [quota, period] if quota.isdigit():
                    limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
