"""OpenVINO's property values as plain data, which can cross to a worker and back."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from safeort._base import vendors

Foreign = Callable[[object], object]
_GROUPS = ("hint", "device", "log", "streams", "intel_auto", "intel_cpu", "intel_gpu", "intel_npu")


def describe(value: object) -> object:
    """For a result of a class that can't be rebuilt: its public attributes."""
    fields = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
    return ["record", plain({k: v for k, v in fields.items() if not callable(v)})]


def keep(value: object) -> object:
    """For an argument that stays in this process."""
    return ["object", value]


def plain(value: Any, foreign: Foreign = describe) -> object:
    """None, a number or a string, or else a list of a tag and its content."""
    ov = vendors.openvino()
    if isinstance(value, ov.OVAny):
        value = value.value
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | os.PathLike):
        return str(os.fsdecode(value))
    if hasattr(type(value), "__members__") and type(value).__module__.startswith("openvino"):
        return ["enum", [type(value).__name__, value.name]]
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, ov.Type):
        return ["type", value.get_type_name()]
    if isinstance(value, ov.properties.streams.Num):
        return ["streams", value.to_integer()]
    if isinstance(value, Mapping):
        return ["dict", [[plain(key), plain(item, foreign)] for key, item in value.items()]]
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return [kind.__name__, [plain(item, foreign) for item in value]]
    return foreign(value)


def native(data: Any) -> Any:
    """The reverse of `plain`. It can make nothing but OpenVINO's property values."""
    ov = vendors.openvino()
    match data:
        case ["enum", [kind, name]]:
            groups = [getattr(ov._pyopenvino.properties, group, None) for group in _GROUPS]
            groups += [getattr(group, "hint", None) for group in groups]
            for group in (ov._pyopenvino.properties, *groups):
                if name in (members := getattr(getattr(group, kind, None), "__members__", ())):
                    return members[name]
            return name  # which OpenVINO takes too
        case ["type", name]:
            return element_type(name)
        case ["streams", count]:
            return ov.properties.streams.Num(count)
        case ["dict", pairs]:
            return {native(key): native(item) for key, item in pairs}
        case ["list" | "tuple" | "set" as kind, items]:
            return {"list": list, "tuple": tuple, "set": set}[kind](map(native, items))
        case ["record", fields]:
            return SimpleNamespace(**native(fields))
        case ["object", value]:
            return value
    return data


def element_type(name: str) -> object:
    types = vendors.openvino().Type
    found = getattr(types, name, None)
    return found if isinstance(found, types) else types.dynamic
