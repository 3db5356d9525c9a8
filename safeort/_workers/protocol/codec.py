"""Frames on a channel. The host's are pickles, since a worker trusts its host.

Replies are not: see `replies`. A frame with nothing in it is a ring, which only wakes its reader.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import struct
from collections.abc import Callable
from typing import Any

from safeort._base import unpatched
from safeort._system import processes
from safeort._system.descriptors import Descriptor

PREFIX = struct.Struct("<QQ")  # the request's tag, and the size of the rest
CHUNK = 1 << 16


class GarbageError(Exception):
    """The other side sent something that no healthy process would."""


def encode(tag: int, message: object) -> tuple[memoryview, list[Descriptor]]:
    """A frame, and the open files that must go with it."""
    files: list[Descriptor] = []

    def pass_file(file: Descriptor) -> tuple[Any, ...]:
        files.append(file)
        return _receive_file, (processes.file_token(file),)

    stream = io.BytesIO()
    stream.seek(PREFIX.size)
    pickler = pickle.Pickler(stream, 5)
    pickler.dispatch_table = {**copyreg.dispatch_table, Descriptor: pass_file}
    pickler.dump(message)
    size = stream.tell() - PREFIX.size
    stream.seek(0)
    stream.write(PREFIX.pack(tag, size))
    return memoryview(stream.getvalue()), files


_reading = unpatched.thread._local()


def decode(data: bytes | bytearray, end: processes.WorkerEnd) -> Any:
    _reading.end = end
    try:
        return pickle.loads(data)
    finally:
        _reading.end = None


def _receive_file(token: int) -> Descriptor:
    return Descriptor(_reading.end.take_file(token))


def read_frame(
    read: Callable[[int], bytes], expected: int | None, *, exact: bool = False
) -> tuple[int, bytes | bytearray]:
    """The next frame's tag and content. It must be `exact` where another may follow at once."""
    data = b""
    while len(data) < PREFIX.size:
        data += read(PREFIX.size - len(data) if exact else CHUNK)
        if expected is not None and not PREFIX.pack(expected, 0).startswith(data[:8]):
            raise GarbageError("a reply to no request")
    tag, size = PREFIX.unpack_from(data)
    data = data[PREFIX.size :]
    if len(data) > size:
        raise GarbageError("a message of the wrong size")
    if len(data) == size:
        return tag, data
    whole = bytearray(data)  # which grows with what arrives, not with what is claimed
    while len(whole) < size:
        whole += read(min(size - len(whole), 1 << 20))
    return tag, whole
