"""The host's end of a lane: a channel, a page and a thread in the worker, for one call at once."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from safeort._base import sync
from safeort._base.control import Control
from safeort._system import processes
from safeort._system.descriptors import Descriptor
from safeort._workers.host.errand import Errand
from safeort._workers.protocol import codec, messages, page

if TYPE_CHECKING:
    from safeort._workers.host.fastpath import Routine
    from safeort._workers.host.process import Process

_PATIENT = 0.1  # a signal that lands on another thread doesn't end this thread's wait


class Lane:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.number = next(messages.numbers)
        self.channel = processes.Channel(process.child)
        self.tag = 0
        self.errand: Errand | None = None  # for as long as the worker may be at work on it
        self.held: object = None  # memory that the worker may use until then
        self.pin: object = None  # of the call that has the lane
        self.routines: dict[int, Routine] = {}  # by model
        # Only the message may hold the worker's files. Were they closed on the caller's thread,
        # an interrupt could land in their finalizers, and be lost along with them.
        process.post(self._open())

    def _open(self) -> messages.Open:
        self.page: memoryview | None = None
        token = None
        with contextlib.suppress(OSError, MemoryError):  # tensors then go through the channel
            self.page, token = processes.create_memory(page.SIZE)
        self.words = page.words_of(self.page)
        theirs, self.channel.token = self.channel.token, None
        return messages.Open(self.number, theirs, token)

    def exchange(self, errand: Errand, message: object, control: Control | None) -> bytes:
        """Send a request, and return its reply. The caller clears `errand` when it has finished."""
        tag = self.tag + 1
        frame, files = codec.encode(tag, message)
        if control is not None:
            control.check()  # before the worker is involved, and might have to be ended
        self.errand, self.tag = errand, tag
        self.send(frame, files, control)
        return self.receive(control)

    def send(
        self, frame: bytes | memoryview, files: list[Descriptor], control: Control | None
    ) -> None:
        try:
            while (sent := self.channel.send(frame, files)) < len(frame):
                frame = memoryview(frame)[sent:]
                self._check(control)
        except (EOFError, OSError) as error:
            raise self._loss(error, control) from None
        self.words[page.WRITTEN] += 1

    def receive(self, control: Control | None) -> bytes:
        def read(size: int) -> bytes:
            while True:
                wait = _PATIENT if control is None else sync.remaining(control.deadline, sync.SLICE)
                try:
                    if data := self.channel.receive(size, wait):
                        return data
                except (EOFError, OSError) as error:
                    raise self._loss(error, control) from None
                self._check(control)

        return bytes(codec.read_frame(read, self.tag)[1])

    def _check(self, control: Control | None) -> None:
        assert self.errand is not None
        self.process.check(self.errand.owner, control, self.number)

    def _loss(self, error: Exception, control: Control | None) -> BaseException:
        """The error for a channel that has closed. The worker is given a moment to finish dying."""
        if isinstance(error, OSError) and error.errno is None:
            return error  # a DeadlineError is an OSError too, and so may a signal handler's be
        process = self.process
        if isinstance(error, OSError):  # the application has closed our descriptor
            process.end()
        try:
            for _ in range(int(1 / sync.SLICE)):
                process.ended.wait(sync.SLICE)
                self._check(control)
            if not process.dying:
                process.condemn("it closed its channel")
            while True:
                process.ended.wait(sync.SLICE)
                self._check(control)
        except Exception as found:
            return found

    def working(self) -> bool:
        """Whether the worker has begun on the last request, and not finished."""
        words = self.words
        return self.page is None or words[page.TAKEN] == self.tag != words[page.REPLIED]
