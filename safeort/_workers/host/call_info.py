"""What a call is for, and for whom: what is needed to report on it if it goes wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from safeort._base.control import Control
from safeort._model.values import Feed, WorkerTensor
from safeort._workers.protocol import messages, page

Phase = Literal["start", "load", "run", "idle", "close"]


class Owner:
    """One loaded model, as its calls and its reports know it. It holds nothing large."""

    def __init__(
        self,
        device: str,
        name: str = "",
        context: Callable[[], Mapping[str, object]] = dict,
        *,
        shared: bool = False,
        timeout: float | None = None,
    ) -> None:
        self.device = device
        self.name = name
        self.context = context
        self.shared = shared  # its workers serve other models too
        self.timeout = timeout  # for reading and writing its values on a device
        self.packages: dict[str, str] = {}  # the versions that its worker imported
        self.closing = Control()
        # The rest decides how long a late run is given. See `abandoned`.
        self.accelerated = False
        self.load_timeout: float | None = None
        self.cold: set[int] = set()  # the workers whose first run may be slow, and is yet to finish
        self.missed_at = -math.inf  # when a run was last late
        self.served = True  # a run has succeeded since a worker was last ended for being late

    def after_close(self) -> Owner:
        """For calls that must go on when the model's own have been cancelled."""
        return Owner(self.device, self.name, self.context, shared=self.shared, timeout=self.timeout)


class CallInfo(NamedTuple):
    owner: Owner
    phase: Phase
    feed: Feed | None = None
    rehearsed: bool = False
    writes: Literal["", "host", "device"] = ""  # to the caller's own memory, and where that is

    def without_data(self) -> CallInfo:
        """With the type and shape of each input in place of its content."""
        feed = dict(self.feed or {})
        return self._replace(feed={name: _describe(value) for name, value in feed.items()})


class LaneStatus:
    """What a lane is doing, which is how a worker's death is traced to a call."""

    def __init__(self, lane_page: memoryview | None) -> None:
        self.number = next(messages.numbers)
        self.page = lane_page
        self.words = page.words_of(lane_page)
        self.tag = 0  # of the latest request
        self.info: CallInfo | None = None  # for as long as the worker may be at work on that

    def working(self) -> bool:
        """Whether the worker has begun on the latest request, and not finished."""
        words = self.words
        return self.page is None or words[page.TAKEN] == self.tag != words[page.REPLIED]


def _describe(value: object) -> dict[str, object]:
    if isinstance(value, WorkerTensor):
        return {"type": value.data_type(), "shape": value.shape()}
    shape = getattr(value, "shape", None)
    kind = str(getattr(value, "dtype", type(value).__name__))
    return {"type": kind, "shape": list(shape) if isinstance(shape, tuple) else None}
