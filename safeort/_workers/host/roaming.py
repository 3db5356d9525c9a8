"""A routine's large tensors, which are somewhere else in shared memory from one run to the next.

The host writes where each one is into the lane's page. Callers drop their results, so the same few
places keep coming round, and the worker keeps what it has bound to each set of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import ndarray

from safeort._base.control import Companion, Control
from safeort._model.signature import DType
from safeort._model.values import Array
from safeort._workers.host import arena
from safeort._workers.protocol import page
from safeort._workers.protocol.messages import Spot

if TYPE_CHECKING:
    from safeort._workers.host.lane import Lane

MOST = (page.STATUS // 8 - page.SPOTS) // 2
_KEPT = 4


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: DType


def among(spots: dict[str, Any] | None) -> list[Tensor]:
    """Those of a request's tensors that are not in the page."""
    return [
        Tensor(name, spot[2], page.TYPES[spot[3]])
        for name, spot in (spots or {}).items()
        if spot is not None and spot[0]
    ]


def place(
    lane: Lane, inputs: list[Tensor], outputs: list[Tensor], feed: Any, control: Control | None
) -> list[Array] | None:
    """The host's half: the arrays that the worker will use, or None if it needs a message."""
    process, words, at, arrays = lane.process, lane.words, page.SPOTS, []
    for index, (name, shape, dtype) in enumerate(inputs + outputs):
        value = found = None
        if index < len(inputs):
            value = feed.get(name)
            if type(value) is not ndarray or value.dtype is not dtype or value.shape != shape:
                return None
            array, found = value, arena.locate(value, thoroughly=True)
        if found is None:
            if (taken := process.arena.take(shape, dtype)) is None:
                return None
            array, slot = taken
            found = slot.segment, slot.offset
        if not (number := process.ledger.known_as(found[0])):
            return None
        if value is not None and value is not array:
            arena.copy(value, array, control)
        words[at], words[at + 1] = number, found[1]
        arrays.append(array)
        at += 2
    return arrays


class Arrangement(NamedTuple):
    feed: dict[str, Any]
    places: dict[str, Any] | None
    control: Control  # with the companion that stands for the backend's binding to them


class Arrangements:
    """The worker's half."""

    def __init__(
        self,
        feed: dict[str, Any],
        places: dict[str, Any] | None,
        unpack: Callable[[Spot], Array],
    ) -> None:
        self._feed, self._places, self._unpack = feed, places, unpack
        self._inputs, self._outputs = among(feed), among(places)
        self._end = page.SPOTS + 2 * (len(self._inputs) + len(self._outputs))
        self.kept: dict[bytes, Arrangement] = {}

    def current(self, words: memoryview) -> Arrangement:
        where = words[page.SPOTS : self._end]
        kept, key = self.kept, where.tobytes()
        if (found := kept.get(key)) is None:
            if len(kept) >= _KEPT:
                kept.clear()
            found = kept[key] = self._arrange(iter(where.tolist()))
        return found

    def _arrange(self, numbers: Any) -> Arrangement:
        def unpack(spot: Any) -> Array | None:
            if spot is not None and spot[0]:
                spot = next(numbers), next(numbers), *spot[2:]
            return spot and self._unpack(spot)

        feed = {name: unpack(spot) for name, spot in self._feed.items()}
        places = self._places and {name: unpack(spot) for name, spot in self._places.items()}
        control = Control()
        control.plain, control.companion = True, Companion()
        return Arrangement(feed, places, control)
