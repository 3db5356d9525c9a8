"""What can be said of a target without trying it."""

from __future__ import annotations

import re

from safeort._base import vendors
from safeort._devices import names
from safeort._model.providers import DRIVERLESS, traits
from safeort._model.recipe import Fake, Target, providers_in
from safeort._model.signature import Placement

declared_broken: list[str] = []  # by safeort.testing
declared_fake: list[str] = []
flaws: dict[str, Fake] = {}  # of the fakes, by name with no ":0"


def among(name: str, declared: list[str]) -> bool:
    """Whether the device is in that list, where "dml" and "dml:0" count as one."""
    return name.removesuffix(":0") in [each.removesuffix(":0") for each in declared]


def needs_probe(target: Target) -> bool:
    """Whether loading on `target` could load a driver."""
    if target.runtime == "openvino":
        return target.name != "openvino:CPU"
    return bool(target.calls) or any(name not in DRIVERLESS for name, _ in target.providers)


def is_npu(target: Target) -> bool:
    name, options = (*target.named_providers, ("", {}))[0]
    kinds = [a[0][0]["type"] for method, a in target.calls if method == "add_provider_for_devices"]
    where = [target.name, options.get("device_type", ""), *kinds]
    return traits(name).npu or any("NPU" in each for each in where)


def may_use_half(target: Target, placement: Placement) -> bool:
    """Whether one of onnxruntime's providers, or an NPU, may compute in 16 bits unasked."""
    if target.fake or target.runtime == "openvino":
        return not target.fake and is_npu(target)
    options = [(key, str(v)) for each in placement.providers.values() for key, v in each.items()]
    asked = any(
        re.fullmatch("b?fp?16", value, re.IGNORECASE)
        or (re.search("fp16|bf16", key) and value.lower() in ("1", "true"))
        for key, value in options
    )
    return asked or is_npu(target) or any(traits(name).half for name in placement.providers)


def needs_hardware(target: Target) -> bool:
    """Whether it is one of the choices of "auto" for which software must not stand in."""
    return any(traits(n).automatic == given.get("device_type") for n, given in target.providers[:1])


def compiles(target: Target) -> bool:
    """Whether even a small model may take minutes to load."""
    listed = (*target.providers[:1], *providers_in(target.calls))
    return any(traits(name).slow_to_compile for name, _ in listed)


def obstacle(target: Target) -> str | None:
    """Why `target` can't work, if that is known without trying it."""
    if among(target.name, declared_broken):
        return "safeort.testing.broken_device() has marked it as broken"
    if among(target.name, declared_fake):
        return None
    if not vendors.installed(target.runtime):
        return names.wrong_system(target.name) or vendors.INSTALL_HINTS[target.runtime]
    return names.wrong_system(target.name)
