"""A module that is imported in a pool: which worker its calls go to, and what their callers get."""

from __future__ import annotations

import weakref
from typing import Any

from safeort._base import sync
from safeort._base.control import Control
from safeort._workers import launch
from safeort._workers.host import abandoned, turns
from safeort._workers.host.call_info import Owner
from safeort._workers.host.lane import Lane
from safeort._workers.host.libraries.conversation import Conversation, Outcome, in_callback
from safeort._workers.host.libraries.home import Home, check_open, link_of
from safeort._workers.host.libraries.proxy import Proxy
from safeort._workers.host.pool import Pool
from safeort._workers.host.request import await_start
from safeort.errors import DeadlineError, SafeOrtError, WorkerCrashedError

_LEAST_FOR_IMPORT = 10.0  # a timeout that suits calls is often too short for loading the library
_AFTER_INTERRUPT = 1.5  # so long, new calls wait for one that Ctrl-C has left running
_imported: weakref.WeakKeyDictionary[Pool, dict[str, None]] = weakref.WeakKeyDictionary()


class WorkerTraceback(Exception):  # noqa: N818 - it is never raised
    """The cause of a library's exception, which shows where in the worker that was raised."""


class Library:
    def __init__(self, pool: Pool, name: str, timeout: float | None) -> None:
        self.pool = pool
        self.owner = Owner(name, context=lambda: {"library": name}, shared=True)
        self.named: dict[tuple[str, ...], weakref.ref[Proxy]] = {}
        self._name, self._timeout = name, timeout
        self._path = launch.search_path()

    def load(self) -> object:
        """A new worker also imports the submodules that had become this module's attributes."""
        known = _imported.setdefault(self.pool, {})
        below = [name for name in list(known) if name.startswith(f"{self._name}.")]
        module = self.perform("import", (self._name, below, self._path), {})
        known[self._name] = None
        return module

    def perform(self, operation: str, arguments: tuple[Any, ...], keywords: Any) -> Any:
        """`arguments` begin with the proxy that is operated on."""
        try:
            while not (outcome := self._attempt(operation, (arguments, keywords))):
                pass
        except SafeOrtError:
            check_open(self.pool)
            raise
        if outcome[0] == "member":
            link_of(arguments[0]).members[arguments[1]] = outcome[1]
        if outcome[0] != "raised":
            return outcome[1]
        if outcome[1].__traceback__ is None:  # or else it is a callback's own
            outcome[1].__cause__ = WorkerTraceback(f"\n{outcome[2].rstrip()}")
        raise outcome.pop(1)

    def _attempt(self, operation: str, given: Any) -> Outcome:
        """Empty if the worker went before anything had been sent to it."""
        timeout, importing = self._timeout, operation == "import"
        if importing:
            check_open(self.pool)
            timeout = timeout and max(timeout, _LEAST_FOR_IMPORT)
        else:
            link_of(given[0][0]).check()
        key = sync.get_ident(), self.pool
        outer = in_callback.get(key)
        if outer is not None and outer.home.worker.death is None:
            try:
                del in_callback[key]
                return outer.call(self, outer.control.branch(timeout), operation, given)
            finally:
                in_callback[key] = outer
        home = self._home()
        if self._name not in home.imported and not importing:
            self.load()
            return []
        outcome = self._call(home, Control(timeout), operation, given)
        if importing and outcome[:1] == ["returned"]:
            home.imported.add(self._name)
        return outcome

    def _home(self) -> Home:
        """All of a pool's libraries share a worker, so that they can use each other's objects."""
        while True:
            for worker in self.pool.workers:
                if isinstance(home := worker.libraries.winner, Home):
                    while worker.turns.abandoned and not sync.passed(home.busy_until):
                        sync.sleep(0.002)
                    if worker.dying:
                        worker.ended.wait(abandoned.COLLECTING)
                    if worker.death is None:
                        return home
            control = Control(what="load")
            worker = self.pool.staff(control, device=self._name)[0]
            await_start(worker, self.owner, control)
            worker.libraries.claim(Home(worker))

    def _call(self, home: Home, control: Control, operation: str, given: Any) -> Outcome:
        worker, lanes = home.worker, list[Lane]()

        def act(lane: Lane, *_: object) -> Outcome:
            if worker not in self.pool.workers:  # it was replaced while this call waited its turn
                return []
            lanes.append(lane)
            conversation = Conversation(lane, home, self, control)
            try:
                outcome = conversation.call(self, control, operation, given)
            finally:
                if conversation.broken is not None:
                    conversation.broken = None  # its traceback leads back to the conversation
                    home.busy_until = sync.deadline_in(_AFTER_INTERRUPT)
                    if operation == "__call__" and link_of(given[0][0]).home is not None:
                        home.interrupted[link_of(given[0][0]).key] = lane
            lane.info = lane.held = None
            worker.served = True
            return outcome

        if home.interrupted and operation == "__call__":
            home.await_interrupted(link_of(given[0][0]).key, control)
        try:
            return worker.call(turns.LIBRARY, self.owner, control, act, keep=True)
        except WorkerCrashedError:
            if lanes or worker.death is None:
                raise
            return []
        except DeadlineError as error:
            if worker.dying and worker.ended.wait(abandoned.COLLECTING) and worker.death:
                error.native_stack = list(worker.death.evidence.native_stack)
            raise
        finally:
            if home.errors and not worker.turns.calls:
                home.errors.clear()
