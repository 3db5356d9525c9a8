"""Showing onnxruntime a snapshot so that it can't tell it from the caller's own files."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from typing import NamedTuple

from safeort._model import settings as names
from safeort._model.files import sources, staging
from safeort._model.files.snapshot import Snapshot
from safeort._model.providers import traits
from safeort._model.recipe import Plan, Providers, providers_in
from safeort._model.settings import CONTEXT_PATH, WEIGHTS_FOLDER, WRITE_CONTEXT, Settings

# They make a session point into bytes that onnxruntime's Python binding frees after the load.
_KEEP_BYTES = (
    "session.use_ort_model_bytes_directly",
    "session.use_ort_model_bytes_for_initializers",
)
_IN_MEMORY = "add_external_initializers_from_files_in_memory"
GIVE_WEIGHTS = (_IN_MEMORY, "add_external_initializers", "add_initializer")
_OUTPUT = ("optimized_model_filepath", "profile_file_prefix")


class Source(NamedTuple):
    """What onnxruntime is given to load."""

    model: str | bytes
    settings: Settings
    in_place: bool = False  # the runtime reads the caller's own files
    folder: str | None = None  # where the files were staged
    lent: memoryview | None = None  # the weights, if the runtime is to copy them from memory


def prepare(plan: Plan, settings: Settings) -> Settings:
    """`settings` as they must be for this load, wherever the files are."""
    values, entries = dict(settings.values), dict(settings.entries)
    if plan.reloading and entries.get(WRITE_CONTEXT) == "1":
        entries[WRITE_CONTEXT] = "0"  # onnxruntime refuses to write over the first load's
    if plan.cwd is not None and plan.cwd != sources.working_folder():
        if values.get("enable_profiling"):
            values.setdefault("profile_file_prefix", names.SESSION_DEFAULTS["profile_file_prefix"])
        for given, keys in ((values, _OUTPUT), (entries, (WEIGHTS_FOLDER, CONTEXT_PATH))):
            given |= {key: os.path.join(plan.cwd, given[key]) for key in keys if given.get(key)}
    return settings._replace(values=values, entries=entries)


def compiles(settings: Settings, chosen: Providers) -> bool:
    """Whether one of the providers may compile the model, and keep what it made."""
    named = chosen + providers_in(settings.calls)
    return any(traits(name).caches_by_path for name, _ in named) or settings.may_pick_any_provider()


def from_memory(snapshot: Snapshot, settings: Settings, compiling: bool) -> Source | None:
    """The cheap way, which writes no file. None if the runtime could tell the difference."""
    if not snapshot.copied or compiling or settings.entries.get(WRITE_CONTEXT) == "1":
        return None
    if snapshot.format != "onnx":
        plain = settings.raw is None and not any("ort_model" in key for key in settings.entries)
        return _from_bytes(snapshot.model.read(), settings) if plain else None
    if not snapshot.files and not snapshot.nested:
        return Source(snapshot.model.path() or snapshot.model.read(), settings)
    if _options_are_fixed(settings):
        return None if snapshot.path else _inlined(snapshot, settings)
    if (
        snapshot.nested
        or settings.values.get("optimized_model_filepath")  # which would get the weights inside
        or any(method in GIVE_WEIGHTS for method, _ in settings.calls)
        or any(os.path.basename(name) != name or not name.isascii() for name in snapshot.files)
    ):
        return None
    weights = snapshot.weights.view()
    parts = [weights[start : start + size] for start, size in snapshot.files.values()]
    calls = (*settings.calls, (_IN_MEMORY, (list(snapshot.files), parts)))
    return Source(snapshot.model.read(), settings._replace(calls=calls), lent=weights)


def as_given(
    snapshot: Snapshot, settings: Settings, compiling: bool, load: ExitStack, life: ExitStack
) -> Source:
    """A path for a path, bytes for bytes, and the other files on disk under their real names.

    Those files last as long as `load`, or as `life` where the session may still need them.
    """
    entries = dict(settings.entries)
    writing = entries.get(WRITE_CONTEXT) == "1"
    if not snapshot.copied:
        return _in_place(snapshot, settings)
    if snapshot.path is None and not snapshot.files:
        return _from_bytes(snapshot.model.read(), settings)
    if snapshot.path is None and _options_are_fixed(settings) and snapshot.stamps:
        return _in_place(snapshot, settings)  # only an entry could lead from bytes to our folder
    deliver_to = None
    if writing and snapshot.origin and not entries.get(CONTEXT_PATH):
        # The context goes beside the model. onnxruntime must see one that is there already, and
        # sessions that share a context come back to the first one's folder.
        exists = os.path.exists(os.path.splitext(snapshot.origin)[0] + "_ctx.onnx")
        if exists or entries.get("ep.share_ep_contexts") == "1":
            return _in_place(snapshot, settings)
        deliver_to = os.path.dirname(snapshot.origin)
    try:
        stage, path = staging.stage(snapshot, identified=compiling)
    except OSError:  # the temp folder is full or read-only
        intact = snapshot.stamps and not snapshot.changed()
        # onnxruntime 1.24 fails on some subgraphs that have their weights inside.
        risky = compiling or writing or (snapshot.nested and intact)
        if not risky and (inlined := _inlined(snapshot, settings)):
            return inlined
        if not intact:
            raise
        return _in_place(snapshot, settings)
    # Windows won't remove a file that is mapped, and a compiler may come back for the weights.
    (life if compiling and snapshot.files else load).callback(stage.remove)
    if sys.platform == "win32":
        life.callback(stage.remove)
    if deliver_to is not None:
        load.push(lambda failure, *_: None if failure else stage.deliver(deliver_to))
    if snapshot.files and (path is None or entries.get(WEIGHTS_FOLDER)):
        entries[WEIGHTS_FOLDER] = stage.folder
    if snapshot.files and entries.get(CONTEXT_PATH) and not writing:
        entries[CONTEXT_PATH] = os.path.join(stage.folder, os.path.basename(entries[CONTEXT_PATH]))
    settings = settings._replace(entries=entries)
    return Source(path or snapshot.model.read(), settings, folder=stage.folder)


def _options_are_fixed(settings: Settings) -> bool:
    """Nothing can be added to raw options, and a model's own options replace all others."""
    return settings.raw is not None or names.takes_options_from_models()


def _from_bytes(model: bytes, settings: Settings) -> Source:
    off = {key: "0" for key in _KEEP_BYTES if key in settings.entries}
    return Source(model, settings._replace(entries=settings.entries | off))


def _inlined(snapshot: Snapshot, settings: Settings) -> Source | None:
    if not snapshot.files or settings.values.get("optimized_model_filepath"):
        return None
    whole = snapshot.inlined()
    return Source(whole, settings) if whole else None


def _in_place(snapshot: Snapshot, settings: Settings) -> Source:
    if path := staging.in_place(snapshot):
        return Source(path, settings, in_place=True)
    folder = snapshot.places.weights
    given = settings.entries.get(WEIGHTS_FOLDER, "")
    if folder and folder != sources.absolute(given):
        if _options_are_fixed(settings) and not given:
            raise OSError(
                f'its weights are in "{folder}", which is no longer the working folder. '
                "Use safeort.SessionOptions, or pass the model's path."
            )
        settings = settings._replace(entries=settings.entries | {WEIGHTS_FOLDER: folder})
    return _from_bytes(snapshot.model.read(), settings)._replace(in_place=True)
