"""For safeort.testing: a backend that is slow, or gives wrong numbers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from safeort._base import sync
from safeort._base.control import Control
from safeort._model import values
from safeort._model.recipe import Fake
from safeort._model.values import Feed, Places, Pointer, Value
from safeort._runtimes.protocol import Backend


class Flawed:
    def __init__(self, inner: Backend, flaws: Fake) -> None:
        self._inner, self._flaws = inner, flaws

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)

    def run(self, names: Sequence[str] | None, feed: Feed, control: Control | None) -> list[Value]:
        results = self._inner.run(names, feed, control)
        self._spoil(results, control)
        return results

    def run_into(self, outputs: Places, feed: Feed, control: Control | None) -> Sequence[Value]:
        results = self._inner.run_into(outputs, feed, control)
        self._spoil(results if type(results) is list else outputs.values(), control)
        return results

    def _spoil(self, results: Iterable[object], control: Control | None) -> None:
        until = sync.deadline_in(self._flaws.delay)
        while not sync.passed(until):
            sync.sleep(sync.remaining(until, sync.SLICE))
            if control is not None:
                control.check()
        for result in results if self._flaws.wrong else ():
            if isinstance(result, Pointer):
                result = values.at_address(result.address, result.element_type, result.shape)
            if isinstance(result, np.ndarray) and result.dtype.kind == "f":
                result += 1 + 2 * np.abs(np.nan_to_num(result)).max(initial=0)
            elif isinstance(result, np.ndarray) and result.dtype.kind in "iub":
                result ^= True
