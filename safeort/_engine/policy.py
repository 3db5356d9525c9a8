"""What is done next, as two pure functions. Nothing else decides whether to try again.

`decide` says what becomes of a model, and `next_step` what becomes of a call that has failed.
Neither does any I/O or reads a clock, so both are tested as tables.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import Literal, NamedTuple

from safeort._base.faults import Fault


class State(Enum):
    DORMANT = auto()  # nothing is loaded, and the next call has it loaded
    LOADING = auto()
    SERVING = auto()
    REFILLING = auto()  # one of its workers is being replaced, and any others serve meanwhile
    CLOSED = auto()


class Action(Enum):
    NOTHING = auto()
    LOAD = auto()  # on the present device, or else on the first later one that works
    REFILL = auto()  # load it into the workers that lack it
    UNLOAD = auto()
    RELOAD = auto()  # unload and then load
    LEAVE = auto()  # unload, and load on a later device. The present one is the last resort
    STEP_ASIDE = auto()  # unload, and load on the `start_on` device until this one is ready again


UNLOADS = (Action.UNLOAD, Action.RELOAD, Action.LEAVE, Action.STEP_ASIDE)

Trigger = (
    Fault
    | Literal[
        "broken",  # a run failed, and a trial elsewhere has shown that its input was not to blame
        "unreadable",  # a value on the device could not be read
        "spoiled",  # the device works in a new process, but no longer in this one
        "loaded",
        "loaded elsewhere",
        "load failed",
        "moved",  # a better device has taken over
        "refilled",
        "refill crashed",
        "refill refused",  # by the device: it is gone, it hung, or it failed a feed that once ran
        "refill failed",  # for any other reason
        "idle",
        "closed",
    ]
)

LIMIT = 3.0  # a model leaves a device that has this many strikes
FORGIVEN_AFTER = 300.0  # seconds for each strike, so that rare crashes never add up
_SAME_TROUBLE = 60.0  # two failed reads within this many seconds have one cause

STRIKES: dict[Trigger, float] = {
    "crash": 1,
    "killed": 1,
    "rehearsed": 1,
    "hang": 1.5,
    "wedged": LIMIT,
    "broken": 1,
    "memory": 1,
    "unreadable": 1,
    "lost": LIMIT,
    "refill crashed": 1,
    "refill failed": 1,
    "refill refused": LIMIT,
}
BLAMES = (*STRIKES, "wrong")
CRASHES = ("crash", "refill crashed")
DEVICE_FAULTS = ("broken", "memory", "unreadable", "lost", "spoiled")
# What happens to one model may be that model's own fault. These count for the others on the device.
SHARED = (*CRASHES, "hang", "wedged", "broken", "unreadable", "lost", "refill refused")


class History(NamedTuple):
    """What a model has been through on its present device."""

    strikes: float = 0
    only_crashes: bool = True  # each of them was for a real crash
    failing: bool = False  # the device has failed, and no run has succeeded since
    recovering: bool = False  # it was unloaded because of a failure
    reloads: int = 0  # since a run last succeeded
    isolated: bool = False  # it must be loaded in a worker, though it asked for none


class Facts(NamedTuple):
    """How things stand just now."""

    can_leave: bool = False  # there is a later device, and the caller allows a fall back
    in_worker: bool = False
    stateful: bool = False
    worked: bool = False  # a run has succeeded since the last decision
    may_reload: bool = True  # it has not been reloaded too often of late
    quiet_for: float = 0  # seconds since the last strike
    others_strikes: float = 0  # from other models, since anything last worked on the device
    stand_in: bool = False  # callers would have to wait, and the `start_on` device could serve them


class Decision(NamedTuple):
    state: State
    action: Action
    history: History


def decide(state: State, trigger: Trigger, history: History, facts: Facts) -> Decision:
    if facts.worked:
        history = history._replace(failing=False, reloads=0)
    if state is State.CLOSED or trigger == "closed":
        return Decision(State.CLOSED, Action.NOTHING, history)
    if state is State.DORMANT and trigger == "absent":
        return _load(Action.LOAD, history)
    if state is State.DORMANT and trigger == "spoiled":
        return _load(Action.LOAD, history._replace(isolated=True))
    if state is State.LOADING:
        return _after_a_load(trigger, history, facts)
    if state is State.DORMANT or trigger in ("failed", "loaded", "loaded elsewhere", "load failed"):
        return Decision(state, Action.NOTHING, history)
    if trigger == "refilled":
        return Decision(State.SERVING, Action.NOTHING, history)
    if trigger == "moved":
        return Decision(State.SERVING, Action.NOTHING, History())
    if trigger == "wrong":  # with nowhere to go, the load fails and says why
        return Decision(State.LOADING, Action.LEAVE, history._replace(recovering=True))
    if trigger == "idle":
        return Decision(State.DORMANT, Action.UNLOAD, history)
    return _after_a_fault(state, trigger, history, facts)


def _load(action: Action, history: History) -> Decision:
    history = history._replace(reloads=history.reloads + history.recovering)
    return Decision(State.LOADING, action, history)


def _after_a_load(trigger: Trigger, history: History, facts: Facts) -> Decision:
    if trigger == "loaded elsewhere":
        return Decision(State.SERVING, Action.NOTHING, History(isolated=history.isolated))
    if trigger == "loaded":
        strikes = history.strikes * (history.strikes < LIMIT)  # a last resort starts afresh
        history = history._replace(strikes=strikes, recovering=False)
        return Decision(State.SERVING, Action.NOTHING, history)
    if trigger != "load failed":
        return Decision(State.LOADING, Action.NOTHING, history)
    if history.failing and not (facts.in_worker or history.isolated):
        # A driver may refuse to work again in a process that has lost it.
        return Decision(State.LOADING, Action.LOAD, history._replace(isolated=True))
    isolated = history.isolated and facts.in_worker
    return Decision(State.DORMANT, Action.NOTHING, history._replace(isolated=isolated))


def _after_a_fault(state: State, trigger: Trigger, history: History, facts: Facts) -> Decision:
    # A run only queues its work, so it can succeed on a device whose values then can't be read.
    read_again = trigger == "unreadable" and history.strikes > 0 and facts.quiet_for < _SAME_TROUBLE
    again = read_again or (trigger in DEVICE_FAULTS and history.failing)
    if strikes := LIMIT if again else STRIKES.get(trigger, 0):
        standing = max(0, history.strikes - facts.quiet_for // FORGIVEN_AFTER)
        only_crashes = trigger in CRASHES and (history.only_crashes or not standing)
        history = history._replace(strikes=standing + strikes, only_crashes=only_crashes)
    unloaded = history._replace(
        recovering=True, failing=history.failing or trigger in DEVICE_FAULTS
    )
    total = history.strikes + facts.others_strikes * (trigger in SHARED)
    if strikes and facts.can_leave and total >= LIMIT:
        return Decision(State.LOADING, Action.LEAVE, unloaded)
    spoiled = trigger == "spoiled" or (read_again and not facts.in_worker)
    unloaded = unloaded._replace(isolated=unloaded.isolated or spoiled)
    if facts.stand_in:
        return Decision(State.LOADING, Action.STEP_ASIDE, unloaded)
    if spoiled:
        return _load(Action.RELOAD, unloaded)
    if trigger in DEVICE_FAULTS:
        if not facts.may_reload:
            return Decision(state, Action.NOTHING, history)
        # If loading it again has not helped, only a caller's need is worth another try.
        return (
            Decision(State.DORMANT, Action.UNLOAD, unloaded)
            if again
            else _load(Action.RELOAD, unloaded)
        )
    if trigger.startswith("refill"):
        if trigger == "refill crashed" and facts.can_leave:  # which ends at the limit
            return Decision(State.REFILLING, Action.REFILL, history)
        return Decision(State.SERVING, Action.NOTHING, history)  # the next call tries again
    if facts.stateful:  # a new state must never pass for the old, so it gets a new gate
        return _load(Action.RELOAD, unloaded)
    return Decision(State.REFILLING, Action.REFILL, history)


class Step(Enum):
    RAISE = auto()
    REPEAT = auto()
    REPEAT_ALONE = auto()  # with no other call in its worker, which shows who was to blame
    TRY_IN_A_WORKER = auto()  # and if it works there, move the model there and repeat the call


class Failure(NamedTuple):
    trigger: Trigger | None
    device: str = ""


_RETRIED = ("crash", "killed", "rehearsed")
_MOST_REPEATS = 50  # in case other calls never stop ending this one's worker
_MOST_DEVICE_FAULTS = 8


def next_step(
    failures: Sequence[Failure], *, retries: int = 0, moved: bool = False, in_worker: bool = True
) -> Step:
    """What becomes of a call that has had these failures, the latest last.

    `moved` says that the model has left the device, or the load, on which the latest happened.
    """
    trigger, device = failures[-1]

    def count(*triggers: str) -> int:
        return sum(failure.trigger in triggers for failure in failures)

    if trigger in ("absent", "wrong"):
        return Step.REPEAT
    if trigger in ("bystander", "suspect"):  # which costs the caller's `retries` nothing
        if (displaced := count("bystander", "suspect")) > _MOST_REPEATS:
            return Step.RAISE
        # The second time it keeps other calls out, or a stream of bad ones could starve it.
        return Step.REPEAT_ALONE if trigger == "suspect" or displaced > 1 else Step.REPEAT
    if trigger in _RETRIED:
        return Step.REPEAT if count(*_RETRIED) <= retries else Step.RAISE
    if trigger not in DEVICE_FAULTS or count(*DEVICE_FAULTS) > _MOST_DEVICE_FAULTS:
        return Step.RAISE
    here = sum(each.trigger in DEVICE_FAULTS and each.device == device for each in failures)
    if moved or here == 1:
        return Step.REPEAT
    return Step.RAISE if in_worker else Step.TRY_IN_A_WORKER
