"""`safeort doctor MODEL`: how each device stands with one model. Only workers load anything."""

from __future__ import annotations

import argparse
import json
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from safeort._api.onnxruntime.session import InferenceSession
from safeort._base import vendors
from safeort._cli import common, divergence
from safeort._cli.progress import Progress
from safeort._devices.reports import DeviceReport
from safeort._model.values import Array
from safeort.errors import SwapError

_VERSION = 1  # of the JSON
_TIMEOUT = 300.0  # for each load and each run, since a driver may hang
_FIELDS = (
    "name", "status", "usable", "reason", "label", "driver", "latency", "difference",
    "cpu_operators",
)  # fmt: skip


class _Examination(NamedTuple):
    chosen: str
    feed: dict[str, Array]
    reports: list[DeviceReport]


def main(options: argparse.Namespace, devices: Sequence[str]) -> int:
    progress, timeout = Progress(), options.timeout or _TIMEOUT
    try:
        with warnings.catch_warnings(action="ignore"):  # the table says all that they would
            # The CPU is never wrong, so there is a session to ask even if every other device is.
            found = _examine(options, [*devices, "cpu"], timeout, progress)
            searches = {}
            for name in (each.name for each in found.reports if each.status == "wrong"):
                progress.stage(f"Looking for the first node that differs on {name}")
                searches[name] = divergence.search(options.model, name, found.feed, timeout)
    finally:
        progress.wipe()
    if options.json:
        print(json.dumps(_report(options.model, found, searches), indent=2))
    else:
        print(_text(options.model, found, searches))
    return int(any(each.status in ("wrong", "crashed", "hung") for each in found.reports))


def _examine(
    options: argparse.Namespace, devices: list[str], timeout: float, progress: Progress
) -> _Examination:
    with InferenceSession(
        options.model,
        device=devices,
        isolated=True,
        verify=True,
        choose="fastest",
        load_timeout=timeout,
        on_progress=lambda stage, device: progress.stage(f"{stage.title()} {device}"),
    ) as session:
        feed = common.make_feed(session.get_inputs(), options)
        for advice in common.shape_advice(session.get_inputs(), options):
            progress.say(f"safeort: note: {advice}")
        if generated := [name for name in feed if name not in dict(options.input or ())]:
            progress.say(
                f"safeort: note: The values of {', '.join(generated)} are made up, and a device "
                "may be wrong only on real data. Pass that with --input."
            )
        # What is remembered against a device stands, as it would for an application. A swap that
        # names the others checks and times them afresh, on this feed.
        reports = {each.name: each for each in session.devices()}
        try:
            session.swap(device=[n for n, r in reports.items() if r.error is None], warmup=feed)
        except SwapError as error:
            raise error.__cause__ or error from None
        reports |= {each.name: each for each in session.devices()}
        return _Examination(session.device, feed, list(reports.values()))


def _report(
    model: str, found: _Examination, searches: dict[str, divergence.Search]
) -> dict[str, object]:
    devices = []
    for each in found.reports:
        fields = {field: getattr(each, field) for field in _FIELDS}
        if each.difference == float("inf"):  # which JSON lacks
            fields["difference"] = None
        search = searches.get(each.name)
        devices.append(fields | {"first_difference": search and search._asdict()})
    return {
        "version": _VERSION,
        "model": model,
        "inputs": {name: [str(a.dtype), list(a.shape)] for name, a in found.feed.items()},
        "chosen": found.chosen,
        "devices": devices,
        "system": vendors.system_summary(),
    }


def _text(model: str, found: _Examination, searches: dict[str, divergence.Search]) -> str:
    width = max(len(name) for name in ("device", *(each.name for each in found.reports)))

    def row(name: str, status: str, latency: str, difference: str, operators: str) -> str:
        lead = f"{name:{width}}  {status:7}  {latency:>11}  {difference:>10}  "
        return common.wrapped(lead, operators)

    rows, sentences = [row("device", "status", "latency", "difference", "left to the CPU")], []
    for each in found.reports:
        latency = "-" if each.latency is None else f"{1000 * each.latency:.2f} ms"
        difference = "-" if each.difference is None else f"{each.difference:.2g}"
        left = ", ".join(f"{n} {operator}" for operator, n in (each.cpu_operators or {}).items())
        unlisted = "-" if each.cpu_operators is None else "none"
        rows.append(row(each.name, each.status, latency, difference, left or unlisted))
        search = f" {searches[each.name].reason}" if each.name in searches else ""
        sentences += [each.reason + search] if each.reason else []
    sentences.append(f'With verify=True and choose="fastest", {found.chosen} serves this model.')
    return "\n".join([model, "", *rows, "", *(common.wrapped("- ", each) for each in sentences)])
