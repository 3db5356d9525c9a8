"""What a probe found, and for how long that is believed."""

from __future__ import annotations

from typing import Literal, NamedTuple

from safeort._devices import fingerprint, store
from safeort.errors import DeadlineError, DeviceUnavailableError, SafeOrtError, WorkerCrashedError

VERSION = 1  # fields may be added within a version

Status = Literal["usable", "absent", "crashed", "hung", "wrong", "failed"]

_HOUR = 3600
# "failed" is not kept. Its cause is often one that passes, such as a full GPU, and asking again
# does no harm. A hang may have been a busy machine.
_KEPT_FOR: dict[str, int] = {
    "usable": 7 * 24 * _HOUR,
    "absent": 24 * _HOUR,
    "crashed": 24 * _HOUR,
    "wrong": 24 * _HOUR,
    "hung": _HOUR,
}


class Verdict(NamedTuple):
    status: Status
    reason: str = ""
    found: str = ""  # the names of further devices; for a plugin library, of its providers
    label: str = ""
    driver: str = ""
    waited: float = 0.0  # if it hung: how long it was given
    tried: bool = True  # False if the probe never got as far as the device
    # If it crashed, as in WorkerCrashedError:
    death: str = ""
    exit_code: int | None = None
    phase: str = ""
    stderr: str = ""
    module: str = ""
    native_stack: tuple[str, ...] = ()
    why_no_stack: str = ""

    @property
    def usable(self) -> bool:
        return self.status == "usable"

    @property
    def faulty(self) -> bool:
        """It crashed, hung or lied, rather than just not being there."""
        return self.status in ("crashed", "hung", "wrong")

    def error(self, device: str) -> SafeOrtError | None:
        """What went wrong in the probe."""
        context = {"device": device, "label": self.label, "driver": self.driver}
        context["why_no_stack"] = self.why_no_stack
        message = f"{device} can't be used: {self.reason}"
        if self.status == "crashed":
            return WorkerCrashedError(
                message,
                reason=self.death,
                exit_code=self.exit_code,
                phase=self.phase,
                device=device,
                stderr=self.stderr,
                module=self.module,
                native_stack=self.native_stack,
                context=context,
            )
        if self.status == "hung":
            return DeadlineError(message, native_stack=self.native_stack, context=context)
        return None if self.usable else DeviceUnavailableError(message)


def path_for(question: object) -> str:
    return store.path_of(f"verdict-{store.digest([question, fingerprint.current()])}.json")


def read(path: str) -> Verdict | None:
    return parse(store.read(path))


def parse(content: str | bytes) -> Verdict | None:
    if (parsed := store.parse(content, VERSION)) is None:
        return None
    record, age = parsed
    if "status" not in record and isinstance(record.get("usable"), bool):
        faulty = "hung" if record.get("waited") else "crashed"
        record["status"] = (
            "usable" if record["usable"] else faulty if record.get("faulty") else "absent"
        )
    if not isinstance(status := record.get("status"), str) or age >= _KEPT_FOR.get(status, -1e9):
        return None
    surroundings = fingerprint.surroundings()
    if status != "usable" and record.get("surroundings", surroundings) != surroundings:
        return None
    if isinstance(stack := record.get("native_stack"), list):
        record["native_stack"] = tuple(map(str, stack))
    fields = {
        name: record[name]
        for name, default in Verdict._field_defaults.items()
        if isinstance(record.get(name), int if default is None else type(default))
    }
    return Verdict(record["status"], **fields)


def write(path: str, device: str, verdict: Verdict) -> None:
    if not verdict.tried:
        return
    if verdict.status in _KEPT_FOR:
        about = {"device": device, "surroundings": fingerprint.surroundings()}
        store.write(path, VERSION, about | verdict._asdict())
    else:
        store.remove(path)
    for expired in store.older("verdict-", max(_KEPT_FOR.values())):
        store.remove(expired)


def clear() -> None:
    for path in store.paths("verdict-"):
        store.remove(path)
