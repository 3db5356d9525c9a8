"""What happens to every session when the process exits or forks."""

from __future__ import annotations

from safeort._base import exits, forks, sync
from safeort._engine.admission.loader import Loads
from safeort._engine.gate import CANCEL_GRACE
from safeort._engine.lease import Ending
from safeort._engine.model import models
from safeort._engine.slot import slots
from safeort._system import native


def _at_exit() -> None:
    """A thread that is still inside a runtime when the interpreter goes takes the process down."""
    forks.notice()
    ending = Ending("exit", "interpreter", "")
    sessions, loaded = slots.items()[::-1], models.items()
    for slot in sessions:
        slot.refuse(ending, queued_too=True)
    Loads.gate.open = None
    deadline = sync.deadline_in(CANCEL_GRACE)  # for all of them together
    while True:
        for model in loaded:
            model.halt(cancel=True)
        stuck = bool(Loads.gate.callers()) or any(model.calls_in_flight() for model in loaded)
        if not stuck or sync.passed(deadline):
            break
        sync.sleep(0.005)
    if stuck:
        native.park_unwound_threads()
        native.skip_static_destructors()
    for slot in sessions:
        slot.close(ending, 0, wait=not stuck)
    for model in loaded:  # those that only the cache of unpickled models holds
        for holder in list(model.audience.holders):
            model.release(holder, not stuck)


def _in_forked_child() -> None:
    Loads.gate.disown()
    Loads.reset()
    for model in models.items():
        model.after_fork()
    for slot in slots.items():
        slot.after_fork()


def register() -> None:
    exits.handlers.append(_at_exit)
    sync.after_fork(_in_forked_child)
