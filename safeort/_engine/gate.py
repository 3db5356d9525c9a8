"""Pin, drain, free: a backend is never freed under a call, and a drain never hangs on Ctrl-C.

A call puts a pin of its own in the gate, and only then looks whether the gate is open; a drainer
shuts the gate, and only then looks at the pins. Whichever order those happen in, one of the two
sees the other.

One leaked pin would make a drain wait for ever. Python delivers an interrupt only after a call, at
the start of a function or at the end of a loop. So the pin goes in inside the `try`, and taking it
out is the first thing that the `finally` does. A counter can't tell whether it was incremented, and
a lock in a `with` leaks on Python 3.14 (see `sync.Lock`).
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Final, Protocol

from safeort._base import sync, timers
from safeort._base.sync import get_ident

SHUT: Final = object()

CANCEL_GRACE = 5.0  # a runtime stops only between operators, and a hung driver never does


class Call(Protocol):
    def on(self, backend: Any, control: Any, /) -> Any: ...


class Gate:
    def __init__(self, backend: Any = None, on_free: Callable[[], object] | None = None) -> None:
        self.open = backend  # None once shut
        self.runs = 0  # that have succeeded
        self.cancelled = False
        self.used = False  # for anything else, since `idle` last looked
        self.epoch = object()  # stands for this load, and so for the state that it holds
        self.freed = sync.Latch()
        self.timer: timers.Timer | None = None  # which has no purpose once the gate is shut
        self._held = [] if backend is None else [backend]  # emptied by the one who frees it
        self._on_free = on_free
        self._pins: dict[object, int] = {}  # each with its thread
        self._abandoned = False
        self._freer = sync.Once()
        _gates.add(self)

    def enter(self, call: Call, control: object) -> Any:
        """Make a call on the backend, or return SHUT."""
        pins, pin = self._pins, object()
        try:
            pins[pin] = get_ident()
            backend = self.open
            return SHUT if backend is None else call.on(backend, control)
        finally:
            pins.pop(pin, None)
            if self._abandoned:
                self._free_if_idle(True)

    def run(self, names: object, feed: object, control: object) -> Any:
        """`enter` for a plain run, spelled out: each call and object is 3% of a tiny one."""
        pins, pin = self._pins, object()
        try:
            pins[pin] = get_ident()
            backend = self.open
            return SHUT if backend is None else backend.run(names, feed, control)
        finally:
            pins.pop(pin, None)
            if self._abandoned:
                self._free_if_idle(True)

    @property
    def backend(self) -> Any:
        """The backend until it is freed, for the few of its methods that need no pin."""
        return next(iter(self._held[:]), None)

    def callers(self) -> list[int]:
        return list(self._pins.copy().values())

    def cancel(self) -> None:
        self.cancelled = True
        if (backend := self.backend) is not None and self.callers():
            backend.cancel()

    def retire(self, wait: bool, deadline: float | None = None) -> None:
        """Shut the gate and free the backend: now if possible, else as the last call leaves.

        Calls still in flight at `deadline` are cancelled.
        """
        self.open = None
        if self.timer is not None:
            self.timer.cancel()
        try:
            if wait and self._drain(deadline):
                self._free(True)  # a call that takes a pin from now on finds the gate shut
            elif sync.passed(deadline):
                self.cancel()
        finally:
            self._abandoned = True
            self._free_if_idle(wait)
        if wait and self._freer.winner not in (None, [get_ident()]):
            self.freed.wait(CANCEL_GRACE)

    def settle(self, patience: float) -> None:
        """Retire a gate that has been shut, waiting for its calls a while but cancelling none."""
        give_up = sync.deadline_in(patience)
        while self.callers() and not sync.passed(give_up):
            sync.sleep(0.001)
        self.retire(not self.callers())

    def _drain(self, deadline: float | None) -> bool:
        give_up = None if deadline is None else max(deadline, time.perf_counter()) + CANCEL_GRACE
        pause = 50e-6
        while self.callers():
            if sync.passed(give_up):
                return False
            if sync.passed(deadline):
                self.cancel()  # again each time: a call that had not yet started can miss it
            sync.sleep(pause)
            pause = min(2 * pause, 0.005)
        return True

    def _free_if_idle(self, wait: bool) -> None:
        if self._held and not self.callers():
            self._free(wait)

    def _free(self, wait: bool) -> None:
        backend, claim = self.backend, [get_ident()]
        if backend is None:
            return
        try:
            if self._freer.claim(claim):
                self._held = []
                backend.close(wait)
                if self._on_free is not None:
                    self._on_free()
                self.freed.set()
        except BaseException:
            if self._freer.winner is claim:  # we were interrupted, and nobody else will finish it
                self._held = []
                self.freed.set()
                backend.close(False)
            raise

    def disown(self) -> None:
        """In a forked child, where the other threads' pins will never be taken out."""
        self.open, self._held, self._pins = None, [], {}


_gates: sync.Registry[Gate] = sync.Registry()


def inside_a_call() -> bool:
    """Whether this thread is inside any gate: in a callback, a finalizer or a signal handler.

    Such a thread must not wait for other calls, which may be waiting for it.
    """
    me = get_ident()
    return any(me in gate.callers() for gate in _gates.items())
