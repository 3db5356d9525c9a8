"""What a worker must take over from its host, so that it loads a model as the host would."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from safeort._base import vendors
from safeort._model.providers import short_name, traits
from safeort._model.settings import Environment, ProcessSettings
from safeort._system import libraries


def capture(drivers: bool = True) -> ProcessSettings:
    """In the host, before each load that it asks of a worker or a probe.

    Listing the libraries takes longer than a small load, so it is done only for `drivers`.
    """
    settings = Environment.settings
    raw = [(f"raw-{index}", path) for index, path in enumerate(_raw_plugins())]
    return settings._replace(
        plugins=(*raw, *settings.plugins),
        libraries=libraries.loaded() if drivers or raw or settings.plugins else (),
        library_folders=libraries.folders(),
    )


def adopt(settings: ProcessSettings) -> None:
    """In the worker, before it imports a runtime, and again before each load."""
    Environment.settings = settings
    libraries.add_folders(settings.library_folders)


def load_libraries(providers: Iterable[str]) -> None:
    """Before a provider with a driver starts. CUDA is too large to load into every worker."""
    libraries.load(Environment.settings.libraries)
    short_names = set(map(short_name, providers))
    if any(traits(name).needs_cuda for name in short_names):
        libraries.supply(libraries.in_cuda_wheels())
        libraries.load_parts()
    if "openvino" in short_names and "onnxruntime-openvino" in vendors.wheel_versions():
        libraries.supply(libraries.in_package("openvino", "libs/openvino.dll"))


def registered_providers() -> list[str]:
    """The plugin providers that the application has registered, with safeort or without."""
    offers = Environment.providers_of
    ours = [p for name, _ in Environment.settings.plugins for p in offers.get(name, ())]
    return ours + [provider for offered in _raw_plugins().values() for provider in offered]


def _raw_plugins() -> dict[str, list[str]]:
    """The libraries that were registered with onnxruntime itself, and the providers of each."""
    if not hasattr(sys.modules.get("onnxruntime"), "InferenceSession"):
        return {}
    from safeort._runtimes.onnxruntime import process_state

    known = {*process_state.state.libraries, *dict(Environment.settings.plugins).values()}
    return {path: names for path, names in process_state.loaded().items() if path not in known}
