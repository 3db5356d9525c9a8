"""A call whose caller has left, by its deadline, by cancelling or by Ctrl-C.

Its lane is never used again. The run is asked to stop, and its worker is ended if it doesn't do so
at once. But a slow run is no hung run: a new worker's first is always slow, and a deadline may just
be too tight for a device. In those cases the run gets time to finish, and only then is it a hang.
"""

from __future__ import annotations

import sys
import time

from safeort._base import sync, timers
from safeort._base.control import Control
from safeort._base.faults import Fault
from safeort._system import processes
from safeort._workers.host import turns
from safeort._workers.host.call_info import CallInfo, Owner
from safeort._workers.host.lane import Lane
from safeort._workers.protocol import messages, page
from safeort.errors import DeadlineError

GRACE = 0.03  # for a late run to stop by itself, which saves loading the model again
COLLECTING = 6.0  # the longest that it takes to see where a worker is stuck, and end it
PATIENCE = 3.0  # for a slow run to finish, besides twice its timeout
_COMPILING = 60.0  # the most that it gets if the worker goes on computing, as a compiler does
_DOUBT = 300.0  # for how long after a late run an accelerator's next one is given that time
_FOR_OTHERS = {"run": 1.0, "load": 10.0}  # for a cancelled call, if other models share the worker
_FOR_STATE = 300.0  # or if the worker keeps a state, or values on a device


def give_up(lane: Lane, claim: int, control: Control | None) -> None:
    """Returns at once after an interrupt, and otherwise within the grace.

    It waits for the outcome if the run could still write to the caller's memory, and for a late
    load, whose error is given the place where the worker was stuck.
    """
    process, info = lane.process, lane.info
    lane.pin = None
    lane.words[page.ABANDONED] = 1
    lane.channel.hang_up()
    if info is None or process.death is not None:
        return
    missed = control if control is not None and control.reason == "deadline" else None
    late_load = missed is not None and missed.what == "load"
    patience = 0 if late_load else _patience(lane, info, missed)
    # A worker that is about to be ended takes no new call.
    process.turns.abandoned[lane] = claim if patience and not info.writes else turns.ALONE
    decided = sync.Latch()
    try:
        watcher = sync.start_thread("late", _watch, lane, info, patience, bool(missed), decided)
    except RuntimeError:
        process.end()
        return
    if late_load or info.writes == "host":
        watcher.join(patience + COLLECTING)
        if process.death is not None:
            process.exited.wait(GRACE)
    elif not patience and control is not None and control.reason is not None:
        decided.wait(2 * GRACE)
    news = process.death.for_owner(info.owner) if late_load and process.death else None
    if isinstance(error := sys.exception(), DeadlineError) and isinstance(news, DeadlineError):
        error.native_stack, error._context = news.native_stack, news._context


def is_excused(owner: Owner, lane: Lane) -> bool:
    """Whether a run that missed its deadline now would be given time to finish."""
    again = owner.accelerated and time.perf_counter() - owner.missed_at < _DOUBT
    return again or lane.process.pid in owner.cold


def _patience(lane: Lane, info: CallInfo, missed: Control | None) -> float:
    """How long the call may go on before its worker is ended. With 0, it gets only the grace."""
    owner = info.owner
    if info.rehearsed or lane.page is None:
        return 0
    if missed is None and lane.process.irreplaceable():
        return _FOR_STATE
    if missed is None:
        return _FOR_OTHERS.get(info.phase, 0) if owner.shared and info.writes != "host" else 0
    excused, owner.missed_at = is_excused(owner, lane), time.perf_counter()
    if not excused or info.writes == "host":
        return 0
    # An accelerator compiles during its first run, so that run gets as long as a load would.
    compiling = owner.accelerated and lane.process.pid in owner.cold
    return max(PATIENCE + 2 * (missed.timeout or 0), compiling * (owner.load_timeout or 0))


def _watch(lane: Lane, info: CallInfo, patience: float, late: bool, decided: sync.Latch) -> None:
    process, owner = lane.process, info.owner
    try:
        if _finishes(lane, info, patience, late):
            if lane.words[page.REPLIED] == lane.tag:
                owner.cold.discard(process.pid)
            process.lanes.pop(lane, None)
            return
        process.dying = True
        decided.set()
        if not late:
            process.end()
            return
        fault: Fault = "late"
        if info.rehearsed:
            fault = "rehearsed"
        elif patience:
            fault = "hang" if owner.served else "wedged"
        owner.served = False
        process.end_late(lane, fault)
    finally:
        process.turns.abandoned.pop(lane, None)
        process.turns.wake()
        decided.set()
        lane.channel.close()


def _finishes(lane: Lane, info: CallInfo, patience: float, late: bool) -> bool:
    process, stopwatch, began = lane.process, timers.Stopwatch(), time.perf_counter()
    # A new worker's first run is left to finish, or else every run would be a first one.
    if not (late and patience and process.pid in info.owner.cold):
        process.post(messages.Cancel(lane.number))
    limit, looked = patience or GRACE, 0.0
    spent = processes.cpu_seconds(process.pid) if patience else 0
    while not lane.words[page.GONE]:
        began += stopwatch.slept()
        waited = time.perf_counter() - began
        if waited >= limit:
            before, spent = spent, processes.cpu_seconds(process.pid)
            alone = process.turns.waiters.keys() == process.turns.calls.keys()
            computing = alone and spent - before > (waited - looked) / 4
            if not (late and patience and computing and waited < _COMPILING):
                return False
            limit, looked = waited + 1, waited
        if process.ended.wait(min(0.001 + waited / 20, sync.SLICE)):
            break
    return process.death is None
