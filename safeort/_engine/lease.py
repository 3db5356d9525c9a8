"""A hold on a model, and the record of why something can no longer be used."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from safeort._base import forks, sync
from safeort._base.control import Companion, Control
from safeort._base.raw_errors import also
from safeort._engine import policy
from safeort._engine.calls import Call, Invoke, Run
from safeort._engine.events import Reporter
from safeort._engine.gate import SHUT, Gate
from safeort._engine.model import Model
from safeort._engine.policy import Action, Failure, Step, Trigger
from safeort._model.recipe import Recipe
from safeort._model.signature import DType, Placement, Signature
from safeort._model.values import Array
from safeort._runtimes.protocol import Backend
from safeort.errors import ClosedError, DeadlineError, InferenceError, MovedError, SafeOrtError

_STATE_LOST = "The model's state was lost, so the next run starts a new sequence."
_SPENT = "The run was not repeated, since it may have half updated a value that is its own input."


class Ending(NamedTuple):
    how: Literal["closed", "moved", "dropped", "exit"]
    noun: str  # what was closed or moved, which may be the owner of what is being used
    site: str

    def error(self) -> BaseException:
        if self.how == "moved":
            return MovedError(
                f"The {self.noun} was moved at {self.site}. Use the handle that it was moved to."
            )
        if self.how == "exit":
            if not sync.on_main_thread():
                # Only daemon threads are left. This ends one without a traceback, and printing
                # one while the interpreter exits can itself abort the process.
                return SystemExit()
            return ClosedError("The session was closed because the interpreter is exiting.")
        if self.how == "dropped":
            return ClosedError(
                f"The {self.noun} made at {self.site} was closed when its last reference went. "
                "Keep a reference for as long as you use what came from it."
            )
        swap = " To change a session's model, use swap(), which keeps it open."
        return ClosedError(
            f"The {self.noun} was closed at {self.site}. Close it after its last use, or make a "
            f"new one.{swap if self.noun == 'InferenceSession' else ''}"
        )


class Lease:
    """Keeps one model alive. A session has one, and so has each borrow and each queued run."""

    def __init__(self, number: int, model: Model, reporter: Reporter, listens: bool = True) -> None:
        self.number = number
        self.model = model
        self.reporter = reporter
        self.listens = listens  # to the model's events
        self.ending: Ending | None = None
        self.queued = False  # for a run that has been accepted, which a close must wait for
        self.thread: int | None = sync.get_ident()  # whose it is, until a job takes it

    def check(self) -> None:
        if self.ending is not None:
            raise self.ending.error()

    def perform(
        self, call: Call, control: Control | None, failed: tuple[Gate, SafeOrtError] | None = None
    ) -> Any:
        """Make a call, waking the model and recovering as its plan allows.

        `failed` is how a first try has gone. Returns SHUT if a swap has closed the model, in
        which case nothing has been done.
        """
        forks.notice()
        model = self.model
        failures: list[Failure] | None = None
        if control is None and model.timeout is not None:
            control = Control(model.timeout)
        while True:
            try:
                if failed is not None:
                    failures, control = failures or [], control or Control()
                    self._recover(call, control, failures, *failed)
            finally:
                failed = None  # or the error would hold itself, through this frame
            if self.ending is not None:
                raise self.ending.error()
            gate = model.gate
            try:
                if control is not None:
                    control.check()
                sequence = self._sequence(gate, call, control) if model.stateful else None
                result = gate.enter(call, control)
                if result is not SHUT:
                    if sequence is not None:
                        if call.resets or call.changes_state:
                            sequence.state_in = None if call.resets else gate.epoch
                        if sequence.state_in is None:
                            model.promoter.hurry()
                    if type(call) is Invoke:
                        gate.used = True
                        return result
                    gate.runs += 1
                    if control is not None and control.deadline is not None:
                        control.check()  # a late result is still late
                    self.reporter.runs += 1
                    return result
                if model.retired and self.ending is None:
                    return SHUT
                model.wake(control)
            except SafeOrtError as error:
                failed = gate, error

    def _sequence(self, gate: Gate | None, call: Call, control: Control | None) -> Companion | None:
        """Whose state a call on a stateful model uses. Raises if that has been lost since `gate`
        was opened, so that no run starts on a fresh state without its caller knowing."""
        sequence = control.companion if control is not None else None
        if sequence is None or not sequence.own_state:
            if type(call) is Invoke and not call.resets:
                return None
            sequence = self.model.sequence
        if gate is not None and sequence.state_in not in (None, gate.epoch):
            sequence.state_in = None
            if not call.resets:
                cause = "Its worker was replaced, its device failed, or this process is a fork."
                raise also(InferenceError, f"{_STATE_LOST} {cause}", "RuntimeError")
        return sequence

    def _recover(
        self, call: Call, control: Control, failures: list[Failure], gate: Gate, error: SafeOrtError
    ) -> None:
        """Raise, unless the call should be made again."""
        model, gate.used = self.model, True
        try:
            while True:
                try:
                    if not self._may_repeat(call, control, failures, gate, error):
                        break
                    return model.wake(control)
                except SafeOrtError as later:
                    error = later
            if type(call) is not Invoke:
                self.reporter.runs += 1
                self.reporter.failures += 1
                self.reporter.timeouts += isinstance(error, DeadlineError)
            if isinstance(error, DeadlineError) and not error._context:
                error._context = {"session": model.name, "device": model.device}
                error.args = (f"{error} The session is {model.name!r}, on {model.device}.",)
            if isinstance(error, ClosedError):
                self.check()  # which knows where it was closed
            if error._fault is not None:  # so that the event comes first
                model.audience.flush(sync.remaining(control.deadline, 1.0))
            raise error
        finally:
            del error

    def _may_repeat(
        self, call: Call, control: Control, failures: list[Failure], gate: Gate, error: SafeOrtError
    ) -> bool:
        forks.notice()
        model, action = self.model, None
        trigger: Trigger | None = error._fault
        in_worker, device = model.in_worker, model.device
        if trigger == "failed" and isinstance(call, Run):
            blamed = model.trials.blame_device(model.target, in_worker, call, control, error)
            trigger = "broken" if blamed else None
        late = isinstance(error, DeadlineError) and model.gate.backend and model.target.accelerated
        if isinstance(call, Run) and (late or trigger in policy.DEVICE_FAULTS):
            model.admission.failed_on(call)
        if trigger in policy.DEVICE_FAULTS:
            # A call that can't be repeated can't show whether loading again would have been enough.
            action = model.report(gate, "lost" if error._spent else trigger, error)
        failures.append(Failure(trigger, device))
        moved = action in (None, Action.LEAVE, Action.STEP_ASIDE)
        step = policy.next_step(
            failures, retries=model.plan.retries, moved=moved, in_worker=in_worker
        )
        if step is Step.TRY_IN_A_WORKER:
            if not (isinstance(call, Run) and model.trials.works_in_a_worker(model.target, call)):
                return False
            model.report(model.gate, "spoiled", error)
        control.alone |= step is Step.REPEAT_ALONE
        sequence = self._sequence(None, call, control) if model.stateful else None
        lost = trigger in policy.STRIKES and gate.open is None
        if lost and sequence is not None and sequence.state_in is not None:
            sequence.state_in, error.args = None, (f"{_STATE_LOST} {error}",)
            return False
        if step is not Step.RAISE and error._spent:
            other = " Another call was to blame." if trigger == "bystander" else ""
            error.args = (f"{_SPENT}{other} {error}",)
            return False
        return step is not Step.RAISE

    def signature(self) -> Signature | None:
        """None, like the two below, if a swap has retired the model before it could be known."""
        self.check()
        if self.model.signature is None:
            self.model.wake(None)
        return self.model.signature

    def placement(self) -> Placement | None:
        self.check()
        forks.notice()
        if self.model.placement is None:
            self.model.wake(None)
        return self.model.placement

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array | None:
        self.check()
        forks.notice()
        backend: Backend | None = self.model.gate.open
        if backend is None:
            self.model.wake(None)
            return None
        return backend.empty(shape, dtype)

    def recipe(self) -> Recipe | None:
        self.check()
        snapshot = self.model.snapshot
        return snapshot and Recipe(snapshot, self.model.plan)
