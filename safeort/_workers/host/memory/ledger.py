"""The host's record of what a worker holds in its table."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from safeort._base import sync
from safeort._workers.protocol import messages


class Entry(weakref.ref[Any]):
    """The worker keeps its object for as long as the host keeps this one."""

    __slots__ = ("key", "known", "number")
    key: int
    number: int
    known: bool  # a request that brought it has been answered


class Ledger:
    """`gone` gets the entry of each object that the host drops. It must be written in C."""

    def __init__(self, gone: Callable[[Entry], object]) -> None:
        self._gone = gone
        self._by_id: dict[int, Entry] = {}
        self._by_number: dict[int, Entry] = {}
        self._lock = sync.Lock()

    def entry(self, thing: object, number: int = 0) -> Entry:
        """`number` is for an object that the worker made."""
        entry = self._by_id.get(id(thing))
        if entry is not None and entry() is thing:
            return entry
        with self._lock:
            entry = self._by_id.get(id(thing))
            if entry is None or entry() is not thing:
                number = number or next(messages.numbers)
                entry = Entry(thing, self._gone)
                entry.key, entry.number, entry.known = id(thing), number, number < 0
                self._by_id[entry.key] = self._by_number[number] = entry
            return entry

    def known_as(self, thing: object) -> int:
        """The number of an object that the worker is sure to have, or 0."""
        entry = self._by_id.get(id(thing))
        return entry.number if entry is not None and entry.known and entry() is thing else 0

    def remove(self, entry: Entry) -> None:
        with self._lock:
            self._by_number.pop(entry.number, None)
            if self._by_id.get(entry.key) is entry:
                del self._by_id[entry.key]

    def holds_device_values(self) -> bool:
        return any(number < 0 for number in list(self._by_number))

    def clear(self) -> None:
        self._by_id, self._by_number = {}, {}
