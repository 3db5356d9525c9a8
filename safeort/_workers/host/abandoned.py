"""A call whose caller has left, by its deadline, by cancelling or by Ctrl-C.

Its lane is never used again. The run is asked to stop, and its worker is ended if it doesn't do so
at once. But a slow run is no hung run: a new worker's first is always slow, and a deadline may just
be too tight for a device. In those cases the run gets time to finish, and only then is it a hang.
"""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

from safeort._base import sync
from safeort._base.control import Control
from safeort._base.faults import Fault
from safeort._system import processes
from safeort._workers.host import turns
from safeort._workers.host.errand import Errand, Owner
from safeort._workers.protocol import messages, page
from safeort.errors import DeadlineError

if TYPE_CHECKING:
    from safeort._workers.host.lane import Lane

GRACE = 0.03  # for a late run to stop by itself, which saves loading the model again
COLLECTING = 6.0  # the longest that it takes to see where a worker is stuck, and end it
PATIENCE = 3.0  # for a slow run to finish, besides twice its timeout
_COMPILING = 60.0  # the most that it gets if the worker goes on computing, as a compiler does
_DOUBT = 300.0  # for how long after a late run an accelerator's next one is given that time
_FOR_OTHERS = {"run": 1.0, "load": 10.0}  # for a cancelled call, if other models share the worker
_FOR_STATE = 300.0  # or if the worker keeps a state, or values on a device


def abandon(lane: Lane, claim: int, control: Control | None) -> None:
    """Returns at once after an interrupt, and otherwise within the grace.

    It waits for the outcome if the run could still write to the caller's memory, and for a late
    load, whose error is given the place where the worker was stuck.
    """
    process, errand = lane.process, lane.errand
    lane.pin = None
    lane.words[page.ABANDONED] = 1
    lane.channel.hang_up()
    if errand is None or process.death is not None:
        return
    late = control is not None and control.reason == "deadline"
    loading = late and control is not None and control.what == "load"
    patience = 0 if loading else _patience(lane, errand, control if late else None)
    # A worker that is about to be ended takes no new call.
    process.turns.lingering[lane] = claim if patience and not errand.writes else turns.ALONE
    decided = sync.Latch()
    try:
        watcher = sync.start_thread("late", _watch, lane, errand, patience, late, decided)
    except RuntimeError:
        process.end()
        return
    if loading or errand.writes == "host":
        watcher.join(COLLECTING)
        if process.death is not None:
            process.exited.wait(GRACE)
    elif not patience and control is not None and control.reason is not None:
        decided.wait(2 * GRACE)
    if loading and process.death and isinstance(error := sys.exception(), DeadlineError):  # noqa: SIM102
        if isinstance(news := process.death.for_owner(errand.owner), DeadlineError):
            error.native_stack, error._context = news.native_stack, news._context


def is_excused(owner: Owner, lane: Lane) -> bool:
    """Whether a run that missed its deadline now would be given time to finish."""
    again = owner.accelerated and time.perf_counter() - owner.missed_at < _DOUBT
    return again or lane.process.pid in owner.cold


def _patience(lane: Lane, errand: Errand, missed: Control | None) -> float:
    owner = errand.owner
    if missed is not None and errand.phase == "run":
        excused = is_excused(owner, lane)
        if not errand.rehearsed:
            owner.missed_at = time.perf_counter()
        patience = PATIENCE + 2 * (missed.timeout or 0) if excused else 0
    elif missed is None and lane.process.irreplaceable():
        patience = _FOR_STATE
    else:
        patience = _FOR_OTHERS.get(errand.phase, 0) if owner.shared and missed is None else 0
    return 0 if errand.rehearsed or errand.writes == "host" or lane.page is None else patience


def _watch(lane: Lane, errand: Errand, patience: float, late: bool, decided: sync.Latch) -> None:
    process, owner = lane.process, errand.owner
    try:
        if _finishes(lane, errand, patience, late):
            if lane.words[page.REPLIED] == lane.tag:
                owner.cold.discard(process.pid)
            process.forget(lane)
            return
        process.dying = True
        decided.set()
        if not late:
            process.end()
            return
        fault: Fault = "late"
        if errand.rehearsed:
            fault = "rehearsed"
        elif patience:
            fault = "hang" if owner.served else "wedged"
        owner.served = False
        process.end_late(lane, fault)
    finally:
        process.turns.lingering.pop(lane, None)
        process.turns.wake()
        decided.set()
        lane.channel.close()


def _finishes(lane: Lane, errand: Errand, patience: float, late: bool) -> bool:
    process, began = lane.process, time.perf_counter()
    limit = began + (patience or GRACE)
    cancelled, spent, looked = False, processes.cpu_seconds(process.pid) if patience else 0, began
    while not lane.words[page.GONE]:
        now = time.perf_counter()
        warming = late and patience and process.pid in errand.owner.cold
        if not cancelled and not warming:
            process.post(messages.Cancel(lane.number))
            cancelled = True
        if now >= limit:
            before, spent = spent, processes.cpu_seconds(process.pid)
            alone = not process.turns.waiters.keys() ^ process.turns.calls.keys()
            computing = alone and spent - before > (now - looked) / 4
            if not (late and patience and computing and now < began + _COMPILING):
                return False
            limit, looked = now + 1, now
        if process.ended.wait(min(0.001 + (now - began) / 20, sync.SLICE)):
            break
    return process.death is None
