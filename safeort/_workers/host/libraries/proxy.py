"""What the application holds in place of an object that is in a worker.

Each of the library's classes gets a proxy class with the same name and the same special methods,
so `callable`, `iter` and the operators treat a proxy as they would the object.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from safeort._workers.protocol import messages
from safeort.errors import SafeOrtError, UnsupportedError


class Link(Protocol):
    """The way to a proxy's object."""

    members: dict[str, Proxy]  # the methods that have been looked up

    def check(self) -> None: ...

    def perform(self, operation: str, arguments: tuple[Any, ...], keywords: Any) -> Any: ...


class UnsendableError(Exception):
    """The cause of an UnsupportedError for an argument that can't be copied to a worker."""


# Python and numpy look for these on an instance. The last few would give out a worker's addresses.
_NOT_FORWARDED = frozenset(
    {"__class__", "__reduce__", "__reduce_ex__", "__mro_entries__", "__copy__", "__deepcopy__"}
    | {"__array__", "__array_interface__", "__array_struct__", "__cuda_array_interface__"}
    | {"__dlpack__"}
)


class Proxy:
    __slots__ = ("__weakref__", "link")

    def __getattribute__(self, name: str) -> Any:
        link = link_of(self)
        if (member := link.members.get(name)) is not None:
            link.check()
            return member
        if name in _NOT_FORWARDED:
            return object.__getattribute__(self, name)
        return link.perform("__getattribute__", (self, name), {})

    def __setattr__(self, name: str, value: object) -> None:
        link_of(self).members.pop(name, None)
        link_of(self).perform("__setattr__", (self, name, value), {})

    def __delattr__(self, name: str) -> None:
        link_of(self).members.pop(name, None)
        link_of(self).perform("__delattr__", (self, name), {})

    def __repr__(self) -> str:
        """Debuggers and tracebacks ask for it, so it works when the object has gone."""
        try:
            return str(link_of(self).perform("__repr__", (self,), {}))
        except SafeOrtError as error:
            return f"<proxy for a {type(self).__name__}: {type(error).__name__}>"

    def __deepcopy__(self, memo: object) -> Any:
        return link_of(self).perform("__deepcopy__", (self,), {})

    def __reduce_ex__(self, protocol: object = None) -> NoReturn:
        raise UnsupportedError(
            f"A proxy for a {type(self).__name__} can't be pickled, because the object is in a "
            "worker. Pickle the plain data that it was made from, and make it again from that."
        )

    __reduce__ = __reduce_ex__

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise UnsupportedError(
            "A class that is in a worker can't be subclassed here. Pass a function in place of "
            "the subclass's instance, or put the subclass in a module and import that in the pool."
        )


link_of: Callable[[Proxy], Link] = vars(Proxy)["link"].__get__


def _forward(operation: str) -> Callable[..., Any]:
    def method(self: Proxy, /, *arguments: object, **keywords: object) -> Any:
        return link_of(self).perform(operation, (self, *arguments), keywords)

    def compare(self: Proxy, other: object) -> Any:
        try:
            return method(self, other)
        except UnsupportedError as error:
            if not isinstance(error.__cause__, UnsendableError):
                raise
        return NotImplemented if operation in ("__eq__", "__ne__") else False

    return compare if operation in ("__eq__", "__ne__", "__instancecheck__") else method


def _as_array(self: Proxy, dtype: object = None, copy: object = None) -> Any:
    return link_of(self).perform("__array__", (self, dtype), {})


def _await(self: Proxy) -> NoReturn:
    raise UnsupportedError(
        "A proxy can't be awaited, because the event loop is not in its worker. Use the library's "
        "blocking call, such as get(), in asyncio.to_thread(), or give it a function to call."
    )


_ALWAYS = ("__bool__", "__copy__", "__dir__", "__eq__", "__format__", "__ne__", "__str__")


@functools.lru_cache(maxsize=4096)
def _proxy_class(module: str, name: str, special_methods: str) -> type[Proxy]:
    wanted = messages.SPECIAL_METHODS.intersection(special_methods.split())
    members: dict[str, object] = {"__hash__": object.__hash__, "__module__": module}
    for method in *_ALWAYS, *wanted:
        members[method] = {"__array__": _as_array, "__await__": _await}.get(method) or _forward(
            method
        )
    return type(name, (Proxy,), members | {"__slots__": ()})


def make(link: Link, module: str, name: str, special_methods: str) -> Proxy:
    proxy = _proxy_class(module, name, special_methods)()
    object.__setattr__(proxy, "link", link)
    return proxy
