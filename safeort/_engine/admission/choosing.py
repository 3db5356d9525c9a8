"""Which device a model is admitted to: now, for callers who wait, or later, in the background."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safeort._base import sync
from safeort._devices import crash_memory, health
from safeort._devices.order import Skip, bypassed, no_device, steps_for
from safeort._engine.admission.attempt import Attempt, Candidate, Terms
from safeort._engine.admission.contest import Contest
from safeort._engine.admission.loader import Loader, Observer
from safeort._engine.admission.monitor import Monitor
from safeort._engine.admission.sample import Sample
from safeort._engine.admission.standings import Standing, Standings
from safeort._engine.admission.verification import Verifier
from safeort._engine.calls import Run
from safeort.errors import SafeOrtError


class Admitted(NamedTuple):
    candidate: Candidate | None
    skips: Sequence[Skip] = ()  # those that its owner should hear of


class Admission:
    def __init__(self, loader: Loader, observer: Observer) -> None:
        self._loader, self._observer = loader, observer
        self.sample = Sample(loader)
        self.verifier = None if loader.plan.verify is False else Verifier(loader)
        self._serving: Candidate | None = None
        self._afresh = False  # as the first load was, for the devices that it didn't get to
        self._left: Skip | None = None  # the device that the model is moving away from
        self._left_for_crashes = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.standings = Standings(steps_for(self._loader.recipe()), self._loader.plan)
        self._contest = Contest(self._loader, self.standings, self.sample)

    def _attempt(self, terms: Terms) -> Attempt:
        return Attempt(self._loader, self.verifier, self.sample, self._observer, terms)

    # Leaving a device.

    def can_leave(self) -> bool:
        return self._loader.plan.enable_fallback and bool(self.standings.alternatives())

    def has_stand_in(self) -> bool:
        """Whether the `start_on` device could serve while the present one is loaded again."""
        stand_in = self.standings.stand_in
        if stand_in is None or stand_in is self.standings.current:
            return False
        return stand_in.sound and self._loader.plan.enable_fallback

    def leave(self, error: SafeOrtError, *, crashes: bool) -> None:
        """The next `open` tries the other devices first. Repeated `crashes` are remembered."""
        if (current := self.standings.current) is not None:
            current.failed(error)
            target = current.step.target._replace(fake=current.target.fake)
            self._left = Skip(current.step._replace(target=target, quiet=False), error)
            self._left_for_crashes = crashes

    # For callers who wait.

    def open(self, terms: Terms, *, isolated: bool) -> Admitted:
        """Admit the model to the best device that works, or to the `start_on` device."""
        if self.standings.current is None:
            self._afresh = terms.afresh
            self._start_afresh()
        standings, plan, left = self.standings, self._loader.plan, self._left
        attempt, found, current = self._attempt(terms), None, standings.current
        if left is not None:
            attempt.skips, attempt.crashes = [left], [left] * self._left_for_crashes
        if standings.fastest and not (current or (standings.stand_in and plan.enable_fallback)):
            found = self._contest.hold(attempt, standings.all, None, afresh=terms.afresh)
        for standing in () if found else standings.order(may_move=plan.enable_fallback):
            in_worker = isolated and (standing is current or standing.target.accelerated)
            if attempt.vet(standing) and (found := attempt.admit(standing, isolated=in_worker)):
                break
        if found is None:
            raise no_device(attempt.skips)
        return self._conclude(attempt, found, terms, first=not plan.reloading)

    def _conclude(
        self, attempt: Attempt, found: Candidate, terms: Terms, *, first: bool
    ) -> Admitted:
        loader, target = self._loader, found.loaded.target
        recipe, moved = loader.recipe(), found.standing is not self.standings.current
        for crash in attempt.crashes if moved else ():
            crash_memory.remember(recipe, crash.step.target, crash.reason)
        if terms.afresh:
            crash_memory.forgive(recipe, target)
        skips = [skip for skip in attempt.skips if skip.notable and (moved or self._left is None)]
        if first:
            skips += bypassed(target, found.loaded.backend.placement.device)
        if not loader.plan.reloading:
            loader.plan = loader.plan._replace(reloading=True)
        self._monitor(found)
        return Admitted(found, skips)

    def serve(self, found: Candidate) -> None:
        """The model has published this candidate."""
        self.standings.current, self._serving, self._left = found.standing, found, None
        found.standing.serves()

    # In the background.

    def next_try(self) -> float | None:
        """When `improve` will have something to do."""
        if not self._loader.plan.enable_fallback:
            return None
        waiting = self._contest.needs_a_sample()
        due = [each.due or 0 for each in self.standings.challengers() if each.timed or not waiting]
        return min(due, default=None)

    def improve(self, terms: Terms) -> Admitted:
        """Admit the model to a better device than the one that serves, if one works."""
        standings, current = self.standings, self.standings.current
        terms = terms._replace(afresh=self._afresh, background=True)
        attempt, found = self._attempt(terms), None
        known = [each.step.target for each in standings.all if each.error is not None]

        def due() -> list[Standing]:
            return [each for each in standings.challengers() if sync.passed(each.due)]

        if standings.fastest and not all(each.timed for each in due()):
            field = [each for each in standings.all if each is current or each in due()]
            found = self._contest.hold(attempt, field, self._serving, afresh=terms.afresh)
        for standing in () if found else due():
            ranked = standing.timed or not standings.fastest
            if ranked and attempt.vet(standing) and (found := self._bring_in(attempt, standing)):
                break
        attempt.skips = [skip for skip in attempt.skips if skip.step.target not in known]
        if found is None:
            for crash in attempt.crashes:
                crash_memory.remember(self._loader.recipe(), crash.step.target, crash.reason)
            return Admitted(None, [skip for skip in attempt.skips if skip.notable])
        return self._conclude(attempt, found, terms, first=not found.standing.has_served)

    def _bring_in(self, attempt: Attempt, standing: Standing) -> Candidate | None:
        loader = self._loader
        if standing.spoiled and not loader.plan.isolated:
            if found := attempt.admit(standing, isolated=True):
                health.of(standing.target, loader.plan).spoiled = True
            return found
        # It must take down neither a pool's other models nor, if it has failed, the application.
        if loader.plan.shared or (standing.error is not None and not loader.plan.isolated):
            if (trial := attempt.admit(standing, trial=True)) is None:
                return None
            trial.loaded.gate.retire(True)
        return attempt.admit(standing)

    def _monitor(self, found: Candidate) -> None:
        standings, (gate, backend, *_) = self.standings, found.loaded
        watching = standings.fastest or (standings.stand_in and self.sample.call is None)
        if found.checker or watching or (backend.placement.stateful and len(standings.all) > 1):
            wrong = functools.partial(self._observer.wrong, gate)
            served = sync.weakly(self._served) if watching else None
            gate.open = Monitor(found.loaded, found.checker, wrong, served)

    def _served(self, call: Run, seconds: float) -> None:
        if self.sample.call is None:
            self.sample.keep(call)
            self._observer.review()
        elif self.standings.fastest and self._contest.has_slowed(call, seconds):
            self._observer.review()

    def failed_on(self, call: Run) -> None:
        """A device that the model leaves will have to pass this request before it comes back."""
        plain = type(call.feed) is dict and all(type(v) is np.ndarray for v in call.feed.values())
        sampled = self.standings.fastest or self.standings.stand_in  # by the monitor
        if plain and not sampled and self.can_leave():
            self.sample.keep(call)
