"""`safeort.devices()`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from safeort._base import arguments, sync
from safeort._base.control import Switch
from safeort._devices import crash_memory, findings, names, screening, verdicts
from safeort._devices.verdicts import Verdict
from safeort._model.settings import Settings
from safeort._system import native
from safeort.errors import SafeOrtError

_MAX_DEVICES = 64


@dataclass(frozen=True)
class DeviceReport:
    """Whether a device works. `name` is what `device=` takes; `reason` is empty if `usable`.

    `status` is "usable", "absent", "crashed", "hung", "wrong" (it returned wrong numbers) or
    "failed" (with an ordinary error). `label` is the hardware's name and `driver` its driver's
    version, each empty if unknown. `error` is the exception: a `WorkerCrashedError` for a crash.
    A report that was made or pickled without a `status` has "usable" or "failed".

    A report from `session.devices()` is about that session's model. Its status may also be "slow"
    or "untried", and a usable device has a `reason` if it is waiting to take over, or if `verify`
    could not check it in full.
    `latency` is the seconds for one run of the sample, and `difference` the largest relative error
    against the CPU. `cpu_operators` counts the operators that the device left to the CPU, by type.
    Each of those three is None if it is not known.
    """

    name: str
    usable: bool
    reason: str
    status: str = field(default="", compare=False)
    label: str = field(default="", compare=False)
    driver: str = field(default="", compare=False)
    error: SafeOrtError | None = field(default=None, compare=False, repr=False)
    latency: float | None = field(default=None, compare=False)
    difference: float | None = field(default=None, compare=False)
    cpu_operators: dict[str, int] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        vars(self)["status"] = self.status or ("usable" if self.usable else "failed")

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.__post_init__()


class Finding(NamedTuple):
    name: str
    verdict: Verdict


def devices(*, timeout: float | None = None, refresh: bool = False) -> list[DeviceReport]:
    """Report on every device, each tried in a process of its own, so that none can crash this one.

    `timeout` is for each device. Verdicts are cached; `refresh` tries them all again, and
    forgets which models have crashed, been wrong or been slow on which.
    """
    found = survey(arguments.seconds("timeout", timeout), refresh)
    return [
        DeviceReport(name, v.usable, v.reason, v.status, v.label, v.driver, v.error(name))
        for name, v in found
    ]


def survey(
    timeout: float | None, refresh: bool, progress: Callable[[Finding], object] = lambda _: None
) -> list[Finding]:
    wanted = [names.parse(name) for name in names.KNOWN if not name.lower().endswith("auto")]
    wanted += names.plugins() + screening.declared_fake
    wanted = list(dict.fromkeys("dml:0" if name == "dml" else name for name in wanted))
    if refresh:
        verdicts.clear()
        crash_memory.clear()
        findings.clear()
    todo, abort = wanted[::-1], Switch()
    found: dict[str, list[Finding]] = {}
    failures: list[Exception] = []

    def work() -> None:
        while not failures:
            try:
                name = todo.pop()
            except IndexError:
                return
            try:
                found[name] = _family(name, wanted, timeout, abort)
                progress(found[name][0])
            except Exception as error:
                failures.append(error)

    # More at once than there are cores would make a healthy probe look like a hung one.
    count = min(len(wanted), max(2, native.usable_cores()))
    threads = [sync.start_thread("probe", work) for _ in range(count)]
    try:
        for thread in threads:
            while thread.is_alive():
                thread.join(0.2)
    finally:
        todo.clear()
        abort.set(True)  # for Ctrl-C
    if failures:
        raise failures[0]
    return [report for name in wanted for report in found[name]]


def _family(name: str, listed: list[str], timeout: float | None, abort: Switch) -> list[Finding]:
    """A device, and those that its probe brings to light: more adapters, or built-in providers."""
    todo, reports = [name], []
    for each in todo:
        reports.append(Finding(each, _judge(each, timeout, abort)))
        for other in reports[-1].verdict.found.split():
            with contextlib.suppress(ValueError):  # a provider that has no short name
                if (other := names.parse(other)) not in (*todo, *listed, "dml"):
                    todo.append(other)
        del todo[_MAX_DEVICES:]
    return reports


def _judge(name: str, timeout: float | None, abort: Switch) -> Verdict:
    from safeort._devices import probe

    tried = []
    for target in names.targets(name, {}):
        if reason := screening.obstacle(target):
            broken = screening.among(name, screening.declared_broken)
            return Verdict("crashed" if broken else "absent", reason)
        if screening.among(name, screening.declared_fake):
            return Verdict("usable", label="safeort.testing.fake_device()")
        # The CPU has no driver to hang in, so a short timeout could only condemn it wrongly.
        patience = timeout if screening.needs_probe(target) else None
        tried.append(probe.judge(target, Settings(), patience, [abort]))
        if tried[-1].usable:
            break
    return tried[-1]
