"""Worker processes, channels and shared memory on Windows."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import contextlib
import ctypes
import mmap
import msvcrt
import os
import subprocess
from collections.abc import Callable, Sequence
from ctypes import wintypes
from typing import Any

from safeort._base import sync
from safeort._system.descriptors import Descriptor

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)  # private, as are prototypes set on it
_kernel32.CreateJobObjectW.restype = wintypes.HANDLE

_KILL_ON_JOB_CLOSE = 0x2000
_NO_ERROR_DIALOGS = 0x8001  # for critical errors and missing files
_NO_ERROR_REPORTING = 0x2  # SEM_NOGPFAULTERRORBOX, which stops more than the crash dialog
_WER_FAULT_REPORTING_NO_UI = 0x20
_MACHINE_ARM64 = 0xAA64
_PIPE_REJECT_REMOTE_CLIENTS = 0x8
_PROCESS_QUERY_LIMITED_INFORMATION = 0x1000
_BELOW_NORMAL_PRIORITY = 0x4000
_BUFFER = 1 << 16

KILLED = (1, 9, 15, 0xFFFFFFFF)  # the exit codes that Task Manager, taskkill and os.kill give

_STATUSES = {
    0x80000003: "STATUS_BREAKPOINT",
    0xC0000005: "STATUS_ACCESS_VIOLATION",
    0xC0000006: "STATUS_IN_PAGE_ERROR",
    0xC0000008: "STATUS_INVALID_HANDLE",
    0xC0000017: "STATUS_NO_MEMORY",
    0xC000001D: "STATUS_ILLEGAL_INSTRUCTION",
    0xC000008E: "STATUS_FLOAT_DIVIDE_BY_ZERO",
    0xC0000094: "STATUS_INTEGER_DIVIDE_BY_ZERO",
    0xC0000095: "STATUS_INTEGER_OVERFLOW",
    0xC0000096: "STATUS_PRIVILEGED_INSTRUCTION",
    0xC00000FD: "STATUS_STACK_OVERFLOW",
    0xC0000135: "STATUS_DLL_NOT_FOUND",
    0xC0000139: "STATUS_ENTRYPOINT_NOT_FOUND",
    0xC000013A: "STATUS_CONTROL_C_EXIT",
    0xC0000142: "STATUS_DLL_INIT_FAILED",
    0xC0000374: "STATUS_HEAP_CORRUPTION",
    0xC0000409: "STATUS_STACK_BUFFER_OVERRUN",  # which is also how abort() ends
    0xC000041D: "STATUS_FATAL_USER_CALLBACK_EXCEPTION",
    0xC0000602: "STATUS_FAIL_FAST_EXCEPTION",
    0xE06D7363: "STATUS_CPP_EH_EXCEPTION",
}


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which we set only the flags."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


# Shared memory.


def create_memory(size: int) -> tuple[memoryview, Any]:
    """Memory in the page file, which goes when its last user does, and the name to open it by."""
    name = f"safeort-{os.urandom(16).hex()}"
    return attach_memory(name, size), name


def attach_memory(token: Any, size: int) -> memoryview:
    return memoryview(mmap.mmap(-1, size, tagname=token))


def release_memory(address: int, size: int) -> None:
    """Windows frees shared memory only as a whole."""


def unshare_memory(address: int, size: int, token: object, offset: int) -> None:
    """Windows has no fork."""


# Channels.


class _Handles:
    def __init__(self) -> None:
        self._handles: list[int] = []
        self._reading: Any = None
        self._writing: _winapi.Overlapped | None = None

    def _own(self, handle: int) -> int:
        self._handles.append(handle)
        return handle

    def _cancel(self) -> None:
        """An operation that is only dropped keeps its event for ever, or complains at exit."""
        operations, self._reading, self._writing = (self._reading, self._writing), None, None
        for operation in filter(None, operations):
            try:
                operation.cancel()
                operation.GetOverlappedResult(True)
            except OSError:
                continue

    def close(self, close: Callable[[int], None] = _winapi.CloseHandle) -> None:
        self._cancel()
        while self._handles:
            try:
                close(self._handles.pop())
            except (IndexError, OSError):
                continue

    __del__ = close


class Channel(_Handles):
    """The host's end. Both methods raise EOFError if the worker has gone.

    The worker copies its handles out of this process. Inheriting them would mean marking them
    inheritable, and then any other thread's child could get them too.
    """

    def __init__(self, child: Child) -> None:
        super().__init__()
        self._child = child
        self._pipe, theirs = map(self._own, _pipe())
        self.token: Any = theirs

    def send(self, data: bytes | memoryview, files: list[Descriptor]) -> int:
        """How much was sent. After 0, offer the same data again."""
        try:
            if self._writing is None:
                self._writing, _ = _winapi.WriteFile(self._pipe, data[: 1 << 20], overlapped=True)
            if not self._child.finished(self._writing, sync.SLICE):
                return 0
            operation, self._writing = self._writing, None
            return int(operation.GetOverlappedResult(True)[0])
        except OSError:
            raise EOFError from None

    def receive(self, size: int, timeout: float) -> bytes | None:
        """Some bytes, or None if the worker is silent."""
        try:
            if self._reading is None:
                self._reading, _ = _winapi.ReadFile(self._pipe, size, overlapped=True)
            if not self._child.finished(self._reading, timeout):
                return None
            operation, self._reading = self._reading, None
            operation.GetOverlappedResult(True)
            return bytes(operation.getbuffer())
        except OSError:
            raise EOFError from None

    def hang_up(self) -> None:
        """Tell the worker that we have left. Its handle stays, since it may not have it yet."""
        self._cancel()
        with contextlib.suppress(ValueError):
            self._handles.remove(self._pipe)
            pipe, self._pipe = self._pipe, _winapi.NULL
            _winapi.CloseHandle(pipe)


class WorkerEnd:
    """Both methods raise EOFError if the host has hung up, which Windows may report as EINVAL."""

    host = 0  # the handle of the host's process

    def __init__(self, token: Any) -> None:
        self._stream = open(self.take_file(token), "r+b", buffering=0)  # noqa: SIM115

    def read(self, size: int) -> bytes:
        with contextlib.suppress(OSError):
            if data := self._stream.read(size):
                return data
        raise EOFError

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[self._stream.write(rest[: 1 << 20]) :]
        except OSError:
            raise EOFError from None

    def take_file(self, token: int) -> int:
        here = _winapi.GetCurrentProcess()
        handle = _winapi.DuplicateHandle(
            self.host, token, here, 0, False, _winapi.DUPLICATE_SAME_ACCESS
        )
        return msvcrt.open_osfhandle(handle, os.O_BINARY | os.O_NOINHERIT)


def file_token(file: Descriptor) -> int:
    return msvcrt.get_osfhandle(file.fileno())


def _pipe() -> tuple[int, int]:
    """Our end, which can be waited on with a timeout, and the worker's.

    Only a named pipe allows that. It has one instance, which is taken at once.
    """
    name = rf"\\.\pipe\safeort-{os.urandom(16).hex()}"
    mode = _winapi.PIPE_ACCESS_DUPLEX | _winapi.FILE_FLAG_OVERLAPPED
    mode |= _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE
    access, null = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE, _winapi.NULL
    ours = _winapi.CreateNamedPipe(
        name, mode, _PIPE_REJECT_REMOTE_CLIENTS, 1, _BUFFER, _BUFFER, 0, null
    )
    try:
        return ours, _winapi.CreateFile(name, access, 0, null, _winapi.OPEN_EXISTING, 0, null)
    except BaseException:
        _winapi.CloseHandle(ours)
        raise


# Processes.


class Child(_Handles):
    """The host's side of a worker process."""

    def __init__(self) -> None:
        super().__init__()
        self.pid = 0
        self._process: subprocess.Popen[bytes] | None = None
        self.control = Channel(self)
        self.link = {"host": os.getpid(), "control": self.control.token}  # for `become_worker`

    def spawn(
        self, command: Sequence[str], variables: dict[str, str], evidence: Descriptor | None
    ) -> None:
        self._output, output = _pipe()
        self._own(self._output)
        with open(msvcrt.open_osfhandle(output, 0), "wb", buffering=0) as stream:
            self._process = subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                creationflags=subprocess.CREATE_NO_WINDOW,  # which also keeps Ctrl-C away from it
            )
        self.pid = self._process.pid
        self._handle = int(self._process._handle)  # type: ignore[attr-defined]
        # If a sandbox refuses the Job, the worker still exits when its control channel closes.
        if job := _kernel32.CreateJobObjectW(None, None):
            job = wintypes.HANDLE(self._own(job))
            limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
            _kernel32.SetInformationJobObject(job, 9, ctypes.byref(limits), ctypes.sizeof(limits))
            _kernel32.AssignProcessToJobObject(job, wintypes.HANDLE(self._handle))

    def finished(self, operation: _winapi.Overlapped, timeout: float) -> bool:
        """Wait for a read or a write. Raises EOFError if the worker goes first."""
        handles = [operation.event, self._handle]  # the first wins, so a dead worker's data is read
        woken = _winapi.WaitForMultipleObjects(handles, False, int(timeout * 1000 + 0.999))
        if woken == 1:
            raise EOFError
        return woken == 0

    def read_output(self) -> bytes:
        """Blocks for the next of the worker's stdout and stderr; empty once that has ended."""
        # Not by end-of-file alone, which comes late if a driver's helper process holds the pipe.
        try:
            self._reading, _ = _winapi.ReadFile(self._output, _BUFFER, overlapped=True)
            while not self.finished(self._reading, 3600):
                pass
            operation, self._reading = self._reading, None
            operation.GetOverlappedResult(True)
            return bytes(operation.getbuffer() or b" ")
        except (OSError, EOFError):
            return b""

    def wait(self) -> int | None:
        assert self._process is not None
        return self._process.wait()

    def cut_off(self) -> bool:
        """Applications on Windows don't close handles that aren't theirs."""
        return False

    def kill(self) -> None:
        if self._process is not None:
            with contextlib.suppress(OSError):
                self._process.kill()

    def dispose(self) -> None:
        """Once the worker has exited, and nothing uses `control`."""
        self.control.close()
        self.close()


def become_worker(link: dict[str, int], *, low_priority: bool) -> WorkerEnd:
    """In a new worker. Returns its end of the control channel."""
    # A crash dialog would keep the worker from ending. Error Reporting itself stays on if it can,
    # because only it can write a dump of a "fail fast".
    failed = _kernel32.WerSetFlags(_WER_FAULT_REPORTING_NO_UI)
    _kernel32.SetErrorMode(_NO_ERROR_DIALOGS | (_NO_ERROR_REPORTING if failed else 0))
    if low_priority:
        here = wintypes.HANDLE(_winapi.GetCurrentProcess())
        _kernel32.SetPriorityClass(here, _BELOW_NORMAL_PRIORITY)
    WorkerEnd.host = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, link["host"])
    return WorkerEnd(link["control"])


def on_arm() -> bool:
    """Whether the processor is ARM64, which an emulated x64 process is not otherwise told."""
    process, machine = ctypes.c_ushort(), ctypes.c_ushort()
    with contextlib.suppress(AttributeError):  # a Windows from before there were ARM64 PCs
        here = wintypes.HANDLE(_winapi.GetCurrentProcess())
        _kernel32.IsWow64Process2(here, ctypes.byref(process), ctypes.byref(machine))
    return machine.value == _MACHINE_ARM64


def exit_reason(code: int | None) -> str:
    code = code or 0
    return _STATUSES.get(code, f"exit code {code:#010x}" if code > 0xFFFF else f"exit code {code}")


def _query(pid: int, function: Callable[..., object], *arguments: object) -> None:
    with contextlib.suppress(OSError):
        handle = _winapi.OpenProcess(_PROCESS_QUERY_LIMITED_INFORMATION, False, pid)
        function(wintypes.HANDLE(handle), *arguments)
        _winapi.CloseHandle(handle)


def resident_bytes(pid: int) -> int:
    counters = (ctypes.c_uint64 * 9)()  # PROCESS_MEMORY_COUNTERS; the third is the working set
    _query(pid, _kernel32.K32GetProcessMemoryInfo, counters, ctypes.sizeof(counters))
    return int(counters[2])


def cpu_seconds(pid: int) -> float:
    *_, kernel, user = times = [ctypes.c_uint64() for _ in range(4)]
    _query(pid, _kernel32.GetProcessTimes, *map(ctypes.byref, times))
    return (kernel.value + user.value) / 1e7
