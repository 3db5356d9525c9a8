"""Descriptors and mappings that stay safe in a process that is not ours.

An application that daemonises closes every descriptor, and its own files then take the same
numbers. One that starts with its standard streams closed would log into whatever we opened first.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import importlib
import itertools
import mmap
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

from safeort._system import native

# gevent replaces `os.close` with one that may put the closing off.
_close = importlib.import_module(os.name).close


class Descriptor:
    """Owns an open file, and knows whether its number still means that file."""

    _number = -1

    def __init__(self, source: int | Callable[..., int], *arguments: object) -> None:
        """Takes a number over, even if this raises. If you pass the built-in function that gives
        the number, with its arguments, no interrupt can lose it on the way here."""
        spent = [source] if isinstance(source, int) else []
        try:
            # Python looks for signals as each call returns, so C must put the numbers in the list.
            if not isinstance(source, int):
                spent.extend(itertools.starmap(source, [arguments]))
            while spent[-1] <= 2:
                spent.extend(map(os.dup, spent[-1:]))
            status = os.fstat(spent[-1])
            self._identity = status.st_dev, status.st_ino
            self._number = spent[-1]
        finally:
            for each in spent:
                if each != self._number:
                    os.close(each)

    def ours(self, fstat: Callable[[int], os.stat_result] = os.fstat) -> bool:
        try:
            status = fstat(self._number)
        except OSError as error:
            if error.errno is None:  # a signal handler's. `sync` may be gone at interpreter exit
                raise
            return False
        return (status.st_dev, status.st_ino) == self._identity

    def fileno(self) -> int:
        """The number, for use at once. Raises OSError if it is no longer ours."""
        if not self.ours():
            raise OSError(errno.EBADF, "The application has closed one of safeort's descriptors")
        return self._number

    def close(self, close: Callable[[int], None] = _close) -> None:
        # The functions are arguments because `os` may be gone at interpreter exit.
        if self.ours() and (number := vars(self).pop("_number", -1)) >= 0:
            close(number)

    __del__ = close


if sys.platform == "win32":

    def map_file(file: Descriptor, size: int, *, shared: bool) -> memoryview:
        """A writable view of a file's start. Unless it is `shared`, writes stay in this process."""
        access = mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY
        return memoryview(mmap.mmap(file.fileno(), size, access=access))

else:
    _FIXED = 0x10  # MAP_FIXED, on Linux and macOS alike

    @functools.cache
    def _functions() -> tuple[Callable[..., int], Callable[[int, int], int]]:
        call, undo = native.libc_function("mmap"), native.libc_function("munmap")
        call.restype = ctypes.c_ssize_t
        call.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
        undo.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
        return call, undo

    def map_at(
        address: int, size: int, file: Descriptor | None, *, shared: bool, offset: int = 0
    ) -> int:
        """Map a file, or zeros, in place of what is at `address`; anywhere if that is 0."""
        flags = (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE) | (_FIXED if address else 0)
        flags, number = (flags, file.fileno()) if file else (flags | mmap.MAP_ANONYMOUS, -1)
        got = _functions()[0](
            address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, number, offset
        )
        if got == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return got

    class _Unmapper:
        _unmap: Callable[[], object] = int  # does nothing, if an interrupt cuts __init__ short

        def __init__(self, address: int, size: int) -> None:
            self._unmap = functools.partial(_functions()[1], address, size)

        # Python swallows an interrupt that lands in a finalizer, so this one runs only C.
        __del__ = property(operator.attrgetter("_unmap"))

    def map_file(file: Descriptor, size: int, *, shared: bool) -> memoryview:
        """A writable view of a file's start. Unless it is `shared`, writes stay in this process.

        It outlives the descriptor. Python's own mmap keeps a second one, and closes that blindly.
        """
        address = map_at(0, size, file, shared=shared)
        memory: Any = (ctypes.c_ubyte * size).from_address(address)
        memory.unmapper = _Unmapper(address, size)
        return memoryview(memory).cast("B")
