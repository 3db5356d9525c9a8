"""What a session tells its owner: events and counts."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from safeort._base import callers, sync
from safeort._base.logs import log
from safeort.errors import FallbackWarning, WorkerCrashedError

Kind = Literal[
    "loaded", "swapped", "swap_failed", "crashed", "hung", "restarted", "fell_back", "moved",
    "unloaded", "closed",
]  # fmt: skip


@dataclass(frozen=True)
class Event:
    """Something that happened to the session that is called `name`.

    `kind` says what happened. `generation` and `device` are those of the model concerned, and
    `error` is the cause, for the kinds that have one.
    """

    kind: Kind
    generation: int
    device: str
    error: BaseException | None = None
    name: str = field(default="", compare=False)


@dataclass(frozen=True)
class Stats:
    """A session's counts since it was made.

    `runs` includes `failures`, which includes `timeouts`. `worker_memory` is the resident bytes of
    all its workers together, and 0 in-process. `in_flight` is how many calls are under way now.
    `swaps` counts changes of model, `crashes` workers that died, and `restarts` their replacements.
    """

    runs: int
    failures: int
    swaps: int
    crashes: int
    restarts: int
    timeouts: int
    worker_memory: int
    in_flight: int = 0


class Reporter:
    """One session's counts and listeners.

    An event is posted where it happens, which never blocks, and is delivered by whichever thread
    flushes next. So events arrive one at a time, in the order in which things happened.
    """

    def __init__(self, on_event: Callable[[Event], object] | None = None) -> None:
        self.on_event = on_event
        self.runs = self.failures = self.swaps = self.crashes = self.restarts = self.timeouts = 0
        self.warned: set[str] = set()
        self.after_fork()

    def after_fork(self) -> None:
        self._posted: deque[Event] = deque()
        self._lock = sync.Lock()
        self._delivering = False

    def post(self, event: Event) -> None:
        self.swaps += event.kind == "swapped"
        self.restarts += event.kind == "restarted"
        self.crashes += event.kind == "crashed" and isinstance(event.error, WorkerCrashedError)
        self._posted.append(event)

    def flush(self, patience: float = 1.0) -> None:
        """Deliver what has been posted. If another thread is doing that, it gets only `patience`
        seconds, since its callback may be waiting for this one."""
        while self._posted or self._delivering:
            try:
                if not self._lock.acquire(timeout=patience) or self._delivering:
                    return  # whoever is in a callback delivers the rest afterwards
                try:
                    self._delivering = True
                    while self._posted:
                        self._deliver(self._posted.popleft())
                finally:
                    self._delivering = False
            finally:
                try:  # noqa: SIM105 - suppress() would run Python code, and so interrupts, first
                    self._lock.release()
                except RuntimeError:
                    pass  # we never got it

    def _deliver(self, event: Event) -> None:
        cause = f": {event.error}" if event.error else ""
        message = f"{event.kind} ({event.name}, generation {event.generation}, {event.device})"
        log("warning" if event.error else "info", message + cause, extra={"event": event})
        if self.on_event is not None:
            tell("on_event", self.on_event, event)


class Holder(Protocol):
    number: int  # the generation that the model is to it
    reporter: Reporter
    listens: bool


class Audience:
    """Those who hold one model. Several sessions may, and each hears of it by its own number."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.holders: dict[Holder, None] = {}
        self._last: list[Holder] = []  # who hears of a worker that dies in teardown

    def remove(self, holder: Holder) -> None:
        if holder.listens:
            self._last = [holder]
        self.holders.pop(holder, None)

    def _listeners(self) -> dict[Reporter, int]:
        holders = list(self.holders) or self._last
        return {holder.reporter: holder.number for holder in holders if holder.listens}

    def post(self, kind: Kind, device: str, error: BaseException | None = None) -> None:
        for reporter, number in self._listeners().items():
            reporter.post(Event(kind, number, device, error, self._name))

    def flush(self, patience: float = 1.0) -> None:
        for reporter in self._listeners():
            reporter.flush(patience)

    def warn(self, message: str) -> None:
        """Once for each session."""
        reporters = [holder.reporter for holder in list(self.holders) if holder.listens]
        if any(message not in reporter.warned for reporter in reporters):
            callers.warn(message, FallbackWarning)
            for reporter in reporters:
                reporter.warned.add(message)


def tell(name: str, callback: Callable[..., object], *arguments: object) -> None:
    """Call one of the user's callbacks, whose mistakes must not stop our work."""
    try:
        callback(*arguments)
    except BaseException as error:
        if sync.on_main_thread() and not isinstance(error, Exception):
            raise  # Ctrl-C, or the application's own exit
        log("exception", f"{name} raised")
