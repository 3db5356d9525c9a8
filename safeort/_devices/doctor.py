"""`safeort.doctor()`: what is installed, which devices work, and what to do about the rest."""

from __future__ import annotations

from typing import Any

from safeort._base import arguments, vendors
from safeort._devices import crash_memory, store
from safeort._devices.reports import Finding, survey

_VERSION = 1  # keys may be added within a version
_FIELDS = (
    "usable", "faulty", "tried", "reason", "stderr", "status", "label", "driver", "module",
)  # fmt: skip


def doctor(*, timeout: float | None = None, refresh: bool = False) -> dict[str, Any]:
    """The report of `safeort doctor --json`, as plain data. It takes what `devices` takes."""
    return report(survey(arguments.seconds("timeout", timeout), refresh))


def report(devices: list[Finding]) -> dict[str, Any]:
    remembered = crash_memory.remembered()
    return {
        "version": _VERSION,
        "system": vendors.system_summary(),
        "cache": store.folder(),
        "devices": [
            {"name": name}
            | {field: getattr(verdict, field) for field in _FIELDS}
            | {"native_stack": list(verdict.native_stack)}
            for name, verdict in devices
        ],
        "remembered": remembered,
        "problems": _problems(devices) + _skips(remembered),
    }


def _skips(remembered: list[dict[str, Any]]) -> list[str]:
    skipped = (r["device"] for r in remembered if r["effect"] == "skipped" and r["same_drivers"])
    return [
        f"A model has crashed on {name}, so it skips that device where it has another. Update the "
        "driver, or run `safeort doctor --refresh` to give the device another chance."
        for name in dict.fromkeys(skipped)
    ]


def _problems(devices: list[Finding]) -> list[str]:
    # From version 2, onnxruntime-qnn is a plugin with a folder of its own.
    wheels = [name for name in vendors.wheel_versions() if name in vendors.ONNXRUNTIME_WHEELS]
    if vendors.installed("onnxruntime_qnn") and "onnxruntime-qnn" in wheels:
        wheels.remove("onnxruntime-qnn")
    problems = []
    if len(wheels) > 1:
        problems.append(
            f"{' and '.join(wheels)} have overwritten each other's files. Run `pip uninstall "
            f"{' '.join(wheels)}`, then install only the one that you want."
        )
    for name, verdict in devices:
        runtime = {"cpu": "onnxruntime", "openvino:CPU": "openvino"}.get(name)
        if not (verdict.tried or verdict.faulty):
            problems.append(f"{name} could not be tried. Run this again, with a longer --timeout.")
        elif runtime and not verdict.usable and vendors.installed(runtime):
            problems.append(f"{runtime} is installed but doesn't work. Reinstall it.")
        elif verdict.faulty:
            problems.append(
                f"The driver for {name} is faulty. Update or reinstall it, then run "
                "`safeort doctor --refresh`. Until then, safeort skips that device."
            )
        elif verdict.status == "failed" and verdict.label:
            problems.append(
                f"{name} is there, but could not run a model. It may be full, or lack a library."
            )
    if not any(verdict.usable for _, verdict in devices):
        problems.append("No device works. Install a runtime: `pip install onnxruntime`.")
    return problems
