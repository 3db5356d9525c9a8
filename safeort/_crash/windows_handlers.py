"""The worker's side on Windows: handlers that tell the host of a fault, and wait while it looks."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _thread
import contextlib
import ctypes
import faulthandler
import functools
import mmap
import signal
from collections.abc import Callable
from ctypes import c_void_p
from typing import TypedDict

from safeort._base import sync
from safeort._crash.machine_code import (
    Argument,
    Call,
    Read,
    Routines,
    Value,
    Write,
    address_of,
)
from safeort._system import native

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)  # private, as are prototypes set on it
_kernel32.CreateEventW.restype = _kernel32.CreateMutexW.restype = c_void_p
_FOR_EVER = 0xFFFFFFFF
_installing = sync.Lock()


class Note(ctypes.Structure):
    """What a worker tells its host."""

    _fields_ = (
        ("exception", ctypes.c_uint64),  # the address of its EXCEPTION_POINTERS; 0 for an abort
        ("faulting_thread", ctypes.c_uint32),
        ("padding", ctypes.c_uint32),  # the routines write whole words
        ("main_thread", ctypes.c_uint32),
        ("obstacle", ctypes.c_char * 200),  # why there are no handlers, if there are none
    )


class Mailbox:
    """The objects that host and worker share. Whichever asks first for a name creates them."""

    faulted = examined = 0

    def __init__(self, name: str) -> None:
        self.note = Note.from_buffer(mmap.mmap(-1, ctypes.sizeof(Note), tagname=name))
        self.faulted = _kernel32.CreateEventW(None, True, False, f"{name}-faulted")
        self.examined = _kernel32.CreateEventW(None, True, False, f"{name}-examined")
        if not (self.faulted and self.examined):
            raise ctypes.WinError(ctypes.get_last_error())

    def __del__(
        self,
        close: Callable[[c_void_p], object] = _kernel32.CloseHandle,
        handle: type[c_void_p] = c_void_p,
    ) -> None:
        for event in filter(None, (self.faulted, self.examined)):
            close(handle(event))


class Config(TypedDict):
    name: str | None  # of the `Mailbox` to the host, if there is one
    seconds: int


def install(config: Config) -> None:
    """Call this first on the main thread. Later, any thread can take the faults back with it."""
    faulthandler.enable(2)
    with _installing, contextlib.suppress(OSError):
        if config["name"] and (handlers := _handlers(config["name"], config["seconds"])):
            handlers.install()
    enter_thread()


def enter_thread() -> int:
    """Keep some of this thread's stack for its handlers, for when the rest has overflowed.
    Returns what `Collector.while_stuck` calls the thread."""
    _kernel32.SetThreadStackGuarantee(ctypes.byref(ctypes.c_ulong(1 << 16)))
    return _thread.get_native_id()


def _call(name: str, *arguments: Value, result: int = 0) -> Call:
    return Call(address_of(_kernel32[name]), arguments, result)


class _Handlers:
    def __init__(self, mailbox: Mailbox, seconds: int) -> None:
        code, note = Routines(), ctypes.addressof(mailbox.note)
        self._print_python_stack = code.data(bytes(8))
        # Taken and never released, so that the first thread to fault is the one that is reported.
        first = _kernel32.CreateMutexW(None, False, None) or 0
        lock = _call("WaitForSingleObject", first, _FOR_EVER)
        sign = _call("GetCurrentThreadId", result=note + Note.faulting_thread.offset)
        wait = _call("SignalObjectAndWait", mailbox.faulted, mailbox.examined, seconds * 1000, 0)
        # 1 is EXCEPTION_EXECUTE_HANDLER, which ends the process with the exception's code.
        self._on_exception = code.add(lock, sign, Write(note, Argument(0)), wait, then=1)
        print_python_stack = Call(Read(self._print_python_stack), (Argument(0),))
        self._on_abort = code.add(lock, sign, print_python_stack, then=wait)
        code.seal()

    def install(self) -> None:
        handle = ctypes.CDLL("ucrtbase").signal
        handle.argtypes, handle.restype = (ctypes.c_int, c_void_p), c_void_p
        # faulthandler ends by raising the signal again, under the action that it found.
        faulthandler.disable()
        handle(signal.SIGABRT, signal.SIG_IGN.value)
        faulthandler.enable(2)
        theirs = handle(signal.SIGABRT, self._on_abort)
        c_void_p.from_address(self._print_python_stack).value = theirs
        # It prints exceptions as they are raised. As signals, they would end with exit code 3.
        for number in (signal.SIGSEGV, signal.SIGILL, signal.SIGFPE):
            handle(number, signal.SIG_DFL.value)
        _kernel32.SetUnhandledExceptionFilter(c_void_p(self._on_exception))


@functools.cache
def _handlers(name: str, seconds: int) -> _Handlers | None:
    mailbox = Mailbox(name)
    native.leak(mailbox)
    mailbox.note.main_thread = _thread.get_native_id()
    try:
        return _Handlers(mailbox, seconds)
    except OSError as error:
        mailbox.note.obstacle = str(error).encode()[: Note.obstacle.size]
        return None
