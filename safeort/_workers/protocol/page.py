"""The memory that the two ends of a lane share: a few words of status, and small tensors."""

from __future__ import annotations

import struct

from safeort._model.signature import DTYPES

# Words that the host writes: the prepared call that it wants repeated and that request's tag,
# whether it may cancel that, how many frames it has sent, and whether its caller has left.
WHICH, ASKED, STOPPABLE, WRITTEN, ABANDONED = range(5)
# Words that the worker writes, a cache line away: the tags that it has begun and finished, whether
# that repeat needs a reply, whether it was quick, and whether the worker is watching ASKED.
TAKEN, REPLIED, UNUSUAL, QUICK, AWAKE = range(16, 21)
# The lane's thread, as the system and Python call it, and that it has ended; and the tag of the
# last request whose call was kept for repeats.
THREAD, PYTHON_THREAD, GONE, KEPT = range(32, 36)
# From here on, the host writes the memory's number and the offset of each large tensor of a repeat.
SPOTS = 64

STATUS = 4096
MOST_SPOTS = (STATUS // 8 - SPOTS) // 2
AREA = 1 << 20
REQUESTS, REPLIES = STATUS, STATUS + AREA
SIZE = STATUS + 2 * AREA
SMALL = 256 << 10  # above this, memory of its own is cheaper for a tensor than two copies

CODES = {dtype: dtype.str for dtype in DTYPES.values() if not dtype.hasobject}
TYPES = {code: dtype for dtype, code in CODES.items()}


def words_of(page: memoryview | None) -> memoryview:
    """With no page, each side has words that the other never sees."""
    return (memoryview(bytearray(STATUS)) if page is None else page[:STATUS]).cast("q")


def padded(size: int) -> int:
    return (size + 63) & ~63


# A note is a short request that lies in the page, and whose reply takes its place. Like a repeat,
# it needs no system call. WHICH holds its offset, negated.
NOTE = 32 << 10
_LENGTH = struct.Struct("I")


def write_note(page: memoryview, offset: int, data: bytes) -> bool:
    """False if it doesn't fit."""
    start = offset + _LENGTH.size
    if fits := len(data) <= NOTE and start + len(data) <= REPLIES:
        _LENGTH.pack_into(page, offset, len(data))
        page[start : start + len(data)] = data
    return fits


def read_note(page: memoryview, offset: int) -> bytes:
    start = offset + _LENGTH.size
    return page[start : start + _LENGTH.unpack_from(page, offset)[0]].tobytes()
