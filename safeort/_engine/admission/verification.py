"""`verify`: which of a device's results are checked, and when.

A request is checked before it returns if it is unlike any that has been checked. Others are checked
now and then, in the background.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from safeort._base import callers, sync
from safeort._base.control import Control, Switch, locked
from safeort._base.logs import log
from safeort._devices import findings, screening
from safeort._devices.comparison import Comparison
from safeort._engine.admission import judging
from safeort._engine.admission.loader import Loaded, Loader
from safeort._engine.admission.standings import Standing
from safeort._engine.admission.trials import host_copy, on_the_host
from safeort._engine.calls import Invoke, Run
from safeort._engine.gate import Gate
from safeort._model import values
from safeort._model.values import Holder
from safeort._runtimes.protocol import Backend
from safeort.errors import ClosedError, DeviceUnavailableError, SafeOrtError

SPOT_EVERY = 4.0  # seconds between checks in the background, at least
_SHARE = 0.02  # of one core's time, which they may take in the long run
_SAVED = 3.0  # the most seconds of that allowance that can be saved up
_MUCH_LARGER = 2
_LEAST_LIMIT = 60.0  # for a check that has no `load_timeout`, in a session that has a `timeout`


Wrong = Callable[[SafeOrtError], object]


class _Job:
    """One request to check. A caller waits for an `urgent` one."""

    def __init__(self, call: Run, got: dict[str, object], options: object, urgent: bool) -> None:
        self.call, self.got, self.options, self.urgent = call, got, options, urgent
        self.done = sync.Latch()
        self.error: Exception | None = None


def _await(job: _Job, run: Control | None, gate: Gate) -> None:
    """The check is part of admitting the device, so the run's `timeout` is paused meanwhile."""
    run, began = run or Control(), time.perf_counter()
    deadline = run.deadline
    try:
        run.deadline = None
        while not job.done.wait(sync.SLICE):
            run.check()
            if gate.cancelled:
                raise ClosedError("The run was cancelled because its session was closed.")
    finally:
        run.deadline = deadline and deadline + time.perf_counter() - began
    if job.error is not None:
        raise job.error


class Verifier:
    """What the checks on all of one model's devices share.

    The reference has a loader of its own, because it must outlast the runs that a close waits for.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.for_reference = Loader(loader.recipe())
        self.warned = False
        self.lock = sync.Lock()
        self._judge: judging.Judge | None = None
        self._checkers: dict[Standing, Checker] = {}

    def after_fork(self) -> None:
        for gate in self.for_reference.gates:
            gate.disown()
        self.for_reference.after_fork(Gate())
        self.lock, self._judge = sync.Lock(), None

    def close(self, wait: bool) -> None:
        self.for_reference.closing.set(True)
        self.for_reference.snapshot = None
        for gate in self.for_reference.gates:
            gate.retire(wait, 0)

    @property
    def judge(self) -> judging.Judge:
        if self._judge is None:
            self._judge = judging.Judge(self.for_reference)
        return self._judge

    def checker(self, standing: Standing, *, afresh: bool = False) -> Checker:
        """Raises if the device is remembered to have been wrong."""
        if standing not in self._checkers:
            self._checkers[standing] = Checker(self, standing, afresh)
        if (error := self._checkers[standing].error) is not None:
            raise error
        return self._checkers[standing]


class Checker:
    """One model on one device."""

    def __init__(self, verifier: Verifier, standing: Standing, afresh: bool) -> None:
        self._verifier, self._loader, self._standing = verifier, verifier.loader, standing
        self.error: SafeOrtError | None = None
        # What the checks so far have covered: the largest size of each input, and a mark for each
        # output, for each that has had a NaN or an infinity, and for data that is not constant.
        self._sizes: dict[str, int] = {}
        self._seen: set[str] = set()
        self._outputs: list[str] = []
        self._half = False
        self._next_spot, self._credit, self._credit_at = 0.0, _SAVED, time.perf_counter()
        self._busy: dict[_Job, None] = {}
        self._record = None
        if standing.target.name != "cpu" or standing.target.fake:
            digest = "" if standing.target.fake else self._loader.digest
            self._record = findings.Record(digest, self._loader.plan, [standing.target], "verify")
            self._record.remove() if afresh else self._recall(self._record.read())

    def _recall(self, found: Mapping[str, object]) -> None:
        match found:
            case {"wrong": str(reason), "difference": float(difference)}:
                self._standing.difference = difference
                again = "A swap that names it, or safeort.devices(refresh=True), checks it again"
                self.error = _refusal(f"when it was last checked, {reason}. {again}")
            case {"sizes": dict(sizes), "seen": list(seen), "difference": float(difference)}:
                self._sizes = {name: size for name, size in sizes.items() if type(size) is int}
                self._seen, self._standing.difference = set(map(str, seen)), difference

    def begin(self, loaded: Loaded) -> bool:
        """For each load. Returns False if the device is itself the reference."""
        backend = loaded.backend
        self._outputs, self._next_spot = [port.name for port in backend.signature.outputs], 0.0
        self._busy = {}  # after a fork, their threads are gone
        if backend.placement.device == "cpu":
            return False
        self._half = screening.may_use_half(loaded.target, backend.placement)
        if loaded.target.runtime == "openvino":
            with contextlib.suppress(SafeOrtError):
                ask = Invoke("get_property", ("INFERENCE_PRECISION_HINT",))
                self._half |= "16" in str(loaded.gate.enter(ask, self._control()))
        judge = self._verifier.judge
        if backend.placement.device == judge.reference.target.name and not self._half:
            return bool(loaded.target.fake)
        stateful = "it has a state, so only the first run of a sequence is checked"
        self._doubt(judge.doubt(self._outputs) or stateful * backend.placement.stateful)
        return True

    # Deciding what to check.

    def _covers(self, call: Run) -> bool:
        for name, value in call.feed.items():
            if size_of(value) > _MUCH_LARGER * self._sizes.get(name, -1):
                return False
        if not self._seen.issuperset(f"output {name}" for name in self._names(call)):
            return False
        return "varied" in self._seen or not judging.is_varied(_contents(call.feed))

    def _names(self, call: Run) -> list[str]:
        return list(dict.fromkeys(call.places or call.names or self._outputs))

    def serve(
        self, call: Run, control: Control | None, backend: Backend, gate: Gate, wrong: Wrong
    ) -> Sequence[object]:
        """Make the call, and check it if it needs that. `wrong` is told if the device fails."""
        copy = None
        try:
            urgent = not self._covers(call)
            if urgent or self._spot_is_due():
                copy = on_the_host(call)  # now, since the run may overwrite its own inputs
        except Exception as cause:
            results = call.on(backend, control)  # which explains a bad request
            self._doubt(f"a request can't be copied: {cause}")
            return results
        results = call.on(backend, control)
        # Any sequence but a list means that every place has been filled.
        filled = results if type(results) is list or not call.places else call.places.values()
        got = dict(zip(call.places or call.names or self._outputs, filled, strict=False))
        urgent |= not self._seen.issuperset(_oddities(got))
        try:
            if urgent and copy is None and not _in_place(call):
                copy = on_the_host(call)
            if copy is not None:
                got = {name: host_copy(value) for name, value in got.items()}
        except SafeOrtError as cause:
            self._doubt(f"a request can't be copied: {cause}")
            copy = None
        try:
            if copy is not None:
                job = _Job(copy, got, control and control.options, urgent)
                sync.soon("verify", self._work, job, wrong)
                if urgent:
                    _await(job, control, gate)
            if self.error is not None:
                wrong(self.error)
                raise _refusal(str(self.error))
        except SafeOrtError as error:
            error._spent = _in_place(call) and not (copy and _restore(call, copy))
            raise
        return results

    def _spot_is_due(self) -> bool:
        if (now := time.perf_counter()) < self._next_spot:
            return False
        self._credit = min(_SAVED, self._credit + _SHARE * (now - self._credit_at))
        self._credit_at = now
        self._next_spot = now + SPOT_EVERY
        return self._credit > 0 and not self._busy

    # Checking.

    def admit(self, call: Run, results: Sequence[object], cancel: Sequence[Switch]) -> None:
        """Check the sample, or raise."""
        if not self._covers(call) or self._standing.error is not None:
            got = dict(zip(self._names(call), map(host_copy, results), strict=False))
            control = self._control([self._loader.closing, *cancel])
            locked(self._verifier.lock, control.check, self._check, call, got, control)
        if self.error is not None:
            raise self.error

    def _work(self, job: _Job, wrong: Wrong) -> None:
        """On a thread of its own, so that the work is not lost if its caller stops waiting."""
        call, got, verifier = job.call, job.got, self._verifier
        control = self._control()
        control.options = job.options
        try:
            self._busy[job] = None
            with verifier.lock:
                if not job.urgent:
                    reference = verifier.judge.reference
                    before = reference.cpu_seconds() + time.thread_time()
                    self._check(call, got, control)
                    self._credit -= max(0, reference.cpu_seconds() + time.thread_time() - before)
                # Another thread's request may have been checked while this one waited.
                elif not (self._covers(call) and self._seen.issuperset(_oddities(got))):
                    self._check(call, got, control)
            if self.error is not None:
                wrong(self.error)
        except Exception as error:
            job.error = error
            if not job.urgent and control.reason != "closed":
                log("exception", "a check in the background failed")
        finally:
            self._busy.pop(job, None)
            job.done.set()

    def _check(self, call: Run, got: dict[str, object], control: Control) -> None:
        if self.error is not None:
            return
        if judging.has_nan(call.feed):
            return self._doubt("a request that has a NaN in it can't be compared")
        call = call._replace(names=None if call.places or not call.names else list(got))
        try:
            with np.errstate(all="ignore"):
                found = self._verifier.judge.judge(call, got, control, half=self._half)
        except SafeOrtError as error:
            if control.stopped() and control.reason != "deadline":
                raise control.error() from None
            cause = (error._summary or str(error)).partition("\n")[0].rstrip(".")
            found = Comparison("unsure", None, f"it failed on the CPU: {cause}")
        standing, before = self._standing, (dict(self._sizes), set(self._seen))
        if found.error is not None:
            standing.difference = max(found.error, standing.difference or 0.0)
        if found.outcome == "wrong":
            self.error = _refusal(found.detail)
            standing.failed(self.error)
            return self._remember(wrong=found.detail)
        self._doubt(found.detail)
        for name, value in call.feed.items():
            self._sizes[name] = max(size_of(value), self._sizes.get(name, 0))
        self._seen |= {*(f"output {name}" for name in got), *_oddities(got)}
        self._seen |= {"varied"} if judging.is_varied(call.feed) else set()
        self._next_spot = max(self._next_spot, sync.deadline_in(SPOT_EVERY / 2))
        if found.outcome == "right" and before != (self._sizes, self._seen):
            self._remember(sizes=self._sizes, seen=sorted(self._seen))

    def _remember(self, **fields: object) -> None:
        if self._record is not None:
            about = {"device": self._standing.target.name}
            self._record.write(about | {"difference": self._standing.difference or 0.0} | fields)

    def _doubt(self, why: str) -> None:
        if why and not self._standing.note:
            device = self._standing.target.name
            self._standing.note = f"{device} can't be checked in full with this model: {why}."
            if not self._verifier.warned:
                self._verifier.warned = True
                callers.warn(f"{self._standing.note} The session is {self._loader.name!r}.")

    def _control(self, cancel: Sequence[Switch] = ()) -> Control:
        plan = self._loader.plan
        limit = plan.load_timeout or (plan.timeout and max(_LEAST_LIMIT, 100 * plan.timeout))
        return self._verifier.for_reference.control(limit, cancel)


def _refusal(reason: str) -> SafeOrtError:
    error = DeviceUnavailableError(reason)
    error._fault, error._faulty, error._status = "wrong", True, "wrong"
    return error


def size_of(value: object) -> int:
    """How many elements an input has. It may be a nested list, or a tensor on a device."""
    if type(value) is np.ndarray:
        return value.size
    value = _content(value)
    if isinstance(value, list | tuple):
        return len(value) and len(value) * size_of(value[0])
    shape = getattr(value, "shape", ())
    return int(math.prod(shape() if callable(shape) else shape))


def _content(value: object) -> object:
    return value._safeort_content if isinstance(value, Holder) else value


def _as_array(value: object) -> object:
    if type(value) is values.Pointer and value.device_type == "cpu":
        return values.at_address(value.address, value.element_type, value.shape)
    return value


def _contents(feed: Mapping[str, object]) -> dict[str, object]:
    return {name: _content(value) for name, value in feed.items()}


def _oddities(results: Mapping[str, object]) -> list[str]:
    """Marks for the outputs in host memory that have a NaN or an infinity."""
    found = []
    for name, value in results.items():
        value = _as_array(value)
        if type(value) is np.ndarray and value.dtype.kind == "f" and not np.isfinite(value).all():
            tests = {"NaN": np.isnan, "infinity": np.isinf}
            found += [f"{kind} in {name}" for kind, test in tests.items() if test(value).any()]
    return found


def _in_place(call: Run) -> bool:
    return values.overlap(_contents(call.feed).values(), (call.places or {}).values())


def _restore(call: Run, copy: Run) -> bool:
    """Undo a run that has overwritten its own inputs, so that it can be made again."""
    places = list((call.places or {}).values())
    for name, value in _contents(call.feed).items():
        if values.overlap([value], places):
            if not isinstance(value := _as_array(value), np.ndarray):
                return False
            value[...] = copy.feed[name]
    return True
