"""The worker's end of a lane: a thread that serves one request at a time."""

from __future__ import annotations

import contextlib
import marshal
from collections.abc import Callable, Sequence
from time import perf_counter as clock

from safeort import _crash
from safeort._base import sync
from safeort._base.control import Control
from safeort._base.raw_errors import translate
from safeort._model.settings import Settings
from safeort._model.values import Array, Places
from safeort._runtimes import locality
from safeort._system import native, processes
from safeort._workers.protocol import codec, messages, page, replies, spinning
from safeort._workers.protocol.page import (
    ASKED,
    AWAKE,
    QUICK,
    REPLIED,
    STOPPABLE,
    TAKEN,
    UNUSUAL,
    WHICH,
    WRITTEN,
)
from safeort._workers.protocol.spinning import WORKER_SPIN
from safeort._workers.worker import table
from safeort._workers.worker.prepared import PreparedCall
from safeort.errors import InferenceError, ModelLoadError, SafeOrtError

_SLOW = 0.02  # after a run this long, the next is made in a way that Ctrl-C in the host can cancel

# Serves a request that concerns the whole worker, such as a load. Returns results, or a reply.
Delegate = Callable[[messages.Body, "LaneServer"], list[object] | bytes]


class LaneServer:
    def __init__(self, message: messages.Open, delegate: Delegate, *, low_priority: bool) -> None:
        self._end = processes.WorkerEnd(message.channel)
        self.page = None
        with contextlib.suppress(FileNotFoundError):
            self.page = message.page and processes.attach_memory(message.page, page.SIZE)
        self.words = page.words_of(self.page)
        self._delegate = delegate
        self._calls: dict[int, PreparedCall] = {}  # the latest of each companion, or else model
        self._using: table.LoadedModel | None = None  # so that it isn't closed under a call
        self._control: Control | None = None
        self._cancelled = False
        self._large: list[Array] = []  # the last reply's, until there is room for them
        self._made: list[int] = []  # and the values that it left on a device
        self._made_for = 0  # that request's tag
        self._named: object = None
        self._resumed: list[messages.Resume] = []
        self._frames_read = self._frames_sent = 0
        self._repeated = 0  # the tag of the last repeat
        self._reply = b""  # and its reply, if it needs one
        self._slow = True
        self._backoff = spinning.Backoff()
        self._may_spin = native.usable_cores() > 1 and not low_priority
        self._may_watch = spinning.orders_memory()

    def serve(self) -> None:
        """Until the host hangs up or has abandoned the lane, which raises EOFError."""
        words = self.words
        words[page.PYTHON_THREAD], words[page.THREAD] = sync.get_ident(), _crash.enter_thread()
        while True:
            tag, data = self._read()
            if data:
                words[TAKEN] = tag
                self._reply = self._answer(tag, data)
                self._using = self._control = None
            else:
                self._repeat()
            self._send()
            if not data:
                self._linger(self._frames_read)
            self._using = self._control = None
            del data

    def call_back(self, reply: bytes) -> messages.Resume:
        """Send a callback in place of a reply, and serve the requests that it makes until its own
        outcome comes. The thread that has the lane need not be the lane's own."""
        self._reply, words = reply, self.words
        if self._frames_read == self._frames_sent:  # a note was taken with no ring, so ask for one
            words[AWAKE] = False
            self._read()
        words[UNUSUAL] = True
        while not self._resumed:
            self._send()
            words[TAKEN], data = self._read()
            self._reply = self._answer(words[TAKEN], data)
        return self._resumed.pop()

    def _read(self) -> tuple[int, bytes | bytearray]:
        frame = codec.read_frame(self._end.read, None)
        if self.words[page.ABANDONED]:
            raise EOFError
        self._frames_read += 1
        return frame

    def _send(self) -> None:
        """Answer the latest request, which after a callback is not the one that began the call."""
        self.words[REPLIED] = tag = self.words[TAKEN]
        reply, self._reply = self._reply, b""
        self._frames_sent += 1
        self._end.write(codec.PREFIX.pack(tag, len(reply)) + reply)

    def offer(self, large: list[Array], made: list[int], named: object = None) -> None:
        """What goes with the next reply: its large tensors, its new entries in the table, and
        whatever else it names, which must last until the host has read it."""
        self._large, self._made, self._made_for, self._named = large, made, self.words[TAKEN], named

    def finish(self) -> None:
        """The values that an abandoned call left on a device are known to nobody."""
        unclaimed = self.words[page.ABANDONED] and self._made_for == self.words[TAKEN]
        for number in self._made if unclaimed else ():
            table.objects.pop(number, None)
        self._using, self._calls = None, {}
        self.words[page.GONE] = 1

    def cancel(self) -> None:
        self._cancelled = True
        if (control := self._control) is not None:
            control.stop("terminate")

    def forget(self, number: int) -> None:
        """An object has left the table. From any thread."""
        self._calls.pop(number, None)
        for call in list(self._calls.values()):
            call.release()

    def _new_control(self, options: Settings | None) -> Control:
        control = self._control = Control()
        control.options = options
        if self._cancelled:  # the cancellation overtook the request
            control.stop("terminate")
        return control

    # Requests that come as messages.

    def _answer(self, tag: int, data: bytes | bytearray) -> bytes:
        body = None
        try:
            body, attachments = codec.decode(data, self._end)
            for number, attachment in attachments.items():
                table.attach(number, attachment)
            if isinstance(body, messages.Run):
                return self._prepare(tag, body)
            if isinstance(body, messages.Room):
                return self._hand_over(body)
            if isinstance(body, messages.Resume):
                self._resumed.append(body)
                return b""
            results = self._perform(body)
            return results if isinstance(results, bytes) else self._write(results, None)[0]
        except Exception as error:
            return _failure(error, loading=isinstance(body, messages.Load | None))

    def _prepare(self, tag: int, message: messages.Run) -> bytes:
        key, call = message.companion or message.model, PreparedCall(message, self.page)
        self._calls.pop(key, None)
        model = self._using = table.objects[message.model]
        values = call.first()
        results = call.run(model.backend, values, self._new_control(call.options))
        reply, trees, views = self._write(results, values.places)
        if call.learn(trees, views):
            self._calls[key], self.words[page.KEPT], self._slow = call, tag, True
        return reply

    def _perform(self, body: messages.Body) -> list[object] | bytes:
        match body:
            case messages.Invoke(model, method, arguments, companion):
                loaded = self._using = table.objects[model]
                control = self._new_control(None)
                control.companion = table.objects[companion] if companion else None
                return [loaded.backend.call(method, arguments, control)]
            case messages.Read(value):
                return [locality.use(table.objects[value].numpy)]
            case messages.Write(value, source):
                locality.use(table.objects[value].update_inplace, table.unpack(source, self.page))
                return []
        return self._delegate(body, self)

    def _write(
        self, results: Sequence[object], places: Places | None
    ) -> tuple[bytes, list[object], list[Array]]:
        """The reply, with its trees and the views of the tensors that it put in the page."""
        writer = replies.Writer(self.page, self._keep)
        self.offer(writer.large, [])
        wanted = places.values() if places else [None] * len(results)
        trees = [
            replies.FILLED if result is place is not None else writer.tree(result)
            for result, place in zip(results, wanted, strict=True)
        ]
        return writer.finish(trees), trees, writer.views

    def _keep(self, value: object) -> list[object] | None:
        if described := table.keep(value):
            self._made.append(described[0])
        return described

    def _hand_over(self, room: messages.Room) -> bytes:
        large, self._large, rest = self._large, [], []
        for array, spot in zip(large, room.spots, strict=True):
            if spot is None:
                rest.append(array.tobytes())
            else:
                table.unpack(spot, self.page)[...] = array
        return b"".join(rest)

    # Requests that come through the page.

    def _repeat(self) -> None:
        """Make the prepared call that has been asked for, unless that has been done."""
        words = self.words
        tag = words[ASKED]
        if tag == self._repeated:
            return
        words[TAKEN] = self._repeated = tag
        began = clock()
        try:
            if (which := words[WHICH]) < 0:
                self._answer_note(-which)
            else:
                call = self._calls[which]
                model = self._using = table.objects[call.model]
                stoppable = words[STOPPABLE] or self._slow
                control = self._new_control(call.options) if stoppable else None
                values = call.fixed or call.current(words)
                results = call.run(model.backend, values, control)
                if not call.deliver(results, values.places):
                    self._reply = self._write(results, values.places)[0]
        except Exception as error:
            self._reply = _failure(error, loading=False)
        took = clock() - began
        words[UNUSUAL] = bool(self._reply)
        words[QUICK], self._slow = self._may_spin and took < WORKER_SPIN, took > _SLOW
        words[REPLIED] = tag

    def _answer_note(self, offset: int) -> None:
        assert self.page is not None
        reply = self._delegate(
            messages.Operate(*marshal.loads(page.read_note(self.page, offset))), self
        )
        assert isinstance(reply, bytes)
        called_back = self.words[TAKEN] != self._repeated
        self._reply = reply if called_back or not page.write_note(self.page, offset, reply) else b""

    def _linger(self, frames_read: int) -> None:
        """Serve quick repeats for as long as they keep coming."""
        words = self.words
        if not words[QUICK] or words[WRITTEN] > frames_read or not self._backoff.allows():
            return
        words[AWAKE] = self._may_watch
        until, paid_off = clock() + WORKER_SPIN, False
        while words[QUICK] and words[WRITTEN] <= frames_read:
            if self._may_watch and words[ASKED] != self._repeated:
                paid_off |= clock() < until  # if it is later, the host had taken this thread's core
                self._repeat()
                if self._frames_read > self._frames_sent:  # it made callbacks, through the channel
                    self._send()
                until = clock() + WORKER_SPIN
            elif clock() > until:
                break
        words[AWAKE] = False
        self._backoff.learn(paid_off or (clock() < until and words[WRITTEN] > frames_read))


def _failure(error: Exception, *, loading: bool) -> bytes:
    if not isinstance(error, SafeOrtError):
        cls = ModelLoadError if loading else InferenceError
        error = translate(cls, f"The worker failed: {error!r}", error)
    return replies.failure(error)
