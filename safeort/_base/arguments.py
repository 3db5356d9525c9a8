"""Checking arguments, with messages that name the remedy."""

from __future__ import annotations

import inspect
import math
import numbers
import operator
from collections.abc import Collection, Iterable
from typing import Any

_REAL = (float, int, numbers.Real)  # the first two are quick to test for


def nearest(name: object, known: Iterable[str]) -> str | None:
    import difflib

    folded = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(str(name)[:200].lower(), folded, n=1)
    return folded[matches[0]] if matches else None


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known name is close."""
    match = nearest(name, known)
    return f" Did you mean {match!r}?" if match else ""


def listing(names: Collection[str], most: int = 12) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:most]) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def reject_unknown(function: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(
                f"{function}() got an unexpected keyword argument {name!r}.{suggest(name, known)}"
            )


def seconds(name: str, value: object, *, zero: bool = False) -> float | None:
    """A duration, or None for no limit."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, _REAL):
        raise TypeError(f"{name} must be a number of seconds or None, not {value!r}")
    duration = float(value)
    if not (duration > 0 or (zero and duration == 0)):
        least = "0 or more" if zero else "more than 0"
        raise ValueError(f"{name} must be {least} seconds, or None for no limit; got {value!r}")
    return None if math.isinf(duration) else duration


def integer(name: str, value: Any, low: int, high: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}; got {number}")
    return number


def flag(name: str, value: object) -> bool:
    """Refuses strings, because "false" is true."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {value!r}")
    return str(value)


def callback(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}")
    if inspect.iscoroutinefunction(value):
        raise TypeError(
            f"{name} must be an ordinary function, because it may be called on any thread. To "
            "reach a loop from it, use loop.call_soon_threadsafe()."
        )
