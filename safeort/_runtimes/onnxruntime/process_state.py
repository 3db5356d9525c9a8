"""Bringing onnxruntime's process-wide state into line with safeort's environment."""

from __future__ import annotations

import os

from safeort._base import plugin_wheels, sync, vendors
from safeort._model.recipe import short_name
from safeort._model.settings import Environment, ProcessSettings
from safeort._runtimes.failures import describe
from safeort._runtimes.onnxruntime.native_types import EpDevice
from safeort._system import libraries
from safeort.errors import DeviceUnavailableError


class _State:
    def __init__(self) -> None:
        self.applied = ProcessSettings()
        self.libraries: dict[str, list[str]] = {}  # by path: the providers that each one added
        self.names: list[str] = []  # those registered so far: onnxruntime takes each only once
        self.new_locks()

    def new_locks(self) -> None:
        self.lock = sync.Lock()


state = _State()
sync.after_fork(state.new_locks)


def apply() -> None:
    ort = vendors.onnxruntime_core()
    with state.lock:
        wanted, applied = Environment.settings, state.applied
        if wanted.threads != applied.threads:
            ort.set_global_thread_pool_sizes(wanted.threads, 1)
        if wanted.log_severity_level != applied.log_severity_level:
            ort.set_default_logger_severity(wanted.log_severity_level)
        state.applied = wanted
    for name, path in wanted.plugins:
        libraries.load(wanted.libraries)  # which a plugin may be linked against
        register(name, path)


def withdrawn() -> set[str]:
    """The providers of the libraries that were unregistered, which are still loaded."""
    registered = dict(Environment.settings.plugins)
    offers = Environment.providers_of.copy()
    gone = {provider for providers in offers.values() for provider in providers}
    gone -= {provider for name in registered for provider in offers.get(name, ())}
    # A wheel's provider needs no registering, so it can't be withdrawn.
    return {provider for provider in gone if not plugin_wheels.find(short_name(provider))}


def list_devices() -> list[EpDevice]:
    apply()
    return [d for d in vendors.onnxruntime_core().get_ep_devices() if d.ep_name not in withdrawn()]


def loaded() -> dict[str, list[str]]:
    """The providers of each plugin library that offers a device, whoever registered it."""
    found: dict[str, list[str]] = {}
    for device in vendors.onnxruntime_core().get_ep_devices():  # a list that is already made
        if path := device.ep_metadata.get("library_path"):
            found.setdefault(os.path.abspath(path), []).append(device.ep_name)
    return found


def plugged_in() -> set[str]:
    offers = (*state.libraries.copy().values(), *loaded().values())
    return {provider for providers in offers for provider in providers}


def register(name: str, path: str) -> list[str]:
    """Load a plugin library, once, and return the providers that it offers.

    It is never unloaded: that crashes any session that uses it, raw ones too, which we can't see.
    """
    ort = vendors.onnxruntime_core()
    with state.lock:
        if path not in state.libraries:
            if theirs := loaded().get(path):  # the application's, which it may still unregister
                return sorted(set(theirs))
            before = {device.ep_name for device in ort.get_ep_devices()}
            try:
                ort.register_execution_provider_library(name + "'" * state.names.count(name), path)
                state.names.append(name)
            except Exception as error:
                raise DeviceUnavailableError(
                    f'The provider library "{path}" can\'t be registered: {describe(error)}'
                ) from None
            added = {d.ep_name for d in ort.get_ep_devices()} - before
            state.libraries[path] = sorted(added.union(loaded().get(path, ())))
        return state.libraries[path]


def list_providers() -> list[str]:
    """Make the calls that list hardware, so that the host knows whether it dares to."""
    list_devices()
    plugins = Environment.settings.plugins
    return register(*plugins[-1]) if plugins else []
