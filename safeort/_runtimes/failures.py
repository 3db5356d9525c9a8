"""Turning what a runtime raised into one of safeort's errors."""

from __future__ import annotations

import re

from safeort._base.control import Control
from safeort._base.faults import DeviceFault
from safeort._base.raw_errors import translate
from safeort._model.providers import BAD_SHAPE
from safeort.errors import InferenceError, SafeOrtError

# Codes, never prose: Windows translates the prose.
_DEVICE_LOST = re.compile(
    r"887A00(05|06|07|20)"  # DXGI: removed, hung, reset, driver internal error
    # The errors that spoil a CUDA context, by number and by name.
    r"|CUDA failure (4|46|214|226|700|702|710|71[4-9]|721|810|911|999)\b"
    r"|cudaError(CudartUnloading|DevicesUnavailable|ECCUncorrectable|Contained|IllegalAddress"
    r"|LaunchTimeout|Assert|HardwareStackError|IllegalInstruction|MisalignedAddress"
    r"|InvalidAddressSpace|InvalidPc|LaunchFailure|TensorMemoryLeak|MpsClientTerminated"
    r"|ExternalDevice|Unknown)\b"
    r"|ZE_RESULT_ERROR_DEVICE_LOST|CL_OUT_OF_RESOURCES|CL_DEVICE_NOT_AVAILABLE",
    re.IGNORECASE,
)
_DEVICE_FULL = re.compile(
    r"8007000E|CUDA failure 2\b|cudaErrorMemoryAllocation|ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"
)


def describe(error: BaseException) -> str:
    """The runtime's message, unchanged. If the cause is hard to find in it, that comes first."""
    if isinstance(error, UnicodeDecodeError):  # a message in a Windows code page
        return bytes(error.object).decode(errors="replace")
    whole = str(error)
    text = re.sub(r"(Exception from|Check '.*' failed at) src/\S+:\s", "", whole)
    text = re.sub(r"\S+\.cc\(\d+\)\S+![0-9A-F]+: \(caller: \w+\) \S+ tid\(\w+\) ", "HRESULT ", text)
    if text == whole:
        return whole or type(error).__name__
    return f"{' '.join(text.split())}\nIn full: {whole}"


def take(error: Exception) -> None:
    """Take charge of a runtime's error, by dropping its frames, which hold native objects.

    An error from the caller's own code, such as a signal handler, is raised again untouched.
    """
    package, step = "safeort", error.__traceback__
    while step is not None:
        package, step = str(step.tb_frame.f_globals.get("__name__")).partition(".")[0], step.tb_next
    if package not in ("safeort", "onnxruntime", "openvino", "numpy"):
        raise error
    error.__traceback__ = None


def already_explained(error: Exception, *controls: Control | None) -> SafeOrtError | None:
    """What to raise for a run that one of `controls` stopped, or that safeort itself refused."""
    take(error)
    for control in controls:
        if control is not None and control.stopped():
            return control.error()
    return error if isinstance(error, SafeOrtError) else None


def run_failure(error: Exception, device: str, *raw: str) -> SafeOrtError:
    """`raw` names the classes that onnxruntime would have raised, if `error` is not its own."""
    message = describe(error)
    fault = None if device in ("cpu", "openvino:CPU") else _fault(error, message)
    lead = f"The device {device} was lost" if fault == "lost" else f"The run failed on {device}"
    if fault is None and _bad_shape(message):
        lead += ", whose engine was not built for these shapes. Widen its profile"
    failure = translate(InferenceError, f"{lead}: {message}", error, *raw)
    failure._fault = fault
    return failure


def _bad_shape(message: str) -> bool:
    return any(text in message for text in BAD_SHAPE)


def _fault(error: Exception, message: str) -> DeviceFault | None:
    """Known codes are only a short cut: any other failure of the runtime's is tried elsewhere."""
    if _DEVICE_LOST.search(message):
        return "lost"
    if _bad_shape(message):  # the CPU would take it, so a trial there would blame the device
        return None
    if type(error).__name__ in ("EPFail", "DeviceReset"):
        return "lost"
    if _DEVICE_FULL.search(message):
        return "memory"
    return None if type(error) in (ValueError, TypeError) else "failed"
