"""What a call is for, and for whom: what is needed to report on it if it goes wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from safeort._base.control import Control
from safeort._model.values import WorkerTensor

Phase = Literal["start", "load", "run", "idle", "close"]


class Owner:
    """One loaded model, as its calls and its reports know it. It holds nothing large."""

    def __init__(
        self,
        device: str,
        name: str = "",
        context: Callable[[], Mapping[str, object]] = dict,
        *,
        accelerated: bool = False,
        shared: bool = False,
        timeout: float | None = None,
    ) -> None:
        self.device = device
        self.name = name
        self.context = context
        self.accelerated = accelerated
        self.shared = shared  # its workers serve other models too
        self.timeout = timeout  # for reading and writing its values on a device
        self.packages: dict[str, str] = {}  # the versions that its worker imported
        self.closing = Control()
        # For `late`:
        self.cold: set[int] = set()  # the replacement workers that have not yet finished a run
        self.missed_at = -math.inf  # when a run was last late
        self.served = True  # a run has succeeded since a worker was last ended for being late

    def bystander(self) -> Owner:
        """For calls that must go on when the model's own have been cancelled."""
        return Owner(self.device, self.name, self.context, shared=self.shared, timeout=self.timeout)


class Errand(NamedTuple):
    owner: Owner
    phase: Phase
    feed: Mapping[str, Any] | None = None
    rehearsed: bool = False
    writes: Literal["", "host", "device"] = ""  # to the caller's own memory, and where that is

    def without_data(self) -> Errand:
        """With the type and shape of each input in place of its content."""
        feed = dict(self.feed or {})
        return self._replace(feed={name: _describe(value) for name, value in feed.items()})


class _Described(dict[str, object]):
    """An input that has been through `without_data`."""


def _describe(value: Any) -> dict[str, object]:
    if isinstance(value, _Described):
        return value
    if isinstance(value, WorkerTensor):
        return _Described(type=value.data_type(), shape=value.shape())
    shape = getattr(value, "shape", None)
    kind = str(getattr(value, "dtype", type(value).__name__))
    return _Described(type=kind, shape=list(shape) if isinstance(shape, tuple) else None)
