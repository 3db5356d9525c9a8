"""Finding the runtimes, and importing them late with their telemetry off."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
from typing import Any

from safeort._base import VERSION

TELEMETRY_OFF = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}

INSTALL_HINTS = {
    "onnxruntime": "onnxruntime is not installed: install safeort's `ort` extra, or "
    "`pip install onnxruntime`",
    "openvino": "OpenVINO is not installed: `pip install openvino`",
}

# Each of these wheels writes the same `onnxruntime` folder.
ONNXRUNTIME_WHEELS = (
    "onnxruntime",
    "onnxruntime-directml",
    "onnxruntime-gpu",
    "onnxruntime-openvino",
    "onnxruntime-qnn",
    "onnxruntime-windowsml",
)


def location(package: str) -> str | None:
    """The file that importing `package` would run, or None if it isn't installed."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None  # a folder left by an uninstall has no origin


_seen: set[str] = set()


def installed(package: str) -> bool:
    """Once seen, always: workers go on finding it, though the application changes `sys.path`."""
    if package not in _seen and location(package) is not None:
        _seen.add(package)
    return package in _seen


def onnxruntime() -> Any:
    """The onnxruntime module. Raises ImportError if it is absent or broken."""
    ours = "onnxruntime" not in sys.modules
    if ours:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as module

    if ours and os.environ["ORT_DISABLE_TELEMETRY"] == "1":
        module.disable_telemetry_events()  # Windows builds also report through ETW
    return module


def onnxruntime_core() -> Any:
    """onnxruntime's native classes and functions, which `install()` leaves as they are."""
    return onnxruntime().capi.onnxruntime_pybind11_state


def onnxruntime_wrappers() -> Any:
    """Its Python classes, likewise."""
    return onnxruntime().capi.onnxruntime_inference_collection


def openvino() -> Any:
    """The openvino module. Raises ImportError if it is absent, broken or too old."""
    if "openvino" not in sys.modules:
        os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino as module

    _check_openvino(getattr(module, "__version__", "0"))  # an uninstall may leave an empty folder
    return module


@functools.cache
def _check_openvino(version: str) -> None:
    """On ARM Linux we let pip install an older one, or safeort couldn't be installed at all."""
    if tuple(map(int, re.findall("[0-9]+", version)[:2])) < (2025, 4):
        raise ImportError(
            f"OpenVINO {version.partition('-')[0]} is too old: safeort needs 2025.4 or later. Run "
            "`pip install -U openvino`. On ARM Linux that needs glibc 2.35; with an older one, "
            "use onnxruntime, from safeort's `ort` extra."
        )


def is_raw(value: object, class_name: str) -> bool:
    """Whether `value` is one of onnxruntime's own objects, without importing onnxruntime."""
    return any(
        cls.__name__ == class_name and cls.__module__.startswith("onnxruntime.")
        for cls in type(value).__mro__
    )


def wheel_versions() -> dict[str, str]:
    """The installed wheels that matter to safeort, and their versions."""
    from importlib import metadata

    found = {}
    for name in (*ONNXRUNTIME_WHEELS, "onnxruntime-ep-openvino", "windowsml", "openvino", "numpy"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def imported_versions() -> dict[str, str]:
    """The versions of the runtimes, and of numpy, that this process has imported."""
    modules = {name: sys.modules.get(name) for name in ("onnxruntime", "openvino", "numpy")}
    versions = {name: getattr(module, "__version__", None) for name, module in modules.items()}
    return {name: str(version) for name, version in versions.items() if version}


def system_summary(in_worker: dict[str, str] | None = None) -> dict[str, object]:
    """`in_worker` is what `imported_versions` gave there."""
    import platform

    packages = wheel_versions()
    # A frozen application has no wheel metadata, but a package that it has imported can be asked.
    for name, version in (imported_versions() | (in_worker or {})).items():
        wheels = ONNXRUNTIME_WHEELS if name == "onnxruntime" else (name,)
        if packages.keys().isdisjoint(wheels):
            packages[name] = version
    return {
        "safeort": VERSION,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": packages,
    }
