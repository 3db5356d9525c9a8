"""OpenVINO's device strings, cut down to the devices that have passed their probes."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from safeort._api.openvino.base import with_wording
from safeort._base import callers
from safeort._base.raw_errors import also
from safeort._devices import probe, screening
from safeort._devices.verdicts import Verdict
from safeort._model.recipe import Target
from safeort._model.settings import Settings
from safeort._runtimes.openvino.compiling import hardware
from safeort.errors import DeviceUnavailableError, FallbackWarning

VIRTUAL = ("AUTO", "MULTI", "HETERO", "BATCH")
PRIORITIES = "MULTI_DEVICE_PRIORITIES"
_LISTS = (PRIORITIES, "AUTO_BATCH_DEVICE_CONFIG")
_HARDWARE = re.compile(r"CPU|[GN]PU(\.[0-9]{1,4})?")


class Choice(NamedTuple):
    virtual: str
    members: tuple[str, ...]
    left_out: tuple[str, ...] = ()  # why, for each device that was named and is not a member

    @property
    def name(self) -> str:
        return f"{self.virtual}:{','.join(self.members)}".lstrip(":")

    @property
    def driverless(self) -> bool:
        return all(hardware(member) == "CPU" for member in self.members)

    def route(self) -> tuple[str, ...]:
        """The engine's devices. Only under AUTO may a model move on when one of them fails."""
        names = tuple(dict.fromkeys(f"openvino:{hardware(member)}" for member in self.members))
        if self.virtual == "AUTO":
            return names
        return (next((name for name in names if name != "openvino:CPU"), names[0]),)


class Devices:
    """`ask(device, property)` is a Core's `get_property`, for a device that is known to work."""

    def __init__(self, ask: Callable[[str, str], Any], timeout: float | None) -> None:
        self._ask = ask
        self._timeout = timeout

    def available(self, families: tuple[str, ...] = ("CPU", "GPU", "NPU")) -> list[str]:
        return [name for family in families for name in self._all(family)]

    def choose(self, name: str, config: dict[str, object]) -> Choice:
        """Takes any list of devices out of `config`, since the choice replaces it."""
        name = "".join(name.split()).upper()
        virtual, _, listed = ("AUTO" if name in ("", "DEFAULT_DEVICE") else name).partition(":")
        if virtual not in VIRTUAL:
            if config.get("DEVICE_ID") not in (None, "") and "." not in name:
                name = f"{name}.{config.pop('DEVICE_ID')}"
            return Choice("", *self._working([name], name))
        in_config = [str(config.pop(key)) for key in _LISTS if key in config]
        listed = listed or next(iter(in_config), "") or str(self._ask(virtual, PRIORITIES))
        given = [member for member in "".join(listed.split()).upper().split(",") if member]
        excluded = [member[1:] for member in given if member.startswith("-")]
        wanted = [member for member in given if not member.startswith("-")]
        if not wanted and virtual != "BATCH":
            wanted = self._default_order(excluded)
        members, left_out = self._working([m for m in wanted if not _among(m, excluded)], name)
        if virtual in ("AUTO", "MULTI"):  # which take "GPU" to mean every GPU
            spread = [each for m in members for each in (self._all(m) if m == "GPU" else [m])]
            members = tuple(member for member in spread if not _among(member, excluded))
        return Choice(virtual, members, left_out)

    def _default_order(self, excluded: list[str]) -> list[str]:
        """AUTO's: discrete GPUs, then the integrated one, then the CPU, and never the NPU."""
        gpus = [] if "GPU" in excluded else self.available(("GPU",))
        if len(gpus) > 1:
            gpus.sort(key=lambda gpu: self._ask(gpu, "DEVICE_TYPE").name != "DISCRETE")
        return [*gpus, "CPU"]

    def _all(self, family: str) -> list[str]:
        """The working devices of a family. The probe of the first one has listed the others."""
        first = self._verdict(family)
        others = [name.partition(":")[2] for name in first.found.split()]
        names = [f"{family}.0" if others else family] * first.usable
        return names + [name for name in others if self._verdict(name).usable]

    def _working(self, members: list[str], name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The members that work, and the reason for leaving out each of the others."""
        verdicts = {member: self._verdict(hardware(member)) for member in members}
        working = tuple(member for member in members if verdicts[member].usable)
        if not working:
            every = "".join(f"\n  {member}: {each.reason}" for member, each in verdicts.items())
            message = (
                f'The device "{name}" can\'t be used:{every or " it lists no device."}\n'
                "Choose one of Core().available_devices. `safeort doctor` reports on every device."
            )
            if not any(_HARDWARE.fullmatch(hardware(member)) for member in members):
                theirs = f'Device with "{name}" name is not registered in the OpenVINO Runtime'
                message = with_wording(message, theirs)
            raise also(DeviceUnavailableError, message, "RuntimeError")
        left_out = []
        for member, verdict in verdicts.items():
            if not verdict.usable:
                left_out.append(f'"{name}" leaves out {member}: {verdict.reason}')
                if verdict.faulty:  # OpenVINO itself gives no warning for an absent one
                    callers.warn(left_out[-1], FallbackWarning)
        return working, tuple(left_out)

    def _verdict(self, device: str) -> Verdict:
        if not _HARDWARE.fullmatch(device):
            return Verdict("absent", "safeort knows OpenVINO's CPU, GPU and NPU, and no other")
        target = Target(f"openvino:{device}", "openvino")
        if reason := screening.obstacle(target):
            return Verdict("crashed", reason)
        if is_fake(device) or not screening.needs_probe(target):
            return Verdict("usable")
        return probe.judge(target, Settings(), self._timeout)


def is_fake(device: str) -> bool:
    return screening.among(f"openvino:{device}", screening.declared_fake)


def _among(member: str, excluded: list[str]) -> bool:
    return hardware(member) in excluded or hardware(member).partition(".")[0] in excluded
