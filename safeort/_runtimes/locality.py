"""Bringing a value to where a backend can use it.

A runtime takes the address of a tensor on trust. If the tensor is on a device that the session
doesn't use, the runtime reads that address as host memory, and returns garbage or crashes. So every
value that is not an array passes through `localize` on its way to a runtime.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeGuard, TypeVar

from safeort._base import vendors
from safeort._base.raw_errors import also, translate
from safeort._model.providers import DRIVERLESS, NAMED_MEMORY, short_name, traits
from safeort._model.values import (
    DeviceTensor,
    OnDevice,
    Place,
    Pointer,
    WorkerTensor,
)
from safeort._runtimes import failures, serialized
from safeort.errors import (
    InferenceError,
    InvalidInputError,
    SafeOrtError,
    StaleHandleError,
    UnsupportedError,
)

T = TypeVar("T")


class Reach:
    """The memory that a backend can use. By default that is the host's alone.

    `owns` says whether the runtime lets this session use one of its own values.
    """

    def __init__(
        self, providers: Iterable[str] = (), owns: Callable[[object], bool] = lambda _: False
    ) -> None:
        names = [short_name(name) for name in providers if name not in DRIVERLESS]
        self._devices = {*names, *(traits(name).memory or name for name in names)}
        self._owns = owns

    def includes(self, device_type: str) -> bool:
        """A plugin's memory has a general name, such as "gpu", so any accelerator may have it."""
        unnamed = bool(self._devices) and device_type not in NAMED_MEMORY
        return device_type == "cpu" or device_type in self._devices or unnamed

    def holds(self, value: object) -> bool:
        if isinstance(value, Pointer | OnDevice):
            return self.includes(value.device_type)
        if is_on_a_device(value):
            return self.includes(value.device_name().lower()) and self._owns(value)
        return not isinstance(value, WorkerTensor)


def is_on_a_device(value: Any) -> TypeGuard[DeviceTensor]:
    """Whether it is one of onnxruntime's own tensors, in this process but not in host memory."""
    raw = vendors.is_raw(value, "OrtValue")
    return raw and value.is_tensor() and value.device_name().lower() != "cpu"


def localize(name: str, value: Any, reach: Reach) -> Any:
    """An input as it is, or else a copy in host memory. Raises if it can't be read."""
    if type(value) is list:
        return [localize(name, item, Reach()) for item in value]
    if reach.holds(value):
        return value
    if isinstance(value, Pointer):
        raise _unreachable(name, value)
    return value.numpy() if isinstance(value, WorkerTensor) else use(value.numpy)


def destination(name: str, place: Place, reach: Reach) -> Place:
    """An output's place as it is, or else None: the caller then copies the result to it."""
    if reach.holds(place):
        return place
    if isinstance(place, Pointer):
        raise _unreachable(name, place)
    return None


def use(method: Callable[..., T], *arguments: object) -> T:
    """Make, read or write a value on a device in this process."""
    if serialized.Device.forked:
        raise StaleHandleError(
            "This process is a fork of one that used the device, and a driver doesn't survive a "
            "fork. Make a session here first, and then make the value again."
        )
    try:
        return serialized.exclusively(method, *arguments)
    except SafeOrtError:
        raise
    except Exception as error:
        failures.take(error)
        cls = InvalidInputError if arguments else InferenceError
        message = f"A value on a device can't be used: {failures.describe(error)}"
        raise translate(cls, message, error) from error


def _unreachable(name: str, pointer: Pointer) -> SafeOrtError:
    message = (
        f"{name!r} is bound to an address in {pointer.device_type} memory, which this session "
        "can't reach: it runs on another device, or in a worker. Bind an OrtValue instead."
    )
    return also(UnsupportedError, message, "RuntimeError")
