"""Native frames, how they are written, and which library is to blame for them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

MAX_FRAMES = 64

# Libraries that abort, throw, copy and wait on behalf of their callers.
_SYSTEM_LIBRARIES = (
    r"lib(c|m|pthread|gcc_s|stdc\+\+|c\+\+|c\+\+abi)[.-]|ld-linux|linux-vdso|libsystem_"
    r"|(ntdll|kernel32|kernelbase|ucrtbased?|msvcrt|vcruntime\w+|msvcp\w+)\.dll"
)


class Evidence(NamedTuple):
    module: str = ""
    native_stack: tuple[str, ...] = ()
    minidump: str | None = None
    obstacle: str = ""  # why the worker has no fault handlers, if it has none


class Frame(NamedTuple):
    module: str  # the file's name; empty for an address that is in no library
    function: str
    offset: int  # from the function if there is one, or else from where the module was loaded

    def __str__(self) -> str:
        place = f"{self.module}!{self.function}" if self.function else self.module
        return _tidy(f"{place}+{self.offset:#x}" if place else f"{self.offset:#x}")


def summarise(frames: Sequence[Frame]) -> Evidence:
    """The innermost library is blamed, unless it only acted for its caller."""
    modules = [frame.module for frame in frames if frame.module]
    callers = [name for name in modules if not re.match(_SYSTEM_LIBRARIES, name, re.IGNORECASE)]
    module = _tidy((callers or modules or [""])[0])
    return Evidence(module, tuple(map(str, frames[:MAX_FRAMES])))


def without_handlers(obstacle: bytes) -> Evidence:
    return Evidence(obstacle=_tidy(obstacle.decode(errors="replace")))


def _tidy(text: str) -> str:
    """Names come from the worker, and go into messages and logs."""
    return "".join(letter if letter.isprintable() else "?" for letter in text[:400])
