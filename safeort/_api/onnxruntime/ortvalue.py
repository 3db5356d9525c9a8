"""OrtValue: onnxruntime's shape, over memory that it owns."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from safeort import _runtimes
from safeort._api.onnxruntime import allocation
from safeort._base import arguments, vendors
from safeort._base.raw_errors import also
from safeort._model import values
from safeort._model.signature import ELEMENT_NAMES
from safeort._model.values import Array, DeviceTensor, Holder, Packed, Value, WorkerTensor
from safeort._runtimes.locality import is_on_a_device
from safeort.errors import InvalidInputError, UnsupportedError

# The content of each value whose address has been asked for. What is bound by such an address can
# then be copied, if the session turns out to run somewhere else.
_by_address: dict[int, weakref.ref[Array | DeviceTensor]] = {}


class OrtValue(Holder):
    """A tensor, sequence or map. It keeps alive whatever memory it points into.

    A CPU value needs no runtime, so it works on every device and in both modes. A value on a
    device is made where the newest session on that device runs. If that is a worker, the value
    stays there between runs, and raises StaleHandleError once that worker has ended.
    """

    def __init__(self, ortvalue: Any, numpy_obj: object = None) -> None:
        if vendors.is_raw(ortvalue, "OrtValue") and not hasattr(ortvalue, "_ortvalue"):
            ortvalue = _raw_class()(ortvalue, numpy_obj)  # the native object, as raw code passes it
        if not vendors.is_raw(ortvalue, "OrtValue"):
            raise ValueError("Make an OrtValue with OrtValue.ortvalue_from_numpy(array).")
        self._safeort_content = values.content_of(ortvalue)

    @classmethod
    def _safeort_of(cls, content: Value) -> Self:
        value = cls.__new__(cls)
        value._safeort_content = content
        return value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """Make a tensor from an array.

        On the CPU it shares the array's memory, if that is contiguous and in native byte order.
        """
        array = _plain(numpy_obj)
        if allocation.on_the_cpu(device_type):
            return cls._safeort_of(array if device_type.lower() == "cpu" else array.copy())
        where = device_type, device_id, vendor_id
        if value := allocation.in_a_worker(array.shape, values.element_number(array.dtype), *where):
            value.update_inplace(array)
            return cls._safeort_of(value)
        return cls(allocation.here(_raw_class().ortvalue_from_numpy, array, *where))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """Read `data`'s bytes as another type, such as bfloat16."""
        array, number = _plain(data), values.element_number(onnx_element_type)
        try:
            return cls._safeort_of(values.from_bytes(array, number, array.shape))
        except ValueError as error:
            raise also(InvalidInputError, f"An array of {error}.", "RuntimeError") from None

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: object,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: Any = None,
    ) -> Self:
        """Make a tensor to be filled later. `element_type` is a numpy type or ONNX's number."""
        sizes = checked_shape(shape)
        number = values.element_number(element_type)
        if vendors.is_raw(memory_info, "OrtMemoryInfo"):
            raw = _raw_class().ortvalue_from_shape_and_type(sizes, number, memory_info=memory_info)
            return cls(raw)
        if memory_info is not None:  # from get_input_memory_infos() or its like
            device_type, device_id = memory_info.name.lower(), memory_info.device_id
        if not allocation.on_the_cpu(device_type):
            where = device_type, device_id, vendor_id
            if value := allocation.in_a_worker(sizes, number, *where):
                return cls._safeort_of(value)
            return cls(
                allocation.here(_raw_class().ortvalue_from_shape_and_type, sizes, number, *where)
            )
        if ELEMENT_NAMES[number] == "string":
            return cls._safeort_of(np.full(sizes, "", object))
        memory = allocation.zeros(values.byte_size(number, sizes))
        return cls._safeort_of(values.from_bytes(memory, number, sizes))

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: object) -> Self:
        """Wrap one of onnxruntime's SparseTensors, and keep it alive."""
        raw = _raw_class().ort_value_from_sparse_tensor(sparse_tensor)
        raw._safeort_source = sparse_tensor
        return cls(raw)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Make a tensor that shares the memory of another library's, such as PyTorch's."""
        if hasattr(data, "__dlpack_device__") and data.__dlpack_device__()[0] == 1:  # the CPU
            return cls._safeort_of(_plain(np.from_dlpack(data)))
        if not hasattr(_raw_class(), "from_dlpack"):
            raise UnsupportedError("This onnxruntime takes DLPack from the CPU only. Upgrade it.")
        return cls(_raw_class().from_dlpack(data))

    def _safeort_raw(self) -> DeviceTensor | None:
        """The raw value that this one wraps, or what stands for one in a worker."""
        content = self._safeort_content
        if isinstance(content, np.ndarray):
            return None
        wraps = isinstance(content, WorkerTensor) or vendors.is_raw(content, "OrtValue")
        return content if wraps else None

    def _safeort_tensor(self, method: str) -> Array | Packed:
        content = self._safeort_content
        if not isinstance(content, np.ndarray | Packed):
            message = f"{method}() needs a tensor, and this OrtValue holds {self.data_type()}."
            raise also(InvalidInputError, message, "RuntimeError")
        return content

    def numpy(self) -> Any:
        """The content. For a CPU tensor that is a view, which keeps the memory alive."""
        if raw := self._safeort_raw():
            return allocation.read(raw)
        if isinstance(self._safeort_content, Packed):
            message = f"numpy has no type for {self.data_type()}. Cast it in the model."
            raise also(UnsupportedError, message, "RuntimeError")
        return self._safeort_content

    def update_inplace(self, data: object) -> None:
        """Copy in an array or OrtValue that has the same type and number of elements."""
        source = data._safeort_content if isinstance(data, Holder) else data
        if raw := self._safeort_raw():
            if _is_on_another_device(source, raw):
                source = allocation.read(source)
            elif isinstance(source, Packed) and not isinstance(raw, WorkerTensor):
                source = _as_raw(data)
            elif isinstance(source, np.ndarray | np.generic) or not isinstance(data, Holder):
                source = _plain(source)
            allocation.touch(raw, raw.update_inplace, source)
            return
        target = self._safeort_tensor("update_inplace")
        if not isinstance(source, Packed):
            away = isinstance(source, WorkerTensor) or vendors.is_raw(source, "OrtValue")
            source = _plain(allocation.read(source) if away else source)
        if (
            isinstance(target, Packed)
            and values.bytes_of(source).size == self.tensor_size_in_bytes()
        ):
            values.bytes_of(target)[:] = values.bytes_of(source)
        elif (
            isinstance(target, np.ndarray)
            and isinstance(source, np.ndarray)
            and _kind(source) == _kind(target)
        ):
            target[...] = source.reshape(target.shape)
        else:
            message = f"update_inplace() needs {_kind(target)}; got {_kind(source)}."
            raise also(InvalidInputError, message, "RuntimeError")

    def data_ptr(self) -> int:
        """The address of the tensor's first element. It is valid while this value lives."""
        content: Array | DeviceTensor | None
        if content := self._safeort_raw():
            address = int(content.data_ptr())
        else:
            tensor = self._safeort_tensor("data_ptr")
            content = tensor.data if isinstance(tensor, Packed) else tensor
            address = int(content.ctypes.data)
        _by_address[address] = weakref.ref(content, functools.partial(_by_address.pop, address))
        return address

    def device_name(self) -> str:
        """Where the value is, such as "cpu" or "cuda"."""
        return str(raw.device_name()) if (raw := self._safeort_raw()) else "cpu"

    def shape(self) -> list[int]:
        """The size of each of the tensor's dimensions."""
        raw = self._safeort_raw()
        return list(raw.shape() if raw else self._safeort_tensor("shape").shape)

    def element_type(self) -> int:
        """ONNX's number for the type of the tensor's elements."""
        raw = self._safeort_raw()
        return int(raw.element_type()) if raw else _number(self._safeort_tensor("element_type"))

    def data_type(self) -> str:
        """The value's type as ONNX writes it, such as "tensor(float)"."""
        return (
            str(raw.data_type()) if (raw := self._safeort_raw()) else _type(self._safeort_content)
        )

    def tensor_size_in_bytes(self) -> int:
        """How much memory the tensor's elements take."""
        return values.byte_size(self.element_type(), tuple(self.shape()))

    def has_value(self) -> bool:
        """False for an optional output that the model left empty."""
        return self._safeort_content is not None

    def is_tensor(self) -> bool:
        """Whether the value is a dense tensor."""
        return self.data_type().startswith("tensor(")

    def is_sparse_tensor(self) -> bool:
        """Whether the value is a sparse tensor."""
        return self.data_type().startswith("sparse_tensor(")

    def is_tensor_sequence(self) -> bool:
        """Whether the value is a sequence of tensors."""
        return self.data_type().startswith("seq(tensor(")

    def as_sparse_tensor(self) -> Any:
        """The value as onnxruntime's SparseTensor. Raises InvalidInputError if it is not sparse."""
        if not self.is_sparse_tensor():
            raise also(InvalidInputError, "This OrtValue is not sparse.", "RuntimeError")
        sparse = self._safeort_content.as_sparse_tensor()
        sparse._safeort_source = self
        return sparse

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **keywords: object) -> Any:
        if self._safeort_raw():
            return self._safeort_content.__dlpack__(stream=keywords.get("stream"))
        return self.numpy().__dlpack__(**keywords)

    def __dlpack_device__(self) -> Any:
        return (self._safeort_content if self._safeort_raw() else self.numpy()).__dlpack_device__()

    def __repr__(self) -> str:
        shape = self.shape() if self.is_tensor() else ""
        return f"<safeort.OrtValue {self.data_type()}{shape} on {self.device_name()}>"

    # What onnxruntime's own code reads from a value, for when it is handed one of ours.

    _session = None

    @property
    def _is_webgpu_buffer(self) -> bool:
        return bool(getattr(self._safeort_content, "_is_webgpu_buffer", False))

    @property
    def _ortvalue(self) -> object:
        return _as_raw(self)._ortvalue

    def _get_c_value(self) -> object:
        return self._ortvalue


def known_by(address: int) -> OrtValue | None:
    """The value whose `data_ptr` that was, if it is still alive."""
    reference = _by_address.get(address)
    content = reference() if reference else None
    return None if content is None else OrtValue._safeort_of(content)


def _is_on_another_device(source: Any, target: DeviceTensor) -> bool:
    if isinstance(source, WorkerTensor):
        return not isinstance(target, WorkerTensor)
    return is_on_a_device(source) and source.device_name() != target.device_name()


def _as_raw(value: Any) -> Any:
    _runtimes.require("onnxruntime")
    from safeort._runtimes.onnxruntime.native_options import native_value

    content = value._safeort_content
    # onnxruntime checks whose a value is only if the value is of its own class.
    if isinstance(content, WorkerTensor) or getattr(content, "_session", None) is not None:
        message = "This value belongs to a safeort session. Give a raw session its numpy() instead."
        raise also(UnsupportedError, message, "ValueError")
    if "_safeort_view" not in vars(value) or isinstance(content, Packed):  # which may be a copy
        value._safeort_view = native_value(content)
    return value._safeort_view


def _raw_class() -> Any:
    _runtimes.require("onnxruntime")
    return vendors.onnxruntime_wrappers().OrtValue


def checked_shape(shape: object) -> tuple[int, ...]:
    sizes = shape if hasattr(shape, "__iter__") else [shape]
    return tuple(arguments.integer("A dimension", size, 0, 2**63 - 1) for size in sizes)


def _plain(array: object) -> Array:
    if not isinstance(array, np.ndarray | np.generic):
        raise TypeError(f"Expected a numpy array, not {type(array).__name__}")
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.asarray(array, dtype, order="C").view()  # so that reshaping `array` has no effect


def _number(tensor: Array | Packed) -> int:
    return (
        tensor.element_type if isinstance(tensor, Packed) else values.element_number(tensor.dtype)
    )


def _kind(tensor: Array | Packed) -> str:
    return f"{math.prod(tensor.shape)} elements of {ELEMENT_NAMES[_number(tensor)]}"


def _type(content: Value) -> str:
    if isinstance(content, np.ndarray | Packed):
        return f"tensor({ELEMENT_NAMES[_number(content)]})"
    if isinstance(content, list):
        return f"seq({_type(content[0]) if content else 'tensor(undefined)'})"
    if isinstance(content, dict):
        key = "string" if isinstance(next(iter(content), 0), str) else "int64"
        return f"map({key},tensor(float))"
    return "no value"
