"""A library's values, in the host: arguments going out, and results coming back."""

from __future__ import annotations

import copyreg
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from types import BuiltinMethodType, MethodType, TracebackType
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from safeort._model.values import Array
from safeort._workers.host.libraries import proxy
from safeort._workers.host.libraries.home import Caller, Home, Link, link_of
from safeort._workers.host.request import Request
from safeort._workers.protocol import copies, messages, replies
from safeort.errors import UnsupportedError

_BUILT_IN = (int, float, str, bytes, tuple, list, dict, set)


class Pickler(pickle.Pickler):
    """Proxies, functions and arrays go as references, which the worker resolves."""

    def __init__(self, request: Request, caller: Caller, home: Home) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, 5)
        self._request, self._caller, self._home = request, caller, home
        self._builders = {id(getattr)}  # the functions that the pickle itself calls
        self.functions: dict[int, tuple[Callable[..., object], Caller]] = {}

    def dumps(self, value: object) -> bytes:
        try:
            self.dump(value)
        except (TypeError, AttributeError, ValueError, pickle.PicklingError) as error:
            raise UnsupportedError(
                f"A value can't be sent to the worker: {error}. Pass plain data, arrays, "
                "functions, or objects that were made through this pool's modules."
            ) from proxy.UnsendableError()
        return self._stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        reduced = NotImplemented if id(value) in self._builders else self._reduce(value)
        if type(reduced) is tuple:
            self._builders.add(id(reduced[0]))
        return reduced

    def _reduce(self, value: Any) -> Any:
        cls = type(value)
        if isinstance(value, proxy.Proxy):
            self._request.held.append(value)
            return messages.resolve, link_of(value).reference(self._caller.pool, self._home)
        if cls is np.ndarray and (spot := self._request.share(value)):
            return messages.resolve, ("array", spot)
        if isinstance(value, type):
            if issubclass(value, BaseException) and value.__module__ != "builtins":
                return copies.build_class, copies.class_parts(value)
            if value.__module__ in ("__main__", "__mp_main__"):
                raise TypeError(f"a worker can't import the class {value.__qualname__}")
            return NotImplemented
        if callable(value):
            self.functions[number := next(messages.numbers)] = value, self._caller
            name = str(getattr(value, "__name__", cls.__name__))
            return messages.resolve, ("function", (number, _identity(value), name))
        if isinstance(value, BaseException):
            return copies.build_error, self._error_parts(value)
        if copies.is_tensor(value):
            return copies.build_tensor, copies.tensor_parts(value)
        if cls is memoryview:
            return memoryview, (np.asarray(value),)
        if cls is TracebackType:  # as `__exit__` is given
            return type(None), ()
        if isinstance(value, _BUILT_IN) and not _is_standard(cls):  # such as a named tuple
            base: Any = next(base for base in _BUILT_IN if isinstance(value, base))
            return base, (str.__str__(value) if base is str else base(value),)
        special = copyreg.dispatch_table.get(cls)
        return special(value) if special else value.__reduce_ex__(5)

    def _error_parts(self, error: BaseException) -> tuple[object, ...]:
        """Only what is sure to cross. If the library lets it out again, the original is raised."""
        cls, message, arguments, state = copies.error_parts(error)
        if not replies.SCALARS.issuperset(map(type, arguments)):
            cls = Exception if isinstance(error, BaseExceptionGroup) else cls
            arguments = (message,)
        state = {name: each for name, each in state.items() if type(each) in replies.SCALARS}
        self._home.errors[number := next(messages.numbers)] = error
        return cls, message, arguments, state | {copies.ORIGIN: number}


def _is_standard(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    return package == "numpy" or package in sys.stdlib_module_names


def _identity(function: object) -> object:
    """The same for equal functions, so that one which was added as a listener can be removed."""
    if isinstance(function, MethodType):
        return id(function.__self__), id(function.__func__)
    if isinstance(function, BuiltinMethodType):
        return id(function.__self__), function.__qualname__
    return id(function)


def _build_array(shape: tuple[int, ...], dtype: np.dtype[Any], data: bytearray) -> Array:
    if dtype.hasobject:
        raise ValueError("addresses in an array")
    return np.ndarray(shape, dtype, data)


_BUILDERS: dict[str, Callable[[list[Any]], object]] = {
    **{cls.__name__: build for cls, (_, build) in copies.SIMPLE.items()},
    "scalar": lambda parts: parts[0][()],
    "dtype": lambda parts: descr_to_dtype(*parts),
    "array": lambda parts: _build_array(*parts),
    "objects": lambda parts: np.fromiter(parts[1], object).reshape(parts[0]),
    "plain type": lambda parts: copies.TYPES[parts[0]],
    "tensor": lambda parts: copies.build_tensor(*parts),
    "error class": lambda parts: copies.build_class(*parts),
}


class Reader(replies.Reader):
    def __init__(
        self, memory: memoryview | None, large: Sequence[Array], caller: Caller, home: Home
    ) -> None:
        super().__init__(memory, large, tuple)
        self._caller, self._home = caller, home

    def _value(self, tree: Any) -> Any:
        if type(tree) is not list:
            return tree
        match tree:
            case ["copy", "error", list(trees)]:
                cls, message, arguments, state = map(self._value, trees)
                original = self._home.errors.get(dict.pop(state, copies.ORIGIN, 0))
                if original is not None:
                    return original
                return copies.build_error(cls, message, arguments, state)
            case ["copy", kind, list(trees)]:
                return _BUILDERS[kind](list(map(self._value, trees)))
            case ["object", int(number), int(address), str(), str(), str()] if number < 0:
                return self._home.adopt(self._caller, number, address, *tree[3:])
            case ["named", list(parts), str(), str(), str()]:
                name, named = tuple(parts), self._caller.named
                if name not in named or (found := named[name]()) is None:
                    found = proxy.make(Link(self._caller, None, name), *tree[2:])
                    named[name] = weakref.ref(found)
                return found
            case ["function", number]:
                return self._home.functions[number][0]
            case ["bytearray", data]:
                return bytearray(super()._value(["bytes", data]))
        return super()._value(tree)
