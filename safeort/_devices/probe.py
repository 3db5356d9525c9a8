"""Trying a device in a throwaway process, before this one goes near its driver."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from safeort._base import sync
from safeort._base.control import Control, Switch, locked
from safeort._devices import fingerprint, hardware, names, screening, verdicts
from safeort._devices.verdicts import Verdict
from safeort._model.files.snapshot import stamp
from safeort._model.providers import is_address, traits
from safeort._model.recipe import PoolSettings, Recipe, Target
from safeort._model.settings import Calls, ProcessSettings, Settings
from safeort._runtimes import inheritance
from safeort._system import libraries
from safeort.errors import (
    ClosedError,
    DeadlineError,
    DeviceUnavailableError,
    SafeOrtError,
    UnsupportedError,
    WorkerCrashedError,
)

if TYPE_CHECKING:
    from safeort._workers.host.throwaway import Throwaway

DEFAULT_TIMEOUT = 30.0
_COMPILERS_TIMEOUT = 600.0  # a first engine can take minutes, however small the model

# Every option reaches the probe but those that name the caller's files, shapes or memory, and
# graph capture, which needs a binding.
_NOT_FOR_THE_PROBE = re.compile(
    r"cache_?(dir|path|prefix|key|enable)|profil|shape|dump|calibration|int8|^layout"
    r"|user_compute|aux_stream_array|external|(^|[._])context|deviceId"
    r"|bytestream|graph_?capture|(cuda|hip)_graph|affinity",
    re.IGNORECASE,
)


class _Question(NamedTuple):
    key: object  # plain data that tells it from every other
    target: Target
    settings: ProcessSettings
    trial: Callable[[Throwaway], Verdict]
    timeout: float | None
    pool: PoolSettings | None = None  # whose variables and initializer the probe gets
    afresh: bool = False  # a stored verdict that the device is faulty doesn't count


def judge(
    target: Target,
    options: Settings,
    timeout: float | None,
    abort: Sequence[Switch] = (),
    pool: PoolSettings | None = None,
    *,
    afresh: bool = False,
) -> Verdict:
    """Whether the first provider or device of `target` gives right answers."""
    return _ask(_known_answer(target, options, timeout)._replace(pool=pool, afresh=afresh), abort)


def judge_model(recipe: Recipe, target: Target, abort: Sequence[Switch]) -> Verdict:
    """Whether a process survives loading this very model. An ordinary error counts as survival."""
    options = recipe.plan.options

    def trial(worker: Throwaway) -> Verdict:
        try:
            worker.load(recipe)
        except (WorkerCrashedError, DeadlineError):
            raise
        except SafeOrtError as error:
            return Verdict("failed", str(error))
        return Verdict("usable")

    shapes = [call for call in options.calls if "dimension" in call[0]]
    key = [fingerprint.model(recipe.snapshot), target[:4], options.entries, shapes]
    timeout = recipe.plan.load_timeout
    return _ask(_Question(key, target, inheritance.capture(), trial, timeout), abort)


def judge_listing(settings: ProcessSettings) -> Verdict:
    """Whether onnxruntime survives loading the plugins in `settings` and listing their devices.

    `found` has the providers of the last plugin.
    """

    def trial(worker: Throwaway) -> Verdict:
        from safeort._runtimes.onnxruntime.process_state import list_providers

        found: Any = worker.ask(list_providers)
        return Verdict("usable", found=" ".join(map(str, found)))

    target = names.CPU._replace(name="the plugins")
    settings = inheritance.capture()._replace(plugins=settings.plugins)
    return _ask(_Question("listing", target, settings, trial, DEFAULT_TIMEOUT), ())


def _known_answer(target: Target, options: Settings, timeout: float | None) -> _Question:
    providers = tuple((name, _for_the_probe(given)) for name, given in target.providers[:1])
    calls: Calls = tuple(
        (method, tuple(_for_the_probe(a) if isinstance(a, dict) else a for a in arguments))
        for method, arguments in target.calls
    )
    choosy = bool(providers) and traits(providers[0][0]).takes_every_model
    target = Target(target.name, target.runtime, providers, calls, choosy)
    cuda = any(traits(name).needs_cuda for name, _ in target.named_providers)
    scope = "openvino." if target.runtime == "openvino" else "ep."
    entries = _for_the_probe(
        {key: value for key, value in options.entries.items() if key.lower().startswith(scope)}
    )

    def trial(worker: Throwaway) -> Verdict:
        from safeort._devices import known_answer

        try:
            conv = cuda and bool(worker.ask(libraries.has_cudnn))
            worker.load(known_answer.recipe(entries, conv))
        except DeviceUnavailableError as error:
            logged = worker.ask(hardware.complaint, target, entries)
            return Verdict("failed", ": ".join(filter(None, (str(error).strip(), str(logged)))))
        mistake = known_answer.mistake(worker.run(known_answer.FEED))
        return Verdict("wrong", mistake) if mistake else Verdict("usable")

    timeout = timeout or (_COMPILERS_TIMEOUT if screening.compiles(target) else DEFAULT_TIMEOUT)
    key = [target[:4], entries, *map(os.path.basename, libraries.in_cuda_wheels() if cuda else ())]
    return _Question(key, target, inheritance.capture(), trial, timeout)


def _for_the_probe(options: dict[str, str]) -> dict[str, str]:
    kept = (key for key in options if not (is_address(key) or _NOT_FOR_THE_PROBE.search(key)))
    return {key: options[key] for key in kept}


class _Turn:
    """Threads with the same question take turns, and those that waited share the answer."""

    def __init__(self) -> None:
        self.lock = sync.Lock()
        self.last: Verdict | None = None


_turns: dict[str, _Turn] = {}
sync.after_fork(_turns.clear)


def _ask(question: _Question, abort: Sequence[Switch]) -> Verdict:
    settings, timeout = question.settings, question.timeout
    around: list[object] = []
    if question.target.runtime == "onnxruntime":
        around = [(path, stamp(path)) for _, path in settings.plugins]
        around += sorted({os.path.dirname(path) for path in settings.libraries})
    if (pool := question.pool) and (pool.variables or pool.initializer):
        around += [pool.variables, pool.initializer]
    path = verdicts.path_for([question.key, around])
    turn = _turns.setdefault(path, _Turn())
    seen = turn.last

    def answer() -> Verdict:
        known = verdicts.read(path) if turn.last is seen else turn.last
        if question.afresh and known is not None and known.faulty and turn.last is seen:
            known = None
        # A device that hung is tried again if it is given longer.
        if known is None or 0 < known.waited < (timeout or float("inf")):
            known = turn.last = _try(question, abort)
            verdicts.write(path, question.target.name, known)
        return known

    # The grace is for a turn with the same timeout, whose probe takes a moment to end.
    waiting = _control(timeout and timeout + 5, abort)
    try:
        return locked(turn.lock, waiting.check, answer)
    except DeadlineError:
        return Verdict("failed", f"its probe gave no answer within {timeout:g} s", tried=False)


def _control(timeout: float | None, abort: Sequence[Switch]) -> Control:
    control = Control(timeout, "load")
    for switch in abort:
        switch.follow(control)
    return control


def _try(question: _Question, abort: Sequence[Switch]) -> Verdict:
    from safeort._workers.host.throwaway import Throwaway

    control, target = _control(question.timeout, abort), question.target
    started, seen = False, hardware.Hardware()
    try:
        with Throwaway(target, question.settings, control, question.pool) as worker:
            started = True
            # OpenVINO is asked afterwards, so that a crash shows the call that a load makes.
            if target.runtime == "onnxruntime":
                seen = _describe(worker, target)
            if seen.missing and screening.needs_hardware(target):
                verdict = Verdict("absent", seen.missing)
            else:
                verdict = _outcome(question, worker, control)
            if target.runtime == "openvino":
                seen = _describe(worker, target)
            worker.finish()  # a driver that crashes as it is released would take the host down too
    except WorkerCrashedError as error:
        verdict = _crashed(error)
        started &= verdict.faulty
    except DeadlineError as error:
        waited = float(control.timeout or 0)
        what = "it hung: the probe gave no answer" if started else "the probe had not started"
        verdict = Verdict(
            "hung" if started else "failed",
            f"{what} within {waited:g} s, and timed out",
            waited=waited,
            native_stack=tuple(error.native_stack),
            why_no_stack=str(error._context.get("why_no_stack", "")),
        )
    except SafeOrtError as error:
        forgot_freeze_support = isinstance(error, UnsupportedError) and not started
        if control.reason or forgot_freeze_support or isinstance(error, ClosedError):
            raise
        verdict = Verdict("failed", str(error))
    if verdict.status == "failed" and seen.missing:
        detail = "" if verdict.reason == seen.missing else f" ({verdict.reason})"
        verdict = Verdict("absent", seen.missing + detail)
    found = verdict.found or " ".join(seen.others) * (question.key != "listing")
    return verdict._replace(found=found, label=seen.label, driver=seen.driver, tried=started)


def _outcome(question: _Question, worker: Throwaway, control: Control) -> Verdict:
    try:
        return question.trial(worker)
    except (WorkerCrashedError, DeadlineError, ClosedError):
        raise
    except SafeOrtError as error:
        if control.reason:
            raise
        # The caller knows nothing of our model, which is sound.
        return Verdict("failed", re.sub(r"^The model .*? can't be loaded on \S+: ", "", str(error)))


def _describe(worker: Throwaway, target: Target) -> hardware.Hardware:
    match worker.ask(hardware.describe, target):
        case [str(missing), str(label), str(driver), [*others]]:
            return hardware.Hardware(missing, label, driver, tuple(map(str, others)))
    return hardware.Hardware()


def _crashed(error: WorkerCrashedError) -> Verdict:
    if error.reason == "could not start":
        return Verdict("failed", str(error))
    # The system's killer of greedy processes, or a person: neither is the driver's doing.
    status: verdicts.Status = "failed" if error.reason == "SIGKILL" else "crashed"
    where = f" in {os.path.basename(error.module)}" if error.module else ""
    return Verdict(
        status,
        f"the probe crashed during {error.phase} with {error.reason}{where}",
        death=error.reason,
        exit_code=error.exit_code,
        phase=error.phase,
        stderr=error.stderr,
        module=error.module,
        native_stack=tuple(error.native_stack),
        why_no_stack=str(error._context.get("why_no_stack", "")),
    )
