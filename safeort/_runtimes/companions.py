"""The native objects that one backend keeps for its callers' companions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from safeort._base import sync
from safeort._base.control import Companion

T = TypeVar("T")


class Companions(Generic[T]):
    """Each goes when its companion does, or when the backend closes."""

    def __init__(self) -> None:
        self._key = object()
        self._served: sync.Registry[Companion] = sync.Registry()

    def of(self, companion: Companion, make: Callable[[], T]) -> T:
        native: T | None = companion.natives.get(self._key)
        if native is None:
            self._served.add(companion)
            native = companion.natives[self._key] = make()
        return native

    def find(self, companion: Companion) -> T | None:
        return companion.natives.get(self._key)

    def drop(self, companion: Companion) -> None:
        companion.natives.pop(self._key, None)

    def all(self) -> list[T]:
        found = [companion.natives.get(self._key) for companion in self._served.items()]
        return [native for native in found if native is not None]

    def clear(self) -> None:
        for companion in self._served.items():
            self.drop(companion)
