"""Values that cross to and from a library as copies, and that either side has to build again."""

from __future__ import annotations

import contextlib
import datetime
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from safeort._base import vendors
from safeort._model.values import Array

# For each type, what takes a value apart into a list, and what builds it from that list.
SIMPLE: dict[type, tuple[Callable[[Any], list[Any]], Callable[[list[Any]], object]]] = {
    list: (list, list),
    tuple: (list, tuple),
    set: (list, set),
    frozenset: (list, frozenset),
    dict: (lambda d: [list(d), list(d.values())], lambda p: dict(zip(*p, strict=True))),
    int: (lambda huge: [hex(huge)], lambda p: int(p[0], 16)),
    complex: (lambda z: [z.real, z.imag], lambda p: complex(*p)),
    type(NotImplemented): (lambda _: [], lambda _: NotImplemented),
    type(pathlib.Path()): (lambda path: [str(path)], lambda p: pathlib.Path(*p)),
    datetime.datetime: (lambda t: [t.isoformat()], lambda p: datetime.datetime.fromisoformat(*p)),
    datetime.timedelta: (
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda p: datetime.timedelta(*p),
    ),
}

# The types that stand for a dtype. numpy would find a proxy for one unequal to every dtype.
TYPES: dict[str, object] = {
    str(cls): cls for cls in (bool, int, float, complex, str, bytes, *np.sctypeDict.values())
}


def is_tensor(value: object) -> bool:
    """Whether it is an `openvino.Tensor`, without importing OpenVINO."""
    return type(value).__name__ == "Tensor" and type(value).__module__.startswith("openvino.")


def tensor_parts(tensor: Any) -> tuple[str, list[int], Array]:
    kind = tensor.element_type.to_string()
    return kind, list(tensor.shape), tensor.str_data if kind == "string" else tensor.data


def build_tensor(kind: str, shape: list[int], data: Array) -> object:
    openvino = vendors.openvino()
    tensor = openvino.Tensor(getattr(openvino.Type, kind), shape)
    if kind == "string":
        tensor.str_data = data
    else:
        tensor.data[...] = data
    return tensor


# Exceptions. An `except` clause needs a real class, so each side makes one for any that it lacks.

ErrorClass = type[BaseException]
_MESSAGE = "_safeort_message"
ORIGIN = "_safeort_origin"  # on the copy of an application's exception: the original's number
_classes: dict[tuple[object, ...], ErrorClass] = {}


def class_parts(cls: ErrorClass) -> tuple[str, str, tuple[ErrorClass, ...]]:
    bases = tuple(base for base in cls.__bases__ if issubclass(base, BaseException))
    parts = str(cls.__module__), cls.__qualname__, bases
    _classes[parts] = cls
    return parts


def build_class(module: str, name: str, bases: tuple[ErrorClass, ...]) -> ErrorClass:
    """The class itself if this process has it, and else its stand-in. Nothing is imported."""
    if known := _classes.get((module, name, bases)):
        return known
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not (isinstance(found, type) and issubclass(found, BaseException)):
        members = {"__module__": module, "__qualname__": name, "__str__": _message}
        found = type(name.rpartition(".")[2], bases, members)
    return _classes.setdefault((module, name, bases), found)


def _message(error: BaseException) -> str:
    return str(vars(error).get(_MESSAGE, BaseException.__str__(error)))


def _built_in(cls: ErrorClass) -> Any:
    """The built-in class that decides what an instance holds."""
    while cls.__module__ != "builtins" or cls.__flags__ & (1 << 9):  # made at run time
        cls = cls.__base__ or BaseException
    return cls


def error_parts(
    error: BaseException,
) -> tuple[ErrorClass, str, tuple[object, ...], dict[str, object]]:
    cls, message = type(error), ""
    with contextlib.suppress(Exception):
        message = str(error)
    _, arguments, *state = _built_in(cls).__reduce__(error)
    attributes = dict(*state)
    if type(in_slots := object.__getstate__(error)) is tuple:
        attributes |= in_slots[1]
    return cls, message, arguments, attributes


def build_error(
    cls: ErrorClass, message: str, arguments: tuple[object, ...], state: dict[str, object]
) -> BaseException:
    """Only built-in code runs, since a class's own `__init__` may want other arguments."""
    base = _built_in(cls)
    error: BaseException = base.__new__(cls, *arguments)
    with contextlib.suppress(TypeError):
        base.__init__(error, *arguments)
    error.args = error.args or arguments
    for name, value in state.items():
        with contextlib.suppress(AttributeError):
            object.__setattr__(error, name, value)
    if cls.__str__ is _message:
        vars(error)[_MESSAGE] = message
    return error
