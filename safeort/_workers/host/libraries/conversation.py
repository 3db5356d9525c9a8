"""One call into a library, with the callbacks that it makes and the calls that those make.

They all take turns on one lane. So a callback runs on the thread that made the call, and its own
calls run on the library's thread that is waiting for it, as they would in one process. A thread
that the library started has no lane, and borrows one from a *listener*.
"""

from __future__ import annotations

import marshal
from typing import Any

from safeort._base import forks, sync
from safeort._base.control import Control
from safeort._model.files.sources import working_folder
from safeort._workers.host import abandoned, turns
from safeort._workers.host.call_info import CallInfo
from safeort._workers.host.lane import Lane
from safeort._workers.host.libraries import values
from safeort._workers.host.libraries.home import Caller, Home, link_of
from safeort._workers.host.pool import Pool
from safeort._workers.host.request import Request
from safeort._workers.protocol import messages, replies
from safeort._workers.protocol.codec import GarbageError
from safeort.errors import SafeOrtError

Outcome = list[Any]  # "returned" or "member" and a value, or "raised", an error and its traceback

# By thread and pool, the conversation whose callback the thread is running.
in_callback: dict[tuple[int, Pool], Conversation] = {}
forks.after_fork(in_callback.clear)


class Conversation:
    """The lane keeps its `info` throughout, so that it is abandoned if the caller leaves."""

    def __init__(self, lane: Lane, home: Home, caller: Caller, control: Control) -> None:
        self.home, self.control = home, control
        self._lane, self._caller = lane, caller
        self._info = CallInfo(caller.owner, "run")
        self.broken: BaseException | None = None  # why a request was left unanswered

    def call(self, caller: Caller, control: Control, operation: str, given: Any) -> Outcome:
        arguments, keywords = given
        payload: object
        if replies.SCALARS.issuperset(map(type, (*arguments[1:], *keywords.values()))):
            request = Request(self._lane, self._info, control)
            payload = (
                link_of(arguments[0]).reference(caller.pool, self.home),
                arguments[1:],
                keywords,
            )
        else:
            request, payload = self._encode(caller, control, given)
        body = messages.Operate(operation, payload, self.home.take_dropped(), working_folder())
        return self._serve(self._send(request, caller, control, body), caller, control)

    def _serve(self, outcome: Outcome, caller: Caller, control: Control) -> Outcome:
        """Run the callbacks that come before the call's own outcome."""
        while outcome[0] == "callback":
            try:
                request, payload = self._encode(caller, control, self._call_back(*outcome[1:]))
            except SafeOrtError as error:  # its result can't be sent
                request, payload = self._encode(caller, control, (True, error))
            outcome = self._send(request, caller, control, messages.Resume(payload))
        return outcome

    def _call_back(self, function: Any, given: Any) -> tuple[bool, object]:
        key = sync.get_ident(), self._caller.pool
        try:
            in_callback[key] = self
            return False, function(*given[0], **given[1])
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and sync.on_main_thread():
                self.broken = error
                raise
            return True, error
        finally:
            in_callback.pop(key, None)

    def _encode(self, caller: Caller, control: Control, value: object) -> tuple[Request, bytes]:
        request = Request(self._lane, self._info, control)
        pickler = values.Pickler(request, caller, self.home)
        payload = pickler.dumps(value)
        if pickler.functions:
            self.home.functions.update(pickler.functions)
            self.home.worker.stateful.update(pickler.functions)
            _ensure_listener(self.home, caller)
        return request, payload

    def _send(
        self, request: Request, caller: Caller, control: Control, body: messages.Body
    ) -> Outcome:
        if self.broken is not None:  # and a callback has caught that
            raise self.broken
        try:
            data = None
            if type(body) is messages.Operate and self._lane.info is None:  # and not a callback's
                fields: Any = tuple(body)
                data = request.exchange_note(marshal.dumps(fields))
            return self._read(request, caller, request.exchange(body) if data is None else data)
        except GarbageError as garbage:
            self.broken = self.home.worker.distrust(garbage, self._lane, caller.owner)
            raise self.broken from None
        except BaseException as error:
            self.broken = error
            self.control.timeout, self.control.reason = control.timeout, control.reason
            raise

    def _read(self, request: Request, caller: Caller, data: bytes) -> Outcome:
        if not data.startswith(b"["):
            return ["returned", replies.parse_scalar(data)]
        home, done = self.home, replies.parse(data)
        match done.values:
            case [_, "callback", [_, int(number)], _] if number in home.functions:
                caller = home.functions[number][1]  # whose timeout its arguments get
        reader = values.Reader(self._lane.page, request.fetch(done.large), caller, home)
        results = reader.read(done.values, None)
        request.keep_results()
        match results[1:]:
            case ["returned" | "member", _] | ["raised", BaseException(), str()]:
                pass
            case ["callback", _, (tuple(), dict())]:
                pass
            case _:
                raise GarbageError("a malformed outcome")
        for number in results[0] if type(results[0]) is list else ():
            home.functions.pop(number, None)
            home.worker.stateful.discard(number)
        return results[1:]

    def listen(self, listener: object) -> None:
        """Run the callbacks of the library's own threads, until this listener isn't needed."""
        home, caller, control = self.home, self._caller, self.control
        while True:
            request = Request(self._lane, self._info, control)
            outcome = self._send(request, caller, control, messages.Listen())
            home.listeners.discard(listener)
            if outcome[0] == "callback":
                _ensure_listener(home, caller)  # since this callback may wait for another
                self._serve(outcome, caller, control)
            elif home.listeners or not home.functions:
                return
            if not home.worker.turns.calls:
                home.errors.clear()
            home.listeners.add(listener)


def _ensure_listener(home: Home, caller: Caller) -> None:
    """Functions are entered before this looks for a listener, and a listener leaves the set before
    it looks for functions."""
    if home.listeners:
        return
    listener = object()
    try:
        home.listeners.add(listener)
        sync.start_thread("callbacks", _listen, home, caller, listener)
    except BaseException:
        home.listeners.discard(listener)
        raise


def _listen(home: Home, caller: Caller, listener: object) -> None:
    """Its lane takes no turn, since a call that has one may be waiting for the callback."""
    control = Control()
    try:
        lane = Lane(home.worker)
    except OSError:
        home.worker.end()  # or else a callback would wait for ever
        return
    try:
        Conversation(lane, home, caller, control).listen(listener)
    except Exception:
        home.listeners.discard(listener)
        if home.worker.death is None:  # a callback's own call was late
            abandoned.give_up(lane, turns.LIBRARY, control)
            _ensure_listener(home, caller)
            return
        home.functions.clear()
    lane.channel.hang_up()
    lane.channel.close()
