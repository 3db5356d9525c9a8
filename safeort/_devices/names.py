"""Device names, and the targets that each one stands for."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping

from safeort._base import plugin_wheels
from safeort._base.arguments import suggest
from safeort._model.providers import CPU_PROVIDER, TRAITS, WINML, short_name, traits
from safeort._model.recipe import Target
from safeort._runtimes import inheritance

KNOWN = (
    "cpu", "dml", "cuda", "webgpu", "coreml", "winml",
    "openvino:CPU", "openvino:GPU", "openvino:NPU", "openvino:AUTO",
    "openvino-ep:CPU", "openvino-ep:GPU", "openvino-ep:NPU", "auto",
)  # fmt: skip

CPU = Target("cpu", "onnxruntime", ((CPU_PROVIDER, {}),))
OPENVINO_CPU = Target("openvino:CPU", "openvino")

_CHOICES = {
    "auto": ("cuda:0", "dml", "coreml", "openvino:GPU", "openvino:NPU", "cpu"),
    # OpenVINO's own AUTO asks every driver for its devices, broken ones included.
    "openvino:AUTO": ("openvino:GPU", "openvino:NPU", "openvino:CPU"),
}
# These providers' devices have names of their own, and take no index.
_NAMED_OTHERWISE = ("cpu", "azure", "openvino")
_PROVIDERS = {
    short: row.name for short, row in TRAITS.items() if short not in (*_NAMED_OTHERWISE, WINML)
}
_MAX_DEVICES = 64


def parse(name: object) -> str:
    """The one spelling of a device name."""
    if not isinstance(name, str):
        raise TypeError(f"A device is a name such as 'cpu' or 'openvino:GPU', not {name!r:.100}")
    family, colon, which = (part.strip() for part in name.lower().partition(":"))
    if family in ("cpu", "coreml", "winml", "auto"):
        if not colon:
            return family
    elif family in ("openvino", "openvino-ep"):
        if re.fullmatch(r"cpu|npu|gpu(\.[0-9]{1,3})?" + "|auto" * (family == "openvino"), which):
            return f"{family}:{which.upper()}"
    elif not colon or re.fullmatch("[0-9]{1,3}", which):
        family, index = re.sub("[-_]", "", family), int(which or 0)
        if family in _PROVIDERS or family in plugins():
            # "dml" alone is the fastest adapter, which need not be the first.
            numbered = index or family == "cuda" or (family == "dml" and colon)
            return f"{family}:{index}" if numbered else family
    if "provider" in family:
        hint = " For providers, use providers=."
    elif family in ("openvino", "openvino-ep") and not which:
        hint = f" Say which, as in '{family}:CPU'."
    else:
        hint = suggest(name, dict.fromkeys((*KNOWN, *_PROVIDERS)))
    raise ValueError(
        f"Unknown device {name!r:.100}.{hint} The devices are {', '.join(KNOWN)}, and any other "
        "provider's short name, such as tensorrt or qnn. A provider takes an index, as in 'dml:1'."
    )


def parse_list(device: object) -> tuple[str, ...] | None:
    if device is None:
        return None
    given = device if isinstance(device, list | tuple) else [device]
    if not 0 < len(given) <= _MAX_DEVICES:
        raise ValueError(f"device needs from 1 to {_MAX_DEVICES} names, such as ['dml', 'cpu']")
    return tuple(dict.fromkeys(map(parse, given)))


def plugins() -> list[str]:
    """The short names of the plugin providers that are installed or registered."""
    found = {*plugin_wheels.installed(), *map(short_name, inheritance.registered_providers())}
    return sorted(found.difference(_NAMED_OTHERWISE))


def targets(name: str, entries: Mapping[str, str]) -> list[Target]:
    """The targets for a parsed name, best first. `entries` are the session's config entries."""
    if name in _CHOICES:
        *better, last = (each for choice in _CHOICES[name] for each in targets(choice, entries))
        return [*better, *(_automatic_plugins() if name == "auto" else ()), last]
    family, _, which = name.partition(":")
    if family == "cpu":
        return [CPU]
    if family == "openvino":
        return [Target(name, "openvino")]
    if family == "winml":
        ready = {"ensure_ready": entries.get("winml.ensure_ready", "1")}
        kinds = [{"device_type": kind} | ready for kind in ("NPU", "GPU", "CPU")]
        return [Target(name, "onnxruntime", ((WINML, options),)) for options in kinds]
    if family == "openvino-ep":
        provider = "OpenVINOExecutionProvider", {"device_type": which}
    else:
        index = {"device_id": which} if which else {}
        provider = _provider(family), {**traits(family).named_options, **index}
    return [Target(name, "onnxruntime", (provider,))]


def _automatic_plugins() -> list[Target]:
    """Those that "auto" tries before it settles for the CPU. GPUs come first, as elsewhere."""
    rows = {name: traits(name) for name in plugins() if traits(name).automatic}
    return [
        Target(name, "onnxruntime", ((row.name, {"device_type": row.automatic}),))
        for name, row in sorted(rows.items(), key=lambda item: item[1].npu)
    ]


def _provider(family: str) -> str:
    if family in _PROVIDERS:
        return _PROVIDERS[family]
    for provider in inheritance.registered_providers():
        if short_name(provider) == family:
            return provider
    wheel = plugin_wheels.find(family)
    return wheel[0] if wheel else f"{family}ExecutionProvider"  # which will prove to be absent


def wrong_system(name: str) -> str | None:
    needed = traits(name.partition(":")[0]).system
    if needed in ("", sys.platform):
        return None
    return f"it exists only on {'Windows' if needed == 'win32' else 'macOS'}"
