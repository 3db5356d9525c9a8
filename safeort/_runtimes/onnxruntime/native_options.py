"""Building onnxruntime's native options from recorded settings."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from safeort._base import sync, vendors
from safeort._model import values
from safeort._model.files import staging
from safeort._model.files.blob import Blob
from safeort._model.settings import Settings
from safeort._model.values import Adapter, Packed
from safeort._runtimes.onnxruntime import providers
from safeort._runtimes.onnxruntime.native_types import RunOptions


class _Raw:
    """Guards changes to what callers share: their raw options, and their adapters."""

    lock = sync.Lock()


sync.after_fork(lambda: setattr(_Raw, "lock", sync.Lock()))


def set_attribute(native: object, name: str, value: Any) -> None:
    kind = type(getattr(native, name))
    setattr(native, name, kind(int(value)) if hasattr(kind, "__members__") else value)


def replay(native: object, method: str, arguments: tuple[Any, ...], keep: list[object]) -> None:
    """Make one recorded call. What `native` then points into is added to `keep`."""
    ort = vendors.onnxruntime_core()
    if method == "add_initializer":
        arguments = (arguments[0], native_value(arguments[1]))
    elif method == "add_external_initializers":
        arguments = (list(arguments[0]), [native_value(value) for value in arguments[1]])
    elif method == "add_external_initializers_from_files_in_memory":
        arguments = (*arguments, [len(content) for content in arguments[1]])
    elif method == "add_provider_for_devices":
        arguments = ([providers.find_device(device) for device in arguments[0]], arguments[1])
    elif method == "set_provider_selection_policy":
        arguments = (ort.OrtExecutionProviderDevicePolicy(arguments[0]),)
    elif method == "add_active_adapter":
        arguments = (_native_adapter(arguments[0]),)
    keep.append(arguments)
    cls = ort.RunOptions if method == "add_active_adapter" else ort.SessionOptions
    getattr(cls, method)(native, *arguments)  # not native's own, which install() overrides


def session_options(settings: Settings, keep: list[object]) -> Any:
    native = vendors.onnxruntime_core().SessionOptions()
    for name, value in settings.values.items():
        set_attribute(native, name, value)
    for key, value in settings.entries.items():
        native.add_session_config_entry(key, value)
    for method, arguments in settings.calls:
        replay(native, method, arguments, keep)
    return native


@contextlib.contextmanager
def borrowed(settings: Settings, recorded: Settings) -> Iterator[object]:
    """The caller's raw options, which can't be copied, changed to `settings` for a while.

    An entry can't be taken back, so only those that were `recorded` from them can differ.
    """
    raw = settings.raw
    with _Raw.lock:
        current = {name: getattr(raw, name) for name in settings.values}
        changed = {name: now for name, now in current.items() if now != settings.values[name]}
        entries = {
            key: raw.get_session_config_entry(key)
            for key, value in recorded.entries.items()
            if settings.entries[key] != value
        }
        try:
            for name in changed:
                set_attribute(raw, name, settings.values[name])
            for key in entries:
                raw.add_session_config_entry(key, settings.entries[key])
            yield raw
        finally:
            for name, value in changed.items():
                setattr(raw, name, value)
            for key, value in entries.items():
                raw.add_session_config_entry(key, value)


def run_options(settings: Settings | None, *, quiet: bool = False) -> RunOptions:
    native: RunOptions = vendors.onnxruntime_core().RunOptions()
    if settings is not None:
        for name, value in settings.values.items():
            setattr(native, name, value)
        for key, value in settings.entries.items():
            native.add_run_config_entry(key, value)
        for method, arguments in settings.calls:
            replay(native, method, arguments, [])  # the settings keep their adapters alive
    if quiet:
        native.log_severity_level = 4
    return native


@functools.cache
def cpu_device() -> object:
    device = vendors.onnxruntime_core().OrtDevice
    return device(device.cpu(), device.default_memory(), 0)


@functools.cache
def _value_classes() -> tuple[Any, Any]:
    return vendors.onnxruntime_wrappers().OrtValue, vendors.onnxruntime_core().OrtValue


def native_value(value: Any) -> Any:
    """A raw OrtValue that owns, or holds on to, the memory of `value`."""
    cls, core = _value_classes()
    if isinstance(value, np.ndarray):
        array = np.asarray(value, order="C")
        return cls(core.ortvalue_from_numpy(array, cpu_device()), array)
    if isinstance(value, Packed):
        # onnxruntime takes the shape from an array, which needs an item for every element.
        data, count = values.bytes_of(value), math.prod(value.shape)
        data = np.resize(data, count) if data.size < count else data
        array = data.view(f"u{values.byte_size(value.element_type, (1,))}").reshape(value.shape)
        return cls(core.ortvalue_from_numpy_with_onnx_type(array, value.element_type), array)
    return value


def _native_adapter(adapter: object) -> object:
    if not isinstance(adapter, Adapter):
        return adapter  # one of onnxruntime's own
    with _Raw.lock:  # a second copy would free the first under the run that is using it
        if adapter.native is None:
            native = vendors.onnxruntime_core().LoraAdapter()
            stage = staging.Stage({"adapter": (Blob(adapter.data), (0, len(adapter.data)))})
            try:
                native.Load(os.path.join(stage.folder, "adapter"))
            finally:
                stage.remove()
            adapter.native = native
        return adapter.native
