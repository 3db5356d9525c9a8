"""The request on which a device is tried before it takes over.

Without a `warmup`, a model keeps one request in memory: its first, or one that a device failed on.
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import numpy as np

from safeort._base.control import Control
from safeort._engine.admission.loader import Loaded, Loader
from safeort._engine.admission.trials import on_the_host
from safeort._engine.admission.verification import size_of
from safeort._engine.calls import Run
from safeort._engine.gate import SHUT
from safeort._model.signature import DTYPES, Signature, element_of
from safeort._runtimes.protocol import WARMING, Backend
from safeort.errors import ClosedError, SafeOrtError


class Sample:
    """The warm-up, or else a real request. It is kept in memory only."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._request: Run | None = None

    @property
    def call(self) -> Run | None:
        warmup = self._loader.plan.warmup
        return self._request if warmup is None else Run(None, warmup)

    def keep(self, call: Run) -> None:
        if self._loader.plan.warmup is None:
            with contextlib.suppress(SafeOrtError):
                self._request = on_the_host(call)

    def times_larger(self, call: Run) -> float:
        """How much more work `call` may be than the sample. Attention grows with the square."""
        mine, theirs = (sum(map(size_of, each.feed.values())) for each in (self.call or call, call))
        return max(1.0, theirs / max(mine, 1)) ** 2


class _Rehearsal(NamedTuple):
    """A run that goes past any monitor, and leaves no state behind."""

    call: Run
    backend: Backend

    def on(self, _: object, control: Control) -> list[object]:
        control.options = WARMING
        results = list(self.call.on(self.backend, control))
        control.check()
        if self.backend.placement.stateful:
            self.backend.call("reset_state", (), None)
        return results


def rehearse(loaded: Loaded, call: Run, control: Control) -> list[object]:
    """For a copy that doesn't serve yet, or whose model is pure."""
    results: list[object] = loaded.gate.enter(_Rehearsal(call, loaded.backend), control)
    if results is SHUT:
        raise ClosedError("The model was unloaded while it was being tried.")
    return results


def made_up(signature: Signature) -> Run | None:
    """The smallest request, which is good only for having shaders compiled."""
    feed = {}
    for name, kind, shape in signature.inputs:
        dtype = DTYPES.get(element_of(kind) or "")
        if dtype is None or dtype.hasobject:
            return None
        feed[name] = np.ones([size if isinstance(size, int) else 1 for size in shape], dtype)
    return Run(None, feed)
