"""What stands in front of a backend when something needs to see its calls.

A model that is not verified, can't move and has no state is served without one.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from safeort._base import sync
from safeort._base.control import Companion, Control, locked
from safeort._engine.admission.verification import Checker
from safeort._engine.calls import Invoke, Run
from safeort._model.values import Feed, Places
from safeort._runtimes.protocol import Backend
from safeort.errors import SafeOrtError


class Monitor:
    """`served` is told of each run that has succeeded, and of how long it took."""

    def __init__(
        self,
        inner: Backend,
        checker: Checker | None,
        wrong: Callable[[SafeOrtError], object],
        served: Callable[[Run, float], object] | None,
    ) -> None:
        self._inner, self._checker, self._wrong, self._served = inner, checker, wrong, served
        self._stateful = inner.placement.stateful
        self._turn = sync.Lock()
        self._shared_state = Companion()
        self.sequences: sync.Registry[Companion] = sync.Registry()  # whose state is not fresh

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def run(self, names: Sequence[str] | None, feed: Feed, control: Control | None) -> Any:
        return self._enter(Run(names, feed), control)

    def run_into(self, outputs: Places, feed: Feed, control: Control | None) -> Any:
        return self._enter(Run.into(outputs, feed), control)

    def call(self, method: str, arguments: tuple[object, ...], control: Control | None) -> Any:
        return self._enter(Invoke(method, arguments), control)

    def _enter(self, call: Run | Invoke, control: Control | None) -> Any:
        if self._stateful:  # in turn, so that it is known which run met the fresh state
            check = control.check if control else lambda: None
            return locked(self._turn, check, self._in_sequence, call, control)
        return self._serve(call, control, True)

    def _in_sequence(self, call: Run | Invoke, control: Control | None) -> Any:
        own = control.companion if control and control.companion else None
        sequence = own if own and own.own_state else self._shared_state
        fresh = sequence not in self.sequences.items()
        if isinstance(call, Run) or sequence is own:
            self.sequences.add(sequence)
        result = self._serve(call, control, fresh)
        if call.resets:
            self.sequences.discard(sequence)
        return result

    def _serve(self, call: Run | Invoke, control: Control | None, fresh: bool) -> Any:
        if not isinstance(call, Run):
            return call.on(self._inner, control)
        began = time.perf_counter()
        if self._checker is not None and fresh:
            results = self._checker.serve(call, control, self._inner, self._wrong)
        else:
            results = call.on(self._inner, control)
        if self._served is not None:
            self._served(call, time.perf_counter() - began)
        return results
