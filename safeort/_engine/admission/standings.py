"""How each of a model's devices stands with that model, and the order in which they are tried."""

from __future__ import annotations

import copy
import math
import re
import time
from collections.abc import Iterable
from typing import get_args

from safeort._base.faults import DeviceFault
from safeort._devices.order import Skip, Step, bypassed
from safeort._devices.reports import DeviceReport
from safeort._engine.admission.timing import displaces
from safeort._model.recipe import Plan
from safeort._model.signature import Placement
from safeort.errors import DeadlineError, SafeOrtError, WorkerCrashedError

FIRST_PAUSE = (
    30.0  # before a device that was left is tried again. Each later pause is twice as long
)
_LONGEST_PAUSE = 3600.0
_SETTLED = 600.0  # a device that has served this long gets the first pause again

_SENTENCES = {
    "absent": "is not available on this computer",
    "crashed": "is not used, because it crashed",
    "hung": "is not used, because it stopped responding",
    "wrong": "is not used, because it gives wrong results",
    "failed": "is not used, because it could not run this model",
}


class Standing:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.target = step.target  # with what the latest vetting has added
        self.status = "untried"
        self.error: SafeOrtError | None = None
        self.placement: Placement | None = None
        self.latency: float | None = None
        self.timed = False  # its latency can be believed
        self.slowed = False  # it was once the fastest, and may be again
        self.difference: float | None = None
        self.note = ""  # what `verify` could not check
        self.due: float | None = 0.0  # when it may be tried in the background; None is never
        self.spoiled = False  # for this process, where its driver may never work again
        self._since: float | None = None  # when it last began to serve
        self._pause = 0.0

    def passed(self) -> None:
        self.status, self.error, self.due = "usable", None, 0.0

    def serves(self) -> None:
        self.passed()
        self._since = time.perf_counter()

    def failed(self, error: SafeOrtError, status: str = "failed") -> None:
        kinds = {WorkerCrashedError: "crashed", DeadlineError: "hung"}
        status = next((name for kind, name in kinds.items() if isinstance(error, kind)), status)
        self.status, self.error, self.due = error._status or status, error, None
        may_pass = self.has_served or error._fault in get_args(DeviceFault)
        if may_pass and self.status not in ("crashed", "wrong"):
            self.rest()

    def rest(self) -> None:
        """It is tried again after a pause."""
        now = time.perf_counter()
        settled = self._since is not None and now - self._since > _SETTLED + self._pause
        self._pause = FIRST_PAUSE if settled or not self._pause else 2 * self._pause
        self._pause = min(self._pause, _LONGEST_PAUSE)
        self.due, self._since = now + self._pause, now

    @property
    def has_served(self) -> bool:
        return self._since is not None

    @property
    def sound(self) -> bool:
        """Nothing is known against it, unless that it is slow."""
        return self.error is None


class Standings:
    def __init__(self, steps: Iterable[Step], plan: Plan) -> None:
        self.all = [Standing(step) for step in steps]
        self.fastest = plan.choose == "fastest"
        self.current: Standing | None = None
        self.stand_in = next((s for s in self.all if s.step.goes_by(plan.start_on)), None)

    def ranked(self) -> list[Standing]:
        """Best first."""
        if not self.fastest:
            return self.all
        ranked, timed = [], [each for each in self.all if each.latency is not None]
        while timed:
            best = timed[0]
            for each in timed[1:]:
                best = each if displaces(each.latency or 0, best.latency or 0) else best
            timed.remove(best)
            ranked.append(best)
        return ranked + [each for each in self.all if each.latency is None]

    def alternatives(self) -> list[Standing]:
        """Where the model may go at once: later devices, and earlier ones that have not failed."""
        later = self.all[self.all.index(self.current) + 1 :] if self.current else self.all
        return [
            each
            for each in self.ranked()
            if each is not self.current
            and (each.sound or (each in later and each.status != "wrong"))
        ]

    def order(self, *, may_move: bool) -> list[Standing]:
        """For a load that callers are waiting for."""
        current = self.current
        if current is None:
            order = self.ranked()
        elif not may_move:
            order = [current]
        elif current.sound:
            order = [current, *self.alternatives()]
        else:
            order = [*self.alternatives(), current]  # a shaky device is still better than none
        first = self.stand_in if may_move and self.stand_in and self.stand_in.sound else None
        return sorted(order, key=lambda each: each is not first)

    def challengers(self) -> list[Standing]:
        """The devices that may take over from the present one, now or later."""
        ranked = self.ranked()
        better = ranked[: ranked.index(self.current)] if self.current else []
        return [
            each
            for each in ranked
            if each is not self.current
            and each.due is not None
            and (each in better or (self.fastest and not each.timed))
        ]

    def runner_up(self) -> float:
        """The latency of the fastest other device that works."""
        others = [each for each in self.all if each is not self.current and each.sound]
        return min((each.latency for each in others if each.latency is not None), default=math.inf)

    def reports(self) -> list[DeviceReport]:
        """One for each name. Several steps may have the same one, as those of Windows ML do."""
        current, found = self.current, dict[str, DeviceReport]()
        for each in self.all:
            report = self._report(each)
            if report.name not in found or not (
                found[report.name].usable or each.status == "untried"
            ):
                found[report.name] = report
        if current and current.sound and current.placement:
            device = current.placement.device  # which another provider may have made its own
            if device not in found or not found[device].usable:
                found[device] = DeviceReport(device, True, "")
        return list(found.values())

    def _report(self, each: Standing) -> DeviceReport:
        target, placement, error, status = each.target, each.placement, each.error, each.status
        name = target.name
        if placement and (skips := bypassed(target, placement.device)):
            status, error = "failed", skips[0].error
        elif placement:
            name = placement.device
        subject = f"{target.label} ({name})" if target.label else name
        serving = self.current if self.current and self.current.sound else None
        if error is None and self._outrun(each):
            status = "slow"
        if error is not None:
            cause = re.split(r"\n|\. | \(", Skip(each.step, error).reason)[0].rstrip(".")
            if re.search(r"\.(cc|cpp|h|hpp):\d", cause):  # which is for `error`, not for a customer
                cause = "its driver or runtime reported an error"
            reason = f"{subject} {_SENTENCES[status]}: {cause}."
        elif status == "slow" and serving and serving.latency and each.latency:
            slower = "slower than" if each.latency > serving.latency else "not clearly faster than"
            reason = (
                f"{subject} is not used, because it is {slower} {serving.target.name} with this "
                f"model: {1000 * each.latency:.2f} ms against {1000 * serving.latency:.2f} ms."
            )
        elif status == "untried":
            coming = serving is None or each in self.challengers()
            why = "yet" if coming else f"because {serving and serving.target.name} works"
            reason = f"{subject} has not been tried{'' if coming else ','} {why}."
        elif each in self.challengers():
            reason = (
                f"{subject} works, and will take over if it is better, once the session can move."
            )
        else:
            reason = each.note
        return DeviceReport(
            name,
            status == "usable",
            reason,
            status,
            target.label,
            target.driver,
            error,
            each.latency,
            each.difference,
            placement and copy.copy(placement.cpu_operators),
        )

    def _outrun(self, each: Standing) -> bool:
        current, ranked = self.current, self.ranked()
        if current is None or not current.sound or None in (each.latency, current.latency):
            return False
        return ranked.index(each) > ranked.index(current)
