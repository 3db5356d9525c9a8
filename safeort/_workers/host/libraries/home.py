"""The host's record of the one worker in which a pool's libraries live."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Protocol

from safeort._base import forks, sync
from safeort._base.control import Control
from safeort._workers.host.call_info import Owner
from safeort._workers.host.libraries import proxy
from safeort._workers.host.libraries.proxy import Proxy
from safeort._workers.host.memory.ledger import Entry
from safeort._workers.host.pool import Pool
from safeort._workers.host.worker import Worker
from safeort._workers.protocol import messages
from safeort.errors import ClosedError, StaleHandleError, UnsupportedError


class Caller(Protocol):
    """One imported module, whose settings apply to all that is reached through it."""

    pool: Pool
    owner: Owner
    named: dict[tuple[str, ...], weakref.ref[Proxy]]

    def perform(
        self, operation: str, arguments: tuple[object, ...], keywords: object
    ) -> object: ...


class Home:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.imported: set[str] = set()
        self.functions: dict[int, tuple[Callable[..., object], Caller]] = {}  # that it may call
        self.errors: dict[int, BaseException] = {}  # that have gone to it, and may come back
        self.listeners: set[object] = set()  # those that are free to take a callback
        self.busy_until = 0.0  # how long new calls wait for one that was interrupted
        self.interrupted: dict[object, object] = {}  # the lanes of such calls, by their methods
        self._proxies: dict[int, Entry] = {}  # by their objects' addresses
        self._dropped: collections.deque[Entry] = collections.deque()

    def adopt(self, caller: Caller, number: int, address: int, *description: str) -> Proxy:
        """The proxy for an object that the worker has entered in its table.

        A proxy keeps its object alive, so while there is one, no other object has that address.
        """
        entry = self._proxies.get(address)
        if entry is not None and (known := entry()) is not None:
            self.worker.post(messages.Forget(number))
            entry = Entry(known)
            entry.key, entry.number = 0, number
            self._dropped.append(entry)
            return known  # type: ignore[no-any-return]
        made = proxy.make(Link(caller, self, number), *description)
        self.worker.ledger.entry(made, number)
        entry = Entry(made, self._dropped.append)
        entry.key, entry.number = address, number
        self._proxies[address] = entry
        return made

    def await_interrupted(self, method: object, control: Control) -> None:
        """Native objects seldom survive two calls at once, which their caller never asked for."""
        while self.interrupted.get(method) in self.worker.turns.abandoned:
            control.check()
            sync.sleep(0.002)
        self.interrupted.pop(method, None)

    def take_dropped(self) -> list[int]:
        """The ledger frees these objects soon in any case. A call names them so that they have
        gone before it begins, as they would have in one process."""
        numbers = []
        while self._dropped:
            try:
                entry = self._dropped.popleft()
            except IndexError:
                break
            numbers.append(entry.number)
            if self._proxies.get(entry.key) is entry:
                self._proxies.pop(entry.key, None)
        return numbers


class Link:
    """To an object by its number in one worker, or to a module's member by its name in any."""

    __slots__ = ("caller", "home", "key", "members", "perform")

    def __init__(self, caller: Caller, home: Home | None, key: int | tuple[str, ...]) -> None:
        self.caller, self.home, self.key = caller, home, key
        self.perform = caller.perform
        self.members: dict[str, Proxy] = {}

    def check(self) -> None:
        check_open(self.caller.pool)
        if self.home is not None and self.home.worker.death is not None:
            raise self._stale()

    def reference(self, pool: Pool, home: Home) -> tuple[str, object]:
        if pool is not self.caller.pool:
            raise UnsupportedError(
                "This proxy belongs to another WorkerPool, and its object can't leave that pool's "
                "worker. Import both modules in the same pool, or pass plain data."
            )
        if self.home is None:
            return "name", self.key
        if self.home is not home:
            raise self._stale()
        return "object", self.key

    def _stale(self) -> StaleHandleError:
        assert self.home is not None
        death = self.home.worker.death
        gone = f"has ended: {death.reason}" if death else "was replaced, or is the parent process's"
        return StaleHandleError(
            f"This object was in a worker (pid {self.home.worker.pid}) that {gone}. The module "
            "still works, so make the object again."
        )


def link_of(value: Proxy) -> Link:
    return proxy.link_of(value)  # type: ignore[return-value]


def check_open(pool: Pool) -> None:
    forks.notice()
    if pool.closed:
        raise ClosedError("The WorkerPool that imported this module has been closed.") from None
