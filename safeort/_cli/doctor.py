"""Report on the runtimes and on every device, or try a model on each, without risking a crash."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from safeort._cli import common, model_doctor
from safeort._cli.common import wrapped
from safeort._devices import crash_memory, doctor, findings, verdicts
from safeort._devices.reports import Finding, survey
from safeort._model.files.snapshot import capture

_STACK_LINES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(
        parser, "the devices to try MODEL on, beside the CPU (default: all)", optional=True
    )
    parser.add_argument("--json", action="store_true", help="print a versioned JSON report")
    parser.add_argument("--refresh", action="store_true", help="forget verdicts and crashes")
    parser.add_argument("--timeout", type=common.seconds, metavar="SECONDS", help="for each device")


def main(options: argparse.Namespace) -> int:
    if options.model is not None:
        return model_doctor.main(options, _candidates(options))
    if options.device or options.input or options.shape:
        raise common.UsageError("--device, --input and --shape need a MODEL to try.")
    report = doctor.report(_survey(options))
    print(json.dumps(report, indent=2) if options.json else _text(report))
    return 1 if report["problems"] else 0


def _candidates(options: argparse.Namespace) -> list[str]:
    capture(options.model, copy=False)  # so that a mistyped path doesn't wait for the probes
    if not options.device:
        present = [name for name, verdict in _survey(options) if verdict.status != "absent"]
        return [name for name in present if name != "cpu"]
    for memory in (verdicts, crash_memory, findings) if options.refresh else ():
        memory.clear()
    return list(options.device)


def _survey(options: argparse.Namespace) -> list[Finding]:
    done: list[str] = []

    def progress(text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r{text:60}\r", end="", file=sys.stderr, flush=True)

    def tried(device: Finding) -> None:
        done.append(device.name)
        progress(f"Trying devices: {len(done)} done ({device.name})")

    progress("Trying devices")
    try:
        return survey(options.timeout, options.refresh, tried)
    finally:
        progress("")


def _text(report: dict[str, Any]) -> str:
    system = report["system"]
    lines = [f"safeort {system['safeort']}, Python {system['python']}, {system['platform']}"]
    lines += ["", "Packages"]
    lines += [f"  {name:24} {version}" for name, version in system["packages"].items()]
    lines += ["", "Devices"]
    for device in sorted(report["devices"], key=lambda d: (not d["usable"], not d["faulty"])):
        state = device["status"] if device["tried"] else "unknown"
        state = "ok" if device["usable"] else "FAULTY" if device["faulty"] else state
        reason = device["reason"]
        if state == "absent":  # the rest is in the JSON report
            reason = reason.partition(" (")[0].partition(", only ")[0]
        driver = device["driver"] and f"driver {device['driver']}"
        hardware = ", ".join(filter(None, (device["label"], driver)))
        text = ": ".join(filter(None, (hardware, reason)))
        lines.append(wrapped(f"  {device['name']:16} {state:8}", text).rstrip())
        lines += [f"      > {frame}" for frame in device["native_stack"][:_STACK_LINES]]
        stack = [line for line in device["stderr"].splitlines() if line.strip()]
        first = next((i for i, line in enumerate(stack) if "Current thread" in line), -_STACK_LINES)
        lines += [f"      | {line}" for line in stack[first:][:_STACK_LINES]]
    if report["remembered"]:
        lines += ["", "Remembered crashes"]
        lines += [wrapped(f"  {r['device']:16} ", _memory(r)) for r in report["remembered"]]
    lines += ["", "What to do"]
    lines += [wrapped("  - ", problem) for problem in report["problems"]]
    usable = [device["name"] for device in report["devices"] if device["usable"]]
    if usable:
        fine = "Those crashes aside," if report["remembered"] else "Nothing is wrong:"
        lead = "Meanwhile," if report["problems"] else fine
        lines.append(wrapped("  - ", f"{lead} device= can be any of {', '.join(usable)}."))
    return "\n".join(lines)


def _memory(record: dict[str, Any]) -> str:
    effects = {"skipped": "skips it", "isolated": 'gets a worker from isolated="auto"'}
    model, until = record["model"] or "A model", record["expires"].partition("T")[0]
    text = f"{model} {effects[record['effect']]} until {until}: {record['reason'].rstrip('.')}."
    other = " That was with other drivers or in another application, and holds only there."
    return text if record["same_drivers"] else text + other
