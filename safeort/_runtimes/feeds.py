"""Checking a feed against a model's inputs, in the same way for every backend."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy import ndarray

from safeort._base import vendors
from safeort._base.arguments import listing, suggest
from safeort._base.raw_errors import also
from safeort._model import values
from safeort._model.signature import DTYPES, ELEMENT_NAMES, DType, Port, Signature, element_of
from safeort._model.values import (
    Array,
    Feed,
    Holder,
    Packed,
    Pointer,
    Value,
    WorkerTensor,
)
from safeort.errors import InvalidInputError

# Programs match on onnxruntime's messages, so each of ours ends with the one that it stands for.
_RAW = "\n[ONNXRuntimeError] : 2 : INVALID_ARGUMENT : "
_FIX = " Please fix either the inputs/outputs or the model."
_NO_TENSOR = "\nCould not create tensor from given input list"
_PARSED = {"f": "OUS", "i": "US", "u": "US"}  # the kinds of item that each kind is parsed from


class Feeds:
    def __init__(self, signature: Signature) -> None:
        self._ports = {port.name: port for port in signature.inputs + signature.overridable}
        self._required = [p.name for p in signature.inputs if not p.type.startswith("optional")]
        self.output_names = [port.name for port in signature.outputs]
        self._exactly, self._outputs = set(self._required), set(self.output_names)
        self._count = len(signature.inputs)
        self.dtypes = {
            port.name: DTYPES[element]
            for port in signature.inputs
            if (element := element_of(port.type)) in DTYPES and element not in (None, "string")
        }

    def check(self, feed: Feed) -> dict[str, Any]:
        """`feed` itself if it is already right, else a copy that is. Shapes are not checked."""
        if type(feed) is dict and len(feed) == self._count:
            dtypes = self.dtypes
            for name, value in feed.items():
                if type(value) is not ndarray or dtypes.get(name) is not value.dtype:
                    break
            else:
                return feed
        if type(feed) is not dict or feed.keys() != self._exactly:
            feed = self._without_unknown_nones(feed)
            self._check_input_names(feed)
        return {name: self._converted(name, value) for name, value in feed.items()}

    def _without_unknown_nones(self, feed: Feed) -> Feed:
        """onnxruntime drops a None before it looks at the name."""
        if not hasattr(feed, "items"):
            raise also(
                InvalidInputError,
                f"input_feed must be a dict of arrays by input name ({listing(self._required)}); "
                f"got {type(feed).__name__}.",
                "TypeError",
            )
        return {
            name: value
            for name, value in feed.items()
            if value is not None or name in self._ports or not isinstance(name, str)
        }

    def _converted(self, name: str, value: object) -> object:
        content = value._safeort_content if isinstance(value, Holder) else value
        if type(content) is ndarray and self.dtypes.get(name) is content.dtype:
            return content
        return _convert(name, self._ports[name].type, value)

    def check_one(self, name: str, value: object) -> None:
        try:
            if type(name) is str and name in self._ports:
                self._converted(name, value)
                return
            self._check_input_names({name: value, **dict.fromkeys(self._required)})
            _convert(name, self._ports[name].type, value)
        except InvalidInputError as error:  # which onnxruntime's binding raises as a RuntimeError
            raise also(InvalidInputError, str(error), *{*error._raw, "RuntimeError"}) from None

    def check_output_names(self, names: object) -> list[str]:
        if names is None:
            return self.output_names
        if type(names) is not list and (
            isinstance(names, str | bytes) or not isinstance(names, Iterable)
        ):
            message = f"output_names must be a list of names, or None for all; got {names!r}."
            raise also(InvalidInputError, message, "TypeError")
        names = list(names)
        for name in names:
            if not isinstance(name, str) or name not in self._outputs:
                raise also(
                    InvalidInputError,
                    f"Invalid output name {name!r}: the model's outputs are "
                    f"{listing(self.output_names)}.{suggest(name, self.output_names)}"
                    f"{_RAW}Invalid output name:{name}",
                    "InvalidArgument" if isinstance(name, str) else "TypeError",
                )
        return names or self.output_names

    def check_shapes(self, feed: Feed) -> None:
        """For explaining a failed run: the runtimes check shapes faster than Python can."""
        for name, value in feed.items():
            port = self._ports[name]
            if isinstance(value, ndarray | Packed | Pointer) and port.shape:
                check_shape(port, value.shape)

    def _check_input_names(self, feed: Feed) -> None:
        missing = [name for name in self._required if name not in feed]
        unknown = [name for name in feed if name not in self._ports][:5]
        problems = [
            f"Invalid input name {name!r}: the model's inputs are {listing(self._ports)}."
            + (suggest(name, missing) or suggest(name, self._ports))
            for name in unknown
        ]
        if missing:
            absent = f"Required inputs ({missing}) are missing from input feed ({list(feed)})."
            raise also(InvalidInputError, " ".join([*problems, absent]), "ValueError")
        if unknown:
            theirs = "".join(f"{_RAW}Invalid input name: {name}" for name in unknown)
            raise also(InvalidInputError, " ".join(problems) + theirs, "InvalidArgument")


def check_shape(port: Port, shape: Sequence[int]) -> None:
    if problem := shape_problem(port, shape):
        raise also(InvalidInputError, _RAW.join(problem) + _FIX, "InvalidArgument") from None


def shape_problem(port: Port, shape: Sequence[int]) -> tuple[str, str] | None:
    """What is wrong, in our words and in onnxruntime's."""
    if len(shape) != len(port.shape):
        problem = f"Invalid rank for input {port.name!r}: expected rank {len(port.shape)}"
        got = f"rank {len(shape)} with shape {list(shape)}"
        expected = f" with shape {list(port.shape)}"
        theirs = f"Invalid rank for input: {port.name}"
        theirs += f" Got: {len(shape)} Expected: {len(port.shape)}"
    elif indices := "".join(
        f" index: {index} Got: {n} Expected: {d}\n"
        for index, (d, n) in enumerate(zip(port.shape, shape, strict=True))
        if isinstance(d, int) and d != n
    ):
        theirs = f"Got invalid dimensions for input: {port.name} for the following indices\n"
        theirs += indices
        problem = f"Got invalid dimensions for input {port.name!r}: expected shape"
        got, expected = str(list(shape)), f" {list(port.shape)}"
    else:
        return None
    return f"{problem}{expected}, got {got}.", theirs


def _convert(name: str, type_name: str, value: object) -> object:
    if isinstance(value, Holder):
        value = value._safeort_content
    elif not isinstance(value, ndarray | list) and vendors.is_raw(value, "OrtValue"):
        value = values.content_of(value)
    native = isinstance(value, WorkerTensor) or type(value).__module__.startswith("onnxruntime.")
    if native or type_name.startswith("sparse"):
        return value  # on a device, or sparse: for onnxruntime to check
    if type_name.startswith("optional("):
        return None if value is None else _convert(name, type_name[9:-1], value)
    if element := element_of(type_name):
        return _tensor(name, element, value)
    if type_name.startswith("seq("):
        if not isinstance(value, list | tuple):
            raise _refuse(name, type_name, type(value).__name__, "Pass a list.")
        return [_convert(name, type_name[4:-1], item) for item in value]
    if type_name.startswith("map("):
        # onnxruntime takes a map inside a list too.
        if isinstance(value, list):
            return [_convert(name, type_name, item) for item in value]
        if not isinstance(value, Mapping):
            raise _refuse(name, type_name, type(value).__name__, "Pass a dict.")
        return {_plain(key): _plain(item) for key, item in value.items()}
    return value


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic | ndarray) and not value.ndim else value


def _tensor(name: str, element: str, value: object) -> Value:
    dtype = DTYPES.get(element)
    expected = f"tensor({element})" if dtype is None else f"tensor({element}), numpy's {dtype}"
    if isinstance(value, Packed | Pointer):
        if (given := ELEMENT_NAMES[value.element_type]) != element:
            raise _refuse(name, expected, f"tensor({given})", _mismatch(given, element))
        return value
    if dtype is None:
        remedy = "Wrap it with OrtValue.ortvalue_from_numpy_with_onnx_type."
        raise _refuse(name, expected, type(value).__name__, remedy, "RuntimeError")
    if value is None:
        raise _refuse(name, expected, "None", raw="Fail")
    typed = hasattr(value, "dtype")  # lists and Python's numbers have no type of their own to keep
    try:
        array = np.asarray(value, object if element == "string" and not typed else None)
    except (ValueError, TypeError, RuntimeError) as error:
        got = f"a {type(value).__name__} that makes no array ({error})"
        raise _refuse(name, expected, got, _NO_TENSOR, "RuntimeError") from None
    if element == "string" and array.dtype.kind in "OUSTV":
        return _strings(name, array)
    if not typed:
        if isinstance(value, list) and array.dtype.kind in _PARSED.get(dtype.kind, ""):
            # As in onnxruntime: numerals from a text file, Decimals, and None for a missing float.
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                return np.array(value, dtype)
        if dtype.kind in "iu" and array.dtype.kind == "f" and (abs(array) >= 2**53).any():
            array = np.array(value, object)  # numpy's floats have rounded the large integers
        return _cast_exactly(name, expected, array, dtype)
    if array.dtype.kind == dtype.kind and array.dtype.itemsize == dtype.itemsize:
        # In native byte order, and as the very dtype: numpy has two int64s, and OpenVINO takes one.
        return array.astype(dtype, copy=False).view(dtype)
    target = "str" if element == "string" else f"np.{dtype}"
    remedy = f"Convert it with .astype({target})."
    given = "string" if array.dtype.kind in "OUSV" else array.dtype.name
    given = {"float32": "float", "float64": "double"}.get(given, given)
    if given not in DTYPES or given.startswith("complex"):
        remedy += f"\nNumpy_type {array.dtype.num} can't be converted to MLDataType."
        raise _refuse(name, expected, str(array.dtype), remedy, "RuntimeError")
    raise _refuse(name, expected, str(array.dtype), remedy + _mismatch(given, element))


def _mismatch(given: str, element: str) -> str:
    types = f"Actual: (tensor({given})) , expected: (tensor({element}))"
    return f"{_RAW}Unexpected input data type. {types}"


def _cast_exactly(name: str, expected: str, array: Array, dtype: DType) -> Array:
    numbers = array.dtype.kind in "biuf" + dtype.kind.replace("O", "") or (
        array.dtype.hasobject and all(isinstance(item, Real) for item in array.flat)
    )
    if not numbers or dtype.hasobject:
        raise _refuse(name, expected, f"values of type {array.dtype}", _NO_TENSOR, "RuntimeError")
    try:
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
    except (OverflowError, ValueError) as error:
        raise _refuse(name, expected, f"a value that it can't hold ({error})") from None
    if dtype.kind in "biu" and (changed := array[cast != array]).size:
        got = f"the value {changed.flat[0]}, which that type can't hold"
        raise _refuse(name, expected, got, "Round or convert the values yourself.")
    return cast


def _strings(name: str, array: Array) -> Array:
    # onnxruntime reads past the end of fixed-width items, and turns b"a" into "b'a'".
    if array.dtype.names is not None:
        array = array.view(f"V{array.itemsize}")
    items = array.ravel().tolist()
    if array.dtype.kind in "US":  # as in onnxruntime, such an item ends at its first NUL
        items = [item.partition(b"\0" if isinstance(item, bytes) else "\0")[0] for item in items]
    try:
        if any(isinstance(item, list | tuple | ndarray) for item in items):
            raise ValueError("its rows differ in length")
        items = [item.decode() if isinstance(item, bytes) else str(item) for item in items]
        "".join(items).encode()
    except ValueError as error:
        if array.dtype.kind in "SV":  # which is how onnxruntime takes bytes that aren't text
            return array.astype(f"S{array.itemsize + 1}") if array.dtype.kind == "S" else array
        raise _refuse(name, "UTF-8 text", f"something else ({error})") from None
    return np.array(items, object).reshape(array.shape)


def _refuse(
    name: str, expected: str, got: str, remedy: str = "", raw: str = "InvalidArgument"
) -> InvalidInputError:
    message = f"Unexpected input data type for {name!r}: expected {expected}; got {got}. {remedy}"
    return also(InvalidInputError, message.strip(), raw)
