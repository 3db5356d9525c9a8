"""Stacks and minidumps of another process, from Windows' own debugging library."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import contextlib
import ctypes
import functools
import msvcrt
import os
import struct
from collections.abc import Callable, Iterator
from ctypes import c_uint64, c_void_p
from typing import BinaryIO, NamedTuple

from safeort._base import sync
from safeort._crash.frames import MAX_FRAMES, Frame
from safeort._crash.machine_code import architecture

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)  # private, as are prototypes set on it
_kernel32.OpenThread.restype = c_void_p

_THREAD_ACCESS = 0x004A  # to suspend it, read its registers and ask whose it is
# Read symbols late, show no dialogs, and follow neither the variables nor a library's own record
# of where its symbols are: both may lead to the network.
_SYMBOL_OPTIONS = 0x4 | 0x200 | 0x80000 | 0x1000 | 0x80
_DUMP_KIND = 0x20 | 0x1000  # the threads' stacks, unloaded modules and thread times, but no heap
_SHORT_FUNCTION = 64  # bytes

_one_at_a_time = sync.Lock()  # the library is not thread-safe


class _Layout(NamedTuple):
    """A processor's number, the flags that ask for its registers, and offsets in its CONTEXT."""

    machine: int
    all_registers: int
    flags: int
    pc: int
    sp: int
    fp: int
    size: int


_X64 = _Layout(0x8664, 0x10000B, 0x30, 0xF8, 0x98, 0xA0, 1232)
_ARM64 = _Layout(0xAA64, 0x400007, 0, 0x108, 0x100, 0xF0, 912)
_CPU = _ARM64 if architecture() == "arm64" else _X64


class _Context:
    """A thread's registers."""

    def __init__(self, content: bytes = b"") -> None:
        self._memory = ctypes.create_string_buffer(_CPU.size + 16)
        self._start = ctypes.addressof(self._memory) + 15 & ~15
        self.pointer = c_void_p(self._start)
        ctypes.memmove(self._start, content, len(content))
        ctypes.c_uint32.from_address(self._start + _CPU.flags).value = _CPU.all_registers

    def __getitem__(self, offset: int) -> int:
        return c_uint64.from_address(self._start + offset).value

    def __setitem__(self, offset: int, value: int) -> None:
        c_uint64.from_address(self._start + offset).value = value


@functools.cache
def _dbghelp() -> ctypes.WinDLL:
    library = ctypes.WinDLL("dbghelp", use_last_error=True, winmode=0x800)  # from System32
    library.SymGetModuleBase64.restype = c_uint64
    library.SymFunctionTableAccess64.restype = ctypes.POINTER(ctypes.c_uint32)
    return library


def _check(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())


class Debuggee:
    """The methods raise OSError when the system refuses, or the process has gone."""

    handle = 0

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._known_exports: dict[int, dict[int, int]] = {}
        self.handle = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, pid)
        self._process = c_void_p(self.handle)

    def __del__(self, close: Callable[[int], None] = _winapi.CloseHandle) -> None:
        if self.handle:
            close(self.handle)

    def stack_of_thread(self, thread_id: int) -> list[Frame]:
        with self._symbols(), self._thread(thread_id) as thread:
            _check(_kernel32.SuspendThread(thread) >= 0)
            try:
                context = _Context()
                _check(_kernel32.GetThreadContext(thread, context.pointer))
                return self._walk(thread, context)
            finally:
                _kernel32.ResumeThread(thread)

    def stack_of_exception(self, thread_id: int, pointers: int) -> list[Frame]:
        context = _Context(self._read(self._word(pointers + 8), _CPU.size))
        with self._symbols(), self._thread(thread_id) as thread:
            innermost = self._frame(context[_CPU.pc])
            if innermost.module:
                return self._walk(thread, context)
            # No unwinder gets past a call to a bad address, but the return address is still there.
            if _CPU is _X64:
                context[_CPU.pc] = self._word(context[_CPU.sp])
                context[_CPU.sp] += 8
            else:
                context[_CPU.pc] = context[_CPU.fp + 8]  # the link register
            return [innermost, *self._walk(thread, context)]

    def dump(self, file: BinaryIO, thread_id: int, pointers: int) -> None:
        exception = struct.pack("<IQi", thread_id, pointers, True) if pointers else None
        handle = c_void_p(msvcrt.get_osfhandle(file.fileno()))
        with _one_at_a_time:
            write = _dbghelp().MiniDumpWriteDump
            _check(write(self._process, self._pid, handle, _DUMP_KIND, exception, None, None))

    @contextlib.contextmanager
    def _symbols(self) -> Iterator[None]:
        with _one_at_a_time:
            library = _dbghelp()
            options = library.SymGetOptions()  # they are the whole process's
            library.SymSetOptions(_SYMBOL_OPTIONS)
            try:
                _check(library.SymInitializeW(self._process, os.path.dirname(sys.executable), True))
                yield
            finally:
                self._known_exports.clear()
                library.SymCleanup(self._process)
                library.SymSetOptions(options)

    @contextlib.contextmanager
    def _thread(self, thread_id: int) -> Iterator[c_void_p]:
        _check(handle := _kernel32.OpenThread(_THREAD_ACCESS, False, thread_id))
        try:
            if _kernel32.GetProcessIdOfThread(c_void_p(handle)) != self._pid:
                raise ProcessLookupError("That thread is another process's")
            yield c_void_p(handle)
        finally:
            _winapi.CloseHandle(handle)

    def _walk(self, thread: c_void_p, context: _Context) -> list[Frame]:
        library, frames = _dbghelp(), list[Frame]()
        # STACKFRAME64, which begins with pairs of an address and its kind.
        state = (c_uint64 * 64)()
        for index, register in ((0, _CPU.pc), (4, _CPU.fp), (6, _CPU.sp)):
            state[index], state[index + 1] = context[register], 3 << 32  # AddrModeFlat
        helpers = None, library.SymFunctionTableAccess64, library.SymGetModuleBase64, None
        while len(frames) < MAX_FRAMES:
            stepped = library.StackWalk64(
                _CPU.machine, self._process, thread, state, context.pointer, *helpers
            )
            if not (stepped and state[0]):
                break
            # A return address may lie in the next function, after a call to one that never returns.
            frames.append(self._frame(state[0] - bool(frames)))
        return frames

    def _frame(self, address: int) -> Frame:
        base = _dbghelp().SymGetModuleBase64(self._process, c_uint64(address))
        name = ctypes.create_unicode_buffer(260)
        if not (base and _kernel32.K32GetModuleBaseNameW(self._process, c_void_p(base), name, 260)):
            return Frame("", "", address)
        function, start = self._function(address, base)
        return Frame(name.value, function, address - start)

    def _function(self, address: int, base: int) -> tuple[str, int]:
        """Its name and start, if the library exports it; otherwise no name, and `base`."""
        entry = _dbghelp().SymFunctionTableAccess64(self._process, c_uint64(address))
        with contextlib.suppress(OSError):
            exports, offset = self._exports(base), address - base
            # A function that uses no stack has no entry in the unwind table, and is short.
            for start in [entry[0]] if entry else range(offset, offset - _SHORT_FUNCTION, -1):
                if start in exports:
                    name = self._read(base + exports[start], 200).partition(b"\0")[0]
                    return name.decode(errors="replace"), base + start
        return "", base

    def _read_exports(self, base: int) -> dict[int, int]:
        """Where each exported function's name is, by where it starts. Both count from `base`."""

        def array(kind: str, offset: int, count: int) -> tuple[int, ...]:
            layout = struct.Struct(f"<{min(count, 1 << 16)}{kind}")
            return layout.unpack(self._read(base + offset, layout.size))

        (header,) = array("I", 0x3C, 1)
        (directory,) = array("I", header + 0x88, 1)
        if not directory:
            return {}
        size, named, functions, names, indices = array("I", directory + 20, 5)
        starts = array("I", functions, size)
        pairs = zip(array("H", indices, named), array("I", names, named), strict=True)
        return {starts[index]: name for index, name in pairs if index < len(starts)}

    def _exports(self, base: int) -> dict[int, int]:
        if base not in self._known_exports:
            self._known_exports[base] = self._read_exports(base)
        return self._known_exports[base]

    def _read(self, address: int, size: int) -> bytes:
        buffer, length = ctypes.create_string_buffer(size), ctypes.c_size_t(size)
        _check(_kernel32.ReadProcessMemory(self._process, c_void_p(address), buffer, length, None))
        return buffer.raw

    def _word(self, address: int) -> int:
        return int.from_bytes(self._read(address, 8), "little")
