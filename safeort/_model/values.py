"""The values that go into a run and come out of it. Each kind says where its data lives."""

import ctypes
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol, final

import numpy as np

from safeort._base import vendors
from safeort._model.providers import OPAQUE_MEMORY
from safeort._model.signature import DTYPES, ELEMENT_NAMES, ELEMENT_NUMBERS, DType

Array = np.ndarray[Any, DType]

SMALL = 64 << 10  # outputs up to this size are copied, so that they keep no arena alive


@final
class Packed(NamedTuple):
    """A CPU tensor of a type that numpy lacks, such as bfloat16 or int4."""

    data: Array  # contiguous; only its bytes matter
    element_type: int
    shape: tuple[int, ...]


class Pointer(NamedTuple):
    """A tensor at an address that the caller vouches for."""

    device_type: str
    device_id: int
    element_type: int
    shape: tuple[int, ...]
    address: int


class OnDevice(NamedTuple):
    """A request to leave an output in a device's memory."""

    device_type: str
    device_id: int


Extent = tuple[object, int, int]  # whose memory it is, the first address and the one after the last


class DeviceTensor(Protocol):
    """A tensor on a device: one of onnxruntime's own OrtValues, or a `WorkerTensor`."""

    def device_name(self) -> str: ...
    def element_type(self) -> int: ...
    def data_type(self) -> str: ...
    def shape(self) -> list[int]: ...
    def data_ptr(self) -> int: ...
    def is_tensor(self) -> bool: ...
    def numpy(self) -> Array: ...
    def update_inplace(self, data: object) -> None: ...


class WorkerTensor(DeviceTensor):
    """A tensor on a device in another process."""

    # Its `data_ptr` is a made-up address from here up, where no process has real memory.
    FIRST_ADDRESS = 1 << 62
    extent: Extent


HostTensor = Array | Packed  # an array may lie in memory that workers share
Tensor = HostTensor | Pointer | DeviceTensor
# Sequences and maps are plain lists and dicts. None is an optional value that is absent.
Value = Tensor | list["Value"] | dict[str | int, float] | None
# Where an output is to go. With None, the runtime chooses.
Place = Tensor | OnDevice | None
Places = dict[str, Place]
Feed = Mapping[str, object]  # as a caller gives it
Inputs = dict[str, Value]  # once it has been checked


class Holder:
    """An object that stands for a value in a feed: safeort's OrtValue."""

    _safeort_content: Any


class Adapter:
    """The bytes of a LoRA adapter file. `native` is the runtime's copy, made on first use."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.native: object = None


def element_number(element_type: Any) -> int:
    """The ONNX number of a type that is given as one, or as a numpy type."""
    if isinstance(element_type, int) and element_type > 0 and element_type in ELEMENT_NAMES:
        return element_type
    dtype = np.dtype(object if np.dtype(element_type).kind in "US" else element_type)
    for name, candidate in DTYPES.items():
        if candidate == dtype.newbyteorder("="):
            return ELEMENT_NUMBERS[name]
    if dtype.name.replace("_", "") in ELEMENT_NUMBERS:  # the types of ml_dtypes
        return ELEMENT_NUMBERS[dtype.name.replace("_", "")]
    raise TypeError(f"ONNX has no element type for {dtype}")


def byte_size(element_type: int, shape: tuple[int, ...]) -> int:
    name = ELEMENT_NAMES[element_type]
    if name in DTYPES:
        return math.prod(shape) * DTYPES[name].itemsize
    bits = next(
        bits for bits in (16, 8, 6, 4, 3, 2, 1) if f"t{bits}" in name
    )  # bfloat16, int4, ...
    return (math.prod(shape) * bits + 7) // 8


def from_bytes(data: Array, element_type: int, shape: tuple[int, ...]) -> HostTensor:
    """A tensor over the contiguous array `data`, which must be large enough."""
    size = byte_size(element_type, shape)
    if data.nbytes < size or data.dtype.hasobject or ELEMENT_NAMES[element_type] == "string":
        raise ValueError(
            f"{data.dtype}{list(data.shape)} can't hold {ELEMENT_NAMES[element_type]}{list(shape)}"
        )
    dtype = DTYPES.get(ELEMENT_NAMES[element_type])
    if dtype is None:
        return Packed(data, element_type, shape)
    return data.reshape(-1).view(np.uint8)[:size].view(dtype).reshape(shape)


def bytes_of(tensor: HostTensor) -> Array:
    """A flat view of a contiguous tensor's bytes."""
    if isinstance(tensor, Packed):
        return bytes_of(tensor.data)[: byte_size(tensor.element_type, tensor.shape)]
    return tensor.reshape(-1).view(np.uint8)


def fill(places: Iterable[Any], results: Iterable[Any]) -> bool:
    """Copy each result that has a place to it, if all those pairs are arrays of one shape and type.

    Otherwise none is copied: a place may be the caller's only state, and the run may be refused.
    """
    targets, sources = [], []
    for place, result in zip(places, results, strict=True):
        if place is None or place is result:
            continue
        if type(place) is not np.ndarray or type(result) is not np.ndarray:
            return False
        if place.shape != result.shape or place.dtype != result.dtype:
            return False
        targets.append(place)
        sources.append(result)
    if targets:  # all in C, so that no interrupt comes between two of them
        list(map(np.ndarray.__setitem__, targets, itertools.repeat(...), sources))
    return True


def at_address(address: int, element_type: int, shape: tuple[int, ...]) -> HostTensor:
    """A view of CPU memory that somebody else owns."""
    size = byte_size(element_type, shape)
    memory: Any = (ctypes.c_ubyte * size).from_address(address) if size else bytearray()
    return from_bytes(np.frombuffer(memory, np.uint8), element_type, shape)


class _View:
    """A raw value's array keeps its native half alive, but not the array that it was made from."""

    def __init__(self, raw: DeviceTensor) -> None:
        self.owners = raw, raw.numpy()
        self.__array_interface__ = self.owners[1].__array_interface__


def content_of(raw: Any, *, keep_alive: bool = True) -> Any:
    """What a raw onnxruntime OrtValue holds; the value itself if only onnxruntime can read it."""
    if not raw.has_value():
        return None
    if not raw.is_tensor() or raw.device_name().lower() != "cpu":
        return raw
    element_type = raw.element_type()
    if ELEMENT_NAMES.get(element_type) in DTYPES:
        is_view = ELEMENT_NAMES[element_type] != "string"
        return np.asarray(_View(raw)) if keep_alive and is_view else raw.numpy()
    view = at_address(raw.data_ptr(), element_type, tuple(raw.shape()))
    return Packed(bytes_of(view).copy(), element_type, tuple(raw.shape()))


def extent(value: Any) -> Extent | None:
    """The memory that a tensor lies in. None for anything else, and for an empty tensor."""
    if isinstance(value, Packed):
        value = bytes_of(value)
    if isinstance(value, np.ndarray):
        start = end = value.__array_interface__["data"][0]
        for size, stride in zip(value.shape, value.strides, strict=True):
            start, end = start + min(0, (size - 1) * stride), end + max(0, (size - 1) * stride)
        return ("cpu", start, end + value.itemsize) if value.size else None
    if isinstance(value, WorkerTensor):
        return value.extent
    if vendors.is_raw(value, "OrtValue") and value.is_tensor():
        shape = tuple(value.shape())
        value = Pointer(value.device_name(), 0, value.element_type(), shape, value.data_ptr())
    if not isinstance(value, Pointer):
        return None
    size = 1 if value.device_type in OPAQUE_MEMORY else byte_size(value.element_type, value.shape)
    return value.device_type, value.address, value.address + size


def overlap(inputs: Iterable[object], places: Iterable[object]) -> bool:
    """Whether a run writes to any of its own inputs."""
    written = list(filter(None, map(extent, places)))
    return any(
        memory == other and start < other_end and other_start < end
        for memory, start, end in filter(None, map(extent, inputs))
        for other, other_start, other_end in written
    )
