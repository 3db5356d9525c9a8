"""Bytes that nobody else can change: plain when small, in a nameless file when large."""

from __future__ import annotations

import contextlib
import ctypes
import io
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from typing import IO

from safeort._system import native
from safeort._system.descriptors import Descriptor, map_file

SMALL = 4 << 20
ALIGNMENT = 4096  # of each part, so that it can be cloned, and its tensors are aligned as they were
_CHUNK = 1 << 20

Span = tuple[int, int]  # an offset and a size


def scratch_folder() -> str | None:
    """Where large private files go; None leaves the choice to `tempfile`."""
    chosen = any(os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP"))
    if sys.platform == "linux" and not chosen and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"  # /tmp is often RAM
    return None


class Blob:
    """A file with no name can't outlive the processes that hold it, and none of them removes it.

    It is held twice: by a descriptor, which workers are given, and by a mapping, which lasts even
    if the application closes every descriptor.
    """

    def __init__(self, content: bytes | Descriptor = b"") -> None:
        self._file = content if isinstance(content, Descriptor) else None
        self._data: bytes | memoryview
        if isinstance(content, Descriptor):
            size = os.fstat(content.fileno()).st_size
            self._data = map_file(content, size, shared=True).toreadonly()
        else:
            self._data = content
        self.size = len(self._data)

    @classmethod
    def of(cls, data: bytes | bytearray | memoryview) -> Blob:
        """A copy of `data` that is never on disk: it may have just been decrypted."""
        view = memoryview(data)
        if view.nbytes > SMALL and view.c_contiguous and (file := _memory_file(view)):
            with contextlib.suppress(OSError):
                return cls(file)
        return cls(bytes(data))

    @classmethod
    def join(cls, parts: Sequence[bytes | str], size: int) -> tuple[Blob, list[Span]]:
        """Copy `parts`, each bytes or a file's path, into a blob; also say where each one went."""
        if size > SMALL:
            import tempfile

            with contextlib.suppress(OSError):  # a full temp folder costs RAM, not the load
                if len(parts) == 1 and (clone := _clone(parts[0])):
                    return cls(clone), [(0, size)]
                with tempfile.TemporaryFile(prefix="safeort-", dir=scratch_folder()) as file:
                    spans = _concatenate(parts, file)
                    file.flush()
                    if file.tell():
                        return cls(Descriptor(os.dup, file.fileno())), spans
        memory = io.BytesIO()
        spans = _concatenate(parts, memory)
        return cls(memory.getvalue()), spans

    def file(self) -> Descriptor | None:
        """The file that holds it, if one does."""
        file = self._file
        if file is not None and not file.ours():
            file = self._file = _memory_file(memoryview(self._data))
        return file

    def view(self) -> memoryview:
        """The content, without copying it. If it can be written to, the writes stay private."""
        if file := self.file():
            with contextlib.suppress(OSError):
                return map_file(file, self.size, shared=False)
        return memoryview(self._data)

    def read(self) -> bytes:
        return self._data if isinstance(self._data, bytes) else bytes(self.view())

    def write(self, out: IO[bytes], span: Span) -> None:
        """Append a part to the file `out`."""
        start, size = span
        file = self.file()
        done = _copy_range(file.fileno(), start, size, out) if file else 0
        out.write(self.view()[start + done : start + size])

    def path(self) -> str | None:
        """A path that opens this blob, where the system offers one."""
        if not (file := self.file()) or sys.platform != "linux":
            return None
        path = f"/proc/self/fd/{file.fileno()}"
        return path if os.access(path, os.R_OK) else None

    def __reduce__(self) -> tuple[Callable[..., Blob], tuple[object, ...]]:
        """For a worker, while this blob lives. What is stored for later goes through `read`."""
        file = self.file()
        if sys.platform == "win32" and file:
            import msvcrt

            return _from_process, (os.getpid(), msvcrt.get_osfhandle(file.fileno()))
        return Blob, (file or self.read(),)


if sys.platform == "win32":

    def _from_process(pid: int, handle: int) -> Blob:
        import _winapi
        import msvcrt

        owner = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, pid)
        try:
            here, same = _winapi.GetCurrentProcess(), _winapi.DUPLICATE_SAME_ACCESS
            ours = _winapi.DuplicateHandle(owner, handle, here, 0, False, same)
        finally:
            _winapi.CloseHandle(owner)
        return Blob(Descriptor(msvcrt.open_osfhandle, ours, os.O_BINARY | os.O_NOINHERIT))


def evict(view: memoryview) -> None:
    """Stop counting a blob's `view` as this process's memory, until it is next read."""
    if sys.platform == "linux" and isinstance(mapping := view.obj, ctypes.Array):
        size = ctypes.c_size_t(len(mapping))
        native.libc_function("madvise")(mapping, size, mmap.MADV_DONTNEED)


def _memory_file(data: memoryview) -> Descriptor | None:
    if create := getattr(os, "memfd_create", None):
        with contextlib.suppress(OSError):
            file = Descriptor(create, "safeort-model")
            with open(file.fileno(), "wb", closefd=False) as out:
                out.write(data)
            return file
    return None


def _clone(part: bytes | str) -> Descriptor | None:
    """macOS clones whole files only, and only to a name."""
    clonefile = native.libc_function("clonefile") if sys.platform == "darwin" else None
    if clonefile is None or isinstance(part, bytes):
        return None
    import tempfile

    with tempfile.TemporaryDirectory(prefix="safeort-") as folder:
        copy = os.path.join(folder, "copy")
        if clonefile(os.fsencode(part), os.fsencode(copy), 0):
            return None
        os.chmod(copy, 0o600)
        return Descriptor(os.open, copy, os.O_RDWR)


def _copy_range(source: int, start: int, size: int, out: IO[bytes]) -> int:
    """Have Linux append to `out`, which it does by cloning where the file system can.

    Returns how many bytes it managed.
    """
    done, at = 0, out.tell()
    if copy := getattr(os, "copy_file_range", None):
        out.flush()
        with contextlib.suppress(OSError):  # as between two kinds of file system
            while done < size and (
                count := copy(source, out.fileno(), size - done, start + done, at + done)
            ):
                done += count
        out.seek(at + done)
    return done


def _concatenate(parts: Sequence[bytes | str], out: IO[bytes]) -> list[Span]:
    spans = []
    for part in parts:
        out.write(bytes(-out.tell() % ALIGNMENT))
        start = out.tell()
        if isinstance(part, bytes):
            out.write(part)
        else:
            with open(part, "rb", buffering=0) as source:
                size = os.fstat(source.fileno()).st_size
                source.seek(_copy_range(source.fileno(), 0, size, out))
                while chunk := source.read(_CHUNK):
                    out.write(chunk)
        spans.append((start, out.tell() - start))
    return spans
