"""What the models in this process have lately learnt about each device.

One model that keeps crashing may be at fault itself. But when others fail too, and nothing has
worked on the device in between, the device is at fault, and no model need learn that for itself.
"""

from __future__ import annotations

import time
import weakref
from typing import Protocol

from safeort._base import sync
from safeort._model.recipe import Plan, Target

_REMEMBERED_FOR = 300.0
_BLAMED_FOR = 30.0


class User(Protocol):
    runs: int  # that have succeeded


class Health:
    def __init__(self) -> None:
        self.users: sync.Registry[User] = sync.Registry()
        self.spoiled = False  # this process has lost it, and it now works in a worker
        self._runs: list[tuple[weakref.ref[User], int]] = []  # each one's, at the last failure
        self._strikes: list[tuple[int, float, float]] = []  # whose, how many and when
        self._blamed: dict[str, float] = {}  # errors that were the device's fault, and until when

    def strike(self, model: int, strikes: float) -> float:
        """Count a model's failure. Returns the others' strikes since anything last worked."""
        users, now = self.users.items(), time.perf_counter()
        before = {id(user): runs for seen, runs in self._runs if (user := seen()) is not None}
        if any(user.runs > before.get(id(user), 0) for user in users):
            self.worked()
        self._runs = [(weakref.ref(user), user.runs) for user in users]
        recent = [each for each in self._strikes if now - each[2] < _REMEMBERED_FOR]
        self._strikes = [*recent[-100:], (model, strikes, now)]
        return sum(count for whose, count, _ in recent if whose != model)

    def worked(self) -> None:
        self._strikes = []

    def blame(self, gist: str) -> None:
        """A trial has shown that the error with this message is the device's fault."""
        kept = {other: until for other, until in self._blamed.items() if not sync.passed(until)}
        self._blamed = kept | {gist: sync.deadline_in(_BLAMED_FOR)}

    def is_blamed(self, gist: str) -> bool:
        return not sync.passed(self._blamed.get(gist, 0.0))


_devices: dict[object, Health] = {}
sync.after_fork(_devices.clear)


def of(target: Target, plan: Plan) -> Health:
    """A CPU doesn't break, and a fake's troubles are rehearsed, so those share nothing."""
    if target.fake or not target.accelerated:
        return Health()
    return _devices.setdefault((target.name, plan.pool.variables), Health())
