"""From a target to onnxruntime's providers, built in or plugged in."""

from __future__ import annotations

import contextlib
import operator

from safeort._base import plugin_wheels, vendors
from safeort._base.arguments import suggest
from safeort._model.providers import CPU_PROVIDER, DIRECTML, DRIVERLESS, WINML, short_name, traits
from safeort._model.recipe import Providers, Target
from safeort._model.settings import Calls
from safeort._runtimes import inheritance
from safeort._runtimes.onnxruntime import process_state
from safeort._runtimes.onnxruntime.native_types import DeviceDescription, EpDevice
from safeort.errors import DeviceUnavailableError

_ADAPTER_OPTIONS = ("device_id", "performance_preference", "device_filter")


def choose(target: Target) -> tuple[Providers, Calls]:
    """The `providers` to pass, or else the calls to make on the options."""
    named = {name for name, _ in target.named_providers}
    if target.calls or named.difference(DRIVERLESS):
        inheritance.load_libraries(named)
    if not target.providers:
        return (), target.calls
    if target.providers[0][0] == WINML:
        return _winml(target.providers[0][1])
    entries = [_resolve(*target.providers[0])]
    for name, options in target.providers[1:]:
        with contextlib.suppress(DeviceUnavailableError):  # the caller was warned before the load
            entries.append(_resolve(name, options))
    # Names leave the caller's raw options as they are, so they are used wherever they will do.
    if all(device is None for _, _, device in entries):
        return tuple((name, options) for name, options, _ in entries), ()
    return (), tuple(
        ("add_provider_for_devices", ([describe_device(device)], options))
        if device
        else ("add_provider", (name, options))
        for name, options, device in entries
    )


def _resolve(name: str, options: dict[str, str]) -> tuple[str, dict[str, str], EpDevice | None]:
    """A provider, its options, and its device unless onnxruntime can find that by the name."""
    ort = vendors.onnxruntime()
    if name in ort.get_available_providers() and name not in process_state.plugged_in():
        if not traits(name).indexed and options.get("device_id", "0") != "0":
            raise DeviceUnavailableError(f"this build of {name} can't choose a device by its index")
        if name == DIRECTML and options.keys().isdisjoint(_ADAPTER_OPTIONS):
            return name, options | _fastest_adapter(), None
        return name, options, None
    offered = devices_of(name)
    if not offered and (wheel := plugin_wheels.find(short_name(name))) and wheel[0] == name:
        process_state.register(f"safeort-{short_name(name)}", wheel[1])
        offered = devices_of(name)
    elif not offered and name not in process_state.plugged_in():
        raise DeviceUnavailableError(_absent(name))
    options = dict(options)
    kind, _, number = options.pop("device_type", "").partition(".")
    index = options.pop("device_id", number)
    device = pick([d for d in offered if kind in ("", kind_of(d))], index)
    if device is None:
        what = f"{kind or 'usable'} device {index}".rstrip()
        raise DeviceUnavailableError(f"the {name} plugin offers no {what}")
    by_name = not (kind or index) and name in ort.get_available_providers()
    return name, options, None if by_name else device


def devices_of(name: str) -> list[EpDevice]:
    """A library that is registered twice offers each device twice."""
    found = [device for device in process_state.list_devices() if device.ep_name == name]
    return list({repr((describe_device(d), dict(d.device.metadata))): d for d in found}.values())


def pick(devices: list[EpDevice], index: str) -> EpDevice | None:
    """The device with that `device_id` by onnxruntime's rules, or else at that position."""
    for device in devices:
        if index in ("", device.ep_options.get("device_id", str(device.device.device_id or ""))):
            return device
    return dict(zip(map(str, range(len(devices))), devices, strict=True)).get(index)


def _fastest_adapter() -> dict[str, str]:
    """DirectML's own choice, but by number: it never says which it took, and it needs DXCore."""
    for device in devices_of(DIRECTML):
        if device.device.metadata.get("DxgiHighPerformanceIndex") == "0":
            return dict(device.ep_options)
    return {}


def check_present(name: str) -> None:
    """Raise if neither this build of onnxruntime nor any plugin has the provider."""
    if name == WINML or name in vendors.onnxruntime().get_available_providers():
        return
    if not (name in inheritance.registered_providers() or plugin_wheels.find(short_name(name))):
        raise DeviceUnavailableError(_absent(name))


def _absent(name: str) -> str:
    ort = vendors.onnxruntime()
    remedy = "" if name in ort.get_all_providers() else suggest(name, ort.get_all_providers())
    row = traits(name)
    if row.wheel and name == row.name:
        remedy = f" Add it with `pip install {row.wheel}`."
    elif row.extra and not remedy:
        remedy = f" Replace it with safeort's `{row.extra}` extra."
    offered = ", ".join(ort.get_available_providers())
    return f"the installed onnxruntime has no {name}, only {offered}.{remedy}"


def _winml(options: dict[str, str]) -> tuple[Providers, Calls]:
    if "onnxruntime-windowsml" not in vendors.wheel_versions():
        raise DeviceUnavailableError("Windows ML is not installed: use safeort's `winml` extra")
    kind = options["device_type"]
    if kind == "CPU":
        return ((CPU_PROVIDER, {}),), ()
    problems = _register_catalogue(ensure_ready=options.get("ensure_ready") != "0")
    found = [d for d in process_state.list_devices() if kind_of(d) == kind]
    if not found:
        absent = f"Windows ML has no installed provider for a {kind}"
        raise DeviceUnavailableError("; ".join([absent, *problems]))

    def rank(
        device: EpDevice,
    ) -> tuple[bool, int]:  # a vendor's own provider, on the fastest adapter
        speed = device.device.metadata.get("DxgiHighPerformanceIndex", 0)
        return device.ep_name == DIRECTML, int(speed)

    return (), (("add_provider_for_devices", ([describe_device(min(found, key=rank))], {})),)


def _register_catalogue(*, ensure_ready: bool) -> list[str]:
    """Register each installed provider that can be. Returns what was wrong with the others."""
    problems = []
    # Without a catalogue on this Windows, the built-in providers remain.
    with contextlib.suppress(ImportError, OSError):
        import windowsml

        with windowsml.EpCatalog() as catalogue:
            for provider in catalogue.find_all_providers():
                try:
                    # "NotReady" is installed, but not yet added to this process. Making a
                    # provider ready that is "NotPresent" would download it.
                    if ensure_ready and provider.ready_state.name == "NotReady":
                        provider.ensure_ready()
                    if provider.ready_state.name == "Ready":
                        process_state.register(provider.name, provider.library_path)
                except (OSError, DeviceUnavailableError) as error:
                    problems.append(f"{provider.name}: {error}")
    return problems


def kind_of(device: EpDevice) -> str:
    return str(device.device.type.name)


def describe_device(device: EpDevice) -> DeviceDescription:
    hardware = device.device
    return {
        "ep_name": device.ep_name,
        "ep_vendor": device.ep_vendor,
        "ep_options": dict(device.ep_options),
        "ep_metadata": dict(device.ep_metadata),
        "type": kind_of(device),
        "vendor_id": hardware.vendor_id,
        "device_id": hardware.device_id,
    }


def find_device(wanted: DeviceDescription) -> EpDevice:
    identity = operator.itemgetter("ep_name", "ep_options", "type", "vendor_id", "device_id")

    def matches() -> list[EpDevice]:
        devices = process_state.list_devices()
        return [d for d in devices if identity(describe_device(d)) == identity(wanted)]

    if not matches() and (library := wanted["ep_metadata"].get("library_path")):
        process_state.register(f"safeort-{wanted['ep_name']}", library)
    if not (found := matches()):
        raise DeviceUnavailableError(f"{wanted['ep_name']} offers no such {wanted['type']} here")
    return next((d for d in found if dict(d.ep_metadata) == wanted["ep_metadata"]), found[0])
