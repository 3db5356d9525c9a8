"""`choose="fastest"`: when the devices are timed, and what is remembered of that."""

from __future__ import annotations

from collections.abc import Sequence

from safeort._base import sync
from safeort._devices import findings
from safeort._engine.admission.attempt import Attempt, Candidate
from safeort._engine.admission.loader import Loader
from safeort._engine.admission.sample import Sample
from safeort._engine.admission.standings import Standing, Standings
from safeort._engine.admission.verification import size_of
from safeort._engine.calls import Run
from safeort.errors import DeviceUnavailableError, ModelLoadError, UnsupportedError

_MUCH_SLOWER = 3  # than the runner-up
_NOISE = 0.001  # seconds
_SLOW_RUNS = 5  # in a row, after which the devices are timed again
_PAUSES = 5.0, 3600.0  # the first and the longest, between such timings
_LASTING = (DeviceUnavailableError, ModelLoadError, UnsupportedError)  # the rest may pass


class Contest:
    def __init__(self, loader: Loader, standings: Standings, sample: Sample) -> None:
        self._loader, self._standings, self._sample = loader, standings, sample
        self._record: findings.Record | None = None
        self._held = False
        self._slow_runs, self._again_at, self._pause = 0, 0.0, _PAUSES[0]

    def needs_a_sample(self) -> bool:
        return self._record is not None and self._sample.call is None

    def hold(
        self,
        attempt: Attempt,
        field: Sequence[Standing],
        serving: Candidate | None,
        *,
        afresh: bool,
    ) -> Candidate | None:
        """Find the devices' latencies. Returns the winner, if the copy that won is fit to serve."""
        loader, current = self._loader, self._standings.current
        field = [each for each in field if each is current or attempt.vet(each)]
        if (self._record is None and self._recall(afresh)) or self._sample.call is None:
            return None
        winner = attempt.race(field, serving if loader.pure else None)
        if winner is None:
            # A model whose operators are written in Python loads in this process alone.
            attempt.failed = [s for s in attempt.failed if not isinstance(s.error, ModelLoadError)]
            for each in field:
                each.timed = True
            return None
        for each in field:  # a winner that has since lost is raced again after a pause
            each.slowed = each is not winner.standing and (
                each.slowed or (self._held and each is current)
            )
            if each.slowed and each.sound:
                each.timed = False
                each.rest()
        if (
            not self._held
            and self._record
            and all(s.sound or isinstance(s.error, _LASTING) for s in field)
        ):
            times = [each.latency if each.sound else None for each in self._standings.all]
            self._record.write({"latencies": times})
        self._held = True
        if winner.standing is not current and loader.is_private and loader.pure:
            return winner
        if winner is not serving:
            winner.loaded.gate.retire(True)
        return None

    def _recall(self, afresh: bool) -> bool:
        loader, everyone = self._loader, self._standings.all
        sizes = {name: size_of(value) for name, value in (loader.plan.warmup or {}).items()}
        # A device that has come or gone since makes it a different question.
        question = "fastest", sizes, [each.sound or each.status == "wrong" for each in everyone]
        targets = [each.target for each in everyone]
        self._record = findings.Record(loader.digest, loader.plan, targets, question)
        match {} if afresh else self._record.read():
            case {"latencies": list(times)} if len(times) == len(everyone):
                for each, seconds in zip(everyone, times, strict=True):
                    each.latency, each.timed = seconds if type(seconds) is float else None, True
                self._held = True
        return self._held

    def has_slowed(self, call: Run, seconds: float) -> bool:
        """Note a run's time. Returns True if the devices should now be timed again."""
        limit = _MUCH_SLOWER * self._standings.runner_up() + _NOISE
        slow = seconds > limit and seconds > limit * self._sample.times_larger(call)
        self._slow_runs = (self._slow_runs + 1) * slow
        if self._slow_runs < _SLOW_RUNS or not sync.passed(self._again_at):
            return False
        self._again_at, self._pause = (
            sync.deadline_in(self._pause),
            min(2 * self._pause, _PAUSES[1]),
        )
        for each in self._standings.all:
            each.timed &= each.latency is None  # those with no latency never ran the model
        if self._record is not None:
            self._record.remove()  # so that the next launch finds out for itself
        return True
