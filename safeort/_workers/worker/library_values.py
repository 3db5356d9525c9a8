"""A library's values, in the worker: which cross as copies, and which stay behind a proxy."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import inspect
import sys
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from safeort._workers.protocol import copies, messages, page, replies
from safeort._workers.worker import table
from safeort.errors import StaleHandleError

Name = tuple[str, ...]  # a module's name, and the attributes that lead from it to a value
_DEEPEST = 40  # a container that lies deeper than this, or within itself, stays behind a proxy
_MOST_NAMES = 512  # more than any model has inputs


class Held:
    """An object, and those that it was made from. Native code may point into them."""

    __slots__ = ("arrays", "name", "sources", "value")

    def __init__(self, value: object, sources: tuple[Held, ...] = (), name: Name = ()) -> None:
        self.value, self.sources, self.name = value, sources, name
        self.arrays: dict[tuple[str, ...], list[Held]] = {}  # that it was last called with

    def keep_arrays(self, arguments: tuple[object, ...], sources: list[Held]) -> None:
        """A setter may keep only an array's address, and count on its caller to keep the array.

        A method keeps the latest arrays for each name, as `set_input(name, array)` needs. A
        module's function never goes, so it keeps only its last call's.
        """
        if arrays := [each for each in sources if type(each.value) is np.ndarray]:
            names = () if self.name else tuple(each for each in arguments if type(each) is str)
            self.arrays.pop(names, None)
            self.arrays[names] = arrays
            for oldest in list(self.arrays)[:-_MOST_NAMES]:
                self.arrays.pop(oldest, None)

    def __del__(self) -> None:
        del self.value  # before the rest


class HostFunction:
    number: int


# Modules, classes, functions and enums' members, which any worker can find again by name.
_named: dict[Name, Held] = {}


def _look_up(name: Name) -> Held:
    if name not in _named:
        value = functools.reduce(getattr, name[1:], importlib.import_module(name[0]))
        _named.setdefault(name, Held(value, (), name))
    return _named[name]


def _name_of(value: Any, route: Name) -> Name:
    """Empty for an ordinary object. `route` is how it was reached, if that was from a name."""
    is_member = isinstance(value, enum.Enum) or hasattr(type(value), "__entries")  # pybind11's
    own: Name = ()
    with contextlib.suppress(AttributeError, TypeError):
        if is_member:
            own = (type(value).__module__, *type(value).__qualname__.split("."), value.name)
        elif isinstance(value, ModuleType):
            own = (value.__name__,)
        elif isinstance(value, type) or inspect.isroutine(value):
            own = (value.__module__, *value.__qualname__.split("."))
        else:
            return ()
    for name in own if own and own[0] in sys.modules else (), route:
        with contextlib.suppress(Exception):
            if name and type(found := _look_up(name).value) is type(value) and found == value:
                return name
    return ()


def is_fixed_member(owner: object, name: str, value: object) -> bool:
    """Whether it is a method, or a module's function or class, which the host may remember."""
    if not (isinstance(value, type) or inspect.isroutine(value)):
        return False
    belongs = isinstance(owner, type | ModuleType) or getattr(value, "__self__", None) is owner
    return belongs and getattr(value, "__name__", None) == name


def find(kind: str, key: Any, lane_page: memoryview | None) -> Held:
    """The value that the host has referred to."""
    if kind == "array":  # a copy, because the library may keep it
        return Held(table.unpack(key, lane_page).copy())
    held: Held | None = _look_up(key) if kind == "name" else table.objects.get(key)
    if held is None:
        raise StaleHandleError("This object came from a call that was interrupted, and has gone.")
    return held


_special_methods: dict[type, str] = {}


def _describe_type(value: Any) -> str:
    """Its type's name and special methods, with spaces between."""
    cls = type(value)
    if cls not in _special_methods:
        members = {k: v for base in cls.__mro__[-2::-1] for k, v in vars(base).items()}
        names = {name for name in messages.SPECIAL_METHODS if members.get(name) is not None}
        if hasattr(cls, "__array_interface__"):
            names.add("__array__")
        with contextlib.suppress(Exception), memoryview(value):
            names |= {"__array__", "__bytes__"}
        if "__hash__" in members:
            names.add("__hash__")  # even if it is None, so that hashing raises
        _special_methods[cls] = " ".join(sorted(names))
    return _special_methods[cls]


def _describe_dtype(dtype: np.dtype[Any]) -> object:
    """None unless numpy alone can make it again."""
    description = dtype_to_descr(dtype) if dtype.isbuiltin != 2 else None
    return description if description and descr_to_dtype(description) == dtype else None


class Writer(replies.Writer):
    """Enters in the table whatever can't be copied."""

    def __init__(self, lane_page: memoryview | None) -> None:
        super().__init__(lane_page, lambda _: None)
        self.sources: list[Held] = []  # the call's arguments
        self.made: list[int] = []
        self.functions: list[HostFunction] = []
        self._within: list[int] = []

    def attribute(self, value: object, name: str) -> object:
        owner = self.sources[0].name
        return self.tree(value, (*owner, name) if owner else ())

    def tree(self, value: Any, route: Name = ()) -> Any:
        cls = type(value)
        if cls in replies.SCALARS and (cls is not int or value.bit_length() < 1000):
            return value
        if cls is list and _is_plain(value):
            return "plain", value
        if cls is np.ndarray and value.dtype in page.CODES:
            return self._tensor(value)
        if cls in (bytes, bytearray):
            return cls.__name__, self._tensor(np.frombuffer(value, np.uint8))
        if isinstance(value, HostFunction):
            self.functions.append(value)
            return "function", value.number
        if id(value) not in self._within and len(self._within) < _DEEPEST:
            self._within.append(id(value))
            kind, parts = _take_apart(value)
            trees = list(map(self.tree, parts))
            self._within.pop()
            if kind:
                return "copy", kind, trees
        description = str(cls.__module__), cls.__name__, _describe_type(value)
        if name := _name_of(value, route):
            return "named", name, *description
        self.made.append(number := table.enter(Held(value, tuple(self.sources))))
        return "object", number, id(value), *description


def _is_plain(items: list[object]) -> bool:
    kinds = set(map(type, items))
    huge = int in kinds and any(type(n) is int and n.bit_length() >= 1000 for n in items)
    return kinds <= replies.SCALARS and not huge


def _take_apart(value: Any) -> tuple[str, Any]:
    """The kind and the parts of a value that crosses as a copy. Any other has no kind."""
    cls = type(value)
    if cls in copies.SIMPLE:
        return cls.__name__, copies.SIMPLE[cls][0](value)
    if isinstance(value, np.generic) and _describe_dtype(value.dtype):
        return "scalar", [np.asarray(value)]
    if isinstance(value, np.dtype) and (description := _describe_dtype(value)):
        return "dtype", [description]
    if cls is np.ndarray and value.dtype == object:
        return "objects", [value.shape, list(value.flat)]
    if cls is np.ndarray and not value.dtype.hasobject and _describe_dtype(value.dtype):
        return "array", [value.shape, value.dtype, bytearray(value.tobytes())]
    if cls is type and copies.TYPES.get(str(value)) is value:
        return "plain type", [str(value)]
    if copies.is_tensor(value):
        return "tensor", copies.tensor_parts(value)
    if isinstance(value, BaseException):
        return "error", copies.error_parts(value)
    if isinstance(value, type) and issubclass(value, BaseException):
        return "error class", copies.class_parts(value)
    return "", ()
