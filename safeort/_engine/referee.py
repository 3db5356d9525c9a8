"""Whether a run that failed on an accelerator did so because of the device or of its input.

No list of messages covers every driver, so the run is tried elsewhere: on the CPU, and if need be
on the same device in a new process. Meanwhile the session serves on. A verdict stands for every
failure with the same message, so that a stream of bad requests costs one trial.
"""

from __future__ import annotations

import copy
import re
from typing import TYPE_CHECKING, Any, Literal

from safeort._base import sync, vendors
from safeort._base.control import Control
from safeort._devices import names
from safeort._engine.budget import Budget
from safeort._engine.calls import Call, Invoke, Run
from safeort._model import values
from safeort._model.recipe import Target
from safeort._model.values import Holder, Pointer, WorkerTensor
from safeort.errors import InferenceError, InvalidInputError, SafeOrtError, UnsupportedError

if TYPE_CHECKING:
    from safeort._engine.model import Model

Outcome = Literal["works", "fails", "fails alike", "unloadable"]

_SURE, _UNSURE, _LONGEST = 30.0, 1.0, 3600.0  # how long a verdict stands, which then doubles
_MOST_CASES = 256


class _Case:
    def __init__(self, earlier: _Case | None) -> None:
        self.decided = sync.Latch()
        self.device = False  # is to blame
        self.term: float = earlier.term if earlier else 0.0
        self.until = float("inf")


class Referee:
    def __init__(self) -> None:
        self._cases: dict[tuple[str, str], _Case] = {}
        self._trials = Budget(8, 5.0)
        self._lock = sync.Lock()

    def blames_device(self, model: Model, call: Call, control: Control, error: Exception) -> bool:
        """False too if the caller's time runs out first. The trial goes on for the next caller."""
        key = model.device, _gist(error)
        with self._lock:
            case = self._cases.get(key)
            if case is None or sync.passed(case.until):
                if not self._trials.take():
                    return False
                if len(self._cases) >= _MOST_CASES:
                    self._cases.clear()
                try:
                    copied = _on_the_host(call)
                except UnsupportedError:
                    return False  # only its owner knows what is at an address on a device
                except SafeOrtError:
                    return True  # even its inputs can't be read back
                case = _Case(case)
                sync.soon("referee", _hear, case, model, copied, key[1])
                self._cases[key] = case
        while not case.decided.wait(sync.SLICE):
            if control.stopped() or model.retired:
                return False
        return case.device

    def works_in_a_worker(self, model: Model, call: Call) -> bool:
        try:
            return _trial(model, model.target, True, _on_the_host(call), "") == "works"
        except SafeOrtError:
            return False


def _hear(case: _Case, model: Model, call: Call, gist: str) -> None:
    sure = False
    try:
        target = model.target
        cpu = names.CPU if target.runtime == "onnxruntime" else names.OPENVINO_CPU
        on_cpu = _trial(model, cpu, model.in_worker, call, gist)
        case.device, sure = on_cpu == "works", on_cpu != "unloadable"
        if on_cpu in ("fails", "unloadable"):
            anew = _trial(model, target, True, call, gist)
            case.device = anew == "works" or anew == on_cpu == "unloadable"
    finally:
        case.term = min(max(2 * case.term, _SURE if sure else _UNSURE), _LONGEST)
        case.until = sync.deadline_in(case.term)
        case.decided.set()


def _trial(model: Model, target: Target, in_worker: bool, call: Call, gist: str) -> Outcome:
    try:
        gate = model.load_aside(target, in_worker)
    except SafeOrtError:
        return "unloadable"
    try:
        results = gate.enter(call, model.control("run", model.plan.load_timeout))
    except (InferenceError, InvalidInputError) as error:
        return "fails alike" if _gist(error) == gist else "fails"
    except SafeOrtError:
        return "unloadable"
    finally:
        gate.retire(True)
    return "works" if type(results) is list else "unloadable"


def _gist(error: Exception) -> str:
    """A message without its device, shapes and addresses."""
    return re.sub(r"0x[\da-fA-F]+|\d[\d, ]*", "", str(error).partition(": ")[2])[:2000]


def _on_the_host(call: Call) -> Call:
    """A copy that needs neither the device nor the caller's memory."""
    if isinstance(call, Invoke):
        raise UnsupportedError("Only a run can be tried elsewhere.")
    feed = {name: host_copy(value) for name, value in call.feed.items()}
    if call.places is None:
        return Run(call.names and list(call.names), feed)
    return Run.into(dict.fromkeys(call.places), feed)


def host_copy(value: Any) -> Any:
    value = value._safeort_content if isinstance(value, Holder) else value
    if isinstance(value, Pointer):
        if value.device_type != "cpu":
            raise UnsupportedError("An address on a device can't be read.")
        value = values.at_address(value.address, value.element_type, value.shape)
    try:
        if isinstance(value, WorkerTensor) or vendors.is_raw(value, "OrtValue"):
            return value.numpy().copy()
        return copy.deepcopy(value)
    except Exception as error:
        raise InferenceError(str(error)) from None
