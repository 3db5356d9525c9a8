"""The objects that a worker holds for its host, by number."""

from __future__ import annotations

import itertools
from typing import Any

from numpy import ndarray

from safeort._base import sync, vendors
from safeort._base.control import Companion
from safeort._model.values import Adapter, Packed
from safeort._runtimes.protocol import Backend
from safeort._system import processes
from safeort._workers.protocol import messages, page

objects: dict[int, Any] = {}
_own_numbers = itertools.count(-1, -1)
_freeing: dict[int, sync.Latch] = {}


class LoadedModel:
    """Closed when the table and the last call have both let go of it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def __del__(self) -> None:
        self.backend.close(True)


def attach(number: int, attachment: messages.Attachment) -> None:
    """Two lanes may bring the same object at once, and then the first one stays."""
    if number not in objects:
        match attachment:
            case messages.Memory(token, size):
                objects.setdefault(number, processes.attach_memory(token, size))
            case messages.NewCompanion(own_state):
                objects.setdefault(number, Companion(own_state=own_state))
            case messages.NewAdapter(data):
                objects.setdefault(number, Adapter(data))


def enter(value: object) -> int:
    objects[number := next(_own_numbers)] = value
    return number


def free(number: int) -> None:
    """If another thread has begun to free the object, this waits a while for it to finish. Not for
    ever, since a destructor may be waiting for this very thread."""
    mine = sync.Latch()
    first = _freeing.setdefault(number, mine)
    if first is mine:
        objects.pop(number, None)
        del _freeing[number]
        mine.set()
    first.wait(1)


def keep(value: Any) -> list[Any] | None:
    """Enter a tensor that is on a device, and describe it. Its number comes first."""
    if not (vendors.is_raw(value, "OrtValue") and value.is_tensor()):
        return None
    return [
        enter(value),
        value.element_type(),
        value.shape(),
        value.device_name(),
        value.data_ptr(),
    ]


def unpack(value: Any, lane_page: memoryview | None) -> Any:
    """The value that the host has described."""
    kind = type(value)
    if kind is tuple:
        number, offset, shape, code = value
        return ndarray(shape, page.TYPES[code], objects[number] if number else lane_page, offset)
    if kind is messages.Ref:
        return objects[value.number]
    if kind is list:
        return [unpack(item, lane_page) for item in value]
    if kind is Packed:
        return value._replace(data=unpack(value.data, lane_page))
    return value
