"""What went wrong, and what is done next. Nothing else decides whether to try again."""

from __future__ import annotations

import time
from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from safeort._base import forks, sync
from safeort._base.control import Companion, Control
from safeort._base.faults import Fault, backoff
from safeort._base.raw_errors import also
from safeort._engine.budget import Budget
from safeort._engine.calls import Call, Invoke
from safeort._engine.gate import Gate
from safeort._engine.referee import Referee
from safeort.errors import DeadlineError, DeviceUnavailableError, InferenceError, SafeOrtError

if TYPE_CHECKING:
    from safeort._engine.model import Model


class Then(Enum):
    RAISE = auto()
    WAIT = auto()  # for the model to be loaded again, and make the call then
    REPEAT = auto()  # at no cost to the caller's `retries`
    REPEAT_ALONE = auto()  # which shows who was to blame
    RETRY = auto()  # if `retries` allows
    JUDGE = auto()  # ask the referee whether the device or the input is at fault; RENEW or RAISE
    RENEW = auto()  # load again and repeat; if that fails too, go on to the next device


class Remedy(NamedTuple):
    then: Then
    strikes: float = 0  # against the device, which is left at three


TABLE: dict[Fault | None, Remedy] = {
    None: Remedy(Then.RAISE),
    "absent": Remedy(Then.WAIT),
    "bystander": Remedy(Then.REPEAT),
    "suspect": Remedy(Then.REPEAT_ALONE),
    "crash": Remedy(Then.RETRY, 1),
    "killed": Remedy(Then.RETRY, 1),
    "rehearsed": Remedy(Then.RETRY, 1),
    "late": Remedy(Then.RAISE),
    "hang": Remedy(Then.RAISE, 1.5),
    "wedged": Remedy(Then.RAISE, 3),
    "failed": Remedy(Then.JUDGE, 1),
    "memory": Remedy(Then.RENEW, 1),
    "lost": Remedy(Then.RENEW, 3),
}

_MOST_REPEATS = 50  # for one call, in case other calls never stop ending its worker
_MOST_RENEWALS = 8
_SAME_TROUBLE = 60.0
_SPENT = "The run was not repeated, since it may have half updated a value that is its own input."
_STATE_LOST = "The model's state was lost, so the next run starts a new sequence."


class Attempt:
    """What one call has been through."""

    retries = repeats = renewals = 0
    failed_on: str | None = None  # the device


def insist(load: Callable[[Control], object], control: Control) -> None:
    """Load into a pool, however often the worker goes for some other call's sake."""
    attempt = Attempt()
    while True:
        try:
            load(control)
            return
        except SafeOrtError as error:
            if not _displaced(TABLE[error._fault].then, attempt, control):
                raise


def _displaced(then: Then, attempt: Attempt, control: Control) -> bool:
    attempt.repeats += 1
    # The second time, it keeps other calls out, or a stream of bad ones could starve it.
    control.alone |= then is Then.REPEAT_ALONE or attempt.repeats > 1
    return then in (Then.REPEAT, Then.REPEAT_ALONE) and attempt.repeats <= _MOST_REPEATS


def _resets(call: Call) -> bool:
    return type(call) is Invoke and call.method == "reset_state"


class Recovery:
    """One model's history of failure."""

    def __init__(self) -> None:
        self.spoiled = False  # its device has failed, and no run has succeeded since
        self._incurable = False  # and loading it again in this process has not helped
        self._state = Companion()
        self._referee = Referee()
        self._renewals = Budget(8, 2.0)
        self._reloads = 0
        self._read_failed_at, self._read_failed_on = 0.0, ""

    def after_fork(self) -> None:
        self._referee = Referee()

    # Around a call.

    def _state_for(self, call: Call, control: Control | None) -> Companion | None:
        companion = control.companion if control is not None else None
        if companion is not None and companion.own_state:
            return companion
        return None if type(call) is Invoke and not _resets(call) else self._state

    def check_state(self, gate: Gate, call: Call, control: Control | None) -> None:
        """A stateful run is never made on a fresh state without its caller knowing."""
        state = self._state_for(call, control)
        if state is not None and state.state_in not in (None, gate.epoch):
            state.state_in = None
            if not _resets(call):
                cause = "Its worker was replaced, its device failed, or this process is a fork."
                raise also(InferenceError, f"{_STATE_LOST} {cause}", "RuntimeError")

    def succeeded(self, model: Model, gate: Gate, call: Call, control: Control | None) -> None:
        if type(call) is not Invoke:
            self.spoiled, self._incurable, self._reloads = False, False, 0
        if model.stateful and (state := self._state_for(call, control)) is not None:
            state.state_in = None if _resets(call) else gate.epoch

    def after_call(
        self,
        model: Model,
        gate: Gate,
        call: Call,
        control: Control,
        error: SafeOrtError,
        attempt: Attempt,
    ) -> bool:
        """Whether to make a failed call again."""
        then = TABLE[error._fault].then
        if then is Then.WAIT:
            forks.notice()
            return True
        if then is Then.JUDGE and type(call) is not Invoke and model.target.accelerated:
            then = Then.RENEW if self._referee.blames_device(model, call, control, error) else then
        if then is Then.RENEW:
            again = self._renew(model, gate, call, error, attempt)
        elif then is Then.RETRY:
            attempt.retries += 1
            again = attempt.retries <= model.plan.retries
        else:
            again = then is not Then.RAISE and _displaced(then, attempt, control)
        if again and error._spent:
            other = " Another call was to blame." if error._fault == "bystander" else ""
            error.args = (f"{_SPENT}{other} {error}",)
            return False
        if then not in (Then.RENEW, Then.RETRY):
            return again
        state = self._state_for(call, control) if model.stateful else None
        if state is not None and state.state_in is not None and gate.open is None:
            state.state_in = None
            error.args = (f"{_STATE_LOST} {error}",)
            return False
        return again

    def _renew(
        self, model: Model, gate: Gate, call: Call | None, error: SafeOrtError, attempt: Attempt
    ) -> bool:
        """A device has failed. Returns whether it is worth making the call again."""
        twice, attempt.failed_on = attempt.failed_on == gate.device, gate.device
        twice |= self._incurable and not model.in_worker
        attempt.renewals += 1
        if attempt.renewals > _MOST_RENEWALS:
            return False
        with model.lock:
            if gate is not model.gate or (backend := gate.open) is None:
                return True  # another call has seen to it
            self.spoiled = True
            left = self._strike(model, error, 3 if twice else TABLE[error._fault].strikes)
        if not left:
            if (twice and model.in_worker) or not self._renewals.take():
                return False
            if twice:  # the last resort, for a device that is spoiled for this whole process
                self._incurable = True
                if call is not None and not self._referee.works_in_a_worker(model, call):
                    return False
                model.exiled = True
            gate.open, model.renewing = None, True
        backend.spoil()
        model.repair()
        return True

    # Between calls.

    def after_read(self, model: Model, error: SafeOrtError) -> None:
        """A run only queues its work, so a failed device may not show until a result is read."""
        attempt = Attempt()
        if not model.in_worker and not sync.passed(self._read_failed_at + _SAME_TROUBLE):
            attempt.failed_on = self._read_failed_on
        self._read_failed_at, self._read_failed_on = time.perf_counter(), model.device
        self._renew(model, model.gate, None, error, attempt)

    def after_loss(self, model: Model, gate: Gate, news: SafeOrtError | None) -> None:
        """A worker that held the model has gone."""
        with model.lock:
            if gate is not model.gate or gate.open is None:
                return
            left = news is not None and self._strike(model, news, TABLE[news._fault].strikes)
            if model.stateful and not left:  # a new state must never pass for the old
                gate.open, model.renewing = None, True

    def after_mending(self, model: Model, error: SafeOrtError) -> bool:
        """A replacement worker has failed to load the model. Returns whether to move on."""
        hung = isinstance(error, DeadlineError) and model.target.accelerated
        gone = hung or isinstance(error, DeviceUnavailableError)
        strikes = 3 if gone else TABLE[error._fault].strikes
        with model.lock:
            return model.gate.open is None or self._strike(model, error, strikes or 1)

    def _strike(self, model: Model, error: SafeOrtError, strikes: float) -> bool:
        if not (strikes and model.plan.enable_fallback and model.route.strike(error, strikes)):
            return False
        model.placement = model.gate.open = None
        return True

    def before_reload(self, control: Control) -> None:
        """A device that stays broken is not tried again without a pause."""
        self._reloads += 1
        until = sync.deadline_in(backoff(self._reloads))
        while not sync.passed(until):
            control.check()
            sync.sleep(sync.SLICE)
