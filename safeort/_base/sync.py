"""Thread tools that stay consistent when KeyboardInterrupt lands between any two calls.

`threading.Event` and `Condition` don't: they are written in Python, and an interrupt can leave
their inner lock held for ever. These are also real threads and locks under gevent and eventlet.
"""

from __future__ import annotations

import itertools
import operator
import sys
import time
import weakref
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar, overload

from safeort._base import forks, unpatched

T = TypeVar("T")
P = ParamSpec("P")

SLICE = 0.02  # how long a wait goes before it looks again at deadlines and cancellation

after_fork = forks.after_fork
get_ident, sleep = unpatched.thread.get_ident, unpatched.time.sleep
Queue = unpatched.queue.SimpleQueue
Empty = unpatched.queue.Empty


@overload
def deadline_in(seconds: float) -> float: ...
@overload
def deadline_in(seconds: None) -> None: ...
def deadline_in(seconds: float | None) -> float | None:
    """A deadline for `remaining` and `passed`. None never comes."""
    return None if seconds is None else time.perf_counter() + seconds


def remaining(deadline: float | None, most: float) -> float:
    """How long to wait next: until `deadline`, but no longer than `most`."""
    return most if deadline is None else max(0.0, min(most, deadline - time.perf_counter()))


def passed(deadline: float | None) -> bool:
    return deadline is not None and time.perf_counter() >= deadline


def pass_on_interrupt(error: BaseException) -> None:
    """Raise an OSError that has no number, since no system call gave it. A signal handler may
    raise one anywhere, as the usual `alarm` timeout does with TimeoutError."""
    if isinstance(error, OSError) and error.errno is None:
        raise error


class Thread:
    """A thread that Python doesn't wait for at exit, where safeort must first cancel its work."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._finished = Latch()

    def is_alive(self) -> bool:
        return not self._finished.done

    def join(self, timeout: float) -> None:
        if self is not current_thread():
            self._finished.wait(timeout)

    def _run(self, target: Callable[..., object], args: tuple[object, ...]) -> None:
        ident = get_ident()
        try:
            _threads[ident] = self
            target(*args)
        finally:
            del target, args
            _threads.pop(ident, None)
            # A callback that asked `threading` for its thread has left a stand-in there for good.
            getattr(sys.modules.get("threading"), "_active", {}).pop(ident, None)
            self._finished.set()


_threads: dict[int, Thread] = {}
after_fork(_threads.clear)


def start_thread(name: str, target: Callable[..., object], *args: object) -> Thread:
    """Raises RuntimeError if the system has no thread to give, or Python none at exit."""
    thread = Thread(name)
    unpatched.thread.start_new_thread(thread._run, (target, args))
    return thread


def soon(name: str, target: Callable[..., object], *args: object) -> None:
    """Call `target` on a thread of its own, or here if none can be started."""
    try:
        start_thread(name, target, *args)
    except RuntimeError:
        target(*args)


def current_thread() -> Thread | None:
    """None on a thread that safeort didn't start."""
    return _threads.get(get_ident())


def on_main_thread() -> bool:
    threading = sys.modules.get("threading")  # without it, the only other threads are ours
    if current_thread() is not None or threading is None:
        return current_thread() is None
    return threading.current_thread() is threading.main_thread()


def join(thread: Thread | None, timeout: float) -> None:
    if thread is not None:
        thread.join(timeout)


class Once:
    """Of the callers that race to do something, only the first gets to."""

    __slots__ = ("_claims",)

    def __init__(self) -> None:
        self._claims: dict[int, object] = {}  # a dict, for its atomic setdefault

    def claim(self, token: object) -> bool:
        """True for the first token, however often it asks."""
        return self._claims.setdefault(0, token) is token

    @property
    def winner(self) -> object:
        return self._claims.get(0)


class Lock(unpatched.thread.RLock):  # type: ignore[misc]
    """Reentrant, for signal handlers and finalizers.

    On Python 3.14 an interrupt can land between a built-in `__enter__` and its `with` block, and
    leave the lock held (python/cpython#148874). None lands after one that is written in Python.
    """

    __slots__ = ()

    def __enter__(self) -> None:  # type: ignore[override]
        try:
            self.acquire()
        except BaseException:
            try:  # noqa: SIM105 - suppress() would run Python code, and so interrupts, first
                self.release()
            except RuntimeError:
                pass  # we were still waiting for it
            raise


class Latch:
    """An event that is set once."""

    def __init__(self) -> None:
        self.done = False
        self._lock = unpatched.thread.allocate_lock()
        self._lock.acquire()
        self._keys = [self._lock]

    def set(self) -> None:
        self.done = True
        try:
            self._keys.pop().release()
        except IndexError:
            return

    def wait(self, timeout: float) -> bool:
        deadline = deadline_in(timeout)
        while not self.done and not passed(deadline):
            # An interrupt between these two leaves the lock held, hence the slices and the flag.
            if self._lock.acquire(timeout=remaining(deadline, 0.5)):
                self._lock.release()
        return self.done


class _Entry(weakref.ref[T]):
    __slots__ = ("order",)
    order: int


class Registry(Generic[T]):
    """Weakly held objects, oldest first.

    Unlike a WeakSet it can be listed while it changes, and it runs no Python code when an item
    goes: an interrupt that landed in such code would be swallowed.
    """

    def __init__(self) -> None:
        self._entries: set[_Entry[T]] = set()
        self._order = itertools.count()

    def add(self, item: T) -> None:
        entry = _Entry(item, self._entries.discard)
        entry.order = next(self._order)
        self._entries.add(entry)

    def discard(self, item: T) -> None:
        self._entries.discard(_Entry(item))

    def __len__(self) -> int:
        return len(self._entries)

    def items(self) -> list[T]:
        entries = sorted(self._entries.copy(), key=operator.attrgetter("order"))
        return [item for entry in entries if (item := entry()) is not None]


def weakly(method: Callable[P, T]) -> Callable[P, T | None]:
    """A bound method that doesn't keep its object, and does nothing once that has gone."""
    weak = weakref.WeakMethod(method)

    def call(*arguments: P.args, **keywords: P.kwargs) -> T | None:
        return None if (alive := weak()) is None else alive(*arguments, **keywords)

    return call
