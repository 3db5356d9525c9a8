"""One pass over some of a model's devices: each is probed, loaded, warmed, verified and timed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from safeort._base.control import Switch
from safeort._base.raw_errors import drop_locals
from safeort._devices.order import Skip, Step
from safeort._devices.vetting import Vetting
from safeort._engine.admission import timing
from safeort._engine.admission.loader import Loaded, Loader, Observer
from safeort._engine.admission.sample import Sample, made_up, rehearse
from safeort._engine.admission.standings import Standing
from safeort._engine.admission.verification import Checker, Verifier
from safeort._engine.calls import Run
from safeort.errors import ClosedError, InferenceError, InvalidInputError, SafeOrtError


class Terms(NamedTuple):
    """What is asked of an attempt."""

    cancel: Sequence[Switch] = ()
    afresh: bool = False  # whatever is remembered against a device, try it
    refused: Sequence[Skip] = ()  # devices that this very model has just failed on
    swapping: bool = False
    background: bool = False  # another device serves meanwhile


class Candidate(NamedTuple):
    standing: Standing
    loaded: Loaded
    checker: Checker | None = None


class Attempt:
    def __init__(
        self,
        loader: Loader,
        verifier: Verifier | None,
        sample: Sample,
        observer: Observer,
        terms: Terms,
    ) -> None:
        self._loader, self._verifier, self._sample = loader, verifier, sample
        self._observer, self._terms = observer, terms
        self._switches = [loader.closing, *terms.cancel]
        self.skips: list[Skip] = []
        self.crashes: list[Skip] = []
        self.failed: list[Standing] = []

    def vet(self, standing: Standing) -> bool:
        """Whether the device may be loaded. If not, the reason has been noted."""
        if standing in self.failed:
            return False
        step, probing = standing.step, functools.partial(self._loader.progress, "probing")
        afresh = self._terms.afresh or (self._terms.background and standing.has_served)
        try:
            for skip in self._terms.refused:
                if skip.step.target == step.target:
                    raise skip.error
            vetting = Vetting(self._loader.recipe(), self._switches, probing, afresh)
            standing.target = vetting.vet(step, self.skips)
            if self._verifier is not None:
                self._verifier.checker(standing, afresh=self._terms.afresh)
        except SafeOrtError as error:
            self._fail(standing, error, "absent")
        return standing not in self.failed

    def admit(
        self, standing: Standing, *, isolated: bool = False, trial: bool = False
    ) -> Candidate | None:
        """For a device that has been vetted. The keywords are those of `Loader.load`."""
        loader, loaded = self._loader, None
        limit = loader.warm_up_limit() if self._terms.swapping or self._terms.background else None
        try:
            try:
                given = standing.target, self._observer, self._terms.cancel
                loaded = loader.load(*given, isolated=isolated, trial=trial, warm_up_limit=limit)
                standing.placement = loaded.backend.placement
                checker = self._prove(standing, loaded)
            except BaseException:
                if loaded is not None:
                    loaded.gate.retire(True)
                raise
        except SafeOrtError as error:
            self._fail(standing, error)
            # A driver that has failed in this process gets its next chance in a worker.
            standing.spoiled |= not (isolated or trial)
            if error._fault == "crash":
                self.crashes.append(Skip(Step(standing.target, standing.step.label), error))
            return None
        standing.passed()
        return Candidate(standing, loaded._replace(warmed=None), checker)

    def _prove(self, standing: Standing, loaded: Loaded) -> Checker | None:
        loader, call, results = self._loader, self._sample.call, loaded.warmed
        if self._terms.background:
            if call is None and loader.pure and (dummy := made_up(loaded.backend.signature)):
                with contextlib.suppress(InferenceError, InvalidInputError):
                    self._run(loaded, dummy)
                call = self._sample.call
            if call is not None:
                results = results or self._run(loaded, call)
                if loader.plan.timeout is not None:  # or no call would be served
                    self._run(loaded, call, loader.plan.timeout)
        checker = self._verifier.checker(standing) if self._verifier else None
        if checker is None or not checker.begin(loaded):
            return None
        if call is not None and results is not None:
            checker.admit(call, results, self._terms.cancel)
        return checker

    def _run(self, loaded: Loaded, call: Run, timeout: float | None = None) -> list[object]:
        loader = self._loader
        limit = timeout or loader.plan.load_timeout or loader.warm_up_limit()
        return rehearse(loaded, call, loader.control(limit, self._terms.cancel))

    def _fail(self, standing: Standing, error: SafeOrtError, status: str = "failed") -> None:
        if any(switch.on for switch in self._switches) or isinstance(error, ClosedError):
            raise error
        drop_locals(error)
        standing.failed(error, status)
        self.failed.append(standing)
        if not any(skip.error is error for skip in self.skips):
            quiet = standing.step.quiet and standing.status != "wrong"
            self.skips.append(Skip(standing.step._replace(quiet=quiet), error))

    def race(self, field: Iterable[Standing], serving: Candidate | None = None) -> Candidate | None:
        """Time the devices, in the order of the list, and return the winner.

        Each meets the best so far, so no more than two are loaded at once. `serving` is one of
        them, if it can be timed where it is.
        """
        pair, timed = list[Candidate](), list[Standing]()

        def keep(kept: Sequence[Candidate]) -> None:
            for each in pair:
                if each not in kept and each is not serving:
                    each.loaded.gate.retire(True)
            pair[:] = kept

        try:
            for standing in field:
                here = serving if serving and serving.standing is standing else None
                if found := here or self.admit(standing, trial=True):
                    pair.append(found)
                if len(pair) == 2:
                    keep(self._time(pair, timed, serving))
            if pair and pair[0].standing not in timed:
                keep(self._time(pair, timed, serving))
        except BaseException:
            keep([])
            raise
        return next(iter(pair), None)

    def _time(
        self, pair: list[Candidate], timed: list[Standing], serving: Candidate | None
    ) -> list[Candidate]:
        """Returns the one to keep, unless a lone one has failed."""
        call, best, running = self._sample.call, pair[0].standing, pair[:1]
        assert call is not None

        def run(each: Candidate) -> None:
            running[0] = each
            self._run(each.loaded, call)

        try:
            times = timing.fastest_times([functools.partial(run, each) for each in pair])
        except SafeOrtError as error:
            if running[0] is serving:
                raise
            self._fail(running[0].standing, error)
            return [each for each in pair if each is not running[0]]
        # Scaled to the best's earlier time, so that times from different rounds can be compared.
        scale = best.latency / times[0] if best in timed and best.latency else 1
        for each, seconds in zip(pair, times, strict=True):
            each.standing.latency, each.standing.timed = seconds * scale, True
            timed.append(each.standing)
        return pair[-1:] if timing.displaces(times[-1] * scale, times[0] * scale) else pair[:1]
