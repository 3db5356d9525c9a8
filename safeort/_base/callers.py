"""Pointing messages at the user's code, not at ours."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

_shown: dict[str | tuple[str, type[Warning], int], int] = {}  # as a module's `__warningregistry__`


def _ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("safeort", "contextlib")


def _first_outside() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and _ours(frame):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def call_site() -> str:
    """The file and line of the user's code that is calling safeort."""
    frame, _ = _first_outside()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, depth = _first_outside()
    if _ours(frame):  # one of our threads, where no line of the user's is to blame
        warnings.warn_explicit(message, category, "<safeort>", 0, "safeort", _shown)
    else:
        warnings.warn(message, category, stacklevel=depth)
