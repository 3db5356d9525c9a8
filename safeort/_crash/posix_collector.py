"""The host's side on Linux and macOS: it reads what a worker's handlers wrote."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import contextlib
import os
import re
import signal

from safeort._base import sync
from safeort._base.unpatched import time
from safeort._crash.frames import MAX_FRAMES, Evidence, Frame, summarise, without_handlers
from safeort._crash.machine_code import architecture
from safeort._crash.posix_handlers import CALLER, CRASH, END, OBSTACLE, RELAY, STUCK, WHERE
from safeort._system import native
from safeort._system.descriptors import Descriptor

_INHERITED_AS = 5
_PATIENCE = 0.5  # seconds that a stuck worker is given to say where it is
_UNUSED = (1 << 64) - 1
_MOST_BYTES = 1 << 17
_TGKILL = {"x64": 234, "arm64": 131}  # glibc has no function for it before 2.30


class Collector:
    """The evidence of one worker, which must inherit `file` as descriptor 5."""

    def __init__(self, dump_dir: str | None) -> None:
        """Only Windows writes dumps."""
        self._pid = 0
        self.file: Descriptor | None = None
        with contextlib.suppress(OSError):
            self.file = Descriptor(_nameless_file())
            os.write(self.file.fileno(), bytes(8))  # for RELAY
        self.config: dict[str, int | None] = {"file": _INHERITED_AS if self.file else None}

    def attach(self, pid: int) -> None:
        self._pid = pid

    def after_crash(self, stderr_tail: str) -> Evidence:
        """Call this once the worker has ended. The evidence is empty if it ended with no fault."""
        self._pid = 0  # the number may be another process's by now
        text = self._read()
        if obstacle := _obstacle(text):
            return without_handlers(obstacle)
        frames = _section(text, CRASH)
        if len(frames) == 1 and not frames[0].module:
            frames += [frame for frame in _section(text, CALLER)[:1] if frame.module]
        return summarise(frames)

    def while_stuck(self, thread_id: int) -> Evidence:
        """Where the thread that `enter_thread` so named is now; 0 means the main thread."""
        pid, deadline, text = self._pid, sync.deadline_in(_PATIENCE), b""
        with contextlib.suppress(OSError):
            if pid and self.file:
                start = os.fstat(self.file.fileno()).st_size
                waiting_at = _waiting_at(pid, thread_id)
                if obstacle := _obstacle(self._read()):
                    frames = _locate(pid, waiting_at)
                    return summarise(frames) if frames else without_handlers(obstacle)
                asked = _ask(pid, thread_id, self.file)
                while asked and END not in text and not sync.passed(deadline):
                    time.sleep(0.001)
                    text = self._read(start)
                return summarise(_section(text, STUCK) or _locate(pid, waiting_at))
        return Evidence()

    def close(self) -> None:
        self._pid = 0
        if self.file:
            self.file.close()

    def _read(self, start: int = 0) -> bytes:
        """The file's end, from no earlier than `start`."""
        with contextlib.suppress(OSError):
            if self.file:
                start = max(start, os.fstat(self.file.fileno()).st_size - _MOST_BYTES)
                return os.pread(self.file.fileno(), _MOST_BYTES, start)
        return b""


def _nameless_file() -> int:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):  # an old libc, or a sandbox
            return os.memfd_create("safeort-evidence")
    import tempfile

    with tempfile.TemporaryFile(prefix="safeort-") as file:
        return os.dup(file.fileno())


def _ask(pid: int, thread_id: int, file: Descriptor) -> bool:
    if sys.platform == "linux":
        call = _TGKILL.get(architecture())
        if not call or native.libc_function("syscall")(call, pid, thread_id or pid, WHERE):
            return False
    else:
        os.pwrite(file.fileno(), thread_id.to_bytes(8, sys.byteorder), 0)
        os.kill(pid, RELAY if thread_id else WHERE)
    os.kill(pid, signal.SIGCONT)  # a stopped process runs no handler
    return True


def _obstacle(text: bytes) -> bytes:
    return text.partition(OBSTACLE)[2].partition(b"\n")[0]


def _section(text: bytes, heading: bytes) -> list[Frame]:
    """The frames under the last such heading. The handlers print unused places as -1."""
    _, found, rest = text.rpartition(heading)
    lines = rest.partition(b"\n#")[0].decode(errors="replace").splitlines() if found else []
    frames = [frame for line in lines[:MAX_FRAMES] if (frame := _parse(line[-1000:]))]
    return frames[:1] + [frame for frame in frames[1:] if frame.module or frame.offset < _UNUSED]


def _parse(line: str) -> Frame | None:
    # glibc: /lib/libx.so(function+0x1f)[0x7f00], where the function, or all before "[", may lack
    name = line.rpartition("/")[2]
    if match := re.fullmatch(
        r"(?:([^(]*)(?:\(([^()+]*)\+0x([\da-f]+)\))? ?)\[(?:0x)?([\da-f]+)\]", name
    ):
        return Frame(match[1], match[2] or "", int(match[3] or match[4], 16))
    # macOS: 3   libx.dylib   0x0000000100003f00 function + 31, with the file's name if no function
    if match := re.fullmatch(r"\d+ +(\S.*?) +0x([\da-f]+) (.+) \+ (\d{1,20})", line):
        if match[1] == "???":
            return Frame("", "", int(match[2], 16))
        return Frame(match[1], "" if match[3] == match[1] else match[3], int(match[4]))
    return None


def _waiting_at(pid: int, thread_id: int) -> int:
    """Where a thread is blocked, which Linux tells even if the thread takes no signal."""
    try:
        with open(f"/proc/{pid}/task/{thread_id or pid}/syscall") as file:
            return int(file.read().rpartition(" ")[2], 16)
    except (OSError, ValueError):  # it is running
        return 0


def _locate(pid: int, address: int) -> list[Frame]:
    if not address:
        return []
    bases: dict[str, int] = {}
    with open(f"/proc/{pid}/maps", errors="replace") as file:
        for line in file:
            span, *_, path = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(edge, 16) for edge in span.split("-"))
            base = bases.setdefault(path, start)
            if start <= address < end and path.startswith("/"):
                return [Frame(os.path.basename(path), "", address - base)]
    return []
