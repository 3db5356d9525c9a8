"""The host's end of a lane: a channel, a page and a thread in the worker, for one call at once."""

from __future__ import annotations

import errno
from time import perf_counter as clock
from typing import Any

from safeort._base import sync
from safeort._base.control import Control
from safeort._system import processes
from safeort._system.descriptors import Descriptor
from safeort._workers.host.call_info import CallInfo, LaneStatus
from safeort._workers.host.process import Process
from safeort._workers.protocol import codec, messages, page, spinning
from safeort._workers.protocol.page import ASKED, AWAKE, QUICK, REPLIED, STOPPABLE, UNUSUAL, WHICH
from safeort._workers.protocol.spinning import HOST_SPIN

NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_LONGEST_WAIT = 0.1  # a signal that lands on another thread doesn't end this thread's wait


class Lane(LaneStatus):
    def __init__(self, process: Process) -> None:
        self.process = process
        self.channel = processes.Channel(process.child)
        self.held: object = None  # memory that the worker may use while it is at work on the call
        self.pin: object = None  # of the call that has the lane
        self.prepared: dict[int, Any] = {}  # each model's latest call, if it can be repeated
        self._backoff = spinning.Backoff()
        # Only the message may hold the worker's files. Were they closed on the caller's thread,
        # an interrupt could land in their finalizers, and be lost along with them.
        process.post(self._open())

    def _open(self) -> messages.Open:
        memory = token = None  # without a page, tensors go through the channel
        try:
            memory, token = processes.create_memory(page.SIZE)
        except (OSError, MemoryError) as error:
            sync.pass_on_interrupt(error)
            if getattr(error, "errno", None) in NO_DESCRIPTORS:
                raise
        super().__init__(memory)
        theirs, self.channel.token = self.channel.token, None
        return messages.Open(self.number, theirs, token)

    def repeat(self, key: int, info: CallInfo, control: Control | None) -> bytes:
        """Have a prepared call made again. Returns its reply, which is empty if it needs none."""
        words = self.words
        words[WHICH], words[STOPPABLE] = key, control is not None and not control.plain
        self.info = info
        words[ASKED] = self.tag = tag = self.tag + 1
        if words[AWAKE]:
            until = clock() + HOST_SPIN
            while words[REPLIED] != tag:
                if not words[AWAKE] or clock() > until:
                    break
            else:
                if not words[UNUSUAL]:
                    return b""
        self.send(codec.PREFIX.pack(tag, 0), [], control)
        if words[QUICK] and words[REPLIED] != tag and self._backoff.allows():
            until = clock() + HOST_SPIN
            while words[REPLIED] != tag and clock() < until:
                pass
            self._backoff.learn(words[REPLIED] == tag)
        reply = self.receive(control)
        if words[REPLIED] != tag or bool(reply) != words[UNUSUAL]:
            raise codec.GarbageError("a reply to no request")
        return reply

    def exchange(self, info: CallInfo, message: object, control: Control | None) -> bytes:
        """Send a request, and return its reply. The caller clears `info` when it has finished."""
        tag = self.tag + 1
        frame, files = codec.encode(tag, message)
        if control is not None:
            control.check()  # before the worker is involved, and might have to be ended
        self.info, self.tag = info, tag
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
                wait = (
                    _LONGEST_WAIT
                    if control is None
                    else sync.remaining(control.deadline, sync.SLICE)
                )
                try:
                    if data := self.channel.receive(size, wait):
                        return data
                except (EOFError, OSError) as error:
                    raise self._loss(error, control) from None
                self._check(control)

        return bytes(codec.read_frame(read, self.tag)[1])

    def _check(self, control: Control | None) -> None:
        assert self.info is not None
        self.process.check(self.info.owner, control, self.number)

    def _loss(self, error: Exception, control: Control | None) -> BaseException:
        """The error for a channel that has closed. The worker is given a moment to finish dying."""
        sync.pass_on_interrupt(error)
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
