"""Time a model raw, in-process and isolated, on one device or several."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Callable

from safeort._api.onnxruntime.session import InferenceSession
from safeort._base import vendors
from safeort._cli import common, timing
from safeort._cli.progress import Progress
from safeort._devices import names
from safeort._model.values import (
    Array,
)
from safeort.errors import SafeOrtError

_VERSION = 1  # of the JSON

Call = Callable[[], object]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, "the devices to compare, such as cpu,dml,openvino:CPU")
    parser.add_argument(
        "--seconds", type=common.seconds, default=10.0, help="how long to measure (default: 10)"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


class _Contenders:
    """The contenders, by device and mode. All get the same feed."""

    def __init__(self, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self._options, self._stack = options, stack
        self.progress = Progress()
        self.feed: dict[str, Array] | None = None
        self.calls: dict[tuple[str, str], Call] = {}
        self.skipped: dict[str, SafeOrtError] = {}
        stack.callback(self.progress.wipe)

    def enter(self, device: str | None) -> None:
        self.progress.stage(f"Loading on {device or 'the default device'}")
        try:
            with contextlib.ExitStack() as sessions:
                if entries := self._load(device, sessions):
                    self.calls |= entries
                    self._stack.push(sessions.pop_all())
        except SafeOrtError as error:
            self.skipped[device or "default"] = error

    def _load(
        self, device: str | None, sessions: contextlib.ExitStack
    ) -> dict[tuple[str, str], Call]:
        path = self._options.model
        isolated = sessions.enter_context(InferenceSession(path, device=device, isolated=True))
        if (isolated.device, "isolated") in self.calls:  # another name for the same device
            return {}
        if self.feed is None:
            self.feed = common.make_feed(isolated.get_inputs(), self._options)
            for advice in common.shape_advice(isolated.get_inputs(), self._options):
                self.progress.say(f"safeort: note: {advice}")
        feed = self.feed
        isolated.run(None, feed)  # first, so that a model that crashes is an error message
        local = sessions.enter_context(InferenceSession(path, device=isolated.device))
        calls = {
            "raw": _raw(path, local, feed),
            "raw again": None if self.calls else _raw(path, local, feed),
            "in-process": lambda: local.run(None, feed),
            "isolated": lambda: isolated.run(None, feed),
        }
        return {(isolated.device, mode): call for mode, call in calls.items() if call}


def main(options: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        entered = _Contenders(options, stack)
        for device in dict.fromkeys(options.device or [None]):
            entered.enter(device)
        if not entered.calls:
            raise SafeOrtError("\n".join(dict.fromkeys(map(str, entered.skipped.values()))))
        devices = list(dict.fromkeys(device for device, _ in entered.calls))
        width = max(map(len, devices))
        labels = {
            f"{device:{width}}  {mode}" if len(devices) > 1 else mode: (device, mode)
            for device, mode in entered.calls
        }
        entered.progress.stage("Measuring")
        contenders = {label: entered.calls[key] for label, key in labels.items()}
        timings = timing.interleave(contenders, options.seconds or 10.0, entered.progress.advance)
    if options.json:
        results = {key: timings[label] for label, key in labels.items()}
        print(json.dumps(_report(options.model, entered, results), indent=2))
        return 0
    print(f"{options.model} on {', '.join(devices)}\n\n{timing.table(timings)}\n")
    print("Each ratio is to the first row.")
    if (devices[0], "raw again") in entered.calls:
        print('"raw again" is a second raw session: how far it is from 1.00x is the noise.')
    for device, error in entered.skipped.items():
        print(f"{device} was left out. {error}")
    return 0


def _report(
    model: str, entered: _Contenders, results: dict[tuple[str, str], timing.Timing]
) -> dict[str, object]:
    return {
        "version": _VERSION,
        "model": model,
        "inputs": {name: [str(a.dtype), list(a.shape)] for name, a in (entered.feed or {}).items()},
        "results": [
            {"device": device, "mode": mode} | measured._asdict()
            for (device, mode), measured in results.items()
        ],
        "skipped": [
            {"device": name, "error": str(error)} for name, error in entered.skipped.items()
        ],
        "system": vendors.system_summary(),
    }


def _raw(path: str, like: InferenceSession, feed: dict[str, Array]) -> Call | None:
    """The vendor's own call, on the device that `like` is on and at the same precision.

    None if onnxruntime can't reach that device by its provider's name.
    """
    family, _, which = like.device.partition(":")
    if family == "openvino":
        accuracy = {} if which == "NPU" else {"EXECUTION_MODE_HINT": "ACCURACY"}
        compiled = vendors.openvino().Core().compile_model(path, which, accuracy)
        values = [feed[name] for name in like.input_names]
        return lambda: compiled(values)
    providers = list(names.targets(like.device, {})[0].providers)
    if family == "winml":
        providers = [(name, {}) for name in like.get_providers()]
    ort = vendors.onnxruntime()
    if providers and providers[0][0] not in ort.get_available_providers():
        return None
    session = ort.InferenceSession(path, providers=providers)
    if session.get_providers()[0] != like.get_providers()[0]:
        return None
    return lambda: session.run(None, feed)
