"""What stands in front of a backend when something needs to see its calls.

A model that is not verified, can't move and has no state is served without one.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from safeort._base import sync
from safeort._base.control import Companion, Control, locked
from safeort._engine.admission.loader import Loaded
from safeort._engine.admission.verification import Checker, Wrong
from safeort._engine.calls import Invoke, Run
from safeort._model.values import Feed, Places
from safeort.errors import InvalidInputError


class Monitor:
    """`served` is told of each run that has succeeded, and of how long it took."""

    def __init__(
        self,
        loaded: Loaded,
        checker: Checker | None,
        wrong: Wrong,
        served: Callable[[Run, float], object] | None,
    ) -> None:
        self._gate, self._inner = loaded.gate, loaded.backend
        self._checker, self._wrong, self._served = checker, wrong, served
        self._stateful = self._inner.placement.stateful
        self._turn = sync.Lock()
        self._shared_state = Companion()
        self._variables: set[object] = set()  # the model's, once somebody has asked for them
        # The states that are not fresh, each with the variables that have been reset since.
        self.sequences = weakref.WeakKeyDictionary[Companion, set[object]]()

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)

    def run(self, names: Sequence[str] | None, feed: Feed, control: Control | None) -> object:
        return self._enter(Run(names, feed), control)

    def run_into(self, outputs: Places, feed: Feed, control: Control | None) -> object:
        return self._enter(Run.into(outputs, feed), control)

    def call(self, method: str, arguments: tuple[object, ...], control: Control | None) -> object:
        return self._enter(Invoke(method, arguments), control)

    def _enter(self, call: Run | Invoke, control: Control | None) -> object:
        if self._stateful:  # in turn, so that it is known which run met the fresh state
            check = control.check if control else lambda: None
            return locked(self._turn, check, self._in_sequence, call, control)
        return self._serve(call, control, True)

    def _in_sequence(self, call: Run | Invoke, control: Control | None) -> object:
        own = control.companion if control and control.companion else None
        sequence = own if own and own.own_state else self._shared_state
        before = self.sequences.get(sequence)
        if call.changes_state:
            self.sequences[sequence] = set()
        try:
            result = self._serve(call, control, before is None)
        except InvalidInputError:
            if before is None:  # it was refused before it ran
                self.sequences.pop(sequence, None)
            raise
        if isinstance(call, Invoke) and call.method == "query_state":
            self._variables = set(result)
        if isinstance(call, Invoke) and call.method == "reset_variable" and before is not None:
            before.update(call.arguments)
        if call.resets or (before and self.sequences[sequence] >= self._variables):
            self.sequences.pop(sequence, None)
            sequence.state_in = None
        return result

    def _serve(self, call: Run | Invoke, control: Control | None, fresh: bool) -> Any:
        if not isinstance(call, Run):
            return call.on(self._inner, control)
        began = time.perf_counter()
        if self._checker is not None and fresh:
            results = self._checker.serve(call, control, self._inner, self._gate, self._wrong)
        else:
            results = call.on(self._inner, control)
        if self._served is not None:
            self._served(call, time.perf_counter() - began)
        return results
