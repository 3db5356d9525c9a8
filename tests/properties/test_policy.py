"""Recovery's decisions, as tables. They need no device, no process and no clock."""

import itertools
import random
import typing

import pytest

from safeort._engine import policy
from safeort._engine.policy import Action, Facts, Failure, History, State, Step, decide, next_step

DORMANT, LOADING, SERVING, REFILLING, CLOSED = State
NOTHING, LOAD, REFILL, UNLOAD, RELOAD, LEAVE, STEP_ASIDE = Action


def literals(kind):
    parts = typing.get_args(kind)
    return [name for part in parts for name in ([part] if type(part) is str else literals(part))]


TRIGGERS = literals(policy.Trigger)
OUTCOMES = {
    LOADING: ["loaded", "loaded elsewhere", "load failed"],
    REFILLING: ["refilled", "refill crashed", "refill refused", "refill failed"],
}

# What a serving model does at first: with no later device, and with one.
FIRST_TIME = {
    "absent": (REFILL, REFILL),
    "bystander": (REFILL, REFILL),
    "suspect": (REFILL, REFILL),
    "crash": (REFILL, REFILL),
    "killed": (REFILL, REFILL),
    "rehearsed": (REFILL, REFILL),
    "late": (REFILL, REFILL),
    "hang": (REFILL, REFILL),
    "wedged": (REFILL, LEAVE),
    "failed": (NOTHING, NOTHING),
    "broken": (RELOAD, RELOAD),
    "memory": (RELOAD, RELOAD),
    "unreadable": (RELOAD, RELOAD),
    "spoiled": (RELOAD, RELOAD),
    "lost": (RELOAD, LEAVE),
    "refilled": (NOTHING, NOTHING),
    "refill crashed": (NOTHING, REFILL),
    "refill refused": (NOTHING, LEAVE),
    "refill failed": (NOTHING, NOTHING),
    "loaded": (NOTHING, NOTHING),
    "loaded elsewhere": (NOTHING, NOTHING),
    "load failed": (NOTHING, NOTHING),
    "moved": (NOTHING, NOTHING),
    "wrong": (LEAVE, LEAVE),
    "idle": (UNLOAD, UNLOAD),
    "closed": (NOTHING, NOTHING),
}


def test_the_table_is_whole():
    assert sorted(FIRST_TIME) == sorted(TRIGGERS)
    for trigger, expected in FIRST_TIME.items():
        found = [
            decide(SERVING, trigger, History(), Facts(leave)).action for leave in (False, True)
        ]
        assert tuple(found) == expected, trigger


def play(story, **facts):
    """The last decision, for triggers between which each load succeeds. "ok" is a good run."""
    state, history, worked = SERVING, History(), False
    for trigger in story.split(", "):
        if trigger == "ok":
            worked = True
            continue
        if state is DORMANT:
            state, _, history = decide(state, "absent", history, Facts(**facts))
        if state in OUTCOMES:
            state, _, history = decide(state, OUTCOMES[state][0], history, Facts(**facts))
        state, action, history = decide(state, trigger, history, Facts(worked=worked, **facts))
        worked = False
    return action, history


@pytest.mark.parametrize(
    ("story", "facts", "action"),
    [
        ("crash, crash", {}, REFILL),
        ("crash, ok, crash, ok, crash", {}, LEAVE),
        ("crash, crash, crash", {"can_leave": False}, REFILL),
        ("crash, crash, crash, crash", {"quiet_for": policy.FORGIVEN_AFTER}, REFILL),
        ("late, late, late, late", {}, REFILL),
        ("bystander, suspect, bystander, suspect", {"others_strikes": 9}, REFILL),
        ("hang, hang", {}, LEAVE),
        ("crash", {"others_strikes": 2}, LEAVE),
        ("killed", {"others_strikes": 2}, REFILL),
        ("memory", {"others_strikes": 2}, RELOAD),
        ("crash", {"stateful": True}, RELOAD),
        ("bystander", {"stateful": True}, RELOAD),
        ("crash", {"stand_in": True}, STEP_ASIDE),
        ("broken", {"stand_in": True}, STEP_ASIDE),
        ("lost", {"stand_in": True}, LEAVE),
        ("crash, crash, moved, crash", {}, REFILL),
        ("memory, memory", {}, LEAVE),
        ("memory, ok, memory", {}, RELOAD),
        ("broken, broken", {}, LEAVE),
        ("broken, broken", {"can_leave": False}, UNLOAD),
        ("broken", {"may_reload": False}, NOTHING),
        ("unreadable, ok, unreadable", {}, LEAVE),
        ("unreadable, ok, unreadable", {"quiet_for": 100}, RELOAD),
    ],
)
def test_stories(story, facts, action):
    assert play(story, **{"can_leave": True, "in_worker": True} | facts)[0] is action


def test_only_real_crashes_are_remembered():
    assert play("crash, crash, crash", can_leave=True)[1].only_crashes
    assert not play("crash, killed, crash", can_leave=True)[1].only_crashes


def test_a_device_that_is_spoiled_for_this_process_is_tried_in_a_worker():
    _, history = play("lost")
    state, action, history = decide(LOADING, "load failed", history, Facts())
    assert (state, action, history.isolated) == (LOADING, LOAD, True)
    state, action, history = decide(LOADING, "load failed", history, Facts())
    assert (state, history.isolated) == (DORMANT, False)
    assert (
        play("lost, lost, spoiled")[1].isolated and play("unreadable, ok, unreadable")[1].isolated
    )


@pytest.mark.parametrize(
    ("story", "keywords", "step"),
    [
        ([None], {"retries": 5}, Step.RAISE),
        (["absent"] * 99, {}, Step.REPEAT),
        (["bystander"], {}, Step.REPEAT),
        (["bystander"] * 2, {}, Step.REPEAT_ALONE),
        (["suspect"], {}, Step.REPEAT_ALONE),
        (["bystander"] * 51, {}, Step.RAISE),
        (["crash"], {}, Step.RAISE),
        (["bystander", "crash"], {"retries": 1}, Step.REPEAT),
        (["killed", "crash"], {"retries": 1}, Step.RAISE),
        (["late"], {"retries": 1}, Step.RAISE),
        (["hang"], {"retries": 1}, Step.RAISE),
        (["lost"], {}, Step.REPEAT),
        (["wrong"] * 3, {}, Step.REPEAT),
        (["memory"] * 2, {}, Step.RAISE),
        (["memory"] * 2, {"moved": True}, Step.REPEAT),
        (["broken"] * 2, {"in_worker": False}, Step.TRY_IN_A_WORKER),
        (["lost"] * 9, {"moved": True}, Step.RAISE),
    ],
)
def test_what_becomes_of_a_failed_call(story, keywords, step):
    assert next_step([Failure(trigger, "gpu") for trigger in story], **keywords) is step


def test_closed_is_for_good():
    for trigger in TRIGGERS:
        assert decide(CLOSED, trigger, History(), Facts(True))[:2] == (CLOSED, NOTHING)


@pytest.mark.parametrize("seed", range(5))
def test_every_history_ends_in_a_serving_or_a_closed_state(seed):
    pick = random.Random(seed)
    for _ in range(400):
        state, history = DORMANT, History()
        for trigger in pick.choices(
            TRIGGERS, [0.1 if t == "closed" else 1 for t in TRIGGERS], k=20
        ):
            flags = (pick.random() < 0.5 for _ in range(5))
            facts = Facts(
                *flags, pick.choice([0, 100, 1000]), pick.choice([0, 0, 3]), pick.random() < 0.2
            )
            state, action, history = decide(state, trigger, history, facts)
            assert action not in (LOAD, RELOAD, LEAVE, STEP_ASIDE) or state is LOADING
            assert action is not LEAVE or facts.can_leave or trigger == "wrong"

        # However its loads fail, it stops working by itself, so nothing loops without a caller.
        resting, past = state, history
        for failures in itertools.count():
            if resting not in OUTCOMES:
                break
            assert failures < 8
            failure = "load failed" if resting is LOADING else pick.choice(OUTCOMES[REFILLING][1:])
            resting, _, past = decide(resting, failure, past, facts._replace(quiet_for=0))

        # And once loads work, one call brings it back.
        if resting is DORMANT:
            resting, _, past = decide(resting, "absent", past, facts)
        if resting in OUTCOMES:
            resting = decide(resting, OUTCOMES[resting][0], past, facts).state
        assert resting in (SERVING, CLOSED)
