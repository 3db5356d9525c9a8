"""The parts of onnxruntime's objects that safeort passes around."""

from collections.abc import Mapping
from enum import Enum
from typing import Protocol, TypedDict


class RunOptions(Protocol):
    terminate: bool
    log_severity_level: int

    def add_run_config_entry(self, key: str, value: str) -> None: ...


class Hardware(Protocol):
    type: Enum
    vendor: str
    vendor_id: int
    device_id: int
    metadata: Mapping[str, str]


class EpDevice(Protocol):
    """A piece of hardware, as one provider offers it."""

    ep_name: str
    ep_vendor: str
    ep_options: Mapping[str, str]
    ep_metadata: Mapping[str, str]
    device: Hardware


class DeviceDescription(TypedDict):
    """An `EpDevice` as data that finds the same device in another process."""

    ep_name: str
    ep_vendor: str
    ep_options: dict[str, str]
    ep_metadata: dict[str, str]
    type: str
    vendor_id: int
    device_id: int
