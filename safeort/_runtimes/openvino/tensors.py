"""Between `openvino.Tensor` and the values that cross a backend: arrays, and Packed."""

from __future__ import annotations

from typing import Any

import numpy as np

from safeort._base import vendors
from safeort._base.raw_errors import also
from safeort._model import values
from safeort._model.signature import DTYPES, ELEMENT_NAMES, ELEMENT_NUMBERS
from safeort._model.values import (
    Array,
    HostTensor,
    Packed,
)
from safeort._runtimes.openvino import properties
from safeort._runtimes.openvino.native_types import (
    Tensor,
)
from safeort.errors import UnsupportedError

# OpenVINO's element types, by ONNX's names.
TYPE_NAMES = (
    {"f32": "float", "f64": "double", "f16": "float16", "bf16": "bfloat16", "boolean": "bool"}
    | {"f8e4m3": "float8e4m3fn", "f8e5m2": "float8e5m2", "f8e8m0": "float8e8m0"}
    | {"f4e2m1": "float4e2m1", "nf4": "normalfloat4", "string": "string"}
    | {f"i{bits}": f"int{bits}" for bits in (4, 8, 16, 32, 64)}
    | {f"u{bits}": f"uint{bits}" for bits in (1, 2, 3, 4, 6, 8, 16, 32, 64)}
)
_OPENVINO_NAMES = {onnx: name for name, onnx in TYPE_NAMES.items()}
STRINGS = "OSV"  # the kinds of array that hold them


def as_text(strings: Array, errors: str = "surrogateescape") -> Array:
    """An array of `str` objects. By default, `as_bytes` gives back even what is not UTF-8."""
    items = [
        item.decode(errors=errors) if isinstance(item, bytes) else str(item)
        for item in strings.ravel().tolist()
    ]
    return np.array(items, object).reshape(strings.shape)


def as_bytes(strings: Array) -> Array:
    items = [
        item if isinstance(item, bytes) else item.encode(errors="surrogateescape")
        for item in strings.ravel().tolist()
    ]
    return np.array(items, "S").reshape(strings.shape)


def decoded(strings: Array) -> Array:
    """As OpenVINO decodes them, with a replacement character for what is not UTF-8."""
    return as_text(as_bytes(strings), "replace")


def element_of(tensor_or_port: Any) -> str:
    """ONNX's name for its element type."""
    name = tensor_or_port.get_element_type().get_type_name()
    if name not in TYPE_NAMES:
        message = f"safeort can't carry tensors of type {name}. Convert it inside the model."
        raise also(UnsupportedError, message, "RuntimeError")
    return TYPE_NAMES[name]


def view(tensor: Tensor, element: str) -> Any:
    """The tensor's own memory, unless it holds strings."""
    if element == "string":
        return as_text(tensor.bytes_data).reshape(tuple(tensor.shape))
    if element in DTYPES:
        return tensor.data
    return Packed(tensor.data, ELEMENT_NUMBERS[element], tuple(tensor.shape))


def read(tensor: Tensor, element: str | None = None) -> HostTensor:
    """A copy."""
    value = view(tensor, element or element_of(tensor))
    return value._replace(data=value.data.copy()) if type(value) is Packed else value.copy()


def write(tensor: Tensor, value: HostTensor) -> None:
    """Give `tensor` the shape and content of `value`, which is of its type."""
    if tuple(tensor.shape) != tuple(value.shape):
        tensor.shape = list(value.shape)
    if type(value) is Packed:
        values.bytes_of(tensor.data)[:] = values.bytes_of(value)
    elif value.dtype.kind in STRINGS:
        tensor.bytes_data = as_bytes(value)
    else:
        tensor.data[...] = value


def around(value: HostTensor) -> Any:
    """A tensor over the memory of `value`, or a copy where OpenVINO can't use that."""
    if type(value) is Packed or value.dtype.hasobject or not (value.size and value.flags.carray):
        return copy_of(value)
    return vendors.openvino().Tensor(value, shared_memory=True)


def copy_of(value: HostTensor) -> Tensor:
    """A tensor that owns its memory, so it can grow."""
    if type(value) is Packed:
        element = ELEMENT_NAMES[value.element_type]
    elif value.dtype.kind in STRINGS:
        element = "string"
    else:
        element = ELEMENT_NAMES[values.element_number(value.dtype)]
    kind = properties.element_type(_OPENVINO_NAMES[element])
    tensor: Tensor = vendors.openvino().Tensor(kind, list(value.shape))
    write(tensor, value)
    return tensor
