"""The host's side on Windows: it examines a worker from outside, while the worker waits."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import contextlib
import ctypes
import itertools
import os

from safeort._base import sync
from safeort._crash import dumps
from safeort._crash.frames import Evidence, summarise, without_handlers
from safeort._crash.windows_debugging import Debuggee
from safeort._crash.windows_handlers import Config, Mailbox
from safeort._system.descriptors import Descriptor

_PATIENCE = 5  # seconds that the caller waits for the debugging library
_ABORTED = 0xC0000409  # the code with which abort() would have ended

_set_event = ctypes.WinDLL("kernel32").SetEvent
_set_event.argtypes = (ctypes.c_void_p,)


class Collector:
    """The evidence of one worker."""

    file: Descriptor | None = None

    def __init__(self, dump_dir: str | None) -> None:
        self._dump_dir = os.path.abspath(dump_dir) if dump_dir else None
        self._found, self._finished = Evidence(), sync.Latch()
        self._mailbox: Mailbox | None = None
        self._process: Debuggee | None = None
        name = f"safeort-{os.urandom(16).hex()}"
        with contextlib.suppress(OSError):
            self._mailbox = Mailbox(name)
        seconds = 60 if dump_dir else 10  # for which a worker that has faulted waits for us
        self.config: Config = {"name": name if self._mailbox else None, "seconds": seconds}

    def attach(self, pid: int) -> None:
        try:
            if self._mailbox:
                self._process = Debuggee(pid)
                sync.start_thread("evidence", self._watch, self._mailbox, self._process)
        except (OSError, RuntimeError):  # the second is a lack of threads
            self.close()

    def after_crash(self, stderr_tail: str) -> Evidence:
        """Call this once the worker has ended. The evidence is empty if it ended with no fault."""
        if (mailbox := self._mailbox) and mailbox.note.obstacle:
            return without_handlers(mailbox.note.obstacle)
        if self._process:
            self._finished.wait(_PATIENCE)
        return self._found

    def while_stuck(self, thread_id: int) -> Evidence:
        """Where the thread that `enter_thread` so named is now; 0 means the main thread."""
        found, finished = [Evidence()], sync.Latch()

        def look(process: Debuggee, thread_id: int) -> None:
            with contextlib.suppress(OSError):
                found.append(summarise(process.stack_of_thread(thread_id)))
            finished.set()

        mailbox, process = self._mailbox, self._process
        if mailbox and process:
            with contextlib.suppress(RuntimeError):
                sync.start_thread("evidence", look, process, thread_id or mailbox.note.main_thread)
                finished.wait(_PATIENCE)
        return found[-1]

    def close(self) -> None:
        """The handles close with their last user, which may be one of our threads."""
        mailbox, self._mailbox, self._process = self._mailbox, None, None
        if mailbox:
            _set_event(mailbox.examined)

    def _watch(self, mailbox: Mailbox, process: Debuggee) -> None:
        with contextlib.suppress(OSError):
            handles = [mailbox.examined, process.handle, mailbox.faulted]
            if _winapi.WaitForMultipleObjects(handles, False, _winapi.INFINITE) == 2:
                self._examine(process, mailbox.note.faulting_thread, mailbox.note.exception)
        _set_event(mailbox.examined)
        self._finished.set()

    def _examine(self, process: Debuggee, thread_id: int, exception: int) -> None:
        with contextlib.suppress(OSError):
            if exception:
                frames = process.stack_of_exception(thread_id, exception)
            else:  # the thread is waiting for us, in a handler that the C runtime called
                stack = process.stack_of_thread(thread_id)
                frames = [*itertools.dropwhile(lambda f: f.module.lower() != "ucrtbase.dll", stack)]
            self._found = summarise(frames)
        if self._dump_dir:
            with contextlib.suppress(OSError, ValueError):  # the second is an impossible path
                path = dumps.save(self._dump_dir, lambda f: process.dump(f, thread_id, exception))
                self._found = self._found._replace(minidump=path)
        if not exception:  # after a plain raise(SIGABRT), it would carry on
            _winapi.TerminateProcess(process.handle, _ABORTED)
