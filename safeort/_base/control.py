"""Stopping one call: by its deadline, by `terminate`, or because its session is closing."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter as clock
from typing import Any, Literal, TypeVar

from safeort._base import sync, timers
from safeort._base.raw_errors import also
from safeort.errors import ClosedError, DeadlineError, InferenceError, ModelLoadError, SafeOrtError

T = TypeVar("T")
Reason = Literal["deadline", "terminate", "closed"]

# By id, the raw RunOptions whose `terminate` was set by us, to stop one session's runs.
commandeered: dict[int, object] = {}


def _terminated(raw: Any) -> bool:
    # We enter it before we set the flag, and clear the flag before we take it out.
    return bool(raw.terminate and id(raw) not in commandeered and raw.terminate)


class Companion:
    """Stands for a native object that a backend keeps between calls: a binding, or a request.

    With `own_state`, a stateful model gives it a state that no other call sees.
    """

    __slots__ = ("__weakref__", "natives", "own_state", "state_in")

    def __init__(self, *, own_state: bool = False) -> None:
        self.own_state = own_state
        self.natives: dict[object, Any] = {}  # for `_runtimes.companions`
        self.state_in: object = None  # for the engine: the load in which its state was built up


class Control:
    """Belongs to one run or one load, so stopping it never touches another.

    `options` are the run's settings, for the backend. `raw` is the caller's raw onnxruntime
    RunOptions, whose `terminate` can only be polled. A `companion` names what the backend keeps
    for this caller between calls. A call that goes `alone` shares its worker with no other.
    One with a `worker` must be served by that one.
    Nothing but a close ever stops a `plain` one, so it can serve one call after another.
    A `quiet` one logs nothing, since it will be made again if it fails.
    """

    __slots__ = (
        "__weakref__",
        "_hook",
        "_lock",
        "_stopwatch",
        "alone",
        "companion",
        "deadline",
        "options",
        "parent",
        "plain",
        "quiet",
        "raw",
        "reason",
        "timeout",
        "what",
        "worker",
    )  # fmt: skip

    def __init__(self, timeout: float | None = None, what: Literal["run", "load"] = "run") -> None:
        self.timeout = timeout
        self.deadline = None if timeout is None else clock() + timeout
        self.what = what
        self.options: Any = None
        self.raw: Any = None
        self.companion: Companion | None = None
        self.alone = self.plain = self.quiet = False
        self.reason: Reason | None = None
        self.worker: object = None
        self.parent: Control | None = None  # it stops when that one does
        # A load that is late counts against its device, so time asleep must not make it late.
        self._stopwatch = timers.Stopwatch() if what == "load" and timeout else None
        self._hook: Callable[[], object] | None = None
        self._lock = sync.Lock()

    def branch(self, timeout: float | None = None) -> Control:
        """For one part of a load, which has settings of its own but stops when the whole does."""
        part = Control(timeout, self.what)
        part.parent, part.alone = self, self.alone
        return part

    def stop(self, reason: Reason) -> None:
        self.reason = self.reason or reason
        with self._lock:  # so that the hook can't fire on whatever uses its target next
            if (hook := self._hook) is not None:
                hook()
                # OpenVINO forgets a cancel that arrives just before the run starts.
                timers.after(sync.SLICE, lambda: self.stop(reason))

    def stopped(self) -> bool:
        if self.reason is None:
            if self._stopwatch is not None and self.deadline is not None:
                self.deadline += self._stopwatch.slept()
            if (parent := self.parent) is not None and parent.stopped():
                self.timeout, self.reason = parent.timeout, parent.reason
            elif sync.passed(self.deadline):
                self.reason = "deadline"
            elif self.raw is not None and _terminated(self.raw):
                self.reason = "terminate"
        return self.reason is not None

    def check(self) -> None:
        if self.stopped():
            raise self.error()

    def error(self) -> SafeOrtError:
        if self.reason == "deadline":
            name = "timeout" if self.what == "run" else "load_timeout"
            return DeadlineError(f"The {self.what} took longer than {name}={self.timeout:g} s.")
        if self.reason == "closed":
            return ClosedError(f"The {self.what} was cancelled because its session was closed.")
        if self.what == "load":
            message = "The load was cancelled by set_load_cancellation_flag(True)."
            return also(ModelLoadError, message, "ModelLoadCanceled")
        message = "Exiting due to terminate flag being set to true. Clear it to run again."
        return also(InferenceError, message, "Fail")

    def guard(self, hook: Callable[[], object], call: Callable[..., T], *args: object) -> T:
        """Make a blocking native call, which `hook` interrupts from another thread."""
        pending = None
        try:
            self._hook = hook
            if self.raw is not None or self._stopwatch or self.parent:
                self.check()
                timers.after(sync.SLICE, self._poll)
            elif self.reason is not None:
                self.check()
            elif self.deadline is not None:
                pending = timers.watch(self, self.deadline)
            return call(*args)
        finally:
            self._hook = None  # before anything that can be interrupted
            if pending is not None:
                pending.pop(self, None)
            if self.reason is not None:  # which `stop` sets before it looks for the hook
                with self._lock:
                    pass  # for a hook that is firing

    def action(self) -> None:
        """For `timers.watch`."""
        self.stop("deadline")

    def _poll(self) -> None:
        if self._hook is not None and self.stopped():
            self.stop(self.reason or "terminate")
        elif self._hook is not None:
            timers.after(sync.SLICE, self._poll)


class Switch:
    """A flag that stops every call that follows it, such as `RunOptions.terminate`."""

    def __init__(self, reason: Reason = "terminate") -> None:
        self.on = False
        self._reason = reason
        self._followers: sync.Registry[Control] = sync.Registry()

    def set(self, on: bool) -> None:
        self.on = on
        if on:
            for control in self._followers.items():
                control.stop(self._reason)

    def follow(self, control: Control) -> None:
        self._followers.add(control)
        if self.on:
            control.stop(self._reason)


def locked(
    lock: sync.Lock, check: Callable[[], object], call: Callable[..., T], *args: object
) -> T:
    """Call under `lock`, giving up the wait for it as soon as `check` raises."""
    # Acquiring inside the `try` leaves no moment at which an interrupt could leak the lock.
    try:
        while not lock.acquire(timeout=sync.SLICE):
            check()
        return call(*args)
    finally:
        try:  # noqa: SIM105 - suppress() would run Python code, and so interrupts, first
            lock.release()
        except RuntimeError:
            pass  # we never got it
