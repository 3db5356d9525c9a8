"""The fast path of an isolated run: a request that repeats, but for its numbers.

Both ends of a lane keep views of the tensors in its page, so such a *routine* needs no message.
(For its large tensors, see `roaming`.) If it is quick, each side also watches the page for a moment
before it sleeps, and then no system call is made at all. A host that gives up watching always
rings, and a ring is always answered with a ring, so no wake-up can be lost. Only x86 orders memory
well enough to do without the ring.

A routine gives the results that `runs` would. Anything unusual goes that way instead.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from time import perf_counter as clock
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import ndarray

from safeort._base.control import Control
from safeort._model.settings import Settings
from safeort._model.values import Array
from safeort._system import native
from safeort._workers.host import arena, forecast, roaming
from safeort._workers.host.errand import Errand
from safeort._workers.protocol import codec
from safeort._workers.protocol.page import (
    ASKED,
    AWAKE,
    QUICK,
    REPLIED,
    TAKEN,
    UNUSUAL,
    WHICH,
    WRITTEN,
)

if TYPE_CHECKING:
    from safeort._runtimes.protocol import Backend
    from safeort._workers.host.lane import Lane

SPIN = 100e-6  # how long the worker watches the page, and the longest run that counts as quick
# Long enough for a sleeping worker to wake and answer. Were it less, the two sides could go on for
# ever, each falling asleep while the other wakes.
_HOST_SPIN = 3 * SPIN
_LONGEST_REST = 255
_LONG = 0.02

COLLECT: Any = object()  # the routine was run, but its outcome needs a message
_copy = ndarray.copy


class _Patience:
    """Whether to watch the page. Watching in vain may keep the other side off this very core, so
    each miss in a row doubles the number of calls that go without."""

    def __init__(self) -> None:
        self._rest = self._next_rest = 0

    def allows(self) -> bool:
        if not self._rest:
            return True
        self._rest -= 1
        return False

    def learn(self, paid_off: bool) -> None:
        self._rest = 0 if paid_off else self._next_rest
        self._next_rest = 0 if paid_off else min(2 * self._rest + 1, _LONGEST_REST)


class Routine:
    """The host's half."""

    def __init__(
        self,
        model: int,
        errand: Errand,
        names: list[str] | None,
        inputs: dict[str, Array],
        outputs: list[Array | None],
        large: tuple[list[roaming.Tensor], list[roaming.Tensor]],
        control: Control | None,
    ) -> None:
        """`inputs` and `outputs` are views in the page, with None for each large output."""
        self.errand = errand
        self.forecasts = bool(large[1])
        self._large = large if any(large) else None
        self._count = len(inputs) + len(large[0])
        self._model = model
        self._names = names
        self._inputs = [(name, view, view.shape, view.dtype) for name, view in inputs.items()]
        self._outputs: list[Any] = outputs
        self._stoppable = control is not None
        self._options = control and control.options
        self._raw = control is not None and control.raw is not None  # which may change unseen
        self._patience = _Patience()

    def run(self, lane: Lane, names: Any, feed: Any, control: Control | None) -> list[Any] | None:
        """None, with nothing sent, if the call is not the usual one."""
        if names is not self._names and (type(names) is not list or names != self._names):
            return None
        if control is not None or self._stoppable:
            if control is None or not self._stoppable or control.options is not self._options:
                return None
            if self._raw or control.raw is not None or control.companion is not None:
                return None
        if type(feed) is not dict or len(feed) != self._count:
            return None
        for name, view, shape, dtype in self._inputs:
            value = feed.get(name)
            if type(value) is not ndarray or value.dtype is not dtype or value.shape != shape:
                return None
            view[...] = value
        if self._large is not None:
            if (held := roaming.place(lane, *self._large, feed, control)) is None:
                return None
            lane.held = held
        words = lane.words
        lane.errand = self.errand
        words[WHICH] = self._model
        words[ASKED] = lane.tag = tag = lane.tag + 1
        if words[AWAKE]:
            until = clock() + _HOST_SPIN
            while words[REPLIED] != tag:
                if not words[AWAKE] or clock() > until:
                    self._ring(lane, tag, control)
                    break
        else:
            self._ring(lane, tag, control)
        if words[UNUSUAL]:
            return COLLECT  # type: ignore[no-any-return]
        lane.errand = lane.held = None
        if not self.forecasts:
            return list(map(_copy, self._outputs))
        filled = map(arena.hand_over, held[-len(self._large[1]) :])  # type: ignore[index]
        return [next(filled) if view is None else view.copy() for view in self._outputs]

    def _ring(self, lane: Lane, tag: int, control: Control | None) -> None:
        words = lane.words
        lane.send(codec.PREFIX.pack(tag, 0), [], control)
        if words[QUICK] and words[REPLIED] != tag and self._patience.allows():
            until = clock() + _HOST_SPIN
            while words[REPLIED] != tag and clock() < until:
                pass
            self._patience.learn(words[REPLIED] == tag)
        if lane.receive(control) or words[REPLIED] != tag:
            raise codec.GarbageError("a reply to no request")


class Rehearsed(NamedTuple):
    """The worker's half."""

    names: list[str] | None
    feed: dict[str, Array]
    outputs: list[tuple[int, Array, tuple[int, ...]]]  # the small ones: position, view and shape
    options: Settings | None
    stoppable: bool
    large: roaming.Arrangements | None


class Repertoire:
    """The routines of one lane, in the worker."""

    def __init__(
        self,
        words: memoryview,
        backend: Callable[[int], Backend],
        control: Callable[[Settings | None], Control],
        *,
        low_priority: bool,
    ) -> None:
        self.routines: dict[int, Rehearsed] = {}  # by model
        self.outcome: list[Any] | Exception = []  # of the last one, if it was unusual
        self.long = True  # the last one was, so the next is made in a way that can be cancelled
        self._words = words
        self._backend = backend
        self._control = control
        self._answered = 0
        self._patience = _Patience()
        self._may_spin = native.usable_cores() > 1 and not low_priority
        self._may_watch = sys.platform == "win32" and "AMD64" in sys.version
        if sys.platform != "win32":
            self._may_watch = os.uname().machine == "x86_64"

    def serve(self) -> None:
        """Run the routine that has been asked for, unless that has been done."""
        words = self._words
        tag = words[ASKED]
        if tag == self._answered:
            return
        words[TAKEN] = self._answered = tag
        began, model, unusual = clock(), words[WHICH], True
        try:
            names, feed, outputs, options, stoppable, large = self.routines[model]
            control = self._control(options) if stoppable or self.long else None
            results: Any
            if large is None:
                results, usual = self._backend(model).run(names, feed, control), True
            else:
                results, usual = self._run_large(self._backend(model), names, large, control)
            for index, view, shape in outputs:
                result = results[index]
                if type(result) is not ndarray or result.shape != shape:
                    usual = False
                    break
                view[...] = result
            if not usual:
                self.outcome = list(results)
            unusual = not usual
        except Exception as error:
            self.outcome = error
        words[UNUSUAL] = unusual
        took = clock() - began
        words[QUICK], self.long = self._may_spin and took < SPIN, took > _LONG
        words[REPLIED] = tag

    def _run_large(
        self, backend: Backend, names: Any, large: roaming.Arrangements, control: Control | None
    ) -> tuple[Sequence[Any], bool]:
        """The results, and whether each large one is in its place."""
        feed, places, standing = large.current(self._words)
        if places is None:
            return backend.run(names, feed, control), True
        if control is not None:
            control.companion = standing.companion
        results = forecast.run(backend, "run", places, feed, control or standing)
        pairs = zip(results, places.values(), strict=True) if type(results) is list else ()
        return results, all(place is None or result is place for result, place in pairs)

    def release(self) -> None:
        """Let go of shared memory, since the host has freed some. From any thread."""
        for routine in list(self.routines.values()):
            if routine.large is not None:
                routine.large.kept = {}

    def linger(self, frames_read: int) -> None:
        """Serve quick routines for as long as they keep coming."""
        words = self._words
        if not words[QUICK] or words[WRITTEN] > frames_read or not self._patience.allows():
            return
        words[AWAKE] = self._may_watch
        until, paid_off = clock() + SPIN, False
        while words[QUICK] and words[WRITTEN] <= frames_read:
            if self._may_watch and words[ASKED] != self._answered:
                paid_off |= clock() < until  # later, this thread had lost its core to the host
                self.serve()
                until = clock() + SPIN
            elif clock() > until:
                break
        words[AWAKE] = False
        self._patience.learn(paid_off or (clock() < until and words[WRITTEN] > frames_read))
