"""Errors that are also instances of the class that raw onnxruntime would have raised."""

from __future__ import annotations

import builtins
import functools
import sys
from typing import Any, TypeVar, cast

from safeort import errors
from safeort._base import vendors
from safeort.errors import SafeOrtError

E = TypeVar("E", bound=SafeOrtError)

_BUILTIN = ("ValueError", "TypeError", "RuntimeError", "MemoryError", "FileNotFoundError")


def also(cls: type[E], message: str, *raw: str) -> E:
    """A `cls` error that is also an instance of each named onnxruntime or builtin class."""
    error: E = _blend(cast(Any, cls), raw)(message)
    return error


def translate(cls: type[E], message: str, cause: BaseException, *raw: str) -> E:
    """`cause`, a runtime's exception, as a `cls` that the same `except` clause still catches."""
    # The vendor's frames hold its native session, and with it the model's threads and weights.
    cause.__traceback__ = None
    names = [c.__name__ for c in type(cause).__mro__ if _resolve(c.__name__, load=False) is c]
    error = also(cls, message, *dict.fromkeys((*raw, *names[:1])))
    error.__cause__ = cause
    return error


def as_runtime_error(error: BaseException) -> BaseException:
    """`error`, or a copy of it that is also a RuntimeError."""
    if isinstance(error, RuntimeError) or not isinstance(error, SafeOrtError):
        return error
    twin = rebuild(type(error).__name__, (*error._raw, "RuntimeError"), error.args)
    vars(twin).update(vars(error))
    twin.__cause__ = error.__cause__
    return twin.with_traceback(error.__traceback__)


def drop_locals(error: BaseException | None) -> None:
    """Keep `error`'s traceback readable, but stop it holding on to a model that failed to load."""
    import traceback

    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def rebuild(name: str, raw: tuple[str, ...], args: tuple[object, ...]) -> SafeOrtError:
    """Pickles refer to this function: its name, module and arguments are fixed."""
    error: SafeOrtError = _blend(getattr(errors, name), raw)(*args)
    return error


def _resolve(name: str, *, load: bool = True) -> type[Exception] | None:
    found = getattr(builtins, name) if name in _BUILTIN else None
    if found is None and (load or "onnxruntime" in sys.modules):
        try:
            found = getattr(vendors.onnxruntime_core(), name, None)
        except (ImportError, AttributeError):
            return None  # without onnxruntime, nobody can be catching its classes
    return found if isinstance(found, type) and issubclass(found, Exception) else None


@functools.lru_cache(maxsize=256)
def _blend(cls: Any, raw: tuple[str, ...]) -> Any:
    if not raw:
        return cls

    def reduce(self: SafeOrtError) -> tuple[object, ...]:
        return rebuild, (cls.__name__, raw, self.args), vars(self)

    bases = [base for base in map(_resolve, raw) if base and not issubclass(cls, base)]
    namespace = {"__module__": cls.__module__, "__reduce__": reduce, "_raw": raw}
    return type(cls.__name__, (cls, *bases), namespace)
