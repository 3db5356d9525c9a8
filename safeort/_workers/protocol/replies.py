"""A worker's replies, written and read. Its memory may be corrupt, so the host checks everything.

A reply is JSON in which each value is a tree. A small tensor is in the lane's page. A large one is
either in the place that the request gave for it, or is listed so that the host can make room.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy import ndarray

from safeort import errors
from safeort._base import vendors
from safeort._base.faults import DeviceFault
from safeort._base.raw_errors import also
from safeort._model import values
from safeort._model.signature import ModelMetadata, Placement, Port, Signature
from safeort._model.values import Array, Packed
from safeort._workers.protocol import page
from safeort._workers.protocol.codec import GarbageError
from safeort._workers.protocol.messages import Done, Failed
from safeort.errors import SafeOrtError, UnsupportedError

# What malformed data makes json, numpy and unpacking raise.
MALFORMED = (ValueError, TypeError, LookupError, OverflowError, RecursionError, MemoryError)
FILLED = 0  # the tree of an output that is in its place
SCALARS = frozenset({str, int, float, bool, type(None)})
_decode = json.JSONDecoder().raw_decode


class Writer:
    """`keep` enters a value that only the runtime can read in the table, and describes it."""

    def __init__(
        self, memory: memoryview | None, keep: Callable[[object], list[object] | None]
    ) -> None:
        self._memory = memory
        self._keep = keep
        self._offset = page.REPLIES
        self.large: list[Array] = []
        self.views: list[Array] = []  # of the tensors in the page

    def finish(self, trees: list[object]) -> bytes:
        large = [(array.dtype.str, array.shape) for array in self.large]
        return json.dumps(["done", *Done(trees, large)]).encode()

    def tree(self, value: object) -> object:
        if isinstance(value, ndarray):
            return self._tensor(value)
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, str | int | float):
            return "plain", value
        if isinstance(value, Packed):
            return "packed", value.element_type, value.shape, self._tensor(values.bytes_of(value))
        if isinstance(value, list | tuple):
            if SCALARS.issuperset(map(type, value)):
                return "plain", value
            return "list", list(map(self.tree, value))
        if isinstance(value, dict):
            return "map", self.tree(list(value)), self.tree(list(value.values()))
        if isinstance(value, bytes | bytearray):
            return "bytes", self._tensor(np.frombuffer(value, np.uint8))
        if described := self._keep(value):
            return "resident", *described
        raise UnsupportedError(
            f"A {type(value).__name__} can't come back from a worker: only dense tensors, "
            "sequences and maps can. Use an in-process session for it."
        )

    def _tensor(self, array: Array) -> object:
        code = page.CODES.get(array.dtype)
        if code is None:
            return "text", array.shape, array.ravel().tolist()
        offset, size = self._offset, array.nbytes
        if self._memory is None or size > page.SMALL or offset + size > page.SIZE:
            self.large.append(array)
            return "large", len(self.large) - 1
        self._offset += page.padded(size)
        self.views.append(view := ndarray(array.shape, array.dtype, self._memory, offset))
        view[...] = array
        return "small", code, array.shape, offset


def failure(error: SafeOrtError) -> bytes:
    failed = Failed(type(error).__name__, str(error), error._raw, error._fault)
    return json.dumps(["failed", *failed]).encode()


def parse(data: bytes | bytearray) -> Done:
    """Raises the error that the reply holds, if any."""
    try:
        match json.loads(data):
            case ["done", list(trees), list(large)]:
                return Done(trees, [(page.TYPES[code].str, _shape(shape)) for code, shape in large])
            case ["failed", *fields]:
                error = _error(Failed(*fields))
            case _:
                raise ValueError("not a reply")
    except MALFORMED as cause:
        raise GarbageError(f"a malformed message ({type(cause).__name__})") from None
    try:
        raise error
    finally:
        del error


def parse_scalar(data: bytes) -> object:
    try:
        return _decode(data.decode())[0]
    except MALFORMED as cause:
        raise GarbageError(f"a malformed message ({type(cause).__name__})") from None


def _error(failed: Failed) -> SafeOrtError:
    name, message, raw, fault = failed
    if name not in errors.__all__ or name in ("FallbackWarning", "WorkerCrashedError"):
        raise ValueError("not an error")
    if type(message) is not str or len(raw) > 4 or any(type(each) is not str for each in raw):
        raise ValueError("not an error")
    error: SafeOrtError = also(getattr(errors, name), message, *raw)
    error._fault = next((known for known in get_args(DeviceFault) if known == fault), None)
    return error


class Reader:
    """Builds the caller's own values. `adopt` makes a handle for one that stays on its device."""

    def __init__(
        self, memory: memoryview | None, large: Sequence[Array], adopt: Callable[..., object]
    ) -> None:
        self._memory = b"" if memory is None else memory
        self._large = large
        self._adopt = adopt
        self._budget = page.AREA  # overlapping values could ask for any amount of memory
        self.views: list[Array] = []  # of the tensors in the page

    def read(self, trees: list[object], places: Sequence[object] | None) -> list[object]:
        """`places` has an item for each value that is expected: where it may have been put."""
        try:
            if places is None:
                return list(map(self._value, trees))
            return [
                place if tree == FILLED and place is not None else self._value(tree)
                for tree, place in zip(trees, places, strict=True)
            ]
        except MALFORMED as cause:
            raise GarbageError(f"a malformed value ({type(cause).__name__})") from None

    def _value(self, tree: Any) -> Any:
        match tree:
            case ["small", code, shape, int(offset)] if offset >= page.REPLIES:
                # numpy refuses any tensor that would reach outside its buffer.
                view: Array = ndarray(_shape(shape), page.TYPES[code], self._memory, offset)
                self._budget -= view.nbytes
                if self._budget < 0:
                    raise ValueError("more values than bytes")
                self.views.append(view)
                return view.copy()
            case ["large", int(index)]:
                return self._large[index]
            case ["plain", value]:
                return value
            case ["list", list(items)]:
                return list(map(self._value, items))
            case ["map", keys, items]:
                return dict(zip(self._value(keys), self._value(items), strict=True))
            case ["text", shape, list(items)] if all(type(item) is str for item in items):
                return np.array(items, object).reshape(_shape(shape))
            case ["bytes", ["small" | "large", *_] as data]:
                return self._value(data).tobytes()
            case ["packed", int(element_type), shape, ["small" | "large", *_] as data]:
                return values.from_bytes(self._value(data), element_type, _shape(shape))
            case ["resident", int(number), int(element_type), shape, str(device), int(address)]:
                return self._adopt(number, element_type, _shape(shape), device, address)
        raise ValueError("not a value")


def _shape(sizes: object) -> tuple[int, ...]:
    if type(sizes) is not list or len(sizes) > 64:
        raise ValueError("not a shape")
    for size in sizes:
        if type(size) is not int or size < 0:
            raise ValueError("not a shape")
    if math.prod(filter(None, sizes)) >= 1 << 56:
        raise ValueError("not a shape")
    return tuple(sizes)


class Loaded(NamedTuple):
    signature: Signature
    placement: Placement
    packages: dict[str, str]  # the versions that the worker imported
    guessing: bool  # the shapes of the model's outputs may be forecast


def loaded(signature: Signature, placement: Placement, guessing: bool) -> str:
    return json.dumps([signature, placement, vendors.imported_versions(), guessing])


def read_loaded(results: list[Any]) -> Loaded:
    """The reply to a load."""

    def port(fields: object) -> Port:
        match fields:
            case [str(name), str(kind), list(shape)] if all(
                size is None or isinstance(size, int | str) for size in shape
            ):
                return Port(name, kind, tuple(shape))
        raise GarbageError("a malformed signature")

    try:
        (text,) = results
        parts = json.loads(text)
    except MALFORMED:
        parts = None
    match parts:
        case [
            [list(inputs), list(outputs), list(overridable), dict(metadata)],
            [str(device), dict(providers), bool(stateful), bool(concurrent), dict() | None as left],
            dict(versions),
            bool(guessing),
        ] if metadata.keys() <= vars(ModelMetadata()).keys() and all(
            isinstance(options, dict) for options in providers.values()
        ):
            first, second, third = (tuple(map(port, p)) for p in (inputs, outputs, overridable))
            placement = Placement(device, providers, stateful, concurrent, left)
            return Loaded(Signature(first, second, third, metadata), placement, versions, guessing)
    raise GarbageError("a malformed signature")
