"""What the OpenVINO handles have in common.

OpenVINO raises RuntimeError for every failure, and programs written for it catch that. So each
error that leaves these handles is made a RuntimeError too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

from safeort._api.handle import Handle, Resource
from safeort._base.control import Companion, Control
from safeort._base.raw_errors import also, as_runtime_error
from safeort._engine.calls import Call, Invoke
from safeort._engine.slot import Slot
from safeort.errors import InferenceError, InvalidInputError, SafeOrtError, UnsupportedError

R = TypeVar("R", bound=Resource)

_LEAST_PATIENCE = 60.0


def from_a_callback(error: BaseException) -> BaseException:
    """The same for a program's own exception, which stays of its class if that allows it."""
    if isinstance(error, RuntimeError | SafeOrtError) or not isinstance(error, Exception):
        return as_runtime_error(error)
    kind, twin = type(error), RuntimeError(f"The callback raised {error!r}")
    with contextlib.suppress(Exception):
        members = {"__module__": kind.__module__, "__reduce__": lambda _: error.__reduce__()}
        twin = type(kind.__name__, (kind, RuntimeError), members)(*error.args)
        twin.args = error.args
        vars(twin).update(vars(error))
    twin.__cause__ = error
    return twin


@contextlib.contextmanager
def runtime_errors() -> Iterator[None]:
    try:
        yield
    except SafeOrtError as error:
        raise as_runtime_error(error) from error.__cause__


def inference_error(message: str) -> InferenceError:
    return also(InferenceError, message, "RuntimeError")


def with_wording(message: str, theirs: str) -> str:
    """Programs match on OpenVINO's messages, so ours ends with the one that it stands for."""
    return f"{message}\nOpenVINO: {theirs}" if theirs else message


def invalid(message: str, *raw: str, theirs: str = "") -> InvalidInputError:
    return also(InvalidInputError, with_wording(message, theirs), *raw, "RuntimeError")


def unsupported(message: str) -> UnsupportedError:
    return also(UnsupportedError, message, "RuntimeError")


def perform(slot: Slot, call: Call, control: Control | None) -> Any:
    try:  # not `runtime_errors`, whose cost would show in a small run
        return slot.perform(call, control)
    except SafeOrtError as error:
        raise as_runtime_error(error) from error.__cause__


def control_for(timeout: float | None, companion: Companion | None) -> Control:
    control = Control(timeout)
    control.companion = companion
    return control


def invoke(slot: Slot, companion: Companion | None, method: str, *arguments: object) -> Any:
    """Call anything but a run. It gets a minute at least, as an export far outlasts a run."""
    timeout = slot.current.model.timeout
    control = control_for(timeout and max(timeout, _LEAST_PATIENCE), companion)
    return perform(slot, Invoke(method, arguments), control)


class OpenVinoHandle(Handle[R]):
    _safeort_quiet = True  # OpenVINO's own objects have no `close`
    _safeort_original: OpenVinoHandle[R] | None = None  # kept open, if this is an alias of it

    def _safeort_alias(self, other: OpenVinoHandle[R]) -> None:
        """As with OpenVINO's copy constructors, the two then stand for one thing."""
        self._safeort_resource, self._safeort_original = other._safeort_live(), other
        self._safeort_closes_when_dropped = False

    def _safeort_live(self) -> R:
        try:
            resource = self._safeort_resource
            if resource.ending is None:
                return resource
            raise resource.ending.error()
        except SafeOrtError as error:
            raise as_runtime_error(error) from None
