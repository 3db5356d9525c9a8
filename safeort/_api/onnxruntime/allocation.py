"""Where a new OrtValue's memory comes from, and who hears if its device fails."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from safeort._engine.calls import Invoke
from safeort._engine.lease import Lease
from safeort._engine.model import Model
from safeort._engine.slot import Slot, slots
from safeort._model import values
from safeort._model.recipe import short_name
from safeort._model.signature import DTYPES, ELEMENT_NAMES
from safeort._model.values import Array, WorkerTensor
from safeort._runtimes import failures, locality, serialized
from safeort.errors import InferenceError, SafeOrtError


def _sessions(wanted: Callable[[Model], object]) -> list[Slot]:
    """The newest first."""
    opened = [slot for slot in slots.items() if slot.ending is None and hasattr(slot, "current")]
    return [slot for slot in reversed(opened) if wanted(slot.current.model)]


def _serves(model: Model, provider: str) -> bool:
    providers = model.placement.providers if model.placement else ()
    return provider in map(short_name, providers) and not model.target.fake


def _wanted(model: Model) -> set[str]:
    """The short names of every provider that the model may come to use."""
    steps = [each.step for each in model.admission.standings.all]
    return {short_name(name) for step in steps for name, _ in step.target.providers}


def does_without(slot: Slot, device_type: str) -> bool:
    """Whether that is the CPU, or a device that the session wanted and doesn't use."""
    provider, model = device_type.lower(), slot.current.model
    slot.read(Lease.placement)  # which waits, if it is between devices
    return provider == "cpu" or (provider in _wanted(model) and not _serves(model, provider))


def on_the_cpu(device_type: str) -> bool:
    """Also true of a device that the sessions which wanted it do without."""
    provider = device_type.lower()
    if provider == "cpu":
        return True
    wanting = _sessions(lambda model: model.device and provider in _wanted(model))
    for slot in wanting:
        with contextlib.suppress(SafeOrtError):
            slot.current.placement()  # which waits, if it is between devices
    return bool(wanting) and not _sessions(lambda model: _serves(model, provider))


def in_a_worker(shape: tuple[int, ...], element_type: int, device_type: str, *ids: int) -> Any:
    """A new value on a device, if that is served by a worker: this process must not open it."""
    for slot in _sessions(lambda model: _serves(model, device_type.lower()))[:1]:
        if slot.current.model.in_worker:
            given = list(shape), element_type, device_type, *ids
            return slot.perform(Invoke("create_ortvalue_from_shape_and_type", given), None)
    return None


def here(make: Callable[..., Any], *arguments: object) -> Any:
    return serialized.guard(locality.use(make, *arguments))


def zeros(size: int) -> Array:
    """A large one is in shared memory if a worker may use it, so that binding it costs no copy."""
    for slot in _sessions(lambda model: model.in_worker and size > values.SMALL):
        if (backend := slot.current.model.gate.open) is not None:
            memory: Array = backend.empty((size,), np.dtype(np.uint8))
            memory[:] = 0
            return memory
    return np.zeros(size, np.uint8)


def touch(value: object, method: Callable[..., Any], *arguments: object) -> Any:
    """A device in this process may take one call at a time."""
    if not locality.is_on_a_device(value):
        return method(*arguments)
    return locality.use(method, *arguments)


def read(value: Any) -> Any:
    """A raw value's content, or that of one in a worker. If that fails, the device is to blame."""
    device = value.device_name()
    readable = value.is_tensor() and ELEMENT_NAMES.get(value.element_type()) in DTYPES
    if device == "cpu" or not readable:
        return touch(value, value.numpy)
    try:
        return touch(value, value.numpy)
    except Exception as cause:
        if isinstance(cause, SafeOrtError) and not isinstance(cause, InferenceError):
            raise
        failures.take(cause)
        error = failures.run_failure(cause, device, *getattr(cause, "_raw", ()))
    pid = value.process.pid if isinstance(value, WorkerTensor) else None  # type: ignore[attr-defined]
    for slot in _sessions(lambda model: _serves(model, device)):
        model = slot.current.model
        if pid in (model.worker_pids() if model.in_worker else [None]):
            model.report(model.gate, "unreadable", error)
    raise error
