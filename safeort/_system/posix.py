"""Worker processes, channels and shared memory on Linux and macOS.

A worker dies with its host. On Linux a pipe, its lifeline, raises SIGKILL in it, and everywhere a
thread in it waits for the end of its channel.

This uses the C modules directly, because gevent and eventlet replace `os`, `socket`, `select` and
`subprocess` with versions that only work on their own thread.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import _socket
import array
import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import posix
import signal
import struct
from collections.abc import Sequence
from typing import Any

from safeort._base import sync, unpatched
from safeort._system import descriptors, native
from safeort._system.descriptors import Descriptor

_select = unpatched.copy_of("select")

_MAC = sys.platform == "darwin"
_CONTROL, _LIFELINE, _EVIDENCE = 3, 4, 5  # what a worker inherits, after its standard streams
_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)
_SO_NOSIGPIPE = 0x1022  # macOS's way to the same end
_FILES_AT_ONCE = 128
_MADV_REMOVE = 9

KILLED = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP)  # exit codes that no driver causes


# Shared memory.


def create_memory(size: int) -> tuple[memoryview, Descriptor]:
    """Memory with no name, so that nothing is left to clean up, and what to send a worker for it.

    A page of it costs nothing until it is touched.
    """
    file, sealable = None, False
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, PermissionError):  # an old libc, or a sandbox
            flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
            file = Descriptor(os.memfd_create, "safeort", flags)
            sealable = True
    file = file or _shm_open()
    os.ftruncate(file.fileno(), size)
    if sys.platform == "linux":
        if sealable:  # so that a worker can't turn our reads into SIGBUS
            fcntl.fcntl(file.fileno(), fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        else:  # a full /dev/shm must be an error now, not a SIGBUS later
            os.posix_fallocate(file.fileno(), 0, size)
    return descriptors.map_file(file, size, shared=True), file


def _shm_open() -> Descriptor:
    import _posixshmem

    name = f"/safeort-{os.urandom(8).hex()}"
    try:
        return Descriptor(_posixshmem.shm_open, name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    finally:  # even if an interrupt follows the call, or the name would outlive us
        with contextlib.suppress(OSError):
            _posixshmem.shm_unlink(name)


def attach_memory(token: Descriptor, size: int) -> memoryview:
    return descriptors.map_file(token, size, shared=True)


def release_memory(address: int, size: int) -> None:
    """Give these pages back, in every process that has them. macOS has no way to."""
    if sys.platform == "linux":
        advise = native.libc_function("madvise")
        advise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_REMOVE)


def unshare_memory(address: int, size: int, token: Descriptor, offset: int) -> None:
    """Make these pages copy-on-write, as a fork expects of ordinary memory."""
    try:
        descriptors.map_at(address, size, token, shared=False, offset=offset)
    except OSError:  # on macOS, or if the application has closed the descriptor
        content = ctypes.string_at(address, size)
        ctypes.memmove(descriptors.map_at(address, size, None, shared=False), content, size)


# Channels.


class _Socket(_socket.socket):
    # Its Descriptor closes it. This does nothing, and in C, where no interrupt can be swallowed.
    __del__ = int


def _wrap(file: Descriptor) -> _Socket:
    socket = _Socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, file.fileno())
    socket.setblocking(True)  # the application may have set a default timeout
    return socket


class Channel:
    """The host's end. Both methods raise EOFError if the worker has gone, and OSError if the
    application has closed the descriptor."""

    def __init__(self, child: Child | None = None) -> None:
        self._file, theirs = (Descriptor(end.detach) for end in _socket.socketpair())
        self.token: Any = theirs  # whoever sends this to the worker takes it away
        self._socket = _wrap(self._file)
        self._timeout = 0.0
        self._just_checked = False  # `send` found the descriptor ours, so `receive` needn't look
        self._limit(_socket.SO_SNDTIMEO, sync.SLICE)
        # macOS shuts down a socket that only a message refers to, whenever it collects garbage. So
        # a copy of the worker's end stays open here until the worker has answered through its own.
        self._in_transit = _MAC and child is not None
        self._copy: Descriptor | None = None
        if self._in_transit:
            self._copy = Descriptor(os.dup, theirs.fileno())
            _files.add(self._copy)
        if _MAC:
            self._socket.setsockopt(_socket.SOL_SOCKET, _SO_NOSIGPIPE, 1)
        _files.add(self._file)
        _files.add(theirs)

    def _limit(self, option: int, seconds: float) -> None:
        limit = struct.pack("ll", *divmod(max(1, int(seconds * 1e6)), 10**6))
        try:
            self._socket.setsockopt(_socket.SOL_SOCKET, option, limit)
        except OSError as error:
            if error.errno != errno.EINVAL:  # macOS, once the worker has gone and nothing can block
                raise

    def send(self, data: bytes | memoryview, files: list[Descriptor]) -> int:
        """How much was sent, perhaps nothing. The files that went with it leave the list."""
        self._file.fileno()
        self._just_checked = True
        try:
            if not files:
                return self._socket.send(data, _NO_SIGPIPE)
            numbers = array.array("i", [file.fileno() for file in files[:_FILES_AT_ONCE]])
            rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)]
            part = data[:1] if len(files) > _FILES_AT_ONCE else data
            sent = self._socket.sendmsg([part], rights, _NO_SIGPIPE)
        except BlockingIOError:
            return 0
        except ConnectionError:
            raise EOFError from None
        del files[:_FILES_AT_ONCE]
        return sent

    def receive(self, size: int, timeout: float) -> bytes | None:
        """Some bytes, or None if the worker is silent."""
        if not self._just_checked:
            self._file.fileno()
        self._just_checked = False
        if timeout != self._timeout:
            self._limit(_socket.SO_RCVTIMEO, timeout)
            self._timeout = timeout
        try:
            data = self._socket.recv(size)
        except BlockingIOError:
            return None
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        if self._in_transit:
            self._close_copy()
        return data

    def _close_copy(self) -> None:
        if self._copy is not None:
            self._copy.close()
        self._in_transit = False

    def hang_up(self) -> None:
        """Tell the worker that we have left, even if a forked child has this end too."""
        with contextlib.suppress(OSError):
            self._file.fileno()
            self._socket.shutdown(_socket.SHUT_RDWR)

    def close(self) -> None:
        self._file.close()
        self._close_copy()


class WorkerEnd:
    def __init__(self, token: Descriptor) -> None:
        self._file = token
        self._socket = _wrap(token)
        self._numbers: list[int] = []
        self._room = _socket.CMSG_SPACE(_FILES_AT_ONCE * 4)

    def read(self, size: int) -> bytes:
        data, rights, _, _ = self._socket.recvmsg(size, self._room)
        for _, _, numbers in rights:
            self._numbers += array.array("i", numbers)
        if not data:
            raise EOFError
        return data

    def write(self, data: bytes | memoryview) -> None:
        self._socket.sendall(data)

    def take_file(self, token: int) -> int:
        number = self._numbers.pop(0)
        os.set_inheritable(number, False)
        return number


def file_token(file: Descriptor) -> int:
    """Nothing: files arrive in the order in which they are sent."""
    return 0


# Processes.


class Child:
    """The host's side of a worker process."""

    def __init__(self) -> None:
        self.pid = 0
        self.control = Channel()
        self.link: dict[str, int] = {}  # what `become_worker` needs
        self._running = False

    def spawn(
        self, command: Sequence[str], variables: dict[str, str], evidence: Descriptor | None
    ) -> None:
        self._output, output = map(Descriptor, os.pipe())
        lifeline, self._lifeline = map(Descriptor, os.pipe())
        for file in (self._output, output, lifeline, self._lifeline):
            _files.add(file)
        control, self.control.token = self.control.token, None
        given = {1: output, 2: output, _CONTROL: control, _LIFELINE: lifeline, _EVIDENCE: evidence}
        # Above the numbers that they will get, so that none is overwritten on the way.
        copies = {
            number: Descriptor(fcntl.fcntl(file.fileno(), fcntl.F_DUPFD_CLOEXEC, _EVIDENCE + 1))
            for number, file in given.items()
            if file is not None
        }
        actions: list[Any] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        actions += [(os.POSIX_SPAWN_DUP2, file.fileno(), n) for n, file in copies.items()]
        if sys.platform == "linux":  # the thread that started us may be pinned to one core
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, os.sched_getaffinity(os.getpid()))
        # A group of its own puts it out of reach of the terminal's Ctrl-C.
        self.pid = posix.posix_spawn(
            command[0], list(command), variables, file_actions=actions, setpgroup=0, setsigmask=()
        )
        self._running = True
        self._watched = [self._output]
        if sys.platform == "linux":
            # The kernel kills the worker, even a frozen one, when our end of this pipe closes.
            # The parent-death signal won't do: it fires when the spawning *thread* ends.
            with contextlib.suppress(OSError):
                fcntl.fcntl(lifeline.fileno(), fcntl.F_SETOWN, self.pid)
                fcntl.fcntl(lifeline.fileno(), fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(lifeline.fileno(), fcntl.F_SETFL, os.O_ASYNC)
            # End-of-file alone comes late if something that a driver forked holds the pipe.
            with contextlib.suppress(OSError, AttributeError):
                self._watched.append(Descriptor(os.pidfd_open(self.pid)))
                _files.add(self._watched[-1])

    def read_output(self) -> bytes:
        """Blocks for the next of the worker's stdout and stderr; empty once that has ended."""
        with contextlib.suppress(OSError):
            ready: dict[int, int] = {}
            while not ready:  # in slices, or a number that was reused could keep us for ever
                poller = _select.poll()
                for file in self._watched:
                    poller.register(file.fileno(), _select.POLLIN)
                ready = dict(poller.poll(2000))
            if self._output.fileno() in ready:
                return posix.read(self._output.fileno(), 1 << 16)
        return b""

    def wait(self) -> int | None:
        """The exit code, or None if the application has collected it."""
        try:
            return os.waitstatus_to_exitcode(posix.waitpid(self.pid, 0)[1])
        except ChildProcessError:
            return None
        finally:
            self._running = False

    def cut_off(self) -> bool:
        """Whether the application has closed our descriptors, which ends the worker."""
        return not self._lifeline.ours()

    def kill(self) -> None:
        if self._running:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
            self._lifeline.close()  # these two also end a worker that we may no longer signal
        self.control.hang_up()

    def dispose(self) -> None:
        """Once the worker has exited, and nothing uses `control`."""
        self.control.close()
        for file in (self._lifeline, *self._watched):
            file.close()


def _disown_all() -> None:
    """A forked child that kept these would keep the workers alive after their host died."""
    for file in _files.items():
        file.close()


_files: sync.Registry[Descriptor] = sync.Registry()
sync.after_fork(_disown_all)


def become_worker(link: dict[str, int], *, low_priority: bool) -> WorkerEnd:
    """In a new worker, before it has a second thread. Returns its end of the control channel."""
    if not getattr(sys, "frozen", False):  # whose loader has opened files of its own by now
        os.closerange(_EVIDENCE + 1, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
    for number in (_CONTROL, _LIFELINE):
        os.set_inheritable(number, False)
    if low_priority:
        os.nice(10)
    return WorkerEnd(Descriptor(_CONTROL))


def exit_reason(code: int | None) -> str:
    if code is None:
        ignored = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
        return f"unknown, because this process {'ignores' if ignored else 'handles'} SIGCHLD"
    try:
        return signal.Signals(-code).name if code < 0 else f"exit code {code}"
    except ValueError:
        return f"signal {-code}"


def _task_info(pid: int) -> Sequence[int]:
    """macOS's proc_taskinfo: the virtual size, the resident one, user time and system time."""
    info = (ctypes.c_uint64 * 12)()
    native.libc_function("proc_pidinfo")(pid, 4, ctypes.c_uint64(0), info, ctypes.sizeof(info))
    return list(info)


def _seconds_per_tick() -> float:
    """macOS counts time in ticks, which are nanoseconds only on Intel."""
    ratio = (ctypes.c_uint32 * 2)(1, 1)
    native.libc_function("mach_timebase_info")(ratio)
    numerator, denominator = ratio
    return float(numerator / denominator / 1e9)


def _fields(pid: int, name: str) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def resident_bytes(pid: int) -> int:
    if _MAC:
        return _task_info(pid)[1]
    return sum(map(int, _fields(pid, "statm")[1:2])) * mmap.PAGESIZE


def cpu_seconds(pid: int) -> float:
    if _MAC:
        return sum(_task_info(pid)[2:4]) * _seconds_per_tick()
    return sum(map(int, _fields(pid, "stat")[11:13])) / os.sysconf("SC_CLK_TCK")
