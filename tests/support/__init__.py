"""Shared by the tests, and by the scripts that they run in processes of their own."""

import os
import platform
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
WINDOWS = sys.platform == "win32"
SEGFAULT = "STATUS_ACCESS_VIOLATION" if WINDOWS else "SIGSEGV"

posix_only = pytest.mark.skipif(WINDOWS, reason="needs fork or POSIX signals")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
x86_only = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="only x86 faults on a division"
)

_PRELUDE = """\
import os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts without
import numpy as np
import safeort
from support import *
from support.models import *
"""


def environment(**variables):
    path = os.pathsep.join([str(TESTS), str(ROOT)])
    return os.environ | {"PYTHONPATH": path} | {k: str(v) for k, v in variables.items()}


def source(code, prelude=True, **values):
    constants = "".join(f"{name} = {value!r}\n" for name, value in values.items())
    return _PRELUDE * prelude + constants + textwrap.dedent(code)


def python(*arguments, env=None, cwd=None, timeout=100):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(PYTHONUTF8=1, **env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
    )


def script(code, *, env=None, cwd=None, prelude=True, expect=0, **values):
    """Run `code` in a new interpreter with a deadline. Each keyword becomes one of its globals."""
    done = python("-X", "faulthandler", "-c", source(code, prelude, **values), env=env, cwd=cwd)
    assert done.returncode == expect, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def alive(pid):
    if WINDOWS:
        import _winapi

        try:
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
        except OSError:
            return False
        running = _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT
        _winapi.CloseHandle(handle)
        return running
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def children():
    """The ids of the live processes that this one started."""
    return {child.pid for child in psutil.Process().children() if alive(child.pid)}


def kill(pid):
    os.kill(pid, 9)  # on Windows, TerminateProcess


def footprint():
    """This process's threads, descriptors and resident megabytes."""
    me = psutil.Process()
    return me.num_threads(), me.num_fds(), me.memory_info().rss / 1e6


def calls_in_flight(session):
    return session.stats().in_flight


def backend_of(session):
    return session._safeort_resource.current.model.gate.open


class Background:
    """A call on another thread."""

    def __init__(self, call, *arguments, **keywords):
        def work():
            try:
                self.value = call(*arguments, **keywords)
            except BaseException as error:
                self.error = error

        self.value = self.error = None
        self.thread = threading.Thread(target=work, daemon=True)
        self.thread.start()

    def result(self, timeout=60):
        self.thread.join(timeout)
        assert not self.thread.is_alive(), "the call never returned"
        if self.error is not None:
            raise self.error
        return self.value


def start_run(session, feed, *arguments, **keywords):
    """A run that is under way by the time this returns."""
    before = calls_in_flight(session)
    run = Background(session.run, None, feed, *arguments, **keywords)
    until(lambda: calls_in_flight(session) > before or not run.thread.is_alive())
    time.sleep(0.05)
    return run
