"""Making onnxruntime's session from a snapshot."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any

from safeort._base import vendors
from safeort._base.control import Control
from safeort._base.raw_errors import translate
from safeort._model.files import blob
from safeort._model.files.snapshot import Snapshot
from safeort._model.recipe import Plan, Providers, Recipe, Target
from safeort._model.settings import Settings
from safeort._runtimes.failures import describe
from safeort._runtimes.onnxruntime import engine_cache, model_source, native_options
from safeort._runtimes.onnxruntime.model_source import Source
from safeort.errors import DeviceUnavailableError, ModelLoadError, SafeOrtError


def construct(
    recipe: Recipe,
    target: Target,
    settings: Settings,
    chosen: Providers,
    accelerated: bool,
    control: Control,
) -> tuple[Any, ExitStack]:
    """The session, and what it points into, which must be closed after the session has gone."""
    snapshot, plan = recipe
    settings = model_source.prepare(plan, settings)
    snapshot, settings, chosen = engine_cache.identify(snapshot, settings, chosen)
    compiling = model_source.compiles(settings, chosen)
    source = model_source.from_memory(snapshot, settings, compiling)
    with ExitStack() as life:
        try:
            if source is not None:
                try:
                    session = _create(source, plan, chosen, control, life)
                    if source.lent is not None:
                        blob.evict(source.lent)  # the runtime has its own copy now
                    return session, life.pop_all()
                except Exception as error:
                    # Loading from memory may be what failed, and its messages differ from those
                    # for a path, so try again from files. Not on an accelerator, where a second
                    # load is costly, nor for an exception that onnxruntime didn't raise.
                    control.check()
                    theirs = type(error).__module__.startswith("onnxruntime")
                    alike = isinstance(source.model, str) == (snapshot.path is not None)
                    if accelerated or not theirs or (alike and not snapshot.files):
                        raise
            with ExitStack() as load:
                source = model_source.as_given(snapshot, settings, compiling, load, life)
                session = _create(source, plan, chosen, control, life)
            if source.in_place and snapshot.changed():
                del session
                snapshot.check_sources()
            return session, life.pop_all()
        except SafeOrtError:
            raise
        except Exception as error:
            control.check()
            raise _load_failure(error, recipe.snapshot, source, target, accelerated) from error


def _create(
    source: Source, plan: Plan, chosen: Providers, control: Control, life: ExitStack
) -> object:
    # onnxruntime's own fallback prints, and replaces the session with no lock held.
    keywords: dict[str, object] = {"enable_fallback": 0}
    if plan.disabled_optimizers:
        keywords["disabled_optimizers"] = set(plan.disabled_optimizers)
    if plan.read_config_from_model is not None:
        keywords["read_config_from_model"] = int(plan.read_config_from_model)
    session_class = vendors.onnxruntime_wrappers().InferenceSession
    model, settings, providers = source.model, source.settings, list(chosen) or None
    if settings.raw is not None:
        with native_options.borrowed(settings, plan.options) as native:
            session = session_class(model, native, providers, **keywords)
    else:
        keep: list[object] = []
        life.callback(keep.clear)
        native = native_options.session_options(settings, keep)
        session = control.guard(
            lambda: native.set_load_cancellation_flag(True),
            lambda: session_class(model, native, providers, **keywords),
        )
    session._model_bytes = None  # kept for a fallback that we never use
    return session


def _load_failure(
    error: Exception, snapshot: Snapshot, source: Source | None, target: Target, accelerated: bool
) -> SafeOrtError:
    message = _in_the_callers_terms(describe(error), snapshot, source)
    # Providers throw as they are created, before the model is looked at; the rest is a Status.
    if accelerated and isinstance(error, RuntimeError | ValueError):
        return translate(DeviceUnavailableError, message, error)
    if "ValidateOpsetForDomain" in message or "Unsupported model IR version" in message:
        message = (
            "its opset or IR version is newer than this onnxruntime supports. Upgrade "
            f"onnxruntime, or export the model with an older opset. {message}"
        )
    message, raw = snapshot.explain(target.name, message)
    return translate(ModelLoadError, message, error, *set(raw) - {type(error).__name__})


def _in_the_callers_terms(message: str, snapshot: Snapshot, source: Source | None) -> str:
    if source is None:
        return message
    if isinstance(source.model, str):
        if snapshot.path is None:
            return message.replace(f"Load model from {source.model} failed:", "")
        message = message.replace(source.model, snapshot.path)
    if source.folder is not None:
        real = os.path.dirname(snapshot.origin) if snapshot.origin else snapshot.places.weights
        message = message.replace(source.folder, real or os.curdir)
    return message
