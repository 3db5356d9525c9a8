"""Names that know when their model has gone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import overload

from safeort._model.signature import Signature
from safeort.errors import OwnershipError, StaleHandleError


class Names(Sequence[str]):
    """A model's input or output names: an immutable sequence, accepted as `output_names`.

    It is valid while the session's model has these names. After a swap that changes them, any use
    raises StaleHandleError; after close, ClosedError. `list(names)` is a copy that never expires.
    """

    __slots__ = ("_kind", "_names", "_signature")

    def __init__(self, signature: Callable[[], Signature], kind: str) -> None:
        self._signature = signature
        self._kind = kind
        self._names = self._current()

    def _current(self) -> tuple[str, ...]:
        return tuple([port.name for port in getattr(self._signature(), self._kind + "s")])

    def _live(self) -> tuple[str, ...]:
        if (current := self._current()) != self._names:
            raise StaleHandleError(
                f"These {self._kind} names, {list(self._names)}, are stale: after a swap the "
                f"model's are {list(current)}. Read session.{self._kind}_names again, or use "
                "session.borrow() to keep one model for a while."
            )
        return self._names

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[str, ...]: ...
    def __getitem__(self, index: int | slice) -> str | tuple[str, ...]:
        return self._live()[index]

    def __len__(self) -> int:
        return len(self._live())

    def __iter__(self) -> Iterator[str]:
        return iter(self._live())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Names | list | tuple):
            return NotImplemented
        return self._live() == tuple(other)

    def __hash__(self) -> int:
        return hash(self._live())

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, (self._live(),)

    def __repr__(self) -> str:
        try:
            return f"Names({list(self._live())})"
        except OwnershipError as error:
            state = "stale" if isinstance(error, StaleHandleError) else "closed"
            return f"<{state} Names({list(self._names)})>"
