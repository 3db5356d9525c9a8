"""Whether a run that failed on an accelerator did so because of the device or of its input.

No list of messages covers every driver, so the run is tried elsewhere: on the CPU, and if need be
on the same device, each in a worker of its own. Meanwhile the session serves on. A verdict stands
for every failure with the same message, so that a stream of bad requests costs one trial.
"""

from __future__ import annotations

import copy
import re
from typing import Literal

from safeort import _runtimes
from safeort._base import sync, vendors
from safeort._base.budget import Budget
from safeort._base.control import Control
from safeort._devices import health, names
from safeort._engine.admission.loader import Loader
from safeort._engine.calls import Run
from safeort._model import values
from safeort._model.recipe import Target
from safeort._model.values import Holder, Pointer, WorkerTensor
from safeort._runtimes import locality
from safeort.errors import InferenceError, InvalidInputError, SafeOrtError, UnsupportedError

Outcome = Literal["works", "fails", "fails alike", "unloadable"]

_SURE, _UNSURE, _LONGEST = 30.0, 1.0, 3600.0  # how long a verdict stands, which then doubles
_MOST_VERDICTS = 256


class _Verdict:
    def __init__(self, earlier: _Verdict | None) -> None:
        self.reached = sync.Latch()
        self.device = False  # is to blame
        self.term: float = earlier.term if earlier else 0.0
        self.until = float("inf")


class Trials:
    """One model's."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._verdicts: dict[tuple[str, str], _Verdict] = {}
        self._budget = Budget(8, 5.0)
        self._lock = sync.Lock()

    def blame_device(
        self, target: Target, in_worker: bool, call: Run, control: Control, error: Exception
    ) -> bool:
        """If the caller's time runs out first this raises, and the trial goes on for the next."""
        key = target.name, _gist(error)
        if health.of(target, self._loader.plan).is_blamed(key[1]):
            return True
        with self._lock:
            verdict = self._verdicts.get(key)
            if verdict is None or sync.passed(verdict.until):
                if not self._budget.take():
                    return False
                if len(self._verdicts) >= _MOST_VERDICTS:
                    self._verdicts.clear()
                try:
                    copied = on_the_host(call)
                except UnsupportedError:
                    return False  # only its owner knows what is at an address on a device
                except SafeOrtError:
                    return True  # even its inputs can't be read back
                verdict = _Verdict(verdict)
                sync.soon("trial", self._judge, verdict, target, in_worker, copied, key[1])
                self._verdicts[key] = verdict
        while not verdict.reached.wait(sync.SLICE):
            if control.stopped():
                raise control.error() from error
        return verdict.device

    def works_in_a_worker(self, target: Target, call: Run) -> bool:
        try:
            return self._try(target, on_the_host(call), "") == "works"
        except SafeOrtError:
            return False

    def _judge(
        self, verdict: _Verdict, target: Target, in_worker: bool, call: Run, gist: str
    ) -> None:
        sure = False
        try:
            on_cpu = self._try(
                names.CPU if target.runtime == "onnxruntime" else names.OPENVINO_CPU, call, gist
            )
            verdict.device, sure = on_cpu == "works", on_cpu != "unloadable"
            if on_cpu in ("fails", "unloadable"):
                anew = self._try(target, call, gist)
                verdict.device = anew == "works"
                if anew == on_cpu == "unloadable":  # as when an operator is written in Python
                    verdict.device = in_worker or not self._answers_here(target)
            if verdict.device and sure:
                health.of(target, self._loader.plan).blame(gist)
        finally:
            verdict.term = min(max(2 * verdict.term, _SURE if sure else _UNSURE), _LONGEST)
            verdict.until = sync.deadline_in(verdict.term)
            verdict.reached.set()

    def _try(self, target: Target, call: Run, gist: str) -> Outcome:
        control = self._loader.control(self._loader.plan.load_timeout)
        try:
            gate = self._loader.load_for_trial(target, control)
        except SafeOrtError:
            return "unloadable"
        try:
            results = gate.enter(call, control)
        except (InferenceError, InvalidInputError) as error:
            return "fails alike" if _gist(error) == gist else "fails"
        except SafeOrtError:
            return "unloadable"
        finally:
            gate.retire(True)
        return "works" if type(results) is list else "unloadable"

    def _answers_here(self, target: Target) -> bool:
        """Whether the device still runs the probe's tiny model in this process."""
        from safeort._devices import known_answer

        try:
            backend = _runtimes.load(known_answer.recipe({}), target, self._loader.control(None))
            try:
                return not known_answer.mistake(backend.run(None, known_answer.FEED, None))
            finally:
                backend.close(True)
        except SafeOrtError:
            return False


def _gist(error: Exception) -> str:
    """A message without its device, shapes and addresses."""
    return re.sub(r"0x[\da-fA-F]+|\d[\d, ]*", "", str(error).partition(": ")[2])[:2000]


def on_the_host(call: Run) -> Run:
    """A copy that needs neither the device nor the caller's memory."""
    feed = {name: host_copy(value) for name, value in call.feed.items()}
    return Run(call.names and list(call.names), feed, call.places and dict.fromkeys(call.places))


def host_copy(value: object) -> object:
    value = value._safeort_content if isinstance(value, Holder) else value
    if isinstance(value, Pointer):
        if value.device_type != "cpu":
            raise UnsupportedError("An address on a device can't be read.")
        value = values.at_address(value.address, value.element_type, value.shape)
    try:
        if isinstance(value, WorkerTensor):
            return value.numpy()
        if vendors.is_raw(value, "OrtValue"):
            value = locality.localize("An input", values.content_of(value), locality.Reach())
        return copy.deepcopy(value)
    except Exception as error:
        raise InferenceError(str(error)) from None
