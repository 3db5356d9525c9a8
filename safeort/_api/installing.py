"""Putting safeort's classes in the place of onnxruntime's and OpenVINO's."""

from __future__ import annotations

import contextlib
import importlib
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from safeort import _runtimes
from safeort._api import plugins
from safeort._api.keywords import CORE_KEYWORDS, SESSION_KEYWORDS, revise
from safeort._api.onnxruntime import module
from safeort._api.onnxruntime.typed_keywords import Isolation, SessionDefaults
from safeort._api.options import LoraAdapter
from safeort._base import arguments, callers, vendors
from safeort._model.recipe import Plan

_originals: dict[str, dict[str, Any]] = {}  # by module, and then by name


def install(
    *,
    isolated: Isolation = False,
    openvino: bool = False,
    **session_defaults: Unpack[SessionDefaults],
) -> None:
    """From now on, `onnxruntime.InferenceSession(...)` makes safeort sessions with these defaults.

    Call it before importing the packages that use onnxruntime. A `device` given here overrides
    their `providers=`. Calling it again replaces the defaults.

    With `openvino=True`, `openvino.Core` and what comes from it become safeort's too, and
    onnxruntime need not be installed.
    """
    arguments.reject_unknown("install", session_defaults, SESSION_KEYWORDS)
    arguments.callback("on_event", session_defaults.get("on_event"))
    defaults = {name: value for name, value in session_defaults.items() if value is not None}
    defaults["isolated"] = isolated
    revise(Plan(), defaults)  # so that a mistake is raised here, and not inside some package
    if arguments.flag("openvino", openvino):
        _install_openvino(defaults)
    else:
        _restore("openvino")
        _restore("openvino.runtime")
    if not openvino or vendors.installed("onnxruntime"):
        _install_onnxruntime(defaults)


def uninstall() -> None:
    """Undo `install()`. The sessions that exist stay as they are."""
    for package in list(_originals):
        _restore(package)


def _install_openvino(defaults: dict[str, object]) -> None:
    _runtimes.require("openvino")
    from safeort._api.openvino import compiled, core, queue, request

    core.Core._safeort_defaults = {k: v for k, v in defaults.items() if k in CORE_KEYWORDS}
    ours = core.Core, core.compile_model, compiled.CompiledModel, request.InferRequest
    replacements = *ours, queue.AsyncInferQueue
    first = _replace("openvino", replacements)
    with warnings.catch_warnings(record=True, action="ignore"), contextlib.suppress(ImportError):
        importlib.import_module("openvino.runtime")  # their old home, which went in 2026
        _replace("openvino.runtime", replacements)
    if first:
        _warn_if_late("openvino", "Core", "the models compiled there")


def _install_onnxruntime(defaults: dict[str, object]) -> None:
    _runtimes.require("onnxruntime")
    from safeort._api.onnxruntime import drop_ins

    drop_ins.InferenceSession._safeort_defaults = defaults
    replacements = (
        drop_ins.InferenceSession,
        drop_ins.SessionOptions,
        drop_ins.RunOptions,
        drop_ins.OrtValue,
        drop_ins.IOBinding,
        drop_ins.NodeArg,
        drop_ins.ModelMetadata,
        LoraAdapter,
        # So that workers hear of these too.
        plugins.get_ep_devices,
        plugins.register_execution_provider_library,
        plugins.unregister_execution_provider_library,
        module.set_default_logger_severity,
        module.set_global_thread_pool_sizes,
    )
    if _replace("onnxruntime", replacements):
        _warn_if_late("onnxruntime", "InferenceSession", "the sessions made there")


def _replace(package: str, replacements: Iterable[Callable[..., object]]) -> bool:
    """Put each in the place of its namesake. False if that has been done already."""
    if package in _originals:
        return False
    originals = _originals[package] = {}
    for replacement in replacements:
        name = replacement.__name__
        originals[name] = getattr(sys.modules[package], name)
        setattr(sys.modules[package], name, replacement)
    return True


def _warn_if_late(package: str, class_name: str, made: str) -> None:
    if early := _modules_holding(_originals[package][class_name], package):
        callers.warn(
            f"safeort.install() came after {arguments.listing(early)} had imported {package}'s "
            f"{class_name}, so {made} stay raw. Call install() before that."
        )


def _restore(package: str) -> None:
    originals = _originals.pop(package, {})
    for name, original in originals.items():
        setattr(sys.modules[package], name, original)
    if package == "openvino" and originals:
        from safeort._api.openvino import core

        core.Core._safeort_defaults = {}


def _modules_holding(raw: type, package: str) -> list[str]:
    """The modules that have bound the raw class, or a subclass of it, to a name of their own."""
    found, wanted = (
        [],
        {id(cls) for cls in (raw, *raw.__subclasses__())},
    )
    for name, loaded in list(sys.modules.items()):
        if name.partition(".")[0] not in (package, "safeort"):
            try:
                # Past any hook, so that a lazy module isn't made to load.
                members = list(object.__getattribute__(loaded, "__dict__").values())
            except AttributeError:
                continue
            if not wanted.isdisjoint(map(id, members)):
                found.append(name)
    return found
