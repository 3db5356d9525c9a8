"""Everything that safeort raises or warns with. All of it is exported from `safeort` too.

Where raw onnxruntime would raise `InvalidArgument`, `Fail`, `ValueError` and so on, the error is
also an instance of that class, so existing `except` clauses keep working.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from safeort._base.faults import Fault

__all__ = [
    "ClosedError",
    "DeadlineError",
    "DeviceUnavailableError",
    "EnvironmentConflictError",
    "FallbackWarning",
    "InferenceError",
    "InvalidInputError",
    "ModelLoadError",
    "MovedError",
    "OwnershipError",
    "SafeOrtError",
    "StaleHandleError",
    "SwapError",
    "UnsupportedError",
    "WorkerCrashedError",
]


class SafeOrtError(Exception):
    """The base of every safeort error."""

    _raw: tuple[str, ...] = ()  # names of the classes that raw onnxruntime would have raised
    _faulty = False  # a device was refused for crashing, hanging or lying, not for being absent
    _status = ""  # why a device was refused, as `DeviceReport.status` would say it
    _fault: Fault | None = None  # what lies behind it, for recovery
    _spent = False  # the call may have changed its own input, so it can't be made again
    _summary = ""  # the message without a worker's output, if it has any


class OwnershipError(SafeOrtError):
    """A handle was used against the ownership rules. The mistake is in the calling code."""


class ClosedError(OwnershipError):
    """The handle, or what it depends on, was closed. After `move()` you get `MovedError`."""


class MovedError(OwnershipError):
    """The handle was moved from. What it held lives on in the handle that it was moved to."""


class StaleHandleError(OwnershipError):
    """Names or a binding outlived their model. The session is fine; had it been closed, you would
    get `ClosedError`."""


class EnvironmentConflictError(OwnershipError):
    """The request contradicts the one environment that is in force in this process."""


class ModelLoadError(SafeOrtError):
    """The model is at fault. When the device is, you get `DeviceUnavailableError`."""


class InvalidInputError(SafeOrtError):
    """The feed or the output names don't fit the model. The session keeps working."""


class InferenceError(SafeOrtError):
    """The runtime reported a failure, or the run was terminated. If the runtime died instead of
    reporting, you get `WorkerCrashedError`."""


class SwapError(SafeOrtError):
    """The new model was refused, for the reason in `__cause__`. The old one is still serving."""


class DeviceUnavailableError(SafeOrtError):
    """None of the devices asked for can be used. The message gives each one's reason."""


class UnsupportedError(SafeOrtError):
    """The feature doesn't exist on this runtime or in this mode. The message says where it does."""


class WorkerCrashedError(SafeOrtError):
    """The worker process died. If safeort ended it for being late, you get `DeadlineError`.

    `reason` is a name such as "SIGSEGV" or "STATUS_ACCESS_VIOLATION"; `phase` is "start", "load",
    "run", "idle" or "close"; `stderr` is the end of the worker's output, with its last stack.
    `module` is the library that faulted and `native_stack` its frames, innermost first; both are
    empty if they couldn't be collected. `minidump` is the path of the dump, if one was written.
    """

    def __init__(
        self,
        message: str = "",
        *,
        reason: str = "",
        exit_code: int | None = None,
        phase: str = "",
        device: str = "",
        stderr: str = "",
        module: str = "",
        native_stack: Iterable[str] = (),
        minidump: str | None = None,
        context: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.exit_code = exit_code
        self.phase = phase
        self.device = device
        self.stderr = stderr
        self.module = module
        self.native_stack = list(native_stack)
        self.minidump = minidump
        self._context = dict(context or {})

    def to_json(self) -> str:
        """A versioned report for a crash reporter. safeort puts no tensor data in it."""
        from safeort._base.output import without_tensors

        names = ("reason", "exit_code", "phase", "device", "module", "minidump")
        fields = {name: getattr(self, name) for name in names}
        return _report(self, fields | {"stderr": without_tensors(self.stderr)})


class DeadlineError(SafeOrtError, TimeoutError):
    """A run or a load took longer than its timeout. The session keeps working.

    On the error of a "hung" event, `native_stack` says where the worker was, innermost first.
    """

    def __init__(
        self,
        *args: object,
        native_stack: Iterable[str] = (),
        context: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(*args)
        self.native_stack = list(native_stack)
        self._context = dict(context or {})

    def to_json(self) -> str:
        """A versioned report for a crash reporter. safeort puts no tensor data in it."""
        return _report(self, {"reason": "deadline", "message": str(self)})


class FallbackWarning(UserWarning):
    """A device or provider was skipped, and the model runs somewhere less preferred."""


def _report(error: WorkerCrashedError | DeadlineError, fields: dict[str, object]) -> str:
    """Keys may be added within a version. The context can't replace one of the report's own.

    The context's "packages" are the versions that the worker imported. A frozen host has no other
    way to learn them: it may lack the wheels' metadata, and it imports no runtime itself.

    Its "origin" says which death this was, however many errors tell of it. Without one, the facts
    stand in, so a probe's crash has the same "id" each time that its verdict is read.
    """
    import hashlib
    import json

    from safeort._base.vendors import system_summary

    context = dict(error._context)
    imported = context.pop("packages", None)
    origin = context.pop("origin", None) or [fields, error.native_stack]
    identity = hashlib.sha256(ascii(origin).encode()).hexdigest()[:32]
    report = {"version": 1, "id": identity, **fields, "native_stack": error.native_stack}
    report["system"] = system_summary(imported if isinstance(imported, dict) else None)
    report |= {key: value for key, value in context.items() if key not in report}
    return json.dumps(report, default=str)
