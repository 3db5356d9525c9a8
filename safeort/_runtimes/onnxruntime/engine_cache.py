"""Keeping TensorRT from serving the engine that it cached for another model.

It names an engine after the model's file name and its tensors' names, so a model that has been
trained again would get the old weights. We put a digest of the content into that name.
"""

from __future__ import annotations

import functools
import os
import re

from safeort._model.files.snapshot import Snapshot
from safeort._model.providers import traits
from safeort._model.recipe import Providers, providers_in
from safeort._model.settings import Settings
from safeort._runtimes.onnxruntime.model_source import GIVE_WEIGHTS

_OURS = re.compile("_?safeort[0-9a-f]{32}$")  # as in what `get_provider_options` returns


def identify(
    snapshot: Snapshot, settings: Settings, chosen: Providers
) -> tuple[Snapshot, Settings, Providers]:
    """The same three, changed so that equal models share an engine and no others do."""
    digest = functools.cache(lambda: _digest(snapshot, settings))

    def prefixed(name: str, options: dict[str, str]) -> dict[str, str]:
        key = traits(name).cache_prefix
        if not (key and options):
            return options
        theirs = _OURS.sub("", options.get(key, ""))
        return options | {key: "_".join(filter(None, (theirs, f"safeort{digest()}")))}

    calls = tuple(
        (method, (arguments[0], prefixed(providers_in(((method, arguments),))[0][0], arguments[1])))
        if method in ("add_provider", "add_provider_for_devices")
        else (method, arguments)
        for method, arguments in settings.calls
    )
    chosen = tuple((name, prefixed(name, options)) for name, options in chosen)
    # A provider that is given no options reads variables instead, and a prefix would stop that.
    # The digest then goes into the name of the file that it is shown.
    variables = [traits(name).cache_variable for name, options in chosen if not options]
    shown = snapshot
    if any(os.environ.get(name, "0") != "0" for name in variables if name):
        copy = snapshot if snapshot.copied else snapshot.copy()
        shown = copy._replace(path=f"{digest()}.{snapshot.format}")
    return shown, settings._replace(calls=calls), chosen


def _digest(snapshot: Snapshot, settings: Settings) -> str:
    import hashlib
    import pickle

    given = [call for call in settings.calls if call[0] in GIVE_WEIGHTS]
    return hashlib.sha256(pickle.dumps((snapshot.digest(), given), 5)).hexdigest()[:32]
