"""Shared memory for large tensors, lent out as ordinary arrays.

Only the host allocates. Each tensor gets a slot of its own, whose size is a power of two, so one
that is kept holds no other's memory. A slot comes back when the last view of its array goes, and
its pages return to the system once it has gone unused for a second or two.
"""

from __future__ import annotations

import ctypes
import errno
import math
import mmap
import sys
import weakref
from typing import Any

import numpy as np
from numpy import ndarray

from safeort._base import forks, sync, timers
from safeort._base.control import Control
from safeort._model.signature import DType
from safeort._model.values import Array
from safeort._system import processes
from safeort._workers.protocol import messages

_SMALLEST_SEGMENT = 4 << 20
# Segments double, so that descriptors stay few. Windows commits all of one, and has handles enough.
_LARGEST_SEGMENT = 16 << 20 if sys.platform == "win32" else 16 << 30
_TRIM_EVERY = 1.0
_COPY_SLICE = 16 << 20


class Slot(weakref.ref[Array]):
    """A place in a segment, and weakly the array that it is lent to."""

    __slots__ = ("for_input", "kept", "key", "offset", "private", "segment")
    segment: Segment
    offset: int
    key: int
    kept: bool  # the array is the caller's
    for_input: bool  # and came from `empty()`
    private: bool  # since a fork, its pages are no longer shared


class Segment:
    """One piece of shared memory, cut into slots of one size."""

    def __init__(self, slot_size: int, count: int) -> None:
        self.slot_size, self.count, self.size = slot_size, count, slot_size * count
        self.view, self.token = processes.create_memory(self.size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))
        self.unused = list(range(self.size - slot_size, -1, -slot_size))  # offsets with no pages
        self.lent: dict[int, Slot] = {}
        self.retired = False  # it lends no more
        _segments[self] = None

    def describe(self) -> messages.Memory:
        """Raises OSError, and retires, if the application has closed its descriptor."""
        if not isinstance(self.token, str) and not self.token.ours():
            self.retired = True
            raise OSError(errno.EBADF, "this shared memory can't be passed on")
        return messages.Memory(self.token, self.size)

    def take_back(self, slot: Slot) -> None:
        if self.lent.pop(slot.offset, None) is None:
            return
        if _slots.get(slot.key) is slot:
            _slots.pop(slot.key, None)
        forks.notice()
        if not slot.private and self in _segments:  # or a fork's other side may be reading it
            processes.release_memory(self.address + slot.offset, self.slot_size)
            self.unused.append(slot.offset)
        if not self.lent or (self.retired and slot.for_input):
            self.retire()

    def retire(self) -> None:
        """The mapping stays for the arrays that are still lent. A result holds no descriptor, but
        an array from `empty()` does, so that the workers of a swapped model can share it too."""
        self.retired = True
        wanted = any(slot.for_input and not slot.private for slot in self.lent.copy().values())
        if not wanted and not isinstance(self.token, str):
            self.token.close()
        if not self.lent:
            _segments.pop(self, None)


_segments: dict[Segment, None] = {}  # those that are still this process's to manage
_slots: dict[int, Slot] = {}  # a short cut, by the id of the array


class _Shelf:
    """The slots of one size."""

    def __init__(self) -> None:
        self.returned: list[Slot] = []  # their pages still in place; the warmest last
        self.fewest = 0  # that have been in `returned` since the last trim
        self.segments: list[Segment] = []

    def find(self, size: int, reused: list[Slot]) -> tuple[Segment, int]:
        """If the place has been used before, its slot moves to `reused`."""
        returned = self.returned
        while True:
            try:
                reused.extend(map(list.pop, [returned]))  # in C, so that no interrupt can lose it
            except IndexError:
                break
            slot = reused[-1]
            self.fewest = min(self.fewest, len(returned))
            if not slot.segment.retired:
                if _slots.get(slot.key) is slot:
                    _slots.pop(slot.key, None)
                return slot.segment, slot.offset
            slot.segment.take_back(slot)
            del reused[:]
        segments = self.segments = [each for each in self.segments if not each.retired]
        for segment in segments:
            try:
                return segment, segment.unused.pop()
            except IndexError:
                continue
        wanted = min(max(sum(each.size for each in segments), _SMALLEST_SEGMENT), _LARGEST_SEGMENT)
        segment = Segment(size, max(1, wanted // size))
        offset = segment.unused.pop()
        self.segments.append(segment)
        return segment, offset

    def trim(self, count: int) -> None:
        for _ in range(count):
            try:
                slot = self.returned.pop(0)
            except IndexError:
                break
            slot.segment.take_back(slot)
        self.fewest = len(self.returned)
        self.segments = [each for each in self.segments if each.lent or not each.retired]


class Arena:
    """The shared memory of one pool."""

    def __init__(self) -> None:
        self._shelves: dict[int, _Shelf] = {}
        self._made: sync.Registry[Segment] = sync.Registry()
        self._timer: timers.Timer | None = None
        self._closed = False

    def take(self, shape: tuple[int, ...], dtype: DType) -> tuple[Array, Slot] | None:
        """An uninitialised array, or None if there is no shared memory to be had."""
        size = max(1 << (math.prod(shape) * dtype.itemsize - 1).bit_length(), mmap.PAGESIZE)
        shelf = self._shelves.get(size) or self._shelves.setdefault(size, _Shelf())
        if self._closed:
            return None
        if self._timer is None:
            self._trim_later()
        reused: list[Slot] = []
        try:
            segment, offset = shelf.find(size, reused)
            if not segment.lent:
                self._made.add(segment)
            array: Array = ndarray(shape, dtype, segment.view, offset)
            key = id(array)
            slot = Slot(array, shelf.returned.append)  # which runs no Python code
            # No call comes between these, so an interrupt can't leave the slot half made.
            slot.segment, slot.offset, slot.key = segment, offset, key
            slot.kept = slot.for_input = slot.private = False
            segment.lent[offset] = _slots[key] = slot
        except BaseException as error:
            shelf.returned += reused
            sync.pass_on_interrupt(error)
            if isinstance(error, OSError | OverflowError | MemoryError):
                return None
            raise
        return array, slot

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """An array for the caller to keep."""
        taken = None if dtype.hasobject or not math.prod(shape) else self.take(shape, dtype)
        if taken is None:
            return np.empty(shape, dtype)
        taken[1].kept = taken[1].for_input = True
        return taken[0]

    def _trim_later(self) -> None:
        self._timer = timers.after(_TRIM_EVERY, lambda: sync.soon("trim", self._trim))

    def _trim(self) -> None:
        for shelf in list(self._shelves.values()):
            shelf.trim(shelf.fewest)
        self._timer = None
        if not self._closed and any(segment.lent for segment in self._made.items()):
            self._trim_later()

    def close(self) -> None:
        """The arrays that are still lent stay valid, and each gives its memory back as it goes."""
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()
        self._shelves = {}
        for segment in self._made.items():
            for offset, old in segment.lent.copy().items():
                if (array := old()) is None:
                    segment.take_back(old)
                    continue
                slot = Slot(array, _take_back)
                slot.segment, slot.offset, slot.key = segment, offset, old.key
                slot.kept, slot.for_input, slot.private = old.kept, old.for_input, old.private
                segment.lent[offset] = _slots[slot.key] = slot
            segment.retire()


def _take_back(slot: Slot, finalizing: Any = sys.is_finalizing) -> None:
    if not finalizing():
        slot.segment.take_back(slot)


def locate(array: Array, *, thoroughly: bool) -> tuple[Segment, int] | None:
    """Where an array is, if it is in shared memory. Finding a mere view of it takes longer."""
    slot = _slots.get(id(array))
    if slot is not None and slot() is array:
        return None if slot.private else (slot.segment, slot.offset)
    if not thoroughly or array.flags.owndata or not array.flags.c_contiguous:
        return None
    address = array.ctypes.data
    for segment in list(_segments):
        if 0 <= (offset := address - segment.address) < segment.size:
            slot = segment.lent.get(offset - offset % segment.slot_size)
            fits = offset % segment.slot_size + array.nbytes <= segment.slot_size
            return (segment, offset) if slot is not None and fits and not slot.private else None
    return None


def copy(source: Array, target: Array, control: Control | None) -> None:
    """In slices if there is a deadline to keep, because a large copy can outlast it."""
    if control is None or control.deadline is None or source.nbytes <= _COPY_SLICE:
        target[...] = source
    elif len(source) == 1:
        copy(source[0], target[0], control)
    else:
        step = max(1, len(source) * _COPY_SLICE // source.nbytes)
        for start in range(0, len(source), step):
            control.check()
            copy(source[start : start + step], target[start : start + step], control)


def hand_over(array: Array) -> Array:
    """Mark an array from `take` as the caller's."""
    if (slot := _slots.get(id(array))) is not None:
        slot.kept = True
    return array


class Forks:
    count = 0  # after each, an array that was in shared memory may no longer be


def _unshare_all() -> None:
    """Both sides of a fork must see a kept array as it was, whatever the other writes to it."""
    Forks.count += 1
    for segment in list(_segments):
        for slot in segment.lent.copy().values():
            if slot.kept and not slot.private and (array := slot()) is not None:
                slot.private = segment.retired = True
                size = max(1, -(-array.nbytes // mmap.PAGESIZE)) * mmap.PAGESIZE
                start = segment.address + slot.offset
                processes.unshare_memory(start, size, segment.token, slot.offset)
        if segment.retired:
            segment.retire()


def _after_fork() -> None:
    _unshare_all()  # if the fork was made in C, this is our first chance
    for segment in list(_segments):
        segment.retired = True
        segment.token.close()
    _segments.clear()
    _slots.clear()


forks.before_fork(_unshare_all)
forks.after_fork(_after_fork)
