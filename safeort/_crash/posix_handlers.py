"""The worker's side on Linux and macOS: signal handlers that write their thread's stack to a file.

Each section of the file is a heading, and then the C library's own lines, one for each frame.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import _thread
import contextlib
import ctypes
import faulthandler
import functools
import mmap
import operator
import os
import signal
import struct
from collections.abc import Callable

from safeort._crash.frames import MAX_FRAMES
from safeort._crash.machine_code import (
    Argument,
    Call,
    Previous,
    Read,
    Routines,
    Value,
    Write,
    address_of,
    architecture,
)
from safeort._system import native

WHERE = signal.SIGURG  # asks a thread for its stack; a worker with no handler yet ignores it
RELAY = signal.SIGWINCH  # asks for WHERE to go to the pthread that the file's first word names
CRASH, CALLER, STUCK, END = b"\n#crash\n", b"\n#caller\n", b"\n#stuck\n", b"\n#end\n"
OBSTACLE = b"\n#obstacle\n"  # then a line that says why there are no handlers

_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_MAC = sys.platform == "darwin"
_STACK_SIZE = 1 << 18
_thread_state = _thread._local()


def install(config: dict[str, int | None]) -> None:
    """Call this first on the main thread. Later, any thread can take the signals back with it."""
    faulthandler.enable(2)
    with contextlib.suppress(OSError):
        if config["file"] is not None:
            for number, action in _actions(config["file"]).items():
                native.libc_function("sigaction")(number, ctypes.c_void_p(action), None)
    enter_thread()


def enter_thread() -> int:
    """Give this thread's handlers a stack of their own, for when its real one has overflowed.
    Returns what `Collector.while_stuck` calls the thread."""
    if not hasattr(_thread_state, "stack"):
        with contextlib.suppress(OSError):
            _thread_state.stack = _SpareStack()
    return _thread.get_ident() if _MAC else _thread.get_native_id()


class _SpareStack:
    _withdraw: Callable[[], object] = int  # does nothing, if __init__ fails

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _STACK_SIZE, mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        on, off = ((_STACK_SIZE, 0), (_STACK_SIZE, 4)) if _MAC else ((0, _STACK_SIZE), (2, 0))
        use = native.libc_function("sigaltstack")
        use(struct.pack("PNN", start, *on), None)
        self._withdraw = functools.partial(use, struct.pack("PNN", 0, *off), None)

    __del__ = property(operator.attrgetter("_withdraw"))


@functools.cache
def _actions(file: int) -> dict[int, int]:
    """The address of a `struct sigaction` for each signal."""
    os.set_inheritable(file, False)
    try:
        return _assemble(_Handlers(file))
    except OSError as error:
        os.write(file, OBSTACLE + f"{error}\n".encode())
        return {}


def _assemble(handlers: _Handlers) -> dict[int, int]:
    actions = {int(number): handlers.for_fault(number) for number in (*_FAULTS, signal.SIGTRAP)}
    actions[WHERE] = handlers.for_question()
    if _MAC:
        actions[RELAY] = handlers.for_relay()
    handlers.code.seal()
    return actions


@functools.cache
def _function(name: str) -> int:
    if (function := native.libc_function(name)) is None:
        raise OSError(f"the C library has no {name}()")
    return address_of(function)


def _call(name: str, *arguments: Value) -> Call:
    return Call(_function(name), arguments)


class _Handlers:
    def __init__(self, file: int) -> None:
        self.code, self._file = Routines(), file
        _function("backtrace")
        native.libc_function("backtrace")(ctypes.create_string_buffer(8), 1)  # loads the unwinder
        # Taken and never released, so that the first thread to fault is the one that is reported.
        self._first, kind = self.code.data(bytes(64)), ctypes.create_string_buffer(16)
        native.libc_function("pthread_mutexattr_init")(kind)
        native.libc_function("pthread_mutexattr_settype")(kind, 2 if _MAC else 1)  # recursive
        native.libc_function("pthread_mutex_init")(ctypes.c_void_p(self._first), kind)
        # `lfind` calls this for each entry of a table of routines, until one of them returns 0.
        self._dispatch = self.code.add(then=Call(Read(Argument(1))))
        # A return address may lie in the next function, after a call to one that never returns.
        self._step_back = self.code.add(Write(Argument(1), Previous(Read(Argument(1)))), then=1)

    def for_fault(self, number: int) -> int:
        """Write the stack, then pass the signal to faulthandler, and so to its default action.

        A walk of a damaged stack can fault, and naming frames can wait for the loader's lock. Each
        stage therefore first makes a new fault, or the alarm, lead on to the next stage.
        """
        code, frames, context = self.code, self._buffer(), self.code.data(bytes(8))
        before = code.data(bytes(256))
        native.libc_function("sigaction")(number, None, ctypes.c_void_p(before))
        lock = _call("pthread_mutex_lock", self._first)
        mask = code.data(struct.pack("Q", 1 << number - 1) + bytes(120))
        unblock = _call("pthread_sigmask", signal.SIG_UNBLOCK, mask, 0)
        send = _call("raise", number)
        die = code.add(_call("sigaction", number, self._action(0), 0), unblock, send)
        pass_on = code.add(
            *self._on(code.add(lock, Call(die)), signal.SIGSEGV, signal.SIGBUS),
            *self._on(die, signal.SIGALRM),
            _call("alarm", 2),
            _call("sigaction", number, before, 0),
            unblock,
            send,
            Call(die),
        )
        program_counter, caller = _registers(Read(context))
        report = code.add(
            lock,
            *self._on(code.add(lock, Call(pass_on)), signal.SIGSEGV, signal.SIGBUS),
            *self._print_stack(CRASH, frames, program_counter),
            # No unwinder gets past a call to a bad address, but the return address is still there.
            Write(frames, Previous(caller)),
            self._say(CALLER),
            _call("backtrace_symbols_fd", frames, 1, self._file),
            Call(pass_on),
        )
        handler = code.add(
            lock,
            Write(context, Argument(2)),
            *self._on(pass_on, signal.SIGALRM),
            _call("alarm", 2),
            *self._on(report, signal.SIGSEGV, signal.SIGBUS),
            then=self._walk(frames, report),
        )
        return self._action(handler)

    def for_question(self) -> int:
        """Write the stack and carry on."""
        frames, context = self._buffer(), self.code.data(bytes(8))
        program_counter, _ = _registers(Read(context))
        report = self.code.add(*self._print_stack(STUCK, frames, program_counter), self._say(END))
        clear = _call("memset", frames, 0, 8 * (MAX_FRAMES + 2))
        handler = self.code.add(Write(context, Argument(2)), clear, then=self._walk(frames, report))
        return self._action(handler)

    def for_relay(self) -> int:
        """Only Linux lets another process signal a chosen thread."""
        thread = self.code.data(bytes(8))
        ask = _call("pthread_kill", Read(thread), WHERE)
        return self._action(self.code.add(_call("pread", self._file, thread, 8, 0), ask))

    def _buffer(self) -> int:
        return self.code.data(bytes(8 * (MAX_FRAMES + 2)))

    def _walk(self, frames: int, then: int) -> Call:
        """Fill `frames` and run `then`, with no frame of ours on the stack during the walk."""
        walk = self.code.add(then=_call("backtrace", frames, MAX_FRAMES + 2))
        table, length = (self.code.data(struct.pack("PP", *x)) for x in ((walk, then), (2, 0)))
        return _call("lfind", 0, table, length, 8, self._dispatch)

    def _print_stack(self, heading: bytes, frames: int, innermost: Value) -> list[Call | Write]:
        # The walk begins with `lfind` and the system's signal frame. On Linux the interrupted
        # instruction comes next; macOS, which follows frame pointers, leaves it out.
        first = frames + (8 if _MAC else 16)
        names = _call("backtrace_symbols_fd", first, MAX_FRAMES, self._file)
        count = self.code.data(struct.pack("N", MAX_FRAMES))
        into_calls = _call("lfind", 0, first, count, 8, self._step_back)
        return [into_calls, Write(first, innermost), self._say(heading), names]

    def _say(self, text: bytes) -> Call:
        return _call("write", self._file, self.code.data(text), len(text))

    def _on(self, handler: int, *numbers: int) -> list[Call]:
        action = self._action(handler)
        return [_call("sigaction", number, action, 0) for number in numbers]

    def _action(self, handler: int) -> int:
        """With SA_SIGINFO, SA_ONSTACK, SA_RESTART and SA_NODEFER; 0 is the default action."""
        layout, flags = ("P4xi", 0x53) if _MAC else ("P128xi12x", 0x58000004)
        return self.code.data(struct.pack(layout, handler, flags if handler else 0))


def _registers(context: Value) -> tuple[Value, Value]:
    """From a `ucontext_t`: the program counter, and where a function just called would return."""
    state = Read(context, 48) if _MAC else context
    if architecture() == "x64":  # the return address is on top of the stack
        return Read(state, 144 if _MAC else 168), Read(Read(state, 72 if _MAC else 160))
    return Read(state, 272 if _MAC else 440), Read(state, 256 if _MAC else 424)
