"""A worker that takes calls: it lends each a lane, and gives idle lanes back to the system."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from safeort._base import forks, sync, timers
from safeort._base.control import Control
from safeort._base.sync import get_ident
from safeort._workers.host import abandoned, turns
from safeort._workers.host.call_info import Owner
from safeort._workers.host.lane import NO_DESCRIPTORS, Lane
from safeort._workers.host.memory.arena import Arena
from safeort._workers.host.process import Process, start_failure
from safeort._workers.protocol import codec, page
from safeort.errors import SafeOrtError

T = TypeVar("T")

_IDLE_FOR = 1.0  # a lane that goes unused for this long is closed, unless it is the last
_MOST_KEPT = 16  # so many threads can each keep a lane of their own


class Worker(Process):
    def __init__(self, arena: Arena, on_death: Callable[[Worker], object]) -> None:
        super().__init__(arena, on_death)
        self._idle: list[Lane] = []  # the most recently used last
        self._kept: dict[int, Lane] = {}  # idle too, but for one thread alone
        self._timer: timers.Timer | None = None
        self.libraries = sync.Once()  # claimed by their record, if the pool's libraries are here
        _Lanes.workers.add(self)

    def call(
        self,
        claim: int,
        owner: Owner,
        control: Control | None,
        act: Callable[[Lane, Any, Any, Control | None], T],
        first: object = None,
        second: object = None,
        keep: bool = False,
    ) -> T:
        """Wait for `claim`'s turn, then lend `act` a lane.

        Such of a thread's calls as have `keep` get the same lane, and so the same worker's thread.
        """
        queue, pin, lane = self.turns, object(), None
        calls = queue.calls
        if control is not None and control.alone:
            claim = turns.ALONE_BUT_FOR_LIBRARIES
        try:
            calls[pin] = claim, get_ident()
            if len(calls) > 1 or queue.abandoned:
                self._await_turn(pin, owner, control)
            if self.death is not None:
                self.check(owner, control)
            if keep:
                lane = self._kept.pop(get_ident(), None)
                keep = lane is not None or len(self._kept) < min(_MOST_KEPT, _most_lanes() / 2)
            try:
                lane = lane or self._idle.pop()
            except IndexError:
                lane = self._await_lane(pin, owner, control)
            lane.pin = pin
            return act(lane, first, second, control)
        except codec.GarbageError as garbage:
            assert lane is not None
            raise self.distrust(garbage, lane, owner) from None
        finally:
            calls.pop(pin, None)
            if lane is not None:
                if lane.info is not None:
                    abandoned.give_up(lane, claim, control)
                elif keep:
                    self._release(get_ident())  # that of a signal handler's call
                    self._kept[get_ident()] = lane
                else:
                    self._idle.append(lane)
            if queue.waiters:
                queue.wake()

    def _release(self, thread: int) -> None:
        if lane := self._kept.pop(thread, None):
            self._idle.append(lane)

    def distrust(self, garbage: codec.GarbageError, lane: Lane, owner: Owner) -> SafeOrtError:
        """End the worker for what it has sent, and return the error for that lane's caller."""
        self.condemn(f"corrupt reply: {garbage}", culprit=lane)
        self.ended.wait(math.inf)
        assert self.death is not None
        return self.death.for_caller(lane.number, owner)

    def load(self) -> float:
        """How busy it is, for choosing among workers."""
        if self.dying or self.death is not None:
            return math.inf
        return len(self.turns.calls) + turns.MOST_AT_ONCE * len(self.turns.abandoned)

    def forget_prepared(self, model: int) -> None:
        for lane in self._lanes():
            lane.prepared.pop(model, None)

    def _lanes(self) -> list[Lane]:
        """Those that have not been abandoned, oldest first."""
        lanes = [lane for lane in list(self.lanes) if isinstance(lane, Lane)]
        return [lane for lane in lanes if not lane.words[page.ABANDONED]]

    def _await_turn(self, pin: object, owner: Owner, control: Control | None) -> None:
        deadline = control.deadline if control else None
        self.turns.wait(pin, deadline, lambda: self.check(owner, control))

    def _await_lane(self, pin: object, owner: Owner, control: Control | None) -> Lane:
        """A new lane. If descriptors are short, the calls take turns on the lanes that exist."""
        while (lane := self._open_lane(pin, owner)) is None:
            self.turns.most = max(1, len(self._lanes()))
            self._await_turn(pin, owner, control)
            with contextlib.suppress(IndexError):
                return self._idle.pop()
            self.check(owner, control)
            sync.sleep(0.001)
        return lane

    def _open_lane(self, pin: object, owner: Owner) -> Lane | None:
        """None if no descriptor can be spared, and another call will give a lane back."""
        me = get_ident()
        for lane in self._lanes():
            user = lane.pin
            if lane.info and user is not None and user not in self.turns.calls and lane.pin is user:
                abandoned.give_up(lane, turns.FREE, None)  # its caller was interrupted as it left
        with _Lanes.lock:
            calls = self.turns.calls.copy()
            others = any(calls.get(each.pin, (0, me))[1] != me for each in self._lanes())
            others |= bool(self._idle)
            if others and sum(len(each.lanes) for each in _Lanes.workers.items()) >= _most_lanes():
                return None
            try:
                lane = self._new_lane()
            except OSError as error:
                sync.pass_on_interrupt(error)
                self.check(owner, None)
                if others and error.errno in NO_DESCRIPTORS:
                    return None
                raise start_failure(owner.device, error) from error
            lane.pin, self.lanes[lane] = pin, None
            if self._timer is None and len(self.lanes) > 1:
                self._close_idle_lanes({})
            return lane

    def _new_lane(self) -> Lane:
        try:
            return Lane(self)
        except OSError as error:
            if error.errno not in NO_DESCRIPTORS:
                raise
        for worker in _Lanes.workers.items():
            for lane in worker._lanes()[1:]:
                worker._close(lane)
        return Lane(self)

    def _close_idle_lanes(self, tags: dict[Lane, int]) -> None:
        """`tags` are those that the lanes had a while ago. The oldest lane stays, because the
        worker's main thread serves it."""
        for thread in self._kept.copy().keys() - sys._current_frames().keys() if self._kept else ():
            self._release(thread)
        for lane in self._lanes()[1:]:
            if tags.get(lane) == lane.tag:
                self._close(lane)
        self.turns.most, self._timer = turns.MOST_AT_ONCE, None
        if len(tags := {lane: lane.tag for lane in self._lanes()}) > 1 and self.death is None:
            self._timer = timers.after(_IDLE_FOR, lambda: self._close_idle_lanes(tags))

    def _close(self, lane: Lane) -> None:
        with contextlib.suppress(ValueError):  # a call has it
            self._idle.remove(lane)
            self.lanes.pop(lane, None)
            lane.channel.hang_up()
            lane.channel.close()

    def close_lanes(self) -> None:
        """Now, and not when they are dropped: an exception that a caller keeps may hold one."""
        if (timer := self._timer) is not None:
            timer.cancel()
        for thread in list(self._kept):
            self._release(thread)
        for lane in list(self._idle):
            self._close(lane)
        super().close_lanes()


class _Lanes:
    workers: sync.Registry[Worker] = sync.Registry()
    lock = sync.Lock()

    @classmethod
    def reset(cls) -> None:
        cls.workers, cls.lock = sync.Registry(), sync.Lock()


forks.after_fork(_Lanes.reset)


def _most_lanes() -> float:
    """In the whole process. Each takes a descriptor, and three while it is being opened."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit // 8 if limit > 0 else math.inf
